//! The built-in network's links: one bridge, and a veth pair for each pod. All calls block.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::net::Ipv4Addr;
use std::os::fd::AsRawFd;
use std::path::Path;

use ipnet::Ipv4Net;
use rtnetlink::packet_route::link::{InfoData, InfoVeth, LinkAttribute};
use rtnetlink::packet_route::route::RouteScope;
use rtnetlink::{LinkBridge, LinkBridgePort, LinkUnspec, LinkVeth, RouteMessageBuilder};
use serde::{Deserialize, Serialize};

use super::netlink::{Netlink, Route};
use super::{FORMAT, Settings};
use crate::error::{Context, Result};
use crate::linux::files::{self, Flush};
use crate::linux::{boot_id, netns};
use crate::{ensure, error};

const FORWARDING: &str = "/proc/sys/net/ipv4/ip_forward";
const LOOPBACK: u32 = 1;
const POD_LINK: &str = "eth0";
/// How the Ethernet address of each link that hull makes begins.
const HARDWARE_PREFIX: [u8; 2] = [0x0a, 0x68];
const ETHERNET_MTU: u32 = 1500;
/// A shorter prefix is a way out to everything, such as a VPN's two halves of the default route.
const SHORTEST_CLAIM: u8 = 8;

/// The built-in network's addresses: pods have the lower half, Services the upper.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Ranges(Ipv4Net);

impl Ranges {
    pub fn whole(self) -> Ipv4Net {
        self.0
    }

    pub fn pods(self) -> Ipv4Net {
        Ipv4Net::new_assert(self.0.network(), self.0.prefix_len() + 1)
    }

    pub fn services(self) -> Ipv4Net {
        Ipv4Net::new_assert(self.0.broadcast(), self.0.prefix_len() + 1).trunc()
    }

    /// The host's address on the bridge.
    pub fn gateway(self) -> Ipv4Addr {
        (self.0.network().to_bits() + 1).into()
    }

    fn on_link(self, address: Ipv4Addr) -> Ipv4Net {
        Ipv4Net::new_assert(address, self.pods().prefix_len())
    }
}

/// What must be remembered about the bridge. The range outlives it, because Services keep their addresses.
#[derive(Clone, PartialEq, Serialize, Deserialize)]
struct Record {
    version: u32,
    ranges: Ranges,
    boot_id: String,
    unrouted_links: Option<Links>,
}

impl Record {
    fn new(ranges: Ranges, unrouted_links: Option<Links>) -> Self {
        Self { version: FORMAT, ranges, boot_id: boot_id().into(), unrouted_links }
    }

    fn is_of_this_boot(&self) -> bool {
        self.boot_id == boot_id()
    }

    fn load(path: &Path) -> Option<Self> {
        serde_json::from_slice::<Self>(&fs::read(path).ok()?).ok().filter(|record| record.version == FORMAT)
    }

    fn save(&self, path: &Path) -> Result<()> {
        files::replace(path, &serde_json::to_vec(self)?, Flush::No)
    }
}

/// Links by index, and whether each is a bridge.
type Links = BTreeMap<u32, bool>;

#[derive(Clone)]
pub struct Bridge {
    pub name: String,
    pub ranges: Ranges,
    /// Present if hull turned forwarding on: the host's links at that moment, from which nothing
    /// was routed and the firewall keeps it so.
    pub unrouted_links: Option<Links>,
    index: u32,
    mtu: u32,
}

