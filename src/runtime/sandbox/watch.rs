//! Following a sandbox's shim, from its launch or adoption to its end.

use std::collections::HashSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Sandbox, files};
use crate::proto::v1::ContainerEventType;
use crate::runtime::Runtime;
use crate::shim::client::Shim;
use crate::shim::protocol::event::Body;
use crate::task;

impl Runtime {
    /// Takes up a recorded sandbox whose containers are already registered.
    pub(in crate::runtime) fn adopt_sandbox(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        is_this_boot: bool,
        connected: &HashSet<String>,
    ) {
        let ready = files::read_ready(&sandbox.folder);
        if let Some(ready) = &ready {
            sandbox.shim_pid.store(ready.shim_pid, Ordering::Relaxed);
        }
        match Shim::connect(&files::shim_socket(&sandbox.folder)).ok().filter(|_| is_this_boot) {
            Some(shim) => self.watch(sandbox, shim),
            None => self.shim_ended(sandbox),
        }
        match ready {
            // Its start or its removal was cut short.
            None if is_this_boot => self.discard_sandbox(sandbox),
            ready => drop(sandbox.ready.set(ready.unwrap_or_default())),
        }
        if sandbox.is_ready() && !sandbox.isolation.host_network && !connected.contains(sandbox.id()) {
            tracing::error!(
                sandbox = sandbox.id(),
                "stopping a pod whose network record is lost, since its address counts as free"
            );
            let (runtime, sandbox) = (self.clone(), sandbox.clone());
            tokio::spawn(async move { task::until_done(|| runtime.stop_sandbox(&sandbox)).await });
        }
    }

    pub(super) fn watch(self: &Arc<Self>, sandbox: &Arc<Sandbox>, shim: Arc<Shim>) {
        sandbox.shim.get_or_init(|| shim.clone());
        let (runtime, sandbox) = (self.clone(), sandbox.clone());
        tokio::spawn(async move {
            while let Some(event) = shim.next_event().await {
                runtime.take_event(&sandbox, event);
            }
            runtime.shim_ended(&sandbox);
        });
    }

    fn take_event(self: &Arc<Self>, sandbox: &Arc<Sandbox>, event: Body) {
        match event {
            Body::Greeting(greeting) => {
                sandbox.shim_pid.store(greeting.shim_pid, Ordering::Relaxed);
                // What changed before the shim took our connection is only in the status files.
                for container in sandbox.containers() {
                    self.refresh(&container);
                    if greeting.starting.iter().any(|id| id == container.id()) {
                        container.mark_start_requested();
                    }
                }
                sandbox.caught_up.cancel();
                if greeting.pause_exited {
                    self.mark_stopped(sandbox);
                }
            }
            Body::Status(status) => {
                if let Some(container) =
                    self.containers.get(&status.id).filter(|found| Arc::ptr_eq(found.sandbox(), sandbox))
                {
                    self.take_status(&container, status);
                }
            }
            Body::PauseExited(_) => self.mark_stopped(sandbox),
            Body::Started(_) | Body::Failed(_) | Body::ExecExited(_) => {}
        }
    }

    /// After an orderly end nothing is running. Otherwise nobody is left to log or reap, so the pod is killed.
    fn shim_ended(self: &Arc<Self>, sandbox: &Arc<Sandbox>) {
        if !sandbox.stopped.is_cancelled() {
            let _ = sandbox
                .pause_cgroup()
                .kill()
                .inspect_err(|cause| tracing::warn!(%cause, "could not end a pause process"));
        }
        self.mark_stopped(sandbox);
        for container in sandbox.containers() {
            self.refresh(&container);
            if container.is_active() {
                self.declare_lost(&container, "the pod's shim ended first");
            }
        }
        sandbox.caught_up.cancel();
        sandbox.shim_ended.cancel();
    }

    pub(super) fn mark_stopped(&self, sandbox: &Arc<Sandbox>) {
        let was_ready = sandbox.is_ready();
        sandbox.stopped.cancel();
        if was_ready {
            self.announce(ContainerEventType::ContainerStoppedEvent, sandbox.id(), sandbox);
        }
    }
}
