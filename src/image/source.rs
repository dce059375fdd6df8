//! Where an image's parts come from: a registry or an archive.

use std::path::PathBuf;

use super::digest::Digest;
use super::import::Layout;
use super::manifest::{self, Descriptor, Document, MAX_CONFIG, MAX_MANIFEST};
use super::reference::Version;
use super::registry::Repository;
use super::unpack::Feed;
use crate::error::{Context, Error, Result};
use crate::{bail, ensure};

const MAX_NESTED_INDEXES: usize = 4;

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
    pub fn host(&self) -> &str {
        if let Self::Registry { host, .. } = self { host } else { "" }
    }

    /// Whether a blob that turned out bad came from a mirror, so that another server is worth a try.
    pub fn blame_mirror(&self, blob: &Blob, error: &Error) -> bool {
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

    pub async fn send(&self, blob: &Blob, feed: &Feed) -> Result<()> {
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
