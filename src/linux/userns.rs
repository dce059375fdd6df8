//! User namespaces made from id mappings.

use std::io;
use std::os::fd::OwnedFd;

use oci_spec::runtime::LinuxIdMapping;
use rustix::fs::OFlags;
use rustix::process::{Pid, Signal, WaitOptions};

use super::checked;
use super::private_proc::PrivateProc;
use crate::error::{Context, Result};

/// Makes a user namespace that holds no process. `proc` must show the caller's pid namespace.
pub fn create(proc: &PrivateProc, uids: &[LinuxIdMapping], gids: &[LinuxIdMapping]) -> Result<OwnedFd> {
    let holder = spawn_holder().context(|| "create a user namespace")?;
    let configure = || -> Result<OwnedFd> {
        for (file, mappings) in [("uid_map", uids), ("gid_map", gids)] {
            let lines = mappings.iter().map(|m| format!("{} {} {}\n", m.container_id(), m.host_id(), m.size()));
            proc.write(&format!("{holder}/{file}"), &lines.collect::<String>())?;
        }
        Ok(proc.open(&format!("{holder}/ns/user"), OFlags::RDONLY)?)
    };
    let namespace = configure();
    rustix::process::kill_process(holder, Signal::KILL)?;
    rustix::io::retry_on_intr(|| rustix::process::waitpid(Some(holder), WaitOptions::empty()))?;
    namespace
}

/// A child in a new user namespace that only waits to be killed.
fn spawn_holder() -> io::Result<Pid> {
    let parent = rustix::process::getpid();
    let flags = (libc::CLONE_NEWUSER | libc::SIGCHLD) as libc::c_ulong;
    // SAFETY: this forks. The child makes only system calls, so locks held by other threads do not matter.
    let pid = checked(unsafe { libc::syscall(libc::SYS_clone, flags, 0usize, 0usize, 0usize, 0usize) })?;
    if let Some(pid) = Pid::from_raw(pid as i32) {
        return Ok(pid);
    }
    let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
    while rustix::process::getppid() == Some(parent) {
        rustix::event::pause();
    }
    // SAFETY: `_exit` touches no memory of ours.
    unsafe { libc::_exit(0) }
}

/// The host's id for an id inside the namespace; unchanged where there are no mappings.
pub fn host_id(mappings: &[LinuxIdMapping], id: u32) -> Option<u32> {
    if mappings.is_empty() {
        return Some(id);
    }
    mappings.iter().find_map(|m| m.host_id().checked_add(id.checked_sub(m.container_id()).filter(|n| *n < m.size())?))
}
