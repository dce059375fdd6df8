//! From a name to a recorded image: choose the manifest, fetch the missing layers at once, flush.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::future::{BoxFuture, Shared, WeakShared};
use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::catalog::Image;
use super::digest::Digest;
use super::import::Layout;
use super::layers::Hold;
use super::manifest::{self, Configuration, Descriptor, Document, MAX_CONFIG, MAX_MANIFEST};
use super::progress::{Progress, Transfer};
use super::reference::{Reference, Version};
use super::registry::Repository;
use super::store::Store;
use super::unpack::{self, Budget, Feed};
use crate::error::{Context, Error, Kind, Result};
use crate::linux::heap::Burst;
use crate::proto::v1::AuthConfig;
use crate::task::blocking;
use crate::{bail, ensure};

/// A layer under way takes two threads, one connection and about 3 MiB.
const MAX_LAYERS_AT_ONCE: usize = 24;
/// Leaves room for other registries beside a slow one.
const MAX_LAYERS_AT_ONCE_PER_REGISTRY: usize = 16;
const MAX_NESTED_INDEXES: usize = 4;

/// Where an image's parts come from.
pub enum Source {
    Registry { host: String, repository: Repository },
    Layout(Layout),
}

/// A layer as it was published.
#[derive(Clone)]
pub struct Blob {
    pub place: Place,
    pub size: u64,
}

#[derive(Clone)]
pub enum Place {
    Digest(Digest),
    /// In a `docker save` archive, which gives no digest but the diff id.
    Path(PathBuf),
}

/// All that an image consists of.
pub struct Parts {
    pub configuration: Vec<u8>,
    pub blobs: Vec<Blob>,
}

impl Source {
    fn host(&self) -> &str {
        if let Self::Registry { host, .. } = self { host } else { "" }
    }

    /// Whether a blob that turned out bad came from a mirror, so that another server is worth a try.
    fn blame_mirror(&self, blob: &Blob, error: &Error) -> bool {
        matches!((self, &blob.place), (Self::Registry { repository, .. }, Place::Digest(digest)) if repository.blame_mirror(digest, error))
    }

    /// Follows a manifest or an index down to the image for this machine.
    pub async fn parts(&self, mut document: Vec<u8>) -> Result<Parts> {
        for _ in 0..=MAX_NESTED_INDEXES {
            match Document::parse(&document)? {
                Document::Index(entries) => document = self.manifest(manifest::choose(&entries)?).await?,
                Document::Image { config, layers } => {
                    let blobs = layers.into_iter().map(to_blob).collect::<Result<_>>()?;
                    return Ok(Parts { configuration: self.configuration(&config).await?, blobs });
                }
            }
        }
        bail!(Invalid, "indexes are nested more than {MAX_NESTED_INDEXES} deep")
    }

    pub async fn manifest(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        match self {
            Self::Registry { repository, .. } => repository.manifest(&Version::Digest(descriptor.digest.clone())).await,
            Self::Layout(layout) => layout.small_blob(&descriptor.digest, MAX_MANIFEST),
        }
    }

    async fn configuration(&self, descriptor: &Descriptor) -> Result<Vec<u8>> {
        ensure!(
            descriptor.size <= MAX_CONFIG,
            Invalid,
            "the configuration is larger than the limit of {MAX_CONFIG} bytes"
        );
        match self {
            Self::Registry { repository, .. } => repository.small_blob(&descriptor.digest, MAX_CONFIG).await,
            Self::Layout(layout) => layout.small_blob(&descriptor.digest, MAX_CONFIG),
        }
        .context(|| "fetch the configuration")
    }

    async fn send(&self, blob: &Blob, feed: &Feed) -> Result<()> {
        match (self, &blob.place) {
            (Self::Registry { repository, .. }, Place::Digest(digest)) => {
                repository.download(digest, blob.size, feed).await
            }
            (Self::Registry { .. }, Place::Path(path)) => bail!(Invalid, "a registry has no file {path:?}"),
            (Self::Layout(layout), place) => layout.send(place, feed).await,
        }
    }
}

fn to_blob(layer: Descriptor) -> Result<Blob> {
    let kind = &layer.media_type;
    let is_tar = kind.is_empty() || (kind.contains("tar") && !kind.ends_with("+encrypted"));
    ensure!(is_tar, Invalid, "layer {} has the type {kind:?}, which is not a tar archive", layer.digest);
    Ok(Blob { place: Place::Digest(layer.digest), size: layer.size })
}

