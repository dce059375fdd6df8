//! Overlay mounts of any number of layers, optionally id-mapped.

use std::ffi::CString;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd};
use std::path::{Path, PathBuf};

use nix::sched::{CloneFlags, unshare};
use rustix::fs::{Mode, OFlags};
use rustix::mount::MountFlags;

use super::files;
use super::mount::{self, Depth, Mount, Propagation};
use crate::ensure;
use crate::error::{Context, Result};

/// The kernel's limit on lower layers.
const MAX_LAYERS: usize = 500;

pub struct Overlay<'a> {
    /// Topmost first. Without `writable` there must be at least two.
    pub layers: &'a [PathBuf],
    /// The upper and work folders. Their content is disposable: nothing is ever flushed, so
    /// unmounting never waits for the disk, and they can be mounted only once.
    pub writable: Option<(&'a Path, &'a Path)>,
    /// Shows the layers' owners as this user namespace maps them.
    pub userns: Option<BorrowedFd<'a>>,
    /// An SELinux `context=` option.
    pub context: Option<String>,
}

impl Overlay<'_> {
    /// Mounts on `target`. Changes the working folder of the calling thread only.
    pub fn mount(&self, target: &Path) -> Result<()> {
        ensure!(self.layers.len() <= MAX_LAYERS, Invalid, "an overlay takes at most {MAX_LAYERS} layers");
        let Some(userns) = self.userns else { return self.mount_layers(self.layers, target) };
        // Kernels before 6.15 want id-mapped layers attached somewhere while the overlay is made.
        let scaffold = Self::scaffold(target);
        let mounted =
            attach_mapped(self.layers, userns, &scaffold).and_then(|mapped| self.mount_layers(&mapped, target));
        mount::unmount(&scaffold)?;
        mounted
    }

    /// Undoes [`Overlay::mount`], even one that was interrupted.
    pub fn unmount(target: &Path) -> Result<()> {
        mount::unmount(&Self::scaffold(target))?;
        mount::unmount(target)
    }

    fn scaffold(target: &Path) -> PathBuf {
        target.with_extension("layers")
    }

    /// The options must fit one page, so each folder is named by a descriptor number, relative to
    /// `/proc/self/fd`. That also keeps commas and colons in paths out of the option syntax.
    fn mount_layers(&self, layers: &[PathBuf], target: &Path) -> Result<()> {
        let mut held: Vec<OwnedFd> = Vec::new();
        let mut name = |folder: &Path| -> Result<String> {
            let flags = OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC;
            let fd = rustix::fs::open(folder, flags, Mode::empty()).context(|| format!("open {}", folder.display()))?;
            let number = fd.as_raw_fd().to_string();
            held.push(fd);
            Ok(number)
        };
        let lower = layers.iter().map(|layer| name(layer)).collect::<Result<Vec<_>>>()?;
        let mut options = vec![format!("lowerdir={},index=off,metacopy=off", lower.join(":"))];
        if let Some((upper, work)) = self.writable {
            options.push(format!("upperdir={},workdir={},volatile", name(upper)?, name(work)?));
        }
        options.extend(self.context.clone());
        let options = CString::new(options.join(","))?;
        let flags = if self.writable.is_some() { MountFlags::empty() } else { MountFlags::RDONLY };

        unshare(CloneFlags::CLONE_FS)?;
        rustix::process::chdir("/proc/self/fd")?;
        let mounted = rustix::mount::mount("overlay", target, "overlay", flags, options.as_c_str());
        rustix::process::chdir("/")?;
        mounted.context(|| format!("mount an overlay on {}", target.display()))
    }
}

fn attach_mapped(layers: &[PathBuf], userns: BorrowedFd, scaffold: &Path) -> Result<Vec<PathBuf>> {
    files::create_private_dir(scaffold)?;
    let holder = Mount::new("tmpfs", &["mode=700"], mount::INERT)?;
    holder.attach_path(scaffold)?;
    let attach = |layer: &Path, place: PathBuf| -> Result<PathBuf> {
        let mapped = Mount::bind_path(layer, Depth::Top)?;
        mapped.set_propagation(Propagation::Private, Depth::Top)?;
        mapped.map_ids(userns, Depth::Top)?;
        files::create_private_dir(&place)?;
        mapped.attach_path(&place)?;
        Ok(place)
    };
    let mapped = layers.iter().enumerate().map(|(index, layer)| {
        attach(layer, scaffold.join(index.to_string())).context(|| format!("id-map layer {}", layer.display()))
    });
    mapped.collect()
}
