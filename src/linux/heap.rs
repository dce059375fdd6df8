//! Keeping the daemon small after a burst of work.

/// Call it before any thread starts. glibc would give each thread its own arena, and [`Burst`] can
/// trim the end of only the first.
pub fn use_one_arena() {
    // SAFETY: it sets one integer under the allocator's own lock.
    unsafe { libc::mallopt(libc::M_ARENA_MAX, 1) };
}

/// Gives the heap's free pages back to the kernel when dropped.
pub struct Burst;

impl Drop for Burst {
    fn drop(&mut self) {
        // SAFETY: it touches only free memory, under the allocator's own locks.
        unsafe { libc::malloc_trim(0) };
    }
}
