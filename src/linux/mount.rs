//! Mounts as descriptors: made detached, adjusted, then attached to another descriptor.

use std::io;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::path::Path;

use rustix::fs::{AtFlags, CWD, Mode, OFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
pub use rustix::mount::MountAttrFlags as Attributes;
use rustix::mount::{self, FsMountFlags, FsOpenFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags};

use super::checked;
use crate::error::{Context, Result};

pub const READ_ONLY: Attributes = Attributes::MOUNT_ATTR_RDONLY;
/// Nothing on the mount can be executed, gain privilege, or be opened as a device.
pub const INERT: Attributes =
    Attributes::MOUNT_ATTR_NOSUID.union(Attributes::MOUNT_ATTR_NODEV).union(Attributes::MOUNT_ATTR_NOEXEC);

/// Whether an operation includes the mounts below.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Depth {
    Top,
    Tree,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Propagation {
    Private,
    Slave,
    Shared,
}

/// The root of a mount. One that is dropped without being attached disappears.
pub struct Mount(OwnedFd);

impl Mount {
    /// Makes a new, detached filesystem. Options are `key` or `key=value`.
    pub fn new(kind: &str, options: &[impl AsRef<str>], attributes: Attributes) -> io::Result<Self> {
        let context = mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
        mount::fsconfig_set_string(&context, "source", kind)?;
        for option in options {
            match option.as_ref().split_once('=') {
                Some((key, value)) => mount::fsconfig_set_string(&context, key, value.trim_matches('"'))?,
                None => mount::fsconfig_set_flag(&context, option.as_ref())?,
            }
        }
        mount::fsconfig_create(&context)?;
        Ok(Self(mount::fsmount(&context, FsMountFlags::FSMOUNT_CLOEXEC, attributes)?))
    }

    /// A detached, empty, read-only folder.
    pub fn empty() -> io::Result<Self> {
        Self::new("tmpfs", &["ro", "mode=555"], INERT | READ_ONLY)
    }

    /// A detached bind of a trusted path. It starts in its source's peer group.
    pub fn bind_path(source: &Path, depth: Depth) -> io::Result<Self> {
        Self::clone_tree(CWD, source, depth)
    }

    /// A detached bind of an open file or folder. It starts in its source's peer group.
    pub fn bind(source: impl AsFd, depth: Depth) -> io::Result<Self> {
        Self::clone_tree(source, Path::new(""), depth)
    }

    fn clone_tree(folder: impl AsFd, path: &Path, depth: Depth) -> io::Result<Self> {
        let mut flags =
            OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_EMPTY_PATH;
        flags.set(OpenTreeFlags::AT_RECURSIVE, depth == Depth::Tree);
        Ok(Self(mount::open_tree(folder, path, flags)?))
    }

    /// Adds attributes; those that the mount has stay.
    pub fn restrict(&self, attributes: Attributes, depth: Depth) -> io::Result<()> {
        self.change(depth, attributes.bits().into(), 0, None)
    }

    pub fn set_propagation(&self, propagation: Propagation, depth: Depth) -> io::Result<()> {
        let flag = match propagation {
            Propagation::Private => libc::MS_PRIVATE,
            Propagation::Slave => libc::MS_SLAVE,
            Propagation::Shared => libc::MS_SHARED,
        };
        self.change(depth, 0, flag, None)
    }

    /// Shows the files' owners as a user namespace maps them. Only for a detached mount.
    pub fn map_ids(&self, userns: impl AsFd, depth: Depth) -> io::Result<()> {
        self.change(depth, Attributes::MOUNT_ATTR_IDMAP.bits().into(), 0, Some(userns.as_fd()))
    }

    fn change(&self, depth: Depth, set: u64, propagation: u64, userns: Option<BorrowedFd>) -> io::Result<()> {
        let flags = libc::AT_EMPTY_PATH | if depth == Depth::Tree { libc::AT_RECURSIVE } else { 0 };
        // struct mount_attr: attributes to set, attributes to clear, propagation, user namespace.
        let change = [set, 0, propagation, userns.map_or(0, |fd| fd.as_raw_fd() as u64)];
        let (mount, size) = (self.0.as_raw_fd(), size_of_val(&change));
        // SAFETY: the kernel only reads the empty path and `size` bytes of `change`, which outlive the call.
        checked(unsafe { libc::syscall(libc::SYS_mount_setattr, mount, c"".as_ptr(), flags, change.as_ptr(), size) })?;
        Ok(())
    }

    /// Attaches the mount on an open file or folder.
    pub fn attach(&self, target: impl AsFd) -> io::Result<()> {
        self.move_to(target, MoveMountFlags::empty())
    }

    /// Attaches the mount on a trusted path.
    pub fn attach_path(&self, target: &Path) -> io::Result<()> {
        self.attach(rustix::fs::open(target, OFlags::PATH | OFlags::CLOEXEC, Mode::empty())?)
    }

    /// Gives the private mount `other` this mount's peers and master.
    pub fn share_group_with(&self, other: &Mount) -> io::Result<()> {
        self.move_to(other, MoveMountFlags::MOVE_MOUNT_SET_GROUP)
    }

    fn move_to(&self, target: impl AsFd, extra: MoveMountFlags) -> io::Result<()> {
        let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
        Ok(mount::move_mount(&self.0, "", target, "", flags | extra)?)
    }

    /// Makes this attached mount the namespace's root, and drops every mount outside it.
    pub fn become_root(&self) -> io::Result<()> {
        rustix::process::fchdir(&self.0)?;
        rustix::process::pivot_root(".", ".")?;
        mount::unmount(".", UnmountFlags::DETACH)?;
        Ok(rustix::process::chdir("/")?)
    }
}

impl AsFd for Mount {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// For a descriptor that names the root of a mount.
impl From<OwnedFd> for Mount {
    fn from(root: OwnedFd) -> Self {
        Self(root)
    }
}

/// Where a file sits among the mounts.
pub struct Location {
    pub mount_id: u64,
    pub is_mount_root: bool,
}

pub fn locate(file: impl AsFd) -> io::Result<Location> {
    let status = rustix::fs::statx(file, "", AtFlags::EMPTY_PATH | AtFlags::STATX_DONT_SYNC, StatxFlags::MNT_ID)?;
    let is_mount_root = status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT);
    Ok(Location { mount_id: status.stx_mnt_id, is_mount_root })
}

/// Unmounts without waiting for users. A path that is missing or holds no mount is fine.
pub fn unmount(target: &Path) -> Result<()> {
    match mount::unmount(target, UnmountFlags::DETACH | UnmountFlags::NOFOLLOW) {
        Err(Errno::INVAL | Errno::NOENT) => Ok(()),
        result => result.context(|| format!("unmount {}", target.display())),
    }
}
