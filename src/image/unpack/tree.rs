//! Writes one layer's entries into an empty folder, in the form that overlayfs reads.
//!
//! Each entry is made by a call on its parent's descriptor and a single name, which never follows a
//! symlink, and every such descriptor comes from the confined resolver.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::BufRead;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::os::unix::fs::FileExt;
use std::path::{Component, Path, PathBuf};
use std::rc::Rc;

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags, Stat, Timespec, XattrFlags};
use rustix::io::Errno;
use serde::{Deserialize, Serialize};

use super::Budget;
use super::archive::{Archive, Content, Entry, MAX_PATH};
use super::attributes::{Attributes, times};
use crate::error::{Context, Result};
use crate::linux::confined::{Root, descriptor_path};
use crate::linux::files::{self, Usage, if_present};
use crate::linux::writeback;
use crate::{ensure, error};

const WHITEOUT: &[u8] = b".wh.";
/// Names under this prefix are AUFS's own, and only [`OPAQUE`] means anything.
const AUFS: &[u8] = b".wh..wh.";
const OPAQUE: &[u8] = b".wh..wh..opq";
const MAX_SYMLINKS: u32 = 40;
/// The summed length of the paths that one layer may look up on its way through symlinks.
const MAX_WALKED: usize = 256 << 20;
const PAGE: u64 = 4096;
/// The disk starts on a large file in steps of this size, so that the final flush finds little to do.
const WRITEBACK_STEP: u64 = 8 << 20;
const MIN_WRITEBACK: u64 = 256 << 10;

/// The places where a layer's meaning depends on the layers below it.
#[derive(Default, Serialize, Deserialize)]
pub struct Shape {
    /// Folders with no entry of their own, which keep the attributes that they have below.
    pub implied: BTreeSet<OsString>,
    /// Folders that hide all that is below them.
    pub opaque: BTreeSet<OsString>,
    pub with_whiteouts: BTreeSet<OsString>,
    /// Hard links to files of lower layers. An empty file stands in for each.
    pub links: Vec<(OsString, OsString)>,
}

#[derive(Default)]
struct Folder {
    /// Absent until the archive describes the folder.
    modified: Option<Timespec>,
    opaque: bool,
    /// It took the place of something else in this layer, so it is not the folder that lies below.
    replaces: bool,
    has_whiteouts: bool,
}

/// An open folder of the tree.
struct Parent {
    /// Free of symlinks.
    path: PathBuf,
    handle: OwnedFd,
    passes_group_on: bool,
}

pub struct Tree<'a> {
    root: Root,
    budget: &'a Budget,
    folders: BTreeMap<PathBuf, Folder>,
    links: BTreeMap<PathBuf, PathBuf>,
    /// Entries mostly arrive a folder at a time.
    last_parent: Option<Rc<Parent>>,
    walked: usize,
    usage: Usage,
}

impl<'a> Tree<'a> {
    pub fn create(path: &Path, budget: &'a Budget) -> Result<Self> {
        files::create_private_dir(path)?;
        let root = Root::open(path)?;
        Attributes::IMPLIED.apply(open_folder(&root, Path::new(""))?, false)?;
        let folders = BTreeMap::from([(PathBuf::new(), Folder::default())]);
        Ok(Self {
            root,
            budget,
            folders,
            links: BTreeMap::new(),
            last_parent: None,
            walked: 0,
            usage: Usage::default(),
        })
    }

