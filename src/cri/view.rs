//! The pods that one socket's clients can see, and CRI's filters over them.

use std::collections::BTreeMap;
use std::sync::Arc;

use crate::error::{Kind, Result};
use crate::proto::v1;
use crate::runtime::{Container, Owner, Runtime, Sandbox};

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Socket {
    /// `hull.sock`: every pod.
    All,
    /// `kubelet.sock`: only the pods made through it, since a kubelet kills those that it does not know.
    Kubelet,
}

impl Socket {
    pub fn owner(self) -> Owner {
        if self == Self::Kubelet { Owner::Kubelet } else { Owner::Cri }
    }

    pub fn sees(self, owner: Owner) -> bool {
        self == Self::All || owner == Owner::Kubelet
    }
}

#[derive(Clone)]
pub struct View {
    pub runtime: Arc<Runtime>,
    pub socket: Socket,
}

type Labels = BTreeMap<String, String>;

fn has_labels(labels: &Labels, wanted: &Labels) -> bool {
    wanted.iter().all(|(key, value)| labels.get(key) == Some(value))
}

/// For the calls to which something that is missing is no error.
pub fn if_found<T>(found: Result<T>) -> Result<Option<T>> {
    match found {
        Err(error) if error.kind() == Kind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl View {
    pub fn sandbox(&self, id: &str) -> Result<Arc<Sandbox>> {
        self.runtime.sandbox(id, |owner| self.socket.sees(owner))
    }

    pub fn container(&self, id: &str) -> Result<Arc<Container>> {
        self.runtime.container(id, |owner| self.socket.sees(owner))
    }

    pub fn sandboxes(&self, filter: &v1::PodSandboxFilter) -> Result<Vec<Arc<Sandbox>>> {
        let mut found = match filter.id.as_str() {
            "" => self.runtime.sandboxes(),
            id => Vec::from_iter(if_found(self.sandbox(id))?),
        };
        found.retain(|sandbox| {
            self.socket.sees(sandbox.owner())
                && filter.state.is_none_or(|wanted| wanted.state() == sandbox.state())
                && has_labels(&sandbox.config().labels, &filter.label_selector)
        });
        Ok(found)
    }

    pub fn containers(&self, filter: &v1::ContainerFilter) -> Result<Vec<Arc<Container>>> {
        let mut found = match (filter.id.as_str(), filter.pod_sandbox_id.as_str()) {
            ("", "") => self.runtime.containers(),
            ("", pod) => if_found(self.sandbox(pod))?.map(|sandbox| sandbox.containers()).unwrap_or_default(),
            (id, _) => Vec::from_iter(if_found(self.container(id))?),
        };
        found.retain(|container| {
            self.socket.sees(container.sandbox().owner())
                && container.sandbox().id().starts_with(&filter.pod_sandbox_id)
                && filter.state.is_none_or(|wanted| wanted.state() == container.state())
                && has_labels(&container.config().labels, &filter.label_selector)
        });
        Ok(found)
    }

    pub fn ready_sandboxes(&self, filter: Option<v1::PodSandboxStatsFilter>) -> Result<Vec<Arc<Sandbox>>> {
        let v1::PodSandboxStatsFilter { id, label_selector } = filter.unwrap_or_default();
        let state = Some(v1::PodSandboxStateValue { state: v1::PodSandboxState::SandboxReady.into() });
        self.sandboxes(&v1::PodSandboxFilter { id, state, label_selector })
    }

    /// Ended containers are included, since their writable layers still take up disk.
    pub fn measured_containers(&self, filter: Option<v1::ContainerStatsFilter>) -> Result<Vec<Arc<Container>>> {
        let v1::ContainerStatsFilter { id, pod_sandbox_id, label_selector } = filter.unwrap_or_default();
        self.containers(&v1::ContainerFilter { id, state: None, pod_sandbox_id, label_selector })
    }
}
