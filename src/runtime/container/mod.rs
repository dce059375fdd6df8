//! A container.
//!
//! ```text
//! created ─► running ─► exited ─► removed
//!    └─── start failed ────┘
//! ```
//!
//! The shim decides the state. The daemon takes it from the shim's events and status files, and
//! decides only that a container is lost when no shim is left to ask.

mod attach;
mod create;
mod exec;
mod lifecycle;
mod rootfs;
mod seed;
mod sources;
mod streams;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};

use bytes::Bytes;
use parking_lot::Mutex;
pub(super) use rootfs::remove_files;
pub(super) use sources::SourceProbes;
use tokio::sync::watch;

use super::folders::Folders;
use super::stats::{CpuMeter, DiskMeter};
use super::{Sandbox, records, signals, summary};
use crate::ensure;
use crate::error::Result;
use crate::image::Lease;
use crate::linux::cgroup::Cgroup;
use crate::proto::v1::{self, ContainerState};
use crate::shim::bundle::Bundle;
use crate::shim::protocol::{Ending, Resolved, Status};

pub struct Container {
    /// Without the config and the status, which are apart below.
    record: records::Container,
    config: v1::ContainerConfig,
    resources: Mutex<Option<v1::LinuxContainerResources>>,
    status: watch::Sender<Status>,
    sandbox: Arc<Sandbox>,
    cgroup: Cgroup,
    pub(super) bundle: Bundle,
    pub(super) writable: PathBuf,
    pub(super) cpu: CpuMeter,
    listed: summary::Encoded,
    pub(super) disk: DiskMeter,
    is_this_boot: bool,
    start_requested: AtomicBool,
    stop_signal_sent: AtomicBool,
    is_ending_on_record: AtomicBool,
    /// Starting, resizing, releasing and removing take turns.
    holdings: tokio::sync::Mutex<Holdings>,
}

/// What is left to give back.
struct Holdings {
    leases: Vec<Lease>,
    has_cgroup_and_mounts: bool,
    has_record: bool,
}

impl Container {
    pub(super) fn new(
        mut record: records::Container,
        sandbox: &Arc<Sandbox>,
        leases: Vec<Lease>,
        folders: &Folders,
        is_this_boot: bool,
    ) -> Arc<Self> {
        let mut config = record.config.take().unwrap_or_default();
        Arc::new(Self {
            resources: Mutex::new(config.linux.as_mut().and_then(|linux| linux.resources.take())),
            config,
            is_ending_on_record: AtomicBool::new(record.status.is_some()),
            status: watch::Sender::new(record.status.take().unwrap_or_default()),
            sandbox: sandbox.clone(),
            cgroup: sandbox.cgroup.child(&record.id),
            bundle: folders.bundle(&record.id),
            writable: folders.writable(&record.id),
            cpu: CpuMeter::default(),
            listed: Default::default(),
            disk: DiskMeter::default(),
            record,
            is_this_boot,
            start_requested: AtomicBool::new(false),
            stop_signal_sent: AtomicBool::new(false),
            holdings: Holdings { leases, has_cgroup_and_mounts: true, has_record: true }.into(),
        })
    }

    /// The record as it should be on disk now.
    fn current_record(&self) -> records::Container {
        let linux = Some(v1::LinuxContainerConfig { resources: self.resources(), security_context: None });
        let status = Some(self.status.borrow().clone()).filter(|status| status.ending() != Ending::None);
        records::Container {
            config: Some(v1::ContainerConfig { linux, ..self.config.clone() }),
            status,
            ..self.record.clone()
        }
    }

    pub fn id(&self) -> &str {
        &self.record.id
    }

    pub fn sandbox(&self) -> &Arc<Sandbox> {
        &self.sandbox
    }

    /// The request, without its command, environment, security context and resources.
    pub fn config(&self) -> &v1::ContainerConfig {
        &self.config
    }

    pub fn resources(&self) -> Option<v1::LinuxContainerResources> {
        self.resources.lock().clone()
    }

    pub fn image_id(&self) -> &str {
        &self.record.image_id
    }

    pub fn cgroup(&self) -> &Cgroup {
        &self.cgroup
    }

    /// The OCI spec, while the run folder has it. Blocks.
    pub fn spec(&self) -> Result<oci_spec::runtime::Spec> {
        self.bundle.spec()
    }

    pub fn dropped_log_bytes(&self) -> u64 {
        self.bundle.dropped_bytes()
    }

