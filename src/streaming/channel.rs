//! One two-way stream of a connection, whichever transport carries it.

use std::io;
use std::time::Duration;

use bytes::{Bytes, BytesMut};
use futures_util::FutureExt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::time::{Instant, MissedTickBehavior, interval_at, sleep};
use tokio_util::sync::{CancellationToken, DropGuard};

pub const CHUNK: usize = 64 << 10;
const QUEUE: usize = 8;
/// Only a write shows that a client has gone while its input is held back.
const HEARTBEAT: Duration = Duration::from_secs(5);
/// Closing before the client does would reset the connection under a slow reader's last bytes.
const LINGER: Duration = Duration::from_secs(600);

const GRACE: Duration = Duration::from_secs(2);

/// What a transport is asked to send.
pub enum Outgoing {
    Accept(u32),
    Refuse(u32),
    Data(u32, Bytes),
    End(u32),
    Ping,
    Pong(u32),
    /// Everything has been said.
    Goodbye,
}

pub type Outbox = mpsc::Sender<Outgoing>;

pub fn outbox() -> (Outbox, mpsc::Receiver<Outgoing>) {
    mpsc::channel(QUEUE)
}

pub struct Channel {
    pub input: Input,
    pub output: Output,
}

pub struct Input(mpsc::Receiver<Bytes>);

pub struct Output {
    id: u32,
    outbox: Outbox,
    abandoned: CancellationToken,
    _on_drop: DropGuard,
}

/// The transport's end of a channel.
pub struct Inlet {
    /// Gone after end of input.
    sender: Option<mpsc::Sender<Bytes>>,
    abandoned: CancellationToken,
}

pub fn open(id: u32, outbox: &Outbox) -> (Channel, Inlet) {
    let (sender, receiver) = mpsc::channel(QUEUE);
    let abandoned = CancellationToken::new();
    let output =
        Output { id, outbox: outbox.clone(), abandoned: abandoned.clone(), _on_drop: abandoned.clone().drop_guard() };
    (Channel { input: Input(receiver), output }, Inlet { sender: Some(sender), abandoned })
}

impl Inlet {
    /// Waits for room. Bytes that nobody wants any more are dropped.
    pub async fn deliver(&self, bytes: Bytes) {
        if let Some(sender) = &self.sender {
            drop(sender.send(bytes).await);
        }
    }

    pub fn end(&mut self) {
        self.sender = None;
    }

    /// The client wants no more output either.
    pub fn reset(&mut self) {
        self.end();
        self.abandoned.cancel();
    }

    pub fn is_finished(&self) -> bool {
        self.abandoned.is_cancelled() && self.sender.as_ref().is_none_or(mpsc::Sender::is_closed)
    }
}

impl Input {
    pub async fn next(&mut self) -> Option<Bytes> {
        self.0.recv().await
    }

    /// Copies until end of input, and passes that on.
    pub async fn copy_to(mut self, mut sink: impl AsyncWrite + Unpin) -> io::Result<()> {
        while let Some(bytes) = self.next().await {
            sink.write_all(&bytes).await?;
        }
        sink.shutdown().await
    }
}

impl Output {
    pub async fn send(&self, bytes: impl Into<Bytes>) {
        drop(self.outbox.send(Outgoing::Data(self.id, bytes.into())).await);
    }

    pub async fn end(self) {
        drop(self.outbox.send(Outgoing::End(self.id)).await);
    }

    /// Copies until `source` ends or fails, or the client resets the stream; then ends the stream.
    pub async fn copy_from(self, mut source: impl AsyncRead + Unpin) {
        let mut buffer = BytesMut::new();
        let copy = async {
            loop {
                if buffer.capacity() < CHUNK / 4 {
                    buffer.reserve(CHUNK);
                }
                let Ok(1..) = source.read_buf(&mut buffer).await else { return };
                self.send(buffer.split()).await;
            }
        };
        self.abandoned.run_until_cancelled(copy).await;
        self.end().await;
    }
}

/// Runs a connection's three parts until the client leaves. `work` then has a moment to
/// deliver the input that came before that, and is dropped.
pub async fn drive(outbox: Outbox, read: impl Future, write: impl Future, work: impl Future) {
    let gone = CancellationToken::new();
    let transport = async {
        tokio::join!(read.map(|_| gone.cancel()), write.map(|_| gone.cancel()));
        std::future::pending().await
    };
    let work = async {
        let heartbeat = async {
            let mut ticks = interval_at(Instant::now() + HEARTBEAT, HEARTBEAT);
            ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
            loop {
                ticks.tick().await;
                drop(outbox.try_send(Outgoing::Ping));
            }
        };
        tokio::select! {
            _ = work => {}
            () = heartbeat => {}
        }
        drop(outbox.send(Outgoing::Goodbye).await);
        gone.run_until_cancelled(sleep(LINGER)).await;
    };
    tokio::select! {
        () = transport => {}
        () = gone.cancelled().then(|()| sleep(GRACE)) => {}
        () = work => {}
    }
}
