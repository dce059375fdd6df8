//! The built-in network: who has which address and host port, and when the bridge and rules exist.

use std::collections::{BTreeMap, HashSet};
use std::net::{IpAddr, Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use ipnet::Ipv4Net;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};

use super::bridge::{self, Bridge, Forwarding, Ranges};
use super::firewall::{self, Chain, Forward, Front, Protocol};
use crate::error::{Context, Result};
use crate::proto::{port, v1};
use crate::task::blocking;
use crate::{bail, ensure, error};

/// The `[network]` table of the settings.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The name of the bridge, and of the nftables table.
    pub bridge: String,
    /// Pods get the lower half and Services the upper. By default, a /16 that the host does not use.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub range: Option<Ipv4Net>,
    /// Gives the kubelet's pods this network instead of CNI: for a cluster of one node.
    pub for_kubelet: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self { bridge: "hull0".into(), range: None, for_kubelet: false }
    }
}

/// What one sandbox holds.
#[derive(Clone, Serialize, Deserialize)]
pub struct Lease {
    address: Ipv4Addr,
    host_ports: Vec<Forward>,
}

pub struct BuiltIn {
    settings: Settings,
    record: PathBuf,
    /// Set once the bridge and the fixed rules are in place. Held while any rule changes.
    installed: tokio::sync::Mutex<Option<Arc<Bridge>>>,
    /// A copy of `installed` that does not wait for a change of rules.
    bridge: Mutex<Option<Arc<Bridge>>>,
    leases: Mutex<BTreeMap<String, Lease>>,
    services: Mutex<Vec<Forward>>,
}

impl BuiltIn {
    pub(super) fn new(record: PathBuf, settings: Settings) -> Result<Self> {
        let name = &settings.bridge;
        let plain =
            name.starts_with(|c: char| c.is_ascii_alphabetic()) && name.chars().all(|c| c.is_ascii_alphanumeric());
        ensure!(plain && name.len() < 16, Invalid, "network.bridge {name:?} must be up to 15 letters and digits");
        let sized = settings.range.is_none_or(|range| (8..=28).contains(&range.prefix_len()));
        ensure!(sized, Invalid, "network.range must have a prefix length from 8 to 28");
        Ok(Self {
            settings,
            record,
            installed: None.into(),
            bridge: None.into(),
            leases: Mutex::default(),
            services: Mutex::default(),
        })
    }

    pub(super) fn settings(&self) -> &Settings {
        &self.settings
    }

    /// Brings the network up if it is not, and returns its addresses.
    pub async fn ranges(&self) -> Result<Ranges> {
        Ok(self.bridge().await?.ranges)
    }

    /// Replaces all Service rules in one step. Having none does not bring the network up.
    pub async fn set_services(&self, services: Vec<Forward>) -> Result<()> {
        let needs_network = !services.is_empty();
        *self.services.lock() = services;
        if self.installed.lock().await.is_some() {
            return self.reload(|| self.service_rules()).await;
        }
        if needs_network { self.bridge().await.map(drop) } else { Ok(()) }
    }

    /// Loads rules that are worked out only once no other change is under way.
    async fn reload(&self, rules: impl FnOnce() -> String) -> Result<()> {
        let _changing = self.installed.lock().await;
        firewall::load(&rules()).await
    }

    fn service_rules(&self) -> String {
        firewall::forwards(&self.settings.bridge, Chain::Services, self.services.lock().iter())
    }

    /// Removes the bridge and its rules, unless a sandbox or a Service uses them.
    pub async fn retire(&self) -> Result<()> {
        let mut installed = self.installed.lock().await;
        if installed.take_if(|_| self.leases.lock().is_empty() && self.services.lock().is_empty()).is_none() {
            return Ok(());
        }
        *self.bridge.lock() = None;
        // While forwarding stays on, so does the rule that keeps the host's own links apart.
        if self.remove_bridge().await? == Some(Forwarding::AsBefore) {
            firewall::remove(&self.settings.bridge).await?;
        }
        Ok(())
    }

    /// Removes the bridge and the rules that any earlier daemon left. No sandbox may be using them.
    pub async fn dismantle(&self) -> Result<Forwarding> {
        let forwarding = self.remove_bridge().await?;
        if forwarding.is_some() && firewall::program().is_some() {
            firewall::remove(&self.settings.bridge).await?;
        }
        Ok(forwarding.unwrap_or(Forwarding::AsBefore))
    }

    async fn remove_bridge(&self) -> Result<Option<Forwarding>> {
        let (record, name) = (self.record.clone(), self.settings.bridge.clone());
        blocking(move || bridge::remove(&record, &name).context(|| format!("remove bridge {name}"))).await
    }

