//! A container's terminals and its `/dev/null`, verified before use (CVE-2025-31133, CVE-2025-52565).

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use rustix::fs::{FileType, OFlags, makedev};
use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::confined::Root;
use super::private_proc::PrivateProc;

/// Makes a terminal on the root's own devpts: the master, then the slave.
pub fn open(root: &Root, proc: &PrivateProc) -> io::Result<(OwnedFd, OwnedFd)> {
    let multiplexer = device(root, "/dev/pts/ptmx", 5, 2)?;
    let master = proc.reopen(multiplexer, OFlags::RDWR | OFlags::NOCTTY)?;
    unlockpt(&master)?;
    let slave = slave_of(&master)?;
    Ok((master, slave))
}

pub fn slave_of(master: impl AsFd) -> io::Result<OwnedFd> {
    Ok(ioctl_tiocgptpeer(master, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?)
}

/// Names the root's `/dev/null`.
pub fn null(root: &Root) -> io::Result<OwnedFd> {
    device(root, "/dev/null", 1, 3)
}

fn device(root: &Root, path: &str, major: u32, minor: u32) -> io::Result<OwnedFd> {
    let handle = root.resolve(Path::new(path))?;
    let status = rustix::fs::fstat(&handle)?;
    if FileType::from_raw_mode(status.st_mode) != FileType::CharacterDevice || status.st_rdev != makedev(major, minor) {
        return Err(io::Error::other(format!("{path} is not the character device {major}:{minor}")));
    }
    Ok(handle)
}

pub fn resize(master: impl AsFd, width: u16, height: u16) -> io::Result<()> {
    Ok(tcsetwinsize(master, Winsize { ws_row: height, ws_col: width, ws_xpixel: 0, ws_ypixel: 0 })?)
}
