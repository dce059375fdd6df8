//! What comes before a pod's containers: a place, volumes and a sandbox.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::container::NAME_LABEL;
use super::folder;
use super::state::{self, Role};
use super::volumes::{self, Volume};
use super::{Backoff, Worker, placement, sandbox};
use crate::error::Result;
use crate::proto::v1::ContainerState;
use crate::runtime::{Owner, Sandbox};
use crate::standalone::node;
use crate::standalone::object::{Json, Object, now};
use crate::task::blocking;

const RETRY: Duration = Duration::from_secs(2);

impl Worker {
    /// Takes over what an earlier daemon left of this pod. `sandboxes` are its own, oldest first.
    pub(super) async fn adopt(&self, mut sandboxes: Vec<Arc<Sandbox>>) {
        let newest = sandboxes.pop();
        for sandbox in &sandboxes {
            self.persist("FailedRemovePodSandBox", || self.standalone.runtime.remove_sandbox(sandbox)).await;
        }
        let mut containers: Vec<_> = newest
            .iter()
            .flat_map(|sandbox| sandbox.containers())
            .map(|container| (container.status(), container))
            .collect();
        containers.sort_by_key(|(status, _)| status.created_at);
        self.state.send_modify(|state| state.sandbox = newest);
        for (status, container) in containers {
            let index =
                self.state.borrow().slots.iter().position(|slot| status.labels.get(NAME_LABEL) == Some(&slot.name));
            let Some(index) = index.filter(|_| status.state() != ContainerState::ContainerCreated) else {
                self.persist("FailedRemove", || self.standalone.runtime.remove_container(&container)).await;
                continue;
            };
            if status.metadata.as_ref().map(|run| run.attempt) < self.state.borrow().slots[index].attempt {
                continue;
            }
            let running = json!({"running": {"startedAt": state::time(status.started_at)}});
            self.update(index, |slot| {
                let known = slot.id.clone();
                slot.hold(container);
                // A container that ran on keeps its readiness, so that its Service sees no gap.
                if status.state() == ContainerState::ContainerRunning && !(known == slot.id && slot.is_running()) {
                    slot.enter(running);
                }
            });
            if status.state() != ContainerState::ContainerRunning {
                self.record_ending(index).await;
            }
        }
        self.state.send_modify(|state| {
            state
                .slots
                .iter_mut()
                .filter(|slot| slot.is_running() && slot.container.is_none())
                .for_each(|slot| slot.lose())
        });
    }

    /// Waits until nothing keeps the pod off this machine, and gives it its start time.
    pub(super) async fn place(&self) {
        let store = &self.standalone.store;
        while self.state.borrow().facts["startTime"].is_null() {
            let (pod, time) = (self.pod(), now());
            let obstacle = store.change(|objects| {
                let obstacle = placement::obstacle(objects, &pod);
                match &obstacle {
                    Some(why) => objects.warn(&pod, "FailedScheduling", why),
                    // Stored at once, so that the next pod to want a port or a claim finds it taken.
                    None => drop(objects.edit(&pod, |pod| pod["status"]["startTime"] = time.clone())),
                }
                obstacle
            });
            self.state.send_modify(|state| {
                state.unschedulable.clone_from(&obstacle);
                state.facts["startTime"] = if obstacle.is_none() { time } else { Value::Null };
            });
            match obstacle {
                Some(_) => store.until(|objects| (placement::obstacle(objects, &pod) != obstacle).then_some(())).await,
                None => self.note(
                    "Scheduled",
                    format!("Successfully assigned {}/{} to {}", pod.namespace(), pod.name(), *node::NAME),
                ),
            }
        }
    }

    /// Waits until every volume can be set up.
    pub(super) async fn mount_volumes(&self) -> Arc<Vec<Volume>> {
        loop {
            let mut inputs = self.pod.subscribe();
            match self.realise_volumes(|_| true).await {
                Ok(volumes) => return Arc::new(volumes),
                Err(cause) => self.warn("FailedMount", cause),
            }
            let _ = timeout(RETRY, inputs.changed()).await;
        }
    }

