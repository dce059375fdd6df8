//! A small client for both transports, written from the wire formats and sharing no code with hull.

use std::io::Write;

use flate2::write::ZlibEncoder;
use futures_util::{SinkExt, StreamExt};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio_tungstenite::WebSocketStream;
use tokio_tungstenite::tungstenite::Message;
use tokio_tungstenite::tungstenite::client::IntoClientRequest;

/// In the order of their WebSocket channel numbers.
const NAMES: [&str; 5] = ["stdin", "stdout", "stderr", "error", "resize"];
pub const STDIN: u32 = 0;
pub const STDOUT: u32 = 1;
pub const STDERR: u32 = 2;
pub const ERROR: u32 = 3;
pub const RESIZE: u32 = 4;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Transport {
    Spdy,
    /// Channels for a command; a tunnel for port-forwarding.
    WebSocket,
}

pub const TRANSPORTS: [Transport; 2] = [Transport::Spdy, Transport::WebSocket];

#[derive(Debug, PartialEq)]
pub enum Event {
    /// With its headers.
    Open(u32, Vec<(&'static str, String)>),
    Data(u32, Vec<u8>),
    End(u32),
    Reset(u32),
}

/// Dropping `events` hangs up. Both queues are short, so not reading holds the server back.
pub struct Client {
    pub sender: mpsc::Sender<Event>,
    pub events: mpsc::Receiver<Event>,
}

#[derive(Debug, Default)]
pub struct Ending {
    pub stdout: Vec<u8>,
    pub stderr: Vec<u8>,
    pub status: serde_json::Value,
}

impl Client {
    pub async fn command(url: &str, transport: Transport, channels: &[u32]) -> Self {
        if transport == Transport::WebSocket {
            return Self::over_channels(websocket(url, "v5.channel.k8s.io").await);
        }
        let client = Self::over_spdy(upgrade(url, "v4.channel.k8s.io").await);
        for channel in channels {
            client.tell(Event::Open(*channel, vec![("streamtype", NAMES[*channel as usize].into())])).await;
        }
        client
    }

    pub async fn port_forward(url: &str, transport: Transport) -> Self {
        if transport == Transport::Spdy {
            return Self::over_spdy(upgrade(url, "portforward.k8s.io").await);
        }
        let (mut sink, mut messages) = websocket(url, "SPDY/3.1+portforward.k8s.io").await.split();
        let (near, far) = tokio::io::duplex(1 << 16);
        let (mut from_spdy, mut to_spdy) = tokio::io::split(far);
        tokio::spawn(async move {
            while let Some(Ok(message)) = messages.next().await {
                drop(to_spdy.write_all(&message.into_data()).await);
            }
        });
        tokio::spawn(async move {
            // An odd size, so that frames straddle messages.
            let mut buffer = [0; 4099];
            while let Ok(count @ 1..) = from_spdy.read(&mut buffer).await {
                drop(sink.send(Message::binary(buffer[..count].to_vec())).await);
            }
        });
        Self::over_spdy(near)
    }

    /// Opens a forwarded connection on `channel`, with its errors on the next one.
    pub async fn dial(&self, channel: u32, port: u16) {
        for (id, kind) in [(channel + 1, "error"), (channel, "data")] {
            let headers =
                vec![("streamtype", kind.into()), ("port", port.to_string()), ("requestid", channel.to_string())];
            self.tell(Event::Open(id, headers)).await;
        }
    }

    pub async fn tell(&self, event: Event) {
        self.sender.send(event).await.unwrap();
    }

    pub async fn send(&self, channel: u32, data: impl Into<Vec<u8>>) {
        self.tell(Event::Data(channel, data.into())).await;
    }

    /// Reads one channel until it holds `wanted`, or with `None` until it ends. Skips the others.
    pub async fn read(&mut self, channel: u32, wanted: Option<&str>) -> String {
        let mut text = String::new();
        while !wanted.is_some_and(|wanted| text.contains(wanted)) {
            match self.events.recv().await {
                Some(Event::Data(id, data)) if id == channel => text += &String::from_utf8_lossy(&data),
                Some(Event::End(id)) if id == channel && wanted.is_none() => break,
                None => panic!("the connection ended after {text:?}, before {wanted:?}"),
                _ => {}
            }
        }
        text
    }

    /// Reads until the status arrives, and no further.
    pub async fn finish(mut self) -> Ending {
        let mut ending = Ending::default();
        while ending.status.is_null() {
            match self.events.recv().await.expect("the connection ended without a status") {
                Event::Data(STDOUT, data) => ending.stdout.extend(data),
                Event::Data(STDERR, data) => ending.stderr.extend(data),
                Event::Data(ERROR, data) if !data.is_empty() => ending.status = serde_json::from_slice(&data).unwrap(),
                _ => {}
            }
        }
        ending
    }

    fn spawn<F: Future + Send + 'static>(run: impl FnOnce(mpsc::Receiver<Event>, mpsc::Sender<Event>) -> F) -> Self {
        let ((sender, outgoing), (incoming, events)) = (mpsc::channel(4), mpsc::channel(4));
        let running = run(outgoing, incoming.clone());
        tokio::spawn(async move {
            tokio::select! {
                _ = running => {}
                () = incoming.closed() => {}
            }
        });
        Self { sender, events }
    }

    fn over_channels(socket: WebSocketStream<TcpStream>) -> Self {
        let (mut sink, mut messages) = socket.split();
        Self::spawn(|mut outgoing, incoming| async move {
            let write = async {
                while let Some(event) = outgoing.recv().await {
                    let message = match event {
                        Event::Data(channel, data) => [vec![channel as u8], data].concat(),
                        Event::End(channel) => vec![255, channel as u8],
                        other => panic!("WebSocket channels have no {other:?}"),
                    };
                    drop(sink.send(Message::binary(message)).await);
                }
            };
            let read = async move {
                while let Some(Ok(message)) = messages.next().await {
                    if let Message::Binary(data) = message {
                        drop(incoming.send(Event::Data(data[0].into(), data[1..].into())).await);
                    }
                }
            };
            tokio::select! { () = read => {}, () = write => {} }
        })
    }

    /// Channel n is stream 2n + 1.
    fn over_spdy(connection: impl AsyncRead + AsyncWrite + Send + 'static) -> Self {
        let (source, sink) = tokio::io::split(connection);
        Self::spawn(|outgoing, incoming| async move {
            tokio::select! { _ = read_spdy(source, incoming) => {}, _ = write_spdy(sink, outgoing) => {} }
        })
    }
}

async fn read_spdy(mut source: impl AsyncRead + Unpin, incoming: mpsc::Sender<Event>) -> std::io::Result<()> {
    loop {
        let (stream, word) = (source.read_u32().await?, source.read_u32().await?);
        let mut data = vec![0; word as usize & 0xff_ffff];
        source.read_exact(&mut data).await?;
        if stream >> 31 == 0 {
            drop(incoming.send(Event::Data(stream / 2, data)).await);
            if word >> 24 == 1 {
                drop(incoming.send(Event::End(stream / 2)).await);
            }
        }
    }
}

async fn write_spdy(mut sink: impl AsyncWrite + Unpin, mut outgoing: mpsc::Receiver<Event>) -> std::io::Result<()> {
    let word = |value: u32| value.to_be_bytes().to_vec();
    let mut zlib = ZlibEncoder::new(Vec::new(), flate2::Compression::fast());
    while let Some(event) = outgoing.recv().await {
        let (first, flags, body) = match event {
            Event::Open(channel, headers) => {
                zlib.write_all(&word(headers.len() as u32))?;
                for text in headers.iter().flat_map(|(name, value)| [*name, value]) {
                    zlib.write_all(&[word(text.len() as u32), text.into()].concat())?;
                }
                zlib.flush()?;
                (0x8003_0001, 0, [word(2 * channel + 1), vec![0; 6], std::mem::take(zlib.get_mut())].concat())
            }
            Event::Data(channel, data) => (2 * channel + 1, 0, data),
            Event::End(channel) => (2 * channel + 1, 1, Vec::new()),
            Event::Reset(channel) => (0x8003_0003, 0, [word(2 * channel + 1), word(5)].concat()),
        };
        sink.write_all(&[word(first), word(flags << 24 | body.len() as u32), body].concat()).await?;
    }
    Ok(())
}

async fn connect(url: &str) -> (TcpStream, String) {
    let (address, path) = url.strip_prefix("http://").unwrap().split_once('/').unwrap();
    (TcpStream::connect(address).await.unwrap(), format!("/{path}"))
}

/// Asks for SPDY, and gives the head of the answer.
pub async fn ask_for_spdy(url: &str, protocol: &str) -> (TcpStream, String) {
    let (mut socket, path) = connect(url).await;
    let headers =
        format!("Host: localhost\r\nConnection: Upgrade\r\nUpgrade: SPDY/3.1\r\nX-Stream-Protocol-Version: {protocol}");
    socket.write_all(format!("POST {path} HTTP/1.1\r\n{headers}\r\n\r\n").as_bytes()).await.unwrap();
    let mut head = String::new();
    while !head.ends_with("\r\n\r\n") {
        head.push(socket.read_u8().await.unwrap().into());
    }
    (socket, head)
}

async fn upgrade(url: &str, protocol: &str) -> TcpStream {
    let (socket, head) = ask_for_spdy(url, protocol).await;
    assert!(head.starts_with("HTTP/1.1 101") && head.contains(protocol), "{head}");
    socket
}

pub async fn websocket(url: &str, protocol: &str) -> WebSocketStream<TcpStream> {
    let mut request = url.replace("http:", "ws:").into_client_request().unwrap();
    request.headers_mut().insert("Sec-WebSocket-Protocol", protocol.parse().unwrap());
    tokio_tungstenite::client_async(request, connect(url).await.0).await.unwrap().0
}
