//! Kubernetes manifests on one machine: manifests in, reconciled objects out.
//!
//! ```text
//! manifest ──► apply ──► store ◄──► controllers      workloads become pods
//! static_pods ─────────►  ▲ ▲ └───► services, dns    ready pods become rules and records
//!                 control ┘ └─────► pod workers ──► runtime
//! ```

mod apply;
pub mod columns;
mod control;
mod controllers;
mod dns;
pub mod kinds;
mod logs;
pub mod manifest;
mod node;
pub mod object;
mod pod;
mod reset;
mod schedule;
pub mod selector;
mod services;
mod static_pods;
mod store;

use std::collections::{HashMap, HashSet};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::{OnceCell, Semaphore, mpsc, watch};
use tokio_util::task::TaskTracker;
use tracing::warn;

pub use self::control::ControlService;
pub use self::controllers::{CHANGE_CAUSE, REVISION, TEMPLATE_HASH};
use self::kinds::Kind;
use self::object::{Json, Object, containers};
use self::pod::{Folder, Worker};
pub use self::reset::Reset;
pub use self::services::{port_number, target_port};
use self::store::{Change, Life, Store};
use crate::error::Result;
use crate::linux::files;
use crate::runtime::{Owner, Runtime, Sandbox};
use crate::task::blocking;

/// Under the daemon's root.
const FOLDER: &str = "standalone";
/// Under [`FOLDER`], each with a folder for each uid.
const PODS: &str = "pods";
const CLAIMS: &str = "claims";
/// More sandboxes than this at once only take threads from each other.
const STARTS_PER_CORE: usize = 4;

/// The `[standalone]` table of the settings.
#[derive(Clone, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The folder of static pods.
    pub manifests: PathBuf,
}

impl Default for Settings {
    fn default() -> Self {
        Self { manifests: "/etc/hull/manifests".into() }
    }
}

/// Why the daemon is running.
#[derive(Clone)]
pub enum Duty {
    /// `hull serve`: it runs the applied objects, and the static pods in this folder.
    Serve { static_pods: PathBuf },
    /// It was started for a command and will soon leave, so it runs nothing but `hull run`'s objects.
    OnDemand,
}

pub struct Standalone {
    runtime: Arc<Runtime>,
    store: Arc<Store>,
    root: PathBuf,
    duty: Duty,
    workers: Mutex<HashMap<String, Arc<Worker>>>,
    /// The store's revision that the Service rules reflect.
    routed: watch::Sender<u64>,
    starts: Semaphore,
    name_server: OnceCell<Ipv4Addr>,
    /// Work that an on-demand daemon finishes before it leaves.
    tasks: TaskTracker,
}

impl Standalone {
    /// Loads the objects under the daemon's `root`, and takes over their pods from a recovered runtime.
    pub fn start(runtime: Arc<Runtime>, root: &Path, duty: Duty) -> Result<Arc<Self>> {
        files::create_private_dir(&root.join(FOLDER))?;
        let standalone = Arc::new(Self {
            runtime,
            store: Arc::new(Store::open(&root.join(FOLDER))?),
            root: root.into(),
            duty,
            workers: Mutex::default(),
            routed: watch::Sender::new(0),
            starts: Semaphore::new(STARTS_PER_CORE * std::thread::available_parallelism().map_or(1, usize::from)),
            name_server: OnceCell::new(),
            tasks: TaskTracker::new(),
        });
        let (pods, changes) = standalone
            .store
            .watch(&[Kind::Pod, Kind::ConfigMap, Kind::Secret], |objects| objects.list(Kind::Pod, None));
        tokio::spawn(standalone.clone().run_services());
        standalone.recover(&pods)?;
        tokio::spawn(standalone.clone().run_workers(changes));
        tokio::spawn(standalone.clone().run_controllers());
        if let Duty::Serve { static_pods } = &standalone.duty {
            let work = standalone.clone().run_static_pods(static_pods.clone());
            tokio::spawn(async { work.await.inspect_err(|cause| warn!("static pods are off: {cause}")) });
        }
        Ok(standalone)
    }

    /// The ids of the stored images that objects name.
    pub fn image_ids(&self) -> HashSet<String> {
        let mut names = HashSet::new();
        self.store.read(|objects| {
            for spec in
                objects.all().filter_map(|object| Some(&object.pointer(Kind::of(object).template_pointer()?)?["spec"]))
            {
                names.extend(containers(spec).map(|container| container["image"].plain()));
                names.extend(spec["volumes"].items().iter().map(|volume| volume["image"]["reference"].plain()));
            }
        });
        names.iter().filter_map(|name| Some(self.runtime.images().find(name).ok()??.id.clone())).collect()
    }