    /// The main process, while it runs.
    pub fn pid(&self) -> Option<i32> {
        let status = self.status.borrow();
        (state_of(&status) == ContainerState::ContainerRunning).then_some(status.pid)
    }

    pub fn started_at(&self) -> i64 {
        self.status.borrow().started_at
    }

    pub fn state(&self) -> ContainerState {
        state_of(&self.status.borrow())
    }

    /// Returns whether a start had already been requested.
    pub(super) fn mark_start_requested(&self) -> bool {
        self.start_requested.swap(true, Ordering::SeqCst)
    }

    /// Waits until it has started, or failed to.
    async fn left_created(&self) {
        let _ = self.status.subscribe().wait_for(|status| state_of(status) != ContainerState::ContainerCreated).await;
    }

    /// Whether it runs or is being started.
    pub(super) fn is_active(&self) -> bool {
        match self.state() {
            ContainerState::ContainerCreated => self.start_requested.load(Ordering::SeqCst),
            state => state == ContainerState::ContainerRunning,
        }
    }

    pub fn ensure_running(&self) -> Result<()> {
        ensure!(self.pid().is_some(), Precondition, "container {} is not running", self.id());
        Ok(())
    }

    /// Waits until it has ended and its output is in the log.
    pub async fn exited(&self) {
        let _ = self.status.subscribe().wait_for(|status| status.ending() != Ending::None).await;
    }

    fn log_path(&self) -> Option<PathBuf> {
        let (folder, file) = (&self.sandbox.config().log_directory, &self.config.log_path);
        (!folder.is_empty() && !file.is_empty()).then(|| Path::new(folder).join(file.trim_start_matches('/')))
    }

    pub fn encoded_summary(&self) -> Bytes {
        self.listed.get(self.state(), || self.summary())
    }

    pub fn summary(&self) -> v1::Container {
        v1::Container {
            id: self.id().into(),
            pod_sandbox_id: self.sandbox.id().into(),
            metadata: self.config.metadata.clone(),
            image: self.config.image.clone(),
            image_ref: self.image_id().into(),
            state: self.state().into(),
            created_at: self.record.created_at,
            labels: self.config.labels.clone(),
            annotations: self.config.annotations.clone(),
            image_id: self.image_id().into(),
        }
    }

    pub fn status(&self) -> v1::ContainerStatus {
        let (status, config, record) = (self.status.borrow().clone(), &self.config, &self.record);
        let reason = match status.ending() {
            Ending::None => "",
            Ending::Exited if status.exit_code == 0 => "Completed",
            Ending::Exited => "Error",
            Ending::OomKilled => "OOMKilled",
            Ending::StartFailed => "StartError",
            Ending::Lost => "Unknown",
        };
        let stop_signal = match config.stop_signal() {
            v1::Signal::RuntimeDefault => signals::to_cri(record.stop_signal),
            requested => requested,
        };
        v1::ContainerStatus {
            id: record.id.clone(),
            metadata: config.metadata.clone(),
            state: state_of(&status).into(),
            created_at: record.created_at,
            started_at: status.started_at,
            finished_at: status.finished_at,
            exit_code: status.exit_code,
            image: Some(v1::ImageSpec { image: record.image_name.clone(), ..config.image.clone().unwrap_or_default() }),
            image_ref: record.image_digest.clone(),
            reason: reason.into(),
            message: status.message,
            labels: config.labels.clone(),
            annotations: config.annotations.clone(),
            mounts: config.mounts.clone(),
            log_path: self.log_path().map(|path| path.to_string_lossy().into_owned()).unwrap_or_default(),
            resources: Some(v1::ContainerResources { linux: self.resources() }),
            image_id: record.image_id.clone(),
            user: Some(v1::ContainerUser { linux: record.resolved.as_ref().map(user) }),
            stop_signal: stop_signal.into(),
        }
    }
}

fn state_of(status: &Status) -> ContainerState {
    match (status.ending(), status.pid) {
        (Ending::None, 0) => ContainerState::ContainerCreated,
        (Ending::None, _) => ContainerState::ContainerRunning,
        _ => ContainerState::ContainerExited,
    }
}

fn user(resolved: &Resolved) -> v1::LinuxContainerUser {
    let supplemental_groups = resolved.groups.iter().copied().map(i64::from).collect();
    v1::LinuxContainerUser { uid: resolved.uid.into(), gid: resolved.gid.into(), supplemental_groups }
}
