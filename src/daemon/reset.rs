//! `hull reset`: takes the daemon's place, and removes all that hull made.
//!
//! ```text
//! end the daemon ─► pods ─► objects ─► bridge and rules ─► files
//! ```
//! Records go last, so a reset that is cut short or fails can be run again.

use std::os::unix::net::UnixStream;
use std::time::Duration;

use procfs::process::{FDTarget, Process};
use rustix::event::PollFlags;
use rustix::process::{PidfdFlags, Signal, pidfd_open, pidfd_send_signal};

use super::folders::{ROOT, RUN};
use super::{Config, Paths, on_demand, open_runtime};
use crate::error::{Context, Result};
use crate::linux::{files, readiness};
use crate::network::Forwarding;
use crate::{bail, ensure, standalone};

/// How long the daemon gets to act on each signal.
const EXIT_PATIENCE: Duration = Duration::from_secs(10);

/// What a reset did that its user should hear of.
pub struct Summary {
    pub ended_daemon: bool,
    pub pods: usize,
    pub images: usize,
    /// The claims that were kept, as `namespace/name`.
    pub kept_claims: Vec<String>,
    pub forwarding: Forwarding,
}

pub fn reset(paths: &Paths, with_claims: bool) -> Result<Summary> {
    let config = Config::load(paths.config.as_deref())?;
    ROOT.ensure_ours(&paths.root)?;
    RUN.ensure_ours(&paths.run)?;
    ROOT.parts(&paths.root).try_for_each(|part| files::ensure_own_tree(&part))?;
    // Pods have mounts there.
    RUN.parts(&paths.run).try_for_each(|part| files::ensure_no_symlink(&part))?;

    // With these held, commands wait to start a daemon, and so does a `hull serve` that systemd restarts.
    let _turn = on_demand::take_turn(&paths.run)?;
    let ended_daemon = end_daemon(paths)?;
    let _marker = on_demand::mark(&paths.run)?;
    let outcome = remove_all(paths, config, with_claims, ended_daemon);
    for file in files::list(&paths.run)?.iter().filter(|file| on_demand::owns(file)) {
        files::remove_file(file)?;
    }
    outcome
}

fn remove_all(paths: &Paths, config: Config, with_claims: bool, ended_daemon: bool) -> Result<Summary> {
    let ((root, _root_lock), (run, _run_lock)) = (ROOT.claim(&paths.root)?, RUN.claim(&paths.run)?);
    let objects = standalone::Reset::prepare(&root, with_claims)?;
    let tasks = super::async_runtime().enable_all().build()?;
    let removed = tasks.block_on(async {
        let runtime = open_runtime(&root, &run, &config).await?;
        let (pods, images) = (runtime.remove_everything().await?, runtime.images().list().len());
        let kept_claims = objects.finish()?;
        let forwarding = runtime.network().built_in().dismantle().await?;
        Ok(Summary { ended_daemon, pods, images, kept_claims, forwarding })
    });
    // Background work must be over before its files go.
    tasks.shutdown_timeout(EXIT_PATIENCE);
    if removed.is_ok() {
        RUN.clear(&run)?;
        ROOT.clear(&root)?;
    }
    removed
}

/// Ends the daemon that listens in the run folder, and says whether there was one.
fn end_daemon(paths: &Paths) -> Result<bool> {
    let Ok(socket) = UnixStream::connect(paths.socket()) else { return Ok(false) };
    let find = || -> Result<_> {
        let pid = rustix::net::sockopt::socket_peercred(&socket)?.pid;
        let daemon = pidfd_open(pid, PidfdFlags::empty())?;
        let root = files::if_present(paths.root.canonicalize())?;
        let mut open = Process::new(pid.as_raw_pid())?.fd()?.flatten();
        let has_root = open.any(|file| matches!(file.target, FDTarget::Path(path) if Some(&path) == root.as_ref()));
        ensure!(has_root, Precondition, "it does not use {}; give the --root that it was given", paths.root.display());
        Ok(daemon)
    };
    let context = || format!("end the daemon at {}", paths.socket().display());
    let daemon = find().context(context)?;
    for signal in [Signal::TERM, Signal::KILL] {
        // One that has just left cannot be signalled, and shows as ended below.
        let _ = pidfd_send_signal(&daemon, signal);
        if readiness::wait(&daemon, PollFlags::IN, EXIT_PATIENCE)? {
            return Ok(true);
        }
    }
    bail!(Timeout, "{}: it outlasts SIGKILL; look for a disk that hangs", context())
}
