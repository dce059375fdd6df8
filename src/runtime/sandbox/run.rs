//! Starting a sandbox.

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Sandbox, files};
use crate::error::{Context, Result};
use crate::linux::{self, message};
use crate::network::Choice;
use crate::proto::v1::{self, ContainerEventType};
use crate::runtime::records::{self, Object};
use crate::runtime::{Owner, Runtime, new_id, placement, spec};
use crate::shim::client::Shim;
use crate::shim::protocol::CreateSandbox;
use crate::shim::protocol::request::Action;
use crate::{bail, ensure, error, fault, task};

const PAUSE_OOM_SCORE: i32 = -998;

impl Owner {
    /// Which network this owner's pods get.
    pub fn network(self) -> Choice {
        match self {
            Self::Kubelet => Choice::Kubelet,
            Self::Cri => Choice::Any,
            Self::Standalone => Choice::BuiltIn,
        }
    }

    /// Names are per socket: the kubelet's pods have theirs, and all others share the rest.
    pub(in crate::runtime) fn shares_names_with(self, other: Self) -> bool {
        (self == Self::Kubelet) == (other == Self::Kubelet)
    }
}

impl Runtime {
    /// Starts a sandbox. Repeating a request returns the sandbox that the first one made.
    pub async fn run_sandbox(
        self: &Arc<Self>,
        owner: Owner,
        config: v1::PodSandboxConfig,
        handler: String,
    ) -> Result<Arc<Sandbox>> {
        let metadata = config.metadata.clone().unwrap_or_default();
        let is_named = ![&metadata.name, &metadata.namespace, &metadata.uid].iter().any(|part| part.is_empty());
        ensure!(is_named, Invalid, "run sandbox: its metadata needs a name, a namespace and a uid");
        let name = format!("{}/{}", metadata.namespace, metadata.name);
        let runtime = self.clone();
        let run = task::detached(async move {
            let _turn = runtime.names.take_turn(format!("{metadata:?}")).await;
            match runtime.sandbox_named(owner, &metadata) {
                Some(first) if first.is_ready() && *first.config() == config && first.record.handler == handler => {
                    Ok(first)
                }
                Some(first) => bail!(AlreadyExists, "sandbox {} has the same name, uid and attempt", first.id()),
                None => runtime.create_sandbox(runtime.plan_sandbox(owner, config, handler)?).await,
            }
        });
        run.await.context(|| format!("run sandbox {name}"))
    }

    /// One that never became ready holds no name.
    fn sandbox_named(&self, owner: Owner, metadata: &v1::PodSandboxMetadata) -> Option<Arc<Sandbox>> {
        self.sandboxes.first(|sandbox| {
            sandbox.config().metadata.as_ref() == Some(metadata)
                && owner.shares_names_with(sandbox.owner())
                && sandbox.ready.get().is_some()
        })
    }

    /// Checks the request, and decides all that goes in the record. Changes nothing.
    fn plan_sandbox(&self, owner: Owner, config: v1::PodSandboxConfig, handler: String) -> Result<Arc<Sandbox>> {
        let directory = &config.log_directory;
        ensure!(
            directory.is_empty() || Path::new(directory).is_absolute(),
            Invalid,
            "the log directory {directory:?} is not absolute"
        );
        ensure!(
            config.hostname.len() <= 64 && !config.hostname.contains(char::is_control),
            Invalid,
            "{:?} is not a hostname",
            config.hostname
        );
        let runtime = match self.handlers.get(&handler) {
            Some(handler) => handler.runtime.clone().unwrap_or_default(),
            None if handler.is_empty() => String::new(),
            None => bail!(Invalid, "the settings have no handler {handler:?}"),
        };
        let (id, linux) = (new_id(), config.linux.clone().unwrap_or_default());
        let (cgroup, scope) = placement::choose(self.settings.cgroup_driver, &linux.cgroup_parent, &id)?;
        let is_taken = |label: &str| self.sandboxes.first(|other| other.record.selinux_file == label).is_some();
        let labels = spec::Labels::for_pod(
            linux.security_context.and_then(|context| context.selinux_options).as_ref(),
            is_taken,
        )?;
        let record = records::Sandbox {
            id,
            owner: owner.into(),
            config: Some(config),
            handler,
            runtime,
            created_at: linux::now(),
            cgroup: cgroup.to_string(),
            scope,
            selinux_process: labels.process,
            selinux_file: labels.file,
        };
        let sandbox = Sandbox::new(record, &self.folders)?;
        let is_supported = sandbox.isolation.users.is_none() || sandbox.record.runtime.is_empty();
        ensure!(is_supported, Invalid, "user namespaces are not supported under an outside runtime");
        Ok(sandbox)
    }

