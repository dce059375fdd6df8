//! What a pod shares with the host, and what it may therefore ask for.

use std::collections::BTreeMap;

use oci_spec::runtime::LinuxIdMapping;

use crate::error::Result;
use crate::linux::private_proc::sysctl_path;
use crate::proto::v1::{self, NamespaceMode};
use crate::shim::protocol::{IdRange, PidMode};
use crate::{bail, ensure};

pub struct Isolation {
    pub host_network: bool,
    pub host_ipc: bool,
    pub pid: PidMode,
    pub privileged: bool,
    /// The host's user ids and group ids that the pod's own, from 0, are mapped to.
    pub users: Option<(IdRange, IdRange)>,
}

pub fn namespace_options(config: &v1::PodSandboxConfig) -> Option<&v1::NamespaceOption> {
    config.linux.as_ref()?.security_context.as_ref()?.namespace_options.as_ref()
}

impl Isolation {
    pub fn of(config: &v1::PodSandboxConfig) -> Result<Self> {
        let options = namespace_options(config).cloned().unwrap_or_default();
        let is_host = |kind: &str, mode: i32| match NamespaceMode::try_from(mode) {
            Ok(NamespaceMode::Pod) => Ok(false),
            Ok(NamespaceMode::Node) => Ok(true),
            _ => bail!(Invalid, "a sandbox's {kind} namespace mode must be POD or NODE"),
        };
        let isolation = Self {
            host_network: is_host("network", options.network)?,
            host_ipc: is_host("IPC", options.ipc)?,
            pid: match NamespaceMode::try_from(options.pid) {
                Ok(NamespaceMode::Pod) => PidMode::Shared,
                Ok(NamespaceMode::Container) => PidMode::Own,
                Ok(NamespaceMode::Node) => PidMode::Host,
                _ => bail!(Invalid, "a sandbox's pid namespace mode must be POD, CONTAINER or NODE"),
            },
            privileged: config
                .linux
                .as_ref()
                .and_then(|linux| linux.security_context.as_ref())
                .is_some_and(|context| context.privileged),
            users: Self::users_of(options.userns_options.as_ref())?,
        };
        let shares_host = isolation.host_ipc || isolation.pid == PidMode::Host;
        ensure!(
            isolation.users.is_none() || !shares_host,
            Invalid,
            "a user namespace cannot go with the host's IPC or pid namespace"
        );
        Ok(isolation)
    }

    pub fn users_of(options: Option<&v1::UserNamespace>) -> Result<Option<(IdRange, IdRange)>> {
        let Some(options) = options else { return Ok(None) };
        let range = |kind: &str, mappings: &[v1::IdMapping]| match mappings {
            [v1::IdMapping { container_id: 0, host_id, length: length @ 1.. }]
                if host_id.checked_add(*length).is_some() =>
            {
                Ok(IdRange { host_id: *host_id, length: *length })
            }
            _ => bail!(
                Invalid,
                "a user namespace needs exactly one {kind} mapping, from container id 0 to valid host ids"
            ),
        };
        match NamespaceMode::try_from(options.mode) {
            Ok(NamespaceMode::Pod) => Ok(Some((range("uid", &options.uids)?, range("gid", &options.gids)?))),
            Ok(NamespaceMode::Node) if options.uids.is_empty() && options.gids.is_empty() => Ok(None),
            _ => bail!(Invalid, "the user namespace mode must be POD, or NODE with no mappings"),
        }
    }

    /// The host's ids for the pod's root.
    pub fn root(&self) -> (u32, u32) {
        self.users.map_or((0, 0), |(uids, gids)| (uids.host_id, gids.host_id))
    }

    /// The user and group mappings, as a spec has them.
    pub fn mappings(&self) -> Result<Option<(Vec<LinuxIdMapping>, Vec<LinuxIdMapping>)>> {
        self.users.map(|(uids, gids)| Ok((vec![uids.mapping()?], vec![gids.mapping()?]))).transpose()
    }

    /// Sorts the sysctls into those set when the namespaces are made, and those set once the network's
    /// links exist. One that would reach the host is refused.
    pub fn sysctls(&self, requested: &BTreeMap<String, String>) -> Result<[BTreeMap<String, String>; 2]> {
        let (mut early, mut late) = (BTreeMap::new(), BTreeMap::new());
        if !self.host_network {
            early.insert("net.ipv4.ip_unprivileged_port_start".into(), "0".into());
            early.extend(self.users.is_none().then(|| ("net.ipv4.ping_group_range".into(), "0 2147483647".into())));
        }
        for (name, value) in requested {
            let path = sysctl_path(name);
            ensure!(
                path.split('/').all(|part| !["", ".", ".."].contains(&part)),
                Invalid,
                "{name:?} is not a sysctl name"
            );
            let is_ipc =
                ["kernel/shm", "kernel/msg", "kernel/sem", "fs/mqueue/"].iter().any(|start| path.starts_with(start));
            let (namespace, is_hosts, group) = match path.as_str() {
                _ if path.starts_with("net/") => ("network", self.host_network, &mut late),
                _ if is_ipc => ("IPC", self.host_ipc, &mut early),
                "kernel/domainname" => ("UTS", self.host_network, &mut early),
                _ => bail!(Invalid, "sysctl {name} is machine-wide, so a pod cannot set it"),
            };
            ensure!(
                !is_hosts,
                Invalid,
                "sysctl {name} would change the host's {namespace} namespace, which this pod shares"
            );
            group.insert(name.clone(), value.clone());
        }
        Ok([early, late])
    }
}
