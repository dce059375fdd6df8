//! The shim's loop: one `poll` over signals, the daemon and the helpers at work.

mod containers;
mod execs;
mod pause;

use std::collections::BTreeMap;
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::time::Instant;

use nix::sys::signal::{SigSet, Signal};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use self::containers::Container;
use self::execs::Exec;
use super::launch::Launch;
use super::launcher::Toolkit;
use super::link::{Link, Ticket};
use super::protocol::{Greeting, Request, Status, event, request};
use crate::error::Result;
use crate::linux::message;
use crate::linux::process::{self, SingleThreaded};

/// A child that has executed its program and has not been reaped, so its number is still its own.
struct Running {
    pid: Pid,
    /// See [`Launch::stage`].
    stage: Option<OwnedFd>,
}

impl Running {
    fn pidfd(&self) -> Result<OwnedFd> {
        Ok(pidfd_open(self.pid, PidfdFlags::empty())?)
    }
}

/// What a launch is for.
enum Purpose {
    Pause,
    Container(String),
    Exec(String),
}

struct Supervisor<'a> {
    threads: SingleThreaded,
    toolkit: &'a Toolkit,
    link: Link,
    pause: Option<Running>,
    /// No new container starts, and the shim exits once the rest are gone.
    ending: bool,
    containers: BTreeMap<String, Container>,
    /// Endings that could not be written to their files, as when the run folder is full.
    unwritten: Vec<Status>,
    execs: Vec<Exec>,
    launches: Vec<(Purpose, Ticket, Launch)>,
    /// Exits reaped while launches are under way: a program can end before its number is reported.
    unclaimed: Vec<(Pid, i32)>,
}

/// The shim's `main`.
pub fn run(threads: SingleThreaded, toolkit: &Toolkit, listener: BorrowedFd) -> Result<()> {
    // Standard input is the launcher's socket, which must close when the launcher does.
    rustix::stdio::dup2_stdin(rustix::stdio::stdout())?;
    rustix::process::setsid()?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid()))?;
    process::set_ignored(Signal::SIGCHLD, false)?;
    // At a machine's shutdown the shim outlasts its containers, to keep their last lines and codes.
    process::set_ignored(Signal::SIGTERM, true)?;
    let children = SigSet::from(Signal::SIGCHLD);
    children.thread_block()?;
    let signals = SignalFd::with_flags(&children, SfdFlags::SFD_NONBLOCK | SfdFlags::SFD_CLOEXEC)?;

    let mut shim = Supervisor {
        threads,
        toolkit,
        link: Link::default(),
        pause: None,
        ending: false,
        containers: BTreeMap::new(),
        unwritten: Vec::new(),
        execs: Vec::new(),
        launches: Vec::new(),
        unclaimed: Vec::new(),
    };
    while !shim.is_done() {
        let [child_ended, daemon_arrived, daemon_spoke] = shim.wait(signals.as_fd(), listener)?;
        if child_ended {
            while let Ok(Some(_)) = signals.read_signal() {}
            shim.reap();
        }
        if daemon_spoke {
            shim.serve_daemon();
        }
        if daemon_arrived && let Ok(socket) = message::accept(listener) {
            shim.change_daemon(Some(socket));
        }
        shim.advance_launches();
        shim.report_ended_containers();
    }
    shim.link.flush();
    Ok(())
}

