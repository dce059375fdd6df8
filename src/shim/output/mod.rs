//! A container's output process: copies its output to the log and to attached clients.
//!
//! It is apart from the shim because a write to a stalled disk blocks. It ends when every writer
//! of the container's output has, so its exit means that the log is complete.

mod log;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::time::Duration;

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::retry_on_intr;
use rustix::process::{Pid, Signal};

use self::log::Log;
use super::bundle::Bundle;
use super::protocol::{Attach, Done, OutputRequest, output_request};
use crate::linux::process::SingleThreaded;
use crate::linux::{message, readiness};

/// The exit code when the log refused some writes.
pub const LOST_LINES: i32 = 3;
/// A pipe's default capacity.
const READ_SIZE: usize = 64 << 10;
const REQUEST_PATIENCE: Duration = Duration::from_secs(1);

/// The output process's ends of the container's streams. With a terminal there are no pipes.
pub struct Ends {
    pub listener: OwnedFd,
    pub log: Option<OwnedFd>,
    pub input: Option<OwnedFd>,
    /// The first client to attach takes the input with it.
    pub input_once: bool,
    pub outputs: [Option<OwnedFd>; 2],
}

pub fn spawn(threads: SingleThreaded, bundle: &Bundle, ends: Ends, terminal: Option<OwnedFd>) -> io::Result<Pid> {
    let Ends { listener, log, mut input, input_once, mut outputs } = ends;
    let is_terminal = terminal.is_some();
    if let Some(master) = terminal {
        input = Some(master.try_clone()?);
        outputs[0] = Some(master);
    }
    let keep: Vec<_> =
        [&log, &input, &outputs[0], &outputs[1]].into_iter().flatten().chain([&listener]).map(AsFd::as_fd).collect();
    threads.spawn(CloneFlags::empty(), None, &keep, |child| {
        let _ = nix::sys::prctl::set_name(c"hull-output");
        // One that is stuck on its log or a client must not outlast the pod.
        let _ = rustix::process::set_parent_process_death_signal(Some(Signal::KILL));
        let mut pump = Pump {
            log: Log::new(log.as_ref().map(|fd| child.adopt(fd).into())),
            input: input.as_ref().map(|fd| child.adopt(fd)),
            input_once: input_once && !is_terminal,
            is_terminal,
            sources: outputs.each_ref().map(|source| source.as_ref().map(|fd| child.adopt(fd).into())),
            clients: Default::default(),
        };
        match pump.run(&listener, bundle) {
            Ok(()) if pump.log.lost > 0 => LOST_LINES,
            Ok(()) => 0,
            Err(_) => 1,
        }
    })
}

struct Pump {
    log: Log,
    input: Option<OwnedFd>,
    input_once: bool,
    is_terminal: bool,
    /// Standard output, then standard error.
    sources: [Option<File>; 2],
    clients: Vec<Client>,
}

/// One stream of an attached client. While it has a backlog, that stream is not read, which holds up the container.
struct Client {
    stream: usize,
    pipe: File,
    backlog: Vec<u8>,
}

impl Client {
    /// Writes what fits. Returns whether the client is still there.
    fn catch_up(&mut self) -> bool {
        match self.pipe.write(&self.backlog) {
            Ok(written) => drop(self.backlog.drain(..written)),
            Err(error) => return error.kind() == ErrorKind::WouldBlock,
        }
        true
    }
}

