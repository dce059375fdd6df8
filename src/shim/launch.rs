//! A helper at work, as the shim sees it.

use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::bundle::Bundle;
use super::hooks;
use super::protocol::{Report, report};
use super::setup::Reporter;
use crate::error::{Context, Result};
use crate::linux::message;
use crate::linux::process::{self, Child, SingleThreaded};

/// Less than a kubelet's two minutes, so that it hears the cause.
const PATIENCE: Duration = Duration::from_secs(100);
/// Keeps a report, and the status made from it, well within one packet.
pub const MAX_MESSAGE: usize = 4096;

pub struct Launch {
    pub socket: OwnedFd,
    pub deadline: Instant,
    pub helper: Pid,
    /// The process that will execute the program: the helper, until it names another.
    pub pid: Pid,
    /// Its workload is cloned into a pid namespace where another container may take it over, and with it
    /// this socket. Only the helper is then believed about anything but failure.
    pub is_exposed: bool,
    pub failure: Option<String>,
    /// A mount namespace with the `/proc` of the pid namespace that this launch made.
    pub stage: Option<OwnedFd>,
    /// The terminal's master, or a sandbox's network namespace.
    pub handle: Option<OwnedFd>,
}

impl Launch {
    /// Clones a helper that runs `work`, which returns only if it failed or another process carries on.
    pub fn begin(
        threads: SingleThreaded,
        namespaces: CloneFlags,
        cgroup: Option<BorrowedFd>,
        keep: &[BorrowedFd],
        work: impl FnOnce(&Child, Reporter) -> Result<()>,
    ) -> Result<Self> {
        let (socket, theirs) = Self::sockets()?;
        let keep = [keep, &[theirs.as_fd()]].concat();
        let body = |child: &Child| {
            let reporter = Reporter(theirs.as_fd());
            work(child, reporter).inspect_err(|error| reporter.conclude(Err(error.clone()))).map_or(1, |()| 0)
        };
        let helper = threads.spawn(namespaces, cgroup, &keep, body).context(|| "clone a helper")?;
        Ok(Self::of(helper, socket))
    }

    /// The shim's end, which learns who sent each report, and the helper's.
    pub fn sockets() -> Result<(OwnedFd, OwnedFd)> {
        let (ours, theirs) = message::pair()?;
        rustix::io::ioctl_fionbio(&ours, true)?;
        rustix::net::sockopt::set_socket_passcred(&ours, true)?;
        Ok((ours, theirs))
    }

    pub fn of(helper: Pid, socket: OwnedFd) -> Self {
        let deadline = Instant::now() + PATIENCE;
        Self { socket, deadline, helper, pid: helper, is_exposed: false, failure: None, stage: None, handle: None }
    }

    /// Takes the reports that have arrived. Returns whether the launch is over.
    pub fn read_reports(&mut self, hooks: Option<(SingleThreaded, &Bundle)>) -> bool {
        while self.failure.is_none() {
            let (body, mut enclosures) = match message::receive_with_sender::<Report>(&self.socket) {
                Ok(Some((report, enclosures))) => (report.body, enclosures),
                Err(error) if error.kind() == ErrorKind::WouldBlock && Instant::now() < self.deadline => return false,
                Err(error) if error.kind() == ErrorKind::WouldBlock => {
                    self.abort(format!("the set-up took over {PATIENCE:?}; a volume or a hook may be hanging"));
                    break;
                }
                Err(error) if error.kind() == ErrorKind::InvalidData => {
                    self.abort("a report on the set-up was garbled".into());
                    break;
                }
                Ok(None) | Err(_) => break,
            };
            let is_believed = !self.is_exposed || (enclosures.sender == Some(self.helper) && self.pid == self.helper);
            match (body, hooks) {
                (Some(report::Body::Failed(cause)), _) => {
                    self.abort(cause[..cause.floor_char_boundary(MAX_MESSAGE)].into())
                }
                _ if !is_believed => self.abort("a process in the pod interfered with the set-up".into()),
                (Some(report::Body::Pid(pid)), _) => self.pid = Pid::from_raw(pid.max(0)).unwrap_or(self.pid),
                (Some(report::Body::Stage(_)), _) => self.stage = enclosures.descriptors.pop(),
                (Some(report::Body::Terminal(_) | report::Body::Network(_)), _) => {
                    self.handle = enclosures.descriptors.pop()
                }
                (Some(report::Body::RunHooks(_)), Some((threads, bundle))) => self.run_hooks(threads, bundle),
                _ => {}
            }
        }
        true
    }

    /// A child in the host's namespaces runs them, and answers the waiting helper itself.
    fn run_hooks(&mut self, threads: SingleThreaded, bundle: &Bundle) {
        let (socket, pid) = (self.socket.as_fd(), self.pid.as_raw_pid());
        let spawned = threads.spawn(CloneFlags::empty(), None, &[socket], |_| {
            let run = || hooks::run(hooks::Moment::CreateRuntime, &bundle.spec()?, bundle, pid);
            Reporter(socket).conclude(run());
            0
        });
        if let Err(cause) = spawned {
            self.abort(format!("clone a process for hooks: {cause}"));
        }
    }

    /// Fails the launch at the next look at it.
    pub fn abort(&mut self, cause: String) {
        self.failure.get_or_insert(cause);
        self.deadline = Instant::now();
    }

    /// Kills those of its processes that `is_reaped` does not name; a reaped number may be anybody's.
    pub fn kill(&self, is_reaped: impl Fn(Pid) -> bool) {
        for pid in [self.helper, self.pid].into_iter().filter(|pid| !is_reaped(*pid)) {
            let _ = process::send_signal(pid, libc::SIGKILL);
        }
    }
}
