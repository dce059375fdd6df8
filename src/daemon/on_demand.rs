//! A daemon that a command starts because none is running, and that leaves once nobody needs it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::Duration;

use tokio::time::{Instant, sleep};

use super::sockets::Listener;
use crate::error::{Context, Result};
use crate::linux::files;
use crate::standalone::Standalone;

/// Files in the run folder, locked by the command that starts such a daemon, by the daemon itself,
/// and by a `hull serve` that waits for it to go.
const STARTING: &str = "starting.lock";
const RUNNING: &str = "on-demand.lock";
const AWAITED: &str = "awaited.lock";
const LOG: &str = "on-demand.log";
/// A client that merely stays connected holds up `hull serve` for no longer than this.
const PATIENCE: Duration = Duration::from_secs(5);
/// It stays this long after its last client, for a script's next command.
const LINGER: Duration = Duration::from_secs(1);
const POLL: Duration = Duration::from_millis(50);

/// Where such a daemon's messages go.
pub fn log_path(run: &Path) -> PathBuf {
    run.join(LOG)
}

/// Whether a file in the run folder is one of these, which are made before the daemon claims it.
pub fn owns(file: &Path) -> bool {
    [STARTING, RUNNING, AWAITED, LOG].iter().any(|name| file.ends_with(name))
}

fn lock(path: &Path) -> Result<File> {
    File::create(path).and_then(|file| file.lock().map(|()| file)).context(|| format!("lock {}", path.display()))
}

pub fn is_locked(path: &Path) -> bool {
    File::open(path).is_ok_and(|file| file.try_lock_shared().is_err())
}

/// Waits for other commands that are starting a daemon, and keeps them waiting while the file is open.
pub fn take_turn(run: &Path) -> Result<File> {
    files::create_private_dir(run)?;
    lock(&run.join(STARTING))
}

/// Shows, for as long as the file is open, that the daemon which holds the folders will leave by itself.
pub fn mark(run: &Path) -> Result<File> {
    files::create_private_dir(run)?;
    lock(&run.join(RUNNING))
}

/// Waits until no such daemon is running.
pub async fn until_gone(run: &Path) -> Result<()> {
    if is_locked(&run.join(RUNNING)) {
        let _waiting = lock(&run.join(AWAITED))?;
        tracing::info!("waiting for a `hull run`, `hull image` or `hull reset` to finish");
        while is_locked(&run.join(RUNNING)) {
            sleep(POLL).await;
        }
    }
    Ok(())
}

/// Returns once no client is left, and no new one can connect.
pub async fn until_unwanted(listener: &Listener, standalone: &Standalone, run: &Path) {
    let mut unawaited_at = Instant::now();
    let mut is_idle = || {
        if !is_locked(&run.join(AWAITED)) {
            unawaited_at = Instant::now();
        }
        standalone.is_idle() && (!listener.has_clients() || unawaited_at.elapsed() > PATIENCE)
    };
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