impl Supervisor<'_> {
    fn is_done(&self) -> bool {
        let abandoned = self.link.connection > 0 && self.link.socket.is_none();
        (self.ending || abandoned) && self.pause.is_none() && self.containers.is_empty() && self.launches.is_empty()
    }

    /// Sleeps until something happens. Returns whether the signals, the listener and the daemon are ready.
    fn wait(&self, signals: BorrowedFd, listener: BorrowedFd) -> Result<[bool; 3]> {
        let mut watched = vec![PollFd::new(&signals, PollFlags::IN), PollFd::new(&listener, PollFlags::IN)];
        let wanted = if self.link.has_unsent() { PollFlags::IN | PollFlags::OUT } else { PollFlags::IN };
        watched.extend(self.link.socket.as_ref().map(|socket| PollFd::new(socket, wanted)));
        watched.extend(self.launches.iter().map(|(_, _, launch)| PollFd::new(&launch.socket, PollFlags::IN)));

        let launches = self.launches.iter().map(|(_, _, launch)| launch.deadline);
        let deadline = launches.chain(self.containers.values().filter_map(Container::drain_deadline)).min();
        let timeout =
            deadline.map(|at| Timespec::try_from(at.saturating_duration_since(Instant::now()))).transpose()?;
        rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
        let is_ready = |index: usize| !watched[index].revents().is_empty();
        Ok([is_ready(0), is_ready(1), self.link.socket.is_some() && is_ready(2)])
    }

    fn change_daemon(&mut self, socket: Option<OwnedFd>) {
        self.link.replace(socket);
        // Nobody is left to read them or time them out.
        self.kill_execs(|_| true);
        let (shim_pid, starting) = (rustix::process::getpid().as_raw_pid(), self.repeat_statuses());
        self.link.announce(event::Body::Greeting(Greeting {
            version: super::VERSION,
            shim_pid,
            pause_exited: self.ending,
            starting,
        }));
    }

    fn serve_daemon(&mut self) {
        self.link.flush();
        let Some(socket) = &self.link.socket else { return };
        let (request, descriptors) = match message::receive::<Request>(socket) {
            Ok(Some(received)) => received,
            Err(error) if error.kind() == ErrorKind::WouldBlock => return,
            Ok(None) | Err(_) => return self.change_daemon(None),
        };
        let ticket = Ticket { connection: self.link.connection, number: request.number };
        if let Err(error) = self.perform(request, ticket, descriptors) {
            self.link.answer(ticket, event::Body::Failed(error.to_string()), None);
        }
    }

    fn perform(&mut self, request: Request, ticket: Ticket, descriptors: Vec<OwnedFd>) -> Result<()> {
        match request.action {
            Some(request::Action::CreateSandbox(sandbox)) => self.launch_pause(ticket, &sandbox)?,
            Some(request::Action::Start(start)) => self.start_container(ticket, start, descriptors)?,
            Some(request::Action::Exec(exec)) => self.launch_exec(ticket, &exec, descriptors)?,
            Some(request::Action::Signal(signal)) => self.signal_container(&signal.id, signal.signal),
            Some(request::Action::KillExec(number)) => self.kill_execs(|exec| exec == Ticket { number, ..ticket }),
            Some(request::Action::ShutDown(_)) => self.shut_down(),
            None => crate::bail!(Failed, "this pod's shim is too old for the request; recreate the pod"),
        }
        Ok(())
    }

    fn shut_down(&mut self) {
        self.ending = true;
        for (_, _, launch) in &mut self.launches {
            launch.abort("the sandbox was stopped".into());
        }
        for id in self.containers.keys().cloned().collect::<Vec<_>>() {
            self.signal_container(&id, libc::SIGKILL);
        }
        if let Some(pause) = &self.pause {
            let _ = process::send_signal(pause.pid, libc::SIGKILL);
        }
    }

    fn reap(&mut self) {
        while let Some((pid, code)) = process::reap() {
            self.child_ended(pid, code);
        }
    }

    fn child_ended(&mut self, pid: Pid, code: i32) {
        let is_known = self.pause_ended(pid) || self.container_process_ended(pid, code) || self.exec_ended(pid, code);
        if !is_known && !self.launches.is_empty() {
            self.unclaimed.push((pid, code));
        }
    }

    fn advance_launches(&mut self) {
        let mut index = 0;
        while let Some((purpose, _, launch)) = self.launches.get_mut(index) {
            let bundle = match purpose {
                Purpose::Container(id) => self.containers.get(id).map(|container| &container.bundle),
                Purpose::Pause | Purpose::Exec(_) => None,
            };
            if launch.read_reports(bundle.map(|bundle| (self.threads, bundle))) {
                let (purpose, ticket, launch) = self.launches.remove(index);
                self.finish_launch(purpose, ticket, launch);
            } else {
                index += 1;
            }
        }
        if self.launches.is_empty() {
            self.unclaimed.clear();
        }
    }

    fn finish_launch(&mut self, purpose: Purpose, ticket: Ticket, mut launch: Launch) {
        let early_exit = self.unclaimed.iter().copied().find(|(pid, _)| *pid == launch.pid);
        let outcome = match launch.failure.take() {
            Some(cause) => {
                launch.kill(|pid| self.unclaimed.iter().any(|(reaped, _)| *reaped == pid));
                Err(cause)
            }
            None => Ok(Running { pid: launch.pid, stage: launch.stage }),
        };
        let answer = match &outcome {
            Ok(running) => event::Body::Started(running.pid.as_raw_pid()),
            Err(cause) => event::Body::Failed(cause.clone()),
        };
        match purpose {
            Purpose::Pause => self.pause_launched(outcome.ok()),
            Purpose::Container(id) => self.container_launched(&id, outcome, launch.handle.take()),
            Purpose::Exec(container) => {
                self.execs.extend(outcome.map(|exec| Exec { pid: exec.pid, ticket, container }))
            }
        }
        self.link.answer(ticket, answer, launch.handle);
        if let Some((pid, code)) = early_exit {
            self.child_ended(pid, code);
        }
    }

    /// The descriptors that every helper needs.
    fn tools(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.toolkit.proc.as_fd(), self.toolkit.blank.as_fd()]
    }
}
