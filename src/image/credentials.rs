//! Docker's `config.json`, which is also the content of a `kubernetes.io/dockerconfigjson` Secret.

use std::collections::BTreeMap;
use std::env;
use std::path::PathBuf;

use serde::Deserialize;

use super::reference::{DOCKER_HUB, Reference, canonical_host};
use crate::error;
use crate::error::Result;
use crate::proto::v1::AuthConfig;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct DockerConfig {
    auths: Option<BTreeMap<String, Login>>,
    creds_store: Option<String>,
    cred_helpers: Option<BTreeMap<String, String>>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Login {
    username: String,
    password: String,
    auth: String,
    identitytoken: String,
    registrytoken: String,
}

impl DockerConfig {
    /// This user's file: in `$DOCKER_CONFIG`, else in `~/.docker`.
    pub fn path() -> Option<PathBuf> {
        let chosen = env::var_os("DOCKER_CONFIG").filter(|folder| !folder.is_empty()).map(PathBuf::from);
        Some(chosen.or_else(|| Some(env::home_dir()?.join(".docker")))?.join("config.json"))
    }

    pub fn parse(content: &[u8]) -> Result<Self> {
        let content = content.strip_prefix("\u{feff}".as_bytes()).unwrap_or(content);
        if content.trim_ascii().is_empty() {
            return Ok(Self::default());
        }
        // The parser's own message may quote a password.
        serde_json::from_slice(content).map_err(|cause| {
            error!(Invalid, "not a Docker config.json: line {}, column {}", cause.line(), cause.column())
        })
    }

    /// The stored login that covers the image most narrowly.
    pub fn credentials(&self, image: &Reference) -> Option<AuthConfig> {
        let logins = self.auths.iter().flatten().filter_map(|(key, login)| Some((coverage(key, image)?, login)));
        let configs = logins.map(|(length, login)| (length, login.to_config()));
        configs
            .filter(|(_, config)| *config != AuthConfig::default())
            .max_by_key(|(length, _)| *length)
            .map(|(_, config)| config)
    }

    /// The `docker-credential-` program that holds the image's login, and the server to ask it for.
    pub fn helper<'a>(&'a self, image: &'a Reference) -> Option<(&'a str, &'a str)> {
        let named = self.cred_helpers.iter().flatten().find(|(key, _)| canonical_host(key) == image.host);
        let helper = named.map(|(_, helper)| helper).or(self.creds_store.as_ref()).filter(|name| !name.is_empty())?;
        Some((helper, if image.host == DOCKER_HUB { "https://index.docker.io/v1/" } else { &image.host }))
    }
}

/// The length of the repository path in `key`, if `key` covers the image.
fn coverage(key: &str, image: &Reference) -> Option<usize> {
    let address = key.split_once("://").map_or(key, |(_, rest)| rest);
    let path = address.split_once('/').map_or("", |(_, path)| path.trim_end_matches('/'));
    let path = if matches!(path, "v1" | "v2") { "" } else { path };
    let inside = path.is_empty() || format!("{}/", image.repository).starts_with(&format!("{path}/"));
    (inside && host_matches(&canonical_host(key), &image.host)).then_some(path.len())
}

/// As in a kubelet, `*` stands for one label of the name.
fn host_matches(pattern: &str, host: &str) -> bool {
    pattern.split('.').count() == host.split('.').count()
        && pattern
            .split('.')
            .zip(host.split('.'))
            .all(|(wanted, label)| wanted == label || (wanted == "*" && !label.contains(':')))
}

impl Login {
    fn to_config(&self) -> AuthConfig {
        AuthConfig {
            username: self.username.clone(),
            password: self.password.clone(),
            auth: self.auth.clone(),
            identity_token: self.identitytoken.clone(),
            registry_token: self.registrytoken.clone(),
            server_address: String::new(),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_narrowest_login_of_the_right_host_is_chosen() {
        let config = br#"{"auths": {"https://index.docker.io/v1/": {"auth": "hub"}, "example.org": {"auth": "host"},
            "example.org/team": {"auth": "team"}, "*.example.org": {"auth": "any"}, "empty.test": {}}}"#;
        let config = DockerConfig::parse(config).unwrap();
        let login = |image: &str| config.credentials(&image.parse().unwrap()).map(|login| login.auth);
        assert_eq!(login("busybox").unwrap(), "hub");
        assert_eq!(login("example.org/team/app").unwrap(), "team");
        assert_eq!(login("example.org/teammate/app").unwrap(), "host");
        assert_eq!(login("eu.example.org/app").unwrap(), "any");
        assert_eq!(login("example.org:5000/app"), None);
        assert_eq!(login("empty.test/app"), None);
    }
}
