//! Agrees on a transport and a protocol version with the client, and starts the job over them.

use hyper::body::Incoming;
use hyper::header::{self, HeaderMap};
use hyper::upgrade::Upgraded;
use hyper::{Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use tokio_tungstenite::tungstenite::handshake::derive_accept_key;

use super::command::{CHANNELS, Command, Dialect};
use super::port_forward::PortForward;
use super::websocket::Encoding;
use super::{spdy, websocket};
use crate::error::Result;
use crate::{bail, error};

const SPDY_PROTOCOL: &str = "x-stream-protocol-version";
const TUNNEL: &str = "SPDY/3.1+portforward.k8s.io";

const SPDY_COMMAND: &[&str] = &["v4.channel.k8s.io", "v3.channel.k8s.io", "v2.channel.k8s.io", "channel.k8s.io"];
const SPDY_PORT_FORWARD: &[&str] = &["portforward.k8s.io"];
const WEBSOCKET_COMMAND: &[&str] =
    &["v5.channel.k8s.io", "v4.channel.k8s.io", "v4.base64.channel.k8s.io", "channel.k8s.io", "base64.channel.k8s.io"];
const WEBSOCKET_PORT_FORWARD: &[&str] = &[TUNNEL, "v4.channel.k8s.io", "v4.base64.channel.k8s.io"];

pub enum Job {
    Command(Command),
    PortForward(PortForward),
}

#[derive(Clone, Copy)]
enum Transport {
    Spdy,
    WebSocket,
}

/// Gives the answer that switches protocols. The job starts once that has been sent.
pub fn accept(mut request: Request<Incoming>, job: Job) -> Result<Response<String>> {
    let headers = request.headers();
    let response = Response::builder().status(StatusCode::SWITCHING_PROTOCOLS).header(header::CONNECTION, "Upgrade");
    let wants = |name: &str| values(headers, header::UPGRADE.as_str()).any(|value| value.eq_ignore_ascii_case(name));
    let (transport, protocol_header, mut response) = if wants("SPDY/3.1") {
        (Transport::Spdy, SPDY_PROTOCOL, response.header(header::UPGRADE, "SPDY/3.1"))
    } else if let Some(key) = headers.get(header::SEC_WEBSOCKET_KEY).filter(|_| wants("websocket")) {
        let response = response.header(header::SEC_WEBSOCKET_ACCEPT, derive_accept_key(key.as_bytes()));
        (Transport::WebSocket, "sec-websocket-protocol", response.header(header::UPGRADE, "websocket"))
    } else {
        bail!(Invalid, "the request must upgrade to SPDY/3.1 or WebSocket");
    };
    let protocol = choose(values(headers, protocol_header).collect(), job.protocols(transport))?;
    if !protocol.is_empty() {
        response = response.header(protocol_header, protocol);
    }
    let upgrade = hyper::upgrade::on(&mut request);
    tokio::spawn(async move {
        if let Ok(connection) = upgrade.await {
            job.run(TokioIo::new(connection), transport, protocol).await;
        }
    });
    Ok(response.body(String::new())?)
}

fn values<'a>(headers: &'a HeaderMap, name: &str) -> impl Iterator<Item = &'a str> {
    headers
        .get_all(name)
        .into_iter()
        .filter_map(|value| value.to_str().ok())
        .flat_map(|list| list.split(','))
        .map(str::trim)
}

/// The client's first choice that we speak. A client that names none gets the oldest.
fn choose(offered: Vec<&str>, spoken: &[&'static str]) -> Result<&'static str> {
    let common = offered.iter().find_map(|offer| spoken.iter().copied().find(|protocol| protocol == offer));
    common
        .or(offered.is_empty().then_some(""))
        .ok_or_else(|| error!(Invalid, "no common protocol: hull speaks {spoken:?}"))
}

impl Job {
    fn protocols(&self, transport: Transport) -> &'static [&'static str] {
        match (self, transport) {
            (Self::Command(_), Transport::Spdy) => SPDY_COMMAND,
            (Self::Command(_), Transport::WebSocket) => WEBSOCKET_COMMAND,
            (Self::PortForward(_), Transport::Spdy) => SPDY_PORT_FORWARD,
            (Self::PortForward(_), Transport::WebSocket) => WEBSOCKET_PORT_FORWARD,
        }
    }

    async fn run(self, connection: TokioIo<Upgraded>, transport: Transport, protocol: &str) {
        let version = protocol.strip_prefix('v').and_then(|rest| rest.split('.').next()?.parse().ok()).unwrap_or(1);
        let dialect = Dialect { resize: version >= 3, json_status: version >= 4 };
        let encoding = if protocol.contains("base64") { Encoding::Text } else { Encoding::Binary };
        match (self, transport) {
            (Self::Command(command), Transport::Spdy) => {
                let (source, sink) = tokio::io::split(connection);
                spdy::serve(source, sink, |streams| command.over_spdy(streams, dialect)).await;
            }
            (Self::Command(command), Transport::WebSocket) => {
                websocket::serve(connection, encoding, CHANNELS.len(), |all| command.over_websocket(all, dialect))
                    .await;
            }
            (Self::PortForward(forward), Transport::Spdy) => {
                let (source, sink) = tokio::io::split(connection);
                spdy::serve(source, sink, |streams| forward.over_spdy(streams)).await;
            }
            (Self::PortForward(forward), Transport::WebSocket) if protocol == TUNNEL => {
                let (source, sink) = websocket::tunnel(connection).await;
                spdy::serve(source, sink, |streams| forward.over_spdy(streams)).await;
            }
            (Self::PortForward(forward), Transport::WebSocket) => {
                websocket::serve(connection, encoding, 2 * forward.ports.len(), |all| forward.over_websocket(all))
                    .await;
            }
        }
    }
}
