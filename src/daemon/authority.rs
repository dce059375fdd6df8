//! Accepting clients that send the socket's path as their HTTP/2 `:authority`, which h2 refuses.
//!
//! Each literal authority is replaced with a one-letter name before h2 sees it. That needs no copy
//! of the HPACK table: the entry only gets smaller, so h2's table keeps all that the client's does.

use std::io;

use bytes::{Bytes, BytesMut};
use tokio::io::AsyncRead;
use tokio_util::codec::{Decoder, FramedRead};
use tokio_util::io::StreamReader;

const PREFACE: usize = 24;
const FRAME_HEADER: usize = 9;
const HEADERS: u8 = 1;
const PADDED: u8 = 0x08;
const PRIORITY: u8 = 0x20;
/// `:authority` in HPACK's static table, and as a plain and a Huffman-coded string.
const NAME_INDEX: usize = 1;
const NAMES: [&[u8]; 2] = [b"\x0a:authority", b"\x88\xb8\x3b\x53\x39\xec\x32\x7d\x7f"];
const REPLACEMENT: &[u8] = b"\x01h";

pub fn forgive(input: impl AsyncRead + Unpin) -> impl AsyncRead + Unpin {
    StreamReader::new(FramedRead::new(input, Frames { untouched: PREFACE }))
}

struct Frames {
    /// How many more bytes pass as they are.
    untouched: usize,
}

impl Decoder for Frames {
    type Item = Bytes;
    type Error = io::Error;

    fn decode(&mut self, input: &mut BytesMut) -> io::Result<Option<Bytes>> {
        if self.untouched == 0 {
            let Some(&[high, middle, low, kind]) = input.first_chunk() else { return Ok(None) };
            let size = FRAME_HEADER + u32::from_be_bytes([0, high, middle, low]) as usize;
            // h2 refuses a frame larger than 64 KiB itself.
            if kind == HEADERS && high == 0 {
                return Ok((input.len() >= size).then(|| rewrite(input.split_to(size).freeze())));
            }
            self.untouched = size;
        }
        let count = self.untouched.min(input.len());
        self.untouched -= count;
        Ok((count > 0).then(|| input.split_to(count).freeze()))
    }
}

fn rewrite(frame: Bytes) -> Bytes {
    let flags = frame[4];
    let start = FRAME_HEADER + usize::from(flags & PADDED != 0) + if flags & PRIORITY != 0 { 5 } else { 0 };
    let Some(value) = find_authority(&frame, start).filter(|value| value.len() > REPLACEMENT.len()) else {
        return frame;
    };
    let mut rewritten = [&frame[..value.start], REPLACEMENT, &frame[value.end..]].concat();
    let length = (rewritten.len() - FRAME_HEADER) as u32;
    rewritten[..3].copy_from_slice(&length.to_be_bytes()[1..]);
    rewritten.into()
}

/// Where the encoded value of a literal `:authority` is.
fn find_authority(frame: &[u8], mut at: usize) -> Option<std::ops::Range<usize>> {
    loop {
        let (prefix_bits, is_literal) = match frame.get(at)? {
            0x80.. => (7, false),
            0x40.. => (6, true),
            0x20.. => (5, false),
            _ => (4, true),
        };
        let index = integer(frame, &mut at, prefix_bits)?;
        if is_literal {
            let is_authority =
                if index == 0 { NAMES.contains(&&frame[string(frame, &mut at)?]) } else { index == NAME_INDEX };
            let value = string(frame, &mut at)?;
            if is_authority {
                return Some(value);
            }
        }
    }
}

fn integer(frame: &[u8], at: &mut usize, prefix_bits: u32) -> Option<usize> {
    let mut next = || frame.get(std::mem::replace(at, *at + 1)).map(|byte| usize::from(*byte));
    let full = (1 << prefix_bits) - 1;
    let mut value = next()? & full;
    if value < full {
        return Some(value);
    }
    for shift in [0, 7, 14, 21] {
        let byte = next()?;
        value += (byte & 0x7f) << shift;
        if byte < 0x80 {
            return Some(value);
        }
    }
    None
}

/// Steps over a string, and returns where it was, with its length prefix.
fn string(frame: &[u8], at: &mut usize) -> Option<std::ops::Range<usize>> {
    let start = *at;
    let length = integer(frame, at, 7)?;
    *at += length;
    (*at <= frame.len()).then_some(start..*at)
}
