//! The server side of SPDY/3.1, as far as Kubernetes uses it: the client opens every stream, and
//! there is no flow control, so only TCP holds a sender back.
//!
//! ```text
//! control frame  |1| version 3 (15) | type (16) | flags (8) | length (24) | body |
//! data frame     |0| stream id (31)             | flags (8) | length (24) | data |
//! ```

mod headers;

use std::collections::HashMap;
use std::time::Duration;

use bytes::{Buf, Bytes, BytesMut};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::mpsc;

use super::channel::{self, CHUNK, Channel, Inlet, Outbox, Outgoing};
use crate::ensure;
use crate::error::Result;

const CONTROL: u32 = 0x8003_0000;
const STREAM_ID: u32 = 0x7fff_ffff;
const SYN_STREAM: u32 = CONTROL | 1;
const SYN_REPLY: u32 = CONTROL | 2;
const RST_STREAM: u32 = CONTROL | 3;
const PING: u32 = CONTROL | 6;
const HEADERS: u32 = CONTROL | 8;
const FIN: u8 = 1;
const REFUSED_STREAM: u32 = 3;
/// A server's pings have even ids.
const OUR_PING: u32 = 2;

const MAX_CONTROL_FRAME: usize = 64 << 10;
const MAX_STREAMS: usize = 4096;
/// A client closes the connection once it has read everything. One that does not is then told to.
const CLOSE_AFTER: Duration = Duration::from_secs(30);

pub struct Stream {
    headers: HashMap<String, String>,
    pub channel: Channel,
}

impl Stream {
    /// By its name in lower case; empty if absent.
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }
}

/// Serves one connection, handing `work` each stream that the client opens.
pub async fn serve<F: Future>(
    source: impl AsyncRead + Unpin,
    sink: impl AsyncWrite + Unpin,
    work: impl FnOnce(mpsc::Receiver<Stream>) -> F,
) {
    let (outbox, outgoing) = channel::outbox();
    let (opened, streams) = mpsc::channel(1);
    let reader = Reader { outbox: outbox.clone(), opened, inlets: HashMap::new(), decoder: headers::Decoder::new() };
    channel::drive(outbox, reader.run(BufReader::new(source)), write(sink, outgoing), work(streams)).await;
}

struct Reader {
    outbox: Outbox,
    opened: mpsc::Sender<Stream>,
    inlets: HashMap<u32, Inlet>,
    decoder: headers::Decoder,
}

impl Reader {
    async fn run(mut self, mut source: impl AsyncRead + Unpin) -> Result<()> {
        loop {
            let (kind, word) = (source.read_u32().await?, source.read_u32().await?);
            let (ends, mut length) = ((word >> 24) as u8 & FIN != 0, (word & 0xff_ffff) as usize);
            if kind > STREAM_ID {
                ensure!(kind >> 16 == CONTROL >> 16, Invalid, "not SPDY version 3");
                ensure!(length <= MAX_CONTROL_FRAME, Invalid, "a control frame is too large");
                self.control(kind, ends, read_exactly(&mut source, length).await?).await?;
                continue;
            }
            while length > 0 {
                let piece = read_exactly(&mut source, length.min(CHUNK)).await?;
                length -= piece.len();
                if let Some(inlet) = self.inlets.get(&kind) {
                    inlet.deliver(piece).await;
                }
            }
            self.inlets.get_mut(&kind).filter(|_| ends).map(Inlet::end);
        }
    }

    async fn control(&mut self, kind: u32, ends: bool, mut body: Bytes) -> Result<()> {
        let id = body.try_get_u32()?;
        match kind {
            SYN_STREAM => {
                // The associated stream, the priority and the slot mean nothing here.
                body.try_get_uint(6)?;
                let headers = self.decoder.decode(&body)?;
                self.accept(id & STREAM_ID, headers).await?;
            }
            // Unused, but part of the one compressed stream.
            HEADERS => drop(self.decoder.decode(&body)?),
            RST_STREAM => drop(self.inlets.get_mut(&(id & STREAM_ID)).map(Inlet::reset)),
            PING if id % 2 == 1 => drop(self.outbox.try_send(Outgoing::Pong(id))),
            _ => {}
        }
        self.inlets.get_mut(&(id & STREAM_ID)).filter(|_| ends && matches!(kind, SYN_STREAM | HEADERS)).map(Inlet::end);
        Ok(())
    }

    async fn accept(&mut self, id: u32, headers: HashMap<String, String>) -> Result<()> {
        self.inlets.retain(|_, inlet| !inlet.is_finished());
        if self.inlets.len() >= MAX_STREAMS || self.inlets.contains_key(&id) {
            return Ok(self.outbox.send(Outgoing::Refuse(id)).await?);
        }
        self.outbox.send(Outgoing::Accept(id)).await?;
        let (channel, inlet) = channel::open(id, &self.outbox);
        self.inlets.insert(id, inlet);
        drop(self.opened.send(Stream { headers, channel }).await);
        Ok(())
    }
}

async fn read_exactly(source: &mut (impl AsyncRead + Unpin), length: usize) -> Result<Bytes> {
    let (mut bytes, mut source) = (BytesMut::with_capacity(length), source.take(length as u64));
    while bytes.len() < length {
        ensure!(source.read_buf(&mut bytes).await? > 0, Failed, "the connection ended inside a frame");
    }
    Ok(bytes.freeze())
}

async fn write(sink: impl AsyncWrite + Unpin, mut outgoing: mpsc::Receiver<Outgoing>) -> Result<()> {
    let mut sink = BufWriter::with_capacity(2 * CHUNK, sink);
    let mut encoder = headers::Encoder::new()?;
    let words = |words: &[u32]| words.iter().flat_map(|word| word.to_be_bytes()).collect::<Vec<_>>();
    while let Some(message) = outgoing.recv().await {
        let (kind, flags, body): (u32, u8, Bytes) = match message {
            Outgoing::Accept(id) => (SYN_REPLY, 0, [words(&[id]), encoder.no_headers()?].concat().into()),
            Outgoing::Refuse(id) => (RST_STREAM, 0, words(&[id, REFUSED_STREAM]).into()),
            Outgoing::Data(id, bytes) => (id, 0, bytes),
            Outgoing::End(id) => (id, FIN, Bytes::new()),
            Outgoing::Ping => (PING, 0, words(&[OUR_PING]).into()),
            Outgoing::Pong(id) => (PING, 0, words(&[id]).into()),
            Outgoing::Goodbye => break,
        };
        sink.write_u64(u64::from(kind) << 32 | u64::from(flags) << 24 | body.len() as u64).await?;
        sink.write_all(&body).await?;
        if outgoing.is_empty() {
            sink.flush().await?;
        }
    }
    sink.flush().await?;
    tokio::time::sleep(CLOSE_AFTER).await;
    sink.shutdown().await?;
    std::future::pending().await
}
