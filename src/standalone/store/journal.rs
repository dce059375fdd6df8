//! The store's one file: a header line, then one line of JSON for each transaction.
//!
//! A transaction is thus on disk whole or not at all, and later ones never survive earlier ones. That
//! is what lets a controller create a pod, or count one, exactly once across a crash. Secrets are
//! sealed with a key kept in a file of its own.

use std::fs::{self, File};
use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use aws_lc_rs::aead::{AES_256_GCM, Aad, LessSafeKey, NONCE_LEN, Nonce, UnboundKey};
use base64::prelude::*;
use serde::{Deserialize, Serialize};
use tracing::warn;

use crate::error::{Context, Result};
use crate::linux::files::{self, Flush};
use crate::linux::random;
use crate::standalone::object::Object;
use crate::{ensure, error};

const HEADER: &str = r#"{"version":1}"#;
const KEY: &str = "secrets.key";
/// The ending of the copy that is kept of a file with unreadable lines.
const DAMAGED: &str = "damaged";
/// The file is rewritten once it is this much larger than twice its last rewrite.
const SLACK: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Record {
    Put { object: Object, applied: Option<Object> },
    Remove { kind: String, namespace: String, name: String },
    Sealed(String),
}

pub struct Journal {
    path: PathBuf,
    /// `None` while the file does not hold what memory does; the next write then rewrites it.
    file: Option<Arc<File>>,
    size: u64,
    rewrite_at: u64,
    key: Option<LessSafeKey>,
}

impl Journal {
    /// Reads the records in `folder`, oldest first. A line that cannot be read is reported and
    /// skipped, and a copy of the file is kept.
    pub fn open(folder: &Path, mut replay: impl FnMut(Record)) -> Result<Self> {
        let path = folder.join("objects.jsonl");
        let content =
            files::if_present(fs::read(&path)).context(|| format!("read {}", path.display()))?.unwrap_or_default();
        let mut journal = Self { path, file: None, size: content.len() as u64, rewrite_at: SLACK, key: None };
        let mut lines = content.split_inclusive(|byte| *byte == b'\n').zip(1..);
        let Some((header, _)) = lines.next() else { return Ok(journal) };
        let path = journal.path.clone();
        let version =
            serde_json::from_slice::<serde_json::Value>(header).ok().and_then(|header| header["version"].as_u64());
        ensure!(version.is_none_or(|version| version == 1), Precondition, "{} is from a newer hull", path.display());
        let mut intact = version.is_some() && content.ends_with(b"\n");
        for (line, number) in lines {
            let records: Vec<Result<Record>> = match serde_json::from_slice::<Vec<Record>>(line) {
                Ok(records) => records.into_iter().map(|record| journal.unseal(record)).collect(),
                Err(cause) => vec![Err(cause.into())],
            };
            for cause in records.into_iter().filter_map(|record| record.map(&mut replay).err()) {
                warn!("skipped a record on line {number} of {}: {cause}", path.display());
                intact = false;
            }
        }
        if intact {
            journal.reopen()?;
        } else if let Err(cause) = files::replace(&path.with_extension(DAMAGED), &content, Flush::No) {
            warn!("{cause}");
        }
        Ok(journal)
    }

    fn reopen(&mut self) -> Result<()> {
        let file = File::options().append(true).open(&self.path).context(|| format!("open {}", self.path.display()))?;
        self.file = Some(Arc::new(file));
        Ok(())
    }

    /// Records one transaction. `everything` gives the whole store, for when a rewrite is due.
    pub fn write(&mut self, records: Vec<Record>, everything: impl FnOnce() -> Vec<Record>) -> Result<()> {
        let Some(file) = self.file.take().filter(|_| self.size < self.rewrite_at) else {
            return self.rewrite(everything());
        };
        let line = self.line(records)?;
        (&*file).write_all(&line).context(|| format!("write {}", self.path.display()))?;
        self.size += line.len() as u64;
        self.file = Some(file);
        Ok(())
    }

    fn rewrite(&mut self, records: Vec<Record>) -> Result<()> {
        let mut content = format!("{HEADER}\n").into_bytes();
        for record in records {
            content.extend(self.line(vec![record])?);
        }
        files::replace(&self.path, &content, Flush::Yes)?;
        self.size = content.len() as u64;
        self.rewrite_at = 2 * self.size + SLACK;
        self.reopen()
    }

    /// Replaces all that was recorded, and deletes the key and any damaged copy. With no records, no file is left.
    pub fn start_over(mut self, records: Vec<Record>) -> Result<()> {
        if records.is_empty() { files::remove_file(&self.path) } else { self.rewrite(records) }?;
        [self.path.with_file_name(KEY), self.path.with_extension(DAMAGED)]
            .iter()
            .try_for_each(|file| files::remove_file(file))
    }

    /// The file to flush, which the caller does without holding the store.
    pub fn file(&self) -> Option<Arc<File>> {
        self.file.clone()
    }

    fn line(&mut self, records: Vec<Record>) -> Result<Vec<u8>> {
        let records = records.into_iter().map(|record| self.seal(record)).collect::<Result<Vec<_>>>()?;
        let mut line = serde_json::to_vec(&records)?;
        line.push(b'\n');
        Ok(line)
    }

    fn key(&mut self) -> Result<&LessSafeKey> {
        let path = self.path.with_file_name(KEY);
        let key = match self.key.take() {
            Some(key) => key,
            None => {
                if !path.exists() {
                    files::replace(&path, &random::<32>(), Flush::Yes)?;
                }
                let bytes = fs::read(&path).context(|| format!("read {}", path.display()))?;
                LessSafeKey::new(UnboundKey::new(&AES_256_GCM, &bytes).context(|| format!("use {}", path.display()))?)
            }
        };
        Ok(self.key.insert(key))
    }

    fn seal(&mut self, record: Record) -> Result<Record> {
        if !matches!(&record, Record::Put { object, .. } if object["kind"] == "Secret") {
            return Ok(record);
        }
        let (nonce, mut content) = (random::<NONCE_LEN>(), serde_json::to_vec(&record)?);
        self.key()?.seal_in_place_append_tag(Nonce::assume_unique_for_key(nonce), Aad::empty(), &mut content)?;
        Ok(Record::Sealed(BASE64_STANDARD.encode([&nonce[..], &content].concat())))
    }

    fn unseal(&mut self, record: Record) -> Result<Record> {
        let Record::Sealed(text) = record else { return Ok(record) };
        let mut bytes = BASE64_STANDARD.decode(text)?;
        let (nonce, sealed) =
            bytes.split_at_mut_checked(NONCE_LEN).ok_or_else(|| error!(Failed, "a Secret is cut short"))?;
        let content = self.key()?.open_in_place(Nonce::try_assume_unique_for_key(nonce)?, Aad::empty(), sealed);
        Ok(serde_json::from_slice(content.map_err(|_| error!(Failed, "secrets.key does not open this Secret"))?)?)
    }
}
