//! HTTP clients, built at first use and shared by all pulls that would build the same one.

use std::collections::HashMap;
use std::net::IpAddr;
use std::path::PathBuf;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::{Certificate, Client, Identity, Proxy, Url, redirect};

use crate::ensure;
use crate::error::{Context, Result};
use crate::image::settings::{Registry, Secret};
use crate::task::blocking;

const IDLE_CONNECTION: Duration = Duration::from_secs(15);
/// Rotating certificates would otherwise grow the cache without end.
const MAX_CLIENTS: usize = 32;

#[derive(Default)]
pub struct Clients(Mutex<HashMap<Recipe, Client>>);

/// Holds the files' content, so that a renewed certificate takes effect at the next request.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Recipe {
    tls: bool,
    loopback: bool,
    proxy: Option<Secret>,
    authorities: Option<Vec<u8>>,
    identity: Option<Vec<u8>>,
}

impl Clients {
    pub async fn get(&self, url: &Url, registry: &Registry) -> Result<Client> {
        let recipe = Recipe::new(url, registry)?;
        if let Some(client) = self.0.lock().get(&recipe) {
            return Ok(client.clone());
        }
        let (recipe, client) = blocking(move || recipe.build().map(|client| (recipe, client))).await?;
        let mut clients = self.0.lock();
        if clients.len() >= MAX_CLIENTS {
            clients.clear();
        }
        Ok(clients.entry(recipe).or_insert(client).clone())
    }
}

impl Recipe {
    fn new(url: &Url, registry: &Registry) -> Result<Self> {
        let plain = Self { loopback: is_loopback(url), proxy: registry.proxy.clone(), ..Self::default() };
        if url.scheme() != "https" {
            return Ok(plain);
        }
        let read = |path: &Option<PathBuf>| {
            path.as_ref().map(|path| std::fs::read(path).context(|| format!("read {}", path.display()))).transpose()
        };
        let identity = read(&registry.certificate_file)?.zip(read(&registry.key_file)?);
        let identity = identity.map(|(certificate, key)| [certificate, key].join(&b'\n'));
        Ok(Self { tls: true, authorities: read(&registry.ca_file)?, identity, ..plain })
    }

    fn build(&self) -> Result<Client> {
        let mut builder = Client::builder()
            .user_agent(concat!("hull/", env!("CARGO_PKG_VERSION")))
            // `Endpoint` follows redirects, and decides at each step whether credentials go along.
            .redirect(redirect::Policy::none())
            // A connection per layer: one that waits for the disk must not hold up the others.
            .http1_only()
            .pool_idle_timeout(IDLE_CONNECTION);
        if let Some(Secret(proxy)) = &self.proxy {
            builder = builder.proxy(Proxy::all(proxy).map_err(reqwest::Error::without_url).context(|| "read proxy")?);
        } else if self.loopback {
            builder = builder.no_proxy();
        }
        if !self.tls && self.proxy.is_none() {
            // Nothing here speaks TLS, so the system's roots need not be read.
            builder = builder.tls_certs_only([]);
        }
        if let Some(bundle) = &self.authorities {
            let authorities = Certificate::from_pem_bundle(bundle).context(|| "read ca_file")?;
            ensure!(!authorities.is_empty(), Invalid, "ca_file holds no PEM certificate");
            builder = builder.tls_certs_merge(authorities);
        }
        if let Some(identity) = &self.identity {
            builder = builder.identity(Identity::from_pem(identity).context(|| "read certificate_file and key_file")?);
        }
        builder.build().context(|| "set up the HTTP client")
    }
}

pub fn is_loopback(url: &Url) -> bool {
    let host = url.host_str().unwrap_or_default();
    host == "localhost" || host.trim_matches(['[', ']']).parse().is_ok_and(|address: IpAddr| address.is_loopback())
}
