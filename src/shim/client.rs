//! The daemon's side of the shim and output protocols.

use std::collections::HashMap;
use std::io;
use std::os::fd::{BorrowedFd, OwnedFd};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use parking_lot::Mutex;
use prost::Message;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::sync::mpsc;

use super::protocol::{Done, Event, OutputRequest, Request, event, output_request, request};
use crate::error::{Context, Result};
use crate::linux::{message, readiness};
use crate::{bail, error};

/// Beyond the time that a shim allows a launch.
const ANSWER_PATIENCE: Duration = Duration::from_secs(110);
const OUTPUT_PATIENCE: Duration = Duration::from_secs(60);

type Answer = (event::Body, Vec<OwnedFd>);

struct Socket(AsyncFd<OwnedFd>);

impl Socket {
    fn connect(path: &Path) -> io::Result<Self> {
        Ok(Self(readiness::watch(message::connect(path)?)?))
    }

    async fn send(&self, message: &impl Message, descriptors: &[BorrowedFd<'_>]) -> io::Result<()> {
        // A new socket's readiness is not known until the reactor has turned, so try first.
        match message::send(&self.0, message, descriptors) {
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
            result => return result,
        }
        self.0.async_io(Interest::WRITABLE, |socket| message::send(socket, message, descriptors)).await
    }

    async fn receive<M: Message + Default>(&self) -> io::Result<Option<(M, Vec<OwnedFd>)>> {
        self.0.async_io(Interest::READABLE, |socket| message::receive(socket)).await
    }
}

/// A connection to one pod's shim.
pub struct Shim {
    socket: Socket,
    last_number: AtomicU64,
    /// `None` once the shim has gone.
    waiting: Mutex<Option<HashMap<u64, mpsc::UnboundedSender<Answer>>>>,
}

/// A request that has been sent. Its answers arrive in order.
pub struct Pending {
    shim: Arc<Shim>,
    number: u64,
    answers: mpsc::UnboundedReceiver<Answer>,
}

impl Shim {
    /// Connects without waiting for the shim, which may not exist yet, or be stuck.
    pub fn connect(path: &Path) -> io::Result<Arc<Self>> {
        let socket = Socket::connect(path)?;
        Ok(Arc::new(Self { socket, last_number: AtomicU64::new(0), waiting: Mutex::new(Some(HashMap::new())) }))
    }

    /// The next event that answers no request; `None` once the shim has gone. Answers are delivered
    /// only while this is being awaited.
    pub async fn next_event(&self) -> Option<event::Body> {
        while let Ok(Some((Event { number, body }, descriptors))) = self.socket.receive().await {
            match (number, body) {
                (0, Some(body)) => return Some(body),
                (_, Some(body)) => {
                    if let Some(waiter) = self.waiting.lock().as_ref().and_then(|waiting| waiting.get(&number)) {
                        let _ = waiter.send((body, descriptors));
                    }
                }
                (_, None) => {}
            }
        }
        self.waiting.lock().take();
        None
    }

    /// Sends a request that has no answer. A shim that has gone needs none.
    pub async fn tell(&self, action: request::Action) {
        let request = Request { number: u64::MAX, action: Some(action) };
        let _ = tokio::time::timeout(Duration::from_secs(1), self.socket.send(&request, &[])).await;
    }

    pub async fn ask(self: &Arc<Self>, action: request::Action, descriptors: &[BorrowedFd<'_>]) -> Result<Pending> {
        let number = self.last_number.fetch_add(1, Ordering::Relaxed) + 1;
        let (sender, answers) = mpsc::unbounded_channel();
        self.waiting.lock().as_mut().ok_or_else(gone)?.insert(number, sender);
        let pending = Pending { shim: self.clone(), number, answers };
        let request = Request { number, action: Some(action) };
        let sent = tokio::time::timeout(ANSWER_PATIENCE, self.socket.send(&request, descriptors)).await;
        sent.map_err(|_| silent())?.context(|| "send a request to the pod's shim")?;
        Ok(pending)
    }
}

impl Pending {
    /// Waits until the process has executed its program. Returns its pid and the descriptor that came with it.
    pub async fn started(&mut self) -> Result<(i32, Option<OwnedFd>)> {
        match tokio::time::timeout(ANSWER_PATIENCE, self.answers.recv()).await.map_err(|_| silent())? {
            Some((event::Body::Started(pid), mut descriptors)) => Ok((pid, descriptors.pop())),
            Some((event::Body::Failed(cause), _)) => bail!(Failed, "{cause}"),
            _ => Err(gone()),
        }
    }

    /// Waits for an exec's exit code.
    pub async fn exited(&mut self) -> Result<i32> {
        match self.answers.recv().await {
            Some((event::Body::ExecExited(code), _)) => Ok(code),
            _ => Err(gone()),
        }
    }

    /// Kills an exec and its descendants, without waiting.
    pub fn kill(&self) {
        let (shim, action) = (self.shim.clone(), request::Action::KillExec(self.number));
        tokio::spawn(async move { shim.tell(action).await });
    }
}

impl Drop for Pending {
    fn drop(&mut self) {
        if let Some(waiting) = self.shim.waiting.lock().as_mut() {
            waiting.remove(&self.number);
        }
    }
}

fn gone() -> crate::error::Error {
    error!(Failed, "the pod's shim has ended")
}

fn silent() -> crate::error::Error {
    error!(Timeout, "the pod's shim gave no answer in {ANSWER_PATIENCE:?}")
}

/// Makes one request of a container's output process. Returns the descriptor in its answer.
pub async fn ask_output(
    socket: &Path,
    action: output_request::Action,
    descriptors: &[BorrowedFd<'_>],
) -> Result<Option<OwnedFd>> {
    let exchange = async {
        let socket = Socket::connect(socket)?;
        socket.send(&OutputRequest { action: Some(action) }, descriptors).await?;
        socket.receive::<Done>().await
    };
    match tokio::time::timeout(OUTPUT_PATIENCE, exchange).await {
        Ok(Ok(Some((Done {}, mut descriptors)))) => Ok(descriptors.pop()),
        Ok(Ok(None)) => bail!(Precondition, "the container's output has ended"),
        Ok(Err(cause)) => Err(cause).context(|| "reach the container's output process"),
        Err(_) => bail!(Timeout, "the container's output process gave no answer; its log disk may be stalled"),
    }
}
