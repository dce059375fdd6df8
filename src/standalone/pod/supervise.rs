//! The life of one of a pod's containers.
//!
//! ```text
//! its turn ──► waiting ──► running ──► terminated ──► finished
//!                 ▲ │ obstacle              │ restart policy
//!                 └─┴──── back-off ◄────────┘
//! ```

use std::collections::HashMap;
use std::io::Read;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::actions::Target;
use super::container::Recipe;
use super::health::seconds;
use super::state::{self, Role};
use super::volumes::Volume;
use super::{Backoff, Obstacle, SandboxLost, Worker, environment};
use crate::error::Result;
use crate::proto::v1;
use crate::runtime::{Container, HOST_IMAGE, Sandbox};
use crate::standalone::logs;
use crate::standalone::object::{Json, containers, merge};
use crate::task::blocking;

/// A container that ran this long starts its back-off afresh.
const HEALTHY_RUN: i64 = 600;
/// What a process gets to stop in when a hook or another container has used up the grace period.
const LAST_GRACE: Duration = Duration::from_secs(2);
const MAX_MESSAGE: u64 = 4096;
/// How long `ErrImagePull` shows before `ImagePullBackOff` does.
const PULL_ERROR_SHOWN: Duration = Duration::from_secs(3);

impl Worker {
    /// Runs a container as often as its policy asks.
    pub(super) async fn supervise(
        &self,
        index: usize,
        sandbox: &Arc<Sandbox>,
        volumes: &Arc<Vec<Volume>>,
    ) -> Result<(), SandboxLost> {
        let is_under_way = self.state.borrow().slots[index].is_running();
        self.until_state(|state| is_under_way || state.is_turn_of(index)).await;
        let (mut crashes, mut is_outdated) = (Backoff::default(), false);
        loop {
            let (state, role, target) = {
                let slot = &self.state.borrow().slots[index];
                (slot.state.clone(), slot.role, slot.container.clone())
            };
            if let Some(container) = target.filter(|_| state["running"].is_set()) {
                self.update(index, |slot| slot.has_had_turn |= role == Role::App);
                is_outdated = self.attend(index, container).await;
                continue;
            }
            if let Some(ending) = state.get("terminated") {
                let again = self.restarts(role, ending["exitCode"].int());
                let gives_way = role == Role::App || (role == Role::Init && ending["exitCode"] == 0);
                self.update(index, |slot| {
                    (slot.finished, slot.has_had_turn) = (!again && !is_outdated, slot.has_had_turn || gives_way)
                });
                if !again && !is_outdated {
                    return Ok(());
                }
                if std::mem::take(&mut is_outdated) || ran_long(ending) {
                    crashes = Backoff::default();
                }
                self.back_off(index, crashes.next()).await;
            }
            self.launch_until_started(index, sandbox, volumes).await?;
        }
    }

    fn restarts(&self, role: Role, exit_code: i64) -> bool {
        match (role, self.pod()["spec"]["restartPolicy"].text()) {
            (Role::Sidecar, _) | (Role::App, "Always") => true,
            (_, policy) => policy != "Never" && exit_code != 0,
        }
    }

    fn container_spec(&self, index: usize) -> Value {
        containers(&self.pod()["spec"]).nth(index).cloned().unwrap_or_default()
    }

    fn target(&self, index: usize, container: Arc<Container>) -> Target {
        let address = self.state.borrow().facts["podIP"].plain();
        Target { container, spec: self.container_spec(index), address }
    }

    /// Watches over a running container until it has ended. Returns whether it was stopped for a new image.
    async fn attend(&self, index: usize, container: Arc<Container>) -> bool {
        let target = self.target(index, container);
        let verdict = tokio::select! {
            biased;
            () = target.container.exited() => None,
            verdict = self.watch_health(index, &target) => Some(verdict),
        };
        if let Some(verdict) = &verdict {
            self.note("Killing", &verdict.message);
            self.update(index, |slot| slot.ready = false);
            let grace = verdict
                .grace_seconds
                .map_or_else(|| self.pod()["spec"]["terminationGracePeriodSeconds"].clone(), Value::from);
            self.stop(index, Instant::now() + seconds(&grace)).await;
        }
        self.record_ending(index).await;
        verdict.is_some_and(|verdict| verdict.is_outdated)
    }

