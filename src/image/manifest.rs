//! The parts of OCI and Docker manifests, indexes and configurations that hull acts on.

use std::collections::BTreeMap;

use oci_spec::image::Config;
use serde::Deserialize;

use super::digest::Digest;
use crate::error::{Context, Result};
use crate::{bail, ensure, error};

/// The size that the distribution specification tells registries to accept.
pub const MAX_MANIFEST: u64 = 4 << 20;
pub const MAX_CONFIG: u64 = 8 << 20;

pub const ACCEPTED: &str = "application/vnd.oci.image.index.v1+json, application/vnd.oci.image.manifest.v1+json, \
    application/vnd.docker.distribution.manifest.list.v2+json, application/vnd.docker.distribution.manifest.v2+json";

/// This machine's architecture, and the variants that it runs, best first.
const ARCHITECTURE: (&str, &[&str]) = match std::env::consts::ARCH.as_bytes() {
    b"x86_64" => ("amd64", &["", "v1"]),
    b"aarch64" => ("arm64", &["v8", "", "v8.0"]),
    b"arm" => ("arm", &["v7", "", "v6", "v5"]),
    b"powerpc64" => ("ppc64le", &[""]),
    _ => (std::env::consts::ARCH, &[""]),
};

#[derive(Clone, Deserialize)]
#[serde(rename_all = "camelCase")]
pub struct Descriptor {
    #[serde(default)]
    pub media_type: String,
    pub digest: Digest,
    pub size: u64,
    pub platform: Option<Platform>,
    pub annotations: Option<BTreeMap<String, String>>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Platform {
    os: String,
    architecture: String,
    variant: String,
}

impl Descriptor {
    /// How well it suits this machine, lower being better; `None` if it cannot run here.
    pub fn fit(&self) -> Option<usize> {
        let (architecture, variants) = ARCHITECTURE;
        let Some(platform) = &self.platform else { return Some(variants.len()) };
        let runs = platform.os == "linux" && [architecture, std::env::consts::ARCH].contains(&&*platform.architecture);
        variants.iter().position(|variant| runs && *variant == platform.variant)
    }
}

pub enum Document {
    Index(Vec<Descriptor>),
    Image { config: Descriptor, layers: Vec<Descriptor> },
}

impl Document {
    pub fn parse(content: &[u8]) -> Result<Self> {
        #[derive(Deserialize)]
        #[serde(rename_all = "camelCase")]
        struct Fields {
            schema_version: u32,
            manifests: Option<Vec<Descriptor>>,
            config: Option<Descriptor>,
            layers: Option<Vec<Descriptor>>,
        }
        let fields: Fields = serde_json::from_slice(content).context(|| "read the manifest")?;
        let version = fields.schema_version;
        ensure!(
            version == 2,
            Invalid,
            "the manifest has schema version {version}; push the image again with a current tool"
        );
        match (fields.manifests, fields.config, fields.layers) {
            (manifests, None, None) => Ok(Self::Index(manifests.unwrap_or_default())),
            (None, Some(config), layers) => Ok(Self::Image { config, layers: layers.unwrap_or_default() }),
            // One digest must not mean different things to different readers (CVE-2021-41190).
            _ => bail!(Invalid, "the manifest is neither an image nor an index"),
        }
    }
}

/// The entry of an index that suits this machine best; of equals, the first.
pub fn choose(entries: &[Descriptor]) -> Result<&Descriptor> {
    let best = entries.iter().filter_map(|entry| Some((entry.fit()?, entry))).min_by_key(|(fit, _)| *fit);
    best.map(|(_, entry)| entry).ok_or_else(|| {
        let name = |platform: &Platform| format!("{}/{}/{}", platform.os, platform.architecture, platform.variant);
        let platforms = entries.iter().filter_map(|entry| entry.platform.as_ref()).take(32);
        let offered: Vec<_> = platforms.map(|platform| name(platform).trim_end_matches('/').to_owned()).collect();
        error!(NotFound, "no image for linux/{}; the index has {offered:?}", ARCHITECTURE.0)
    })
}

#[derive(Deserialize)]
pub struct Configuration {
    pub config: Option<Config>,
    rootfs: RootFs,
}

#[derive(Deserialize)]
struct RootFs {
    diff_ids: Option<Vec<Digest>>,
}

impl Configuration {
    pub fn parse(content: &str) -> Result<Self> {
        serde_json::from_str(content).context(|| "not a container image: read its configuration")
    }

    pub fn diff_ids(&self) -> &[Digest] {
        self.rootfs.diff_ids.as_deref().unwrap_or_default()
    }
}
