//! Protobuf messages with descriptors, over unix packet sockets.

use std::io::{self, IoSlice, IoSliceMut};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use prost::Message;
use rustix::io::retry_on_intr;
use rustix::net::{
    self, AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer,
    SendAncillaryMessage, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};

use rustix::process::Pid;

use super::confined::{Root, descriptor_path};

const MAX_DESCRIPTORS: usize = 8;

/// Two connected, blocking sockets.
pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

/// A non-blocking listener at `path`.
pub fn listen(path: &Path) -> io::Result<OwnedFd> {
    let socket = socket()?;
    with_short_path(path, |path| Ok(net::bind(&socket, &SocketAddrUnix::new(path)?)?))?;
    net::listen(&socket, 16)?;
    Ok(socket)
}

/// A non-blocking connection. It does not wait for the listener to accept.
pub fn connect(path: &Path) -> io::Result<OwnedFd> {
    let socket = socket()?;
    with_short_path(path, |path| Ok(net::connect(&socket, &SocketAddrUnix::new(path)?)?))?;
    Ok(socket)
}

/// Accepts a non-blocking connection.
pub fn accept(listener: impl AsFd) -> io::Result<OwnedFd> {
    Ok(net::accept_with(listener, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?)
}

fn socket() -> io::Result<OwnedFd> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    Ok(net::socket_with(AddressFamily::UNIX, SocketType::SEQPACKET, flags, None)?)
}

/// A socket's address holds only 107 bytes, so reach its folder through a descriptor.
pub fn with_short_path<T>(path: &Path, operation: impl FnOnce(&Path) -> io::Result<T>) -> io::Result<T> {
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::InvalidInput.into());
    };
    let folder = Root::open(folder)?;
    operation(&descriptor_path(&folder).join(name))
}

/// Sends one message. Its length prefix keeps an empty message distinct from the end of the stream.
pub fn send(socket: impl AsFd, message: &impl Message, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let bytes = message.encode_length_delimited_to_vec();
    if descriptors.is_empty() {
        // `write` is what a seccomp profile is most sure to allow.
        retry_on_intr(|| rustix::io::write(&socket, &bytes))?;
        return Ok(());
    }
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !control.push(SendAncillaryMessage::ScmRights(descriptors)) {
        return Err(io::Error::other("too many descriptors in one message"));
    }
    retry_on_intr(|| net::sendmsg(&socket, &[IoSlice::new(&bytes)], &mut control, SendFlags::NOSIGNAL))?;
    Ok(())
}

/// Receives one message; `None` once the other side has closed.
pub fn receive<M: Message + Default>(socket: impl AsFd) -> io::Result<Option<(M, Vec<OwnedFd>)>> {
    Ok(receive_with_sender(socket)?.map(|(message, enclosures)| (message, enclosures.descriptors)))
}

/// What the kernel delivers beside a message.
#[derive(Default)]
pub struct Enclosures {
    pub descriptors: Vec<OwnedFd>,
    /// Present on a socket with `SO_PASSCRED`.
    pub sender: Option<Pid>,
}

pub fn receive_with_sender<M: Message + Default>(socket: impl AsFd) -> io::Result<Option<(M, Enclosures)>> {
    let peek = || net::recv(&socket, &mut [0u8; 0], RecvFlags::PEEK | RecvFlags::TRUNC);
    // A peer that closed with input unread shows once as a reset, ahead of what it had sent.
    let (_, length) = match retry_on_intr(peek) {
        Err(rustix::io::Errno::CONNRESET) => retry_on_intr(peek)?,
        result => result?,
    };
    if length == 0 {
        return Ok(None);
    }
    let mut bytes = vec![0; length];
    let enclosures = receive_bytes(&socket, &mut bytes)?;
    Ok(Some((M::decode_length_delimited(bytes.as_slice())?, enclosures)))
}

pub fn receive_bytes(socket: impl AsFd, buffer: &mut [u8]) -> io::Result<Enclosures> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_DESCRIPTORS), ScmCredentials(1))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    loop {
        match net::recvmsg(&socket, &mut [IoSliceMut::new(buffer)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => continue,
            result => break result.map(drop)?,
        }
    }
    let mut enclosures = Enclosures::default();
    for message in control.drain() {
        match message {
            RecvAncillaryMessage::ScmRights(received) => enclosures.descriptors.extend(received),
            RecvAncillaryMessage::ScmCredentials(sender) => enclosures.sender = Some(sender.pid),
            _ => {}
        }
    }
    Ok(enclosures)
}
