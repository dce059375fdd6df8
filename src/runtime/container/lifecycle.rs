//! Starting, stopping, resizing and removing a container, and taking in its changes of state.

use std::fs::{DirBuilder, File};
use std::os::fd::AsFd;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, OpenOptionsExt};
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tokio::time::{Instant, timeout};

use super::{Container, Holdings, rootfs, state_of};
use crate::error::{Context, Result};
use crate::linux::cgroup::validate_limits;
use crate::linux::{files, message, now};
use crate::proto::v1::{ContainerEventType, ContainerState, LinuxContainerResources as Resources};
use crate::runtime::Runtime;
use crate::runtime::records::{self, Object};
use crate::runtime::sandbox::SHIM_PATIENCE;
use crate::shim::START_FAILED;
use crate::shim::client::ask_output;
use crate::shim::hooks::{self, Moment};
use crate::shim::protocol::request::Action;
use crate::shim::protocol::{Ending, Signal, Start, Status, output_request};
use crate::{bail, ensure, error, fault, task};

/// An ending is written to the record after this, unless the container has been removed by then.
/// Until a reboot, the bundle has it.
const RECORD_DELAY: Duration = Duration::from_secs(1);

const LOG_PATIENCE: Duration = Duration::from_secs(30);

impl Runtime {
    pub async fn start_container(self: &Arc<Self>, container: &Arc<Container>) -> Result<()> {
        let (runtime, starting) = (self.clone(), container.clone());
        let start = task::detached(async move {
            starting.sandbox.catch_up().await?;
            let _gate = starting.sandbox.gate.read().await;
            let holdings = starting.holdings.lock().await;
            ensure!(holdings.has_record, NotFound, "it was removed");
            ensure!(starting.state() == ContainerState::ContainerCreated, Precondition, "it was already started");
            starting.sandbox.ensure_ready()?;
            if starting.mark_start_requested() {
                // An earlier daemon asked for it, and the shim is still at work.
                starting.left_created().await;
                let status = starting.status.borrow();
                ensure!(status.ending() != Ending::StartFailed, Failed, "{}", status.message);
                return Ok(());
            }
            if let Err(cause) = starting.launch().await {
                runtime.refresh(&starting);
                if starting.state() == ContainerState::ContainerCreated {
                    runtime.declare_ended(&starting, Ending::StartFailed, START_FAILED, &cause.to_string());
                }
                return Err(cause);
            }
            starting.run_hooks(Moment::Poststart).await;
            Ok(())
        });
        start.await.context(|| format!("start container {}", container.id()))
    }

    /// Sends the stop signal, and SIGKILL after `grace`. Returns once the container has ended.
    pub async fn stop_container(self: &Arc<Self>, container: &Arc<Container>, grace: Duration) -> Result<()> {
        let stopping = container.clone();
        task::detached(async move { stopping.stop(grace).await })
            .await
            .context(|| format!("stop container {}", container.id()))
    }

    /// Kills the container if it runs, and removes all that it had.
    pub async fn remove_container(self: &Arc<Self>, container: &Arc<Container>) -> Result<()> {
        let (runtime, container, id) = (self.clone(), container.clone(), container.id());
        let remove = task::detached(async move {
            container.stop(Duration::ZERO).await?;
            let mut holdings = container.holdings.lock().await;
            // A start may have had its turn first.
            container.stop(Duration::ZERO).await?;
            container.release(&mut holdings).await?;
            let (removed, record) = (container.clone(), runtime.folders.container_records().join(container.id()));
            task::blocking(move || {
                rootfs::remove_files(&removed.bundle, &removed.writable)?;
                fault::point("container.cleared")?;
                files::remove_file(&record)
            })
            .await?;
            (holdings.has_record, holdings.leases) = (false, Vec::new());
            container.sandbox.containers.lock().remove(container.id());
            if runtime.containers.remove(container.id()) {
                runtime.announce(ContainerEventType::ContainerDeletedEvent, container.id(), &container.sandbox);
            }
            Ok(())
        });
        remove.await.context(|| format!("remove container {id}"))
    }

    /// Changes the limits that `update` sets.
    pub async fn update_container(self: &Arc<Self>, container: &Arc<Container>, update: Resources) -> Result<()> {
        let (runtime, resized) = (self.clone(), container.clone());
        let resize = task::detached(async move {
            validate_limits(&update)?;
            let holdings = resized.holdings.lock().await;
            ensure!(
                holdings.has_cgroup_and_mounts && resized.state() != ContainerState::ContainerExited,
                Precondition,
                "it has ended"
            );
            let (cgroup, limits) = (resized.cgroup.clone(), update.clone());
            task::blocking(move || cgroup.set_limits(&limits)).await?;
            merge(resized.resources.lock().get_or_insert_default(), update);
            runtime.save(&resized).await
        });
        resize.await.context(|| format!("resize container {}", container.id()))
    }

    pub(in crate::runtime) fn register(&self, container: &Arc<Container>) {
        container.sandbox.containers.lock().insert(container.id().into(), Arc::downgrade(container));
        self.containers.insert(container.id(), container);
    }

