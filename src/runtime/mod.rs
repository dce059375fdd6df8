//! Sandboxes and containers: the one core that CRI and standalone pods both call.
//!
//! Requests and statuses are CRI's types. Lists and statuses come from memory and wait on no pod.
//! A change is recorded before its work begins, and runs to its end even if the caller leaves.
//! Only a pod's idle shim starts first, with its folder as its record.

mod container;
mod folders;
mod index;
mod names;
mod placement;
mod records;
mod recovery;
mod reset;
mod sandbox;
mod session;
mod settings;
mod shims;
mod signals;
mod spec;
mod stats;
mod summary;

use std::collections::HashSet;
use std::path::Path;
use std::sync::Arc;

pub use container::Container;
pub use sandbox::Sandbox;
pub use session::{Session, Streams, TerminalSize};
pub use settings::{CgroupDriver, Handler, Handlers, Settings};
pub use spec::{DEFAULT_MASKED_PATHS, DEFAULT_READ_ONLY_PATHS};
use tokio::sync::broadcast;

use self::folders::Folders;
use self::index::Index;
use self::names::Names;
use self::shims::Shims;
use crate::error::Result;
use crate::linux::cgroup::systemd::Systemd;
use crate::linux::{limits, now, random};
use crate::network::Network;
pub use crate::proto::hull::record::v1::Owner;
use crate::proto::v1;
use crate::{image, task};

/// For a standalone pod, this image name means an empty root, which gets the machine's own programs.
pub const HOST_IMAGE: &str = "host";
/// A subscriber that falls this far behind loses events; nobody waits for it.
const EVENT_BACKLOG: usize = 4096;

/// A sandbox or one of its containers has changed state.
#[derive(Clone)]
pub struct Event {
    pub kind: v1::ContainerEventType,
    /// The container's id, or the sandbox's own.
    pub id: String,
    pub sandbox: Arc<Sandbox>,
    pub at: i64,
}

pub struct Runtime {
    settings: Settings,
    handlers: Handlers,
    folders: Folders,
    /// The lowest `oom_score_adj` and the open-file limit that containers can be given.
    lowest_oom_score: i32,
    open_files: u64,
    images: Arc<image::Store>,
    network: Arc<Network>,
    systemd: Systemd,
    shims: Shims,
    profiles: spec::Profiles,
    probes: container::SourceProbes,
    sandboxes: Index<Sandbox>,
    containers: Index<Container>,
    names: Names,
    events: broadcast::Sender<Event>,
}

impl Runtime {
    /// Opens the folders, and adopts the pods that an earlier daemon left.
    pub async fn open(
        root: &Path,
        run: &Path,
        settings: Settings,
        handlers: Handlers,
        images: Arc<image::Store>,
        network: Arc<Network>,
    ) -> Result<Arc<Self>> {
        let open_files = limits::raise_open_files(settings.open_files).min(settings.open_files);
        let lowest_oom_score = limits::lowest_oom_score();
        if lowest_oom_score > -1000 {
            tracing::warn!(
                lowest_oom_score,
                open_files,
                "without CAP_SYS_RESOURCE, containers are clamped to hull's own limits"
            );
        }
        let (root, run) = (root.to_owned(), run.to_owned());
        let runtime = Arc::new(Self {
            folders: task::blocking(move || Folders::create(root, run)).await?,
            settings,
            handlers,
            lowest_oom_score,
            open_files,
            images,
            network,
            systemd: Systemd::default(),
            shims: Shims::default(),
            profiles: spec::Profiles::default(),
            probes: container::SourceProbes::default(),
            sandboxes: Index::new("sandbox"),
            containers: Index::new("container"),
            names: Names::default(),
            events: broadcast::Sender::new(EVENT_BACKLOG),
        });
        runtime.shims.prepare().await?;
        runtime.recover()?;
        Ok(runtime)
    }

    pub fn images(&self) -> &Arc<image::Store> {
        &self.images
    }

    pub fn network(&self) -> &Arc<Network> {
        &self.network
    }

    pub fn cgroup_driver(&self) -> CgroupDriver {
        self.settings.cgroup_driver
    }

    pub fn handlers(&self) -> &Handlers {
        &self.handlers
    }

    pub fn sandboxes(&self) -> Vec<Arc<Sandbox>> {
        self.sandboxes.all()
    }

    pub fn containers(&self) -> Vec<Arc<Container>> {
        self.containers.all()
    }

    /// Finds a sandbox by its id or a unique prefix, among those whose owner is `visible`.
    pub fn sandbox(&self, id: &str, visible: impl Fn(Owner) -> bool) -> Result<Arc<Sandbox>> {
        self.sandboxes.find(id, |sandbox| visible(sandbox.owner()))
    }

    /// Finds a container by its id or a unique prefix, among those whose owner is `visible`.
    pub fn container(&self, id: &str, visible: impl Fn(Owner) -> bool) -> Result<Arc<Container>> {
        self.containers.find(id, |container| visible(container.sandbox().owner()))
    }

    /// The ids of the images that containers of the chosen owners run.
    pub fn images_in_use(&self, chosen: impl Fn(Owner) -> bool) -> HashSet<String> {
        let containers = self.containers().into_iter().filter(|container| chosen(container.sandbox().owner()));
        containers.map(|container| container.image_id().to_owned()).collect()
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    fn announce(&self, kind: v1::ContainerEventType, id: &str, sandbox: &Arc<Sandbox>) {
        let _ = self.events.send(Event { kind, id: id.into(), sandbox: sandbox.clone(), at: now() });
    }
}

/// 64 random hex digits, hence always a safe file name.
fn new_id() -> String {
    hex::encode(random::<32>())
}

fn is_id(name: &str) -> bool {
    name.len() == 64 && name.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
