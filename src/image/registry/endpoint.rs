//! One server that may hold a repository: a single request, with its redirects and its login.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use reqwest::header::{ACCEPT, AUTHORIZATION, HeaderMap, HeaderValue, LOCATION, RANGE, RETRY_AFTER};
use reqwest::{Method, RequestBuilder, Response, StatusCode, Url};
use serde::Deserialize;
use tokio::sync::Mutex;
use tokio::time::timeout;

use super::auth::{self, Challenge, Credentials};
use super::clients::{Clients, is_loopback};
use crate::error::{Error, Kind, Result};
use crate::image::manifest::ACCEPTED;
use crate::image::settings::Registry;
use crate::{ensure, error};

const MAX_REDIRECTS: usize = 10;
const MAX_TOKEN_ANSWER: u64 = 1 << 20;
const MAX_ERROR_ANSWER: u64 = 64 << 10;
/// Many registries ask for a login for a repository that does not exist.
const NO_LOGIN: &str =
    "no credentials were given: check the name, or log in by ~/.docker/config.json or imagePullSecrets";

/// Why a request failed, by what to do next.
pub enum Failure {
    /// This server will not give this object. Another may.
    Refused(Error),
    /// Ask again, after the given time if the server named one.
    Busy(Error, Option<Duration>),
    /// Leave this server out of the rest of the pull.
    Dead(Error),
}

impl From<Error> for Failure {
    fn from(error: Error) -> Self {
        Self::Refused(error)
    }
}

pub struct Request<'a> {
    pub method: Method,
    /// Under the repository: `manifests/…` or `blobs/…`.
    pub path: &'a str,
    pub offset: u64,
}

pub struct Endpoint {
    /// Ends in `/v2/<repository>/`. For a mirror, its query names the registry behind it.
    base: Url,
    scope: String,
    settings: Registry,
    credentials: Option<Credentials>,
    clients: Arc<Clients>,
    patience: Duration,
    authorization: Mutex<Option<HeaderValue>>,
    has_answered: AtomicBool,
    pub given_up: OnceLock<Error>,
}

impl Endpoint {
    pub fn new(
        mut base: Url,
        repository: &str,
        settings: Registry,
        credentials: Option<Credentials>,
        clients: Arc<Clients>,
        patience: Duration,
    ) -> Self {
        let mut parts = base.path().split('/').filter(|part| !part.is_empty()).peekable();
        parts.next_if_eq(&"v2");
        let repository = parts.chain([repository]).collect::<Vec<_>>().join("/");
        base.set_path(&format!("/v2/{repository}/"));
        let ready = if let Some(Credentials::Bearer(token)) = &credentials { Some(token.clone()) } else { None };
        Self {
            base,
            scope: format!("repository:{repository}:pull"),
            settings,
            credentials,
            clients,
            patience,
            authorization: Mutex::new(ready),
            has_answered: AtomicBool::new(false),
            given_up: OnceLock::new(),
        }
    }

    pub fn name(&self) -> String {
        self.base.origin().ascii_serialization()
    }

    pub async fn send(&self, request: &Request<'_>) -> Result<Response, Failure> {
        let mut url = self.base.clone();
        url.set_path(&format!("{}{}", self.base.path(), request.path));
        let mut headers = HeaderMap::new();
        let accepted = if request.path.starts_with("manifests/") { ACCEPTED } else { "*/*" };
        headers.insert(ACCEPT, HeaderValue::from_static(accepted));
        if request.offset > 0 {
            headers.insert(RANGE, format!("bytes={}-", request.offset).try_into().map_err(Error::from)?);
        }
        let used = self.authorization.lock().await.clone();
        let mut response = self.follow(&request.method, url.clone(), &headers, used.as_ref()).await?;
        // Only the registry itself may ask for a login, not a server that it redirects to.
        if response.status() == StatusCode::UNAUTHORIZED
            && response.url().origin() == self.base.origin()
            && let Some(fresh) = self.log_in(response.headers(), used).await?
        {
            response = self.follow(&request.method, url, &headers, Some(&fresh)).await?;
        }
        self.require_success(response).await
    }

    /// Sends a request and follows its redirects. `authorization` goes to the first origin only.
    async fn follow(
        &self,
        method: &Method,
        mut url: Url,
        headers: &HeaderMap,
        authorization: Option<&HeaderValue>,
    ) -> Result<Response, Failure> {
        let origin = url.origin();
        for _ in 0..=MAX_REDIRECTS {
            let mut request = self.request(method.clone(), url.clone()).await?.headers(headers.clone());
            if let Some(authorization) = authorization.filter(|_| url.origin() == origin) {
                request = request.header(AUTHORIZATION, authorization);
            }
            let response = self.execute(request).await?;
            let location = response.headers().get(LOCATION).and_then(|location| location.to_str().ok());
            match location.filter(|_| response.status().is_redirection()) {
                Some(location) => url = url.join(location).map_err(|cause| error!(Failed, "bad redirect: {cause}"))?,
                None => return Ok(response),
            }
        }
        Err(error!(Failed, "more than {MAX_REDIRECTS} redirects").into())
    }

    async fn request(&self, method: Method, url: Url) -> Result<RequestBuilder> {
        let plain_allowed = self.base.scheme() == "http" || (is_loopback(&self.base) && is_loopback(&url));
        let allowed = url.scheme() == "https" || (url.scheme() == "http" && plain_allowed);
        ensure!(allowed, Failed, "refused to leave HTTPS for {}", url.origin().ascii_serialization());
        Ok(self.clients.get(&url, &self.settings).await?.request(method, url))
    }

