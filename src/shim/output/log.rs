//! The CRI log format: `<RFC 3339 time> <stream> <F|P> <bytes>`, where `P` marks part of a line.

use std::fs::File;
use std::io::Write;

const STREAMS: [&str; 2] = ["stdout", "stderr"];
/// A longer line is split into parts of this size.
const MAX_RECORD: usize = 16 << 10;
/// Bounds the buffer when the lines are much shorter than their prefixes.
const WRITE_SIZE: usize = 128 << 10;

pub struct Log {
    file: Option<File>,
    /// Each stream's line so far.
    unfinished: [Vec<u8>; 2],
    records: Vec<u8>,
    /// A failed write left half a record in the file.
    is_torn: bool,
    /// Bytes of records dropped since the last successful write.
    dropped: usize,
    /// Bytes of records dropped in all.
    pub lost: u64,
}

impl Log {
    pub fn new(file: Option<File>) -> Self {
        Self { file, unfinished: Default::default(), records: Vec::new(), is_torn: false, dropped: 0, lost: 0 }
    }

    pub fn switch(&mut self, file: Option<File>) {
        (self.file, self.is_torn) = (file, false);
    }

    /// Logs the complete records in `bytes`, with one timestamp and usually one write.
    pub fn write(&mut self, stream: usize, mut bytes: &[u8]) {
        if self.file.is_none() {
            return;
        }
        let (whole, part) = (prefix(stream, 'F'), prefix(stream, 'P'));
        loop {
            let room = MAX_RECORD - self.unfinished[stream].len();
            match memchr::memchr(b'\n', &bytes[..bytes.len().min(room + 1)]) {
                Some(end) => {
                    self.record(stream, &whole, &bytes[..end]);
                    bytes = &bytes[end + 1..];
                }
                None if bytes.len() > room => {
                    self.record(stream, &part, &bytes[..room]);
                    bytes = &bytes[room..];
                }
                None => break,
            }
            if self.records.len() >= WRITE_SIZE {
                self.flush();
            }
        }
        self.unfinished[stream].extend_from_slice(bytes);
        self.flush();
    }

    /// Logs a last line that has no newline as a part, so that reading it back adds no byte.
    pub fn finish(&mut self, stream: usize) {
        if !self.unfinished[stream].is_empty() {
            self.record(stream, &prefix(stream, 'P'), b"");
        }
        self.flush();
    }

    fn record(&mut self, stream: usize, prefix: &str, end: &[u8]) {
        self.records.extend_from_slice(prefix.as_bytes());
        self.records.append(&mut self.unfinished[stream]);
        self.records.extend_from_slice(end);
        self.records.push(b'\n');
    }

    /// A failed write drops its records, so that a full disk never blocks the container. The first
    /// write to succeed again says how much is missing.
    fn flush(&mut self) {
        if self.dropped > 0 {
            let notice = format!("{}hull: {} bytes of log could not be written\n", prefix(1, 'F'), self.dropped);
            let notice = if self.is_torn { format!("\n{notice}") } else { notice };
            if self.append(notice.as_bytes()) == 0 {
                self.dropped = 0;
            }
        }
        let records = std::mem::take(&mut self.records);
        let refused = if self.dropped > 0 { records.len() } else { self.append(&records) };
        (self.dropped, self.lost) = (self.dropped + refused, self.lost + refused as u64);
        self.records = records;
        self.records.clear();
    }

    /// Returns how many of the bytes could not be written.
    fn append(&mut self, mut bytes: &[u8]) -> usize {
        while let Some(file) = self.file.as_mut().filter(|_| !bytes.is_empty()) {
            let Ok(written @ 1..) = file.write(bytes) else { break };
            self.is_torn = bytes[written - 1] != b'\n';
            bytes = &bytes[written..];
        }
        bytes.len()
    }
}

fn prefix(stream: usize, tag: char) -> String {
    format!("{:.9} {} {tag} ", jiff::Timestamp::now(), STREAMS[stream])
}
