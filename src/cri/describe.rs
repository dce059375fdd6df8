//! Answers that are put together from several parts of the runtime.

use std::collections::BTreeMap;

use serde_json::{Value, json};

use super::view::View;
use crate::linux::cgroup::layout;
use crate::linux::{apparmor, now, selinux};
use crate::proto::v1;
use crate::runtime::{Container, Event, Sandbox};

/// The verbose part of a status: JSON under the key that `crictl` expands.
fn info(verbose: bool, details: impl FnOnce() -> Value) -> BTreeMap<String, String> {
    verbose.then(|| ("info".into(), details().to_string())).into_iter().collect()
}

pub async fn node(view: &View, verbose: bool) -> v1::StatusResponse {
    let condition = |kind: &str| v1::RuntimeCondition { r#type: kind.into(), status: true, ..Default::default() };
    let mut network = condition("NetworkReady");
    if let Err(cause) = view.runtime.network().ready(view.socket.owner().network()).await {
        (network.status, network.reason, network.message) = (false, "NetworkPluginNotReady".into(), cause.to_string());
    }
    let handler = |name: &str, is_own| v1::RuntimeHandler {
        name: name.into(),
        features: Some(v1::RuntimeHandlerFeatures { recursive_read_only_mounts: true, user_namespaces: is_own }),
    };
    let named = view.runtime.handlers().iter().map(|(name, settings)| handler(name, settings.runtime.is_none()));
    let details = || {
        let cgroups = if layout().is_v2() { "v2" } else { "v1" };
        json!({"cgroupDriver": view.runtime.cgroup_driver(), "cgroups": cgroups, "appArmor": apparmor::enabled(), "seLinux": selinux::enabled()})
    };
    v1::StatusResponse {
        status: Some(v1::RuntimeStatus { conditions: vec![condition("RuntimeReady"), network] }),
        info: info(verbose, details),
        runtime_handlers: [handler("", true)].into_iter().chain(named).collect(),
        features: Some(v1::RuntimeFeatures { supplemental_groups_policy: true, user_namespaces_host_network: true }),
    }
}

fn container_statuses(sandbox: &Sandbox) -> Vec<v1::ContainerStatus> {
    sandbox.containers().iter().map(|container| container.status()).collect()
}

pub fn sandbox(sandbox: &Sandbox, verbose: bool) -> v1::PodSandboxStatusResponse {
    let details = || {
        json!({
            "pid": sandbox.pid().unwrap_or(0),
            "shimPid": sandbox.shim_pid().unwrap_or(0),
            "cgroup": sandbox.budget_cgroup().to_string(),
            "netNamespacePath": sandbox.network_namespace(),
        })
    };
    // Taken first, so that the statuses are never older than it.
    let timestamp = now();
    let (status, containers_statuses) = (Some(sandbox.status()), container_statuses(sandbox));
    v1::PodSandboxStatusResponse { status, info: info(verbose, details), containers_statuses, timestamp }
}

pub fn container(container: &Container, verbose: bool) -> v1::ContainerStatusResponse {
    let details = || json!({"sandboxID": container.sandbox().id(), "pid": container.pid().unwrap_or(0), "runtimeSpec": container.spec().ok()});
    v1::ContainerStatusResponse { status: Some(container.status()), info: info(verbose, details) }
}

pub fn event(event: Event) -> v1::ContainerEventResponse {
    v1::ContainerEventResponse {
        container_id: event.id,
        container_event_type: event.kind.into(),
        created_at: event.at,
        pod_sandbox_status: Some(event.sandbox.status()),
        containers_statuses: container_statuses(&event.sandbox),
    }
}
