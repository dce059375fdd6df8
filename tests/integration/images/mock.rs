//! A registry on loopback that misbehaves on request, and remembers what it was asked.

use std::collections::HashMap;
use std::io::{self, BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::sync::Arc;
use std::thread;
use std::time::Duration;

use parking_lot::Mutex;

use super::builder::{Image, Layer, digest};

#[derive(Clone, Debug)]
pub struct Request {
    pub method: String,
    /// With its query.
    pub target: String,
    /// By name in lower case.
    pub headers: HashMap<String, String>,
    pub body: String,
}

impl Request {
    pub fn header(&self, name: &str) -> &str {
        self.headers.get(name).map_or("", String::as_str)
    }

    pub fn is_for(&self, layer: &Layer) -> bool {
        self.target.contains(&digest(&layer.blob))
    }
}

#[derive(Clone)]
pub enum Reply {
    Honest,
    /// A status, header lines and a body.
    Raw(u16, Vec<String>, Vec<u8>),
    /// Closes the connection after this many bytes of the body.
    Cut(usize),
    /// Sends this many bytes of the body, and then a byte every 100 ms.
    Trickle(usize),
    /// Sends this many bytes of the body, and then nothing.
    Stall(usize),
    Silence,
    IgnoreRange,
}

impl Reply {
    pub fn status(status: u16, header: impl Into<String>) -> Self {
        Self::Raw(status, vec![header.into()], Vec::new())
    }

    pub fn body(body: impl Into<Vec<u8>>) -> Self {
        Self::Raw(200, Vec::new(), body.into())
    }
}

/// Gets a request, and how many came before it for the same target.
type Behaviour = Arc<dyn Fn(&Request, usize) -> Reply + Send + Sync>;

#[derive(Default)]
struct State {
    /// By digest, and by `repository:tag`.
    objects: HashMap<String, Arc<[u8]>>,
    requests: Vec<Request>,
    behaviour: Option<Behaviour>,
    connections: usize,
}

#[derive(Clone)]
pub struct Mock {
    pub host: String,
    state: Arc<Mutex<State>>,
}

impl Mock {
    pub fn start() -> Self {
        Self::start_at("127.0.0.1")
    }

    pub fn start_at(address: &str) -> Self {
        let listener = TcpListener::bind((address, 0)).unwrap();
        let mock = Self { host: listener.local_addr().unwrap().to_string(), state: Arc::default() };
        let server = mock.clone();
        thread::spawn(move || {
            for connection in listener.incoming().flatten() {
                let server = server.clone();
                thread::spawn(move || {
                    server.state.lock().connections += 1;
                    drop(server.serve(connection));
                    server.state.lock().connections -= 1;
                });
            }
        });
        mock
    }

    /// Gives the image's full name.
    pub fn push(&self, name: &str, image: &Image) -> String {
        let objects = &mut self.state.lock().objects;
        objects.extend(image.blobs.iter().map(|(digest, content)| (digest.clone(), content[..].into())));
        objects.insert(name.into(), image.blobs[image.digest()][..].into());
        format!("{}/{name}", self.host)
    }

    /// Also forgets the requests so far.
    pub fn behave(&self, behaviour: impl Fn(&Request, usize) -> Reply + Send + Sync + 'static) {
        let mut state = self.state.lock();
        state.behaviour = Some(Arc::new(behaviour));
        state.requests.clear();
    }

    pub fn requests(&self) -> Vec<Request> {
        self.state.lock().requests.clone()
    }

    pub fn requests_for(&self, layer: &Layer) -> Vec<Request> {
        self.requests().into_iter().filter(|request| request.is_for(layer)).collect()
    }

    pub fn connections(&self) -> usize {
        self.state.lock().connections
    }

    fn serve(&self, mut connection: TcpStream) -> io::Result<()> {
        let Some(request) = read_request(&connection)? else {
            return connection.write_all(b"HTTP/1.1 400 Bad Request\r\n\r\n");
        };
        let (behaviour, earlier) = {
            let mut state = self.state.lock();
            let earlier = state.requests.iter().filter(|other| other.target == request.target).count();
            state.requests.push(request.clone());
            (state.behaviour.clone(), earlier)
        };
        let reply = behaviour.map_or(Reply::Honest, |behaviour| behaviour(&request, earlier));
        let (status, headers, body) = match &reply {
            Reply::Silence => return connection.read(&mut [0]).map(drop),
            Reply::Raw(status, headers, body) => (*status, headers.clone(), body.clone()),
            _ => self.look_up(&request, !matches!(reply, Reply::IgnoreRange)),
        };
        let headers: String = headers.iter().map(|line| format!("{line}\r\n")).collect();
        let head =
            format!("HTTP/1.1 {status} X\r\nConnection: close\r\nContent-Length: {}\r\n{headers}\r\n", body.len());
        connection.set_nodelay(true)?;
        connection.write_all(head.as_bytes())?;
        let at_once = match reply {
            _ if request.method == "HEAD" => 0,
            Reply::Cut(count) | Reply::Trickle(count) | Reply::Stall(count) => count.min(body.len()),
            _ => body.len(),
        };
        connection.write_all(&body[..at_once])?;
        match reply {
            Reply::Stall(_) => connection.read(&mut [0]).map(drop),
            Reply::Trickle(_) => body[at_once..].chunks(1).try_for_each(|byte| {
                thread::sleep(Duration::from_millis(100));
                connection.write_all(byte)
            }),
            _ => Ok(()),
        }
    }

    fn look_up(&self, request: &Request, honour_range: bool) -> (u16, Vec<String>, Vec<u8>) {
        let path = request.target.split('?').next().unwrap().split_once("/v2/").map_or("", |(_, path)| path);
        let key = path.find("sha256:").map_or(path.replace("/manifests/", ":"), |start| path[start..].into());
        let Some(content) = self.state.lock().objects.get(&key).cloned() else {
            return (404, Vec::new(), br#"{"errors": [{"message": "unknown \u001b[31mobject"}]}"#.into());
        };
        let start =
            request.header("range").strip_prefix("bytes=").and_then(|range| range.strip_suffix('-')?.parse().ok());
        match start.filter(|_| honour_range) {
            Some(start) => {
                let range = format!("Content-Range: bytes {start}-{}/{}", content.len() - 1, content.len());
                (206, vec![range], content[start..].into())
            }
            None => (200, vec![format!("Docker-Content-Digest: {}", digest(&content))], content.to_vec()),
        }
    }
}

/// `None` for anything but plain HTTP, such as the start of a TLS handshake.
fn read_request(connection: &TcpStream) -> io::Result<Option<Request>> {
    let mut source = BufReader::new(connection);
    if !source.fill_buf()?.first().is_some_and(u8::is_ascii_uppercase) {
        return Ok(None);
    }
    let lines: Vec<_> = source.by_ref().lines().map_while(Result::ok).take_while(|line| !line.is_empty()).collect();
    let first: Vec<_> = lines[0].split(' ').collect();
    let headers = lines[1..].iter().filter_map(|line| line.split_once(": "));
    let headers = headers.map(|(name, value)| (name.to_lowercase(), value.into())).collect();
    let mut request = Request { method: first[0].into(), target: first[1].into(), headers, body: String::new() };
    source.take(request.header("content-length").parse().unwrap_or(0)).read_to_string(&mut request.body)?;
    Ok(Some(request))
}
