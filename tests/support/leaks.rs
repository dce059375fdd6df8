//! The leak check that ends every test: what the kernel and the folders still show of pods.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::{Duration, Instant};

use procfs::process::{Process, all_processes};

/// Folders that hold something for each pod, and nothing else.
const PER_POD: [&str; 7] = [
    "/run/hull/containers",
    "/run/hull/sandboxes",
    "/run/netns",
    "/var/lib/hull/containers",
    "/var/lib/hull/sandboxes",
    "/var/lib/hull/writable",
    "/var/lib/cni/networks/lab",
];
/// What the `host-local` plugin keeps beside its leases.
const NOT_LEASES: [&str; 2] = ["lock", "last_reserved_ip"];

#[derive(Clone)]
pub struct Baseline(BTreeSet<String>);

impl Baseline {
    pub fn take() -> Self {
        // The daemon inherits what this process was given.
        Self(inventory(None).into_iter().chain(descriptors(std::process::id())).collect())
    }

    /// A test's own mounts under `scratch` are its business.
    pub async fn assert_restored(&self, daemon: u32, scratch: &Path) {
        let (started, own) = (Instant::now(), format!("mount {}", scratch.display()));
        loop {
            let now = inventory(Some(daemon));
            let leaked: Vec<_> = now.difference(&self.0).filter(|item| !item.starts_with(&own)).collect();
            if leaked.is_empty() {
                return;
            }
            assert!(started.elapsed() < super::PATIENCE / 6, "leaked: {leaked:#?}");
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
    }
}

fn inventory(daemon: Option<u32>) -> BTreeSet<String> {
    let mounts = Process::myself().unwrap().mountinfo().unwrap().0.into_iter();
    let mut items: BTreeSet<_> =
        mounts.map(|mount| format!("mount {} #{}", mount.mount_point.display(), mount.mnt_id)).collect();
    items.extend(processes(daemon));
    items.extend(
        below(Path::new("/sys/fs/cgroup"))
            .into_iter()
            .filter(|path| names_a_pod(path))
            .map(|path| format!("cgroup {}", path.display())),
    );
    let files = PER_POD.iter().flat_map(|folder| entries(Path::new(folder)));
    let files = files
        .filter(|path| !NOT_LEASES.iter().any(|name| path.file_name().unwrap().to_string_lossy().starts_with(name)));
    let intents = below(Path::new("/var/lib/hull/network"))
        .into_iter()
        .flat_map(|folder| entries(&folder))
        .filter(|path| names_a_pod(path));
    items.extend(files.chain(intents).map(|path| format!("file {}", path.display())));
    items.extend(
        output(&["ip", "-brief", "link", "show", "type", "veth"])
            .lines()
            .map(|link| format!("link {}", link.split(' ').next().unwrap())),
    );
    items.extend(
        output(&["nft", "list", "ruleset"])
            .lines()
            .filter(|rule| rule.contains("CNI-DN-"))
            .map(|rule| format!("rule {rule}")),
    );
    items.extend(daemon.into_iter().flat_map(descriptors));
    items
}

/// Pause and output processes, anything in a pod's cgroup, and shims other than the daemon's launcher.
fn processes(daemon: Option<u32>) -> impl Iterator<Item = String> {
    all_processes().unwrap().flatten().filter_map(move |process| {
        let stat = process.stat().ok()?;
        let is_launcher = stat.comm == "hull-shim" && Some(stat.ppid as u32) == daemon;
        let is_ours = ["pause", "hull-shim", "hull-output"].contains(&stat.comm.as_str()) && !is_launcher;
        let in_pod = process.cgroups().ok()?.0.iter().any(|cgroup| names_a_pod(Path::new(&cgroup.pathname)));
        (is_ours || in_pod).then(|| format!("process {} {}", stat.pid, stat.comm))
    })
}

fn descriptors(daemon: u32) -> impl Iterator<Item = String> {
    let targets = entries(Path::new(&format!("/proc/{daemon}/fd"))).into_iter().filter_map(|fd| fs::read_link(fd).ok());
    let is_for_pod = |target: &PathBuf| {
        let text = target.to_string_lossy();
        names_a_pod(target)
            || ["pipe:", "net:", "user:", "mnt:", "/dev/pt", "/var/log/pods", "/memfd:"]
                .iter()
                .any(|kind| text.starts_with(kind))
    };
    targets.filter(is_for_pod).map(|target| format!("descriptor {}", target.display()))
}

/// Whether the last part holds a 64-digit id.
fn names_a_pod(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name.split(|c: char| !c.is_ascii_hexdigit()).any(|run| run.len() == 64)
}

fn entries(folder: &Path) -> Vec<PathBuf> {
    fs::read_dir(folder).into_iter().flatten().flatten().map(|entry| entry.path()).collect()
}

/// A folder and all folders below it.
fn below(folder: &Path) -> Vec<PathBuf> {
    let folders = fs::read_dir(folder)
        .into_iter()
        .flatten()
        .flatten()
        .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()));
    [folder.to_owned()].into_iter().chain(folders.flat_map(|entry| below(&entry.path()))).collect()
}

fn output(command: &[&str]) -> String {
    super::succeeded(Command::new(command[0]).args(&command[1..]))
}