    async fn bridge(&self) -> Result<Arc<Bridge>> {
        if let Some(bridge) = self.bridge.lock().clone() {
            return Ok(bridge);
        }
        let mut installed = self.installed.lock().await;
        if let Some(bridge) = &*installed {
            return Ok(bridge.clone());
        }
        let (record, settings) = (self.record.clone(), self.settings.clone());
        let bridge = blocking(move || Bridge::ensure(&record, &settings)).await;
        let bridge = Arc::new(bridge.context(|| format!("set up bridge {}", self.settings.bridge))?);
        firewall::load(&(firewall::base(&bridge) + &self.host_port_rules(None) + &self.service_rules())).await?;
        bridge.start_routing()?;
        *self.bridge.lock() = Some(bridge.clone());
        Ok(installed.insert(bridge).clone())
    }

    pub(super) fn adopt(&self, sandbox_id: &str, lease: Lease) {
        self.leases.lock().insert(sandbox_id.into(), lease);
    }

    pub(super) async fn reserve(&self, sandbox_id: &str, config: &v1::PodSandboxConfig) -> Result<Lease> {
        let ranges = self.ranges().await?;
        let mut leases = self.leases.lock();
        let address = free_address(ranges, sandbox_id, &leases.values().map(|lease| lease.address).collect())?;
        let wanted = config.port_mappings.iter().filter(|mapping| mapping.host_port != 0);
        let host_ports = wanted.map(|mapping| host_port(mapping, address)).collect::<Result<Vec<_>>>()?;
        for (holder, lease) in leases.iter() {
            for Forward { front, .. } in &lease.host_ports {
                let clash = host_ports.iter().any(|wanted| wanted.front.overlaps(front));
                ensure!(
                    !clash,
                    AlreadyExists,
                    "host port {}/{} is held by sandbox {holder:.13}; stop that pod, or choose another port",
                    front.port,
                    front.protocol
                );
            }
        }
        let lease = Lease { address, host_ports };
        leases.insert(sandbox_id.into(), lease.clone());
        Ok(lease)
    }

    pub(super) async fn connect(&self, sandbox_id: &str, lease: Lease, netns: &Path) -> Result<Ipv4Addr> {
        let (bridge, id, netns) = (self.bridge().await?, sandbox_id.to_owned(), netns.to_owned());
        let connected = blocking(move || bridge.connect(&id, lease.address, &netns)).await;
        connected.context(|| format!("connect to bridge {}", self.settings.bridge))?;
        if !lease.host_ports.is_empty() {
            self.reload(|| self.host_port_rules(None)).await?;
        }
        Ok(lease.address)
    }

    pub(super) async fn release(&self, sandbox_id: &str) -> Result<()> {
        let has_rules = self.leases.lock().get(sandbox_id).is_some_and(|lease| !lease.host_ports.is_empty());
        let mut _changing = None;
        if has_rules {
            self.bridge().await?;
            _changing = Some(self.installed.lock().await);
            firewall::load(&self.host_port_rules(Some(sandbox_id))).await?;
        }
        self.leases.lock().remove(sandbox_id);
        Ok(())
    }

    fn host_port_rules(&self, without: Option<&str>) -> String {
        let leases = self.leases.lock();
        let kept = leases.iter().filter(|(id, _)| Some(id.as_str()) != without);
        firewall::forwards(&self.settings.bridge, Chain::HostPorts, kept.flat_map(|(_, lease)| &lease.host_ports))
    }
}

/// The search starts at a place given by the random id, so that an address is seldom given out
/// again while its last namespace is still dying, even across restarts of the daemon.
fn free_address(ranges: Ranges, sandbox_id: &str, taken: &HashSet<Ipv4Addr>) -> Result<Ipv4Addr> {
    let first = ranges.gateway().to_bits() + 1;
    let count = ranges.pods().broadcast().to_bits() - first;
    let start = sandbox_id.bytes().fold(0u32, |sum, byte| sum.wrapping_mul(31).wrapping_add(byte.into())) % count;
    let free =
        (0..count).map(|step| Ipv4Addr::from(first + (start + step) % count)).find(|address| !taken.contains(address));
    free.ok_or_else(|| error!(Precondition, "no free address in {}", ranges.pods()))
}

fn host_port(mapping: &v1::PortMapping, pod: Ipv4Addr) -> Result<Forward> {
    let address = match (mapping.host_ip.as_str(), mapping.host_ip.parse::<IpAddr>()) {
        ("", _) => None,
        (_, Ok(address)) if address.is_unspecified() => None,
        (_, Ok(IpAddr::V4(address))) => Some(address),
        (text, _) => bail!(Invalid, "host address {text:?} is not IPv4, which is all that the built-in network has"),
    };
    let protocol = match mapping.protocol() {
        v1::Protocol::Tcp => Protocol::Tcp,
        v1::Protocol::Udp => Protocol::Udp,
        v1::Protocol::Sctp => Protocol::Sctp,
    };
    let front = Front { address, protocol, port: port(mapping.host_port)? };
    Ok(Forward { front, targets: vec![SocketAddrV4::new(pod, port(mapping.container_port)?)], sticky: false })
}
