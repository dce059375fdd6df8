//! Credentials, and the challenges that ask for them.

use std::collections::HashMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use reqwest::header::{HeaderMap, HeaderValue, WWW_AUTHENTICATE};

use crate::error;
use crate::error::Result;
use crate::image::reference::canonical_host;
use crate::image::settings::Registry;
use crate::proto::v1::AuthConfig;

#[derive(Clone)]
pub enum Credentials {
    /// A ready `Authorization` header, for the registry or for its token service.
    Basic(HeaderValue),
    /// A ready `Authorization` header, for the registry only.
    Bearer(HeaderValue),
    /// An OAuth refresh token, for the token service only.
    Refresh(String),
}

impl Credentials {
    /// What a CRI request offers to `host`: nothing, if it was meant for another server.
    pub fn from_request(auth: &AuthConfig, host: &str) -> Result<Option<Self>> {
        if !auth.server_address.is_empty() && canonical_host(&auth.server_address) != host {
            return Ok(None);
        }
        Ok(Some(if !auth.username.is_empty() {
            Self::basic(&auth.username, &auth.password)?
        } else if !auth.identity_token.is_empty() {
            Self::Refresh(auth.identity_token.clone())
        } else if !auth.auth.is_empty() {
            let pair = BASE64_STANDARD.decode(auth.auth.trim()).ok().filter(|pair| pair.contains(&b':'));
            let pair =
                pair.ok_or_else(|| error!(Invalid, "the credentials' auth field is not user:password in base64"))?;
            Self::Basic(header("Basic", &BASE64_STANDARD.encode(pair))?)
        } else if !auth.registry_token.is_empty() {
            Self::Bearer(header("Bearer", &auth.registry_token)?)
        } else {
            return Ok(None);
        }))
    }

    pub fn from_settings(registry: &Registry) -> Result<Option<Self>> {
        let password = registry.password.as_ref().map_or("", |password| &password.0);
        registry.username.as_ref().map(|username| Self::basic(username, password)).transpose()
    }

    fn basic(username: &str, password: &str) -> Result<Self> {
        Ok(Self::Basic(header("Basic", &BASE64_STANDARD.encode(format!("{username}:{password}")))?))
    }
}

pub fn header(scheme: &str, token: &str) -> Result<HeaderValue> {
    let mut value = HeaderValue::try_from(format!("{scheme} {token}"))
        .map_err(|_| error!(Invalid, "the token has characters that HTTP cannot carry"))?;
    value.set_sensitive(true);
    Ok(value)
}

/// One challenge of a `WWW-Authenticate` header, its scheme and keys in lower case.
#[derive(Debug, PartialEq)]
pub struct Challenge {
    pub scheme: String,
    pub parameters: HashMap<String, String>,
}

pub fn challenges(headers: &HeaderMap) -> Vec<Challenge> {
    headers.get_all(WWW_AUTHENTICATE).iter().filter_map(|value| value.to_str().ok()).flat_map(parse).collect()
}

fn parse(mut text: &str) -> Vec<Challenge> {
    let mut challenges: Vec<Challenge> = Vec::new();
    loop {
        text = text.trim_start_matches([' ', '\t', ',']);
        if text.is_empty() {
            return challenges;
        }
        let (word, rest) = text.split_at(text.find([' ', '\t', ',', '=']).unwrap_or(text.len()));
        let word = word.to_ascii_lowercase();
        let Some(value) = rest.trim_start().strip_prefix('=') else {
            challenges.push(Challenge { scheme: word, parameters: HashMap::new() });
            text = rest;
            continue;
        };
        let (value, rest) = parse_value(value.trim_start());
        if let Some(challenge) = challenges.last_mut() {
            challenge.parameters.insert(word, value);
        }
        text = rest;
    }
}

/// Splits a quoted or bare value from the text after it.
fn parse_value(text: &str) -> (String, &str) {
    let Some(quoted) = text.strip_prefix('"') else {
        let (value, rest) = text.split_once(',').unwrap_or((text, ""));
        return (value.trim().into(), rest);
    };
    let (mut value, mut characters) = (String::new(), quoted.chars());
    loop {
        match characters.next() {
            None | Some('"') => return (value, characters.as_str()),
            Some('\\') => value.extend(characters.next()),
            Some(character) => value.push(character),
        }
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn one_header_may_hold_several_challenges_and_quoted_commas() {
        let found = super::parse(r#"Basic realm="a \"b\"", BEARER Realm=https://t/x,scope="repository:a:pull,push""#);
        assert_eq!(found.iter().map(|challenge| &*challenge.scheme).collect::<Vec<_>>(), ["basic", "bearer"]);
        assert_eq!(found[0].parameters["realm"], r#"a "b""#);
        assert_eq!(found[1].parameters["realm"], "https://t/x");
        assert_eq!(found[1].parameters["scope"], "repository:a:pull,push");
    }
}