impl Pump {
    fn run(&mut self, listener: &OwnedFd, bundle: &Bundle) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(READ_SIZE);
        while self.sources.iter().any(Option::is_some) || !self.clients.is_empty() {
            let [request, stdout, stderr] = self.wait(listener)?;
            let lost = self.log.lost;
            for stream in [stdout.then_some(0), stderr.then_some(1)].into_iter().flatten() {
                self.copy(stream, &mut buffer);
            }
            if self.log.lost > lost {
                // Only for the metric: the log itself gets the count once it can be written.
                let _ = bundle.write_dropped_bytes(self.log.lost);
            }
            self.clients.retain_mut(|client| {
                (client.backlog.is_empty() || client.catch_up())
                    && (self.sources[client.stream].is_some() || !client.backlog.is_empty())
            });
            if request {
                // The daemon sees the connection end without an answer.
                let _ = self.serve(listener);
            }
        }
        Ok(())
    }

    /// Returns whether the listener and each source is ready. A source that is held up is still read
    /// once it has no writer, so that no client delays the end of the log.
    fn wait(&self, listener: &OwnedFd) -> io::Result<[bool; 3]> {
        let behind = || self.clients.iter().filter(|client| !client.backlog.is_empty());
        let source = |stream: usize| {
            let flags = if behind().any(|client| client.stream == stream) { PollFlags::empty() } else { PollFlags::IN };
            self.sources[stream].as_ref().map(|source| PollFd::new(source, flags))
        };
        let watched = [Some(PollFd::new(listener, PollFlags::IN)), source(0), source(1)];
        let is_watched = watched.each_ref().map(Option::is_some);
        let mut polled: Vec<_> = watched
            .into_iter()
            .flatten()
            .chain(behind().map(|client| PollFd::new(&client.pipe, PollFlags::OUT)))
            .collect();
        retry_on_intr(|| poll(&mut polled, None))?;
        let mut results = polled.iter().map(|fd| !fd.revents().is_empty());
        Ok(is_watched.map(|is_watched| is_watched && results.next() == Some(true)))
    }

    fn copy(&mut self, stream: usize, buffer: &mut Vec<u8>) {
        let Some(source) = &self.sources[stream] else { return };
        // Into spare capacity, so that a quiet container's buffer is never touched.
        buffer.clear();
        match rustix::io::read(source, rustix::buffer::spare_capacity(buffer)) {
            Err(rustix::io::Errno::AGAIN | rustix::io::Errno::INTR) => {}
            // A terminal ends with EIO.
            Ok(0) | Err(_) => {
                self.log.finish(stream);
                self.sources[stream] = None;
            }
            Ok(_) => {
                self.log.write(stream, buffer);
                for client in self.clients.iter_mut().filter(|client| client.stream == stream) {
                    client.backlog.extend_from_slice(buffer);
                }
            }
        }
    }

    fn serve(&mut self, listener: &OwnedFd) -> io::Result<()> {
        let connection = message::accept(listener)?;
        let _ = readiness::wait(&connection, PollFlags::IN, REQUEST_PATIENCE);
        let Some((OutputRequest { action }, mut descriptors)) = message::receive(&connection)? else { return Ok(()) };
        match action {
            Some(output_request::Action::Reopen(_)) => {
                // The answer comes first: a daemon that has given up has also deleted the new file.
                message::send(&connection, &Done {}, &[])?;
                self.log.switch(descriptors.pop().map(File::from));
            }
            Some(output_request::Action::Attach(attach)) => {
                let input = self.input.as_ref().filter(|_| attach.stdin || self.is_terminal);
                message::send(&connection, &Done {}, input.map(AsFd::as_fd).as_slice())?;
                self.input.take_if(|_| attach.stdin && self.input_once);
                self.attach(&attach, descriptors)?;
            }
            None => {}
        }
        Ok(())
    }

    fn attach(&mut self, attach: &Attach, pipes: Vec<OwnedFd>) -> io::Result<()> {
        // Clients that left while the container was quiet.
        self.clients
            .retain(|client| !readiness::wait(&client.pipe, PollFlags::empty(), Duration::ZERO).unwrap_or(false));
        let streams = [attach.stdout.then_some(0), attach.stderr.then_some(1)].into_iter().flatten();
        for (stream, pipe) in streams.zip(pipes).filter(|(stream, _)| self.sources[*stream].is_some()) {
            rustix::io::ioctl_fionbio(&pipe, true)?;
            self.clients.push(Client { stream, pipe: pipe.into(), backlog: Vec::new() });
        }
        Ok(())
    }
}
