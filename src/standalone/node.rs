//! This machine, as pods see it.

use std::net::{Ipv4Addr, UdpSocket};
use std::sync::LazyLock;

use serde_json::{Value, json};

use super::object::Json;
use super::selector::Selector;

pub const CLUSTER_DOMAIN: &str = "cluster.local";

pub static NAME: LazyLock<String> =
    LazyLock::new(|| rustix::system::uname().nodename().to_string_lossy().to_lowercase());

/// Whether a pod's `nodeName` and `nodeSelector` allow this machine.
pub fn suits(spec: &Value) -> bool {
    let architecture = match std::env::consts::ARCH {
        "x86_64" => "amd64",
        "aarch64" => "arm64",
        other => other,
    };
    let labels = json!({
        "kubernetes.io/os": "linux",
        "beta.kubernetes.io/os": "linux",
        "kubernetes.io/arch": architecture,
        "beta.kubernetes.io/arch": architecture,
        "kubernetes.io/hostname": *NAME,
    });
    (spec["nodeName"].is_null() || spec["nodeName"].text() == *NAME)
        && Selector::from_labels(&spec["nodeSelector"]).matches(&labels)
}

/// The source address of the default route, or else of the first route.
pub fn address() -> Ipv4Addr {
    let routes = procfs::net::route().unwrap_or_default();
    let route = routes.iter().min_by_key(|route| (!route.mask.is_unspecified(), route.iface.starts_with("hull")));
    let source = |target: Ipv4Addr| {
        // Connecting a datagram socket only chooses a route: nothing is sent.
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0)).ok()?;
        socket.connect((target, 9)).ok()?;
        socket.local_addr().ok()?.ip().to_string().parse().ok()
    };
    let target = route.map(|route| {
        if route.gateway.is_unspecified() { route.destination | Ipv4Addr::new(0, 0, 0, 1) } else { route.gateway }
    });
    target.and_then(source).unwrap_or(Ipv4Addr::LOCALHOST)
}

/// How much of a resource the machine has: thousandths of a core, or bytes.
pub fn capacity(resource: &str) -> i64 {
    match resource {
        "cpu" => std::thread::available_parallelism().map_or(1, usize::from) as i64 * 1000,
        "memory" => {
            let system = rustix::system::sysinfo();
            system.totalram as i64 * i64::from(system.mem_unit)
        }
        _ => rustix::fs::statvfs("/").map_or(0, |disk| (disk.f_blocks * disk.f_frsize) as i64),
    }
}

/// The content of a resolv.conf.
#[derive(Default)]
pub struct Resolver {
    pub servers: Vec<String>,
    pub searches: Vec<String>,
    pub options: Vec<String>,
}

/// The host's resolver settings as they are now.
pub fn resolver() -> Resolver {
    let mut resolver = Resolver::default();
    for line in String::from_utf8_lossy(&std::fs::read("/etc/resolv.conf").unwrap_or_default()).lines() {
        let mut words = line.split_whitespace().map(str::to_owned);
        match words.next().as_deref() {
            Some("nameserver") => resolver.servers.extend(words.next()),
            Some("search" | "domain") => resolver.searches = words.filter(|domain| domain != ".").collect(),
            Some("options") => resolver.options.extend(words),
            _ => {}
        }
    }
    resolver
}
