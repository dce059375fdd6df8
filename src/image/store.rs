//! The image store as the rest of hull sees it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;

use super::catalog::{Catalog, Image};
use super::fetches::Fetches;
use super::layers::{Layers, Lease};
use super::registry::Clients;
use super::settings::{Policy, Settings};
use crate::error;
use crate::error::{Context, Result};
use crate::linux::files::{self, Usage};
use crate::task::blocking;

/// Since the store was opened. A cancelled pull is neither.
#[derive(Clone, Copy, Default)]
pub struct PullCounts {
    pub succeeded: u64,
    pub failed: u64,
}

pub struct Store {
    folder: PathBuf,
    pub(super) policy: Policy,
    pub(super) registries: Mutex<Settings>,
    pub(super) clients: Arc<Clients>,
    pub(super) layers: Layers,
    pub(super) catalog: Catalog,
    pub(super) fetches: Fetches,
    pub(super) pulls: Mutex<PullCounts>,
}

impl Store {
    /// Reads the records, and starts removing what interrupted pulls have left.
    pub fn open(folder: &Path, registries: Settings, policy: Policy) -> Result<Arc<Self>> {
        let pinned_names = policy.pinned_names().context(|| "read images.pinned")?;
        files::create_private_dir(folder)?;
        let folder = folder.canonicalize()?;
        let layers = Layers::open(&folder)?;
        let catalog = Catalog::open(&folder, &layers, pinned_names)?;
        let (registries, clients, fetches) = (Mutex::new(registries), Arc::default(), Fetches::default());
        Ok(Arc::new(Self { folder, policy, registries, clients, layers, catalog, fetches, pulls: Mutex::default() }))
    }

    pub fn folder(&self) -> &Path {
        &self.folder
    }

    /// Takes effect at the next pull.
    pub fn set_registries(&self, registries: Settings) {
        *self.registries.lock() = registries;
    }

    /// Looks up a tag, a digest, an id or the start of an id, in memory.
    pub fn find(&self, reference_or_id: &str) -> Result<Option<Arc<Image>>> {
        self.catalog.find(reference_or_id)
    }

    /// Like [`Self::find`], but a missing image is an error.
    pub fn get(&self, reference_or_id: &str) -> Result<Arc<Image>> {
        self.find(reference_or_id)?
            .ok_or_else(|| error!(NotFound, "no image {reference_or_id:?} (`hull image ls` lists them)"))
    }

    pub fn list(&self) -> Vec<Arc<Image>> {
        self.catalog.list()
    }

    /// Removes an image with all its names; one that is already gone is fine.
    pub async fn remove(self: &Arc<Self>, reference_or_id: &str) -> Result<()> {
        let Some(image) = self.find(reference_or_id)? else { return Ok(()) };
        let store = self.clone();
        blocking(move || store.catalog.remove(&image.id)).await
    }

    pub async fn pin(self: &Arc<Self>, reference_or_id: &str, pinned: bool) -> Result<Arc<Image>> {
        let (store, image) = (self.clone(), self.get(reference_or_id)?);
        blocking(move || store.catalog.pin(&image.id, pinned)).await
    }

    /// Holds an image's layers, given all its diff ids in order, whether or not the image still exists.
    pub fn lease(&self, layers: &[String]) -> Result<Lease> {
        self.layers.lease(layers)
    }

    /// For a container that is already mounted: holds what there is, even if a layer has been lost.
    pub fn lease_remaining(&self, layers: &[String]) -> Lease {
        self.layers.lease_remaining(layers)
    }

    /// Starts freeing unused layers. Call it once every container has its lease again.
    pub fn start_collecting(self: &Arc<Self>) {
        let store = self.clone();
        tokio::spawn(async move {
            loop {
                let collector = store.clone();
                drop(tokio::task::spawn_blocking(move || collector.layers.collect()).await);
                store.layers.released.notified().await;
            }
        });
    }

    pub fn usage(&self) -> Usage {
        self.layers.usage()
    }

    pub fn pull_counts(&self) -> PullCounts {
        *self.pulls.lock()
    }
}
