//! One worker for each pod does what a kubelet would.
//!
//! ```text
//! adopt ─► place ─► volumes ─► sandbox ─► containers ─► stop ─► (deleted) ─► remove
//!                                 ▲           │ sandbox lost
//!                                 └───────────┘
//! ```
//! A deletion, a deadline or an eviction goes straight to "stop" from any step before it.

mod actions;
mod container;
mod environment;
mod files_volume;
mod folder;
mod health;
mod images;
mod placement;
pub mod resources;
mod sandbox;
mod security;
mod setup;
mod state;
mod supervise;
mod upkeep;
mod volumes;

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::{join_all, try_join_all};
use jiff::Timestamp;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::watch;
use tokio::time::{Instant, sleep, timeout};

pub use self::folder::Folder;
use self::health::seconds;
use self::state::Role;
pub use self::state::{Slot, Stage, State};
use super::object::{Json, Object, after, merge, now};
use super::{Standalone, controllers, services};
use crate::error::{Error, Result};
use crate::image::Progress;
use crate::runtime::Sandbox;
use crate::task::blocking;

/// A pod that has left its Services gets this long to answer the connections that were just sent to it.
const DRAIN: Duration = Duration::from_millis(200);

/// Why a container cannot start yet: its waiting reason, and the cause.
struct Obstacle {
    reason: &'static str,
    cause: Error,
}

impl Obstacle {
    fn named(reason: &'static str) -> impl Fn(Error) -> Self {
        move |cause| Self { reason, cause }
    }
}

struct SandboxLost;

/// Kubernetes' delays: none, then 10 s doubling to 300 s.
#[derive(Default)]
struct Backoff(Duration);

impl Backoff {
    const FIRST: Duration = Duration::from_secs(10);
    const LONGEST: Duration = Duration::from_secs(300);

    fn after_first() -> Self {
        Self(Self::FIRST)
    }

    fn next(&mut self) -> Duration {
        let delay = self.0;
        self.0 = (delay * 2).clamp(Self::FIRST, Self::LONGEST);
        delay
    }
}

pub struct Worker {
    standalone: Arc<Standalone>,
    /// The pod's newest spec and metadata. It also signals a change in any ConfigMap or Secret beside it.
    pod: watch::Sender<Object>,
    pub state: watch::Sender<State>,
    pub folder: Folder,
    /// By image: how far its pull has come, and whether it has ended.
    pulls: Mutex<BTreeMap<String, (Progress, bool)>>,
    /// Held while something is being made that `state` does not have yet; stopping waits for it.
    launching: tokio::sync::Mutex<()>,
}

impl Worker {
    pub fn new(standalone: Arc<Standalone>, pod: Object) -> Self {
        Self {
            folder: standalone.pod_folder(pod.uid()),
            standalone,
            state: watch::Sender::new(State::resume(&pod)),
            pod: watch::Sender::new(pod),
            pulls: Mutex::default(),
            launching: ().into(),
        }
    }

    pub fn pod(&self) -> Object {
        self.pod.borrow().clone()
    }

    /// Tells the worker of a new version of its pod.
    pub fn tell(&self, pod: Object) {
        self.pod.send_if_modified(|known| !Arc::ptr_eq(&std::mem::replace(known, pod), known));
    }

    /// Tells the worker that its pod's object is gone, so that nothing waits for a graceful stop.
    pub fn abandon(&self) {
        let ending = json!({"metadata": {"deletionTimestamp": now(), "deletionGracePeriodSeconds": 0}});
        self.pod.send_modify(|pod| merge(Arc::make_mut(pod), &ending));
    }

    /// Makes the worker look at its ConfigMaps and Secrets again.
    pub fn nudge(&self) {
        self.pod.send_modify(|_| ());
    }

    pub async fn until_state(&self, holds: impl Fn(&State) -> bool) {
        // The sender is part of `self`, so waiting cannot fail.
        let _ = self.state.subscribe().wait_for(holds).await;
    }

    async fn until_pod(&self, holds: impl Fn(&Object) -> bool) {
        let _ = self.pod.subscribe().wait_for(holds).await;
    }

    fn update(&self, index: usize, change: impl FnOnce(&mut Slot)) {
        self.state.send_modify(|state| change(&mut state.slots[index]));
    }

