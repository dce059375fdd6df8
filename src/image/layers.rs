//! The unpacked layers: which exist, who uses them, and when they reach the disk or leave it.
//!
//! A layer is *staged* under `work/` until a flush has covered it, and only then *stored* under
//! `layers/`. So whatever is found there after a power cut is whole.

use std::collections::{HashMap, HashSet};
use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::{BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use tokio::sync::Notify;
use tracing::warn;

use super::digest::Digest;
use super::stack::{Level, Stack};
use super::unpack::Shape;
use super::work::{self, FILES, Scratch};
use crate::error::{Context, Result};
use crate::linux::confined::Root;
use crate::linux::files::{self, Usage};
use crate::{ensure, fault};

const FORMAT: u32 = 1;
const TOP: &str = "top-";
const RECORD: &str = "layer.json";
const SHAPE: &str = "shape.json";
/// For all the shapes of one image, which are in memory together.
const MAX_SHAPES: u64 = 128 << 20;

#[derive(Serialize, Deserialize)]
struct Record {
    format: u32,
    bytes: u64,
    inodes: u64,
    /// overlayfs ignores the opaque mark on a layer's root, so the layers below are left out instead.
    hides_all_below: bool,
}

struct Layer {
    name: String,
    record: Record,
    /// Its place under `layers/`.
    folder: PathBuf,
    staged: Mutex<Option<Scratch>>,
    /// Its folder has gone missing or could not be flushed, and the next pull replaces it.
    damaged: AtomicBool,
}

impl Layer {
    fn is_stored(&self) -> bool {
        self.staged.lock().is_none()
    }

    fn place(&self) -> PathBuf {
        self.staged.lock().as_ref().map_or(&*self.folder, Scratch::path).to_owned()
    }
}

/// Keeps one layer from being freed.
#[derive(Clone)]
pub struct Hold {
    // Fields drop in this order: the collector must not wake before the count has fallen.
    layer: Arc<Layer>,
    _release: Release,
}

#[derive(Clone)]
struct Release(Arc<Notify>);

impl Drop for Release {
    fn drop(&mut self) {
        self.0.notify_one();
    }
}

/// Keeps an image's layers on disk until it is dropped, even if the image is removed.
pub struct Lease(Vec<Hold>);

impl Lease {
    /// The lower folders for overlayfs: topmost first, each once, and never none. The first one's
    /// own mode and owner are those of the image's `/`.
    pub fn folders(&self) -> Vec<PathBuf> {
        let layers = self.0.iter().map(|hold| &hold.layer);
        let lowest_visible = layers.clone().rposition(|layer| layer.record.hides_all_below).unwrap_or(0);
        let mut seen = HashSet::new();
        layers
            .skip(lowest_visible)
            .rev()
            .filter(|layer| seen.insert(&layer.name))
            .map(|layer| layer.folder.join(FILES))
            .collect()
    }

    pub(super) fn has_top(&self) -> bool {
        self.0.last().is_some_and(|hold| hold.layer.name.starts_with(TOP))
    }

    pub(super) fn is_whole(&self) -> bool {
        self.0.iter().all(|hold| hold.layer.folder.join(FILES).is_dir())
    }
}

pub struct Layers {
    folder: PathBuf,
    pub work: PathBuf,
    table: Mutex<HashMap<String, Arc<Layer>>>,
    /// Held while staged layers are read or moved.
    storing: Mutex<()>,
    pub released: Arc<Notify>,
}

impl Layers {
    pub fn open(store: &Path) -> Result<Self> {
        let (folder, work) = (store.join("layers"), store.join("work"));
        files::create_private_dir(&folder)?;
        files::create_private_dir(&work)?;
        files::list(&work)?.into_iter().for_each(work::discard);
        let layers =
            Self { folder, work, table: Mutex::default(), storing: Mutex::default(), released: Arc::default() };
        for path in files::list(&layers.folder)? {
            match read_record(&path) {
                Ok(record) => {
                    drop(layers.insert(&path.file_name().unwrap_or_default().to_string_lossy(), record, None))
                }
                // Its removal was under way.
                Err(_) if !path.join(RECORD).exists() => layers.evict(&path).unwrap_or_else(|error| warn!("{error}")),
                Err(error) => warn!("{error}; the next pull of that layer replaces it"),
            }
        }
        Ok(layers)
    }

    /// The layer of that diff id, staged or stored, unless its files have gone missing.
    pub fn get(&self, diff_id: &Digest) -> Option<Hold> {
        self.get_whole(diff_id.hex())
    }

    fn get_whole(&self, name: &str) -> Option<Hold> {
        let hold = self.hold(self.table.lock().get(name)?);
        let layer = &hold.layer;
        if layer.is_stored() && !layer.folder.join(FILES).is_dir() {
            layer.damaged.store(true, Relaxed);
        }
        (!layer.damaged.load(Relaxed)).then_some(hold)
    }

    /// Takes over a freshly unpacked layer, unless another pull was faster.
    pub fn stage(&self, name: &str, scratch: Scratch, usage: Usage, shape: &Shape) -> Result<Hold> {
        let hides_all_below = shape.opaque.contains(OsStr::new(""));
        let record = Record { format: FORMAT, bytes: usage.bytes, inodes: usage.inodes, hides_all_below };
        let mut file = BufWriter::new(File::create(scratch.path().join(SHAPE))?);
        serde_json::to_writer(&mut file, shape)?;
        file.flush()?;
        fs::write(scratch.path().join(RECORD), serde_json::to_vec(&record)?)?;
        Ok(self.insert(name, record, Some(scratch)))
    }

    fn insert(&self, name: &str, record: Record, staged: Option<Scratch>) -> Hold {
        let mut table = self.table.lock();
        if let Some(known) = table.get(name) {
            if known.damaged.swap(false, Relaxed) {
                *known.staged.lock() = staged;
            }
            return self.hold(known);
        }
        let folder = self.folder.join(name);
        let layer = Layer { name: name.into(), record, folder, staged: Mutex::new(staged), damaged: false.into() };
        self.hold(table.entry(name.into()).or_insert(Arc::new(layer)))
    }

    fn hold(&self, layer: &Arc<Layer>) -> Hold {
        Hold { layer: layer.clone(), _release: Release(self.released.clone()) }
    }

    /// Makes a stack of layers, lowest first, ready to mount and safe from a power cut. It blocks.
    pub fn store(&self, mut holds: Vec<Hold>) -> Result<Lease> {
        let _storing = self.storing.lock();
        holds.extend(self.top_for(&holds)?);
        let is_sound = |hold: &Hold| !hold.layer.damaged.load(Relaxed);
        ensure!(holds.iter().all(is_sound), Failed, "a layer could not be written to the disk; pull the image again");
        let witnesses = holds.iter().filter_map(|hold| hold.layer.staged.lock().as_ref()?.witness());
        let Some(oldest) = witnesses.min_by_key(|witness| witness.since) else { return Ok(Lease(holds)) };
        fault::point("image.staged")?;
        let folder = File::open(&self.folder)?;
        let condemn = |_: &_| {
            holds.iter().filter(|hold| !hold.layer.is_stored()).for_each(|hold| hold.layer.damaged.store(true, Relaxed))
        };
        rustix::fs::syncfs(&oldest.folder).inspect_err(condemn).context(|| "flush the layers")?;
        fault::point("image.flushed")?;
        for Hold { layer, .. } in &holds {
            let mut staged = layer.staged.lock();
            let Some(scratch) = &*staged else { continue };
            self.evict(&layer.folder)?;
            fs::rename(scratch.path(), &layer.folder).context(|| format!("store {}", layer.folder.display()))?;
            *staged = None;
            fault::point("image.layer-stored")?;
        }
        folder.sync_all().context(|| "flush the layers")?;
        fault::point("image.stored")?;
        Ok(Lease(holds))
    }

    fn top_for(&self, holds: &[Hold]) -> Result<Option<Hold>> {
        let name = top_name(holds.iter().map(|hold| &*hold.layer.name));
        if let Some(top) = self.get_whole(&name) {
            return Ok(Some(top));
        }
        let sizes = holds.iter().map(|hold| Ok(fs::metadata(hold.layer.place().join(SHAPE))?.len()));
        let total = sizes.sum::<std::io::Result<u64>>().context(|| "read the layers' shapes")?;
        ensure!(
            total <= MAX_SHAPES,
            Invalid,
            "the layers' implied folders and outward links exceed the limit of {MAX_SHAPES} bytes"
        );
        let level = |Hold { layer, .. }: &Hold| {
            let place = layer.place();
            Ok(Level {
                name: layer.name.clone(),
                root: Root::open(&place.join(FILES))?,
                shape: read_json(&place.join(SHAPE))?,
            })
        };
        let Some(stack) = Stack::plan(holds.iter().map(level).collect::<Result<_>>()?)? else { return Ok(None) };
        let scratch = Scratch::new(&self.work)?;
        let usage = stack.write(&scratch.files())?;
        self.stage(&name, scratch, usage, &Shape::default()).map(Some)
    }

    /// Holds those of an image's layers that are stored, and its top folder if it has one.
    pub fn lease_remaining(&self, diff_ids: &[String]) -> Lease {
        let names = || diff_ids.iter().map(|diff_id| diff_id.trim_start_matches(super::digest::PREFIX));
        let (top, table) = (top_name(names()), self.table.lock());
        let layers = names().chain([&*top]).filter_map(|name| table.get(name));
        Lease(layers.filter(|layer| layer.is_stored()).map(|layer| self.hold(layer)).collect())
    }

    pub fn lease(&self, diff_ids: &[String]) -> Result<Lease> {
        let lease = self.lease_remaining(diff_ids);
        let missing = diff_ids.len() + usize::from(lease.has_top()) - lease.0.len();
        ensure!(missing == 0, NotFound, "a layer of the image is not stored; pull it again");
        Ok(lease)
    }

    pub fn usage(&self) -> Usage {
        self.table.lock().values().fold(Usage::default(), |total, layer| Usage {
            bytes: total.bytes + layer.record.bytes,
            inodes: total.inodes + layer.record.inodes,
        })
    }

    /// Frees every layer that nothing holds. It blocks.
    pub fn collect(&self) {
        let is_unused = |layer: &Arc<Layer>| Arc::strong_count(layer) == 1;
        if !self.table.lock().values().any(is_unused) {
            return;
        }
        // No layer of the same name can be stored until the old folder is out of the way.
        let _storing = self.storing.lock();
        let unused: Vec<_> = self.table.lock().extract_if(|_, layer| is_unused(layer)).collect();
        for error in unused.iter().filter_map(|(_, layer)| self.evict(&layer.folder).err()) {
            warn!("{error}");
        }
    }

    /// Takes a folder out of `layers/` at once, and deletes it later.
    fn evict(&self, folder: &Path) -> Result<()> {
        if !folder.exists() {
            return Ok(());
        }
        files::remove_file(&folder.join(RECORD))?;
        // On a full disk even a rename can fail.
        fs::rename(folder, Scratch::unmade(&self.work).path()).or_else(|_| files::remove_tree(folder))
    }
}

fn top_name<'a>(layers: impl Iterator<Item = &'a str>) -> String {
    format!("{TOP}{}", Digest::of(layers.collect::<String>().as_bytes()).hex())
}

fn read_record(folder: &Path) -> Result<Record> {
    let record: Record = read_json(&folder.join(RECORD))?;
    ensure!(record.format == FORMAT, Precondition, "{} has the unknown format {}", folder.display(), record.format);
    ensure!(folder.join(FILES).is_dir(), NotFound, "{} has lost its files", folder.display());
    Ok(record)
}

pub fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let read = || -> Result<T> { Ok(serde_json::from_slice(&fs::read(path)?)?) };
    read().context(|| format!("read {}", path.display()))
}