    pub(in crate::runtime) fn discard_container(self: &Arc<Self>, container: &Arc<Container>) {
        let (runtime, container) = (self.clone(), container.clone());
        tokio::spawn(async move { task::until_done(|| runtime.remove_container(&container)).await });
    }

    /// Takes the state from the status file.
    pub(in crate::runtime) fn refresh(self: &Arc<Self>, container: &Arc<Container>) {
        if let Some(status) =
            (container.state() != ContainerState::ContainerExited).then(|| container.bundle.status()).flatten()
        {
            self.take_status(container, status);
        }
    }

    /// Ends a container whose exit code nobody can know any more.
    pub(in crate::runtime) fn declare_lost(self: &Arc<Self>, container: &Arc<Container>, cause: &str) {
        self.declare_ended(container, Ending::Lost, 255, &format!("its exit code is unknown: {cause}"));
    }

    fn declare_ended(self: &Arc<Self>, container: &Arc<Container>, ending: Ending, exit_code: i32, message: &str) {
        if container.state() != ContainerState::ContainerExited {
            let _ = container.cgroup.kill().inspect_err(|cause| tracing::warn!(%cause, "could not kill a container"));
            let mut known = container.status.borrow().clone();
            if !container.is_this_boot {
                known.started_at = container.record.created_at;
            }
            self.take_status(
                container,
                Status { ending: ending.into(), exit_code, finished_at: now(), message: message.into(), ..known },
            );
        }
    }

    /// States only move forward, so a report that comes twice or late changes nothing.
    pub(in crate::runtime) fn take_status(self: &Arc<Self>, container: &Arc<Container>, status: Status) {
        let state = state_of(&status);
        let advance = |known: &mut Status| (state > state_of(known)).then(|| *known = status).is_some();
        if !container.status.send_if_modified(advance) {
            return;
        }
        if state == ContainerState::ContainerRunning {
            return self.announce(ContainerEventType::ContainerStartedEvent, container.id(), &container.sandbox);
        }
        self.announce(ContainerEventType::ContainerStoppedEvent, container.id(), &container.sandbox);
        tokio::spawn(self.clone().settle(container.clone()));
    }

    /// After an ending has been reported: gives back what only a running container needs, and records it.
    async fn settle(self: Arc<Self>, container: Arc<Container>) {
        let (runtime, ended) = (self.clone(), Arc::downgrade(&container));
        tokio::spawn(async move {
            tokio::time::sleep(RECORD_DELAY).await;
            if let Some(ended) = ended.upgrade() {
                runtime.record_ending(&ended).await;
            }
        });
        task::until_done(|| async { container.release(&mut *container.holdings.lock().await).await }).await;
    }

    /// Writes the endings that are not yet on record. For a daemon that is about to stop.
    pub async fn record_endings(&self) {
        for container in
            self.containers().iter().filter(|container| container.state() == ContainerState::ContainerExited)
        {
            self.record_ending(container).await;
        }
    }

    async fn record_ending(&self, container: &Container) {
        let holdings = container.holdings.lock().await;
        if holdings.has_record && !container.is_ending_on_record.load(Ordering::SeqCst) {
            match self.save(container).await {
                Ok(()) => container.is_ending_on_record.store(true, Ordering::SeqCst),
                Err(cause) => tracing::warn!(%cause, "an exit code will not outlast a reboot"),
            }
        }
    }

    async fn save(&self, container: &Container) -> Result<()> {
        let (folder, record, is_this_boot) =
            (self.folders.container_records(), container.current_record(), container.is_this_boot);
        task::blocking(move || records::write(&folder, Object::Container(record), is_this_boot)).await
    }
}

impl Container {
    async fn launch(self: &Arc<Self>) -> Result<()> {
        let starting = self.clone();
        let prepare = task::blocking(move || {
            let socket = starting.bundle.output_socket();
            files::remove_file(&socket)?;
            let log = starting.log_path().map(|path| open_log(&path)).transpose()?;
            Ok((message::listen(&socket).context(|| "make the output socket")?, log))
        });
        let stalled = |_| {
            error!(Timeout, "open the log {}: its disk does not answer", self.log_path().unwrap_or_default().display())
        };
        let (listener, log) = timeout(LOG_PATIENCE, prepare).await.map_err(stalled)??;
        fault::point("container.starting")?;
        let start = Start {
            id: self.id().into(),
            bundle: self.bundle.0.as_os_str().as_bytes().into(),
            cgroup: self.cgroup.to_string(),
            pid: self.record.pid,
            pid_target: self.record.pid_target.clone(),
            enter_late: self.record.resolved.as_ref().is_some_and(|resolved| resolved.enter_late),
            stdin: self.config.stdin,
            stdin_once: self.config.stdin_once,
            tty: self.config.tty,
            runtime: self.sandbox.record.runtime.clone().into(),
        };
        let descriptors: Vec<_> = [listener.as_fd()].into_iter().chain(log.as_ref().map(File::as_fd)).collect();
        let mut pending = self.sandbox.shim()?.ask(Action::Start(start), &descriptors).await?;
        fault::point("container.requested")?;
        pending.started().await.map(drop)
    }

