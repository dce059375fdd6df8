//! SHA-256 content addresses.

use std::fmt;
use std::str::FromStr;

use aws_lc_rs::digest::{Context, SHA256};
use serde::{Deserialize, Serialize};

use crate::ensure;
use crate::error::{Error, Result};

pub const PREFIX: &str = "sha256:";

/// `sha256:` and 64 lowercase hex digits, hence always safe in a path or a URL.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(try_from = "String")]
pub struct Digest(String);

impl Digest {
    pub fn of(content: &[u8]) -> Self {
        let mut hasher = Hasher::default();
        hasher.update(content);
        hasher.finish()
    }

    pub fn hex(&self) -> &str {
        &self.0[PREFIX.len()..]
    }

    pub fn verify(&self, actual: &Self) -> Result<()> {
        ensure!(self == actual, Failed, "digest mismatch: expected {self}, got {actual}");
        Ok(())
    }
}

pub fn is_hex(text: &str) -> bool {
    text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}

impl TryFrom<String> for Digest {
    type Error = Error;

    fn try_from(text: String) -> Result<Self> {
        let valid = text.strip_prefix(PREFIX).is_some_and(|hex| hex.len() == 64 && is_hex(hex));
        ensure!(
            valid,
            Invalid,
            "digest \"{:.140}\" is not sha256: and 64 lowercase hex digits",
            text.escape_debug().to_string()
        );
        Ok(Self(text))
    }
}

impl FromStr for Digest {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        text.to_owned().try_into()
    }
}

impl fmt::Display for Digest {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

pub struct Hasher(Context);

impl Default for Hasher {
    fn default() -> Self {
        Self(Context::new(&SHA256))
    }
}

impl Hasher {
    pub fn update(&mut self, content: &[u8]) {
        self.0.update(content);
    }

    pub fn finish(self) -> Digest {
        Digest(format!("{PREFIX}{}", hex::encode(self.0.finish())))
    }
}
