//! Stopping and removing a sandbox. Every step can be repeated.

use std::sync::Arc;
use std::time::Duration;

use rustix::process::Pid;
use tokio::time::timeout;

use super::{Sandbox, files, netns};
use crate::error::{Context, Result};
use crate::linux::{self, process};
use crate::proto::v1::ContainerEventType;
use crate::runtime::Runtime;
use crate::shim::protocol::request::Action;
use crate::{ensure, fault, task};

/// How long a shim gets to act on a kill before it counts as stuck.
pub const SHIM_PATIENCE: Duration = Duration::from_secs(10);

impl Runtime {
    /// Kills the containers and releases the network. The records stay.
    pub async fn stop_sandbox(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let (runtime, stopping) = (self.clone(), sandbox.clone());
        let stopped = task::detached(async move { runtime.halt(&stopping).await }).await;
        // One that never started is being undone in the background, and must not keep its pod from another try.
        if sandbox.ready.get().is_none() {
            Ok(())
        } else {
            stopped.context(|| format!("stop sandbox {}", sandbox.id()))
        }
    }

    /// Stops the sandbox, then removes it and its containers.
    pub async fn remove_sandbox(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        let (runtime, removing) = (self.clone(), sandbox.clone());
        task::detached(async move { runtime.dismantle(&removing).await })
            .await
            .context(|| format!("remove sandbox {}", sandbox.id()))
    }

    /// Undoes a failed start. If that fails too, the sandbox is listed until a retry succeeds.
    pub(super) async fn undo_sandbox(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if self.dismantle(sandbox).await.is_err() {
            self.sandboxes.insert(sandbox.id(), sandbox);
            self.discard_sandbox(sandbox);
        }
    }

    pub(super) fn discard_sandbox(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        let (runtime, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            netns::await_orphaned_plugins(sandbox.id()).await;
            task::until_done(|| runtime.remove_sandbox(&sandbox)).await;
        });
    }

    async fn halt(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.mark_stopped(sandbox);
        // Before the gate, which a start that hangs would hold.
        end_processes(sandbox).await?;
        fault::point("sandbox.killed")?;
        let mut is_released = sandbox.gate.write().await;
        if *is_released {
            return Ok(());
        }
        let stopped = sandbox.clone();
        let local = task::blocking(move || stopped.remove_cgroups().and_then(|()| files::unmount(&stopped.folder)));
        let network =
            async { if sandbox.isolation.host_network { Ok(()) } else { self.release_network(sandbox.id()).await } };
        let (local, network) = tokio::join!(local, network);
        network.and(local)?;
        *is_released = true;
        fault::point("sandbox.stopped")
    }

    async fn dismantle(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<()> {
        self.halt(sandbox).await?;
        for container in sandbox.containers() {
            self.remove_container(&container).await?;
        }
        let (folder, record) = (sandbox.folder.clone(), self.folders.sandbox_records().join(sandbox.id()));
        let _gate = sandbox.gate.write().await;
        task::blocking(move || {
            files::remove_files(&folder)?;
            fault::point("sandbox.cleared")?;
            linux::files::remove_file(&record)
        })
        .await?;
        if self.sandboxes.remove(sandbox.id()) {
            self.announce(ContainerEventType::ContainerDeletedEvent, sandbox.id(), sandbox);
        }
        Ok(())
    }
}

/// Has the shim kill and reap everything. A shim that does not is killed itself.
async fn end_processes(sandbox: &Sandbox) -> Result<()> {
    let Some(shim) = sandbox.shim.get().filter(|_| !sandbox.shim_ended.is_cancelled()) else { return Ok(()) };
    shim.tell(Action::ShutDown(true)).await;
    let ends_in_time = async || timeout(SHIM_PATIENCE, sandbox.shim_ended.cancelled()).await.is_ok();
    if ends_in_time().await {
        return Ok(());
    }
    // Its connection is still open, so the number is still its own.
    if let Some(pid) = sandbox.shim_pid().and_then(Pid::from_raw) {
        tracing::warn!(sandbox = sandbox.id(), %pid, "killing a shim that did not end its pod");
        process::send_signal(pid, libc::SIGKILL)?;
    }
    ensure!(ends_in_time().await, Timeout, "its shim does not end");
    Ok(())
}
