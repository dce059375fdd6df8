//! From a name to a recorded image: choose the manifest, fetch the missing layers at once, flush.

use std::cmp::Reverse;
use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures_util::{FutureExt, StreamExt, TryStreamExt, stream};

use super::catalog::Image;
use super::digest::Digest;
use super::fetches::MAX_LAYERS_AT_ONCE_PER_REGISTRY;
use super::layers::Hold;
use super::manifest::Configuration;
use super::progress::{Progress, Transfer};
use super::reference::Reference;
use super::registry::Repository;
use super::source::{Blob, Parts, Place, Source};
use super::store::Store;
use super::unpack::{self, Budget};
use crate::ensure;
use crate::error::{Context, Error, Kind, Result};
use crate::linux::heap::Burst;
use crate::proto::v1::AuthConfig;
use crate::task::blocking;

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
