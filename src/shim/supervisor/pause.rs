//! The pause process, from the shim's side.

use std::os::fd::AsFd;

use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::{Purpose, Running, Supervisor};
use crate::ensure;
use crate::error::Result;
use crate::linux::cgroup::Cgroup;
use crate::shim::launch::Launch;
use crate::shim::link::Ticket;
use crate::shim::protocol::{CreateSandbox, PidMode, event};
use crate::shim::setup::{self, Helper};

impl Supervisor<'_> {
    pub(super) fn launch_pause(&mut self, ticket: Ticket, sandbox: &CreateSandbox) -> Result<()> {
        ensure!(self.pause.is_none() && self.launches.is_empty() && !self.ending, Failed, "the sandbox already exists");
        let cgroup =
            Some(&sandbox.cgroup).filter(|path| !path.is_empty()).map(|path| Cgroup::parse(path)).transpose()?;
        let unified = cgroup.as_ref().map(Cgroup::open_unified).transpose()?.flatten();
        // A user namespace must come first, to own the pid namespace.
        let is_init = sandbox.pid() != PidMode::Host && sandbox.uids.is_none();
        let namespaces = if is_init { CloneFlags::CLONE_NEWPID } else { CloneFlags::empty() };
        let keep = [self.tools(), vec![self.toolkit.pause.as_fd()]].concat();
        let launch =
            Launch::begin(self.threads, namespaces, unified.as_ref().map(AsFd::as_fd), &keep, |child, reporter| {
                setup::pause::run(&Helper { child, reporter, toolkit: self.toolkit, is_init }, sandbox, cgroup.as_ref())
            })?;
        self.launches.push((Purpose::Pause, ticket, launch));
        Ok(())
    }

    pub(super) fn pause_launched(&mut self, pause: Option<Running>) {
        self.ending |= pause.is_none();
        self.pause = pause;
    }

    pub(super) fn pause_ended(&mut self, pid: Pid) -> bool {
        let ended = self.pause.take_if(|pause| pause.pid == pid).is_some();
        if ended {
            self.ending = true;
            self.link.announce(event::Body::PauseExited(true));
        }
        ended
    }
}