    async fn back_off(&self, index: usize, delay: Duration) {
        if delay.is_zero() {
            return;
        }
        let (pod, spec) = (self.pod(), self.container_spec(index));
        let (name, subject) = (spec["name"].text(), format!("{}_{}({})", pod.name(), pod.namespace(), pod.uid()));
        let message = format!("back-off {}s restarting failed container={name} pod={subject}", delay.as_secs());
        self.warn("BackOff", format!("Back-off restarting failed container {name} in pod {subject}"));
        self.update(index, |slot| slot.enter(state::waiting("CrashLoopBackOff", message)));
        let _ = timeout(delay, self.until_image_differs(index, &spec)).await;
    }

    async fn until_image_differs(&self, index: usize, spec: &Value) {
        self.until_pod(|pod| containers(&pod["spec"]).nth(index).is_some_and(|now| now["image"] != spec["image"]))
            .await;
    }

    /// Tries until the container has run, even if only to fail at once.
    async fn launch_until_started(
        &self,
        index: usize,
        sandbox: &Arc<Sandbox>,
        volumes: &Arc<Vec<Volume>>,
    ) -> Result<(), SandboxLost> {
        let mut failures = Backoff::after_first();
        loop {
            let (mut inputs, spec) = (self.pod.subscribe(), self.container_spec(index));
            if !sandbox.is_ready() {
                return Err(SandboxLost);
            }
            let Err(Obstacle { reason, cause }) = self.launch(index, &spec, sandbox, volumes).await else {
                return Ok(());
            };
            if !sandbox.is_ready() {
                return Err(SandboxLost);
            }
            self.warn("Failed", format!("{reason}: {cause}"));
            self.update(index, |slot| {
                slot.enter(state::waiting(reason, &cause));
                slot.has_had_turn |= slot.role == Role::App;
            });
            if reason == "ErrImagePull" {
                let announce = async {
                    sleep(PULL_ERROR_SHOWN).await;
                    let message = format!("Back-off pulling image {}: {cause}", spec["image"]);
                    self.update(index, |slot| slot.enter(state::waiting("ImagePullBackOff", message)));
                    std::future::pending().await
                };
                let wait = async {
                    tokio::select! { () = announce => {}, () = self.until_image_differs(index, &spec) => {} }
                };
                let _ = timeout(failures.next(), wait).await;
            } else {
                let _ = timeout(Backoff::FIRST, inputs.changed()).await;
            }
        }
    }

    async fn launch(
        &self,
        index: usize,
        spec: &Value,
        sandbox: &Arc<Sandbox>,
        volumes: &Arc<Vec<Volume>>,
    ) -> Result<(), Obstacle> {
        let (runtime, name) = (&self.standalone.runtime, spec["name"].text());
        let recipe = self.recipe(index, spec, volumes).await?;
        let attempt = recipe.attempt;
        let launching = self.launching.lock().await;
        let config = blocking(|| recipe.config()).await.map_err(Obstacle::named("CreateContainerConfigError"))?;
        let container =
            runtime.create_container(sandbox, config).await.map_err(Obstacle::named("CreateContainerError"))?;
        self.note("Created", format!("Created container: {name}"));
        let started = runtime.start_container(&container).await;
        self.update(index, |slot| {
            if slot.state["terminated"].is_set() {
                slot.enter(state::waiting("ContainerCreating", ""));
            }
            slot.hold(container.clone());
        });
        drop(launching);
        self.remove_runs_before(sandbox, name, attempt.saturating_sub(1)).await;
        if let Err(cause) = started {
            self.warn("FailedStart", cause);
            let _ = runtime.stop_container(&container, Duration::ZERO).await;
            self.record_ending(index).await;
            return Ok(());
        }
        self.note("Started", format!("Started container {name}"));
        if let Some(hook) = spec["lifecycle"].get("postStart")
            && let Err(cause) = self.target(index, container.clone()).hook(hook).await
        {
            self.warn("FailedPostStartHook", format!("PostStartHook failed: {cause}"));
            self.stop(index, Instant::now() + seconds(&self.pod()["spec"]["terminationGracePeriodSeconds"])).await;
        }
        self.update(index, |slot| {
            slot.enter(json!({"running": {"startedAt": state::time(container.status().started_at)}}))
        });
        Ok(())
    }

