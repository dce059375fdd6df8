//! A pod's files on the host. All calls block.
//!
//! ```text
//! logs/<container>/<attempt>.log      volumes/<volume>/      subpaths/<container>.<index>
//! endings/<container>                 etc/hosts              tmp/<container>/  (the `host` image's)
//! ```

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, PermissionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::FileType;

use crate::error::{Context, Result};
use crate::linux::confined::{self, Entry, Root};
use crate::linux::files;
use crate::linux::mount::{self, Attributes, Depth, Mount, Propagation};

#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn logs(&self) -> PathBuf {
        self.0.join("logs")
    }

    /// A log's path below [`Self::logs`].
    pub fn log_name(container: &str, attempt: u32) -> String {
        format!("{container}/{attempt}.log")
    }

    pub fn log(&self, container: &str, attempt: u32) -> PathBuf {
        self.logs().join(Self::log_name(container, attempt))
    }

    /// Where a log goes when it is rotated.
    pub fn older(log: &Path) -> PathBuf {
        log.with_added_extension("1")
    }

    pub fn volume(&self, name: &str) -> PathBuf {
        self.0.join("volumes").join(name)
    }

    pub fn ending(&self, container: &str) -> PathBuf {
        self.0.join("endings").join(container)
    }

    pub fn etc(&self, name: &str) -> PathBuf {
        self.0.join("etc").join(name)
    }

    /// Mounts a place inside a volume where no container can swap it, and returns that mount
    /// (CVE-2017-1002101, CVE-2021-25741). A missing place becomes a folder with the volume's mode.
    pub fn pin(&self, container: &str, index: usize, volume: &Path, sub_path: &Path) -> Result<PathBuf> {
        let (root, target) = (Root::open(volume)?, self.0.join("subpaths").join(format!("{container}.{index}")));
        let mut place = PathBuf::new();
        for part in sub_path {
            place.push(part);
            if files::if_present(root.resolve(&place))?.is_none() {
                let made = root.ensure(&place, Entry::Folder)?;
                fs::set_permissions(confined::descriptor_path(&made), fs::metadata(volume)?.permissions())?;
            }
        }
        let source = root.resolve(sub_path)?;
        mount::unmount(&target)?;
        fs::remove_dir(&target).or_else(|_| files::if_present(fs::remove_file(&target)).map(drop))?;
        match confined::file_type(&source)? {
            FileType::Directory => make_dir(&target, 0o700)?,
            _ => write(&target, b"", 0o600)?,
        }
        let bind = Mount::bind(&source, Depth::Top)?;
        // As a peer of its source, unmounting it later would unmount what the host has put below.
        bind.set_propagation(Propagation::Slave, Depth::Top)?;
        bind.attach_path(&target)?;
        Ok(target)
    }

    /// Refuses a symlink that would lead [`Self::release`] elsewhere.
    pub fn ensure_no_symlinks(&self) -> Result<()> {
        let volumes = self.0.join("volumes");
        [&self.0, &self.0.join("subpaths"), &volumes]
            .into_iter()
            .try_for_each(|path| files::ensure_no_symlink(path))?;
        files::list(&volumes)?.iter().try_for_each(|volume| files::ensure_no_symlink(volume))
    }

    /// Removes all but the logs. No container may be running.
    pub fn release(&self) -> Result<()> {
        for pin in files::list(&self.0.join("subpaths"))? {
            mount::unmount(&pin)?;
        }
        // A Bidirectional mount can leave anything mounted anywhere in a volume.
        let mut folders = files::list(&self.0.join("volumes"))?;
        while let Some(folder) = folders.pop() {
            if mount::unmount(&folder).is_ok() {
                let inner = fs::read_dir(folder).into_iter().flatten().flatten();
                folders.extend(
                    inner.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
                );
            }
        }
        ["subpaths", "volumes", "tmp"].iter().try_for_each(|part| files::remove_tree(&self.0.join(part)))
    }

    pub fn remove(&self) -> Result<()> {
        self.release()?;
        files::remove_tree(&self.0)
    }
}

/// Creates a folder with exactly this mode, unless it exists.
pub fn make_dir(path: &Path, mode: u32) -> Result<()> {
    if !path.exists() {
        files::create_private_dir(path)?;
        fs::set_permissions(path, Permissions::from_mode(mode))?;
    }
    Ok(())
}

/// Writes a new file with exactly this mode. Whoever has the old one mounted keeps it.
pub fn write(path: &Path, content: &[u8], mode: u32) -> Result<()> {
    files::create_private_dir(path.parent().unwrap_or(path))?;
    files::remove_file(path)?;
    let write = || {
        let mut file = File::options().write(true).create_new(true).mode(0o600).open(path)?;
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(mode))
    };
    write().context(|| format!("write {}", path.display()))
}

/// Makes `path` a tmpfs, unless it is one already.
pub fn make_tmpfs(path: &Path, size: i64) -> Result<()> {
    make_dir(path, 0o700)?;
    if fs::metadata(path)?.dev() == fs::metadata(path.join(".."))?.dev() {
        let tmpfs = Mount::new("tmpfs", &[format!("size={size}"), "mode=1777".into()], Attributes::empty());
        tmpfs.and_then(|tmpfs| tmpfs.attach_path(path)).context(|| format!("mount a tmpfs on {}", path.display()))?;
    }
    Ok(())
}
