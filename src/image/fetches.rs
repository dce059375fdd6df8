//! The layers under way: how many at once, and sharing one between pulls.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::FutureExt;
use futures_util::future::{BoxFuture, Shared, WeakShared};
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::digest::Digest;
use super::layers::Hold;
use super::progress::Transfer;
use crate::error::Result;

/// A layer under way takes two threads, one connection and about 3 MiB.
const MAX_LAYERS_AT_ONCE: usize = 24;
/// Leaves room for other registries beside a slow one.
pub const MAX_LAYERS_AT_ONCE_PER_REGISTRY: usize = 16;

type Fetch = BoxFuture<'static, Result<Hold>>;
/// By registry too, so that no registry can hold up another's image by claiming its layers.
type FetchKey = (String, Digest);
type Running = (WeakShared<Fetch>, Arc<Transfer>);

/// A fetch runs for as long as any pull awaits it.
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
    pub async fn slot(&self, host: &str) -> Result<[OwnedSemaphorePermit; 2]> {
        let own = {
            let mut all = self.registry_slots.lock();
            all.retain(|_, slots| Arc::strong_count(slots) > 1);
            all.entry(host.into()).or_insert_with(|| Semaphore::new(MAX_LAYERS_AT_ONCE_PER_REGISTRY).into()).clone()
        };
        Ok([own.acquire_owned().await?, self.slots.clone().acquire_owned().await?])
    }

    /// Joins the fetch under `key`, or starts it. Also says whether it joined.
    pub fn join_or_start(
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