    /// Keeps mounted files in step with their objects. If one goes missing, the files stay as they are.
    pub(super) async fn refresh_volumes(&self, mut inputs: watch::Receiver<Object>) {
        while inputs.changed().await.is_ok() {
            if let Err(cause) = self.realise_volumes(Volume::is_live).await {
                self.warn("FailedVolumeUpdate", cause);
            }
        }
    }

    async fn realise_volumes(&self, wanted: fn(&Volume) -> bool) -> Result<Vec<Volume>> {
        let pod = self.pod();
        let mut planned =
            self.standalone.store.read(|objects| volumes::plan(&self.standalone, objects, &pod, &self.folder))?;
        planned.retain(wanted);
        if planned.is_empty() {
            return Ok(planned);
        }
        let _launching = self.launching.lock().await;
        blocking(move || {
            planned.iter().try_for_each(|volume| volume.realise(&pod["spec"]["securityContext"])).map(|()| planned)
        })
        .await
    }

    /// The sandbox that is running, or else a new one.
    pub(super) async fn ensure_sandbox(&self) -> Arc<Sandbox> {
        let mut failures = Backoff::after_first();
        loop {
            match self.try_sandbox().await {
                Ok(sandbox) => return sandbox,
                Err(cause) => self.warn("FailedCreatePodSandBox", format!("Failed to create pod sandbox: {cause}")),
            }
            sleep(failures.next()).await;
        }
    }

    async fn try_sandbox(&self) -> Result<Arc<Sandbox>> {
        let (pod, runtime) = (self.pod(), &self.standalone.runtime);
        let name_server = match sandbox::needs_bridge(&pod["spec"]) {
            true => Some(self.standalone.name_server().await?),
            false => None,
        };
        let old = self.state.borrow().sandbox.clone();
        let _turn = self.standalone.starts.acquire().await?;
        let _launching = self.launching.lock().await;
        let sandbox = match old {
            Some(running) if running.is_ready() => running,
            old => {
                let attempt =
                    old.as_ref().and_then(|old| old.config().metadata.as_ref()).map_or(0, |old| old.attempt + 1);
                if let Some(old) = old {
                    runtime.remove_sandbox(&old).await?;
                }
                let config = sandbox::config(&pod, attempt, &self.folder.logs(), name_server);
                let sandbox =
                    runtime.run_sandbox(Owner::Standalone, config, pod["spec"]["runtimeClassName"].plain()).await?;
                self.state.send_modify(|state| {
                    state.sandbox = Some(sandbox.clone());
                    // Init containers prepare a sandbox, so a new one needs them again.
                    let done =
                        state.slots.iter_mut().filter(|slot| slot.role == Role::Init && slot.exit_code() == Some(0));
                    done.for_each(|slot| slot.enter(state::waiting("PodInitializing", "")));
                });
                sandbox
            }
        };
        self.take_address(&pod, &sandbox).await?;
        Ok(sandbox)
    }

    /// Puts the sandbox's address into the pod's status and its `/etc/hosts`.
    async fn take_address(&self, pod: &Value, sandbox: &Sandbox) -> Result<()> {
        let host_address = node::address().to_string();
        let address = sandbox
            .status()
            .network
            .map(|network| network.ip)
            .filter(|ip| !ip.is_empty())
            .unwrap_or(host_address.clone());
        if self.state.borrow().facts["podIP"] != address || !self.folder.etc("hosts").exists() {
            let (path, hosts) = (self.folder.etc("hosts"), sandbox::hosts_file(pod, &address));
            blocking(move || folder::write(&path, hosts.as_bytes(), 0o644)).await?;
        }
        self.state
            .send_modify(|state| (state.facts["hostIP"], state.facts["podIP"]) = (host_address.into(), address.into()));
        Ok(())
    }
}
