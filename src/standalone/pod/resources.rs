//! Requests and limits: how Kubernetes adds them up, and what they mean for cgroups.

use serde_json::Value;

use crate::linux::cgroup::layout;
use crate::proto::v1;
use crate::standalone::node;
use crate::standalone::object::{Json, containers};

const CPU_PERIOD: i64 = 100_000;
const SMALLEST_QUOTA: i64 = 1000;
const SHARES: (i64, i64) = (2, 262_144);

/// Thousandths of a core for `cpu`, otherwise bytes.
pub fn amount(amounts: &Value, resource: &str) -> Option<i64> {
    amounts[resource].quantity().map(|quantity| if resource == "cpu" { quantity.millis() } else { quantity.units() })
}

fn own(holder: &Value, side: &str, resource: &str) -> Option<i64> {
    amount(&holder["resources"][side], resource).filter(|amount| *amount > 0)
}

/// The most that runs at one time: each init container with the sidecars before it, or the
/// containers with all the sidecars.
pub fn containers_total(spec: &Value, side: &str, resource: &str) -> i64 {
    let (mut lasting, mut peak) = (0i64, 0);
    for container in spec["initContainers"].items() {
        let together = lasting.saturating_add(own(container, side, resource).unwrap_or(0));
        peak = peak.max(together);
        if container["restartPolicy"] == "Always" {
            lasting = together;
        }
    }
    spec["containers"]
        .items()
        .iter()
        .filter_map(|container| own(container, side, resource))
        .fold(lasting, i64::saturating_add)
        .max(peak)
}

pub fn pod_request(spec: &Value, resource: &str) -> i64 {
    let summed = Some(containers_total(spec, "requests", resource)).filter(|total| *total > 0);
    own(spec, "requests", resource).or(summed).or(own(spec, "limits", resource)).unwrap_or(0)
}

/// One container without a limit leaves the pod without one, unless the pod has its own.
pub fn pod_limit(spec: &Value, resource: &str) -> Option<i64> {
    let all_limited = containers(spec).all(|container| own(container, "limits", resource).is_some());
    own(spec, "limits", resource).or_else(|| all_limited.then(|| containers_total(spec, "limits", resource)))
}

pub fn container_limit(spec: &Value, container: &Value, resource: &str) -> Option<i64> {
    own(container, "limits", resource).or(own(spec, "limits", resource))
}

pub fn qos_class(spec: &Value) -> &'static str {
    let pairs_of = |holder: &Value| {
        ["cpu", "memory"].map(|resource| (own(holder, "requests", resource), own(holder, "limits", resource)))
    };
    let pairs: Vec<_> = match pairs_of(spec) {
        [(None, None), (None, None)] => containers(spec).flat_map(pairs_of).collect(),
        _ => {
            ["cpu", "memory"].map(|resource| (Some(pod_request(spec, resource)), own(spec, "limits", resource))).into()
        }
    };
    if pairs.iter().all(|pair| *pair == (None, None)) {
        "BestEffort"
    } else if pairs.iter().all(|(request, limit)| limit.is_some() && request == limit) {
        "Guaranteed"
    } else {
        "Burstable"
    }
}

fn cgroup(cpu_request: i64, cpu_limit: Option<i64>, memory_limit: Option<i64>) -> v1::LinuxContainerResources {
    v1::LinuxContainerResources {
        cpu_shares: (cpu_request.saturating_mul(1024) / 1000).clamp(SHARES.0, SHARES.1),
        cpu_period: CPU_PERIOD,
        cpu_quota: cpu_limit.map_or(0, |millis| millis.saturating_mul(CPU_PERIOD / 1000).max(SMALLEST_QUOTA)),
        memory_limit_in_bytes: memory_limit.unwrap_or(0),
        ..Default::default()
    }
}

/// The budget that all the pod's containers share.
pub fn of_pod(spec: &Value) -> v1::LinuxContainerResources {
    cgroup(pod_request(spec, "cpu"), pod_limit(spec, "cpu"), pod_limit(spec, "memory"))
}

pub fn of_container(spec: &Value, container: &Value) -> v1::LinuxContainerResources {
    let request = |resource| own(container, "requests", resource).unwrap_or(0);
    let oom_score_adj = match qos_class(spec) {
        "Guaranteed" => -997,
        "BestEffort" => 1000,
        _ => (1000 - request("memory").saturating_mul(1000) / node::capacity("memory")).clamp(3, 999),
    };
    let [cpu, memory] = ["cpu", "memory"].map(|resource| container_limit(spec, container, resource));
    // As under a kubelet, running out of memory ends the whole container where the kernel can do that.
    let unified = layout().is_v2().then(|| ("memory.oom.group".into(), "1".into()));
    v1::LinuxContainerResources {
        oom_score_adj,
        unified: unified.into_iter().collect(),
        ..cgroup(request("cpu"), cpu, memory)
    }
}
