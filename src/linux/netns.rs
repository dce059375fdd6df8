//! Work inside another network namespace.

use std::io;
use std::os::fd::AsFd;

use rustix::thread::{LinkNameSpaceType, move_into_link_name_space};

/// Runs `work` on a new thread inside `netns`, and waits for it. A socket opened there stays in that
/// namespace; the thread ends, so no other work ever runs in it by mistake.
pub fn within<T: Send>(netns: impl AsFd, work: impl FnOnce() -> io::Result<T> + Send) -> io::Result<T> {
    let netns = netns.as_fd();
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().spawn_scoped(scope, || {
            move_into_link_name_space(netns, Some(LinkNameSpaceType::Network))?;
            work()
        })?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
