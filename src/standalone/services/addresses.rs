//! Giving Services their addresses and node ports.

use std::collections::HashSet;
use std::net::Ipv4Addr;

use serde_json::{Value, json};

use super::cluster_address;
use crate::linux::random;
use crate::network::Ranges;
use crate::standalone::kinds::Kind;
use crate::standalone::manifest::Findings;
use crate::standalone::object::{Json, Object, items_mut, take};
use crate::standalone::store::Objects;

const NODE_PORTS: std::ops::RangeInclusive<i64> = 30000..=32767;

/// Gives a Service its address and node ports, keeping those that `live` has.
pub fn allocate(
    objects: &Objects,
    service: &mut Value,
    live: Option<&Value>,
    ranges: Option<Ranges>,
    findings: &mut Findings,
) {
    let mut others = objects.list(Kind::Service, None);
    others.retain(|other| (other.namespace(), other.name()) != (service.namespace(), service.name()));
    let (spec, old) = (&mut service["spec"], &live.unwrap_or(&Value::Null)["spec"]);
    let listed = take(spec, "clusterIPs");
    let wanted = take(spec, "clusterIP").or(&listed[0]).clone();
    if spec["type"] == "ExternalName" {
        return;
    }
    let taken: HashSet<Ipv4Addr> = others.iter().filter_map(|other| cluster_address(other)).collect();
    let address = match (wanted.as_str(), old["clusterIP"].as_str()) {
        (Some(wanted), Some(old)) if wanted != old => Err("field is immutable".into()),
        (_, Some(kept)) | (Some(kept @ "None"), None) => Ok(kept.to_owned()),
        (wanted, None) => ranges.map_or(Ok(String::new()), |ranges| choose_address(wanted, ranges, &taken)),
    };
    match address {
        Ok(address) => (spec["clusterIP"], spec["clusterIPs"]) = (json!(address), json!([address])),
        Err(problem) => findings.error("spec.clusterIP", problem),
    }
    if spec["type"] == "NodePort" || (spec["type"] == "LoadBalancer" && spec["allocateLoadBalancerNodePorts"] != false)
    {
        allocate_node_ports(spec, old, &others, findings);
    }
}

fn choose_address(wanted: Option<&str>, ranges: Ranges, taken: &HashSet<Ipv4Addr>) -> Result<String, String> {
    let range = ranges.services();
    let address = match wanted.map(str::parse::<Ipv4Addr>) {
        Some(Ok(address)) if taken.contains(&address) => return Err("already belongs to another Service".into()),
        Some(Ok(address)) if range.contains(&address) => Some(address),
        Some(_) => return Err(format!("must be None or in {range}; leave it out to have one chosen")),
        None => {
            // A random start keeps a deleted Service's address, and its tracked connections, out of use.
            let skipped = usize::from(u16::from_ne_bytes(random())) % range.hosts().size_hint().0.max(1);
            range.hosts().skip(skipped).chain(range.hosts()).find(|address| !taken.contains(address))
        }
    };
    address.map(|address| address.to_string()).ok_or_else(|| format!("no free address in {range}"))
}

fn allocate_node_ports(spec: &mut Value, old: &Value, others: &[Object], findings: &mut Findings) {
    let foreign: HashSet<i64> =
        others.iter().flat_map(|other| other["spec"]["ports"].items()).map(|port| port["nodePort"].int()).collect();
    let mut own: HashSet<i64> = spec["ports"].items().iter().map(|port| port["nodePort"].int()).collect();
    for (index, port) in items_mut(spec, "/ports").iter_mut().enumerate() {
        let earlier = old["ports"]
            .items()
            .iter()
            .find(|old| old["name"] == port["name"])
            .and_then(|old| old["nodePort"].as_i64());
        let start = NODE_PORTS.start() + i64::from(u16::from_ne_bytes(random()) % 2000);
        let mut candidates = earlier.into_iter().chain(start..=*NODE_PORTS.end()).chain(NODE_PORTS);
        let number = port["nodePort"]
            .as_i64()
            .or_else(|| candidates.find(|number| !foreign.contains(number) && own.insert(*number)));
        match number.filter(|number| !foreign.contains(number)) {
            Some(number) => port["nodePort"] = number.into(),
            None => findings.error(
                format!("spec.ports[{index}].nodePort"),
                "provided port is already allocated; leave it out to have one chosen",
            ),
        }
    }
}

/// Moves Services into the network's range, which changes if the host has come to use the old one.
pub fn readdress(objects: &mut Objects, ranges: Ranges) {
    for service in objects.list(Kind::Service, None) {
        if cluster_address(&service).is_some_and(|address| !ranges.services().contains(&address)) {
            let mut moved = Value::clone(&service);
            take(&mut moved["spec"], "clusterIP");
            take(&mut moved["spec"], "clusterIPs");
            allocate(objects, &mut moved, None, Some(ranges), &mut Findings::default());
            objects.edit(&service, |service| *service = moved);
        }
    }
}
