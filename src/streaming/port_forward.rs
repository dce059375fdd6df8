//! Port-forwarding: each connection is a data channel and an error channel.

use std::collections::HashMap;
use std::sync::Arc;

use futures_util::future::{BoxFuture, join_all};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::channel::Channel;
use super::spdy::Stream;
use crate::error;
use crate::error::{Context, Result};

/// Connects to a port inside the pod.
pub type Dial = Arc<dyn Fn(u16) -> BoxFuture<'static, Result<TcpStream>> + Send + Sync>;

pub struct PortForward {
    /// Only WebSocket channels use these. SPDY clients name a port for each connection.
    pub ports: Vec<u16>,
    pub dial: Dial,
}

impl PortForward {
    pub async fn over_spdy(self, mut streams: mpsc::Receiver<Stream>) {
        let mut waiting: HashMap<String, Stream> = HashMap::new();
        let mut connections = JoinSet::new();
        while let Some(stream) = streams.recv().await {
            while connections.try_join_next().is_some() {}
            let request = stream.header("requestid").to_owned();
            let Some(other) = waiting.remove(&request) else {
                waiting.insert(request, stream);
                continue;
            };
            let (data, errors) = if stream.header("streamtype") == "data" { (stream, other) } else { (other, stream) };
            let port = data.header("port").parse().ok().filter(|port| *port != 0);
            connections.spawn(forward(self.dial.clone(), port, data.channel, errors.channel));
        }
        connections.join_all().await;
    }

    /// Each channel starts with its port's number.
    pub async fn over_websocket(self, channels: Vec<Channel>) {
        let mut channels = channels.into_iter();
        let mut connections = Vec::new();
        for port in self.ports {
            let Some((data, errors)) = channels.next().zip(channels.next()) else { break };
            data.output.send(port.to_le_bytes().to_vec()).await;
            errors.output.send(port.to_le_bytes().to_vec()).await;
            connections.push(forward(self.dial.clone(), Some(port), data, errors));
        }
        join_all(connections).await;
    }
}

/// Only a failure to connect is reported: kubectl ends the whole port-forward at any error message,
/// so a connection that breaks later just ends.
async fn forward(dial: Dial, port: Option<u16>, data: Channel, errors: Channel) {
    let Channel { output: errors, .. } = errors;
    let connected = match port {
        Some(port) => dial(port).await.context(|| format!("forward port {port}")),
        None => Err(error!(Invalid, "the stream names no valid port")),
    };
    if let Err(error) = &connected {
        errors.send(error.to_string()).await;
    }
    errors.end().await;
    let Ok(mut socket) = connected else { return data.output.end().await };
    drop(socket.set_nodelay(true));
    let (from_pod, to_pod) = socket.split();
    let ((), _broken) = tokio::join!(data.output.copy_from(from_pod), data.input.copy_to(to_pod));
}
