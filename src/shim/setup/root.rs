//! Building a container's root: gather detached mounts, attach them by descriptor, mask, pivot.

use std::os::fd::{AsFd, OwnedFd};
use std::path::Path;

use oci_spec::runtime::{Linux, Spec};
use rustix::fs::{FileType, OFlags, ResolveFlags};
use rustix::io::Errno;

use super::devices;
use super::mounts::{self, Prepared};
use crate::error;
use crate::error::{Context, Result};
use crate::linux::cgroup::Cgroup;
use crate::linux::confined::{Entry, Root, file_type};
use crate::linux::files::if_present;
use crate::linux::mount::{self, Depth, Mount, Propagation, READ_ONLY};
use crate::linux::private_proc::PrivateProc;
use crate::linux::terminal;

/// Everything that the root needs from the host, held as descriptors.
pub struct RootPlan<'a> {
    tree: Tree<'a>,
    mounts: Vec<Prepared>,
}

/// The container's root mount, and the way to attach things below it.
pub struct Tree<'a> {
    linux: &'a Linux,
    proc: &'a PrivateProc,
    is_read_only: bool,
    mount: Mount,
    root: Root,
    has_shared_mounts: bool,
}

impl<'a> RootPlan<'a> {
    pub fn gather(spec: &'a Spec, cgroup: &Cgroup, proc: &'a PrivateProc) -> Result<Self> {
        let (Some(rootfs), Some(linux)) = (spec.root(), spec.linux()) else {
            return Err(error!(Invalid, "the spec has no root or no linux section"));
        };
        let mount =
            Mount::bind_path(rootfs.path(), Depth::Top).context(|| format!("bind {}", rootfs.path().display()))?;
        mount.set_propagation(Propagation::Private, Depth::Top)?;
        let root = Root::from(mount.as_fd().try_clone_to_owned()?);
        devices::create_strays(&root, linux)?;

        let has_terminal = spec.process().as_ref().and_then(|process| process.terminal()) == Some(true);
        let mut mounts = Vec::new();
        for entry in spec.mounts().iter().flatten() {
            let prepared = mounts::prepare(entry, linux, cgroup, proc);
            mounts.extend(prepared.context(|| format!("prepare {}", entry.destination().display()))?);
            if entry.destination() == Path::new("/dev")
                && entry.typ().as_deref() == Some("tmpfs")
                && let Some(Prepared { mount: Some(dev), .. }) = mounts.last()
            {
                devices::populate(&Root::from(dev.as_fd().try_clone_to_owned()?), linux, has_terminal)?;
            }
        }
        let is_read_only = rootfs.readonly() == Some(true);
        Ok(Self { tree: Tree { linux, proc, is_read_only, mount, root, has_shared_mounts: false }, mounts })
    }

    /// Attaches the root at `place`, and every mount below it.
    pub fn assemble(self, place: &Path, proc: Mount) -> Result<Tree<'a>> {
        let Self { mut tree, mounts } = self;
        tree.mount.attach_path(place).context(|| "attach the root")?;
        for Prepared { destination, mount, is_shared } in mounts {
            tree.add(mount.as_ref().unwrap_or(&proc), &destination)
                .context(|| format!("mount {}", destination.display()))?;
            tree.has_shared_mounts |= is_shared;
        }
        Ok(tree)
    }
}

impl Tree<'_> {
    pub fn create_folder(&self, path: &Path) -> Result<()> {
        self.root
            .ensure(path, Entry::Folder)
            .map(drop)
            .context(|| format!("create the working directory {}", path.display()))
    }

    /// Applies the masks and read-only settings, and makes this the process's root.
    pub fn enter(self) -> Result<Root> {
        for path in self.linux.readonly_paths().iter().flatten().map(Path::new) {
            self.make_read_only(path).context(|| format!("make {} read-only", path.display()))?;
        }
        for path in self.linux.masked_paths().iter().flatten().map(Path::new) {
            self.mask(path).context(|| format!("mask {}", path.display()))?;
        }
        if self.is_read_only {
            self.mount.restrict(READ_ONLY, Depth::Top).context(|| "make the root read-only")?;
        }
        self.mount.become_root().context(|| "pivot to the root")?;
        if self.has_shared_mounts {
            self.mount.set_propagation(Propagation::Shared, Depth::Top).context(|| "make the root shared")?;
        }
        Ok(self.root)
    }

    fn add(&self, mount: &Mount, destination: &Path) -> Result<()> {
        let is_folder = file_type(mount)? == FileType::Directory;
        let target = self.root.ensure(destination, if is_folder { Entry::Folder } else { Entry::File })?;
        if ["/proc", "/sys"].map(Path::new).contains(&destination) {
            // Through a symlink, the masks would miss (CVE-2023-27561).
            let name = destination.file_name().unwrap_or_default();
            rustix::fs::openat2(&self.root, name, OFlags::PATH | OFlags::CLOEXEC, 0.into(), ResolveFlags::NO_SYMLINKS)
                .context(|| "it must be a plain folder in the image")?;
        }
        let place = mount::locate(&target)?;
        if place.is_mount_root && place.mount_id == mount::locate(&self.mount)?.mount_id {
            return Err(error!(Invalid, "it leads to the container's root"));
        }
        self.attach(mount, &target)
    }

    /// A mount on a Bidirectional volume would appear on the host and outlive the container. So the
    /// volume leaves its peer group for the moment of attaching, and then rejoins it.
    fn attach(&self, mount: &Mount, target: &OwnedFd) -> Result<()> {
        if !self.has_shared_mounts {
            return Ok(mount.attach(target)?);
        }
        let parent = self.mount_holding(target)?;
        let peer = Mount::bind(&parent, Depth::Top)?;
        parent.set_propagation(Propagation::Private, Depth::Top)?;
        mount.attach(target)?;
        match peer.share_group_with(&parent) {
            // It was private all along.
            Err(error) if Errno::from_io_error(&error) == Some(Errno::INVAL) => Ok(()),
            result => Ok(result?),
        }
    }

    /// The path only suggests candidates; the mount id decides.
    fn mount_holding(&self, target: &OwnedFd) -> Result<Mount> {
        let (wanted, path, top) =
            (mount::locate(target)?.mount_id, self.proc.path_of(target)?, Root::open(Path::new("/"))?);
        let is_its_root =
            |folder: &OwnedFd| mount::locate(folder).is_ok_and(|at| at.mount_id == wanted && at.is_mount_root);
        let found = path.ancestors().filter_map(|ancestor| top.resolve(ancestor).ok()).find(is_its_root);
        found.map(Mount::from).ok_or_else(|| error!(Failed, "it was moved meanwhile"))
    }

    fn make_read_only(&self, path: &Path) -> Result<()> {
        let Some(target) = self.existing(path)? else { return Ok(()) };
        let view = Mount::bind(&target, Depth::Tree)?;
        view.restrict(READ_ONLY, Depth::Tree)?;
        self.attach(&view, &target)
    }

    fn mask(&self, path: &Path) -> Result<()> {
        let Some(target) = self.existing(path)? else { return Ok(()) };
        let cover = match file_type(&target)? {
            FileType::Directory => Mount::empty()?,
            _ => Mount::bind(terminal::null(&self.root)?, Depth::Top)?,
        };
        self.attach(&cover, &target)
    }

    fn existing(&self, path: &Path) -> Result<Option<OwnedFd>> {
        match if_present(self.root.resolve(path)) {
            Err(error) if error.kind() == std::io::ErrorKind::NotADirectory => Ok(None),
            result => Ok(result?),
        }
    }
}
