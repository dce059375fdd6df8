//! Running commands in a container.

use std::os::fd::AsFd;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use futures_util::FutureExt;
use prost::Message;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;

use super::Container;
use super::streams::{Input, Output, resizer};
use crate::error::{Context, Result};
use crate::linux::files::{memory_file, pipe_if};
use crate::proto::v1;
use crate::runtime::{Session, Streams};
use crate::shim::client::Pending;
use crate::shim::protocol::request::Action;
use crate::shim::protocol::{Exec, ExecCommand};
use crate::{bail, ensure};

/// Both outputs of an ExecSync together, just under the 16 MiB that clients accept. The rest is discarded.
const MAX_OUTPUT: usize = (16 << 20) - 1024;

/// Kills the exec if it is dropped before the exit.
struct Leash {
    exec: Pending,
    has_exited: bool,
}

impl Leash {
    async fn exited(&mut self) -> Result<i32> {
        let code = self.exec.exited().await;
        self.has_exited = true;
        code
    }
}

impl Drop for Leash {
    fn drop(&mut self) {
        if !self.has_exited {
            self.exec.kill();
        }
    }
}

impl Container {
    pub async fn exec(&self, command: Vec<String>, streams: Streams) -> Result<Session> {
        self.start_exec(command, streams).await.context(|| format!("exec in container {}", self.id()))
    }

    async fn start_exec(&self, args: Vec<String>, streams: Streams) -> Result<Session> {
        ensure!(!args.is_empty(), Invalid, "no command was given");
        self.ensure_running()?;
        let Streams { stdin, stdout, stderr, tty } = streams;
        let (their_input, mut input) = pipe_if(stdin && !tty)?;
        let ((mut output, their_output), (errors, their_errors)) = (pipe_if(stdout && !tty)?, pipe_if(stderr && !tty)?);
        let order = Exec {
            id: self.id().into(),
            stdin: input.is_some(),
            stdout: output.is_some(),
            stderr: errors.is_some(),
            tty,
        };
        let command = Some(memory_file(&ExecCommand { args }.encode_to_vec())?.into());
        let theirs = [command, their_input, their_output, their_errors];
        let descriptors: Vec<_> = theirs.iter().flatten().map(AsFd::as_fd).collect();
        let mut leash =
            Leash { exec: self.sandbox.shim()?.ask(Action::Exec(order), &descriptors).await?, has_exited: false };
        drop(theirs);

        let (_, master) = leash.exec.started().await?;
        if let Some(master) = &master {
            (input, output) = (stdin.then(|| master.try_clone()).transpose()?, Some(master.try_clone()?));
        }
        let ended = CancellationToken::new();
        let [mut output, errors] =
            [output, errors].map(|file| file.map(|file| Output::boxed(file, &ended)).transpose());
        if let Ok(unread) = &mut output
            && let Some(mut unread) = unread.take_if(|_| !stdout)
        {
            // A terminal that nobody reads would fill up and block the command.
            tokio::spawn(async move { tokio::io::copy(&mut unread, &mut tokio::io::sink()).await });
        }
        Ok(Session {
            stdin: input.map(|file| Input::boxed(file, None)).transpose()?,
            stdout: output?,
            stderr: errors?,
            resize: master.map(resizer),
            exit: await_exit(leash, ended).boxed(),
        })
    }

    /// Runs a command to its end. At the timeout it is killed, with its descendants.
    pub async fn exec_sync(&self, command: Vec<String>, timeout: Option<Duration>) -> Result<v1::ExecSyncResponse> {
        let run = async {
            let session = self.exec(command, Streams { stdout: true, stderr: true, ..Streams::default() }).await?;
            let room = AtomicUsize::new(MAX_OUTPUT);
            let (stdout, stderr) = tokio::try_join!(collect(session.stdout, &room), collect(session.stderr, &room))?;
            Ok(v1::ExecSyncResponse { stdout, stderr, exit_code: session.exit.await? })
        };
        let Some(timeout) = timeout else { return run.await };
        match tokio::time::timeout(timeout, run).await {
            Ok(result) => result,
            Err(_) => bail!(Timeout, "exec in container {}: timeout {timeout:?} exceeded", self.id()),
        }
    }
}

/// Watches for the exit at once, since the outputs end with it and are read before this is awaited.
fn await_exit(mut leash: Leash, ended: CancellationToken) -> impl Future<Output = Result<i32>> {
    let (mut sender, receiver) = oneshot::channel();
    tokio::spawn(async move {
        let _ended = ended.drop_guard();
        tokio::select! {
            code = leash.exited() => drop(sender.send(code)),
            () = sender.closed() => {}
        }
    });
    async { receiver.await? }
}

async fn collect(stream: Option<Box<dyn AsyncRead + Send + Unpin>>, room: &AtomicUsize) -> std::io::Result<Vec<u8>> {
    let (mut kept, mut chunk) = (Vec::new(), vec![0; 4096]);
    let Some(mut stream) = stream else { return Ok(kept) };
    while let count @ 1.. = stream.read(&mut chunk).await? {
        let keep = count.min(room.load(Ordering::Relaxed));
        room.fetch_sub(keep, Ordering::Relaxed);
        kept.extend_from_slice(&chunk[..keep]);
        if count == chunk.len() {
            chunk.resize(64 << 10, 0);
        }
        // A command that writes without end must not keep the timeout from firing.
        tokio::task::coop::consume_budget().await;
    }
    Ok(kept)
}
