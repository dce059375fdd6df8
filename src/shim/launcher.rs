//! The small process that shims are forked from.
//!
//! It is hull executed afresh from an unwritable view, so shims share its relocated pages, carry
//! none of the daemon's memory, and lead no container back to the real executable.

use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, Stdio};

use nix::sched::{CloneFlags, setns, unshare};
use nix::sys::signal::Signal;
use rustix::fs::Mode;
use rustix::mount::{MountPropagationFlags, mount_change};

use super::protocol::Done;
use super::supervisor;
use crate::error::{Context, Result};
use crate::linux::confined::descriptor_path;
use crate::linux::mount::{Depth, INERT, Mount, READ_ONLY};
use crate::linux::private_proc::PrivateProc;
use crate::linux::process::{self, SingleThreaded};
use crate::linux::{cgroup, credentials, executable, limits, message};

/// The program name under which `main` must call [`run`].
pub const NAME: &str = "hull-shim";
/// Shims should be the OOM killer's last choice: a pod's exit codes and logs go with one.
const OOM_SCORE: i32 = -999;

/// The daemon's handle. The launcher exits when this is dropped or the daemon dies.
pub struct Launcher {
    socket: OwnedFd,
    process: Child,
}

impl Launcher {
    pub fn start() -> Result<Self> {
        let program = executable::unwritable_self().context(|| "make an unwritable view of hull")?;
        let (socket, theirs) = message::pair()?;
        let mut command = Command::new(descriptor_path(&program));
        command.arg0(NAME).env_clear().current_dir("/").stdin(theirs).stdout(Stdio::null()).stderr(Stdio::null());
        let process = command.spawn().context(|| "start the shim launcher")?;
        drop(command);
        match message::receive::<super::protocol::Report>(&socket)?.map(|(report, _)| report.body) {
            Some(None) => Ok(Self { socket, process }),
            Some(Some(super::protocol::report::Body::Failed(cause))) => crate::bail!(Failed, "prepare shims: {cause}"),
            _ => crate::bail!(Failed, "the shim launcher ended at once"),
        }
    }

    pub fn pid(&self) -> i32 {
        self.process.id() as i32
    }

    pub fn is_alive(&mut self) -> bool {
        matches!(self.process.try_wait(), Ok(None))
    }

    /// Has a shim forked that serves `listener`. If that fails, connections to it are reset.
    pub fn launch(&self, listener: OwnedFd) -> Result<()> {
        message::send(&self.socket, &Done {}, &[listener.as_fd()]).context(|| "ask the launcher for a shim")
    }
}

/// What every shim inherits.
pub(super) struct Toolkit {
    pub proc: PrivateProc,
    /// A mount namespace with only the empty folders [`BLANK_PROC`] and [`BLANK_ROOT`]. Helpers work
    /// in a copy of it, so a start costs the same however many mounts the host has.
    pub blank: OwnedFd,
    pub pause: OwnedFd,
}

pub(super) const BLANK_PROC: &str = "/proc";
pub(super) const BLANK_ROOT: &str = "/root";

/// The launcher's `main`. Its standard input is the daemon's socket.
pub fn run() -> Result<()> {
    let daemon = rustix::stdio::stdin();
    let prepared = prepare();
    super::setup::Reporter(daemon).conclude(prepared.as_ref().map(drop).map_err(Clone::clone));
    let (threads, toolkit) = prepared?;
    while let Some((Done {}, descriptors)) = message::receive(daemon)? {
        for listener in descriptors {
            let keep = [listener.as_fd(), toolkit.proc.as_fd(), toolkit.blank.as_fd(), toolkit.pause.as_fd()];
            // The daemon learns of a failure from the reset connection.
            let _ = threads.spawn(CloneFlags::empty(), None, &keep, |child| {
                i32::from(supervisor::run(child.threads(), &toolkit, listener.as_fd()).is_err())
            });
        }
    }
    Ok(())
}

fn prepare() -> Result<(SingleThreaded, Toolkit)> {
    let threads = SingleThreaded::check()?;
    nix::sys::prctl::set_name(c"hull-shim")?;
    rustix::process::setsid()?;
    rustix::process::umask(Mode::empty());
    process::set_ignored(Signal::SIGCHLD, true)?;
    credentials::forbid_inspection()?;
    let proc = PrivateProc::new()?;
    proc.write("self/oom_score_adj", &OOM_SCORE.max(limits::lowest_oom_score()).to_string())?;
    // Found here, so that shims share the result.
    cgroup::layout();
    let pause = executable::pause().context(|| "load the pause program")?;
    let blank = make_blank_namespace(&proc).context(|| "make an empty mount namespace")?;
    Ok((threads, Toolkit { proc, blank, pause }))
}

fn make_blank_namespace(proc: &PrivateProc) -> Result<OwnedFd> {
    let host = proc.namespace("mnt")?;
    unshare(CloneFlags::CLONE_NEWNS)?;
    mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)?;
    let root = Mount::new("tmpfs", &["mode=555"], INERT)?;
    root.attach_path(Path::new("/proc"))?;
    root.become_root()?;
    for folder in [BLANK_PROC, BLANK_ROOT] {
        rustix::fs::mkdir(folder, Mode::from(0o555))?;
    }
    root.restrict(READ_ONLY, Depth::Top)?;
    let blank = proc.namespace("mnt")?;
    setns(host, CloneFlags::CLONE_NEWNS)?;
    Ok(blank)
}
