//! SELinux: whether it runs, and labels for processes and files.

use std::fs;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::LazyLock;

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, XattrFlags};
use rustix::io::Errno;

use super::confined::descriptor_path;
use super::private_proc::PrivateProc;
use crate::error::{Context, Result};

/// Whether a policy is loaded: without one, every process has the label `kernel`.
pub fn enabled() -> bool {
    static ENABLED: LazyLock<bool> = LazyLock::new(|| {
        Path::new("/sys/fs/selinux/enforce").exists()
            && fs::read("/proc/self/attr/current").is_ok_and(|label| !label.starts_with(b"kernel"))
    });
    *ENABLED
}

/// Labels this process, and any that it clones, from the next `execve` on.
pub fn enter_on_exec(proc: &PrivateProc, label: &str) -> Result<()> {
    proc.write("thread-self/attr/exec", label).context(|| format!("take SELinux label {label}"))
}

/// The mount option that gives a whole filesystem one label.
pub fn mount_option(label: &str) -> String {
    format!("context=\"{label}\"")
}

/// Labels a tree. It walks by descriptor, because a running container may be changing it.
pub fn relabel(path: &Path, label: &str) -> Result<()> {
    let walk = || relabel_entry(&rustix::fs::open(path, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?, label, 256);
    walk().context(|| format!("relabel {}", path.display()))
}

fn relabel_entry(entry: &OwnedFd, label: &str, depth_left: u32) -> Result<(), Errno> {
    match rustix::fs::setxattr(descriptor_path(entry), "security.selinux", label.as_bytes(), XattrFlags::empty()) {
        // The filesystem has one label for all its files.
        Err(Errno::NOTSUP) => return Ok(()),
        result => result?,
    }
    if FileType::from_raw_mode(rustix::fs::statat(entry, "", AtFlags::EMPTY_PATH)?.st_mode) != FileType::Directory {
        return Ok(());
    }
    let depth_left = depth_left.checked_sub(1).ok_or(Errno::NAMETOOLONG)?;
    let listing = rustix::fs::openat(entry, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?;
    for child in Dir::new(listing)? {
        let child = child?;
        if [c".", c".."].contains(&child.file_name()) {
            continue;
        }
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        match rustix::fs::openat(entry, child.file_name(), flags, Mode::empty()) {
            Err(Errno::NOENT) => {}
            opened => relabel_entry(&opened?, label, depth_left)?,
        }
    }
    Ok(())
}