impl Bridge {
    /// Creates the bridge, or adopts the one that an earlier daemon left.
    pub fn ensure(record_path: &Path, settings: &Settings) -> Result<Self> {
        let netlink = Netlink::open()?;
        let name = settings.bridge.clone();
        let existing = netlink.index_of(&name).ok();
        ensure!(
            existing.is_none() || is_ours(&netlink, &name)?,
            AlreadyExists,
            "hull did not make the link of that name; choose another as `bridge` under [network]"
        );
        let mut routes = netlink.routes().context(|| "list routes")?;
        routes.retain(|route| existing.is_none() || route.link != existing);
        let saved = Record::load(record_path);
        let ranges = match (settings.range, &saved) {
            (Some(range), _) => Ranges(range.trunc()),
            (None, Some(saved)) if existing.is_some() => saved.ranges,
            (None, saved) => unused_range(saved.as_ref().map(|record| record.ranges), &routes)?,
        };
        let unrouted_links = match fs::read_to_string(FORWARDING)?.trim() {
            "0" => Some(routed_links(&netlink, &routes)),
            _ => saved.clone().filter(Record::is_of_this_boot).and_then(|saved| saved.unrouted_links),
        };
        let record = Record::new(ranges, unrouted_links);
        if saved.as_ref() != Some(&record) {
            record.save(record_path)?;
        }
        let mtu = outbound_mtu(&netlink, &routes);
        if existing.is_none() {
            // A bridge without an address of its own takes its lowest port's, which changes.
            let link = LinkBridge::new(&name).address(hardware_address(ranges.gateway())).mcast_snooping(false);
            netlink.add_link(link.down().build())?;
        }
        let bridge = Self { index: netlink.index_of(&name)?, name, ranges, unrouted_links: record.unrouted_links, mtu };
        bridge.configure(&netlink)?;
        Ok(bridge)
    }

    fn configure(&self, netlink: &Netlink) -> Result<()> {
        let services = self.ranges.services();
        netlink.silence_ipv6(self.index)?;
        netlink.set_address(self.index, self.ranges.on_link(self.ranges.gateway()))?;
        netlink.change_link(LinkUnspec::new_with_index(self.index).up().build())?;
        let route = RouteMessageBuilder::<Ipv4Addr>::new().destination_prefix(services.addr(), services.prefix_len());
        Ok(netlink.set_route(route.output_interface(self.index).scope(RouteScope::Link).build())?)
    }

    /// Lets pods reach other machines, and the host reach pods through 127.0.0.1. Call it only once
    /// the firewall is in place.
    pub fn start_routing(&self) -> Result<()> {
        let loopback = format!("/proc/sys/net/ipv4/conf/{}/route_localnet", self.name);
        [FORWARDING, &loopback].iter().try_for_each(|path| fs::write(path, "1").context(|| format!("write {path}")))
    }

    /// Joins a namespace to the bridge. The pair is never deleted: it goes with the namespace.
    pub fn connect(&self, sandbox_id: &str, address: Ipv4Addr, netns: &Path) -> Result<()> {
        let namespace = File::open(netns).context(|| format!("open {}", netns.display()))?;
        let (host, pod) = (Netlink::open()?, netns::within(&namespace, Netlink::open)?);
        let name = format!("hull{sandbox_id:.11}");
        // By default a veth gets a pair of queues for each core, at a cost in time and memory.
        let one_queue = [LinkAttribute::NumTxQueues(1), LinkAttribute::NumRxQueues(1)];
        let peer = LinkUnspec::new_with_name(POD_LINK).address(hardware_address(address)).mtu(self.mtu);
        let mut peer = peer.setns_by_fd(namespace.as_raw_fd()).build();
        peer.attributes.extend(one_queue.clone());
        let pair = LinkVeth::new(&name, POD_LINK).set_info_data(InfoData::Veth(InfoVeth::Peer(peer)));
        let mut pair = pair.mtu(self.mtu).controller(self.index).up().build();
        pair.attributes.extend(one_queue);
        host.add_link(pair).context(|| format!("add link {name}"))?;

        let (outer, inner) = (host.index_of(&name)?, pod.index_of(POD_LINK)?);
        host.silence_ipv6(outer)?;
        // A pod that calls its own Service gets the packet back through the same port.
        host.change_link(LinkBridgePort::new(outer).hairpin(true).build())?;
        pod.silence_ipv6(inner)?;
        pod.set_address(inner, self.ranges.on_link(address))?;
        pod.change_link(LinkUnspec::new_with_index(inner).up().build())?;
        Ok(pod.set_route(RouteMessageBuilder::<Ipv4Addr>::new().gateway(self.ranges.gateway()).build())?)
    }
}

