//! Reads CRI log files back into what the container wrote.

use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom};
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use jiff::Timestamp;

use super::pod::Folder;
use crate::error::{Context, Result};
use crate::linux::files;
use crate::runtime::Container;
use crate::task::blocking;

const BLOCK: usize = 64 << 10;
/// A quiet log is looked at after this long, doubling to the second figure.
const POLL: (Duration, Duration) = (Duration::from_millis(2), Duration::from_millis(100));

/// Bytes of one stream.
pub struct Output {
    pub is_stderr: bool,
    pub data: Vec<u8>,
}

#[derive(Clone, Copy, Default)]
pub struct Options {
    pub tail: Option<u64>,
    pub since: Option<Timestamp>,
    pub timestamps: bool,
}

pub struct Reader {
    path: PathBuf,
    file: File,
    options: Options,
    unfinished: Vec<u8>,
    mid_line: bool,
}

impl Reader {
    /// Opens a log, beginning with its rotated part if that has lines that are wanted.
    pub fn open(path: &Path, options: Options) -> Result<Self> {
        let open = || -> io::Result<File> {
            let (mut file, mut lines) = (File::open(path)?, options.tail.unwrap_or(u64::MAX));
            if options.tail.is_some() {
                seek_back(&mut file, &mut lines)?;
            }
            let Some(mut older) = files::if_present(File::open(Folder::older(path)))?.filter(|_| lines > 0) else {
                return Ok(file);
            };
            if options.tail.is_some() {
                seek_back(&mut older, &mut lines)?;
            }
            Ok(older)
        };
        let file = open().context(|| format!("read {}", path.display()))?;
        Ok(Self { path: path.into(), file, options, unfinished: Vec::new(), mid_line: false })
    }

    /// The next block's output; `None` at the end of what has been written so far.
    fn read(&mut self) -> io::Result<Option<Vec<Output>>> {
        // Looked at before reading: once a new file has been written to, the old one grows no more.
        let written = self.path.metadata().ok().filter(|now| now.len() > 0);
        let successor = written.is_some_and(|now| self.file.metadata().is_ok_and(|own| own.ino() != now.ino()));
        if (&self.file).take(BLOCK as u64).read_to_end(&mut self.unfinished)? == 0 {
            if successor {
                self.file = File::open(&self.path)?;
            }
            return Ok(successor.then(Vec::new));
        }
        let whole = self.unfinished.iter().rposition(|byte| *byte == b'\n').map_or(0, |end| end + 1);
        let records: Vec<u8> = self.unfinished.drain(..whole).collect();
        let mut outputs = Vec::new();
        records.split_inclusive(|byte| *byte == b'\n').for_each(|record| self.decode(record, &mut outputs));
        Ok(Some(outputs))
    }

    fn decode(&mut self, record: &[u8], outputs: &mut Vec<Output>) {
        let mut fields = record.splitn(4, |byte| *byte == b' ');
        let [time, stream, tag, text] = std::array::from_fn(|_| fields.next().unwrap_or_default());
        if self
            .options
            .since
            .is_some_and(|since| String::from_utf8_lossy(time).parse().is_ok_and(|time: Timestamp| time < since))
        {
            return;
        }
        let is_stderr = stream == b"stderr";
        if outputs.last().is_none_or(|last| last.is_stderr != is_stderr) {
            outputs.push(Output { is_stderr, data: Vec::new() });
        }
        let Some(Output { data, .. }) = outputs.last_mut() else { return };
        if self.options.timestamps && !self.mid_line {
            data.extend([time, b" "].concat());
        }
        self.mid_line = tag == b"P";
        data.extend(text.strip_suffix(b"\n").filter(|_| self.mid_line).unwrap_or(text));
    }

    /// Everything to the log's end or, given its container, until that has exited.
    pub fn stream(self, follow: Option<Arc<Container>>) -> BoxStream<'static, Result<Output>> {
        let blocks = stream::try_unfold((self, follow), async |(mut reader, mut follow)| {
            let mut pause = POLL.0;
            loop {
                let outputs;
                (outputs, reader) = blocking(move || Ok((reader.read()?, reader))).await?;
                match (outputs, &follow) {
                    (Some(outputs), _) => return Ok(Some((outputs, (reader, follow)))),
                    (None, None) => return Ok(None),
                    (None, Some(container)) => {
                        let exited = tokio::time::timeout(pause, container.exited()).await.is_ok();
                        (follow, pause) = (follow.filter(|_| !exited), (pause * 2).min(POLL.1));
                    }
                }
            }
        });
        blocks
            .flat_map(|block: Result<Vec<Output>>| {
                stream::iter(
                    block.map_or_else(|cause| vec![Err(cause)], |outputs| outputs.into_iter().map(Ok).collect()),
                )
            })
            .boxed()
    }
}

/// Moves to the start of the last `lines` records, and takes those that it found off `lines`.
fn seek_back(file: &mut File, lines: &mut u64) -> io::Result<()> {
    let length = file.metadata()?.len();
    let (mut start, mut block) = (length, vec![0; BLOCK]);
    // The last byte ends a record, and starts none.
    let mut end = length.saturating_sub(1);
    while *lines > 0 && start > 0 {
        let from = end.saturating_sub(BLOCK as u64);
        let block = &mut block[..(end - from) as usize];
        file.read_exact_at(block, from)?;
        let breaks = block
            .iter()
            .enumerate()
            .rev()
            .filter(|(_, byte)| **byte == b'\n')
            .map(|(index, _)| from + index as u64 + 1);
        for record in breaks.chain((from == 0).then_some(0)).take(*lines as usize) {
            (start, *lines) = (record, *lines - 1);
        }
        end = from;
    }
    file.seek(SeekFrom::Start(start)).map(drop)
}

/// The end of a log, as a termination message: at most 80 lines and 2,048 bytes. It blocks.
pub fn last_words(path: &Path) -> Result<Vec<u8>> {
    let (mut reader, mut words) = (Reader::open(path, Options { tail: Some(80), ..Options::default() })?, Vec::new());
    while let Some(outputs) = reader.read()? {
        words.extend(outputs.into_iter().flat_map(|output| output.data));
    }
    Ok(words.split_off(words.len().saturating_sub(2048)))
}
