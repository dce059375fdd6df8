//! Containers, from the shim's side.
//!
//! ```text
//! launching ─► running ─► draining ─► reported and forgotten
//!     └──────── start failed ───────────┘
//! ```

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use nix::sched::CloneFlags;
use rustix::process::Pid;

use super::{Purpose, Running, Supervisor};
use crate::error::{Context, Result};
use crate::linux::cgroup::Cgroup;
use crate::linux::files::pipe_if;
use crate::linux::{now, process, terminal};
use crate::shim::START_FAILED;
use crate::shim::bundle::Bundle;
use crate::shim::launch::Launch;
use crate::shim::link::{Link, Ticket};
use crate::shim::output::{self, Ends};
use crate::shim::protocol::{Ending, PidMode, Start, Status, event};
use crate::shim::setup::{self, Helper, Stdio};
use crate::{ensure, error};

/// How long an exit's report waits for the last output to reach a slow log.
const DRAIN_PATIENCE: Duration = Duration::from_secs(2);
const KILLED: i32 = 128 + libc::SIGKILL;

pub(super) struct Container {
    pub bundle: Bundle,
    pub cgroup: Cgroup,
    pub runtime: Option<PathBuf>,
    pub process: Option<Running>,
    status: Status,
    /// Held until the output process takes them.
    ends: Option<Ends>,
    /// A writing end of its output. It keeps the output process alive for as long as the container is,
    /// even if that closes its streams, as systemd does its console.
    lifeline: Option<OwnedFd>,
    output: Option<Pid>,
    /// The OOM count when we killed the container. Those kills did not end it.
    survived_oom_kills: u64,
    ended: Option<Instant>,
}

impl Container {
    pub fn drain_deadline(&self) -> Option<Instant> {
        Some(self.ended? + DRAIN_PATIENCE)
    }

    fn kill(&mut self) {
        let Some(process) = &self.process else { return };
        // One that the OOM killer has already struck keeps that verdict.
        let is_dying = || {
            let status = procfs::process::Process::new(process.pid.as_raw_pid()).and_then(|process| process.stat());
            status.is_ok_and(|stat| {
                stat.state == 'Z' || stat.signal & (1 << (libc::SIGKILL - 1)) != 0 || stat.flags & 4 != 0
            })
        };
        if let Some(kills) = self.cgroup.oom_kills().filter(|kills| *kills > 0 && !is_dying()) {
            self.survived_oom_kills = kills;
        }
        let _ = process::send_signal(process.pid, libc::SIGKILL);
    }

    /// Records the ending, and kills whatever the main process left behind.
    fn end(&mut self, ending: Ending, exit_code: i32) {
        self.status.set_ending(ending);
        (self.status.exit_code, self.status.finished_at) = (exit_code, now());
        (self.process, self.ends, self.lifeline, self.ended) = (None, None, None, Some(Instant::now()));
        let _ = self.cgroup.kill();
    }

    /// Returns whether the status reached its file. The daemon that is connected hears either way.
    fn publish(&self, link: &mut Link) -> bool {
        let is_written = self.bundle.write_status(&self.status).is_ok();
        link.announce(event::Body::Status(self.status.clone()));
        is_written
    }

    fn was_oom_killed(&self) -> bool {
        self.cgroup.oom_kills().is_some_and(|kills| kills > self.survived_oom_kills)
    }
}

