//! A daemon that a command starts because none is running, and that leaves once nobody needs it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::sockets::Listener;
use crate::error::{Context, Result};
use crate::linux::files;
use crate::standalone::Standalone;

/// It stays this long after its last client, for a script's next command.
const LINGER: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);

/// Where such a daemon's messages go.
pub fn log_path(run: &Path) -> PathBuf {
    run.join("on-demand.log")
}

fn marker_path(run: &Path) -> PathBuf {
    run.join("on-demand.lock")
}

/// Shows, for as long as the file is open, that the daemon which holds the folders will leave by itself.
pub fn mark(run: &Path) -> Result<File> {
    files::create_private_dir(run)?;
    let path = marker_path(run);
    File::create(&path).and_then(|marker| marker.lock().map(|()| marker)).context(|| format!("lock {}", path.display()))
}

/// Waits until no such daemon is running.
pub async fn until_gone(run: &Path) {
    let is_running = || File::open(marker_path(run)).is_ok_and(|marker| marker.try_lock_shared().is_err());
    if is_running() {
        tracing::info!("waiting for the daemon of a `hull run` or `hull image` to finish");
    }
    while is_running() {
        sleep(POLL).await;
    }
}

/// Returns once no client is left, and no new one can connect.
pub async fn until_unwanted(listener: &Listener, standalone: &Standalone) {
    let is_idle = || !listener.has_clients() && standalone.is_idle();
    let (mut quiet_since, mut seen) = (Instant::now(), 0);
    while quiet_since.elapsed() < LINGER {
        sleep(POLL).await;
        if std::mem::replace(&mut seen, listener.accepted()) != seen || !is_idle() {
            quiet_since = Instant::now();
        }
    }
    listener.hide();
    // A client that connected just before is still served.
    while {
        sleep(POLL).await;
        !is_idle()
    } {}
}
