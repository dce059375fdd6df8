//! The built-in network's nftables table. Only numbers, addresses and the checked name of the bridge
//! go into a rule.

use std::fmt::{self, Write};
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::bridge::Bridge;
use super::program;
use crate::error::{Context, Result};
use crate::linux::DEFAULT_PATH;
use crate::{bail, ensure};

const TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Protocol {
    Tcp,
    Udp,
    Sctp,
}

impl fmt::Display for Protocol {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Tcp => "tcp",
            Self::Udp => "udp",
            Self::Sctp => "sctp",
        })
    }
}

/// Where connections arrive.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Front {
    /// `None` is every address of the host.
    pub address: Option<Ipv4Addr>,
    pub protocol: Protocol,
    pub port: u16,
}

impl Front {
    pub fn overlaps(&self, other: &Self) -> bool {
        (self.protocol, self.port) == (other.protocol, other.port)
            && (self.address.is_none() || other.address.is_none() || self.address == other.address)
    }
}

/// Sends each new connection at a front to one of the targets, chosen evenly.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Forward {
    pub front: Front,
    pub targets: Vec<SocketAddrV4>,
    /// Chooses by the client's address, so that one client keeps one target.
    pub sticky: bool,
}

/// The chains whose rules change. Each is replaced alone, in one transaction.
#[derive(Clone, Copy)]
pub enum Chain {
    HostPorts,
    Services,
}

/// The fixed rules. Loading them again keeps the two changing chains as they are.
pub fn base(bridge: &Bridge) -> String {
    let (name, whole, pods, services) =
        (&bridge.name, bridge.ranges.whole(), bridge.ranges.pods(), bridge.ranges.services());
    // What still has a Service's address after translation has no endpoint. ICMP is rate-limited; a reset is not.
    let unserved = vec![
        format!("ip daddr {services} meta l4proto tcp reject with tcp reset"),
        format!("ip daddr {services} reject"),
    ];
    let guard = vec![
        // The bridge routes loopback addresses; pods must not use that (CVE-2020-8558).
        format!(r#"iifname "{name}" ip daddr 127.0.0.0/8 drop"#),
        format!(r#"iifname "{name}" ip saddr 127.0.0.0/8 drop"#),
        format!(r#"iifname != "{name}" iifname != "lo" ip daddr {whole} drop"#),
    ];
    let masquerade = vec![
        format!(r#"ip saddr {pods} ip daddr != {whole} ip daddr != 224.0.0.0/4 masquerade"#),
        format!(r#"oifname "{name}" ip saddr 127.0.0.0/8 masquerade"#),
        // A reply from pod to pod is switched, and would miss its translation back.
        format!("ip saddr {pods} ip daddr {pods} ct status dnat masquerade"),
    ];
    // A pod that asks for port 53 of the host takes neither our name server nor systemd-resolved's.
    let gateway = bridge.ranges.gateway();
    let keep_name_servers =
        format!("ip daddr {{ {gateway}, 127.0.0.53 }} meta l4proto {{ tcp, udp }} th dport 53 accept");
    let jumps =
        |only: &str| vec![keep_name_servers.clone(), format!("{only}jump host_ports"), format!("{only}jump services")];
    let chains = [
        ("guard", "filter hook prerouting priority -300", guard),
        // A port bound to 127.0.0.1 is not for a neighbour who sends that address to us.
        ("arriving", "nat hook prerouting priority -100", jumps("ip daddr != 127.0.0.0/8 ")),
        ("local", "nat hook output priority -100", jumps("")),
        ("unserved", "filter hook output priority 0", unserved.clone()),
        ("passing", "filter hook forward priority 0", [unserved, uninvited(bridge)].concat()),
        ("leaving", "nat hook postrouting priority 100", masquerade),
    ];
    let mut script = format!("add table ip {name}\nadd chain ip {name} host_ports\nadd chain ip {name} services\n");
    for (chain, hook, rules) in chains {
        let _ = writeln!(script, "add chain ip {name} {chain} {{ type {hook}; }}");
        script += &replace(name, chain, rules);
    }
    script
}

/// Drops new connections that no port of ours asked for: those to pods, and those from links that were not routed before.
fn uninvited(bridge: &Bridge) -> Vec<String> {
    let name = &bridge.name;
    let from_links = bridge.unrouted_links.iter().flatten().map(|(link, is_bridge)| match is_bridge {
        // The firewall also sees what a bridge merely switches, and must not drop that.
        true => format!("iif {link} oif != {link}"),
        false => format!("iif {link}"),
    });
    let paths = [format!(r#"oifname "{name}" iifname != "{name}""#)].into_iter().chain(from_links);
    paths.map(|path| format!("{path} ct state != {{ established, related }} ct status & dnat == 0 drop")).collect()
}

/// Replaces one chain's rules.
pub fn forwards<'a>(table: &str, chain: Chain, forwards: impl IntoIterator<Item = &'a Forward>) -> String {
    let rules =
        forwards.into_iter().flat_map(|Forward { front: Front { address, protocol, port }, targets, sticky }| {
            let address = address.map_or("fib daddr type local".into(), |address| format!("ip daddr {address}"));
            // The first of n targets takes one connection in n, the next one in n - 1 of the rest, and so on.
            (1..=targets.len()).rev().zip(targets).map(move |(left, target)| match left {
                1 => format!("{protocol} dport {port} {address} dnat to {target}"),
                _ if *sticky => format!(
                    "{protocol} dport {port} {address} jhash ip saddr mod {left} seed {left} 0 dnat to {target}"
                ),
                _ => format!("{protocol} dport {port} {address} numgen inc mod {left} 0 dnat to {target}"),
            })
        });
    let chain = match chain {
        Chain::HostPorts => "host_ports",
        Chain::Services => "services",
    };
    replace(table, chain, rules)
}

fn replace(table: &str, chain: &str, rules: impl IntoIterator<Item = String>) -> String {
    let rules: String = rules.into_iter().map(|rule| format!("add rule ip {table} {chain} {rule}\n")).collect();
    format!("flush chain ip {table} {chain}\n{rules}")
}

/// Deletes the table, if there is one.
pub async fn remove(table: &str) -> Result<()> {
    load(&format!("add table ip {table}\ndelete table ip {table}\n")).await
}

/// Where `nft` is, if it is installed.
pub fn program() -> Option<PathBuf> {
    std::env::split_paths(DEFAULT_PATH).map(|folder| folder.join("nft")).find(|path| path.is_file())
}

/// Runs a script as one transaction.
pub async fn load(script: &str) -> Result<()> {
    let Some(nft) = program() else {
        bail!(Precondition, "load firewall rules: there is no nft; install the nftables package")
    };
    let output = program::run(program::command(&nft).args(["-f", "-"]), script.as_bytes(), TIMEOUT).await;
    let output = output.context(|| format!("run {}", nft.display()))?;
    ensure!(output.status.success(), Failed, "load firewall rules: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(())
}