type Fetch = BoxFuture<'static, Result<Hold>>;
/// By registry too, so that no registry can hold up another's image by claiming its layers.
type FetchKey = (String, Digest);
type Running = (WeakShared<Fetch>, Arc<Transfer>);

/// The layers under way. A fetch runs for as long as any pull awaits it.
pub struct Fetches {
    running: Mutex<HashMap<FetchKey, Running>>,
    slots: Arc<Semaphore>,
    registry_slots: Mutex<HashMap<String, Arc<Semaphore>>>,
}

impl Default for Fetches {
    fn default() -> Self {
        Self {
            running: Mutex::default(),
            registry_slots: Mutex::default(),
            slots: Arc::new(Semaphore::new(MAX_LAYERS_AT_ONCE)),
        }
    }
}

impl Fetches {
    /// Waits for the right to work on one more layer from `host`.
    async fn slot(&self, host: &str) -> Result<[OwnedSemaphorePermit; 2]> {
        let own = {
            let mut all = self.registry_slots.lock();
            all.retain(|_, slots| Arc::strong_count(slots) > 1);
            all.entry(host.into()).or_insert_with(|| Semaphore::new(MAX_LAYERS_AT_ONCE_PER_REGISTRY).into()).clone()
        };
        Ok([own.acquire_owned().await?, self.slots.clone().acquire_owned().await?])
    }

    /// Joins the fetch under `key`, or starts it. Also says whether it joined.
    fn join_or_start(
        &self,
        key: FetchKey,
        start: impl FnOnce(Arc<Transfer>) -> Fetch,
    ) -> (Shared<Fetch>, Arc<Transfer>, bool) {
        let mut running = self.running.lock();
        running.retain(|_, (fetch, _)| fetch.upgrade().is_some_and(|fetch| fetch.peek().is_none()));
        if let Some((fetch, transfer)) = running.get(&key)
            && let Some(fetch) = fetch.upgrade()
        {
            return (fetch, transfer.clone(), true);
        }
        let transfer = Arc::<Transfer>::default();
        let fetch = start(transfer.clone()).shared();
        running.extend(fetch.downgrade().map(|weak| (key, (weak, transfer.clone()))));
        (fetch, transfer, false)
    }
}

/// One image on its way into the store.
#[derive(Clone)]
pub struct Intake {
    pub store: Arc<Store>,
    pub source: Arc<Source>,
    pub budget: Arc<Budget>,
    pub progress: Progress,
}

impl Intake {
    pub async fn run(&self, parts: Parts, names: Vec<Reference>) -> Result<Arc<Image>> {
        let document: Arc<str> = String::from_utf8(parts.configuration).context(|| "read the configuration")?.into();
        let diff_ids = Configuration::parse(&document)?.diff_ids().to_vec();
        let (count, limit) = (parts.blobs.len(), self.store.policy.max_layers);
        ensure!(
            count <= limit,
            Invalid,
            "the image has {count} layers, more than the limit of {limit} (images.max_layers)"
        );
        ensure!(
            count == diff_ids.len(),
            Invalid,
            "the manifest has {count} layers, the configuration {}",
            diff_ids.len()
        );
        let size = parts.blobs.iter().fold(document.len() as u64, |sum, blob| sum.saturating_add(blob.size));
        Budget::new(&self.store.policy).spend_bytes(size)?;

        let _burst = Burst;
        let holds = self.all_layers(&diff_ids, &parts.blobs).await?;
        let store = self.store.clone();
        blocking(move || store.catalog.add(Image::new(document, size, |_| store.layers.store(holds))?, &names)).await
    }

    async fn all_layers(&self, diff_ids: &[Digest], blobs: &[Blob]) -> Result<Vec<Hold>> {
        let mut holds = HashMap::new();
        let mut missing: Vec<(Digest, Blob)> = Vec::new();
        for (diff_id, blob) in diff_ids.iter().zip(blobs) {
            let hold = self.store.layers.get(diff_id);
            self.progress.show(diff_id.hex(), blob.size, hold.is_none().then(Arc::default));
            match hold {
                Some(hold) => drop(holds.insert(diff_id.clone(), hold)),
                None if missing.iter().any(|(listed, _)| listed == diff_id) => {}
                None => missing.push((diff_id.clone(), blob.clone())),
            }
        }
        // The largest layer decides when the pull ends.
        missing.sort_by_key(|(_, blob)| Reverse(blob.size));
        let fetches = stream::iter(missing).map(|(diff_id, blob)| self.layer(diff_id, blob));
        holds.extend(fetches.buffer_unordered(MAX_LAYERS_AT_ONCE_PER_REGISTRY).try_collect::<Vec<_>>().await?);
        Ok(diff_ids.iter().map(|diff_id| holds[diff_id].clone()).collect())
    }

