//! One streaming pass from compressed bytes to a folder, with both digests taken on the way.
//!
//! ```text
//! download ──chunks──► thread: hash, inflate ──blocks──► thread: hash, parse tar, write files
//! ```
//!
//! Both queues are short, so a layer takes a few megabytes whatever its size. Dropping the feed
//! ends both threads and removes the folder.

mod archive;
pub mod attributes;
mod tree;

use std::io::{self, BufRead, Read};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use bytes::{Buf, Bytes};
use tokio::sync::{mpsc, oneshot};

pub use self::tree::{Shape, is_whiteout, open_folder};
use super::digest::{Digest, Hasher};
use super::progress::Transfer;
use super::settings::Policy;
use super::work::Scratch;
use crate::error::{Context, Result};
use crate::linux::files::Usage;
use crate::{ensure, error};

/// For the paths that a pull keeps in memory while it unpacks: about half a million folders.
const MAX_REMEMBERED: u64 = 96 << 20;
const QUEUE: usize = 4;
const BLOCK: usize = 256 << 10;

/// What the layers of one pull may still unpack.
pub struct Budget {
    limit: Usage,
    bytes: AtomicU64,
    files: AtomicU64,
    remembered: AtomicU64,
}

impl Budget {
    pub fn new(policy: &Policy) -> Arc<Self> {
        let limit = Usage { bytes: policy.max_unpacked_bytes, inodes: policy.max_files };
        Arc::new(Self { limit, bytes: 0.into(), files: 0.into(), remembered: 0.into() })
    }

    pub fn spend_bytes(&self, bytes: u64) -> Result<()> {
        let limit = self.limit.bytes;
        let spent =
            self.bytes.fetch_update(Relaxed, Relaxed, |spent| spent.checked_add(bytes).filter(|sum| *sum <= limit));
        ensure!(spent.is_ok(), Invalid, "the image unpacks to more than {limit} bytes (images.max_unpacked_bytes)");
        Ok(())
    }

    fn spend_memory(&self, bytes: usize) -> Result<()> {
        let before = self.remembered.fetch_add(bytes as u64, Relaxed);
        ensure!(
            before < MAX_REMEMBERED,
            Invalid,
            "the image's folder and link names exceed the limit of {MAX_REMEMBERED} bytes"
        );
        Ok(())
    }

    fn spend_file(&self) -> Result<()> {
        let limit = self.limit.inodes;
        ensure!(
            self.files.fetch_add(1, Relaxed) < limit,
            Invalid,
            "the image has more than {limit} files (images.max_files)"
        );
        Ok(())
    }
}

/// The way in for a layer's bytes, as they were published.
pub struct Feed {
    chunks: mpsc::Sender<Bytes>,
    transfer: Arc<Transfer>,
}

impl Feed {
    pub async fn send(&self, chunk: Bytes) {
        self.transfer.received.fetch_add(chunk.len() as u64, Relaxed);
        if self.chunks.send(chunk).await.is_err() {
            // Unpacking has failed, and `Unpacking::fed_by` is about to say why.
            std::future::pending().await
        }
    }

    pub fn sent(&self) -> u64 {
        self.transfer.received.load(Relaxed)
    }
}

pub struct Unpacked {
    /// Its `fs` folder holds the files.
    pub scratch: Scratch,
    pub blob_digest: Digest,
    pub diff_id: Digest,
    pub usage: Usage,
    pub shape: Shape,
}

pub struct Unpacking(oneshot::Receiver<Result<Unpacked>>);

/// Starts unpacking into a new folder under `work`. `permit` is held for as long as the threads run.
pub fn start(
    work: &Path,
    budget: Arc<Budget>,
    transfer: Arc<Transfer>,
    permit: impl Send + 'static,
) -> Result<(Feed, Unpacking)> {
    let (chunks, input) = mpsc::channel(QUEUE);
    let (report, outcome) = oneshot::channel();
    let work = work.to_owned();
    thread::Builder::new().name("unpack".into()).spawn(move || {
        let unpacked = run(&work, input, &budget, &|| report.is_closed());
        drop(report.send(unpacked));
        drop(permit);
    })?;
    Ok((Feed { chunks, transfer }, Unpacking(outcome)))
}

impl Unpacking {
    /// Runs `feeding`, which owns the feed, and then waits for the folder.
    pub async fn fed_by(mut self, feeding: impl Future<Output = Result<Feed>>) -> Result<Unpacked> {
        tokio::select! {
            biased;
            fed = feeding => drop(fed?),
            failed = &mut self.0 => return failed?,
        }
        self.0.await?
    }
}

