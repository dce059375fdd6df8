//! The folder that some stacks of layers need on top.
//!
//! Each layer is unpacked alone, so that all can be unpacked at once and shared between images.
//! Three things then look wrong through overlayfs, and one more folder on top mends them all:
//!
//! - A folder that a layer only implies would hide the mode and owner that it has below.
//! - A hard link to a lower layer's file has nothing to point at.
//! - overlayfs lists whiteouts as entries in a folder that it takes from a single layer.

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::path::{Path, PathBuf};

use rustix::fs::{self, AtFlags, FileType, Mode, OFlags};

use super::unpack::attributes::{Attributes, times};
use super::unpack::{Shape, is_whiteout, open_folder};
use crate::error::{Context, Result};
use crate::linux::confined::Root;
use crate::linux::files::{self, Usage, if_present};
use crate::{bail, ensure};

pub struct Level {
    pub name: String,
    pub root: Root,
    pub shape: Shape,
}

/// What a path is in the merged view.
#[derive(Clone)]
enum Found {
    Nothing,
    /// Anything but a folder, at this level.
    File(usize),
    /// The levels that overlayfs merges for it, topmost first; never empty.
    Folder(Vec<usize>),
}

pub struct Stack {
    /// Lowest first.
    levels: Vec<Level>,
    found: HashMap<(PathBuf, usize), Found>,
    /// What the top folder needs: its folders, and its links with the level and path of their files.
    folders: BTreeSet<PathBuf>,
    links: BTreeMap<PathBuf, (usize, PathBuf)>,
}

impl Stack {
    /// Works out the top folder; `None` if the layers are right as they are.
    pub fn plan(levels: Vec<Level>) -> Result<Option<Self>> {
        let mut stack = Self { levels, found: HashMap::new(), folders: BTreeSet::new(), links: BTreeMap::new() };
        stack.plan_implied_folders()?;
        stack.plan_whiteouts()?;
        stack.plan_links()?;
        // An image with no layers still needs one folder to mount.
        Ok((!stack.folders.is_empty() || stack.levels.is_empty()).then_some(stack))
    }

    pub fn write(mut self, path: &Path) -> Result<Usage> {
        files::create_private_dir(path)?;
        let top = Root::open(path)?;
        let mut folders = std::mem::take(&mut self.folders);
        folders.insert(PathBuf::new());
        for (parent, name) in folders.iter().filter_map(|path| path.parent().zip(path.file_name())) {
            fs::mkdirat(top.resolve(parent)?, name, Mode::RWXU)?;
        }
        for (link, (level, target)) in &self.links {
            let ((from, old_name), (to, new_name)) = (split(&self.levels[*level].root, target)?, split(&top, link)?);
            fs::linkat(from, old_name, to, new_name, AtFlags::empty()).context(|| format!("link {link:?}"))?;
        }
        for path in &folders {
            let (handle, attributes) = (open_folder(&top, path)?, self.attributes(path)?);
            attributes.apply(&handle, false)?;
            fs::futimens(&handle, &times(attributes.modified))?;
        }
        Ok(files::usage(path))
    }

    fn gather(&self, paths: impl Fn(&Shape) -> &BTreeSet<std::ffi::OsString>) -> BTreeSet<PathBuf> {
        self.levels.iter().flat_map(|level| paths(&level.shape)).map(PathBuf::from).collect()
    }

    fn need(&mut self, folder: &Path) {
        self.folders.extend(folder.ancestors().map(Path::to_owned));
    }

    fn plan_implied_folders(&mut self) -> Result<()> {
        for path in self.gather(|shape| &shape.implied) {
            if let Found::Folder(levels) = self.find(&path, self.levels.len())?
                && self.levels[levels[0]].shape.implied.contains(path.as_os_str())
                && !self.attributes(&path)?.grants_the_same(&Attributes::IMPLIED)
            {
                self.need(&path);
            }
        }
        Ok(())
    }

    fn plan_whiteouts(&mut self) -> Result<()> {
        for path in self.gather(|shape| &shape.with_whiteouts) {
            // A layer that appears twice is mounted once.
            if let Found::Folder(levels) = self.find(&path, self.levels.len())?
                && levels.iter().all(|level| self.levels[*level].name == self.levels[levels[0]].name)
            {
                self.need(&path);
            }
        }
        Ok(())
    }

    fn plan_links(&mut self) -> Result<()> {
        let mut resolved: HashMap<(usize, PathBuf), (usize, PathBuf)> = HashMap::new();
        for level in 0..self.levels.len() {
            for (link, target) in std::mem::take(&mut self.levels[level].shape.links) {
                let (link, target) = (PathBuf::from(link), PathBuf::from(target));
                let Found::File(below) = self.find(&target, level)? else {
                    bail!(Invalid, "{link:?} is a hard link to {target:?}, which no layer has");
                };
                let file = (below, target);
                let file = resolved.get(&file).cloned().unwrap_or(file);
                if matches!(self.find(&link, self.levels.len())?, Found::File(top) if top == level) {
                    self.need(link.parent().unwrap_or(&link));
                    self.links.insert(link.clone(), file.clone());
                }
                resolved.insert((level, link), file);
            }
        }
        Ok(())
    }

    /// What the topmost layer that describes this folder says of it.
    fn attributes(&mut self, path: &Path) -> Result<Attributes> {
        let mut height = self.levels.len();
        while let Found::Folder(levels) = self.find(path, height)? {
            for level in levels {
                if !self.levels[level].shape.implied.contains(path.as_os_str()) {
                    return Attributes::read(open_folder(&self.levels[level].root, path)?);
                }
                height = level;
            }
        }
        Ok(Attributes::IMPLIED)
    }

    /// Looks `path` up in the lowest `height` levels, as overlayfs does. It follows no symlink.
    fn find(&mut self, path: &Path, height: usize) -> Result<Found> {
        let mut found = Found::Folder((0..height).rev().collect());
        for step in path.ancestors().collect::<Vec<_>>().into_iter().rev() {
            let Found::Folder(levels) = found else { return Ok(Found::Nothing) };
            let key = (step.to_owned(), height);
            found = match self.found.get(&key) {
                Some(known) => known.clone(),
                None => self.find_among(step, &levels)?,
            };
            self.found.insert(key, found.clone());
        }
        Ok(found)
    }

    fn find_among(&self, path: &Path, levels: &[usize]) -> Result<Found> {
        let mut merged = Vec::new();
        for &index in levels {
            let level = &self.levels[index];
            let Some(entry) = if_present(level.root.open_with(path, OFlags::PATH | OFlags::NOFOLLOW))? else {
                continue;
            };
            let status = fs::fstat(entry)?;
            if FileType::from_raw_mode(status.st_mode) != FileType::Directory {
                if merged.is_empty() && !is_whiteout(&status) {
                    return Ok(Found::File(index));
                }
                break;
            }
            merged.push(index);
            if level.shape.opaque.contains(path.as_os_str()) {
                break;
            }
        }
        Ok(if merged.is_empty() { Found::Nothing } else { Found::Folder(merged) })
    }
}

fn split<'a>(root: &Root, path: &'a Path) -> Result<(std::os::fd::OwnedFd, &'a std::ffi::OsStr)> {
    ensure!(path.file_name().is_some(), Invalid, "the root cannot be linked");
    Ok((root.resolve(path.parent().unwrap_or(path))?, path.file_name().unwrap_or_default()))
}