    async fn stop(&self, grace: Duration) -> Result<()> {
        if self.state() == ContainerState::ContainerCreated {
            self.sandbox.catch_up().await?;
        }
        if !self.is_active() {
            return Ok(());
        }
        let shim = self.sandbox.shim()?;
        let send = |signal| shim.tell(Action::Signal(Signal { id: self.id().into(), signal }));
        let ask = async {
            self.left_created().await;
            if !self.stop_signal_sent.swap(true, Ordering::SeqCst) {
                send(self.record.stop_signal).await;
            }
            self.exited().await;
        };
        if !grace.is_zero() && timeout(grace, ask).await.is_ok() {
            return Ok(());
        }
        fault::point("container.stopping")?;
        // Repeated, because the first can overtake a start that is still on its way to the shim.
        let deadline = Instant::now() + SHIM_PATIENCE;
        while Instant::now() < deadline {
            send(libc::SIGKILL).await;
            if timeout(Duration::from_millis(500), self.exited()).await.is_ok() {
                return Ok(());
            }
        }
        self.cgroup.kill()?;
        bail!(
            Timeout,
            "no exit was reported {SHIM_PATIENCE:?} after SIGKILL: its shim is stuck, or it waits on a device"
        )
    }

    /// Removes the cgroup and the mounts.
    async fn release(self: &Arc<Self>, holdings: &mut Holdings) -> Result<()> {
        if holdings.has_cgroup_and_mounts {
            let ended = self.clone();
            task::blocking(move || {
                if ended.state() == ContainerState::ContainerCreated {
                    // It could no longer be started.
                    ended.bundle.retract()?;
                }
                ended.cgroup.remove()?;
                fault::point("container.released")?;
                rootfs::unmount(&ended.bundle)
            })
            .await?;
            holdings.has_cgroup_and_mounts = false;
            self.run_hooks(Moment::Poststop).await;
        }
        Ok(())
    }

    /// For the moments at which a failure changes nothing. An outside runtime runs `poststart` itself.
    async fn run_hooks(&self, moment: Moment) {
        let is_runtimes = matches!(moment, Moment::Poststart) && !self.sandbox.record.runtime.is_empty();
        let (bundle, pid) = (self.bundle.clone(), self.status.borrow().pid);
        if pid != 0 && !is_runtimes && self.record.resolved.as_ref().is_some_and(|resolved| resolved.has_hooks) {
            let ran = task::blocking(move || hooks::run(moment, &bundle.spec()?, &bundle, pid)).await;
            let _ = ran.inspect_err(|cause| tracing::warn!(container = self.id(), %cause, "a hook failed"));
        }
    }

    /// Starts a new log file at the same path. On return, the old file has had its last write.
    pub async fn reopen_log(&self) -> Result<()> {
        self.ensure_running()?;
        let Some(path) = self.log_path() else { bail!(Precondition, "container {} has no log file", self.id()) };
        let opened = path.clone();
        let log = task::blocking(move || open_log(&opened)).await?;
        let switched =
            ask_output(&self.bundle.output_socket(), output_request::Action::Reopen(true), &[log.as_fd()]).await;
        if switched.is_err() && log.metadata()?.len() == 0 {
            // The caller renames the old file back.
            files::remove_file(&path)?;
        }
        switched.map(drop).context(|| format!("reopen the log of container {}", self.id()))
    }
}

fn open_log(path: &Path) -> Result<File> {
    let open = || File::options().append(true).create(true).mode(0o640).open(path);
    let with_parents =
        |_| DirBuilder::new().recursive(true).mode(0o755).create(path.parent().unwrap_or(path)).and_then(|()| open());
    open().or_else(with_parents).context(|| format!("open the log {}", path.display()))
}

/// `oom_score_adj` stays: it is a property of processes that already run.
fn merge(current: &mut Resources, update: Resources) {
    fn keep_or_set<T: Default + PartialEq>(current: &mut T, update: T) {
        if update != T::default() {
            *current = update;
        }
    }
    keep_or_set(&mut current.cpu_period, update.cpu_period);
    keep_or_set(&mut current.cpu_quota, update.cpu_quota);
    keep_or_set(&mut current.cpu_shares, update.cpu_shares);
    if update.memory_limit_in_bytes != 0 || update.memory_swap_limit_in_bytes != 0 {
        current.memory_swap_limit_in_bytes = update.memory_swap_limit_in_bytes;
    }
    keep_or_set(&mut current.memory_limit_in_bytes, update.memory_limit_in_bytes);
    keep_or_set(&mut current.cpuset_cpus, update.cpuset_cpus);
    keep_or_set(&mut current.cpuset_mems, update.cpuset_mems);
    keep_or_set(&mut current.hugepage_limits, update.hugepage_limits);
    current.unified.extend(update.unified);
}
