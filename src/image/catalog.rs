//! Which images exist and what they are called: one flushed file each, and a copy in memory.

use std::collections::{BTreeMap, HashMap};
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use oci_spec::image::Config;
use parking_lot::{Mutex, RwLock};
use serde::{Deserialize, Serialize};
use tracing::warn;

use super::digest::{self, Digest};
use super::layers::{Layers, Lease, read_json};
use super::manifest::Configuration;
use super::reference::{Reference, Version};
use crate::error::{Kind, Result};
use crate::linux::files::{self, Flush};
use crate::{ensure, error, fault};

const FORMAT: u32 = 1;

/// A stored image. Its layers stay on disk for as long as this value lives.
#[derive(Clone)]
pub struct Image {
    /// `sha256:` and the digest of the configuration.
    pub id: String,
    pub repo_tags: Vec<String>,
    pub repo_digests: Vec<String>,
    /// As published: the configuration and the compressed layers.
    pub size: u64,
    pub pinned: bool,
    /// Diff ids, lowest first.
    pub layers: Vec<String>,
    pub config: Config,
    /// The configuration's exact text.
    pub document: Arc<str>,
    /// `pinned` is also true when the settings name the image.
    pinned_by_command: bool,
    /// Orders the records, so that after a crash a tag belongs to the image that got it last.
    serial: u64,
    pub(super) lease: Arc<Lease>,
}

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    serial: u64,
    repo_tags: Vec<String>,
    repo_digests: Vec<String>,
    size: u64,
    pinned: bool,
    #[serde(default)]
    has_top: bool,
    configuration: Arc<str>,
}

impl Image {
    /// An image with no names yet.
    pub(super) fn new(document: Arc<str>, size: u64, lease: impl FnOnce(&[String]) -> Result<Lease>) -> Result<Self> {
        let configuration = Configuration::parse(&document)?;
        let layers: Vec<_> = configuration.diff_ids().iter().map(Digest::to_string).collect();
        Ok(Self {
            id: Digest::of(document.as_bytes()).to_string(),
            repo_tags: Vec::new(),
            repo_digests: Vec::new(),
            size,
            pinned: false,
            lease: Arc::new(lease(&layers)?),
            layers,
            config: configuration.config.unwrap_or_default(),
            document,
            pinned_by_command: false,
            serial: 0,
        })
    }

    fn names(&self) -> impl Iterator<Item = &String> {
        self.repo_tags.iter().chain(&self.repo_digests)
    }
}

#[derive(Default)]
struct Index {
    by_id: BTreeMap<String, Arc<Image>>,
    id_by_name: HashMap<String, String>,
}

pub struct Catalog {
    folder: PathBuf,
    pinned_names: Vec<String>,
    index: RwLock<Index>,
    /// The last serial. Held across each change, so that readers of `index` never wait for the disk.
    writing: Mutex<u64>,
}

impl Catalog {
    pub fn open(store: &Path, layers: &Layers, pinned_names: Vec<String>) -> Result<Self> {
        let catalog =
            Self { folder: store.join("images"), pinned_names, index: RwLock::default(), writing: Mutex::new(0) };
        files::create_private_dir(&catalog.folder)?;
        let mut images = Vec::new();
        for path in files::list_finished(&catalog.folder)? {
            match catalog.load(&path, layers) {
                Ok(image) => images.push(image),
                Err(error) if error.kind() == Kind::NotFound => {
                    warn!("forget the image {}: {error}", path.display());
                    files::remove_file(&path)?;
                }
                Err(error) => warn!("leave out the image {}: {error}", path.display()),
            }
        }
        images.sort_by_key(|image| image.serial);
        for image in images {
            *catalog.writing.lock() = image.serial;
            catalog.publish(image);
        }
        Ok(catalog)
    }

    fn load(&self, path: &Path, layers: &Layers) -> Result<Image> {
        let Record { format, serial, repo_tags, repo_digests, size, pinned, has_top, configuration } = read_json(path)?;
        ensure!(format == FORMAT, Precondition, "its record has the unknown format {format}");
        let image = Image::new(configuration, size, |diff_ids| layers.lease(diff_ids))?;
        ensure!(image.lease.has_top() || !has_top, NotFound, "its top folder is not stored; pull it again");
        ensure!(self.path(&image.id) == path, Failed, "its configuration does not match its id");
        Ok(Image { repo_tags, repo_digests, pinned_by_command: pinned, serial, ..image })
    }

    fn path(&self, id: &str) -> PathBuf {
        self.folder.join(id.trim_start_matches(digest::PREFIX)).with_extension("json")
    }

