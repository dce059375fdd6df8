//! Taking and giving back the daemon's two folders.
//!
//! What hull makes there has everyday names, so it counts as hull's only beside a mark, which is
//! written before anything else and removed last.

use std::fs::{self, File, Permissions, TryLockError};
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use super::on_demand;
use crate::error::{Context, Result};
use crate::linux::files::{self, Flush};
use crate::{bail, ensure};

const MARK: &str = ".hull";
const LOST_AND_FOUND: &str = "lost+found";

/// What hull makes in one of its folders. Nothing else there is touched.
pub struct Contents {
    /// The flag that names the folder, and the text of its mark.
    flag: &'static str,
    /// In the order of removal.
    parts: &'static [&'static str],
    /// Parts that may outlast a reset.
    lasting: &'static [&'static str],
}

pub const ROOT: Contents = Contents {
    flag: "--root",
    parts: &["writable", "containers", "sandboxes", "damaged", "network", "images", "empty", "skeleton"],
    lasting: &["standalone"],
};
pub const RUN: Contents =
    Contents { flag: "--run-dir", parts: &["hull.sock", "kubelet.sock", "containers", "sandboxes"], lasting: &[] };

impl Contents {
    /// Makes a folder root-only and marked, and this daemon's for as long as the returned lock is held.
    pub fn claim(&self, folder: &Path) -> Result<(PathBuf, File)> {
        files::create_private_dir(folder)?;
        let context = || format!("use {}", folder.display());
        let lock = File::open(folder).context(context)?;
        match lock.try_lock() {
            Err(TryLockError::WouldBlock) => bail!(
                AlreadyExists,
                "another hull daemon is using {}; use that one, or stop it first (`systemctl stop hull`)",
                folder.display()
            ),
            locked => locked.context(|| format!("lock {}", folder.display()))?,
        }
        self.ensure_ours(folder)?;
        make_private(folder, &lock).context(context)?;
        if !folder.join(MARK).exists() {
            files::replace(&folder.join(MARK), self.flag.as_bytes(), Flush::Yes)?;
        }
        Ok((folder.canonicalize().context(context)?, lock))
    }

    /// Refuses a folder in which hull would take somebody else's files for its own.
    pub fn ensure_ours(&self, folder: &Path) -> Result<()> {
        // An empty part may be a disk that was mounted for hull.
        let is_empty =
            |part: &Path| files::list(part).is_ok_and(|all| all.iter().all(|it| it.ends_with(LOST_AND_FOUND)));
        let used = self.parts(folder).chain(present(folder, self.lasting)).find(|part| !is_empty(part));
        let path = folder.join(MARK);
        let mark = files::if_present(fs::read_to_string(&path)).context(|| format!("read {}", path.display()))?;
        match (mark, used) {
            (Some(mark), _) if mark != self.flag => {
                bail!(Precondition, "{} is not hull's {}; check --root and --run-dir", folder.display(), self.flag)
            }
            (None, Some(part)) => {
                bail!(Precondition, "hull did not make {}; check {}, or name a new folder", part.display(), self.flag)
            }
            _ => Ok(()),
        }
    }

    /// The parts that [`Self::clear`] would remove.
    pub fn parts(&self, folder: &Path) -> impl Iterator<Item = PathBuf> {
        present(folder, self.parts)
    }

    /// Removes the parts, and then the mark unless something lasts.
    pub fn clear(&self, folder: &Path) -> Result<()> {
        self.parts(folder).try_for_each(|part| files::remove_own_tree(&part))?;
        if present(folder, self.lasting).next().is_none() {
            files::remove_file(&folder.join(MARK))?;
        }
        Ok(())
    }
}

fn present(folder: &Path, names: &[&str]) -> impl Iterator<Item = PathBuf> {
    names.iter().map(move |name| folder.join(name)).filter(|part| fs::symlink_metadata(part).is_ok())
}

fn make_private(path: &Path, folder: &File) -> Result<()> {
    if folder.metadata()?.mode() & 0o077 != 0 {
        // A slip such as `--root /var/lib` must not lock others out.
        let is_expected =
            |entry: &PathBuf| entry.ends_with(LOST_AND_FOUND) || entry.ends_with("seccomp") || on_demand::owns(entry);
        ensure!(
            files::list(path)?.iter().all(is_expected),
            Precondition,
            "it holds files and is open to other users; name a new folder, or `chmod 700` it if it is hull's"
        );
        folder.set_permissions(Permissions::from_mode(0o700))?;
    }
    Ok(())
}
