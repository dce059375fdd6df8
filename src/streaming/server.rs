//! The loopback HTTP server, and the single-use tokens that are its only way in.

use std::collections::HashMap;
use std::convert::Infallible;
use std::future::ready;
use std::net::SocketAddr;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::future::BoxFuture;
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::service_fn;
use hyper::{Method, Request, Response, StatusCode};
use hyper_util::rt::TokioIo;
use parking_lot::Mutex;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::Semaphore;
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::command::Command;
use super::port_forward::{Dial, PortForward};
use super::upgrade::{self, Job};
use crate::error::{Context, Result, if_port_taken};
use crate::linux::random;
use crate::runtime::{Session, Streams};
use crate::{ensure, proto};

const TOKEN_LIFE: Duration = Duration::from_secs(60);
const MAX_TOKENS: usize = 1000;
/// Each takes two of a WebSocket's channel numbers.
const MAX_PORTS: usize = 127;
/// Any local user can connect, so connections that have shown no token are few and short-lived.
const MAX_HANDSHAKES: usize = 512;
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_REQUEST: usize = 64 << 10;

pub struct Server {
    address: SocketAddr,
    /// By the URL's path, with the time at which each expires.
    jobs: Mutex<HashMap<String, (Job, Instant)>>,
}

impl Server {
    /// Starts serving. The streams are neither encrypted nor authenticated beyond their token, so
    /// only a loopback address will do.
    pub async fn bind(address: SocketAddr) -> Result<Arc<Self>> {
        ensure!(address.ip().is_loopback(), Invalid, "the streaming address {address} is not a loopback address");
        let listener = TcpListener::bind(address).await.map_err(if_port_taken("change streaming.address"));
        let listener = listener.context(|| format!("listen for streams on {address}"))?;
        let server = Arc::new(Self { address: listener.local_addr()?, jobs: Mutex::default() });
        tokio::spawn(server.clone().accept(listener));
        Ok(server)
    }

    /// The URL of an `exec` or an `attach`. `start` is polled once the client's streams are there.
    pub fn command_url(
        &self,
        verb: &'static str,
        streams: Streams,
        start: BoxFuture<'static, Result<Session>>,
    ) -> Result<String> {
        ensure!(streams.stdin || streams.stdout || streams.stderr, Invalid, "{verb} needs stdin, stdout or stderr");
        ensure!(!(streams.tty && streams.stderr), Invalid, "{verb} with a terminal has no separate stderr");
        self.offer(verb, Job::Command(Command { streams, start }))
    }

    pub fn port_forward_url(&self, ports: Vec<i32>, dial: Dial) -> Result<String> {
        ensure!(ports.len() <= MAX_PORTS, Invalid, "more than {MAX_PORTS} ports to forward");
        let ports = ports.into_iter().map(proto::port).collect::<Result<_>>()?;
        self.offer("portforward", Job::PortForward(PortForward { ports, dial }))
    }

    fn offer(&self, verb: &str, job: Job) -> Result<String> {
        let (path, now) = (format!("/{verb}/{}", hex::encode(random::<16>())), Instant::now());
        let mut jobs = self.jobs.lock();
        jobs.retain(|_, (_, expires)| now < *expires);
        ensure!(jobs.len() < MAX_TOKENS, Precondition, "{MAX_TOKENS} streams are already waiting for their clients");
        jobs.insert(path.clone(), (job, now + TOKEN_LIFE));
        Ok(format!("http://{}{path}", self.address))
    }

    async fn accept(self: Arc<Self>, listener: TcpListener) {
        let handshakes = Arc::new(Semaphore::new(MAX_HANDSHAKES));
        while let Ok(permit) = handshakes.clone().acquire_owned().await {
            match listener.accept().await {
                Ok((socket, _)) => {
                    let server = self.clone();
                    tokio::spawn(async move {
                        drop(timeout(HANDSHAKE_TIMEOUT, server.handshake(socket)).await);
                        drop(permit);
                    });
                }
                Err(cause) => {
                    warn!("accept a stream: {cause}");
                    sleep(Duration::from_secs(1)).await;
                }
            }
        }
    }

    async fn handshake(&self, socket: TcpStream) -> Result<()> {
        socket.set_nodelay(true)?;
        let service = service_fn(|request| ready(Ok::<_, Infallible>(self.answer(request))));
        let connection =
            http1::Builder::new().max_buf_size(MAX_REQUEST).serve_connection(TokioIo::new(socket), service);
        Ok(connection.with_upgrades().await?)
    }

    fn answer(&self, request: Request<Incoming>) -> Response<String> {
        if ![Method::GET, Method::POST].contains(request.method()) {
            return refusal(StatusCode::METHOD_NOT_ALLOWED, "use GET or POST");
        }
        let job = self.jobs.lock().remove(request.uri().path()).filter(|(_, expires)| Instant::now() < *expires);
        let Some((job, _)) = job else {
            return refusal(StatusCode::NOT_FOUND, "the token is unknown, used or expired");
        };
        upgrade::accept(request, job).unwrap_or_else(|error| refusal(StatusCode::BAD_REQUEST, &error.to_string()))
    }
}

fn refusal(status: StatusCode, reason: &str) -> Response<String> {
    let mut response = Response::new(format!("{reason}\n"));
    *response.status_mut() = status;
    response
}
