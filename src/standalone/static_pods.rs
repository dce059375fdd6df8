//! Static pods: one for each Pod in the files of a folder, for as long as its file is there.

use std::collections::BTreeMap;
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use serde_json::{Value, json};
use tracing::warn;

use super::kinds::Kind;
use super::manifest::{self, MAX_INPUT, Report};
use super::object::{Json, fingerprint, merge};
use super::store::{Life, Objects};
use super::{Standalone, node};
use crate::ensure;
use crate::error::{Context, Result};
use crate::linux::{files, readiness};
use crate::proto::hull::control::v1::File;
use crate::task::blocking;

const SOURCE: &str = "kubernetes.io/config.source";
const HASH: &str = "kubernetes.io/config.hash";
const FILE: &str = "hull/file";
/// An editor saves in several steps; they are taken as one.
const SETTLE: Duration = Duration::from_millis(50);

pub fn is_static(pod: &Value) -> bool {
    pod.annotation(SOURCE) == "file" && !pod.annotation(FILE).is_empty()
}

/// What the folder asks for.
#[derive(Default)]
struct Wanted {
    /// By namespace and name: each file's version of the pod. More than one is a clash.
    pods: BTreeMap<(String, String), Vec<Value>>,
    /// Files that cannot be used, and why. Their pods stay as they are.
    broken: BTreeMap<String, String>,
}

impl Standalone {
    pub(super) async fn run_static_pods(self: Arc<Self>, folder: PathBuf) -> Result<()> {
        let changes = readiness::watch(inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK)?)?;
        let (_, mut pod_changes) = self.store.watch(&[Kind::Pod], |_| ());
        loop {
            watch(changes.get_ref(), &folder)?;
            let path = folder.clone();
            match blocking(move || Ok(scan(&files::list(&path)?))).await {
                Ok(wanted) => self.store.change(|objects| converge(objects, &wanted)),
                Err(cause) => warn!("static pods: {cause}"),
            }
            // A pod that is gone is made again: it was deleted by hand, or to make way for a new version.
            let a_pod_goes = async {
                while pod_changes.recv().await.is_some_and(|change| !(change.is_gone && is_static(&change.object))) {}
            };
            tokio::select! {
                ready = changes.readable() => {
                    tokio::time::sleep(SETTLE).await;
                    ready?.clear_ready();
                    while rustix::io::read(changes.get_ref(), &mut [0; 4096]).is_ok() {}
                }
                () = a_pod_goes => {}
            }
        }
    }
}

/// Watches the folder or, while it does not exist, the nearest one above it.
fn watch(changes: &OwnedFd, folder: &Path) -> Result<()> {
    let shape =
        WatchFlags::CREATE | WatchFlags::MOVE | WatchFlags::DELETE | WatchFlags::DELETE_SELF | WatchFlags::MOVE_SELF;
    let nearest = folder.ancestors().find(|path| path.is_dir()).unwrap_or(folder);
    let flags = if nearest == folder { shape | WatchFlags::CLOSE_WRITE } else { shape };
    inotify::add_watch(changes, nearest, flags).map(drop).context(|| format!("watch {}", nearest.display()))
}

fn scan(paths: &[PathBuf]) -> Wanted {
    let mut wanted = Wanted::default();
    for path in paths
        .iter()
        .filter(|path| path.is_file() && !path.file_name().unwrap_or_default().as_encoded_bytes().starts_with(b"."))
    {
        if !manifest::has_manifest_extension(path) {
            warn!("static pods: ignoring {}, which does not end in .yaml, .yml or .json", path.display());
            continue;
        }
        match read(path) {
            Ok(pods) => pods
                .into_iter()
                .for_each(|pod| wanted.pods.entry((pod.namespace().into(), pod.name().into())).or_default().push(pod)),
            Err(cause) => {
                warn!("static pods: {cause}");
                wanted.broken.insert(path.display().to_string(), cause.to_string());
            }
        }
    }
    wanted
}

fn read(path: &Path) -> Result<Vec<Value>> {
    let mut file = File { name: path.display().to_string(), content: Vec::new() };
    let opened = std::fs::File::open(path);
    opened
        .and_then(|opened| opened.take(MAX_INPUT as u64 + 1).read_to_end(&mut file.content))
        .context(|| format!("read {}", file.name))?;
    let (mut report, mut pods) = (Report::default(), Vec::new());
    for document in manifest::read(std::slice::from_ref(&file), None, &mut report)? {
        ensure!(
            document.kind == Kind::Pod,
            Invalid,
            "{}: only Pods can be static; use `hull apply`",
            document.locate("kind")
        );
        let mut pod = document.object.clone();
        pod["metadata"]["name"] = format!("{}-{}", pod.name(), *node::NAME).into();
        report.add(&document, manifest::complete(Kind::Pod, &mut pod));
        let annotations = json!({SOURCE: "file", FILE: file.name, HASH: fingerprint(pod.to_string().as_bytes())});
        merge(&mut pod["metadata"], &json!({"annotations": annotations}));
        pods.push(pod);
    }
    report.warnings.iter().for_each(|warning| warn!("static pods: {warning}"));
    report.verdict().map(|()| pods)
}

fn converge(objects: &mut Objects, wanted: &Wanted) {
    for pod in objects.list(Kind::Pod, None).iter().filter(|pod| is_static(pod)) {
        let versions = wanted.pods.get(&(pod.namespace().into(), pod.name().into())).map(Vec::as_slice);
        match (wanted.broken.get(pod.annotation(FILE)), versions) {
            (Some(cause), _) => objects.warn(pod, "InvalidManifest", cause),
            (None, Some([only])) if only.annotation(HASH) == pod.annotation(HASH) => {
                objects.edit(pod, |pod| pod["metadata"]["annotations"][FILE] = only.annotation(FILE).into());
            }
            (None, Some([_]) | None) => objects.delete(pod, None),
            (None, Some(_)) => {}
        }
    }
    for ((namespace, name), versions) in &wanted.pods {
        let existing = objects.get(Kind::Pod, namespace, name);
        let sources = versions.iter().map(|pod| pod.annotation(FILE)).collect::<Vec<_>>().join(" and ");
        let problem = match (&versions[..], &existing) {
            ([_, _, ..], _) => "is defined more than once; it stays as it is until only one is left",
            (_, Some(existing)) if !is_static(existing) => "has the name of a pod that was applied",
            (_, Some(_)) => continue,
            _ if objects.get(Kind::Namespace, "", namespace).is_none_or(|found| found.is_deleting()) => {
                "needs a namespace that does not exist"
            }
            _ => {
                objects.create(versions[0].clone(), Life::Durable);
                continue;
            }
        };
        let message = format!("pod {namespace}/{name} in {sources} {problem}");
        warn!("static pods: {message}");
        objects.warn(existing.as_deref().unwrap_or(&versions[0]), "ManifestClash", message);
    }
}
