//! A procfs that is mounted nowhere, so that nobody can redirect a write to it (CVE-2025-52881).

use std::ffi::OsString;
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{Mode, OFlags};

use super::mount::{INERT, Mount};
use crate::error::{Context, Result};

pub struct PrivateProc(Mount);

impl PrivateProc {
    /// Shows the caller's pid namespace.
    pub fn new() -> Result<Self> {
        Ok(Self(Mount::new("proc", &[] as &[&str], INERT).context(|| "mount a private procfs")?))
    }

    pub fn open(&self, path: &str, flags: OFlags) -> io::Result<OwnedFd> {
        Ok(rustix::fs::openat(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty())?)
    }

    pub fn write(&self, path: &str, value: &str) -> Result<()> {
        let write = || File::from(self.open(path, OFlags::WRONLY)?).write_all(value.as_bytes());
        write().context(|| format!("write {value:?} to /proc/{path}"))
    }

    /// Sets a kernel parameter in the calling thread's namespaces.
    pub fn set_sysctl(&self, name: &str, value: &str) -> Result<()> {
        self.write(&format!("sys/{}", sysctl_path(name)), value).context(|| format!("set sysctl {name}"))
    }

    /// One of the calling thread's namespaces, such as `mnt`.
    pub fn namespace(&self, kind: &str) -> Result<OwnedFd> {
        self.open(&format!("thread-self/ns/{kind}"), OFlags::RDONLY).context(|| format!("open the {kind} namespace"))
    }

    /// The path at which an open file is now.
    pub fn path_of(&self, file: impl AsFd) -> io::Result<PathBuf> {
        let link = rustix::fs::readlinkat(&self.0, format!("thread-self/fd/{}", file.as_fd().as_raw_fd()), Vec::new())?;
        Ok(OsString::from_vec(link.into_bytes()).into())
    }

    /// Really opens the file that a path-only descriptor names.
    pub fn reopen(&self, file: impl AsFd, flags: OFlags) -> io::Result<OwnedFd> {
        self.open(&format!("thread-self/fd/{}", file.as_fd().as_raw_fd()), flags)
    }
}

impl AsFd for PrivateProc {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// A parameter's path under `/proc/sys`. As in sysctl(8), if the first separator is a dot, dots and
/// slashes trade places: `net.ipv4.conf.eth0/100.rp_filter` is about the link `eth0.100`.
pub fn sysctl_path(name: &str) -> String {
    if name.chars().find(|c| matches!(c, '.' | '/')) == Some('/') {
        return name.to_owned();
    }
    let swap = |c| match c {
        '.' => '/',
        '/' => '.',
        other => other,
    };
    name.chars().map(swap).collect()
}