impl Supervisor<'_> {
    pub(super) fn start_container(&mut self, ticket: Ticket, start: Start, descriptors: Vec<OwnedFd>) -> Result<()> {
        let bundle = Bundle::from_bytes(&start.bundle);
        let is_known =
            self.containers.contains_key(&start.id) || self.unwritten.iter().any(|status| status.id == start.id);
        ensure!(!is_known && bundle.status().is_none(), Failed, "the container was already started");
        let mut container = Container {
            bundle,
            cgroup: Cgroup::parse(&start.cgroup)?,
            runtime: (!start.runtime.is_empty()).then(|| OsStr::from_bytes(&start.runtime).into()),
            process: None,
            status: Status { id: start.id.clone(), ..Status::default() },
            ends: None,
            lifeline: None,
            output: None,
            survived_oom_kills: 0,
            ended: None,
        };
        let (ends, stdio) = plumb(&start, descriptors)?;
        container.ends = Some(ends);
        container.lifeline = stdio.pipes[1].as_ref().map(OwnedFd::try_clone).transpose()?;
        let launch = self.launch_container(&container, &start, stdio)?;
        self.launches.push((Purpose::Container(start.id.clone()), ticket, launch));
        self.containers.insert(start.id, container);
        Ok(())
    }

    fn launch_container(&self, container: &Container, start: &Start, stdio: Stdio) -> Result<Launch> {
        let pause =
            self.pause.as_ref().filter(|_| !self.ending).ok_or_else(|| error!(Failed, "the sandbox has stopped"))?;
        let mut keep = self.tools();
        keep.extend(stdio.descriptors());
        let sharer = match (start.pid(), start.pid_target.as_str()) {
            (PidMode::Host | PidMode::Own, _) => None,
            (PidMode::Shared, "") => Some(pause),
            (PidMode::Shared, target) => Some(self.running(target).context(|| "join the target's pid namespace")?.1),
        };
        if let Some(runtime) = &container.runtime {
            return Launch::begin(self.threads, CloneFlags::empty(), None, &keep, |_, reporter| {
                setup::outside::start(reporter, runtime, &container.bundle, &start.id, &stdio)
            });
        }
        let (pod, sharer_pidfd) = (pause.pidfd()?, sharer.map(Running::pidfd).transpose()?);
        let shared_pids = match (&sharer_pidfd, sharer.and_then(|sharer| sharer.stage.as_ref())) {
            (Some(process), Some(stage)) => {
                Some(setup::container::SharedPids { process: process.as_fd(), stage: stage.as_fd() })
            }
            (Some(_), None) => crate::bail!(Failed, "the pid namespace to join is not open to others"),
            (None, _) => None,
        };
        keep.push(pod.as_fd());
        keep.extend(shared_pids.iter().flat_map(|shared| [shared.process, shared.stage]));

        let is_init = start.pid() == PidMode::Own && !start.enter_late;
        let namespaces = if is_init { CloneFlags::CLONE_NEWPID } else { CloneFlags::empty() };
        let unified = container.cgroup.open_unified()?;
        let order = setup::container::Order {
            bundle: &container.bundle,
            cgroup: &container.cgroup,
            pod: pod.as_fd(),
            own_pids: start.pid() == PidMode::Own,
            shared_pids,
            stdio: &stdio,
        };
        let launch =
            Launch::begin(self.threads, namespaces, unified.as_ref().map(AsFd::as_fd), &keep, |child, reporter| {
                setup::container::run(&Helper { child, reporter, toolkit: self.toolkit, is_init }, &order)
            })?;
        Ok(Launch { is_exposed: start.pid() != PidMode::Own, ..launch })
    }

    /// Tells a new daemon what the status files may lack. Returns the containers that are being started.
    pub(super) fn repeat_statuses(&mut self) -> Vec<String> {
        let running =
            self.containers.values().filter(|container| container.process.is_some()).map(|container| &container.status);
        for status in running.chain(&self.unwritten) {
            self.link.announce(event::Body::Status(status.clone()));
        }
        self.containers.iter().filter(|(_, container)| container.process.is_none()).map(|(id, _)| id.clone()).collect()
    }

    pub(super) fn running(&self, id: &str) -> Result<(&Container, &Running)> {
        let found = self.containers.get(id).and_then(|container| Some((container, container.process.as_ref()?)));
        found.ok_or_else(|| error!(Failed, "container {id} is not running"))
    }

    pub(super) fn container_launched(&mut self, id: &str, outcome: Result<Running, String>, terminal: Option<OwnedFd>) {
        let Some(container) = self.containers.get_mut(id) else { return };
        let started = outcome.and_then(|process| {
            if let Some(master) = &terminal {
                container.lifeline = terminal::slave_of(master).ok();
            }
            let output =
                container.ends.take().map(|ends| output::spawn(self.threads, &container.bundle, ends, terminal));
            container.output = output.transpose().map_err(|cause| format!("start the output process: {cause}"))?;
            Ok(process)
        });
        match started {
            Ok(process) => {
                (container.status.pid, container.status.started_at) = (process.pid.as_raw_pid(), now());
                container.process = Some(process);
                container.publish(&mut self.link);
            }
            Err(cause) => {
                let hint = if container.was_oom_killed() { " (the memory limit is too low to start)" } else { "" };
                container.status.message = format!("{cause}{hint}");
                container.end(Ending::StartFailed, START_FAILED);
                self.report_ended_containers();
            }
        }
    }

    pub(super) fn signal_container(&mut self, id: &str, signal: i32) {
        let Some(container) = self.containers.get_mut(id) else { return };
        match &container.process {
            Some(_) if signal == libc::SIGKILL => container.kill(),
            Some(process) => drop(process::send_signal(process.pid, signal)),
            None => {
                let is_ours = |purpose: &Purpose| matches!(purpose, Purpose::Container(launched) if launched == id);
                for (_, _, launch) in self.launches.iter_mut().filter(|(purpose, ..)| is_ours(purpose)) {
                    launch.abort("the container was stopped while it started".into());
                }
            }
        }
    }

    /// Takes the exit of a container's main process or output process, if `pid` is one.
    pub(super) fn container_process_ended(&mut self, pid: Pid, code: i32) -> bool {
        for container in self.containers.values_mut() {
            if container.process.as_ref().is_some_and(|process| process.pid == pid) {
                let is_oom = code == KILLED && container.was_oom_killed();
                container.end(if is_oom { Ending::OomKilled } else { Ending::Exited }, code);
                return true;
            }
            if container.output.take_if(|output| *output == pid).is_some() {
                match code {
                    0 => {}
                    output::LOST_LINES => {
                        container.status.message = "some output could not be written to the log".into()
                    }
                    // Running on would lose every line in silence.
                    _ => {
                        container.status.message = format!("its output process ended with code {code}");
                        container.kill();
                    }
                }
                return true;
            }
        }
        false
    }

    /// Reports each ended container whose output is in its log, or has had its time.
    pub(super) fn report_ended_containers(&mut self) {
        self.containers.retain(|_, container| {
            let is_over =
                container.drain_deadline().is_some_and(|at| container.output.is_none() || at <= Instant::now());
            if is_over && !container.publish(&mut self.link) {
                self.unwritten.push(container.status.clone());
            }
            !is_over
        });
    }
}

/// Makes the pipes: the output process's ends, and the container's.
fn plumb(start: &Start, descriptors: Vec<OwnedFd>) -> Result<(Ends, Stdio)> {
    let mut descriptors = descriptors.into_iter();
    let listener = descriptors.next().ok_or_else(|| error!(Failed, "the request has no output socket"))?;
    let (stdin, input) = pipe_if(start.stdin && !start.tty)?;
    let ((out, stdout), (err, stderr)) = (pipe_if(!start.tty)?, pipe_if(!start.tty)?);
    let ends = Ends { listener, log: descriptors.next(), input, input_once: start.stdin_once, outputs: [out, err] };
    Ok((ends, Stdio { pipes: [stdin, stdout, stderr], tty: start.tty }))
}