    pub fn list(&self) -> Vec<Arc<Image>> {
        self.index.read().by_id.values().cloned().collect()
    }

    /// A name wins over an id that starts with the same letters.
    pub fn find(&self, text: &str) -> Result<Option<Arc<Image>>> {
        let index = self.index.read();
        if let Some(image) = index.by_id.get(text) {
            return Ok(Some(image.clone()));
        }
        let named = text.parse::<Reference>().ok().and_then(|name| index.id_by_name.get(&name.to_string()));
        if let Some(id) = named {
            return Ok(index.by_id.get(id).cloned());
        }
        let hex = text.strip_prefix(digest::PREFIX).unwrap_or(text);
        if hex.is_empty() || !digest::is_hex(hex) {
            return Ok(None);
        }
        let start = format!("{}{hex}", digest::PREFIX);
        let mut matches = index.by_id.range(start.clone()..).take_while(|(id, _)| id.starts_with(&start));
        let first = matches.next().map(|(_, image)| image.clone());
        ensure!(matches.next().is_none(), Invalid, "more than one image id starts with {hex}");
        Ok(first)
    }

    /// Records an image, or gives more names to one that is known. It blocks.
    pub fn add(&self, mut image: Image, names: &[Reference]) -> Result<Arc<Image>> {
        let mut serial = self.writing.lock();
        let known = self.index.read().by_id.get(&image.id).cloned();
        if let Some(known) = &known {
            image = Image { lease: image.lease, ..Image::clone(known) };
        }
        let before = image.names().count();
        for name in names {
            let list =
                if matches!(name.version, Version::Tag(_)) { &mut image.repo_tags } else { &mut image.repo_digests };
            if !list.contains(&name.to_string()) {
                list.push(name.to_string());
            }
        }
        if known.is_none() || image.names().count() != before {
            *serial += 1;
            image.serial = *serial;
            self.save(&image)?;
        }
        let (image, renamed) = self.publish(image);
        fault::point("image.recorded")?;
        renamed.iter().try_for_each(|other| self.save(other))?;
        Ok(image)
    }

    /// It blocks.
    pub fn pin(&self, id: &str, pinned: bool) -> Result<Arc<Image>> {
        let _writing = self.writing.lock();
        let known = self.index.read().by_id.get(id).cloned().ok_or_else(|| error!(NotFound, "no image {id}"))?;
        let image = Image { pinned_by_command: pinned, ..Image::clone(&known) };
        self.save(&image)?;
        Ok(self.publish(image).0)
    }

    /// It blocks, and needs no free space.
    pub fn remove(&self, id: &str) -> Result<()> {
        let _writing = self.writing.lock();
        files::remove_file(&self.path(id))?;
        let mut index = self.index.write();
        index.id_by_name.retain(|_, named| named != id);
        let removed = index.by_id.remove(id);
        drop(index);
        // The record must be gone for good before its layers start to go.
        File::open(&self.folder)?.sync_all()?;
        drop(removed);
        Ok(())
    }

    fn save(&self, image: &Image) -> Result<()> {
        let record = Record {
            format: FORMAT,
            serial: image.serial,
            repo_tags: image.repo_tags.clone(),
            repo_digests: image.repo_digests.clone(),
            size: image.size,
            pinned: image.pinned_by_command,
            has_top: image.lease.has_top(),
            configuration: image.document.clone(),
        };
        files::replace(&self.path(&image.id), &serde_json::to_vec(&record)?, Flush::Yes)
    }

    /// Makes an image visible. Also gives the images that lost a name to it.
    fn publish(&self, image: Image) -> (Arc<Image>, Vec<Arc<Image>>) {
        let mut index = self.index.write();
        let mut renamed = Vec::new();
        for name in image.names() {
            let previous = index.id_by_name.insert(name.clone(), image.id.clone()).filter(|id| *id != image.id);
            let Some(other) = previous.and_then(|id| index.by_id.get(&id)) else { continue };
            let mut other = Image::clone(other);
            other.repo_tags.retain(|tag| tag != name);
            other.repo_digests.retain(|digest| digest != name);
            renamed.push(self.insert(&mut index, other));
        }
        (self.insert(&mut index, image), renamed)
    }

    fn insert(&self, index: &mut Index, mut image: Image) -> Arc<Image> {
        image.pinned = image.pinned_by_command || image.names().any(|name| self.pinned_names.contains(name));
        let image = Arc::new(image);
        index.by_id.insert(image.id.clone(), image.clone());
        image
    }
}
