//! Image names, completed the way Docker completes them.

use std::fmt;
use std::str::FromStr;

use super::digest::Digest;
use crate::ensure;
use crate::error::{Context, Error, Result};

pub const DOCKER_HUB: &str = "docker.io";
const MAX_NAME: usize = 255;
const MAX_TAG: usize = 128;

/// A registry, a repository, and a tag or a digest. `busybox` is `docker.io/library/busybox:latest`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Reference {
    pub(super) host: String,
    pub(super) repository: String,
    pub(super) version: Version,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Version {
    Tag(String),
    Digest(Digest),
}

impl Reference {
    /// The registry, with its port if it has one.
    pub fn host(&self) -> &str {
        &self.host
    }

    pub(super) fn at(&self, digest: &Digest) -> Self {
        Self { version: Version::Digest(digest.clone()), ..self.clone() }
    }

    fn parse(text: &str) -> Result<Self> {
        let (named, digest) = text.split_once('@').map_or((text, None), |(named, digest)| (named, Some(digest)));
        let (name, tag) = named.rsplit_once(':').filter(|(_, tag)| !tag.contains('/')).unwrap_or((named, "latest"));

        ensure!(is_tag(tag), Invalid, "a tag is 1 to {MAX_TAG} letters, digits, '_', '.' and '-'");
        let (host, path) = name.split_once('/').filter(|(first, _)| names_host(first)).unwrap_or((DOCKER_HUB, name));
        ensure!(is_host(host), Invalid, "the registry is not a host with an optional port");
        ensure!(
            path.split('/').all(is_component),
            Invalid,
            "a repository is lowercase letters and digits, joined by '/', '.', '_' or '-'"
        );
        let host = canonical_host(host);
        let library = if host == DOCKER_HUB && !path.contains('/') { "library/" } else { "" };
        let repository = format!("{library}{path}");
        ensure!(host.len().max(repository.len()) <= MAX_NAME, Invalid, "longer than {MAX_NAME} characters");
        let version = match digest {
            Some(digest) => Version::Digest(digest.parse()?),
            None => Version::Tag(tag.into()),
        };
        Ok(Self { host, repository, version })
    }
}

/// The registry that a host, or a URL as credential files write it, stands for.
pub fn canonical_host(address: &str) -> String {
    let address = address.split_once("://").map_or(address, |(_, rest)| rest);
    match address.split('/').next().unwrap_or_default().to_ascii_lowercase() {
        host if host == "index.docker.io" || host == "registry-1.docker.io" => DOCKER_HUB.into(),
        host => host,
    }
}

fn names_host(first: &str) -> bool {
    first == "localhost" || first.contains(['.', ':'])
}

pub fn is_host(host: &str) -> bool {
    host.bytes().all(|byte| byte.is_ascii_alphanumeric() || b".-:[]".contains(&byte))
        && !host.starts_with(['.', '-'])
        && !host.ends_with(':')
        && reqwest::Url::parse(&format!("https://{host}")).is_ok()
}

fn is_component(component: &str) -> bool {
    let is_plain = |character: char| character.is_ascii_lowercase() || character.is_ascii_digit();
    let is_separator = |run: &str| matches!(run, "." | "_" | "__") || run.bytes().all(|byte| byte == b'-');
    component.starts_with(is_plain) && component.ends_with(is_plain) && component.split(is_plain).all(is_separator)
}

pub fn is_tag(tag: &str) -> bool {
    (1..=MAX_TAG).contains(&tag.len())
        && !tag.starts_with(['.', '-'])
        && tag.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_.-".contains(&byte))
}

impl FromStr for Reference {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        Self::parse(text).context(|| format!("invalid image name \"{:.400}\"", text.escape_debug().to_string()))
    }
}

impl fmt::Display for Version {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tag(tag) => tag.fmt(formatter),
            Self::Digest(digest) => digest.fmt(formatter),
        }
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let separator = if matches!(self.version, Version::Tag(_)) { ':' } else { '@' };
        write!(formatter, "{}/{}{separator}{}", self.host, self.repository, self.version)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn names_are_completed_as_docker_does() {
        let digest = format!("sha256:{}", "a".repeat(64));
        for (short, full) in [
            ("busybox", "docker.io/library/busybox:latest"),
            ("index.docker.io/busybox:1", "docker.io/library/busybox:1"),
            ("team/a__b--c.d", "docker.io/team/a__b--c.d:latest"),
            ("localhost/app", "localhost/app:latest"),
            ("localhost:5000", "docker.io/library/localhost:5000"),
            ("[::1]:5000/app:V_1", "[::1]:5000/app:V_1"),
            (&format!("example.org/app:1@{digest}"), &format!("example.org/app@{digest}")),
        ] {
            assert_eq!(short.parse::<Reference>().unwrap().to_string(), full);
        }
    }

    #[test]
    fn malformed_names_are_refused() {
        for bad in ["", "App", "a/../b", "../b", "a//b", "a:", "a:-b", "a@sha256:0", "a b", "a?b", "a.b:x/c", "a..b"] {
            assert!(bad.parse::<Reference>().is_err(), "{bad}");
        }
        // The limit is for the completed name, which is what gets stored and read again.
        assert!("a".repeat(MAX_NAME - "library".len()).parse::<Reference>().is_err());
    }
}