    pub fn add(&mut self, entry: &Entry, archive: &mut Archive<impl BufRead>) -> Result<()> {
        let path = clean(&entry.path);
        let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
            ensure!(matches!(entry.content, Content::Folder), Invalid, "the root must be a folder");
            return self.describe_folder(path, &entry.attributes);
        };
        if name.as_bytes() != OPAQUE && path.iter().any(|part| part.as_bytes().starts_with(AUFS)) {
            return Ok(());
        }
        let parent = self.parent(folder)?;
        if name.as_bytes() == OPAQUE {
            self.folder(&parent.path).opaque = true;
            return Ok(());
        }
        if let Some(hidden) = name.as_bytes().strip_prefix(WHITEOUT) {
            return self.add_whiteout(&parent, OsStr::from_bytes(hidden));
        }
        let Parent { handle, .. } = &*parent;
        match &entry.content {
            Content::Folder => {
                let path = self.add_folder(&parent, name)?;
                self.describe_folder(path, &entry.attributes)
            }
            Content::File { size, runs } => {
                let file = self.add_file(&parent, name)?;
                self.usage.bytes += write_content(&file, *size, runs, archive)?.next_multiple_of(PAGE);
                entry.attributes.apply(&file, !parent.passes_group_on)?;
                Ok(fs::futimens(&file, &times(entry.attributes.modified))?)
            }
            Content::Symlink(target) => {
                self.place(&parent, name, || fs::symlinkat(target, handle, name))?;
                entry.attributes.apply_at(handle, name, true)
            }
            Content::HardLink(target) => self.add_hard_link(&parent, name, &clean(target)),
            Content::Node(FileType::CharacterDevice, 0) => self.add_whiteout(&parent, name),
            Content::Node(kind, device) => {
                self.place(&parent, name, || fs::mknodat(handle, name, *kind, Mode::empty(), *device))?;
                entry.attributes.apply_at(handle, name, false)
            }
        }
    }

    /// Dates and marks the folders, now that nothing more will change them.
    pub fn finish(self) -> Result<(Usage, Shape)> {
        let links = self.links.into_iter().map(|(link, target)| (link.into(), target.into())).collect();
        let mut shape = Shape { links, ..Shape::default() };
        for (path, folder) in &self.folders {
            let handle = open_folder(&self.root, path)?;
            if folder.opaque {
                fs::fsetxattr(&handle, "trusted.overlay.opaque", b"y", XattrFlags::empty())
                    .context(|| format!("mark {path:?} opaque"))?;
                shape.opaque.insert(path.into());
            }
            if folder.has_whiteouts {
                shape.with_whiteouts.insert(path.into());
            }
            let is_cut_off = || path.ancestors().skip(1).any(|above| shape.opaque.contains(above.as_os_str()));
            match folder.modified {
                Some(modified) => fs::futimens(&handle, &times(modified))?,
                None if folder.replaces || is_cut_off() => {}
                None => drop(shape.implied.insert(path.into())),
            }
        }
        Ok((self.usage, shape))
    }

    fn folder(&mut self, path: &Path) -> &mut Folder {
        self.folders.entry(path.into()).or_default()
    }

    /// Opens the folder that `path` leads to, making what is missing on the way.
    fn parent(&mut self, path: &Path) -> Result<Rc<Parent>> {
        if let Some(parent) = self.last_parent.as_ref().filter(|parent| parent.path.as_os_str() == path.as_os_str()) {
            return Ok(parent.clone());
        }
        let path = if self.folders.contains_key(path) { path.into() } else { self.make_parents(path)? };
        let parent = Rc::new(self.open(path)?);
        Ok(self.last_parent.insert(parent).clone())
    }

    fn open(&self, path: PathBuf) -> Result<Parent> {
        let handle = self.root.open_with(&path, OFlags::PATH | OFlags::DIRECTORY)?;
        let passes_group_on = Mode::from(fs::fstat(&handle)?.st_mode).contains(Mode::SGID);
        Ok(Parent { path, handle, passes_group_on })
    }

    /// Walks `path` as the container would, and gives the same place without symlinks.
    fn make_parents(&mut self, path: &Path) -> Result<PathBuf> {
        let mut ahead: VecDeque<OsString> = path.iter().map(OsStr::to_owned).collect();
        let (mut reached, mut symlinks) = (PathBuf::new(), 0);
        while let Some(name) = ahead.pop_front() {
            self.walked += reached.as_os_str().len() + name.len();
            ensure!(
                self.walked <= MAX_WALKED,
                Invalid,
                "following the layer's symlinks exceeds the limit of {MAX_WALKED} path bytes"
            );
            match name.as_bytes() {
                b"/" => reached.clear(),
                b"." => {}
                b".." => drop(reached.pop()),
                _ if self.folders.contains_key(&reached.join(&name)) => reached.push(name),
                _ => {
                    let parent = self.open(reached.clone())?;
                    let Ok(target) = fs::readlinkat(&parent.handle, &name, Vec::new()) else {
                        let blocked = status(&parent, &name)?.is_some_and(|status| !is_whiteout(&status));
                        ensure!(!blocked, Invalid, "{:?} is not a folder", reached.join(&name));
                        reached = self.add_folder(&parent, &name)?;
                        Attributes::IMPLIED.apply(open_folder(&self.root, &reached)?, false)?;
                        continue;
                    };
                    symlinks += 1;
                    ensure!(symlinks <= MAX_SYMLINKS, Invalid, "too many levels of symbolic links");
                    let target = PathBuf::from(OsString::from_vec(target.into_bytes()));
                    target.iter().rev().for_each(|part| ahead.push_front(part.into()));
                }
            }
        }
        Ok(reached)
    }

    fn add_folder(&mut self, parent: &Parent, name: &OsStr) -> Result<PathBuf> {
        let path = parent.path.join(name);
        if !self.folders.contains_key(&path) {
            self.remember(&path)?;
            let ((), replaces) = self.place(parent, name, || fs::mkdirat(&parent.handle, name, Mode::RWXU))?;
            self.folders.insert(path.clone(), Folder { replaces, opaque: replaces, ..Folder::default() });
            self.usage.bytes += PAGE;
        }
        Ok(path)
    }

    fn describe_folder(&mut self, path: PathBuf, attributes: &Attributes) -> Result<()> {
        let handle = open_folder(&self.root, &path)?;
        // A second entry for one folder replaces all that the first said.
        if self.folder(&path).modified.replace(attributes.modified).is_some() {
            Attributes::read(&handle)?.xattrs.keys().try_for_each(|name| fs::fremovexattr(&handle, &name[..]))?;
        }
        attributes.apply(&handle, false)?;
        self.last_parent.take_if(|parent| parent.path == path);
        Ok(())
    }

    fn add_file(&mut self, parent: &Parent, name: &OsStr) -> Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(self.place(parent, name, || fs::openat(&parent.handle, name, flags, Mode::RUSR))?.0.into())
    }

    fn add_hard_link(&mut self, parent: &Parent, name: &OsStr, target: &Path) -> Result<()> {
        let (folder, target_name) =
            target.parent().zip(target.file_name()).ok_or_else(|| error!(Invalid, "it links to the root"))?;
        let source = if_present(self.root.open_with(folder, OFlags::PATH | OFlags::DIRECTORY))?;
        let is_here = |source: &OwnedFd| {
            fs::statat(source, target_name, AtFlags::SYMLINK_NOFOLLOW).is_ok_and(|status| !is_whiteout(&status))
        };
        let path = parent.path.join(name);
        match source.filter(|source| is_here(source) && !self.links.contains_key(target)) {
            Some(_) if path == target => {}
            Some(source) => {
                self.place(parent, name, || fs::linkat(&source, target_name, &parent.handle, name, AtFlags::empty()))?;
                self.usage.inodes -= 1;
            }
            None => {
                let target = self.links.get(target).map_or(target, PathBuf::as_path).to_owned();
                self.remember(&path)?;
                self.remember(&target)?;
                self.add_file(parent, name)?;
                self.links.insert(path, target);
            }
        }
        Ok(())
    }

    /// A whiteout hides only what lies in lower layers, wherever it comes in the archive.
    fn add_whiteout(&mut self, parent: &Parent, name: &OsStr) -> Result<()> {
        ensure!(!matches!(name.as_bytes(), b"" | b"." | b".."), Invalid, "a whiteout must name an entry of its folder");
        if let Some(folder) = self.folders.get_mut(&parent.path.join(name)) {
            (folder.opaque, folder.replaces) = (true, true);
        } else if status(parent, name)?.is_none() {
            self.place(parent, name, || {
                fs::mknodat(&parent.handle, name, FileType::CharacterDevice, Mode::empty(), 0)
            })?;
            self.folder(&parent.path).has_whiteouts = true;
        }
        Ok(())
    }

    /// Runs `make`, removing first whatever has the name. Also says whether something had.
    fn place<T>(
        &mut self,
        parent: &Parent,
        name: &OsStr,
        make: impl Fn() -> rustix::io::Result<T>,
    ) -> Result<(T, bool)> {
        self.budget.spend_file()?;
        self.usage.inodes += 1;
        match make() {
            Err(Errno::EXIST) => {}
            made => return Ok((made?, false)),
        }
        let path = parent.path.join(name);
        if self.folders.contains_key(&path) {
            files::remove_tree(&descriptor_path(&parent.handle).join(name))?;
        } else {
            fs::unlinkat(&parent.handle, name, AtFlags::empty())?;
        }
        forget_under(&mut self.folders, &path);
        forget_under(&mut self.links, &path);
        self.last_parent = None;
        Ok((make()?, true))
    }

    fn remember(&self, path: &Path) -> Result<()> {
        let length = path.as_os_str().len();
        ensure!(length <= MAX_PATH, Invalid, "the path is longer than {MAX_PATH} bytes");
        self.budget.spend_memory(length + size_of::<(PathBuf, Folder)>())
    }
}

