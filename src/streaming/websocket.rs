//! Kubernetes' two uses of WebSocket: numbered channels, and a tunnel for SPDY.

use std::future::ready;
use std::io;

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::{Buf, Bytes};
use futures_util::{Sink, SinkExt, Stream, StreamExt, TryStreamExt};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::protocol::frame::coding::CloseCode;
use tokio_tungstenite::tungstenite::protocol::{CloseFrame, Role, WebSocketConfig};
use tokio_tungstenite::tungstenite::{Error as SocketError, Message};
use tokio_util::io::{CopyToBytes, SinkWriter, StreamReader};

use super::channel::{self, CHUNK, Channel, Inlet, Outgoing};
use crate::error::Result;

const MAX_MESSAGE: usize = 32 << 20;
/// In version 5, a message of this byte and a channel's number is end of input on that channel.
const CLOSE: u8 = 255;

/// How a message names its channel.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Encoding {
    /// One byte, then the data.
    Binary,
    /// One digit, then the data in base64.
    Text,
}

async fn open<S: AsyncRead + AsyncWrite + Unpin>(connection: S) -> WebSocketStream<S> {
    let config = WebSocketConfig::default().read_buffer_size(CHUNK).max_message_size(Some(MAX_MESSAGE));
    WebSocketStream::from_raw_socket(connection, Role::Server, Some(config)).await
}

/// The bytes of all binary messages, as one stream each way.
pub async fn tunnel(
    connection: impl AsyncRead + AsyncWrite + Unpin,
) -> (impl AsyncRead + Unpin, impl AsyncWrite + Unpin) {
    let (sink, messages) = open(connection).await.split();
    let data = messages.try_filter(|message| ready(message.is_binary())).map_ok(Message::into_data);
    let sink = sink.sink_map_err(io::Error::other).with(|bytes| ready(io::Result::Ok(Message::Binary(bytes))));
    (StreamReader::new(data.map_err(io::Error::other)), SinkWriter::new(CopyToBytes::new(sink)))
}

/// Serves one connection that has `count` channels.
pub async fn serve<F: Future>(
    connection: impl AsyncRead + AsyncWrite + Unpin,
    encoding: Encoding,
    count: usize,
    work: impl FnOnce(Vec<Channel>) -> F,
) {
    let (sink, messages) = open(connection).await.split();
    let (outbox, outgoing) = channel::outbox();
    let (channels, inlets) = (0..count as u32).map(|id| channel::open(id, &outbox)).unzip();
    channel::drive(outbox, read(messages, encoding, inlets), write(sink, encoding, outgoing), work(channels)).await;
}

async fn read(
    mut messages: impl Stream<Item = Result<Message, SocketError>> + Unpin,
    encoding: Encoding,
    mut inlets: Vec<Inlet>,
) -> Result<()> {
    while let Some(message) = messages.try_next().await? {
        let mut data = if message.is_binary() || message.is_text() { message.into_data() } else { continue };
        let Ok(first) = data.try_get_u8() else { continue };
        let (number, data) = match encoding {
            Encoding::Binary => (first, data),
            Encoding::Text => (first.wrapping_sub(b'0'), BASE64_STANDARD.decode(data)?.into()),
        };
        if let (CLOSE, [closed]) = (number, &data[..]) {
            inlets.get_mut(usize::from(*closed)).map(Inlet::end);
        } else if let Some(inlet) = inlets.get(usize::from(number)) {
            inlet.deliver(data).await;
        }
    }
    Ok(())
}

async fn write(
    mut sink: impl Sink<Message, Error = SocketError> + Unpin,
    encoding: Encoding,
    mut outgoing: mpsc::Receiver<Outgoing>,
) -> Result<()> {
    while let Some(message) = outgoing.recv().await {
        match (message, encoding) {
            (Outgoing::Data(id, bytes), Encoding::Binary) => {
                sink.feed(Message::binary([&[id as u8], &bytes[..]].concat())).await?
            }
            (Outgoing::Data(id, bytes), Encoding::Text) => {
                let number = char::from(b'0'.wrapping_add(id as u8));
                sink.feed(Message::text(format!("{number}{}", BASE64_STANDARD.encode(bytes)))).await?;
            }
            (Outgoing::Ping, _) => sink.feed(Message::Ping(Bytes::new())).await?,
            (Outgoing::Goodbye, _) => break,
            // Channels need no opening, and a client learns of their end from the close.
            (Outgoing::Accept(_) | Outgoing::Refuse(_) | Outgoing::End(_) | Outgoing::Pong(_), _) => {}
        }
        if outgoing.is_empty() {
            sink.flush().await?;
        }
    }
    sink.send(Message::Close(Some(CloseFrame { code: CloseCode::Normal, reason: "".into() }))).await?;
    std::future::pending().await
}