    /// Whether no `hull run`, and no clearing up after one, is under way.
    pub fn is_idle(&self) -> bool {
        self.tasks.is_empty()
    }

    fn tends(&self, life: Life) -> bool {
        life == Life::Transient || matches!(self.duty, Duty::Serve { .. })
    }

    fn pod_folder(&self, uid: &str) -> Folder {
        Folder(self.root.join(FOLDER).join(PODS).join(uid))
    }

    fn claim_folder(&self, uid: &str) -> PathBuf {
        self.root.join(FOLDER).join(CLAIMS).join(uid)
    }

    /// Brings up the network and its name server, and returns that one's address.
    async fn name_server(&self) -> Result<Ipv4Addr> {
        let start = async {
            let ranges = self.runtime.network().built_in().ranges().await?;
            // Whatever holds the port on every address is a name server too, though it knows no Service.
            if let Err(cause) = dns::start(self.store.clone(), ranges).await {
                warn!("Services cannot be found by name: {cause}");
            }
            Ok(ranges.gateway())
        };
        self.name_server.get_or_try_init(|| start).await.copied()
    }

    /// Gives each stored pod its sandboxes back, and removes what belongs to none: a `hull run` whose daemon died.
    fn recover(self: &Arc<Self>, pods: &[Object]) -> Result<()> {
        let mut leftovers = HashMap::<String, Vec<Arc<Sandbox>>>::new();
        let mut sandboxes = self.runtime.sandboxes();
        sandboxes.retain(|sandbox| sandbox.owner() == Owner::Standalone);
        sandboxes.sort_by_cached_key(|sandbox| sandbox.status().created_at);
        for sandbox in sandboxes {
            leftovers.entry(sandbox.config().metadata.clone().unwrap_or_default().uid).or_default().push(sandbox);
        }
        for folder in files::list(&self.pod_folder("").0)? {
            leftovers.entry(folder.file_name().unwrap_or_default().to_string_lossy().into_owned()).or_default();
        }
        for pod in pods {
            self.ensure_worker(pod, leftovers.remove(pod.uid()).unwrap_or_default());
        }
        for (uid, sandboxes) in leftovers.into_iter().filter(|(uid, _)| !uid.is_empty()) {
            let (runtime, folder) = (self.runtime.clone(), self.pod_folder(&uid));
            let remove = async move {
                for sandbox in &sandboxes {
                    runtime.remove_sandbox(sandbox).await?;
                }
                blocking(move || folder.remove()).await
            };
            self.tasks.spawn(async move {
                remove.await.inspect_err(|cause| warn!("remove what is left of pod {uid}: {cause}"))
            });
        }
        Ok(())
    }

    fn worker(&self, pod: &Value) -> Option<Arc<Worker>> {
        self.workers.lock().get(pod.uid()).cloned()
    }

    /// The pod's worker, started now if the pod exists and has none.
    fn ensure_worker(self: &Arc<Self>, pod: &Object, sandboxes: Vec<Arc<Sandbox>>) -> Option<Arc<Worker>> {
        let mut workers = self.workers.lock();
        if let Some(worker) = workers.get(pod.uid()) {
            return Some(worker.clone());
        }
        let pod = self.store.read(|objects| objects.current(pod).filter(|pod| self.tends(objects.life(pod))))?;
        let (uid, worker) = (pod.uid().to_owned(), Arc::new(Worker::new(self.clone(), pod)));
        workers.insert(uid.clone(), worker.clone());
        let (standalone, running) = (self.clone(), worker.clone());
        self.tasks.spawn(async move {
            running.run(sandboxes).await;
            standalone.workers.lock().remove(&uid);
        });
        Some(worker)
    }

    async fn run_workers(self: Arc<Self>, mut changes: mpsc::Receiver<Change>) {
        while let Some(Change { kind, object, old, is_gone }) = changes.recv().await {
            if kind != Kind::Pod {
                let workers = self.workers.lock();
                workers
                    .values()
                    .filter(|worker| worker.pod().namespace() == object.namespace())
                    .for_each(|worker| worker.nudge());
                continue;
            }
            let watched = ["spec", "metadata.labels", "metadata.annotations", "metadata.deletionGracePeriodSeconds"];
            let matters = old.is_none_or(|old| watched.iter().any(|path| old.at(path) != object.at(path)));
            match matters.then(|| self.ensure_worker(&object, Vec::new())).flatten() {
                Some(worker) if is_gone => worker.abandon(),
                Some(worker) => worker.tell(self.store.read(|objects| objects.current(&object)).unwrap_or(object)),
                None => {}
            }
        }
    }
}