    async fn create_sandbox(self: &Arc<Self>, sandbox: Arc<Sandbox>) -> Result<Arc<Sandbox>> {
        let requested = sandbox.config().linux.as_ref().map(|linux| &linux.sysctls);
        let sysctls = sandbox.isolation.sysctls(requested.unwrap_or(&BTreeMap::new()))?;
        if let Err(cause) = self.bring_up(&sandbox, sysctls).await {
            self.undo_sandbox(&sandbox).await;
            return Err(cause);
        }
        self.sandboxes.insert(sandbox.id(), &sandbox);
        for kind in [ContainerEventType::ContainerCreatedEvent, ContainerEventType::ContainerStartedEvent] {
            self.announce(kind, sandbox.id(), &sandbox);
        }
        Ok(sandbox)
    }

    async fn bring_up(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        [early, late]: [BTreeMap<String, String>; 2],
    ) -> Result<()> {
        // First, so that it starts up meanwhile. Until it is given work, its folder is all the record that it needs.
        let shim = self.launch_shim(sandbox).await?;
        let (new, records) = (sandbox.clone(), self.folders.sandbox_records());
        task::blocking(move || {
            records::write(&records, Object::Sandbox(new.record.clone()), true)?;
            fault::point("sandbox.recorded")?;
            if new.has_scope() { Ok(()) } else { new.create_cgroups() }
        })
        .await?;
        let prepare_network = async {
            match sandbox.isolation.host_network {
                true => Ok(()),
                false => self.network.prepare(sandbox.id(), sandbox.config(), sandbox.owner().network()).await,
            }
        };
        // Not `try_join`: undoing must not begin while either is still at work.
        let (started, prepared) = tokio::join!(self.start_pause(sandbox, &shim, early), prepare_network);
        let ((pause_pid, namespace), ()) = (started?, prepared?);
        fault::point("sandbox.paused")?;

        let scope = async { if sandbox.has_scope() { self.create_scope(sandbox, pause_pid).await } else { Ok(()) } };
        let network = async {
            match namespace {
                Some(namespace) => self.connect_network(sandbox, namespace, late).await,
                None => Ok(Vec::new()),
            }
        };
        let (scoped, ips) = tokio::join!(scope, network);
        let (ips, ()) = (ips?, scoped?);
        fault::point("sandbox.connected")?;
        ensure!(!sandbox.stopped.is_cancelled(), Failed, "the pause process ended at once");
        let shim_pid = sandbox.shim_pid.load(Ordering::Relaxed);
        sandbox.mark_ready(records::Ready { shim_pid, pause_pid, ips, cgroup: sandbox.own_cgroup().to_string() })?;
        fault::point("sandbox.ready")
    }

    async fn launch_shim(self: &Arc<Self>, sandbox: &Arc<Sandbox>) -> Result<Arc<Shim>> {
        let socket = files::shim_socket(&sandbox.folder);
        linux::files::create_private_dir(&sandbox.folder)?;
        let listener = message::listen(&socket).context(|| "make the shim's socket")?;
        let shim = Shim::connect(&socket).context(|| "connect to the shim")?;
        self.watch(sandbox, shim.clone());
        self.shims.launch(listener, &self.systemd).await?;
        fault::point("sandbox.launched").map(|()| shim)
    }

    /// Returns the pause process's pid, and the network namespace if it made one.
    async fn start_pause(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        shim: &Arc<Shim>,
        sysctls: BTreeMap<String, String>,
    ) -> Result<(i32, Option<OwnedFd>)> {
        let isolation = &sandbox.isolation;
        let (uids, gids) = isolation.users.unzip();
        let order = CreateSandbox {
            cgroup: if sandbox.has_scope() { String::new() } else { sandbox.pause_cgroup().to_string() },
            own_network: !isolation.host_network,
            own_ipc: !isolation.host_ipc,
            pid: isolation.pid.into(),
            hostname: sandbox.hostname()?,
            uids,
            gids,
            sysctls,
            oom_score_adj: PAUSE_OOM_SCORE.max(self.lowest_oom_score),
        };
        let mut pending = shim.ask(Action::CreateSandbox(order), &[]).await?;
        let new = sandbox.clone();
        task::blocking(move || new.write_files()).await?;
        let (pid, namespace) = pending.started().await?;
        match namespace {
            None if !isolation.host_network => {
                Err(error!(Failed, "the pause process died while it started; is the pod's memory limit too low?"))
            }
            namespace => Ok((pid, namespace)),
        }
    }
}
