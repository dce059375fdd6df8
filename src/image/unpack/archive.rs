//! Reads tar entries from a stream. Where readers differ, it follows Go's, which builders test against.

use std::ffi::OsString;
use std::io::{BufRead, Read};
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use rustix::fs::{Dev, FileType, Timespec, makedev};
use tar_core::parse::{Limits, ParseEvent, ParsedEntry, Parser};
use tar_core::{EntryType, PaxExtensions};

use super::Budget;
use super::attributes::{self, Attributes};
use crate::error::Result;
use crate::{bail, ensure, error};

const BLOCK: usize = 512;
/// For one entry's long names, extended attributes and sparse map together.
const MAX_HEADERS: usize = 1 << 20;
pub const MAX_PATH: usize = 4095;

pub struct Entry {
    pub path: PathBuf,
    pub content: Content,
    pub attributes: Attributes,
}

pub enum Content {
    /// The archive holds the `(offset, length)` runs, one after another; the rest is holes.
    File {
        size: u64,
        runs: Vec<(u64, u64)>,
    },
    Folder,
    Symlink(PathBuf),
    HardLink(PathBuf),
    Node(FileType, Dev),
}

pub struct Archive<'a, R> {
    source: R,
    budget: &'a Budget,
    parser: Parser,
    headers: Vec<u8>,
    /// Of the current entry.
    unread: u64,
    padding: u64,
}

impl<'a, R: BufRead> Archive<'a, R> {
    pub fn new(source: R, budget: &'a Budget) -> Self {
        let limits = Limits { max_path_len: Some(MAX_PATH as u32), max_sparse_entries: 100_000, ..Limits::default() };
        let mut parser = Parser::new(limits);
        // Such as a time before 1970.
        parser.set_ignore_pax_errors(true);
        parser.set_allow_empty_path(true);
        Self { source, budget, parser, headers: Vec::new(), unread: 0, padding: 0 }
    }

    pub fn next_entry(&mut self) -> Result<Option<Entry>> {
        self.read_content(self.unread, |_| Ok(()))?;
        // Some writers end without the last entry's padding, or without the two closing blocks.
        self.pass(self.padding, |_| Ok(()))?;
        self.headers.clear();
        let (entry, stored) = loop {
            match self.parser.parse(&self.headers)? {
                ParseEvent::NeedData { min_bytes } => {
                    if !self.read_headers(min_bytes)? {
                        return Ok(None);
                    }
                }
                ParseEvent::GlobalExtensions { .. } => self.headers.clear(),
                ParseEvent::End { .. } => return Ok(None),
                ParseEvent::Entry { entry, .. } => break convert(&entry, entry.size, vec![(0, entry.size)])?,
                ParseEvent::SparseEntry { entry, sparse_map, real_size, .. } => {
                    break convert(&entry, real_size, sparse_map.iter().map(|run| (run.offset, run.length)).collect())?;
                }
            }
        };
        self.budget.spend_bytes(stored)?;
        (self.unread, self.padding) = (stored, stored.wrapping_neg() % BLOCK as u64);
        Ok(Some(entry))
    }

    /// Reads whole blocks, and never one past the headers. False at a clean end of input.
    fn read_headers(&mut self, wanted: usize) -> Result<bool> {
        ensure!(wanted <= MAX_HEADERS, Invalid, "an entry's headers are larger than the limit of {MAX_HEADERS} bytes");
        let missing = (wanted.saturating_sub(self.headers.len()) / BLOCK).max(1) * BLOCK;
        self.budget.spend_bytes(missing as u64)?;
        let complete = self.source.by_ref().take(missing as u64).read_to_end(&mut self.headers)? == missing;
        ensure!(complete || self.headers.iter().all(|byte| *byte == 0), Invalid, "it ends inside a header");
        Ok(complete)
    }

    /// Hands the next `length` bytes of the current entry to `write`, without copying them.
    pub fn read_content(&mut self, length: u64, write: impl FnMut(&[u8]) -> Result<()>) -> Result<()> {
        self.unread =
            self.unread.checked_sub(length).ok_or_else(|| error!(Invalid, "the sparse map exceeds the data"))?;
        ensure!(self.pass(length, write)? == length, Invalid, "the archive ends inside a file");
        Ok(())
    }

    /// Reads whatever follows the last entry, which the layer's digest covers too.
    pub fn finish(mut self) -> Result<()> {
        let budget = self.budget;
        self.pass(u64::MAX, |rest| budget.spend_bytes(rest.len() as u64)).map(drop)
    }

    fn pass(&mut self, limit: u64, mut write: impl FnMut(&[u8]) -> Result<()>) -> Result<u64> {
        let mut passed = 0;
        while passed < limit {
            let available = self.source.fill_buf()?;
            let count = (limit - passed).min(available.len() as u64) as usize;
            if count == 0 {
                break;
            }
            write(&available[..count])?;
            self.source.consume(count);
            passed += count as u64;
        }
        Ok(passed)
    }
}

/// Gives the entry, and how many bytes of content follow it in the archive.
fn convert(entry: &ParsedEntry, size: u64, runs: Vec<(u64, u64)>) -> Result<(Entry, u64)> {
    let to_path = |bytes: &[u8]| PathBuf::from(OsString::from_vec(bytes.to_vec()));
    let path = to_path(&entry.path);
    let target = || to_path(entry.link_target.as_deref().unwrap_or_default());
    let device = makedev(entry.dev_major.unwrap_or(0), entry.dev_minor.unwrap_or(0));
    let content = match entry.entry_type {
        EntryType::Directory => Content::Folder,
        EntryType::Regular if entry.path.ends_with(b"/") && size == 0 => Content::Folder,
        EntryType::Regular | EntryType::Continuous | EntryType::GnuSparse => Content::File { size, runs },
        EntryType::Symlink => Content::Symlink(target()),
        EntryType::Link => Content::HardLink(target()),
        EntryType::Char => Content::Node(FileType::CharacterDevice, device),
        EntryType::Block => Content::Node(FileType::BlockDevice, device),
        EntryType::Fifo => Content::Node(FileType::Fifo, 0),
        other => bail!(Invalid, "{path:?} has the unknown entry type {other:?}"),
    };
    // To chown, the largest number means "leave as it is".
    let id = |id: u64| u32::try_from(id).ok().filter(|id| *id != u32::MAX);
    let Some((uid, gid)) = id(entry.uid).zip(id(entry.gid)) else {
        bail!(Invalid, "{path:?} has an owner out of range")
    };
    let kept = entry.xattrs.iter().filter(|(name, _)| attributes::is_portable(name));
    let attributes = Attributes {
        uid,
        gid,
        mode: entry.mode & 0o7777,
        xattrs: kept.map(|(name, value)| (name.to_vec(), value.to_vec())).collect(),
        modified: Timespec { tv_sec: entry.mtime.try_into().unwrap_or(0), tv_nsec: nanoseconds(entry).unwrap_or(0) },
    };
    let stored = if matches!(content, Content::File { .. }) { entry.size } else { 0 };
    Ok((Entry { path, content, attributes }, stored))
}

fn nanoseconds(entry: &ParsedEntry) -> Option<i64> {
    let record =
        PaxExtensions::new(entry.pax?).map_while(|record| record.ok()).find(|record| record.key() == Ok("mtime"))?;
    let fraction = record.value().ok()?.split_once('.')?.1;
    format!("{fraction:0<9.9}").parse::<u32>().ok().map(i64::from)
}
