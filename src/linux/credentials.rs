//! Giving up root: users, groups and capabilities.

use std::io;

use nix::unistd::{Gid, Uid, setgroups, setresgid, setresuid};
use rustix::process::{DumpableBehavior, set_dumpable_behavior};
use rustix::thread::{self, CapabilitySet, CapabilitySets};

use super::checked;

/// Capability sets as bit masks. The inheritable set is always exactly the ambient one, which
/// requires it (CVE-2022-24769).
#[derive(Clone, Copy, Default)]
pub struct Capabilities {
    pub bounding: u64,
    pub permitted: u64,
    pub ambient: u64,
}

/// Changes identity but keeps every capability, until [`Capabilities::apply`].
pub fn become_user(uid: u32, gid: u32, groups: &[u32]) -> io::Result<()> {
    let (uid, gid) = (Uid::from_raw(uid), Gid::from_raw(gid));
    let held = thread::capabilities(None)?;
    thread::set_keep_capabilities(true)?;
    setgroups(&groups.iter().copied().map(Gid::from_raw).collect::<Vec<_>>())?;
    setresgid(gid, gid, gid)?;
    setresuid(uid, uid, uid)?;
    thread::set_capabilities(None, held)?;
    // A change of identity resets this to the machine's default.
    forbid_inspection()
}

/// Leaves the daemon's session keyring, which every container would otherwise share, for a new one.
pub fn leave_keyring() -> io::Result<()> {
    // SAFETY: with a null name, this `keyctl` reads no memory.
    match checked(unsafe { libc::syscall(libc::SYS_keyctl, libc::KEYCTL_JOIN_SESSION_KEYRING, 0usize) }) {
        Err(error) if error.raw_os_error() != Some(libc::ENOSYS) => Err(error),
        _ => Ok(()),
    }
}

/// Keeps processes without `CAP_SYS_PTRACE` out of this one's memory and descriptors until it executes.
pub fn forbid_inspection() -> io::Result<()> {
    Ok(set_dumpable_behavior(DumpableBehavior::NotDumpable)?)
}

impl Capabilities {
    /// Shrinks the bounding set. Needs `CAP_SETPCAP`, so it comes before [`Capabilities::apply`].
    pub fn bound(&self) -> io::Result<()> {
        for number in (0..64usize).filter(|number| self.bounding & (1 << number) == 0) {
            // SAFETY: this `prctl` takes no pointers. It goes by number, to drop capabilities newer than hull too.
            match checked(unsafe { libc::prctl(libc::PR_CAPBSET_DROP, number, 0usize, 0usize, 0usize) }.into()) {
                Err(error) if error.raw_os_error() == Some(libc::EINVAL) => break,
                result => result?,
            };
        }
        Ok(())
    }

    pub fn apply(&self) -> io::Result<()> {
        let permitted = CapabilitySet::from_bits_retain(self.permitted);
        let ambient = CapabilitySet::from_bits_retain(self.ambient);
        thread::set_capabilities(None, CapabilitySets { effective: permitted, permitted, inheritable: ambient })?;
        for capability in ambient {
            thread::configure_capability_in_ambient_set(capability, true)?;
        }
        Ok(())
    }
}
