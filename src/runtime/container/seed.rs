//! Copying a folder out of a root in which nothing runs yet.

use std::fs::{self, Metadata};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, OFlags, Timespec, Timestamps, XattrFlags};

use crate::linux::confined::{Root, descriptor_path};
use crate::linux::files::if_present;

/// The kernel's limit on a list of attribute names, and on one value.
const XATTR_LIMIT: usize = 64 << 10;

/// Creates `target` as a copy of `path` in the root, or empty and owned by `owner` if that is absent.
/// Only `path` is resolved, inside the root; no symlink below it is followed.
pub fn copy_folder(root: &Root, path: &Path, target: &Path, owner: (u32, u32)) -> io::Result<()> {
    fs::create_dir(target)?;
    let Some(source) = if_present(root.open_with(path, OFlags::PATH | OFlags::DIRECTORY))? else {
        lchown(target, Some(owner.0), Some(owner.1))?;
        return fs::set_permissions(target, fs::Permissions::from_mode(0o755));
    };
    let mut folders = vec![(descriptor_path(&source).join("."), target.to_owned())];
    while let Some((from, to)) = folders.pop() {
        for entry in fs::read_dir(&from)? {
            let entry = entry?;
            let (from, to, metadata) = (entry.path(), to.join(entry.file_name()), entry.metadata()?);
            if metadata.is_dir() {
                fs::create_dir(&to)?;
                folders.push((from, to));
                continue;
            } else if metadata.is_symlink() {
                symlink(fs::read_link(&from)?, &to)?;
            } else if metadata.is_file() {
                fs::copy(&from, &to)?;
            } else {
                rustix::fs::mknodat(
                    CWD,
                    &to,
                    rustix::fs::FileType::from_raw_mode(metadata.mode()),
                    0.into(),
                    metadata.rdev(),
                )?;
            }
            copy_attributes(&from, &to, &metadata)?;
        }
        copy_attributes(&from, &to, &fs::symlink_metadata(&from)?)?;
    }
    Ok(())
}

/// The owner comes first, since changing it clears setuid bits and file capabilities.
fn copy_attributes(from: &Path, to: &Path, metadata: &Metadata) -> io::Result<()> {
    lchown(to, Some(metadata.uid()), Some(metadata.gid()))?;
    if !metadata.is_symlink() {
        fs::set_permissions(to, metadata.permissions())?;
    }
    let (mut names, mut value) = (Vec::with_capacity(XATTR_LIMIT), Vec::with_capacity(XATTR_LIMIT));
    rustix::fs::llistxattr(from, rustix::buffer::spare_capacity(&mut names))?;
    for name in names.split(|byte| *byte == 0).filter(|name| !name.is_empty() && *name != b"security.selinux") {
        value.clear();
        rustix::fs::lgetxattr(from, name, rustix::buffer::spare_capacity(&mut value))?;
        rustix::fs::lsetxattr(to, name, &value, XattrFlags::empty())?;
    }
    let modified = Timespec { tv_sec: metadata.mtime(), tv_nsec: metadata.mtime_nsec() };
    let times = Timestamps { last_access: modified, last_modification: modified };
    Ok(rustix::fs::utimensat(CWD, to, &times, AtFlags::SYMLINK_NOFOLLOW)?)
}