    async fn execute(&self, request: RequestBuilder) -> Result<Response, Failure> {
        match timeout(self.patience, request.send()).await {
            Ok(Ok(response)) => {
                self.has_answered.store(true, Relaxed);
                Ok(response)
            }
            Ok(Err(cause)) if cause.is_connect() && !self.has_answered.load(Relaxed) => {
                Err(Failure::Dead(unavailable(cause)))
            }
            Ok(Err(cause)) => Err(Failure::Busy(unavailable(cause), None)),
            Err(_) => Err(Failure::Dead(error!(Timeout, "no answer within {:?}", self.patience))),
        }
    }

    /// Answers a challenge, unless another request has done so since `used` was read.
    async fn log_in(&self, headers: &HeaderMap, used: Option<HeaderValue>) -> Result<Option<HeaderValue>, Failure> {
        let mut current = self.authorization.lock().await;
        if *current != used {
            return Ok(current.clone());
        }
        let challenges = auth::challenges(headers);
        let offered = |scheme: &str| challenges.iter().find(|challenge| challenge.scheme == scheme);
        *current = match (&self.credentials, offered("bearer")) {
            (Some(Credentials::Bearer(_)), _) => return Ok(None),
            (_, Some(challenge)) => Some(self.fetch_token(challenge).await?),
            (Some(Credentials::Basic(basic)), None) if used.is_none() && offered("basic").is_some() => {
                Some(basic.clone())
            }
            _ => return Ok(None),
        };
        Ok(current.clone())
    }

    async fn fetch_token(&self, challenge: &Challenge) -> Result<HeaderValue, Failure> {
        #[derive(Deserialize)]
        struct Answer {
            token: Option<String>,
            access_token: Option<String>,
        }
        let realm = challenge.parameters.get("realm").and_then(|realm| Url::parse(realm).ok());
        let mut realm = realm.ok_or_else(|| error!(Failed, "the login challenge names no token service"))?;
        let mut fields = vec![("scope", &**challenge.parameters.get("scope").unwrap_or(&self.scope))];
        fields.extend(challenge.parameters.get("service").map(|service| ("service", &**service)));
        let response = if let Some(Credentials::Refresh(token)) = &self.credentials {
            fields.extend([("grant_type", "refresh_token"), ("refresh_token", token), ("client_id", "hull")]);
            self.execute(self.request(Method::POST, realm).await?.form(&fields)).await?
        } else {
            let basic = if let Some(Credentials::Basic(basic)) = &self.credentials { Some(basic) } else { None };
            realm.query_pairs_mut().extend_pairs(fields);
            self.follow(&Method::GET, realm, &HeaderMap::new(), basic).await?
        };
        let content = self.read(self.require_success(response).await?, MAX_TOKEN_ANSWER).await?;
        let answer = serde_json::from_slice::<Answer>(&content).ok();
        let token = answer.and_then(|answer| answer.token.filter(|token| !token.is_empty()).or(answer.access_token));
        Ok(auth::header("Bearer", &token.ok_or_else(|| error!(Failed, "the token service sent no token"))?)?)
    }

    async fn require_success(&self, response: Response) -> Result<Response, Failure> {
        let status = response.status();
        if status.is_success() {
            return Ok(response);
        }
        let wait = response.headers().get(RETRY_AFTER).and_then(|seconds| seconds.to_str().ok()?.parse().ok());
        let detail = self.read(response, MAX_ERROR_ANSWER).await.ok().and_then(|body| explanation(&body));
        let message = format!("{status}{}", detail.unwrap_or_default());
        Err(match status.as_u16() {
            408 | 429 | 500.. => Failure::Busy(Error::new(Kind::Timeout, message), wait.map(Duration::from_secs)),
            404 => Error::new(Kind::NotFound, message).into(),
            401 | 403 if self.credentials.is_none() => error!(Failed, "{message} ({NO_LOGIN})").into(),
            _ => Error::new(Kind::Failed, message).into(),
        })
    }

    /// Reads a small answer whole.
    pub async fn read(&self, mut response: Response, limit: u64) -> Result<Vec<u8>, Failure> {
        let too_large = || Failure::from(error!(Invalid, "the answer is larger than the limit of {limit} bytes"));
        if response.content_length().is_some_and(|length| length > limit) {
            return Err(too_large());
        }
        let mut content = Vec::new();
        let read = async {
            while let Some(chunk) = response.chunk().await.map_err(|cause| Failure::Busy(unavailable(cause), None))? {
                content.extend_from_slice(&chunk);
                if content.len() as u64 > limit {
                    return Err(too_large());
                }
            }
            Ok(())
        };
        let stalled = |_| Failure::Dead(error!(Timeout, "the answer stalled for {:?}", self.patience));
        timeout(self.patience, read).await.map_err(stalled)??;
        Ok(content)
    }
}

/// A network error, without its URL: a redirect's query is often a credential.
pub fn unavailable(cause: reqwest::Error) -> Error {
    Error::new(Kind::Timeout, Error::from(cause.without_url()))
}

/// The first message of a registry's error document, made safe to print.
fn explanation(body: &[u8]) -> Option<String> {
    let document: serde_json::Value = serde_json::from_slice(body).ok()?;
    let message = document.pointer("/errors/0/message")?.as_str()?;
    Some(format!(": {}", message.chars().filter(|character| !character.is_control()).take(300).collect::<String>()))
}
