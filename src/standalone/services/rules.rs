//! Keeping the firewall's rules in step with Services and their endpoints.

use std::collections::HashSet;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::sync::Arc;
use std::time::{Duration, Instant};

use serde_json::{Value, json};
use tracing::warn;

use super::addresses::readdress;
use super::{cluster_address, endpoints, front, target_port};
use crate::error::Result;
use crate::network::{Forward, Front};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object};
use crate::standalone::store::{Life, Objects};
use crate::standalone::{Standalone, controllers, node};

const RETRY: Duration = Duration::from_secs(2);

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
        let balances = balance(objects, service, &mut balanced);
        forwards.extend(forwards_of(service, &serving(objects, service), balances));
    }
    forwards
}

/// Gives a LoadBalancer its ports on the host unless one of them is `taken`, and says whether it got them.
fn balance(objects: &mut Objects, service: &Object, taken: &mut Vec<Front>) -> bool {
    let on_host = || service["spec"]["ports"].items().iter().map(|port| front(None, &port["protocol"], &port["port"]));
    let balances = service["spec"]["type"] == "LoadBalancer" && !on_host().any(|front| taken.contains(&front));
    let mut status = json!({});
    if balances {
        taken.extend(on_host());
        let known = service["status"]["loadBalancer"].get("ingress").cloned();
        status["ingress"] = known.unwrap_or_else(|| json!([{"ip": node::address()}]));
    }
    objects.set_status(service, json!({"loadBalancer": status}));
    balances
}

fn forwards_of(service: &Value, endpoints: &[(Object, Ipv4Addr)], balances: bool) -> Vec<Forward> {
    let Some(address) = cluster_address(service) else { return Vec::new() };
    let (spec, mut forwards) = (&service["spec"], Vec::new());
    let sticky = spec["sessionAffinity"] == "ClientIP";
    for port in spec["ports"].items() {
        let target = |(pod, address): &(Object, Ipv4Addr)| Some(SocketAddrV4::new(*address, target_port(port, pod)?));
        let targets: Vec<_> = endpoints.iter().filter_map(target).collect();
        let at = |address, field: &str| front(address, &port["protocol"], &port[field]);
        let external = spec["externalIPs"].items().iter().filter_map(|text| text.text().parse().ok());
        let fronts = external.chain([address]).map(|address| at(Some(address), "port"));
        let fronts = fronts.chain(balances.then(|| at(None, "port")));
        let fronts = fronts.chain(port["nodePort"].is_set().then(|| at(None, "nodePort")));
        forwards.extend(fronts.map(|front| Forward { front, targets: targets.clone(), sticky }));
    }
    forwards
}

impl Standalone {
    /// Keeps the firewall in step with the store.
    pub(in crate::standalone) async fn run_services(self: Arc<Self>) {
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
    pub(in crate::standalone) async fn until_routed(&self) {
        let revision = self.store.read(Objects::revision);
        let _ = self.routed.subscribe().wait_for(|routed| *routed >= revision).await;
    }
}
