//! What a worker knows about its pod, and the status that follows from it.

use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::resources;
use crate::proto::v1;
use crate::runtime::{Container, Sandbox};
use crate::standalone::object::{Json, compact, condition, container_statuses, containers, time_text};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Role {
    Init,
    Sidecar,
    App,
}

/// One of the spec's containers, over all its runs.
pub struct Slot {
    pub name: String,
    pub role: Role,
    /// The newest run, and its number.
    pub container: Option<Arc<Container>>,
    pub attempt: Option<u32>,
    pub id: Value,
    pub image_id: Value,
    /// As in the pod's status: one of `waiting`, `running` and `terminated`.
    pub state: Value,
    pub last_state: Value,
    pub started: bool,
    pub ready: bool,
    /// It has been tried, so the next container may start.
    pub has_had_turn: bool,
    /// It will not run again.
    pub finished: bool,
}

/// How far the pod's end has come.
#[derive(Clone, Copy, Default, PartialEq, Eq, PartialOrd, Ord)]
pub enum Stage {
    #[default]
    Living,
    Stopping,
    Stopped,
    /// Nothing of it is left on the machine.
    Removed,
}

#[derive(Default)]
pub struct State {
    pub stage: Stage,
    pub sandbox: Option<Arc<Sandbox>>,
    /// `startTime`, `hostIP` and `podIP`.
    pub facts: Value,
    pub unschedulable: Option<String>,
    /// A reason and a message that fail the pod whatever its containers do.
    pub failure: Option<(&'static str, String)>,
    pub slots: Vec<Slot>,
}

pub fn waiting(reason: &str, message: impl ToString) -> Value {
    json!({"waiting": compact(json!({"reason": reason, "message": message.to_string()}))})
}

pub fn time(nanoseconds: i64) -> Value {
    Timestamp::from_nanosecond(nanoseconds.into()).map_or(Value::Null, time_text)
}

impl Slot {
    pub fn exit_code(&self) -> Option<i64> {
        self.state["terminated"]["exitCode"].as_i64()
    }

    pub fn is_running(&self) -> bool {
        self.state["running"].is_set()
    }

    /// Moves on to a new state. An ending that is left behind becomes the last state.
    pub fn enter(&mut self, state: Value) {
        let old = std::mem::replace(&mut self.state, state);
        if old["terminated"].is_set() && old["terminated"]["containerID"] != self.state["terminated"]["containerID"] {
            self.last_state = old;
        }
        (self.started, self.ready) = (false, self.role == Role::Init && self.exit_code() == Some(0));
    }

    /// Takes on a run of the container.
    pub fn hold(&mut self, container: Arc<Container>) {
        let status = container.status();
        self.attempt = status.metadata.map(|metadata| metadata.attempt);
        (self.id, self.image_id) = (format!("hull://{}", status.id).into(), status.image_ref.into());
        self.container = Some(container);
    }

    pub fn terminated(&self, status: &v1::ContainerStatus, message: &str) -> Value {
        json!({"terminated": compact(json!({
            "exitCode": status.exit_code,
            "reason": status.reason,
            "message": message,
            "startedAt": time(status.started_at),
            "finishedAt": time(status.finished_at),
            "containerID": self.id,
        }))})
    }

    /// For a container that never ran, or of which the runtime has no record.
    pub fn lose(&mut self) {
        let message = "The container could not be located when the pod was terminated";
        let ending =
            json!({"exitCode": 137, "reason": "ContainerStatusUnknown", "message": message, "containerID": self.id});
        self.enter(json!({"terminated": compact(ending)}));
    }

    fn status(&self, spec: &Value) -> Value {
        let mut status = compact(json!({
            "name": self.name,
            "image": spec["image"],
            "containerID": self.id,
            "state": self.state,
            "lastState": self.last_state,
            "restartCount": self.attempt.unwrap_or(0),
            "started": self.started,
            "ready": self.ready,
        }));
        status["imageID"] = self.image_id.text().into();
        status
    }
}

impl State {
    /// Picks up from a pod's stored status, which a new pod has none of.
    pub fn resume(pod: &Value) -> Self {
        let inits = pod["spec"]["initContainers"].items().len();
        let first_state = waiting(if inits > 0 { "PodInitializing" } else { "ContainerCreating" }, "");
        let slot = |(index, spec): (usize, &Value)| {
            let stored = container_statuses(pod).nth(index).unwrap_or(&Value::Null);
            Slot {
                name: spec["name"].plain(),
                role: match (index < inits, spec["restartPolicy"].is_set()) {
                    (true, true) => Role::Sidecar,
                    (true, false) => Role::Init,
                    (false, _) => Role::App,
                },
                container: None,
                attempt: stored["containerID"].is_set().then(|| stored["restartCount"].int() as u32),
                id: stored["containerID"].clone(),
                image_id: stored["imageID"].clone(),
                state: stored["state"].or(&first_state).clone(),
                last_state: stored["lastState"].or(&json!({})).clone(),
                started: stored["started"].flag(),
                ready: stored["ready"].flag(),
                has_had_turn: false,
                finished: false,
            }
        };
        let status = &pod["status"];
        Self {
            stage: if pod.is_finished() { Stage::Stopped } else { Stage::Living },
            facts: json!({"startTime": status["startTime"], "hostIP": status["hostIP"], "podIP": status["podIP"]}),
            slots: containers(&pod["spec"]).enumerate().map(slot).collect(),
            ..Self::default()
        }
    }

