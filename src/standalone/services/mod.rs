//! Services: their addresses and ports, their endpoints, and the rules that join the two.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tracing::warn;

use super::kinds::Kind;
use super::manifest::Findings;
use super::object::{Json, Object, containers, items_mut, take};
use super::selector::Selector;
use super::store::{Life, Objects};
use super::{Standalone, controllers, node};
use crate::error::Result;
use crate::linux::random;
use crate::network::{Forward, Front, Protocol, Ranges};

const NODE_PORTS: std::ops::RangeInclusive<i64> = 30000..=32767;
const RETRY: Duration = Duration::from_secs(2);

pub fn cluster_address(service: &Value) -> Option<Ipv4Addr> {
    service["spec"]["clusterIP"].text().parse().ok()
}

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

/// Works out every rule, and tells each LoadBalancer whether it got its ports: the oldest wins.
/// An on-demand daemon keeps no applied pod's status true, so it believes only those that are `running`.
fn forwards(objects: &mut Objects, running: Option<&HashSet<String>>) -> Vec<Forward> {
    let mut services = objects.list(Kind::Service, None);
    let serving = |objects: &Objects, service: &Value| {
        let mut found = endpoints(objects, service);
        found.retain(|(pod, _)| {
            objects.life(pod) == Life::Transient || running.is_none_or(|uids| uids.contains(pod.uid()))
        });
        found
    };
    services.retain(|service| {
        running.is_none() || objects.life(service) == Life::Transient || !serving(objects, service).is_empty()
    });
    // One that has its ports keeps them against another made in the same second.
    services.sort_by_cached_key(|service| (service["status"]["loadBalancer"]["ingress"].is_null(), service.created()));
    let (mut forwards, mut balanced) = (Vec::new(), Vec::new());
    for service in &services {
        let (spec, ports) = (&service["spec"], service["spec"]["ports"].items());
        let on_host: Vec<Front> = ports.iter().map(|port| front(None, &port["protocol"], &port["port"])).collect();
        let balances = spec["type"] == "LoadBalancer" && !on_host.iter().any(|front| balanced.contains(front));
        balanced.extend(on_host.iter().filter(|_| balances));
        let ingress = service["status"]["loadBalancer"]["ingress"].as_array().filter(|_| balances).cloned();
        let ingress = ingress.or_else(|| balances.then(|| vec![json!({"ip": node::address()})]));
        objects
            .set_status(service, json!({"loadBalancer": ingress.map_or(json!({}), |list| json!({"ingress": list}))}));
        let Some(address) = cluster_address(service) else { continue };
        let endpoints = serving(objects, service);
        for (port, on_host) in ports.iter().zip(on_host) {
            let target =
                |(pod, address): &(Object, Ipv4Addr)| Some(SocketAddrV4::new(*address, target_port(port, pod)?));
            let targets: Vec<_> = endpoints.iter().filter_map(target).collect();
            let addresses =
                spec["externalIPs"].items().iter().filter_map(|text| text.text().parse().ok()).chain([address]);
            let fronts =
                addresses.map(|address| Front { address: Some(address), ..on_host }).chain(balances.then_some(on_host));
            let fronts =
                fronts.chain(port["nodePort"].is_set().then(|| front(None, &port["protocol"], &port["nodePort"])));
            forwards.extend(fronts.map(|front| Forward {
                front,
                targets: targets.clone(),
                sticky: spec["sessionAffinity"] == "ClientIP",
            }));
        }
    }
    forwards
}

impl Standalone {
    /// Keeps the firewall in step with the store.
    pub(super) async fn run_services(self: Arc<Self>) {
        let (mut revisions, mut loaded) = (self.store.revisions(), Vec::new());
        loop {
            let started = Instant::now();
            let running = (!self.tends(Life::Durable)).then(|| self.running_pods());
            let (wanted, revision) =
                self.store.change(|objects| (forwards(objects, running.as_ref()), objects.revision()));
            let pause = controllers::rest_after(started);
            let outcome = if wanted == loaded { Ok(()) } else { self.load_services(wanted.clone()).await };
            self.routed.send_replace(revision);
            match outcome {
                Ok(()) => {
                    loaded = wanted;
                    tokio::time::sleep(pause).await;
                    let _ = revisions.changed().await;
                }
                Err(cause) => {
                    warn!("update Services: {cause}");
                    tokio::time::sleep(RETRY).await;
                }
            }
        }
    }

    fn running_pods(&self) -> HashSet<String> {
        let sandboxes = self.runtime.sandboxes();
        sandboxes
            .iter()
            .filter(|sandbox| sandbox.is_ready())
            .filter_map(|sandbox| Some(sandbox.config().metadata.as_ref()?.uid.clone()))
            .collect()
    }

    async fn load_services(&self, forwards: Vec<Forward>) -> Result<()> {
        let network = self.runtime.network().built_in();
        network.set_services(forwards).await?;
        let ranges = network.ranges().await?;
        self.store.change(|objects| readdress(objects, ranges));
        Ok(())
    }

    /// Waits until the rules reflect every change made so far.
    pub(super) async fn until_routed(&self) {
        let revision = self.store.read(Objects::revision);
        let _ = self.routed.subscribe().wait_for(|routed| *routed >= revision).await;
    }
}

/// Moves Services into the network's range, which changes if the host has come to use the old one.
fn readdress(objects: &mut Objects, ranges: Ranges) {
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
