//! The pull side of the OCI distribution protocol: mirrors in order, back-off, and resumed downloads.

mod auth;
mod clients;
mod endpoint;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::header::CONTENT_RANGE;
use reqwest::{Method, Response, StatusCode, Url};
use tokio::time::{Instant, sleep, timeout};

use self::auth::Credentials;
pub use self::clients::Clients;
use self::endpoint::{Endpoint, Failure, Request, unavailable};
use super::digest::Digest;
use super::manifest::{Document, MAX_MANIFEST};
use super::reference::{DOCKER_HUB, Reference, Version, canonical_host};
use super::settings::Settings;
use super::unpack::Feed;
use crate::error::{Context, Error, Kind, Result};
use crate::proto::v1::AuthConfig;
use crate::{ensure, error};

const ROUNDS: u32 = 5;
const FIRST_BACK_OFF: Duration = Duration::from_millis(200);
const MAX_BACK_OFF: Duration = Duration::from_secs(30);
/// A download that brings less than this within the stall timeout has stalled.
const MIN_PROGRESS: u64 = 16 << 10;
/// How many times in a row a server may break off a download without [`MIN_PROGRESS`].
const MAX_FRUITLESS: u32 = 3;

/// One repository for the length of one pull. Its errors have the kind `Timeout` when no server
/// could be reached.
pub struct Repository {
    endpoints: Vec<Endpoint>,
    /// How many of the endpoints, from the first, are mirrors with another server behind them.
    dispensable: usize,
    /// Which endpoint last sent each layer.
    senders: Mutex<HashMap<Digest, usize>>,
    patience: Duration,
}

impl Repository {
    pub fn new(
        image: &Reference,
        auth: Option<&AuthConfig>,
        settings: &Settings,
        clients: &Arc<Clients>,
        patience: Duration,
    ) -> Result<Self> {
        let endpoint = |url, table, credentials| {
            Endpoint::new(url, &image.repository, table, credentials, clients.clone(), patience)
        };
        let table = settings.of(&image.host);
        let offered = auth.map(|auth| Credentials::from_request(auth, &image.host)).transpose()?.flatten();
        let mut endpoints = Vec::new();
        for mirror in &table.mirrors {
            let mut url = mirror.0.clone();
            let host = canonical_host(url.as_str());
            let own = settings.of(&host);
            // The caller's credentials are for the registry, and a mirror is somebody else.
            let credentials = offered.clone().filter(|_| host == image.host).or(Credentials::from_settings(&own)?);
            url.query_pairs_mut().append_pair("ns", &image.host);
            endpoints.push(endpoint(url, own, credentials));
        }
        if !table.mirrors_only {
            let credentials = offered.or(Credentials::from_settings(&table)?);
            let host = if image.host == DOCKER_HUB { "registry-1.docker.io" } else { &image.host };
            let (https, http) = (Url::parse(&format!("https://{host}"))?, Url::parse(&format!("http://{host}"))?);
            let urls = match table.plain_http {
                true => vec![http],
                false if clients::is_loopback(&http) && table.ca_file.is_none() => vec![https, http],
                false => vec![https],
            };
            endpoints.extend(urls.into_iter().map(|url| endpoint(url, table.clone(), credentials.clone())));
        }
        let dispensable = table.mirrors.len().min(endpoints.len().saturating_sub(1));
        Ok(Self { endpoints, dispensable, senders: Mutex::default(), patience })
    }

    /// The digest that a tag has now. Registries do not count this against their pull limits.
    pub async fn current_digest(&self, version: &Version) -> Result<Option<Digest>> {
        let request = Request { method: Method::HEAD, path: &format!("manifests/{version}"), offset: 0 };
        let (_, response) = self.ask(|endpoint| endpoint.send(&request)).await?;
        Ok(response.headers().get("docker-content-digest").and_then(|digest| digest.to_str().ok()?.parse().ok()))
    }

    pub async fn manifest(&self, version: &Version) -> Result<Vec<u8>> {
        let expected = if let Version::Digest(digest) = version { Some(digest) } else { None };
        self.document(&format!("manifests/{version}"), expected, MAX_MANIFEST).await
    }

    pub async fn small_blob(&self, digest: &Digest, limit: u64) -> Result<Vec<u8>> {
        self.document(&format!("blobs/{digest}"), Some(digest), limit).await
    }

    async fn document(&self, path: &str, expected: Option<&Digest>, limit: u64) -> Result<Vec<u8>> {
        let request = &Request { method: Method::GET, path, offset: 0 };
        let fetched = self.ask(|endpoint| async move {
            let content = endpoint.read(endpoint.send(request).await?, limit).await?;
            expected.map_or(Ok(()), |expected| expected.verify(&Digest::of(&content)))?;
            if path.starts_with("manifests/") {
                // A login page, say: the next server may have the real thing.
                Document::parse(&content)?;
            }
            Ok(content)
        });
        Ok(fetched.await?.1)
    }

