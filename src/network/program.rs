//! Runs a host program: a CNI plugin or `nft`.

use std::ffi::OsStr;
use std::process::{Output, Stdio};
use std::time::Duration;

use rustix::process::{Pid, Signal, kill_process_group};
use tokio::io::AsyncWriteExt;
use tokio::process::Command;

use crate::bail;
use crate::error::Result;
use crate::linux::DEFAULT_PATH;

/// A command that inherits none of the daemon's environment.
pub fn command(program: impl AsRef<OsStr>) -> Command {
    let mut command = Command::new(program);
    command.env_clear().env("PATH", DEFAULT_PATH).process_group(0).kill_on_drop(true);
    command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
}

/// Feeds the command `input` and collects its output. At the timeout its process group is killed.
pub async fn run(command: &mut Command, input: &[u8], timeout: Duration) -> Result<Output> {
    let mut child = command.spawn()?;
    let group = child.id().and_then(|id| Pid::from_raw(id as i32));
    let stdin = child.stdin.take();
    let feed = async move {
        if let Some(mut stdin) = stdin {
            // A program that exits without reading is judged by its status.
            drop(stdin.write_all(input).await);
        }
    };
    let mut work = std::pin::pin!(async { tokio::join!(feed, child.wait_with_output()).1 });
    match tokio::time::timeout(timeout, &mut work).await {
        Ok(output) => Ok(output?),
        Err(_) => {
            if let Some(group) = group {
                let _ = kill_process_group(group, Signal::KILL);
            }
            bail!(Timeout, "no answer within {timeout:?}")
        }
    }
}