    fn with_role(&self, role: Role) -> impl Iterator<Item = &Slot> {
        self.slots.iter().filter(move |slot| slot.role == role)
    }

    /// Whether the containers before this one let it start.
    pub fn is_turn_of(&self, index: usize) -> bool {
        self.slots[..index].iter().all(|slot| slot.has_had_turn)
    }

    /// Whether there is nothing left to run but sidecars.
    pub fn has_run_its_course(&self) -> bool {
        self.with_role(Role::App).all(|slot| slot.finished)
            || self.with_role(Role::Init).any(|slot| slot.finished && slot.exit_code() != Some(0))
    }

    /// The exit code of the first container that failed, sidecars apart; else zero.
    pub fn exit_code(&self) -> i32 {
        let codes = self.slots.iter().filter(|slot| slot.role != Role::Sidecar).filter_map(Slot::exit_code);
        { codes }.find(|code| *code != 0).unwrap_or(self.failure.is_some().into()) as i32
    }

    fn phase(&self) -> &'static str {
        let has_run = |slot: &Slot| slot.state["waiting"].is_null() || slot.last_state["terminated"].is_set();
        match self.stage >= Stage::Stopped {
            true if self.failure.is_none() && self.with_role(Role::App).all(|slot| slot.exit_code() == Some(0)) => {
                "Succeeded"
            }
            true => "Failed",
            false if self.with_role(Role::App).all(has_run) => "Running",
            false => "Pending",
        }
    }

    /// The pod's status. `pod` is its stored version, whose conditions keep their times.
    pub fn status(&self, pod: &Value) -> Value {
        let (phase, spec) = (self.phase(), &pod["spec"]);
        let mut status = json!({"phase": phase, "qosClass": resources::qos_class(spec), "observedGeneration": pod["metadata"]["generation"]});
        if self.facts["startTime"].is_null() {
            let refusal =
                self.unschedulable.iter().map(|why| condition(pod, "PodScheduled", false, "Unschedulable", why));
            status["conditions"] = refusal.collect();
            return compact(status);
        }
        status["conditions"] = self.conditions(pod, phase);
        for (field, value) in self.facts.entries().iter().filter(|(_, value)| value.is_set()) {
            status[field] = value.clone();
            if field.ends_with("IP") {
                status[format!("{field}s")] = json!([{"ip": value}]);
            }
        }
        if let Some((reason, message)) = self.failure.as_ref().filter(|_| phase == "Failed") {
            (status["reason"], status["message"]) = (json!(reason), json!(message));
        }
        let mut statuses = self.slots.iter().zip(containers(spec)).map(|(slot, spec)| slot.status(spec));
        status["initContainerStatuses"] = statuses.by_ref().take(spec["initContainers"].items().len()).collect();
        status["containerStatuses"] = statuses.collect();
        compact(status)
    }

    fn conditions(&self, pod: &Value, phase: &str) -> Value {
        let names = |is_behind: &dyn Fn(&Slot) -> bool| {
            self.slots.iter().filter(|slot| is_behind(slot)).map(|slot| &*slot.name).collect::<Vec<_>>().join(" ")
        };
        let apps_began = self.with_role(Role::App).any(|slot| slot.attempt.is_some());
        let incomplete = names(&|slot| {
            !apps_began && slot.role != Role::App && !if slot.role == Role::Init { slot.ready } else { slot.started }
        });
        let unready = names(&|slot| slot.role != Role::Init && !slot.ready);
        let readiness = |kind: &str| match phase {
            "Succeeded" => condition(pod, kind, false, "PodCompleted", ""),
            "Failed" => condition(pod, kind, false, "PodFailed", ""),
            _ if unready.is_empty() => condition(pod, kind, true, "", ""),
            _ => condition(
                pod,
                kind,
                false,
                "ContainersNotReady",
                &format!("containers with unready status: [{unready}]"),
            ),
        };
        let initialized = match incomplete.as_str() {
            "" => condition(pod, "Initialized", true, if phase == "Succeeded" { "PodCompleted" } else { "" }, ""),
            names => condition(
                pod,
                "Initialized",
                false,
                "ContainersNotInitialized",
                &format!("containers with incomplete status: [{names}]"),
            ),
        };
        let has_sandbox = self.sandbox.as_ref().is_some_and(|sandbox| sandbox.is_ready());
        json!([
            condition(pod, "PodReadyToStartContainers", has_sandbox, "", ""),
            initialized,
            readiness("Ready"),
            readiness("ContainersReady"),
            condition(pod, "PodScheduled", true, "", ""),
        ])
    }
}