    /// Sends a blob's `size` bytes to `feed`, picking up where a broken connection left off.
    pub async fn download(&self, digest: &Digest, size: u64, feed: &Feed) -> Result<()> {
        let path = format!("blobs/{digest}");
        let mut fruitless = 0;
        while feed.sent() < size {
            let request = Request { method: Method::GET, path: &path, offset: feed.sent() };
            let (endpoint, response) = self.ask(|endpoint| endpoint.send(&request)).await?;
            let sender = self.endpoints.iter().position(|other| std::ptr::eq(other, endpoint));
            self.senders.lock().extend(sender.map(|sender| (digest.clone(), sender)));
            let Some(interruption) = self.relay(response, size, feed).await.context(|| endpoint.name())? else { break };
            fruitless = if feed.sent() - request.offset < MIN_PROGRESS { fruitless + 1 } else { 0 };
            if fruitless == MAX_FRUITLESS {
                endpoint.given_up.get_or_init(|| interruption);
                fruitless = 0;
            }
            sleep(FIRST_BACK_OFF * fruitless).await;
        }
        Ok(())
    }

    /// If a mirror sent this layer and another server remains, leaves that mirror out from now on.
    pub fn blame_mirror(&self, digest: &Digest, error: &Error) -> bool {
        let mirror = self.senders.lock().remove(digest).filter(|sender| *sender < self.dispensable);
        mirror.map(|mirror| self.endpoints[mirror].given_up.get_or_init(|| error.clone())).is_some()
    }

    /// Passes one answer's body on. Gives the reason if it broke off in a way that a retry may mend.
    async fn relay(&self, mut response: Response, size: u64, feed: &Feed) -> Result<Option<Error>> {
        let mut position = first_byte(&response)?;
        ensure!(position <= feed.sent(), Failed, "asked for byte {}, got byte {position}", feed.sent());
        let (mut time_left, mut milestone) = (self.patience, position + MIN_PROGRESS);
        loop {
            // Only time spent waiting for the network counts, not time spent waiting for the disk.
            let began = Instant::now();
            let mut chunk = match timeout(time_left, response.chunk()).await {
                Ok(Ok(Some(chunk))) => chunk,
                _ if feed.sent() == size => return Ok(None),
                Ok(Ok(None)) => return Ok(Some(error!(Failed, "the blob ended after {position} of {size} bytes"))),
                Ok(Err(cause)) => return Ok(Some(unavailable(cause))),
                Err(_) => return Ok(Some(error!(Timeout, "the download stalled for {:?}", self.patience))),
            };
            time_left = time_left.saturating_sub(began.elapsed());
            let repeated = (feed.sent() - position).min(chunk.len() as u64);
            position += chunk.len() as u64;
            ensure!(position <= size, Failed, "the blob is longer than the {size} bytes that the manifest gives");
            if position >= milestone {
                (time_left, milestone) = (self.patience, position + MIN_PROGRESS);
            }
            feed.send(chunk.split_off(repeated as usize)).await;
        }
    }

    /// Tries each server in order, then again after a pause those that were only busy.
    async fn ask<'a, T, F>(&'a self, attempt: impl Fn(&'a Endpoint) -> F) -> Result<(&'a Endpoint, T)>
    where
        F: Future<Output = Result<T, Failure>>,
    {
        let mut errors: Vec<Option<Error>> = vec![None; self.endpoints.len()];
        let mut pending: Vec<usize> = (0..self.endpoints.len()).collect();
        for round in 0..ROUNDS {
            let mut pause = FIRST_BACK_OFF * 2u32.pow(round);
            for index in std::mem::take(&mut pending) {
                let endpoint = &self.endpoints[index];
                let outcome = match endpoint.given_up.get() {
                    Some(error) => Err(Failure::Refused(error.clone())),
                    None => attempt(endpoint).await,
                };
                errors[index] = Some(match outcome {
                    Ok(answer) => return Ok((endpoint, answer)),
                    Err(Failure::Refused(error)) => error,
                    Err(Failure::Dead(error)) => endpoint.given_up.get_or_init(|| error).clone(),
                    Err(Failure::Busy(error, wait)) => {
                        pause = pause.max(wait.unwrap_or_default());
                        pending.push(index);
                        error
                    }
                });
            }
            if pending.is_empty() || round + 1 == ROUNDS || pause > MAX_BACK_OFF {
                break;
            }
            sleep(pause).await;
        }
        Err(self.summarize(errors.into_iter().flatten().collect()))
    }

    fn summarize(&self, errors: Vec<Error>) -> Error {
        let kind = errors.iter().map(Error::kind).rfind(|kind| *kind != Kind::Timeout).unwrap_or(Kind::Timeout);
        let lines = self.endpoints.iter().zip(&errors).map(|(endpoint, error)| format!("{}: {error}", endpoint.name()));
        Error::new(kind, lines.collect::<Vec<_>>().join("; "))
    }
}

/// Where in the blob an answer starts. A server may ignore `Range` and start again.
fn first_byte(response: &Response) -> Result<u64> {
    if response.status() != StatusCode::PARTIAL_CONTENT {
        return Ok(0);
    }
    let range = response.headers().get(CONTENT_RANGE).and_then(|range| range.to_str().ok());
    let start = range.and_then(|range| range.strip_prefix("bytes ")?.split_once('-')?.0.parse().ok());
    start.ok_or_else(|| error!(Failed, "a partial answer has no valid Content-Range"))
}
