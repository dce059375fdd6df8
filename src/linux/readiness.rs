//! Waiting on a descriptor: in the async runtime, or by blocking.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use tokio::io::unix::AsyncFd;

/// Makes a descriptor non-blocking and watches it. Callers never use `get_mut` on the result.
pub fn watch(file: OwnedFd) -> io::Result<AsyncFd<OwnedFd>> {
    rustix::io::ioctl_fionbio(&file, true)?;
    // SAFETY: the `AsyncFd` owns the descriptor, which so stays open and the same for its whole life.
    Ok(unsafe { AsyncFd::register(file) }?)
}

/// Blocks until the file is ready, or for `patience`. With no flags, ready means that the other end has gone.
pub fn wait(file: impl AsFd, flags: PollFlags, patience: Duration) -> io::Result<bool> {
    let limit = Timespec::try_from(patience).map_err(io::Error::other)?;
    Ok(rustix::io::retry_on_intr(|| poll(&mut [PollFd::new(&file, flags)], Some(&limit)))? > 0)
}
