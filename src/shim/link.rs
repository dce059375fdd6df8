//! The shim's connection to whichever daemon runs now. Sending never blocks.

use std::collections::VecDeque;
use std::io::ErrorKind;
use std::os::fd::{AsFd, OwnedFd};

use super::protocol::{Event, event};
use crate::linux::message;

/// Names a request, so that its answer goes to no later daemon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub struct Ticket {
    pub connection: u64,
    pub number: u64,
}

#[derive(Default)]
pub struct Link {
    pub socket: Option<OwnedFd>,
    /// How many connections there have been.
    pub connection: u64,
    unsent: VecDeque<(Event, Option<OwnedFd>)>,
}

impl Link {
    pub fn replace(&mut self, socket: Option<OwnedFd>) {
        *self = Self { socket, connection: self.connection + 1, unsent: VecDeque::new() };
    }

    pub fn has_unsent(&self) -> bool {
        !self.unsent.is_empty()
    }

    /// Tells the daemon, if there is one. The next reads the status files.
    pub fn announce(&mut self, body: event::Body) {
        self.answer(Ticket { connection: self.connection, number: 0 }, body, None);
    }

    pub fn answer(&mut self, ticket: Ticket, body: event::Body, descriptor: Option<OwnedFd>) {
        if ticket.connection == self.connection && self.socket.is_some() {
            self.unsent.push_back((Event { number: ticket.number, body: Some(body) }, descriptor));
            self.flush();
        }
    }

    pub fn flush(&mut self) {
        while let (Some(socket), Some((event, descriptor))) = (&self.socket, self.unsent.front()) {
            match message::send(socket, event, descriptor.as_ref().map(AsFd::as_fd).as_slice()) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => return,
                // A broken connection shows as its end when it is next read.
                _ => self.unsent.pop_front(),
            };
        }
    }
}