/// Says that nobody waits for the layer any more.
type Abandoned<'a> = &'a (dyn Fn() -> bool + Sync);

fn run(work: &Path, input: mpsc::Receiver<Bytes>, budget: &Budget, abandoned: Abandoned) -> Result<Unpacked> {
    let scratch = Scratch::new(work)?;
    let (blocks, inflated) = mpsc::channel(QUEUE);
    thread::scope(|scope| {
        let inflating = thread::Builder::new()
            .name("inflate".into())
            .spawn_scoped(scope, || inflate(Hashed::new(input, abandoned), blocks))?;
        let extracted = extract(Hashed::new(inflated, abandoned), &scratch.files(), budget);
        // Broken compression also breaks the tar inside it, and is the better explanation.
        let blob_digest = inflating.join().map_err(|_| error!(Failed, "the decompressor crashed"))??;
        let (diff_id, usage, shape) = extracted?;
        Ok(Unpacked { scratch, blob_digest, diff_id, usage, shape })
    })
}

/// Goes by the first bytes, since media types are often wrong about compression.
fn inflate(mut source: Hashed, blocks: mpsc::Sender<Bytes>) -> Result<Digest> {
    let mut magic = Vec::new();
    source.by_ref().take(4).read_to_end(&mut magic)?;
    let mut whole = Read::chain(magic.as_slice(), &mut source);
    match magic[..] {
        [0x1f, 0x8b, ..] => pass_on_gzip(&mut whole, &blocks),
        [0x28, 0xb5, 0x2f, 0xfd] | [0x50..=0x5f, 0x2a, 0x4d, 0x18] => {
            pass_on(zstd::Decoder::with_buffer(whole)?, &blocks)
        }
        _ => pass_on(whole, &blocks),
    }
    .context(|| "decompress")?;
    Ok(source.hasher.finish())
}

/// A gzip file is any number of members. eStargz layers have one for each file.
fn pass_on_gzip(mut source: impl BufRead, blocks: &mpsc::Sender<Bytes>) -> io::Result<()> {
    while !blocks.is_closed() && !source.fill_buf()?.is_empty() {
        pass_on(sirocco::inflate::Reader::new(sirocco::Format::Gzip, &mut source), blocks)?;
    }
    Ok(())
}

fn pass_on(mut source: impl Read, blocks: &mpsc::Sender<Bytes>) -> io::Result<()> {
    loop {
        let mut block = Vec::with_capacity(BLOCK);
        source.by_ref().take(BLOCK as u64).read_to_end(&mut block)?;
        if block.is_empty() || blocks.blocking_send(block.into()).is_err() {
            return Ok(());
        }
    }
}

fn extract(mut source: Hashed, folder: &Path, budget: &Budget) -> Result<(Digest, Usage, Shape)> {
    let mut tree = tree::Tree::create(folder, budget)?;
    let mut archive = archive::Archive::new(&mut source, budget);
    while let Some(entry) = archive.next_entry().context(|| "read the tar archive")? {
        tree.add(&entry, &mut archive).context(|| format!("unpack {:?}", entry.path))?;
    }
    archive.finish()?;
    let (usage, shape) = tree.finish()?;
    Ok((source.hasher.finish(), usage, shape))
}

/// Reads a queue of chunks, hashing each as it arrives.
struct Hashed<'a> {
    abandoned: Abandoned<'a>,
    queue: mpsc::Receiver<Bytes>,
    current: Bytes,
    hasher: Hasher,
}

impl<'a> Hashed<'a> {
    fn new(queue: mpsc::Receiver<Bytes>, abandoned: Abandoned<'a>) -> Self {
        Self { abandoned, queue, current: Bytes::new(), hasher: Hasher::default() }
    }
}

impl BufRead for Hashed<'_> {
    fn fill_buf(&mut self) -> io::Result<&[u8]> {
        // What is already queued may stand for gigabytes of work.
        if (self.abandoned)() {
            return Err(io::Error::other("the pull was cancelled"));
        }
        while self.current.is_empty()
            && let Some(chunk) = self.queue.blocking_recv()
        {
            self.hasher.update(&chunk);
            self.current = chunk;
        }
        Ok(&self.current)
    }

    fn consume(&mut self, count: usize) {
        self.current.advance(count);
    }
}

impl Read for Hashed<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.fill_buf()?.read(buffer)?;
        self.consume(count);
        Ok(count)
    }
}
