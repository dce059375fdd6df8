//! Reaching the daemon.

use std::fs::{self, File};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::{Duration, Instant};

use hyper_util::rt::TokioIo;
use tokio::net::UnixStream;
use tonic::transport::{Channel, Endpoint};
use tonic::{Code, Status};

use crate::bail;
use crate::daemon::machine::ensure_root;
use crate::daemon::{Paths, on_demand};
use crate::error::{Context, Error, Kind, Result};

const POLL: Duration = Duration::from_micros(500);
/// How long a daemon that holds the folders may take to listen.
const START_TIMEOUT: Duration = Duration::from_secs(30);

/// A gRPC channel to a unix socket.
pub async fn channel(socket: &Path) -> Result<Channel> {
    let path = socket.to_owned();
    let connector = tower::service_fn(move |_| {
        let path = path.clone();
        async move { UnixStream::connect(path).await.map(TokioIo::new) }
    });
    let connected = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
    connected.context(|| format!("connect to {}", socket.display()))
}

/// The daemon's own words, and what kind of error they are.
pub fn refusal(status: Status) -> Error {
    let kind = if status.code() == Code::NotFound { Kind::NotFound } else { Kind::Failed };
    match std::error::Error::source(&status) {
        Some(_) => Error::new(kind, "the connection to the daemon was lost"),
        None => Error::new(kind, status.message()),
    }
}

/// A channel to the daemon that is running.
pub async fn running(paths: &Paths) -> Result<Channel> {
    ensure_root()?;
    let remedy = "start `hull serve` (or `systemctl start hull`), or use `hull run`, which needs none";
    channel(&paths.socket()).await.context(|| "no daemon answers").map_err(|error| error.with_remedy(remedy))
}

/// A channel to the daemon, which is started if none is running. It then leaves after its last client.
pub async fn on_demand(paths: &Paths) -> Result<Channel> {
    ensure_root()?;
    let socket = paths.socket();
    if let Ok(channel) = channel(&socket).await {
        return Ok(channel);
    }

    let (log_path, began) = (on_demand::log_path(&paths.run), Instant::now());
    // Commands that start together take turns, so that one starts the daemon and the others find it.
    let _turn = on_demand::take_turn(&paths.run)?;
    let mut daemon: Option<Child> = None;
    loop {
        if let Ok(channel) = channel(&socket).await {
            return Ok(channel);
        }
        match daemon.as_mut().map(Child::try_wait).transpose()? {
            None => daemon = Some(start(paths, File::create(&log_path)?).context(|| "start a daemon")?),
            Some(None) => {}
            // A `hull serve` that is starting holds the folders, and will answer soon.
            Some(Some(_)) if on_demand::is_locked(&paths.run) && began.elapsed() < START_TIMEOUT => {}
            Some(Some(status)) => {
                let log = fs::read_to_string(&log_path).unwrap_or_default();
                bail!(
                    Failed,
                    "{}",
                    log.split_once("error: ")
                        .map_or(format!("the daemon ended with {status}"), |(_, cause)| cause.trim().into())
                );
            }
        }
        // The runtime's timers are too coarse, and nothing else is waiting to run.
        std::thread::sleep(POLL);
    }
}

fn start(paths: &Paths, log: File) -> std::io::Result<Child> {
    let mut command = Command::new(std::env::current_exe()?);
    command.args(["serve", "--on-demand", "--root"]).arg(&paths.root).arg("--run-dir").arg(&paths.run);
    command.args(paths.config.iter().flat_map(|config| ["--config".as_ref(), config.as_os_str()]));
    // In a process group of its own, it does not get the terminal's Ctrl-C.
    command.env_remove("NOTIFY_SOCKET").process_group(0).stdin(Stdio::null()).stdout(Stdio::null()).stderr(log).spawn()
}
