//! Pipes and terminals as async streams.

use std::io;
use std::os::fd::OwnedFd;
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use rustix::io::Errno;
use tokio::io::unix::AsyncFd;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::sync::mpsc;
use tokio_util::sync::{CancellationToken, DropGuard, WaitForCancellationFutureOwned};

use crate::linux::{readiness, terminal};
use crate::runtime::TerminalSize;

/// The most that a pipe holds. After the end, more than this must come from a process left behind.
const MAX_BACKLOG: usize = 1 << 20;

/// Reads until every writer has closed, or until `ended` and what was written by then is read.
pub struct Output {
    file: AsyncFd<OwnedFd>,
    ended: Pin<Box<WaitForCancellationFutureOwned>>,
    backlog: usize,
}

impl Output {
    pub fn boxed(file: OwnedFd, ended: &CancellationToken) -> io::Result<Box<dyn AsyncRead + Send + Unpin>> {
        Ok(Box::new(Self {
            file: readiness::watch(file)?,
            ended: Box::pin(ended.clone().cancelled_owned()),
            backlog: MAX_BACKLOG,
        }))
    }
}

impl AsyncRead for Output {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut Context, buffer: &mut ReadBuf) -> Poll<io::Result<()>> {
        let has_ended = self.ended.as_mut().poll(context).is_ready();
        while self.backlog > 0 {
            match rustix::io::read(&self.file, buffer.initialize_unfilled()) {
                Ok(count) => {
                    buffer.advance(count);
                    self.backlog = self.backlog.saturating_sub(if has_ended { count } else { 0 });
                    break;
                }
                Err(Errno::AGAIN) if !has_ended => ready!(self.file.poll_read_ready(context))?.clear_ready(),
                // A terminal ends with EIO.
                Err(Errno::AGAIN | Errno::IO) => break,
                Err(error) => return Poll::Ready(Err(error.into())),
            }
        }
        Poll::Ready(Ok(()))
    }
}

pub struct Input {
    file: AsyncFd<OwnedFd>,
    _on_close: Option<DropGuard>,
}

impl Input {
    /// `on_close` fires when the input is dropped.
    pub fn boxed(file: OwnedFd, on_close: Option<DropGuard>) -> io::Result<Box<dyn AsyncWrite + Send + Unpin>> {
        Ok(Box::new(Self { file: readiness::watch(file)?, _on_close: on_close }))
    }
}

impl AsyncWrite for Input {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            let mut readiness = ready!(self.file.poll_write_ready(context))?;
            // A terminal that has hung up stays ready and full for ever.
            let has_hung_up = readiness.ready().is_write_closed() || readiness.ready().is_read_closed();
            match readiness.try_io(|file| Ok(rustix::io::write(file, bytes)?)) {
                Ok(result) => return Poll::Ready(result),
                Err(_) if has_hung_up => return Poll::Ready(Err(io::ErrorKind::BrokenPipe.into())),
                Err(_) => {}
            }
        }
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}

/// Applies each size that is sent to the terminal, until the sender is dropped.
pub fn resizer(master: OwnedFd) -> mpsc::Sender<TerminalSize> {
    let (sender, mut sizes) = mpsc::channel::<TerminalSize>(4);
    tokio::spawn(async move {
        while let Some(size) = sizes.recv().await {
            let _ = terminal::resize(&master, size.width, size.height);
        }
    });
    sender
}