/// Gives the number of bytes written, which for a sparse file is less than its size.
fn write_content(file: &File, size: u64, runs: &[(u64, u64)], archive: &mut Archive<impl BufRead>) -> Result<u64> {
    let (mut written, mut pending) = (0, 0);
    for &(offset, length) in runs {
        ensure!(offset.checked_add(length).is_some_and(|end| end <= size), Invalid, "the sparse map exceeds the file");
        let mut position = offset;
        archive.read_content(length, |bytes| {
            file.write_all_at(bytes, position)?;
            position += bytes.len() as u64;
            pending += bytes.len() as u64;
            if pending >= WRITEBACK_STEP {
                writeback::start(file);
                pending = 0;
            }
            Ok(())
        })?;
        written += length;
    }
    if written < size {
        file.set_len(size)?;
    }
    if pending >= MIN_WRITEBACK {
        writeback::start(file);
    }
    Ok(written)
}

/// Drops `/` and `.`, and lets `..` climb no higher than the root.
fn clean(path: &Path) -> PathBuf {
    let mut cleaned = PathBuf::with_capacity(path.as_os_str().len());
    for component in path.components() {
        match component {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

fn forget_under<T>(paths: &mut BTreeMap<PathBuf, T>, top: &Path) {
    let under: Vec<_> =
        paths.range(top.to_owned()..).map(|(path, _)| path).take_while(|path| path.starts_with(top)).cloned().collect();
    for path in under {
        paths.remove(&path);
    }
}

fn status(parent: &Parent, name: &OsStr) -> Result<Option<Stat>> {
    Ok(if_present(fs::statat(&parent.handle, name, AtFlags::SYMLINK_NOFOLLOW))?)
}

pub fn open_folder(root: &Root, path: &Path) -> Result<OwnedFd> {
    Ok(root.open_with(path, OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW)?)
}

pub fn is_whiteout(status: &Stat) -> bool {
    FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice && status.st_rdev == 0
}
