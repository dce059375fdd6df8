//! Attaching to a container's main process.

use std::os::fd::{AsFd, OwnedFd};

use futures_util::FutureExt;
use tokio_util::sync::CancellationToken;

use super::Container;
use super::streams::{Input, Output, resizer};
use crate::error::{Context, Result};
use crate::linux::files::pipe_if;
use crate::runtime::{Session, Streams};
use crate::shim::client::ask_output;
use crate::shim::protocol::{Attach, output_request};

impl Container {
    /// The end of the client's input detaches it, unless that also ends the container's input
    /// (`stdin_once` with no terminal); then the output goes on until the exit.
    pub async fn attach(&self, streams: Streams) -> Result<Session> {
        self.ensure_running()?;
        let (stdin, stdout, stderr) = (streams.stdin && self.config.stdin, streams.stdout, streams.stderr);
        let ((output, their_output), (errors, their_errors)) = (pipe_if(stdout)?, pipe_if(stderr)?);
        let theirs: Vec<_> = [&their_output, &their_errors].into_iter().flatten().map(AsFd::as_fd).collect();
        let request = output_request::Action::Attach(Attach { stdin, stdout, stderr });
        let handed = ask_output(&self.bundle.output_socket(), request, &theirs).await;
        let handed = handed.context(|| format!("attach to container {}", self.id()))?;

        let detached = CancellationToken::new();
        let detaches_at_end = self.config.tty || !self.config.stdin_once;
        let input = handed.as_ref().filter(|_| stdin).map(OwnedFd::try_clone).transpose()?;
        let input =
            input.map(|file| Input::boxed(file, detaches_at_end.then(|| detached.clone().drop_guard()))).transpose()?;
        let mut status = self.status.subscribe();
        Ok(Session {
            stdin: input,
            stdout: output.map(|file| Output::boxed(file, &detached)).transpose()?,
            stderr: errors.map(|file| Output::boxed(file, &detached)).transpose()?,
            resize: handed.filter(|_| self.config.tty).map(resizer),
            // An attach succeeds however the container ends.
            exit: async move {
                if !stdout && !stderr {
                    detached.run_until_cancelled(status.wait_for(|status| status.finished_at != 0)).await;
                }
                Ok(0)
            }
            .boxed(),
        })
    }
}
