//! An exec or an attach: joins a client's channels to a session, and reports how it ended.

use std::collections::HashMap;
use std::time::Duration;

use futures_util::future::BoxFuture;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::mpsc;
use tokio::time::timeout;

use super::channel::{Channel, Input};
use super::spdy::Stream;
use crate::error::Result;
use crate::runtime::{Session, Streams, TerminalSize};

const STREAMS_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_RESIZE_MESSAGE: usize = 4096;

/// In the order of their WebSocket channel numbers.
pub const CHANNELS: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];

pub struct Command {
    pub streams: Streams,
    pub start: BoxFuture<'static, Result<Session>>,
}

/// What a version of the protocol has.
#[derive(Clone, Copy)]
pub struct Dialect {
    pub resize: bool,
    pub json_status: bool,
}

impl Command {
    /// Waits for the streams that the request announced, then runs.
    pub async fn over_spdy(self, mut streams: mpsc::Receiver<Stream>, dialect: Dialect) {
        let Streams { stdin, stdout, stderr, tty } = self.streams;
        let wanted = CHANNELS.into_iter().zip([stdin, stdout, stderr, true, tty && dialect.resize]);
        let wanted: Vec<_> = wanted.filter_map(|(name, wanted)| wanted.then_some(name)).collect();
        let mut channels = HashMap::new();
        let gather = async {
            while channels.len() < wanted.len() {
                let stream = streams.recv().await?;
                if let Some(name) = wanted.iter().find(|name| stream.header("streamtype") == **name) {
                    channels.insert(*name, stream.channel);
                }
            }
            Some(())
        };
        if let Ok(Some(())) = timeout(STREAMS_TIMEOUT, gather).await {
            drop(streams);
            self.run(channels, dialect).await;
        }
    }

    pub async fn over_websocket(self, channels: Vec<Channel>, dialect: Dialect) {
        let channels: HashMap<_, _> = CHANNELS.into_iter().zip(channels).collect();
        // Clients take an empty message on the first channel that they read as the sign to begin.
        let first = if self.streams.stdout {
            "stdout"
        } else if self.streams.stderr {
            "stderr"
        } else {
            "error"
        };
        channels[first].output.send("").await;
        self.run(channels, dialect).await;
    }

    async fn run(self, mut channels: HashMap<&str, Channel>, dialect: Dialect) {
        let Some(Channel { output: report, .. }) = channels.remove("error") else { return };
        let ending = match self.start.await {
            Ok(session) => relay(session, &mut channels).await,
            Err(error) => Err(error),
        };
        for (_, unused) in channels {
            unused.output.end().await;
        }
        if let Some(status) = status(&ending, dialect) {
            report.send(status).await;
        }
        report.end().await;
    }
}

/// The exit code comes only after all output has been queued.
async fn relay(session: Session, channels: &mut HashMap<&str, Channel>) -> Result<i32> {
    let Session { stdin, stdout, stderr, resize, exit } = session;
    let [input, output, errors, _, sizes] = CHANNELS.map(|name| channels.remove(name));
    let (input, sizes) =
        (input.map(|channel| channel.input).zip(stdin), sizes.map(|channel| channel.input).zip(resize));
    let inward = async {
        let typing = async {
            if let Some((input, stdin)) = input {
                // A process need not read its input.
                drop(input.copy_to(stdin).await);
            }
        };
        let resizing = async {
            if let Some((sizes, resize)) = sizes {
                relay_sizes(sizes, resize).await;
            }
        };
        tokio::join!(biased; resizing, typing);
        std::future::pending().await
    };
    let copy = |channel: Option<Channel>, source| async {
        match (channel.map(|channel| channel.output), source) {
            (Some(output), Some(source)) => output.copy_from(source).await,
            (Some(output), None) => output.end().await,
            (None, _) => {}
        }
    };
    let outward = async {
        tokio::join!(copy(output, stdout), copy(errors, stderr));
        exit.await
    };
    tokio::select! {
        ending = outward => ending,
        never = inward => never,
    }
}

/// Sizes come as JSON objects one after another, split anywhere.
async fn relay_sizes(mut input: Input, resize: mpsc::Sender<TerminalSize>) -> Option<()> {
    #[derive(Deserialize)]
    struct Size {
        #[serde(alias = "Width")]
        width: u16,
        #[serde(alias = "Height")]
        height: u16,
    }
    let mut pending = Vec::new();
    while pending.len() <= MAX_RESIZE_MESSAGE {
        pending.extend(input.next().await?);
        let mut sizes = serde_json::Deserializer::from_slice(&pending).into_iter::<Size>();
        let last = sizes.by_ref().map_while(Result::ok).last();
        let used = sizes.byte_offset();
        pending.drain(..used);
        if let Some(Size { width, height }) = last {
            resize.send(TerminalSize { width, height }).await.ok()?;
        }
    }
    None
}

/// A Kubernetes `Status`, or for older clients the message alone.
fn status(ending: &Result<i32>, dialect: Dialect) -> Option<String> {
    let status = match ending {
        Ok(0) => json!({"metadata": {}, "status": "Success"}),
        Ok(code) => json!({
            "metadata": {},
            "status": "Failure",
            "message": format!("command terminated with non-zero exit code: {code}"),
            "reason": "NonZeroExitCode",
            "details": {"causes": [{"reason": "ExitCode", "message": code.to_string()}]},
        }),
        Err(error) => {
            json!({"metadata": {}, "status": "Failure", "message": error.to_string(), "reason": "InternalError", "code": 500})
        }
    };
    if dialect.json_status { Some(status.to_string()) } else { status["message"].as_str().map(str::to_owned) }
}
