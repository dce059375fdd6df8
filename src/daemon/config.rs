//! The settings file. Every key is optional, and an unknown one is an error.

use std::fs;
use std::net::{Ipv4Addr, SocketAddr};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::error::{Context, Result};
use crate::linux::files::if_present;
use crate::{error, image, network, runtime, standalone};

const DEFAULT_PATH: &str = "/etc/hull/config.toml";
/// Polled, because the file and its folder may not exist yet, or may be symlinks that are swapped.
const RELOAD_INTERVAL: Duration = Duration::from_secs(1);

#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Config {
    pub runtime: runtime::Settings,
    pub handler: runtime::Handlers,
    pub streaming: Streaming,
    pub cni: network::CniSettings,
    pub network: network::Settings,
    pub standalone: standalone::Settings,
    pub metrics: super::metrics::Settings,
    pub images: image::Policy,
    pub registry: image::Settings,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Streaming {
    /// Where exec, attach and port-forward are served. It must be a loopback address.
    pub address: SocketAddr,
}

impl Default for Streaming {
    fn default() -> Self {
        Self { address: (Ipv4Addr::LOCALHOST, 0).into() }
    }
}

impl Config {
    /// Reads the named file, or the default one if it exists.
    pub fn load(named: Option<&Path>) -> Result<Self> {
        let path = named.unwrap_or(Path::new(DEFAULT_PATH));
        let text = match named {
            Some(_) => fs::read_to_string(path),
            None => if_present(fs::read_to_string(path)).map(Option::unwrap_or_default),
        };
        let text = text.context(|| format!("read {}", path.display()))?;
        // Not the parser's own display, which quotes the line: it may hold a password.
        toml::from_str(&text).map_err(|cause: toml::de::Error| {
            let line = cause.span().map_or(1, |span| 1 + text[..span.start].matches('\n').count());
            error!(Invalid, "read {}: line {line}: {}", path.display(), cause.message())
        })
    }
}

/// Applies the registry tables whenever the file changes. The rest takes a restart.
pub fn reload_registries(named: Option<PathBuf>, images: Arc<image::Store>) {
    let path = named.clone().unwrap_or(DEFAULT_PATH.into());
    let version = move || fs::metadata(&path).and_then(|file| Ok((file.modified()?, file.len()))).ok();
    let mut known = version();
    tokio::spawn(async move {
        loop {
            tokio::time::sleep(RELOAD_INTERVAL).await;
            if std::mem::replace(&mut known, version()) == known {
                continue;
            }
            match Config::load(named.as_deref()) {
                Ok(config) => images.set_registries(config.registry),
                Err(cause) => tracing::error!(%cause, "the registry settings stay as they were"),
            }
        }
    });
}
