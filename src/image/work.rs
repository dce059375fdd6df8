//! Folders that are removed unless they are kept.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, mpsc};
use std::thread;
use std::time::Instant;

use tracing::warn;

use crate::error::Result;
use crate::linux::{files, random};

/// The part of a layer's folder that containers see.
pub const FILES: &str = "fs";

/// A new folder under `work/`. Dropping it removes whatever is still at its path, in the background.
pub struct Scratch(PathBuf, Option<Arc<Witness>>);

/// A descriptor from before the first write. The kernel reports a failed write-back only to those
/// that were open at the time, and to each once.
pub struct Witness {
    pub since: Instant,
    pub folder: File,
}

impl Scratch {
    pub fn new(work: &Path) -> Result<Self> {
        let mut scratch = Self::unmade(work);
        files::create_private_dir(&scratch.0)?;
        scratch.1 = Some(Arc::new(Witness { since: Instant::now(), folder: File::open(&scratch.0)? }));
        Ok(scratch)
    }

    /// Only the name, for something to be renamed to.
    pub fn unmade(work: &Path) -> Self {
        Self(work.join(hex::encode(random::<12>())), None)
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn witness(&self) -> Option<Arc<Witness>> {
        self.1.clone()
    }

    pub fn files(&self) -> PathBuf {
        self.0.join(FILES)
    }
}

impl Drop for Scratch {
    fn drop(&mut self) {
        if self.0.exists() {
            discard(std::mem::take(&mut self.0));
        }
    }
}

/// Queues a tree for the one thread that removes them: a large one takes seconds.
pub fn discard(tree: PathBuf) {
    static QUEUE: LazyLock<mpsc::Sender<PathBuf>> = LazyLock::new(|| {
        let (queue, trees) = mpsc::channel::<PathBuf>();
        let failures = trees.into_iter().filter_map(|tree| files::remove_tree(&tree).err());
        let remove = || failures.for_each(|error| warn!("{error}; it will be tried again at the next start"));
        // If the thread cannot start, every send fails and says so.
        drop(thread::Builder::new().name("discard".into()).spawn(remove));
        queue
    });
    if let Err(mpsc::SendError(tree)) = QUEUE.send(tree) {
        warn!("no thread to remove {}; it will be tried again at the next start", tree.display());
    }
}
