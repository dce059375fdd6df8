//! The `[registry."host"]` and `[images]` tables of the settings file.

use std::collections::BTreeMap;
use std::fmt;
use std::num::NonZeroU32;
use std::path::PathBuf;
use std::time::Duration;

use reqwest::Url;
use serde::{Deserialize, Serialize};

use super::reference::{Reference, canonical_host, is_host};
use crate::ensure;
use crate::error::{Error, Result};

/// The table whose mirrors serve every registry that has no table of its own.
const ANY_HOST: &str = "*";

/// How to reach each registry, by host and port.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "BTreeMap<String, Registry>")]
pub struct Settings(BTreeMap<String, Registry>);

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Registry {
    /// Tried in order, before the registry. A mirror's own table holds its CA and credentials.
    pub mirrors: Vec<Address>,
    pub mirrors_only: bool,
    pub plain_http: bool,
    pub proxy: Option<Secret>,
    pub ca_file: Option<PathBuf>,
    pub certificate_file: Option<PathBuf>,
    pub key_file: Option<PathBuf>,
    pub username: Option<String>,
    #[serde(skip_serializing)]
    pub password: Option<Secret>,
}

impl Settings {
    pub(super) fn of(&self, host: &str) -> Registry {
        self.0.get(host).or_else(|| self.0.get(ANY_HOST)).cloned().unwrap_or_default()
    }
}

impl TryFrom<BTreeMap<String, Registry>> for Settings {
    type Error = Error;

    fn try_from(tables: BTreeMap<String, Registry>) -> Result<Self> {
        for (host, table) in &tables {
            ensure!(
                host == ANY_HOST || is_host(host),
                Invalid,
                "registry {host:?}: write a host with an optional port, and no scheme or path"
            );
            let for_one_host = table.username.is_some() || table.plain_http;
            ensure!(
                host != ANY_HOST || !for_one_host,
                Invalid,
                "registry \"*\": credentials and plain_http belong to one host"
            );
            ensure!(
                table.certificate_file.is_some() == table.key_file.is_some(),
                Invalid,
                "registry {host:?}: certificate_file and key_file go together"
            );
            ensure!(
                table.password.is_none() || table.username.is_some(),
                Invalid,
                "registry {host:?}: password needs username"
            );
            ensure!(
                !table.mirrors_only || !table.mirrors.is_empty(),
                Invalid,
                "registry {host:?}: mirrors_only needs mirrors"
            );
        }
        Ok(Self(tables.into_iter().map(|(host, table)| (canonical_host(&host), table)).collect()))
    }
}

/// A mirror's URL. Its path, if any, goes in front of every repository.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(try_from = "String", into = "String")]
pub struct Address(pub Url);

impl TryFrom<String> for Address {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let url = Url::parse(&if text.contains("://") { text } else { format!("https://{text}") })?;
        ensure!(matches!(url.scheme(), "http" | "https"), Invalid, "a mirror starts with https:// or http://");
        ensure!(
            url.username().is_empty() && url.password().is_none(),
            Invalid,
            "a mirror's credentials go in its own [registry] table"
        );
        Ok(Self(url))
    }
}

impl From<Address> for String {
    fn from(address: Address) -> Self {
        address.0.into()
    }
}

/// Text that is read from the settings and never shown again.
#[derive(Clone, PartialEq, Eq, Hash, Deserialize)]
pub struct Secret(pub String);

const HIDDEN: &str = "(hidden)";

impl fmt::Debug for Secret {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(HIDDEN)
    }
}

impl Serialize for Secret {
    fn serialize<S: serde::Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(HIDDEN)
    }
}

/// Pins and limits.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Policy {
    /// Images that garbage collection and `hull image prune` leave alone.
    pub pinned: Vec<String>,
    pub max_layers: usize,
    /// For all the layers that one pull unpacks.
    pub max_unpacked_bytes: u64,
    pub max_files: u64,
    /// How long a registry may take to answer, or to send its next few kilobytes.
    pub stall_timeout_seconds: NonZeroU32,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            pinned: Vec::new(),
            // overlayfs stacks 500 folders, and hull may add one.
            max_layers: 499,
            max_unpacked_bytes: 256 << 30,
            max_files: 10_000_000,
            stall_timeout_seconds: const { NonZeroU32::new(30).unwrap() },
        }
    }
}

impl Policy {
    pub(super) fn stall_timeout(&self) -> Duration {
        Duration::from_secs(self.stall_timeout_seconds.get().into())
    }

    pub(super) fn pinned_names(&self) -> Result<Vec<String>> {
        self.pinned.iter().map(|name| Ok(name.parse::<Reference>()?.to_string())).collect()
    }
}
