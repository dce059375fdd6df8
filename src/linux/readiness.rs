//! Descriptors in the async runtime.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::unix::AsyncFd;

/// Makes a descriptor non-blocking and watches it. Callers never use `get_mut` on the result.
pub fn watch(file: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&file, true)?;
    // SAFETY: the `AsyncFd` owns the descriptor, which so stays open and the same for its whole life.
    Ok(unsafe { AsyncFd::register(file) }?)
}