    fn note(&self, reason: &'static str, message: impl ToString) {
        let pod = self.pod();
        self.standalone.store.change(|objects| objects.note(&pod, reason, message));
    }

    fn warn(&self, reason: &'static str, message: impl ToString) {
        let pod = self.pod();
        self.standalone.store.change(|objects| objects.warn(&pod, reason, message));
    }

    /// Repeats a step of teardown until it succeeds.
    async fn persist<F: Future<Output = Result<()>>>(&self, reason: &'static str, step: impl Fn() -> F) {
        let mut delay = Duration::from_millis(100);
        while let Err(cause) = step().await {
            self.warn(reason, cause);
            sleep(delay).await;
            delay = (delay * 2).min(Backoff::FIRST);
        }
    }

    fn publish(&self) {
        let pod = self.pod();
        self.standalone.store.change(|objects| {
            if let Some(stored) = objects.current(&pod).filter(|stored| !stored.is_finished()) {
                let status = self.state.borrow().status(&stored);
                objects.set_status(&stored, status);
            }
        });
    }

    /// Sees the pod through, from wherever it stands until its object is gone.
    pub async fn run(&self, sandboxes: Vec<Arc<Sandbox>>) {
        self.adopt(sandboxes).await;
        let publishing = async {
            let mut changes = self.state.subscribe();
            while {
                self.publish();
                changes.changed().await.is_ok()
            } {}
        };
        tokio::select! {
            biased;
            () = Box::pin(self.live_and_stop()) => self.publish(),
            () = publishing => {}
        }
        self.until_pod(|pod| pod.is_deleting()).await;
        self.remove().await;
    }

    async fn live_and_stop(&self) {
        while self.state.borrow().stage == Stage::Living {
            let outcome = tokio::select! {
                biased;
                () = self.until_interrupted() => Ok(()),
                outcome = self.live() => outcome,
            };
            match outcome {
                Ok(()) => self.stop_containers().await,
                Err(SandboxLost) => {
                    self.note("SandboxChanged", "Pod sandbox changed, it will be killed and re-created.");
                    self.stop_sandbox().await;
                }
            }
        }
        self.stop_sandbox().await;
        self.persist("FailedUnmount", || self.in_folder(Folder::release)).await;
        self.state.send_modify(|state| {
            state.stage = Stage::Stopped;
            let waited = state
                .slots
                .iter_mut()
                .filter(|slot| slot.exit_code().is_none() && slot.last_state["terminated"].is_set());
            waited.for_each(|slot| slot.state = slot.last_state.clone());
        });
    }

    /// Returns once there is nothing left to run.
    async fn live(&self) -> Result<(), SandboxLost> {
        self.place().await;
        if self.cannot_go_on() {
            return Ok(());
        }
        let inputs = self.pod.subscribe();
        let volumes = self.mount_volumes().await;
        let sandbox = self.ensure_sandbox().await;
        let count = self.state.borrow().slots.len();
        let containers = async {
            try_join_all((0..count).map(|index| self.supervise(index, &sandbox, &volumes))).await?;
            std::future::pending().await
        };
        let course = async {
            self.until_state(State::has_run_its_course).await;
            drop(self.launching.lock().await);
        };
        tokio::select! {
            biased;
            () = course => Ok(()),
            lost = containers => lost,
            () = self.refresh_volumes(inputs) => Ok(()),
        }
    }

    /// A pod that never restarts gets no second sandbox once a container has run.
    fn cannot_go_on(&self) -> bool {
        let state = self.state.borrow();
        let lost = state.sandbox.as_ref().is_none_or(|sandbox| !sandbox.is_ready());
        lost && self.pod()["spec"]["restartPolicy"] == "Never" && state.slots.iter().any(|slot| slot.attempt.is_some())
    }

    async fn until_interrupted(&self) {
        let failure = tokio::select! {
            biased;
            () = self.until_pod(|pod| pod.is_deleting()) => None,
            () = self.until_deadline() => Some(("DeadlineExceeded", "Pod was active on the node longer than the specified deadline".into())),
            message = self.upkeep() => Some(("Evicted", message)),
        };
        if let Some((reason, message)) = &failure {
            self.warn(reason, message);
        }
        self.state.send_modify(|state| state.failure = failure);
        drop(self.launching.lock().await);
    }

