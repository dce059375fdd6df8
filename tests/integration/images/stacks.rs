//! Random stacks of layers. Every entry lies under `t/` and is valid over the layers below it.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use tar::EntryType;

use super::builder::{Entry, Random, entry, file, folder, hard_link, symlink};

#[derive(Clone, Copy, PartialEq)]
enum Kind {
    Folder,
    File,
    Other,
}

/// `cap_net_bind_service` and `cap_dac_override`. The first is a newline, which trips some PAX readers.
pub const CAPABILITIES: [u8; 20] = [1, 0, 0, 2, b'\n', 4, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0];

pub fn random_stack(seed: u64) -> Vec<Vec<Entry>> {
    let mut maker = Maker { random: Random(seed), view: BTreeMap::new(), entries: Vec::new() };
    (0..2 + maker.random.below(5)).map(|_| maker.layer()).collect()
}

struct Maker {
    random: Random,
    /// What the layers so far add up to.
    view: BTreeMap<PathBuf, Kind>,
    entries: Vec<Entry>,
}

impl Maker {
    fn layer(&mut self) -> Vec<Entry> {
        let below = self.view.clone();
        let markers: Vec<_> = (0..self.random.below(4)).filter_map(|_| self.hide_something()).collect();
        // A marker acts on lower layers only, so it may come first or last.
        let markers_last = self.random.below(2) == 0;
        for _ in 0..1 + self.random.below(14) {
            let path = self.path();
            let holds_marker = markers.iter().any(|marker| marker.starts_with(&path));
            for parent in path.ancestors().skip(1).collect::<Vec<_>>().into_iter().rev().skip(1) {
                let can_be_implied = match self.view.get(parent) {
                    Some(kind) => *kind == Kind::Folder,
                    None => !markers_last || !below.contains_key(parent),
                };
                if can_be_implied && self.random.below(3) > 0 {
                    self.view.insert(parent.into(), Kind::Folder);
                } else {
                    self.add_folder(parent);
                }
            }
            if holds_marker { self.add_folder(&path) } else { self.add_anything(&path) }
        }
        // One inside something that another marker hides would bring its parents back.
        let is_alive = |marker: &&PathBuf| self.view.get(marker.parent().unwrap()) == Some(&Kind::Folder);
        let markers: Vec<_> = markers.iter().filter(is_alive).map(|marker| file(text(marker), "")).collect();
        let entries = std::mem::take(&mut self.entries);
        if markers_last { [entries, markers].concat() } else { [markers, entries].concat() }
    }

    fn path(&mut self) -> PathBuf {
        let long = "long-é-".repeat(20);
        let depth = 1 + self.random.below(3);
        ["t"].into_iter().chain((0..depth).map(|_| self.random.pick(&["a", "b", "c d", &long]))).collect()
    }

    fn existing(&mut self, wanted: impl Fn(&Path, Kind) -> bool) -> Option<PathBuf> {
        let paths: Vec<_> =
            self.view.iter().filter(|(path, kind)| wanted(path, **kind)).map(|(path, _)| path.clone()).collect();
        (!paths.is_empty()).then(|| self.random.pick(&paths))
    }

    /// Gives the marker's path.
    fn hide_something(&mut self) -> Option<PathBuf> {
        let path = self.existing(|path, _| path != "t")?;
        let opaque = self.view[&path] == Kind::Folder && self.random.below(2) == 0;
        self.view.retain(|other, _| !other.starts_with(&path) || (opaque && *other == path));
        Some(if opaque {
            path.join(".wh..wh..opq")
        } else {
            path.with_file_name(format!(".wh.{}", path.file_name()?.display()))
        })
    }

    fn add_folder(&mut self, path: &Path) {
        let entry = folder(text(path)).mode(self.random.pick(&[0o755, 0o700, 0o1777, 0o550]));
        let entry = self.decorate(entry, true);
        self.view.insert(path.into(), Kind::Folder);
        self.entries.push(entry);
    }

    fn add_anything(&mut self, path: &Path) {
        let name = text(path);
        let target = self.existing(|target, kind| kind == Kind::File && !target.starts_with(path));
        let (kind, entry) = match (self.random.below(10), target) {
            (0 | 1, _) => return self.add_folder(path),
            (2 | 3, Some(target)) => (Kind::File, hard_link(name, text(&target))),
            (4, _) => {
                let target = format!("{}{}", self.random.pick(&["/", "../", ""]), self.path().display());
                (Kind::Other, self.decorate(symlink(name, &target), false))
            }
            (5, _) => (Kind::Other, self.decorate(entry(EntryType::Fifo, name), false)),
            _ => {
                let size = self.random.pick(&[0, 1, 511, 512, 513]);
                let entry = file(name, self.random.bytes(size)).mode(self.random.pick(&[0o644, 0o4755, 0o2750, 0]));
                let entry =
                    if self.random.below(4) == 0 { entry.xattr("security.capability", CAPABILITIES) } else { entry };
                (Kind::File, self.decorate(entry, true))
            }
        };
        self.view.retain(|other, _| !other.starts_with(path));
        self.view.insert(path.into(), kind);
        self.entries.push(entry);
    }

    fn decorate(&mut self, entry: Entry, takes_xattrs: bool) -> Entry {
        let entry = entry.owner(self.random.pick(&[0, 0, 33, 100_000]), self.random.pick(&[0, 0, 5]));
        match self.random.below(3) {
            0 if takes_xattrs => entry.xattr(self.random.pick(&["user.one", "user.two"]), self.random.bytes(9)),
            _ => entry,
        }
    }
}

fn text(path: &Path) -> &str {
    path.to_str().unwrap()
}
