//! The records that Services and pods have.

use std::net::Ipv4Addr;

use hickory_proto::rr::rdata::{A, CNAME, PTR, SRV};
use hickory_proto::rr::{Name, RData};
use serde_json::Value;

use crate::standalone::kinds::Kind;
use crate::standalone::node::CLUSTER_DOMAIN;
use crate::standalone::object::{Json, Object};
use crate::standalone::services::{cluster_address, endpoints, target_port};
use crate::standalone::store::Objects;

fn service_name(prefix: &str, service: &Object) -> Option<Name> {
    Name::from_ascii(format!("{prefix}{}.{}.svc.{CLUSTER_DOMAIN}.", service.name(), service.namespace())).ok()
}

/// An endpoint's own name under its Service.
fn host_label(service: &Object, (pod, address): &(Object, Ipv4Addr)) -> String {
    let named = pod["spec"]["hostname"].as_str().filter(|_| pod["spec"]["subdomain"] == service.name());
    named.map_or_else(|| address.to_string().replace('.', "-"), str::to_owned)
}

/// Every record of a name under the cluster's domain; `None` if there is no such name.
pub fn records(objects: &Objects, name: &str) -> Option<Vec<RData>> {
    let labels: Vec<&str> = name.strip_suffix(&format!(".{CLUSTER_DOMAIN}."))?.split('.').collect();
    let (prefix, service) = match labels[..] {
        [dashed, _, "pod"] => return Some(vec![RData::A(A(dashed.replace('-', ".").parse().ok()?))]),
        [ref prefix @ .., service, namespace, "svc"] => (prefix, objects.get(Kind::Service, namespace, service)?),
        _ => return None,
    };
    let (spec, own_address, endpoints) = (&service["spec"], cluster_address(&service), endpoints(objects, &service));
    let found: Vec<RData> = match prefix {
        [] if spec["type"] == "ExternalName" => {
            vec![RData::CNAME(CNAME(
                Name::from_ascii(format!("{}.", spec["externalName"].text().trim_end_matches('.'))).ok()?,
            ))]
        }
        [] => {
            let addresses =
                own_address.map_or_else(|| endpoints.iter().map(|endpoint| endpoint.1).collect(), |own| vec![own]);
            addresses
                .into_iter()
                .map(|address| RData::A(A(address)))
                .chain(locators(&service, &endpoints, |_| true))
                .collect()
        }
        [host] => endpoints
            .iter()
            .filter(|endpoint| host_label(&service, endpoint) == *host)
            .map(|endpoint| RData::A(A(endpoint.1)))
            .collect(),
        [name, protocol] => locators(&service, &endpoints, |port| {
            *name == format!("_{}", port["name"].text())
                && protocol.eq_ignore_ascii_case(&format!("_{}", port["protocol"].text()))
        }),
        _ => Vec::new(),
    };
    (!found.is_empty()).then_some(found)
}

/// SRV records for the wanted ports: one for the Service, or if it is headless, one for each endpoint.
fn locators(service: &Object, endpoints: &[(Object, Ipv4Addr)], wanted: impl Fn(&Value) -> bool) -> Vec<RData> {
    let record = |prefix: &str, port: u16| Some(RData::SRV(SRV::new(0, 100, port, service_name(prefix, service)?)));
    let ports = service["spec"]["ports"].items().iter().filter(|port| wanted(port));
    if cluster_address(service).is_some() {
        return ports.filter_map(|port| record("", port["port"].int() as u16)).collect();
    }
    let pairs = ports.flat_map(|port| endpoints.iter().map(move |endpoint| (port, endpoint)));
    pairs
        .filter_map(|(port, endpoint)| {
            record(&format!("{}.", host_label(service, endpoint)), target_port(port, &endpoint.0)?)
        })
        .collect()
}

pub fn pointers(objects: &Objects, address: Ipv4Addr) -> Option<Vec<RData>> {
    let name =
        objects.list(Kind::Service, None).iter().find_map(|service| match cluster_address(service) == Some(address) {
            true => service_name("", service),
            false => {
                let endpoint = endpoints(objects, service).into_iter().find(|endpoint| endpoint.1 == address)?;
                service_name(&format!("{}.", host_label(service, &endpoint)), service)
            }
        });
    Some(vec![RData::PTR(PTR(name?))])
}
