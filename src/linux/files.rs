//! Files and folders that hull itself owns: private by default, replaced atomically.

use std::fs::{self, DirBuilder, File};
use std::io::{self, ErrorKind, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, ResolveFlags, openat2, renameat, unlinkat};
use rustix::io::Errno;
use rustix::pipe::{PipeFlags, pipe_with};

use crate::error::{Context, Result};
use crate::{bail, ensure};

/// The ending of a file that [`replace`] has not finished.
const UNFINISHED: &str = "unfinished";

/// Whether a write must survive a power cut.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Flush {
    Yes,
    No,
}

/// Creates a root-only folder and its missing parents.
pub fn create_private_dir(path: &Path) -> Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path).context(|| format!("create {}", path.display()))
}

/// Writes a root-only file by rename, so that readers see the old content or the new, whole.
pub fn replace(path: &Path, content: &[u8], flush: Flush) -> Result<()> {
    let unfinished = path.with_added_extension(UNFINISHED);
    let write = || -> io::Result<()> {
        let mut file = File::options().write(true).create(true).truncate(true).mode(0o600).open(&unfinished)?;
        file.write_all(content)?;
        if flush == Flush::Yes {
            file.sync_data()?;
        }
        fs::rename(&unfinished, path)?;
        match path.parent() {
            Some(folder) if flush == Flush::Yes => File::open(folder)?.sync_all(),
            _ => Ok(()),
        }
    };
    write().inspect_err(|_| drop(fs::remove_file(&unfinished))).context(|| format!("write {}", path.display()))
}

