//! Safe wrappers over the kernel. All of hull's `unsafe` lives here.
#![allow(unsafe_code)]

pub mod apparmor;
pub mod cgroup;
pub mod confined;
pub mod credentials;
pub mod executable;
pub mod files;
pub mod heap;
pub mod limits;
pub mod link;
pub mod message;
pub mod mount;
pub mod netns;
pub mod overlay;
pub mod private_proc;
pub mod process;
pub mod readiness;
pub mod seccomp;
pub mod selinux;
pub mod terminal;
pub mod userns;
pub mod writeback;

use std::sync::LazyLock;

/// The usual folders of programs: for the host's that hull runs, and for a container whose image names none.
pub const DEFAULT_PATH: &str = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin";

/// Turns a raw system call's result into the value or the error in `errno`.
fn checked(result: libc::c_long) -> std::io::Result<libc::c_long> {
    if result < 0 { Err(std::io::Error::last_os_error()) } else { Ok(result) }
}

/// The wall clock in Unix nanoseconds, the unit of every CRI timestamp.
pub fn now() -> i64 {
    std::time::UNIX_EPOCH.elapsed().map_or(0, |elapsed| elapsed.as_nanos() as i64)
}

/// Bytes that are fit for keys and tokens.
pub fn random<const N: usize>() -> [u8; N] {
    const { assert!(N <= 256, "the kernel may cut a longer request short") };
    let mut bytes = [0; N];
    rustix::io::retry_on_intr(|| rustix::rand::getrandom(&mut bytes, rustix::rand::GetRandomFlags::empty()))
        .expect("every kernel that can run hull has getrandom");
    bytes
}

/// Differs at each boot of the machine.
pub fn boot_id() -> &'static str {
    static ID: LazyLock<String> = LazyLock::new(|| procfs::sys::kernel::random::boot_id().unwrap_or_default());
    &ID
}
