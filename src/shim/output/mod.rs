//! A container's output process: copies its output to the log and to attached clients.
//!
//! It is apart from the shim because a write to a stalled disk blocks. It ends when every writer
//! of the container's output has, so its exit means that the log is complete.

mod log;

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};

use nix::sched::CloneFlags;
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;
use rustix::process::Pid;

use self::log::Log;
use super::protocol::{Attach, Done, OutputRequest, output_request};
use crate::linux::message;
use crate::linux::process::SingleThreaded;

/// The exit code when the log refused some writes.
pub const LOST_LINES: i32 = 3;
/// A pipe's default capacity.
const READ_SIZE: usize = 64 << 10;
/// An attached client holds up the container while it reads, but is detached if it takes nothing for this long.
const CLIENT_PATIENCE: Timespec = Timespec { tv_sec: 30, tv_nsec: 0 };
const REQUEST_PATIENCE: Timespec = Timespec { tv_sec: 1, tv_nsec: 0 };

/// The output process's ends of the container's streams. With a terminal there are no pipes.
pub struct Ends {
    pub listener: OwnedFd,
    pub log: Option<OwnedFd>,
    pub input: Option<OwnedFd>,
    /// The first client to attach takes the input with it.
    pub input_once: bool,
    pub outputs: [Option<OwnedFd>; 2],
}

pub fn spawn(threads: SingleThreaded, ends: Ends, terminal: Option<OwnedFd>) -> io::Result<Pid> {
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
        let mut pump = Pump {
            log: Log::new(log.as_ref().map(|fd| child.adopt(fd).into())),
            input: input.as_ref().map(|fd| child.adopt(fd)),
            input_once: input_once && !is_terminal,
            is_terminal,
            sources: outputs.each_ref().map(|source| source.as_ref().map(|fd| child.adopt(fd).into())),
            clients: Default::default(),
        };
        match pump.run(&listener) {
            Ok(()) if pump.log.lost_lines => LOST_LINES,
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
    clients: [Vec<File>; 2],
}

impl Pump {
    fn run(&mut self, listener: &OwnedFd) -> io::Result<()> {
        let mut buffer = Vec::with_capacity(READ_SIZE);
        // A container that closes its output may still be reading input, which must stay open.
        while self.sources.iter().any(Option::is_some) || self.input_has_reader() {
            let [request, stdout, stderr] = self.wait(listener)?;
            for stream in [stdout.then_some(0), stderr.then_some(1)].into_iter().flatten() {
                self.copy(stream, &mut buffer);
            }
            if request {
                // The daemon sees the connection end without an answer.
                let _ = self.serve(listener);
            }
        }
        Ok(())
    }

    fn input_has_reader(&self) -> bool {
        self.input
            .as_ref()
            .is_some_and(|input| !self.is_terminal && !is_ready(input, PollFlags::empty(), &Timespec::default()))
    }

    fn wait(&self, listener: &OwnedFd) -> io::Result<[bool; 3]> {
        let watched = [
            Some(listener.as_fd()),
            self.sources[0].as_ref().map(File::as_fd),
            self.sources[1].as_ref().map(File::as_fd),
        ];
        let mut polled: Vec<_> = watched.iter().flatten().map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
        if let (Some(input), [None, None]) = (&self.input, &self.sources) {
            polled.push(PollFd::new(input, PollFlags::empty()));
        }
        retry_on_intr(|| poll(&mut polled, None))?;
        let mut results = polled.iter().map(|fd| !fd.revents().is_empty());
        Ok(watched.map(|fd| fd.is_some() && results.next() == Some(true)))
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
                self.clients[stream].clear();
            }
            Ok(_) => {
                self.log.write(stream, buffer);
                self.clients[stream].retain_mut(|client| deliver(client, buffer).is_ok());
            }
        }
    }

    fn serve(&mut self, listener: &OwnedFd) -> io::Result<()> {
        let connection = message::accept(listener)?;
        is_ready(&connection, PollFlags::IN, &REQUEST_PATIENCE);
        let Some((OutputRequest { action }, mut descriptors)) = message::receive(&connection)? else { return Ok(()) };
        let handed = match action {
            Some(output_request::Action::Reopen(_)) => {
                self.log.switch(descriptors.pop().map(File::from));
                None
            }
            Some(output_request::Action::Attach(attach)) => self.attach(&attach, descriptors)?,
            None => return Ok(()),
        };
        message::send(&connection, &Done {}, handed.as_ref().map(AsFd::as_fd).as_slice())
    }

    fn attach(&mut self, attach: &Attach, pipes: Vec<OwnedFd>) -> io::Result<Option<OwnedFd>> {
        let streams = [attach.stdout.then_some(0), attach.stderr.then_some(1)].into_iter().flatten();
        for (stream, pipe) in streams.zip(pipes).filter(|(stream, _)| self.sources[*stream].is_some()) {
            rustix::io::ioctl_fionbio(&pipe, true)?;
            // Clients that left while the container was quiet.
            self.clients[stream].retain(|client| !is_ready(client, PollFlags::empty(), &Timespec::default()));
            self.clients[stream].push(pipe.into());
        }
        match attach.stdin {
            true if self.input_once => Ok(self.input.take()),
            false if !self.is_terminal => Ok(None),
            _ => self.input.as_ref().map(OwnedFd::try_clone).transpose(),
        }
    }
}

/// With no flags, whether the other end has gone.
fn is_ready(file: impl AsFd, flags: PollFlags, patience: &Timespec) -> bool {
    retry_on_intr(|| poll(&mut [PollFd::new(&file, flags)], Some(patience))).is_ok_and(|ready| ready > 0)
}

fn deliver(client: &mut File, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match client.write(bytes) {
            Ok(written) => bytes = &bytes[written..],
            Err(error)
                if error.kind() == ErrorKind::WouldBlock && is_ready(&client, PollFlags::OUT, &CLIENT_PATIENCE) => {}
            Err(error) => return Err(error),
        }
    }
    Ok(())
}
