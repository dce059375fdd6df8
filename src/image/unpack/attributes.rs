//! A file's owner, mode, extended attributes and time.

use std::collections::BTreeMap;
use std::ffi::OsStr;
use std::os::fd::AsFd;

use rustix::fs::{self, AtFlags, Gid, Mode, Timespec, Timestamps, Uid, XattrFlags};
use rustix::io::Errno;

use crate::error::{Context, Result};
use crate::linux::confined::descriptor_path;

/// The kernel's bound on one value, and on the list of names.
const MAX_XATTR: usize = 64 << 10;

#[derive(Clone)]
pub struct Attributes {
    pub uid: u32,
    pub gid: u32,
    pub mode: u32,
    pub xattrs: BTreeMap<Vec<u8>, Vec<u8>>,
    pub modified: Timespec,
}

/// Whether an archive may set this attribute. The others steer overlayfs or the host's labels.
pub fn is_portable(name: &[u8]) -> bool {
    !name.starts_with(b"trusted.") && !name.starts_with(b"user.overlay.") && name != b"security.selinux"
}

impl Attributes {
    /// Of a folder that no layer describes.
    pub const IMPLIED: Self =
        Self { uid: 0, gid: 0, mode: 0o755, xattrs: BTreeMap::new(), modified: Timespec { tv_sec: 0, tv_nsec: 0 } };

    pub fn read(file: impl AsFd) -> Result<Self> {
        let status = fs::fstat(&file)?;
        let mut names = Vec::with_capacity(MAX_XATTR);
        tolerate(fs::flistxattr(&file, rustix::buffer::spare_capacity(&mut names)).map(drop))?;
        let mut xattrs = BTreeMap::new();
        for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && is_portable(name)) {
            let mut value = Vec::with_capacity(MAX_XATTR);
            fs::fgetxattr(&file, name, rustix::buffer::spare_capacity(&mut value))?;
            xattrs.insert(name.to_vec(), value.to_vec());
        }
        let modified = Timespec { tv_sec: status.st_mtime as _, tv_nsec: status.st_mtime_nsec as _ };
        Ok(Self { uid: status.st_uid, gid: status.st_gid, mode: status.st_mode & 0o7777, xattrs, modified })
    }

    pub fn grants_the_same(&self, other: &Self) -> bool {
        (self.uid, self.gid, self.mode, &self.xattrs) == (other.uid, other.gid, other.mode, &other.xattrs)
    }

    /// Sets all but the time. The owner goes first, since changing it clears setuid bits and file
    /// capabilities. `owned_by_root` says that the file is known to be root's already.
    pub fn apply(&self, file: impl AsFd, owned_by_root: bool) -> Result<()> {
        if !owned_by_root || (self.uid, self.gid) != (0, 0) {
            fs::fchown(&file, Some(Uid::from_raw(self.uid)), Some(Gid::from_raw(self.gid)))
                .context(|| "set the owner")?;
        }
        fs::fchmod(&file, Mode::from(self.mode))?;
        self.set_xattrs(|name, value| fs::fsetxattr(&file, name, value, XattrFlags::empty()))
    }

    /// Sets everything on a symlink, device or FIFO that the caller has just made in `folder`.
    pub fn apply_at(&self, folder: impl AsFd, name: &OsStr, is_symlink: bool) -> Result<()> {
        let (uid, gid) = (Uid::from_raw(self.uid), Gid::from_raw(self.gid));
        fs::chownat(&folder, name, Some(uid), Some(gid), AtFlags::SYMLINK_NOFOLLOW).context(|| "set the owner")?;
        if !is_symlink {
            fs::chmodat(&folder, name, Mode::from(self.mode), AtFlags::empty())?;
        }
        self.set_xattrs(|key, value| match key.starts_with(b"user.") {
            // The kernel has these on files and folders only.
            true => Ok(()),
            false => fs::lsetxattr(descriptor_path(&folder).join(name), key, value, XattrFlags::empty()),
        })?;
        Ok(fs::utimensat(&folder, name, &times(self.modified), AtFlags::SYMLINK_NOFOLLOW)?)
    }

    fn set_xattrs(&self, set: impl Fn(&[u8], &[u8]) -> rustix::io::Result<()>) -> Result<()> {
        self.xattrs.iter().try_for_each(|(name, value)| {
            tolerate(set(name, value)).context(|| format!("set the attribute {}", name.escape_ascii()))
        })
    }
}

pub fn times(modified: Timespec) -> Timestamps {
    Timestamps { last_access: modified, last_modification: modified }
}

/// Archives made on other systems carry attributes that Linux has no place for.
fn tolerate(result: rustix::io::Result<()>) -> rustix::io::Result<()> {
    result.or_else(|errno| if errno == Errno::NOTSUP { Ok(()) } else { Err(errno) })
}
