//! What a scheduler would check before letting a pod onto this machine.

use serde_json::Value;

use super::resources;
use crate::network::Front;
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object, containers};
use crate::standalone::store::Objects;
use crate::standalone::{node, services};

/// Why the pod cannot start here now, if it cannot.
pub fn obstacle(objects: &Objects, pod: &Value) -> Option<String> {
    let spec = &pod["spec"];
    let others = |namespace: Option<&str>| {
        let placed =
            |other: &Object| other.uid() != pod.uid() && other["status"]["startTime"].is_set() && !other.is_finished();
        objects.list(Kind::Pod, namespace).into_iter().filter(placed).collect::<Vec<_>>()
    };
    if !node::suits(spec) {
        return Some("this machine does not match the pod's nodeName or nodeSelector".into());
    }
    let exceeds = |resource: &&str| {
        Some(resources::pod_request(spec, resource))
            .is_some_and(|request| request > 0 && request > node::capacity(resource))
    };
    if let Some(resource) = ["cpu", "memory"].into_iter().find(exceeds) {
        return Some(format!("Insufficient {resource}: the pod requests more than this machine has"));
    }
    for front in host_ports(pod) {
        if let Some(holder) = others(None).iter().find(|other| host_ports(other).any(|held| held.overlaps(&front))) {
            return Some(format!(
                "host port {} is held by pod {}/{}; delete that pod, or choose another hostPort",
                front.port,
                holder.namespace(),
                holder.name()
            ));
        }
    }
    claims(pod).find_map(|name| {
        let problem = match objects.get(Kind::PersistentVolumeClaim, pod.namespace(), name) {
            None => "not found",
            Some(claim) if claim.is_deleting() => "is being deleted",
            Some(claim) if claim["status"]["phase"] != "Bound" => "is not bound",
            Some(claim) => {
                let exclusive = claim["spec"]["accessModes"].items().iter().any(|mode| mode == "ReadWriteOncePod");
                let taken = exclusive
                    && others(Some(pod.namespace())).iter().any(|other| claims(other).any(|held| held == name));
                taken.then_some("is ReadWriteOncePod, and another pod has it")?
            }
        };
        Some(format!("persistentvolumeclaim {name:?} {problem}"))
    })
}

fn host_ports(pod: &Value) -> impl Iterator<Item = Front> {
    let ports = containers(&pod["spec"])
        .flat_map(|container| container["ports"].items())
        .filter(|port| port["hostPort"].is_set());
    let address = |port: &Value| {
        port["hostIP"].text().parse().ok().filter(|address: &std::net::Ipv4Addr| !address.is_unspecified())
    };
    ports.map(move |port| services::front(address(port), &port["protocol"], &port["hostPort"]))
}

fn claims(pod: &Value) -> impl Iterator<Item = &str> {
    pod["spec"]["volumes"].items().iter().filter_map(|volume| volume["persistentVolumeClaim"]["claimName"].as_str())
}
