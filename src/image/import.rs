//! Images from OCI layouts and `docker save` archives.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use futures_util::StreamExt;
use futures_util::stream::BoxStream;
use rustix::fs::FileType;
use serde::Deserialize;
use tokio_util::io::ReaderStream;

use super::catalog::Image;
use super::digest::Digest;
use super::manifest::{self, Descriptor, Document, MAX_CONFIG, MAX_MANIFEST};
use super::progress::Progress;
use super::pull::Intake;
use super::reference::{Reference, Version, is_tag};
use super::source::{Blob, Parts, Place, Source};
use super::store::Store;
use super::unpack::{self, Budget, Feed};
use super::work::Scratch;
use crate::ensure;
use crate::error::{Context, Result};
use crate::linux::confined::{Root, descriptor_path, file_type};

const CHUNK: usize = 256 << 10;
const FULL_NAME: &str = "io.containerd.image.name";
/// Either a full name or only a tag.
const OCI_NAME: &str = "org.opencontainers.image.ref.name";

pub enum ImportSource {
    Folder(PathBuf),
    /// A tar archive, which may be compressed.
    Archive(BoxStream<'static, Result<Bytes>>),
}

/// A folder of blobs, read as warily as any other input.
#[derive(Clone)]
pub struct Layout {
    root: Arc<Root>,
    /// Where an archive was unpacked.
    _scratch: Option<Arc<Scratch>>,
}

/// One image of a `docker save` archive's `manifest.json`.
#[derive(Deserialize)]
#[serde(rename_all = "PascalCase")]
struct Saved {
    config: PathBuf,
    repo_tags: Option<Vec<String>>,
    layers: Option<Vec<PathBuf>>,
}

impl Layout {
    fn has(&self, path: &str) -> bool {
        self.root.resolve(Path::new(path)).is_ok()
    }

    fn read(&self, path: &Path, limit: u64) -> Result<Vec<u8>> {
        self.root.read(path, limit).context(|| format!("read {path:?}"))
    }

    pub fn small_blob(&self, digest: &Digest, limit: u64) -> Result<Vec<u8>> {
        let content = self.read(&blob_path(digest), limit)?;
        digest.verify(&Digest::of(&content))?;
        Ok(content)
    }

    fn open(&self, path: &Path) -> Result<File> {
        let handle = self.root.resolve(path).context(|| format!("open {path:?}"))?;
        ensure!(file_type(&handle)? == FileType::RegularFile, Invalid, "{path:?} is not a regular file");
        Ok(File::open(descriptor_path(&handle))?)
    }

    pub async fn send(&self, place: &Place, feed: &Feed) -> Result<()> {
        let file = match place {
            Place::Digest(digest) => self.open(&blob_path(digest))?,
            Place::Path(path) => self.open(path)?,
        };
        let mut chunks = ReaderStream::with_capacity(tokio::fs::File::from_std(file), CHUNK);
        while let Some(chunk) = chunks.next().await {
            feed.send(chunk?).await;
        }
        Ok(())
    }

    async fn oci_images(&self, name: Option<&Reference>) -> Result<Vec<(Parts, Vec<Reference>)>> {
        let Document::Index(mut entries) = Document::parse(&self.read(Path::new("index.json"), MAX_MANIFEST)?)? else {
            return Ok(Vec::new());
        };
        if !entries.is_empty() {
            manifest::choose(&entries)?;
        }
        entries.retain(|entry| entry.fit().is_some());
        let (source, alone) = (Source::Layout(self.clone()), entries.len() == 1);
        let mut images = Vec::new();
        for entry in &entries {
            let mut names = Vec::from_iter(entry_name(entry, name, alone)?);
            names.extend(names.first().map(|name| name.at(&entry.digest)));
            images.push((source.parts(source.manifest(entry).await?).await?, names));
        }
        Ok(images)
    }