    async fn layer(&self, diff_id: Digest, blob: Blob) -> Result<(Digest, Hold)> {
        let host = self.source.host();
        loop {
            let start = |transfer| self.clone().fetch(diff_id.clone(), blob.clone(), transfer).boxed();
            let (fetch, transfer, joined) = self.store.fetches.join_or_start((host.into(), diff_id.clone()), start);
            self.progress.show(diff_id.hex(), blob.size, Some(transfer));
            match fetch.await {
                // That was another pull's manifest and credentials. Ours may be good.
                Err(_) if joined => {}
                Err(error) if self.source.blame_mirror(&blob, &error) => {}
                outcome => {
                    return outcome.context(|| format!("layer {:.12}", diff_id.hex())).map(|hold| (diff_id, hold));
                }
            }
        }
    }

    async fn fetch(self, diff_id: Digest, blob: Blob, transfer: Arc<Transfer>) -> Result<Hold> {
        let slot = self.store.fetches.slot(self.source.host()).await?;
        let hold = match self.store.layers.get(&diff_id) {
            Some(hold) => hold,
            None => {
                let (feed, unpacking) = unpack::start(&self.store.layers.work, self.budget, transfer.clone(), slot)?;
                let unpacked = unpacking.fed_by(async { self.source.send(&blob, &feed).await.map(|()| feed) }).await?;
                if let Place::Digest(digest) = &blob.place {
                    digest.verify(&unpacked.blob_digest).context(|| "check the blob")?;
                }
                diff_id.verify(&unpacked.diff_id).context(|| "check the unpacked archive")?;
                blocking(move || {
                    self.store.layers.stage(diff_id.hex(), unpacked.scratch, unpacked.usage, &unpacked.shape)
                })
                .await?
            }
        };
        transfer.unpacked.store(true, Relaxed);
        Ok(hold)
    }
}

impl Store {
    /// Fetches an image, or confirms with its registry that the stored one is current. Dropping the
    /// future cancels the pull. An error of the kind `Timeout` means that no server could be reached.
    pub async fn pull(
        self: &Arc<Self>,
        reference: &str,
        auth: Option<AuthConfig>,
        progress: Option<Progress>,
    ) -> Result<Arc<Image>> {
        let name: Reference = reference.parse()?;
        let pulled = self.pull_named(&name, auth, progress.unwrap_or_default()).await;
        let mut counts = self.pulls.lock();
        *if pulled.is_ok() { &mut counts.succeeded } else { &mut counts.failed } += 1;
        pulled.context(|| format!("pull {name}"))
    }

    async fn pull_named(
        self: &Arc<Self>,
        name: &Reference,
        auth: Option<AuthConfig>,
        progress: Progress,
    ) -> Result<Arc<Image>> {
        let repository =
            Repository::new(name, auth.as_ref(), &self.registries.lock(), &self.clients, self.policy.stall_timeout())?;
        if let Some(known) = self.find(&name.to_string())?
            && let Ok(Some(digest)) = repository.current_digest(&name.version).await
            && known.repo_digests.contains(&name.at(&digest).to_string())
            && known.lease.is_whole()
        {
            return Ok(known);
        }
        let document = repository.manifest(&name.version).await.map_err(advise)?;
        let names = vec![name.clone(), name.at(&Digest::of(&document))];
        let source = Arc::new(Source::Registry { host: name.host.clone(), repository });
        let parts = source.parts(document).await?;
        Intake { store: self.clone(), source, budget: Budget::new(&self.policy), progress }.run(parts, names).await
    }
}

/// Says what to do when a pull's first request fails.
fn advise(error: Error) -> Error {
    match error.kind() {
        Kind::NotFound => error.with_remedy("check the image's name and tag"),
        Kind::Timeout => {
            error.with_remedy("check the registry's name and the network, or set a proxy or mirror for it")
        }
        _ => error,
    }
}
