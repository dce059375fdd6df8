//! The filesystems that the daemon mounts for a container: its root, and its image volumes.

use std::fs;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use oci_spec::image::Config;
use rustix::fs::FileType;

use super::seed;
use crate::error::{Context, Error, Result};
use crate::linux::confined::{Entry, Root, file_type};
use crate::linux::mount::{Depth, Mount};
use crate::linux::overlay::Overlay;
use crate::linux::private_proc::PrivateProc;
use crate::linux::{files, selinux, userns};
use crate::proto::v1;
use crate::runtime::folders::Folders;
use crate::runtime::sandbox::Isolation;
use crate::runtime::spec::clean;
use crate::shim::bundle::Bundle;

/// A kubelet counts the failures whose message starts with this.
pub const IMAGE_VOLUME_FAILED: &str = "ImageVolumeMountFailed";
const IMAGE_VOLUMES: &str = "images";

/// The layer folders of the root, then of each image volume.
pub type Contents = Vec<Vec<PathBuf>>;

pub fn image_of(mount: &v1::Mount) -> Option<&v1::ImageSpec> {
    mount.image.as_ref().filter(|spec| !spec.image.is_empty())
}

pub fn lead_with_reason(error: Error) -> Error {
    match error.to_string().split_once(&format!("{IMAGE_VOLUME_FAILED}: ")) {
        Some((before, after)) => crate::error!(Failed, "{IMAGE_VOLUME_FAILED}: {before}{after}"),
        None => error,
    }
}

pub fn unmount(bundle: &Bundle) -> Result<()> {
    files::list(&bundle.0.join(IMAGE_VOLUMES))?
        .iter()
        .chain([&bundle.rootfs()])
        .try_for_each(|target| Overlay::unmount(target))
}

/// Volumes are mounted only inside the container, so no user's data is ever below these folders.
pub fn remove_files(bundle: &Bundle, writable: &Path) -> Result<()> {
    bundle.retract()?;
    unmount(bundle)?;
    files::remove_tree(&bundle.0)?;
    files::remove_tree(writable)
}

/// Mounts images as one container should see them. Every method blocks.
pub struct Mounter<'a> {
    folders: &'a Folders,
    bundle: &'a Bundle,
    /// The host's ids for the pod's root.
    root_ids: (u32, u32),
    userns: Option<OwnedFd>,
    label: Option<&'a str>,
}

impl<'a> Mounter<'a> {
    pub fn new(folders: &'a Folders, bundle: &'a Bundle, isolation: &Isolation, label: &'a str) -> Result<Self> {
        let userns =
            isolation.mappings()?.map(|(uids, gids)| userns::create(&PrivateProc::new()?, &uids, &gids)).transpose()?;
        Ok(Self {
            folders,
            bundle,
            root_ids: isolation.root(),
            userns,
            label: Some(label).filter(|label| !label.is_empty()),
        })
    }

    fn mount(&self, layers: &[PathBuf], writable: Option<(&Path, &Path)>, target: &Path) -> Result<Root> {
        files::create_private_dir(target)?;
        let (userns, context) = (self.userns.as_ref().map(AsFd::as_fd), self.label.map(selinux::mount_option));
        Overlay { layers, writable, userns, context }.mount(target)?;
        Ok(Root::open(target)?)
    }

    pub fn mount_root(&self, layers: &[PathBuf], writable: &Path) -> Result<Root> {
        let (upper, work) = (writable.join("upper"), writable.join("work"));
        let make_upper = || -> std::io::Result<()> {
            [writable, &upper, &work].into_iter().try_for_each(fs::create_dir)?;
            // The upper folder is what the container sees as `/`.
            let top = layers.first().map(fs::metadata).transpose()?;
            let (mode, uid, gid) = top.map_or((0o755, 0, 0), |top| (top.mode(), top.uid(), top.gid()));
            chown(&upper, uid.checked_add(self.root_ids.0), gid.checked_add(self.root_ids.1))?;
            fs::set_permissions(&upper, fs::Permissions::from_mode(mode))
        };
        make_upper().context(|| format!("create {}", writable.display()))?;
        self.mount(&[layers, &[self.folders.skeleton()]].concat(), Some((&upper, &work)), &self.bundle.rootfs())
    }

    /// The requested mounts, with each image volume mounted and turned into a read-only bind.
    pub fn mount_image_volumes(&self, requested: &[v1::Mount], contents: &[Vec<PathBuf>]) -> Result<Vec<v1::Mount>> {
        let mut mounts = requested.to_vec();
        for (index, (mount, layers)) in
            mounts.iter_mut().filter(|mount| image_of(mount).is_some()).zip(contents).enumerate()
        {
            let source = self.mount_image(layers, index, &mount.image_sub_path);
            let source =
                source.context(|| format!("{IMAGE_VOLUME_FAILED}: mount an image at {}", mount.container_path))?;
            *mount = v1::Mount::bind(&source, &mount.container_path, true);
        }
        Ok(mounts)
    }

    fn mount_image(&self, layers: &[PathBuf], index: usize, sub_path: &str) -> Result<PathBuf> {
        let padding = [self.folders.empty(), self.folders.skeleton().join("dev")];
        let layers = [layers, &padding[..2usize.saturating_sub(layers.len())]].concat();
        let place = self.bundle.0.join(IMAGE_VOLUMES).join(index.to_string());
        let image = self.mount(&layers, None, &place)?;
        // Bound by descriptor to a name of ours, so that no path of the image's is ever opened again.
        let inside = image.resolve(Path::new(sub_path)).context(|| format!("find the sub-path {sub_path:?}"))?;
        let entry = if file_type(&inside)? == FileType::Directory { Entry::Folder } else { Entry::File };
        let part = place.with_extension("part");
        Mount::bind(inside, Depth::Top)?.attach(Root::open(Path::new("/"))?.ensure(&part, entry)?)?;
        Ok(part)
    }

    /// Gives each VOLUME of the image that is not mounted over a folder of its own, filled from the image.
    pub fn seed_volumes(
        &self,
        root: &Root,
        image: Option<&Config>,
        requested: &[v1::Mount],
        writable: &Path,
    ) -> Result<Vec<v1::Mount>> {
        let declared = image.and_then(|image| image.volumes().as_ref()).into_iter().flatten().map(|path| clean(path));
        let is_free = |path: &PathBuf| {
            path.parent().is_some() && !requested.iter().any(|mount| clean(&mount.container_path) == *path)
        };
        let make = |(index, path): (usize, PathBuf)| {
            let folder = writable.join(format!("volume-{index}"));
            seed::copy_folder(root, &path, &folder, self.root_ids)
                .context(|| format!("fill the image's volume {}", path.display()))?;
            Ok(v1::Mount { selinux_relabel: true, ..v1::Mount::bind(&folder, &path.to_string_lossy(), false) })
        };
        declared.filter(is_free).enumerate().map(make).collect()
    }
}