    fn saved_images(&self, name: Option<&Reference>) -> Result<Vec<(Parts, Vec<Reference>)>> {
        let list = self.read(Path::new("manifest.json"), MAX_MANIFEST)?;
        let saved: Vec<Saved> = serde_json::from_slice(&list).context(|| "read manifest.json")?;
        ensure!(
            name.is_none() || saved.len() == 1,
            Invalid,
            "one name cannot serve the archive's {} images",
            saved.len()
        );
        let blob = |path: PathBuf| Ok(Blob { size: self.open(&path)?.metadata()?.len(), place: Place::Path(path) });
        let image = |saved: Saved| {
            let blobs = saved.layers.into_iter().flatten().map(blob).collect::<Result<_>>()?;
            let names = match name {
                Some(name) => vec![name.clone()],
                None => saved.repo_tags.iter().flatten().map(|tag| tag.parse()).collect::<Result<_>>()?,
            };
            Ok((Parts { configuration: self.read(&saved.config, MAX_CONFIG)?, blobs }, names))
        };
        saved.into_iter().map(image).collect()
    }
}

fn blob_path(digest: &Digest) -> PathBuf {
    Path::new("blobs/sha256").join(digest.hex())
}

/// `given` names the only image; of several, each keeps its tag under the given repository.
fn entry_name(entry: &Descriptor, given: Option<&Reference>, alone: bool) -> Result<Option<Reference>> {
    let annotation = |key| entry.annotations.as_ref()?.get(key);
    let tag = annotation(OCI_NAME).filter(|name| is_tag(name));
    match (given, tag) {
        (Some(given), _) if alone => Ok(Some(given.clone())),
        (Some(given), Some(tag)) => Ok(Some(Reference { version: Version::Tag(tag.clone()), ..given.clone() })),
        _ => annotation(FULL_NAME)
            .or(annotation(OCI_NAME).filter(|_| tag.is_none()))
            .map(|name| name.parse())
            .transpose(),
    }
}

impl Store {
    /// Stores every image for this machine that `from` holds. `name` replaces the name found there.
    pub async fn import(self: &Arc<Self>, from: ImportSource, name: Option<Reference>) -> Result<Vec<Arc<Image>>> {
        let is_digest = name.as_ref().is_some_and(|name| matches!(name.version, Version::Digest(_)));
        ensure!(!is_digest, Invalid, "an imported image can be given a tag, not a digest");
        let layout = self.open_layout(from).await?;
        let mut found = if layout.has("index.json") { layout.oci_images(name.as_ref()).await? } else { Vec::new() };
        if found.is_empty() && layout.has("manifest.json") {
            found = layout.saved_images(name.as_ref())?;
        }
        ensure!(
            !found.is_empty(),
            Invalid,
            "no image: expected an OCI layout (index.json) or a docker save archive (manifest.json)"
        );
        let source = Arc::new(Source::Layout(layout));
        let mut images: Vec<Arc<Image>> = Vec::new();
        for (parts, names) in found {
            let (source, budget) = (source.clone(), Budget::new(&self.policy));
            let image =
                Intake { store: self.clone(), source, budget, progress: Progress::default() }.run(parts, names).await?;
            images.retain(|earlier| earlier.id != image.id);
            images.push(image);
        }
        Ok(images)
    }

    /// An archive may list its contents last, so it is laid out on disk before any of it is used.
    async fn open_layout(&self, from: ImportSource) -> Result<Layout> {
        let (folder, scratch) = match from {
            ImportSource::Folder(folder) => (folder, None),
            ImportSource::Archive(mut chunks) => {
                let (feed, unpacking) =
                    unpack::start(&self.layers.work, Budget::new(&self.policy), Arc::default(), ())?;
                let feeding = async {
                    while let Some(chunk) = chunks.next().await {
                        feed.send(chunk?).await;
                    }
                    Ok(feed)
                };
                let scratch = unpacking.fed_by(feeding).await?.scratch;
                (scratch.files(), Some(Arc::new(scratch)))
            }
        };
        let root = Root::open(&folder).context(|| format!("open {}", folder.display()))?;
        Ok(Layout { root: Arc::new(root), _scratch: scratch })
    }
}
