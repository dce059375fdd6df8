//! Cloning, executing and reaping processes.

use std::convert::Infallible;
use std::ffi::CStr;
use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd};
use std::panic::{AssertUnwindSafe, catch_unwind};

use nix::sched::CloneFlags;
use nix::sys::signal::{SigHandler, SigSet, Signal};
use rustix::process::{Pid, WaitOptions};

use super::checked;

const CLONE_INTO_CGROUP: u64 = 1 << 33;

/// Proof that the calling process has one thread, so that a clone of it may allocate and lock.
#[derive(Clone, Copy)]
pub struct SingleThreaded(std::marker::PhantomData<*const ()>);

/// Which side of [`Child::hand_over`] a process is on.
pub enum Side {
    Old(Pid),
    New,
}

/// Held by a cloned process, which never returns into its parent's code.
pub struct Child(SingleThreaded);

impl SingleThreaded {
    /// Checks the thread count. The holder starts no thread afterwards.
    pub fn check() -> io::Result<Self> {
        match std::fs::read_dir("/proc/self/task")?.count() {
            1 => Ok(Self(std::marker::PhantomData)),
            threads => Err(io::Error::other(format!("this process has {threads} threads"))),
        }
    }

    /// Runs `body` in a copy of this process, which exits with the code that it returns. Of the
    /// descriptors above 2, only `keep` stay open in the copy.
    pub fn spawn(
        self,
        namespaces: CloneFlags,
        cgroup: Option<BorrowedFd>,
        keep: &[BorrowedFd],
        body: impl FnOnce(&Child) -> i32,
    ) -> io::Result<Pid> {
        let flags = namespaces.bits() as u32 as u64 | cgroup.map_or(0, |_| CLONE_INTO_CGROUP);
        // struct clone_args: flags first, the exit signal fifth, the cgroup eleventh.
        let mut arguments = [0; 11];
        (arguments[0], arguments[4]) = (flags, libc::SIGCHLD as u64);
        arguments[10] = cgroup.map_or(0, |fd| fd.as_raw_fd() as u64);
        // SAFETY: without CLONE_VM the child gets its own copy of memory and stack, as after fork.
        // `self` proves that no other thread can hold a lock in that copy.
        let pid = checked(unsafe { libc::syscall(libc::SYS_clone3, arguments.as_ptr(), size_of_val(&arguments)) })?;
        if let Some(pid) = Pid::from_raw(pid as i32) {
            return Ok(pid);
        }
        let child = Child(self);
        let run = || child.close_all_except(keep).map_or(127, |()| body(&child));
        child.exit(catch_unwind(AssertUnwindSafe(run)).unwrap_or(127))
    }
}

impl Child {
    pub fn threads(&self) -> SingleThreaded {
        self.0
    }

    /// Continues in a new process that is our parent's child. Only that one enters a pid namespace
    /// chosen with `setns` or `namespaces`.
    pub fn hand_over(&self, namespaces: CloneFlags) -> io::Result<Side> {
        let flags = (namespaces | CloneFlags::CLONE_PARENT).bits() as libc::c_ulong | libc::SIGCHLD as libc::c_ulong;
        // SAFETY: as in `spawn`. This is the older call because seccomp profiles refuse `clone3`.
        let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
        Ok(Pid::from_raw(pid as i32).map_or(Side::New, Side::Old))
    }

    /// Closes every descriptor above 2 but `keep`. The caller neither uses nor drops the others' owners afterwards.
    pub fn close_all_except(&self, keep: &[BorrowedFd]) -> io::Result<()> {
        let mut keep: Vec<u32> = keep.iter().map(|fd| fd.as_raw_fd() as u32).collect();
        keep.sort_unstable();
        let mut first = 3;
        for kept in keep.into_iter().chain([u32::MAX]) {
            if kept > first {
                // SAFETY: the closed descriptors belong to frames that this process never returns to.
                checked(unsafe { libc::syscall(libc::SYS_close_range, first, kept - 1, 0) })?;
            }
            first = first.max(kept.saturating_add(1));
        }
        Ok(())
    }

    /// Takes over a descriptor that was kept from the parent, so that this process can close it. Once for each.
    pub fn adopt(&self, inherited: &OwnedFd) -> OwnedFd {
        // SAFETY: its other owner is in a frame that this process never returns to, so never drops it.
        unsafe { OwnedFd::from_raw_fd(inherited.as_raw_fd()) }
    }

    /// Ends the process without running destructors or exit handlers, which are the parent's.
    pub fn exit(&self, code: i32) -> ! {
        // SAFETY: `_exit` touches no memory of ours.
        unsafe { libc::_exit(code) }
    }
}

/// Makes the kernel discard a signal, or gives it back its default action.
pub fn set_ignored(signal: Signal, ignored: bool) -> io::Result<()> {
    // SAFETY: neither disposition runs any code of ours.
    unsafe { nix::sys::signal::signal(signal, if ignored { SigHandler::SigIgn } else { SigHandler::SigDfl }) }?;
    Ok(())
}

/// Gives every signal its default action and unblocks it: both states survive `execve`.
pub fn reset_signals() -> io::Result<()> {
    // An all-zero kernel sigaction is the default action. The raw call also reaches libc's reserved signals.
    let default = [0usize; 4];
    for signal in (1..=64).filter(|signal| ![libc::SIGKILL, libc::SIGSTOP].contains(signal)) {
        // SAFETY: the kernel reads one sigaction from `default`, and is given nowhere to write.
        checked(unsafe { libc::syscall(libc::SYS_rt_sigaction, signal, default.as_ptr(), 0usize, 8usize) })?;
    }
    Ok(SigSet::empty().thread_set_mask()?)
}

/// Sends any signal number, real-time ones included. A process that is gone is fine.
pub fn send_signal(pid: Pid, signal: i32) -> io::Result<()> {
    // SAFETY: `kill` takes no pointers, and a `Pid` is positive, so it names one process.
    match checked(unsafe { libc::kill(pid.as_raw_pid(), signal) }.into()) {
        Err(error) if error.raw_os_error() != Some(libc::ESRCH) => Err(error),
        _ => Ok(()),
    }
}

/// Executes an open program with an empty environment.
pub fn execute_file(program: BorrowedFd, name: &CStr) -> io::Result<Infallible> {
    Ok(nix::unistd::fexecve::<_, _, &CStr>(program, &[name], &[])?)
}

/// Reaps one ended child, if there is one. Death by signal n gives the code 128 + n.
pub fn reap() -> Option<(Pid, i32)> {
    let (pid, status) = rustix::process::wait(WaitOptions::NOHANG).ok()??;
    Some((pid, status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal))?))
}