/// Turns "no such file" into `None`.
pub fn if_present<T>(result: Result<T, impl Into<io::Error>>) -> io::Result<Option<T>> {
    match result.map_err(Into::into) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// Removes a file; one that is already gone is fine.
pub fn remove_file(path: &Path) -> Result<()> {
    if_present(fs::remove_file(path)).map(drop).context(|| format!("remove {}", path.display()))
}

/// Removes a tree, however deep, without following symlinks or entering mounts. One that is already gone is fine.
pub fn remove_tree(path: &Path) -> Result<()> {
    let remove = || -> io::Result<()> {
        let top = match rustix::fs::open(path, FOLDER, Mode::empty()) {
            Err(Errno::NOTDIR | Errno::LOOP) => return fs::remove_file(path),
            opened => opened?,
        };
        if super::mount::locate(&top)?.is_mount_root {
            return Err(Errno::BUSY.into());
        }
        let mut lifted = 0;
        loop {
            let before = lifted;
            empty_folder(&top, &top, 0, &mut lifted)?;
            if lifted == before {
                return fs::remove_dir(path);
            }
        }
    };
    if_present(remove()).map(drop).context(|| format!("remove {}", path.display()))
}

/// Like [`remove_tree`], for a place where hull makes no mount or symlink: if somebody else has, nothing is removed.
pub fn remove_own_tree(path: &Path) -> Result<()> {
    ensure_own_tree(path)?;
    remove_tree(path)
}

/// Refuses a path that is about to be removed if it is a symlink.
pub fn ensure_no_symlink(path: &Path) -> Result<()> {
    let shown = path.display();
    ensure!(!path.is_symlink(), Precondition, "remove {shown}: hull did not make this symlink; delete it first");
    Ok(())
}

/// Refuses what [`remove_own_tree`] would, and removes nothing.
pub fn ensure_own_tree(path: &Path) -> Result<()> {
    ensure_no_symlink(path)?;
    let shown = path.display();
    let Some(real) = if_present(path.canonicalize())? else { return Ok(()) };
    // The kernel writes a space or a backslash in a mount point as an octal escape.
    let escaped = real.to_string_lossy().replace('\\', r"\134").replace(' ', r"\040");
    let mounts = procfs::process::Process::myself()?.mountinfo()?;
    if let Some(mount) = mounts.iter().find(|mount| mount.mount_point.starts_with(&escaped)) {
        bail!(Precondition, "remove {shown}: hull did not mount {}; unmount it first", mount.mount_point.display());
    }
    Ok(())
}

const FOLDER: OFlags = OFlags::RDONLY.union(OFlags::DIRECTORY).union(OFlags::NOFOLLOW).union(OFlags::CLOEXEC);
/// A container can nest folders beyond any stack or descriptor limit, so deeper ones are moved to the top for a later pass.
const MAX_DEPTH: u32 = 64;

fn empty_folder(folder: &OwnedFd, top: &OwnedFd, depth: u32, lifted: &mut u64) -> Result<(), Errno> {
    for entry in Dir::read_from(folder)? {
        let entry = entry?;
        let name = entry.file_name();
        if [c".", c".."].contains(&name) {
            continue;
        }
        let is_folder = entry.file_type() == FileType::Directory;
        let removed = match if is_folder { Err(Errno::ISDIR) } else { unlinkat(folder, name, AtFlags::empty()) } {
            Err(Errno::ISDIR) if depth == MAX_DEPTH => {
                *lifted += 1;
                renameat(folder, name, top, format!("{}-{lifted}", super::now()))
            }
            Err(Errno::ISDIR) => openat2(folder, name, FOLDER, Mode::empty(), ResolveFlags::NO_XDEV)
                .and_then(|inner| empty_folder(&inner, top, depth + 1, lifted))
                .and_then(|()| unlinkat(folder, name, AtFlags::REMOVEDIR)),
            other => other,
        };
        if removed != Err(Errno::NOENT) {
            removed?;
        }
    }
    Ok(())
}

/// The entries of a folder; none if it does not exist.
pub fn list(folder: &Path) -> Result<Vec<PathBuf>> {
    let list = || -> io::Result<_> {
        if_present(fs::read_dir(folder))?.into_iter().flatten().map(|entry| Ok(entry?.path())).collect()
    };
    list().context(|| format!("list {}", folder.display()))
}

/// The entries of a folder that [`replace`] writes to, after deleting what a killed daemon left
/// half-written. Only for start-up, before anything writes there.
pub fn list_finished(folder: &Path) -> Result<Vec<PathBuf>> {
    let (unfinished, finished): (Vec<_>, _) =
        list(folder)?.into_iter().partition(|path| path.extension().is_some_and(|ending| ending == UNFINISHED));
    unfinished.iter().try_for_each(|path| remove_file(path))?;
    Ok(finished)
}

/// The space that a tree takes on its filesystem.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Usage {
    pub bytes: u64,
    pub inodes: u64,
}

/// Measures a tree that may be changing: entries that vanish or cannot be read count as nothing.
pub fn usage(root: &Path) -> Usage {
    let mut total = Usage::default();
    let mut linked = std::collections::HashSet::new();
    let mut folders = vec![root.to_owned()];
    while let Some(folder) = folders.pop() {
        for entry in fs::read_dir(folder).into_iter().flatten().flatten() {
            let Ok(metadata) = entry.metadata() else { continue };
            if metadata.is_dir() {
                folders.push(entry.path());
            } else if metadata.nlink() > 1 && !linked.insert(metadata.ino()) {
                continue;
            }
            total.bytes += metadata.blocks() * 512;
            total.inodes += 1;
        }
    }
    total
}

/// A nameless file in memory, positioned at the start of `content`.
pub fn memory_file(content: &[u8]) -> io::Result<File> {
    let file = File::from(rustix::fs::memfd_create("hull", rustix::fs::MemfdFlags::CLOEXEC)?);
    std::os::unix::fs::FileExt::write_all_at(&file, content, 0)?;
    Ok(file)
}

/// The read and write ends of a pipe, if it is wanted.
pub fn pipe_if(wanted: bool) -> io::Result<(Option<OwnedFd>, Option<OwnedFd>)> {
    Ok(wanted.then(|| pipe_with(PipeFlags::CLOEXEC)).transpose()?.unzip())
}
