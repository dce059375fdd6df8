//! A pod's spec as a sandbox: namespaces, names, DNS and ports.

use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};
use std::path::Path;

use serde_json::Value;

use super::{resources, security};
use crate::proto::v1;
use crate::standalone::node::{self, CLUSTER_DOMAIN};
use crate::standalone::object::{Json, containers};

const MAX_SERVERS: usize = 3;
const MAX_SEARCHES: usize = 32;

/// Whether a pod needs the built-in network, or at least its name server.
pub fn needs_bridge(spec: &Value) -> bool {
    !spec["hostNetwork"].flag() || spec["dnsPolicy"] == "ClusterFirstWithHostNet"
}

/// The labels by which `crictl` knows a pod's parts.
pub fn identity(pod: &Value) -> BTreeMap<String, String> {
    let parts = [("name", pod.name()), ("namespace", pod.namespace()), ("uid", pod.uid())];
    parts.map(|(key, value)| (format!("io.kubernetes.pod.{key}"), value.to_owned())).into()
}

/// `name_server` is ours, present if the pod [`needs_bridge`].
pub fn config(pod: &Value, attempt: u32, logs: &Path, name_server: Option<Ipv4Addr>) -> v1::PodSandboxConfig {
    let spec = &pod["spec"];
    let (short, full) = host_names(pod);
    let ports = containers(spec).flat_map(|container| container["ports"].items()).map(|port| v1::PortMapping {
        protocol: v1::Protocol::from_str_name(port["protocol"].text()).unwrap_or_default().into(),
        container_port: port["containerPort"].int() as i32,
        host_port: port["hostPort"].int() as i32,
        host_ip: port["hostIP"].plain(),
    });
    let sysctls = spec["securityContext"]["sysctls"]
        .items()
        .iter()
        .map(|sysctl| (sysctl["name"].plain(), sysctl["value"].plain()));
    v1::PodSandboxConfig {
        metadata: Some(v1::PodSandboxMetadata {
            name: pod.name().into(),
            uid: pod.uid().into(),
            namespace: pod.namespace().into(),
            attempt,
        }),
        hostname: match full.filter(|_| spec["setHostnameAsFQDN"].flag()) {
            _ if spec["hostNetwork"].flag() => String::new(),
            full => full.unwrap_or(short),
        },
        log_directory: logs.display().to_string(),
        dns_config: Some(dns(pod, name_server)),
        port_mappings: ports.collect(),
        labels: pod.labels().text_map().into_iter().chain(identity(pod)).collect(),
        annotations: pod["metadata"]["annotations"].text_map(),
        linux: Some(v1::LinuxPodSandboxConfig {
            security_context: Some(security::of_sandbox(spec)),
            sysctls: sysctls.collect(),
            resources: Some(resources::of_pod(spec)),
            ..Default::default()
        }),
    }
}

/// The pod's host name, and its full name if it has a subdomain.
fn host_names(pod: &Value) -> (String, Option<String>) {
    let spec = &pod["spec"];
    if let Some(name) = spec["hostnameOverride"].as_str() {
        return (name.into(), None);
    }
    let short =
        format!("{:.63}", spec["hostname"].as_str().unwrap_or(pod.name())).trim_end_matches(['-', '.']).to_owned();
    let full = spec["subdomain"]
        .as_str()
        .map(|subdomain| format!("{short}.{subdomain}.{}.svc.{CLUSTER_DOMAIN}", pod.namespace()));
    (short, full)
}

fn dns(pod: &Value, name_server: Option<Ipv4Addr>) -> v1::DnsConfig {
    let (spec, extra) = (&pod["spec"], &pod["spec"]["dnsConfig"]);
    let node::Resolver { mut servers, mut searches, mut options } = match spec["dnsPolicy"].text() {
        "None" => node::Resolver::default(),
        _ => node::resolver(),
    };
    match (spec["dnsPolicy"].text(), name_server.map(|address| address.to_string())) {
        ("None", _) | (_, None) => {}
        // The host's loopback is out of a pod's reach, but our server passes requests on to it.
        ("Default", Some(ours)) => {
            let on_loopback =
                servers.iter_mut().filter(|server| server.parse::<IpAddr>().is_ok_and(|address| address.is_loopback()));
            on_loopback.for_each(|server| server.clone_from(&ours));
        }
        (_, Some(ours)) => {
            (servers, options) = (vec![ours], vec!["ndots:5".into()]);
            searches.splice(
                ..0,
                [
                    format!("{}.svc.{CLUSTER_DOMAIN}", pod.namespace()),
                    format!("svc.{CLUSTER_DOMAIN}"),
                    CLUSTER_DOMAIN.into(),
                ],
            );
        }
    }
    for option in extra["options"].items() {
        let name = option["name"].text();
        options.retain(|earlier| earlier.split(':').next() != Some(name));
        options.push(option["value"].as_str().map_or(name.into(), |value| format!("{name}:{value}")));
    }
    let joined = |first: Vec<String>, more: &Value, most: usize| {
        let mut seen = std::collections::HashSet::new();
        first.into_iter().chain(more.texts()).filter(|entry| seen.insert(entry.clone())).take(most).collect()
    };
    v1::DnsConfig {
        servers: joined(servers, &extra["nameservers"], MAX_SERVERS),
        searches: joined(searches, &extra["searches"], MAX_SEARCHES),
        options,
    }
}

/// The pod's `/etc/hosts`.
pub fn hosts_file(pod: &Value, address: &str) -> String {
    let mut hosts = if pod["spec"]["hostNetwork"].flag() {
        let own = std::fs::read("/etc/hosts").unwrap_or_default();
        format!("# Kubernetes-managed hosts file (host network).\n{}", String::from_utf8_lossy(&own))
    } else {
        let (short, full) = host_names(pod);
        format!(
            "# Kubernetes-managed hosts file.\n127.0.0.1\tlocalhost\n::1\tlocalhost ip6-localhost ip6-loopback\n\
             fe00::0\tip6-localnet\nfe00::0\tip6-mcastprefix\nfe00::1\tip6-allnodes\nfe00::2\tip6-allrouters\n\
             {address}\t{}{short}\n",
            full.map(|full| full + "\t").unwrap_or_default()
        )
    };
    for (index, alias) in pod["spec"]["hostAliases"].items().iter().enumerate() {
        let heading = if index == 0 { "\n# Entries added by HostAliases.\n" } else { "" };
        hosts += &format!("{heading}{}\t{}\n", alias["ip"].text(), alias["hostnames"].texts().join("\t"));
    }
    hosts
}
