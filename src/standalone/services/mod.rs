//! Services: their addresses and ports, their endpoints, and the rules that join the two.

mod addresses;
mod rules;

use std::net::Ipv4Addr;

use serde_json::Value;

pub use self::addresses::allocate;
use super::kinds::Kind;
use super::object::{Json, Object, containers};
use super::selector::Selector;
use super::store::Objects;
use crate::network::{Front, Protocol};

pub fn cluster_address(service: &Value) -> Option<Ipv4Addr> {
    service["spec"]["clusterIP"].text().parse().ok()
}

/// The pods that a Service sends connections to, with their addresses.
pub fn endpoints(objects: &Objects, service: &Value) -> Vec<(Object, Ipv4Addr)> {
    let selector = Selector::of(service);
    let serves = |pod: &Object| {
        let ready =
            service["spec"]["publishNotReadyAddresses"].flag() || (pod.has_condition("Ready") && !pod.is_deleting());
        !selector.is_empty() && selector.matches(pod.labels()) && ready && !pod.is_finished()
    };
    let pods = objects.list(Kind::Pod, Some(service.namespace())).into_iter().filter(serves);
    pods.filter_map(|pod| pod["status"]["podIP"].text().parse().ok().map(|address| (pod, address))).collect()
}

/// Whether some Service selects a pod.
pub fn selects(objects: &Objects, pod: &Value) -> bool {
    let mut selectors =
        objects.list(Kind::Service, Some(pod.namespace())).into_iter().map(|service| Selector::of(&service));
    selectors.any(|selector| !selector.is_empty() && selector.matches(pod.labels()))
}

/// The number of a port that is given by number, or by the name that one of `containers` has for it.
pub fn port_number<'a>(port: &Value, containers: impl IntoIterator<Item = &'a Value>) -> Option<u16> {
    let mut declared = containers.into_iter().flat_map(|container| container["ports"].items());
    let number =
        port.as_i64().or_else(|| declared.find(|declared| declared["name"] == *port)?["containerPort"].as_i64());
    number?.try_into().ok()
}

pub fn target_port(port: &Value, pod: &Value) -> Option<u16> {
    port_number(&port["targetPort"], containers(&pod["spec"]))
}

pub fn front(address: Option<Ipv4Addr>, protocol: &Value, port: &Value) -> Front {
    let protocol = match protocol.text() {
        "UDP" => Protocol::Udp,
        "SCTP" => Protocol::Sctp,
        _ => Protocol::Tcp,
    };
    Front { address, protocol, port: port.int() as u16 }
}
