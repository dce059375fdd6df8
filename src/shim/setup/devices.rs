//! Device nodes: the standard set in a fresh `/dev`, and those that the spec adds.

use std::os::fd::AsFd;
use std::path::Path;

use oci_spec::runtime::{Linux, LinuxDevice, LinuxDeviceType};
use rustix::fs::{self, AtFlags, FileType, Gid, Mode, Uid, makedev};
use rustix::io::Errno;

use crate::error::{Context, Result};
use crate::linux::confined::{Entry, Root};
use crate::linux::userns::host_id;

const STANDARD: [(&str, u32, u32); 6] =
    [("null", 1, 3), ("zero", 1, 5), ("full", 1, 7), ("random", 1, 8), ("urandom", 1, 9), ("tty", 5, 0)];
const LINKS: [(&str, &str); 6] = [
    ("fd", "/proc/self/fd"),
    ("stdin", "/proc/self/fd/0"),
    ("stdout", "/proc/self/fd/1"),
    ("stderr", "/proc/self/fd/2"),
    ("core", "/proc/kcore"),
    ("ptmx", "pts/ptmx"),
];

/// Fills a new, empty tmpfs that will be `/dev`.
pub fn populate(dev: &Root, linux: &Linux, has_terminal: bool) -> Result<()> {
    for (name, major, minor) in STANDARD {
        fs::mknodat(dev, name, FileType::CharacterDevice, Mode::from(0o666), makedev(major, minor))
            .context(|| format!("create /dev/{name}"))?;
    }
    for (name, target) in LINKS {
        fs::symlinkat(target, dev, name).context(|| format!("create /dev/{name}"))?;
    }
    if has_terminal {
        dev.ensure(Path::new("console"), Entry::File)?;
    }
    for device in linux.devices().iter().flatten() {
        if let Ok(path) = device.path().strip_prefix("/dev") {
            create(dev, path, device, linux)?;
        }
    }
    Ok(())
}

/// Creates, in the root filesystem, the devices whose paths are outside `/dev`.
pub fn create_strays(root: &Root, linux: &Linux) -> Result<()> {
    let mut strays = linux.devices().iter().flatten().filter(|device| !device.path().starts_with("/dev"));
    strays.try_for_each(|device| create(root, device.path(), device, linux))
}

/// A name that is taken stays as it is.
fn create(root: &Root, path: &Path, device: &LinuxDevice, linux: &Linux) -> Result<()> {
    let kind = match device.typ() {
        LinuxDeviceType::B => FileType::BlockDevice,
        LinuxDeviceType::P => FileType::Fifo,
        _ => FileType::CharacterDevice,
    };
    let uid = host_id(linux.uid_mappings().as_deref().unwrap_or_default(), device.uid().unwrap_or(0));
    let gid = host_id(linux.gid_mappings().as_deref().unwrap_or_default(), device.gid().unwrap_or(0));
    let make = || -> Result<()> {
        let (Some(parent), Some(name)) = (path.parent(), path.file_name()) else { return Err(Errno::INVAL.into()) };
        let folder = root.ensure(parent, Entry::Folder)?;
        let mode = Mode::from(device.file_mode().unwrap_or(0o666) & 0o777);
        match fs::mknodat(&folder, name, kind, mode, makedev(device.major() as u32, device.minor() as u32)) {
            Err(Errno::EXIST) => return Ok(()),
            result => result?,
        }
        Ok(fs::chownat(
            folder.as_fd(),
            name,
            uid.map(Uid::from_raw),
            gid.map(Gid::from_raw),
            AtFlags::SYMLINK_NOFOLLOW,
        )?)
    };
    make().context(|| format!("create device {}", device.path().display()))
}
