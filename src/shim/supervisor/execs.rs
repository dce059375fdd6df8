//! Execs, from the shim's side. Their streams go straight to the daemon.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::{Purpose, Supervisor};
use crate::error;
use crate::error::Result;
use crate::linux::cgroup;
use crate::shim::descendants::kill_family;
use crate::shim::launch::Launch;
use crate::shim::link::Ticket;
use crate::shim::protocol::{self, event};
use crate::shim::setup::{self, Helper, Stdio};

pub(super) struct Exec {
    pub pid: Pid,
    pub ticket: Ticket,
    pub container: String,
}

impl Supervisor<'_> {
    pub(super) fn launch_exec(
        &mut self,
        ticket: Ticket,
        exec: &protocol::Exec,
        descriptors: Vec<OwnedFd>,
    ) -> Result<()> {
        let (container, process) = self.running(&exec.id)?;
        let mut descriptors = descriptors.into_iter();
        let command = descriptors.next().ok_or_else(|| error!(Failed, "the request has no command"))?;
        let pipes = [exec.stdin, exec.stdout, exec.stderr].map(|wanted| wanted.then(|| descriptors.next()).flatten());
        let stdio = Stdio { pipes, tty: exec.tty };
        let pidfd = process.pidfd()?;
        let mut keep = self.tools();
        keep.extend(stdio.descriptors().chain([command.as_fd(), pidfd.as_fd()]));
        let order = setup::exec::Order { bundle: &container.bundle, command: command.as_fd(), stdio: &stdio };

        let begin = |unified: Option<BorrowedFd>| {
            Launch::begin(self.threads, CloneFlags::empty(), unified, &keep, |child, reporter| {
                match &container.runtime {
                    Some(runtime) => setup::outside::exec(reporter, runtime, &exec.id, &order),
                    None => {
                        let helper = Helper { child, reporter, toolkit: self.toolkit, is_init: false };
                        setup::exec::run(&helper, &order, &container.cgroup, pidfd.as_fd())
                    }
                }
            })
        };
        let launch = match container.cgroup.open_unified()?.filter(|_| container.runtime.is_none()) {
            // A container that manages its own subtree, as systemd does, leaves no room at its top.
            Some(unified) => begin(Some(unified.as_fd())).or_else(|error| {
                let inner = cgroup::unified_cgroup_of(process.pid, &container.cgroup).ok_or(error)?;
                begin(Some(inner.as_fd()))
            }),
            None => begin(None),
        }?;
        let launch = Launch { is_exposed: container.runtime.is_none(), ..launch };
        self.launches.push((Purpose::Exec(exec.id.clone()), ticket, launch));
        Ok(())
    }

    pub(super) fn kill_execs(&mut self, is_chosen: impl Fn(Ticket) -> bool) {
        for exec in self.execs.iter().filter(|exec| is_chosen(exec.ticket)) {
            if let Some(container) = self.containers.get(&exec.container) {
                kill_family(exec.pid, &container.cgroup);
            }
        }
        for (purpose, ticket, launch) in &mut self.launches {
            if matches!(purpose, Purpose::Exec(_)) && is_chosen(*ticket) {
                launch.abort("the exec was cancelled".into());
            }
        }
    }

    pub(super) fn exec_ended(&mut self, pid: Pid, code: i32) -> bool {
        let Some(index) = self.execs.iter().position(|exec| exec.pid == pid) else { return false };
        let exec = self.execs.swap_remove(index);
        self.link.answer(exec.ticket, event::Body::ExecExited(code), None);
        true
    }
}