/// The state of IP forwarding once the bridge has gone.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Forwarding {
    AsBefore,
    /// hull turned it on, and a link has appeared since that may rely on it.
    LeftOn,
}

/// Deletes the bridge if it exists, and turns forwarding off again where that is safe. `None` means that
/// the record shows no network of this name: a link may be that of a daemon with other folders.
pub fn remove(record_path: &Path, name: &str) -> Result<Option<Forwarding>> {
    let (netlink, record) = (Netlink::open()?, Record::load(record_path));
    let index = netlink.index_of(name).ok();
    match index {
        Some(index) if record.as_ref().is_some_and(Record::is_of_this_boot) && is_ours(&netlink, name)? => {
            netlink.delete_link(index)?
        }
        None if record.is_some() => {}
        _ => return Ok(None),
    }
    let Some(Record { ranges, unrouted_links: Some(links), .. }) = record.filter(Record::is_of_this_boot) else {
        return Ok(Some(Forwarding::AsBefore));
    };
    let is_older =
        |link: u32| links.contains_key(&link) || link == LOOPBACK || index.is_some_and(|bridge| link < bridge);
    if !netlink.routes()?.iter().filter_map(|route| route.link).all(is_older) {
        return Ok(Some(Forwarding::LeftOn));
    }
    fs::write(FORWARDING, "0").context(|| format!("write {FORWARDING}"))?;
    Record::new(ranges, None).save(record_path)?;
    Ok(Some(Forwarding::AsBefore))
}

fn is_ours(netlink: &Netlink, name: &str) -> Result<bool> {
    Ok(netlink.hardware_address_of(name)?.starts_with(&HARDWARE_PREFIX))
}

/// The earlier range if it is still free, else the first private one that no route touches.
fn unused_range(earlier: Option<Ranges>, routes: &[Route]) -> Result<Ranges> {
    let candidates = (200..=239).map(|second| [10, second]).chain((20..=31).rev().map(|second| [172, second]));
    let candidates = candidates.chain([[100, 127], [198, 19]]);
    let candidates =
        candidates.map(|[first, second]| Ranges(Ipv4Net::new_assert(Ipv4Addr::new(first, second, 0, 0), 16)));
    let claims = || routes.iter().map(|route| route.destination).filter(|claim| claim.prefix_len() >= SHORTEST_CLAIM);
    let is_free = |ranges: &Ranges| !claims().any(|claim| claim.contains(&ranges.0) || ranges.0.contains(&claim));
    let free = earlier.into_iter().chain(candidates).find(is_free);
    free.ok_or_else(|| error!(Precondition, "this machine routes every usual range: set `range` under [network]"))
}

/// The links that have routes, apart from loopback.
fn routed_links(netlink: &Netlink, routes: &[Route]) -> Links {
    let describe = |index: u32| {
        let name = netlink.name_of(index).ok().filter(|name| name != "lo")?;
        Some((index, Path::new(&format!("/sys/class/net/{name}/bridge")).exists()))
    };
    routes.iter().filter_map(|route| route.link).filter_map(describe).collect()
}

fn outbound_mtu(netlink: &Netlink, routes: &[Route]) -> u32 {
    let mtu = |route: &Route| {
        let name = netlink.name_of(route.link?).ok()?;
        fs::read_to_string(format!("/sys/class/net/{name}/mtu")).ok()?.trim().parse().ok()
    };
    routes.iter().filter(|route| route.destination.prefix_len() == 0).filter_map(mtu).fold(ETHERNET_MTU, u32::min)
}

/// Derived from the IP address, so that neighbours' caches stay right when that is given out again.
fn hardware_address(address: Ipv4Addr) -> Vec<u8> {
    HARDWARE_PREFIX.into_iter().chain(address.octets()).collect()
}