    async fn recipe(&self, index: usize, spec: &Value, volumes: &Arc<Vec<Volume>>) -> Result<Recipe, Obstacle> {
        let image = match spec["image"] == HOST_IMAGE {
            true => None,
            false => Some(self.image(&spec["image"], &spec["imagePullPolicy"]).await?),
        };
        let mut pod = Value::clone(&self.pod());
        merge(&mut pod["status"], &self.state.borrow().facts);
        let mut image_volumes = HashMap::new();
        for name in spec["volumeMounts"].items().iter().map(|mount| mount["name"].text()) {
            if let Some(source) = pod["spec"]["volumes"].find("name", name).get("image") {
                image_volumes.insert(name.to_owned(), self.image(&source["reference"], &source["pullPolicy"]).await?);
            }
        }
        let variables = self.standalone.store.read(|objects| environment::variables(objects, &pod, spec));
        Ok(Recipe {
            variables: variables.map_err(Obstacle::named("CreateContainerConfigError"))?,
            pod,
            container: spec.clone(),
            attempt: self.state.borrow().slots[index].attempt.map_or(0, |last| last + 1),
            image,
            volumes: volumes.clone(),
            image_volumes,
            folder: self.folder.clone(),
            seccomp_profiles: self.standalone.root.join("seccomp"),
        })
    }

    async fn remove_runs_before(&self, sandbox: &Sandbox, name: &str, attempt: u32) {
        for container in sandbox.containers().iter().filter(|_| attempt > 0) {
            if container.status().metadata.is_some_and(|run| run.name == name && run.attempt < attempt)
                && let Err(cause) = self.standalone.runtime.remove_container(container).await
            {
                self.warn("FailedRemove", cause);
            }
        }
    }

    /// Runs the preStop hook and then sends the stop signal, both within the deadline.
    pub(super) async fn stop(&self, index: usize, deadline: Instant) {
        let container = self.state.borrow().slots[index].container.clone();
        let Some(container) =
            container.filter(|container| container.status().state() == v1::ContainerState::ContainerRunning)
        else {
            return;
        };
        let target = self.target(index, container);
        if let Some(hook) = target.spec["lifecycle"].get("preStop")
            && let Ok(Err(cause)) = timeout_at(deadline, target.hook(hook)).await
        {
            self.warn("FailedPreStopHook", format!("PreStopHook failed: {cause}"));
        }
        let grace = deadline.checked_duration_since(Instant::now()).unwrap_or(LAST_GRACE);
        while let Err(cause) = self.standalone.runtime.stop_container(&target.container, grace).await {
            self.warn("FailedKillContainer", cause);
            sleep(LAST_GRACE).await;
        }
    }

    /// Puts the ending of the slot's newest run into its state, unless that has been done.
    pub(super) async fn record_ending(&self, index: usize) {
        let container = {
            let slot = &self.state.borrow().slots[index];
            let recorded =
                [&slot.state, &slot.last_state].iter().any(|state| state["terminated"]["containerID"] == slot.id);
            slot.container.clone().filter(|_| !recorded)
        };
        let Some(status) = container.map(|container| container.status()) else { return };
        let spec = self.container_spec(index);
        let file = self.folder.ending(spec["name"].text());
        let log = (spec["terminationMessagePolicy"] == "FallbackToLogsOnError" && status.exit_code != 0)
            .then(|| status.log_path.clone());
        let read = move || {
            let mut message = Vec::new();
            std::fs::File::open(file)?.take(MAX_MESSAGE).read_to_end(&mut message)?;
            log.filter(|_| message.is_empty()).map_or(Ok(message), |log| logs::last_words(log.as_ref()))
        };
        let written = String::from_utf8_lossy(&blocking(read).await.unwrap_or_default()).into_owned();
        let message = [status.message.as_str(), &written]
            .into_iter()
            .filter(|part| !part.is_empty())
            .collect::<Vec<_>>()
            .join(": ");
        self.update(index, |slot| match status.state() {
            v1::ContainerState::ContainerExited => slot.enter(slot.terminated(&status, &message)),
            _ => slot.lose(),
        });
    }
}

fn ran_long(ending: &Value) -> bool {
    let [start, end] = ["startedAt", "finishedAt"].map(|field| ending[field].time().map_or(0, |time| time.as_second()));
    start > 0 && end - start >= HEALTHY_RUN
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn restarts_wait_longer_each_time_until_a_run_lasts_ten_minutes() {
        let mut backoff = Backoff::default();
        assert_eq!([(); 9].map(|()| backoff.next().as_secs()), [0, 10, 20, 40, 80, 160, 300, 300, 300]);
        let run = |end: &str| json!({"startedAt": "2027-01-01T00:00:00Z", "finishedAt": end});
        assert!(ran_long(&run("2027-01-01T00:10:00Z")) && !ran_long(&run("2027-01-01T00:09:59Z")));
    }
}
