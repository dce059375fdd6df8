//! A pod's sandbox: its namespaces, network, cgroup and shim.
//!
//! ```text
//! recorded ─► ready ─► not ready ─► removed
//!     └── failed: undone, and listed as not ready for as long as undoing fails
//! ```

mod files;
mod isolation;
mod netns;
mod run;
mod stop;
mod watch;

use std::collections::BTreeMap;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::path::PathBuf;
use std::sync::atomic::{AtomicI32, Ordering};
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
pub(super) use files::{read_ready, remove_files, shim_socket};
pub(super) use isolation::Isolation;
pub(super) use netns::await_orphaned_plugins;
use parking_lot::Mutex;
pub(super) use stop::SHIM_PATIENCE;
use tokio::net::{TcpSocket, TcpStream};
use tokio_util::sync::CancellationToken;

use super::folders::Folders;
use super::stats::CpuMeter;
use super::{Container, Owner, records, summary};
use crate::error::{Context, Result};
use crate::linux::cgroup::Cgroup;
use crate::proto::v1;
use crate::shim::client::Shim;
use crate::{ensure, error, task};

pub struct Sandbox {
    pub(super) record: records::Sandbox,
    pub(super) isolation: Isolation,
    /// The parent of the pause process's and the containers' cgroups.
    pub(super) cgroup: Cgroup,
    pub(super) folder: PathBuf,
    pub(super) cpu: CpuMeter,
    listed: summary::Encoded,
    pub(super) containers: Mutex<BTreeMap<String, Weak<Container>>>,
    /// Work on containers holds this for reading, and teardown for writing. It holds whether the
    /// network, cgroup and mounts have been released.
    pub(super) gate: tokio::sync::RwLock<bool>,
    ready: OnceLock<records::Ready>,
    shim: OnceLock<Arc<Shim>>,
    shim_pid: AtomicI32,
    /// It is no longer ready, and never will be again.
    stopped: CancellationToken,
    /// The shim has told this daemon all that it knows, or has ended.
    caught_up: CancellationToken,
    shim_ended: CancellationToken,
}

impl Sandbox {
    pub(super) fn new(record: records::Sandbox, folders: &Folders) -> Result<Arc<Self>> {
        Ok(Arc::new(Self {
            isolation: Isolation::of(
                record.config.as_ref().ok_or_else(|| error!(Invalid, "the sandbox has no config"))?,
            )?,
            cgroup: Cgroup::parse(&record.cgroup)?,
            folder: folders.sandbox(&record.id),
            record,
            cpu: CpuMeter::default(),
            listed: Default::default(),
            containers: Mutex::default(),
            gate: Default::default(),
            ready: OnceLock::new(),
            shim: OnceLock::new(),
            shim_pid: AtomicI32::new(0),
            stopped: CancellationToken::new(),
            caught_up: CancellationToken::new(),
            shim_ended: CancellationToken::new(),
        }))
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    pub fn owner(&self) -> Owner {
        self.record.owner()
    }

    pub fn config(&self) -> &v1::PodSandboxConfig {
        static EMPTY: OnceLock<v1::PodSandboxConfig> = OnceLock::new();
        self.record.config.as_ref().unwrap_or_else(|| EMPTY.get_or_init(Default::default))
    }

    pub fn is_ready(&self) -> bool {
        self.ready.get().is_some() && !self.stopped.is_cancelled()
    }

    /// The pause process, while the sandbox is ready.
    pub fn pid(&self) -> Option<i32> {
        self.ready.get().filter(|_| self.is_ready()).map(|ready| ready.pause_pid)
    }

    pub fn shim_pid(&self) -> Option<i32> {
        Some(self.shim_pid.load(Ordering::Relaxed)).filter(|pid| *pid > 0 && !self.shim_ended.is_cancelled())
    }

    /// The cgroup whose limits all the pod's containers share.
    pub fn budget_cgroup(&self) -> Cgroup {
        let is_in_callers_slice =
            self.has_scope() && self.config().linux.as_ref().is_some_and(|linux| !linux.cgroup_parent.is_empty());
        self.cgroup.parent().filter(|_| is_in_callers_slice).unwrap_or_else(|| self.cgroup.clone())
    }

    /// The pinned network namespace, unless the pod uses the host's.
    pub fn network_namespace(&self) -> Option<PathBuf> {
        (!self.isolation.host_network).then(|| netns::path(self.id()))
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        self.containers.lock().values().filter_map(Weak::upgrade).collect()
    }

    pub(super) fn shim(&self) -> Result<&Arc<Shim>> {
        self.shim.get().ok_or_else(|| error!(Precondition, "sandbox {} has stopped", self.id()))
    }

    /// After a restart, waits to hear which starts are under way.
    pub(super) async fn catch_up(&self) -> Result<()> {
        let heard = tokio::time::timeout(SHIM_PATIENCE, self.caught_up.cancelled()).await;
        heard.map_err(|_| error!(Timeout, "the shim of sandbox {} does not answer", self.id()))
    }

    pub fn ensure_ready(&self) -> Result<()> {
        ensure!(self.is_ready(), Precondition, "sandbox {} is not ready", self.id());
        Ok(())
    }

    pub fn state(&self) -> v1::PodSandboxState {
        if self.is_ready() { v1::PodSandboxState::SandboxReady } else { v1::PodSandboxState::SandboxNotready }
    }

    pub fn encoded_summary(&self) -> Bytes {
        self.listed.get(self.state(), || self.summary())
    }

    pub fn summary(&self) -> v1::PodSandbox {
        let config = self.config();
        v1::PodSandbox {
            id: self.id().into(),
            metadata: config.metadata.clone(),
            state: self.state().into(),
            created_at: self.record.created_at,
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
            runtime_handler: self.record.handler.clone(),
        }
    }

    pub fn status(&self) -> v1::PodSandboxStatus {
        let v1::PodSandbox { id, metadata, state, created_at, labels, annotations, runtime_handler } = self.summary();
        let mut ips = self.ready.get().filter(|_| self.is_ready()).into_iter().flat_map(|ready| ready.ips.clone());
        let ip = ips.next().unwrap_or_default();
        let network =
            Some(v1::PodSandboxNetworkStatus { ip, additional_ips: ips.map(|ip| v1::PodIp { ip }).collect() });
        // A kubelet recreates the pod unless it reads back the options that it sent.
        let options = Some(isolation::namespace_options(self.config()).cloned().unwrap_or_default());
        let linux = Some(v1::LinuxPodSandboxStatus { namespaces: Some(v1::Namespace { options }) });
        v1::PodSandboxStatus { id, metadata, state, created_at, network, linux, labels, annotations, runtime_handler }
    }

    /// Connects to a port on the pod's own loopback, by IPv4 and then IPv6.
    pub async fn dial(&self, port: u16) -> Result<TcpStream> {
        self.ensure_ready()?;
        let namespace = self.network_namespace();
        let sockets = || Ok((TcpSocket::new_v4()?, TcpSocket::new_v6().ok()));
        let (v4, v6) = task::blocking(move || match namespace {
            Some(path) => Ok(crate::linux::netns::within(std::fs::File::open(path)?, sockets)?),
            None => Ok(sockets()?),
        })
        .await?;
        let connected = match (v4.connect(SocketAddr::from((Ipv4Addr::LOCALHOST, port))).await, v6) {
            (Err(refused), Some(v6)) => {
                v6.connect(SocketAddr::from((Ipv6Addr::LOCALHOST, port))).await.map_err(|_| refused)
            }
            (result, _) => result,
        };
        connected.context(|| format!("connect to port {port} in sandbox {}", self.id()))
    }
}
