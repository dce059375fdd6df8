//! Serving gRPC on root-only unix sockets.
//!
//! This drives hyper itself, since tonic's server would answer an expired deadline with `Cancelled`
//! where clients expect to find their own `DeadlineExceeded`.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use futures_util::TryFutureExt;
use hyper::server::conn::http2;
use hyper::service::{Service, service_fn};
use hyper_util::rt::{TokioExecutor, TokioIo};
use hyper_util::service::TowerToHyperService;
use tokio::net::UnixListener;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;

use super::authority;
use super::metrics::Timer;
use crate::error::{Context, Result};
use crate::linux::{files, message};

/// A kubelet has a call or two under way for each pod.
const MAX_CALLS: u32 = 4096;

/// Removes its socket when dropped.
pub struct Listener {
    socket: UnixListener,
    path: PathBuf,
    connections: TaskTracker,
    accepted: AtomicU64,
}

impl Listener {
    /// The folder is already root-only, so nobody can connect before the mode is set.
    pub fn bind(path: PathBuf) -> Result<Self> {
        files::remove_file(&path)?;
        let bind = || {
            let socket = message::with_short_path(&path, |short| UnixListener::bind(short))?;
            fs::set_permissions(&path, Permissions::from_mode(0o600)).map(|()| socket)
        };
        Ok(Self {
            socket: bind().context(|| format!("listen on {}", path.display()))?,
            path,
            connections: TaskTracker::new(),
            accepted: 0.into(),
        })
    }

    pub fn has_clients(&self) -> bool {
        !self.connections.is_empty()
    }

    /// How many clients have ever connected.
    pub fn accepted(&self) -> u64 {
        self.accepted.load(Relaxed)
    }

    /// Removes the socket's file, so that no more clients find it.
    pub fn hide(&self) {
        let _ = fs::remove_file(&self.path);
    }

    pub async fn serve(&self, routes: Routes) {
        let routes = TowerToHyperService::new(routes.prepare());
        let service = service_fn(move |request: hyper::Request<hyper::body::Incoming>| {
            let timer = Timer::start(request.uri().path());
            routes.call(request).inspect_ok(|response| timer.into_iter().for_each(|timer| timer.finish(response)))
        });
        let mut builder = http2::Builder::new(TokioExecutor::new());
        builder.max_concurrent_streams(MAX_CALLS);
        loop {
            match self.socket.accept().await {
                Ok((stream, _)) => {
                    let (input, output) = stream.into_split();
                    let stream = tokio::io::join(authority::forgive(input), output);
                    self.accepted.fetch_add(1, Relaxed);
                    self.connections.spawn(builder.serve_connection(TokioIo::new(stream), service.clone()));
                }
                Err(cause) => {
                    tracing::warn!(socket = %self.path.display(), %cause, "could not accept a connection");
                    tokio::time::sleep(Duration::from_millis(100)).await;
                }
            }
        }
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        self.hide();
    }
}