    async fn until_deadline(&self) {
        self.until_state(|state| state.facts["startTime"].is_set()).await;
        let start = self.state.borrow().facts["startTime"].time().unwrap_or_default();
        loop {
            let allowed = self.pod()["spec"]["activeDeadlineSeconds"].as_i64();
            let left = |seconds| {
                Duration::try_from(after(start, seconds).duration_since(Timestamp::now())).unwrap_or_default()
            };
            let changed = self.until_pod(|pod| pod["spec"]["activeDeadlineSeconds"].as_i64() != allowed);
            if timeout(allowed.map_or(Duration::MAX, left), changed).await.is_err() {
                return;
            }
        }
    }

    /// Stops the containers together, and then the sidecars from the last to the first.
    async fn stop_containers(&self) {
        self.state.send_modify(|state| state.stage = Stage::Stopping);
        let grace_of = |pod: &Value| {
            seconds(pod["metadata"]["deletionGracePeriodSeconds"].or(&pod["spec"]["terminationGracePeriodSeconds"]))
        };
        let (pod, began) = (self.pod(), Instant::now());
        let grace = grace_of(&pod);
        let in_order = async {
            if pod.is_deleting()
                && self.standalone.store.read(|objects| services::selects(objects, &pod))
                && self.is_serving()
            {
                self.standalone.until_routed().await;
                sleep(DRAIN).await;
            }
            let roles: Vec<Role> = self.state.borrow().slots.iter().map(|slot| slot.role).collect();
            let (sidecars, others): (Vec<_>, Vec<_>) =
                (0..roles.len()).partition(|index| roles[*index] == Role::Sidecar);
            join_all(others.into_iter().map(|index| self.stop_and_record(index, began + grace))).await;
            for index in sidecars.into_iter().rev() {
                self.stop_and_record(index, began + grace).await;
            }
        };
        // A second deletion may shorten the grace period. What still runs then goes with the sandbox.
        let cut_short = async {
            self.until_pod(|pod| grace_of(pod) < grace || pod["metadata"]["deletionGracePeriodSeconds"] == 0).await;
            sleep(grace_of(&self.pod())).await;
        };
        tokio::select! {
            () = in_order => {}
            () = cut_short => {}
        }
    }

    fn is_serving(&self) -> bool {
        self.state.borrow().slots.iter().all(|slot| slot.ready)
    }

    async fn stop_and_record(&self, index: usize, deadline: Instant) {
        let running =
            Some(&self.state.borrow().slots[index]).filter(|slot| slot.is_running()).map(|slot| slot.name.clone());
        running.into_iter().for_each(|name| self.note("Killing", format!("Stopping container {name}")));
        self.stop(index, deadline).await;
        self.record_ending(index).await;
    }

    async fn stop_sandbox(&self) {
        let (sandbox, count) = {
            let state = self.state.borrow();
            (state.sandbox.clone(), state.slots.len())
        };
        let Some(sandbox) = sandbox else { return };
        self.persist("FailedKillPod", || self.standalone.runtime.stop_sandbox(&sandbox)).await;
        for index in 0..count {
            self.record_ending(index).await;
            self.update(index, |slot| (slot.has_had_turn, slot.finished) = (false, false));
        }
    }

    async fn in_folder(&self, work: fn(&Folder) -> Result<()>) -> Result<()> {
        let folder = self.folder.clone();
        blocking(move || work(&folder)).await
    }

    async fn remove(&self) {
        let (pod, store, sandbox) = (self.pod(), &self.standalone.store, self.state.borrow().sandbox.clone());
        if let Some(sandbox) = sandbox {
            self.persist("FailedRemovePodSandBox", || self.standalone.runtime.remove_sandbox(&sandbox)).await;
        }
        self.persist("FailedUnmount", || self.in_folder(Folder::remove)).await;
        store.change(|objects| match objects.current(&pod) {
            // The garbage collector removes it once its Job has counted it.
            Some(stored) if controllers::is_uncounted(&stored) => objects.delete(&stored, Some(0)),
            _ => objects.remove(&pod),
        });
        store.until(|objects| objects.current(&pod).is_none().then_some(())).await;
        self.state.send_modify(|state| state.stage = Stage::Removed);
    }
}
