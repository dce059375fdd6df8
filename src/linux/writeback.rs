//! Getting the disk started early.

use std::os::fd::{AsFd, AsRawFd};

/// Starts writing a file's dirty pages and does not wait. It promises nothing, and so cannot fail:
/// the flush that follows reports any error.
pub fn start(file: impl AsFd) {
    // SAFETY: the call reads no memory of ours, and the borrow keeps the descriptor open during it.
    unsafe { libc::sync_file_range(file.as_fd().as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}
