//! The byte streams of an exec or an attach, free of any wire protocol.

use futures_util::future::BoxFuture;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::sync::mpsc;

use crate::error::Result;

/// Which streams a client asks for. With a terminal, all output is `stdout`.
#[derive(Clone, Copy, Debug, Default)]
pub struct Streams {
    pub stdin: bool,
    pub stdout: bool,
    pub stderr: bool,
    pub tty: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TerminalSize {
    pub width: u16,
    pub height: u16,
}

/// A running exec or attach. A stream is present if it was asked for.
pub struct Session {
    /// Dropping it is end of input.
    pub stdin: Option<Box<dyn AsyncWrite + Send + Unpin>>,
    /// Ends once the process has exited and its output is read, even if a child still holds it open.
    pub stdout: Option<Box<dyn AsyncRead + Send + Unpin>>,
    pub stderr: Option<Box<dyn AsyncRead + Send + Unpin>>,
    /// Present with a terminal.
    pub resize: Option<mpsc::Sender<TerminalSize>>,
    /// The exit code. Await it after the output has ended. Dropping it early kills an exec, and
    /// only detaches an attach.
    pub exit: BoxFuture<'static, Result<i32>>,
}
