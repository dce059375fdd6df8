//! A container's run folder: the hand-off from the daemon to the shim, and the status coming back.

use std::ffi::OsStr;
use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use oci_spec::runtime::Spec;
use prost::Message;

use super::protocol::{Extras, Status};
use crate::error::{Context, Result};
use crate::linux::files::{self, Flush};

#[derive(Clone)]
pub struct Bundle(pub PathBuf);

impl Bundle {
    pub(super) fn from_bytes(path: &[u8]) -> Self {
        Self(Path::new(OsStr::from_bytes(path)).into())
    }

    pub fn rootfs(&self) -> PathBuf {
        self.0.join("rootfs")
    }

    pub fn output_socket(&self) -> PathBuf {
        self.0.join("output.sock")
    }

    pub fn write(&self, spec: &Spec, extras: &Extras) -> Result<()> {
        files::replace(&self.0.join("config.json"), &serde_json::to_vec(spec)?, Flush::No)?;
        files::replace(&self.0.join("extras"), &extras.encode_to_vec(), Flush::No)
    }

    /// Undoes the last step of [`Bundle::write`], which marks the container as whole.
    pub fn retract(&self) -> Result<()> {
        files::remove_file(&self.0.join("extras"))
    }

    pub fn spec(&self) -> Result<Spec> {
        Ok(serde_json::from_slice(&self.read("config.json")?)?)
    }

    pub fn extras(&self) -> Result<Extras> {
        Ok(Extras::decode(self.read("extras")?.as_slice())?)
    }

    /// The last status that the shim wrote; `None` before the container's start.
    pub fn status(&self) -> Option<Status> {
        Status::decode(self.read("status").ok()?.as_slice()).ok()
    }

    pub(super) fn write_status(&self, status: &Status) -> Result<()> {
        files::replace(&self.0.join("status"), &status.encode_to_vec(), Flush::No)
    }

    /// How many bytes of records the container's log has refused.
    pub fn dropped_bytes(&self) -> u64 {
        self.read("dropped").ok().and_then(|bytes| bytes.try_into().ok()).map_or(0, u64::from_le_bytes)
    }

    pub(super) fn write_dropped_bytes(&self, count: u64) -> Result<()> {
        files::replace(&self.0.join("dropped"), &count.to_le_bytes(), Flush::No)
    }

    fn read(&self, name: &str) -> Result<Vec<u8>> {
        fs::read(self.0.join(name)).context(|| format!("read {name} in {}", self.0.display()))
    }
}
