//! What the kernel says about the node: processes, memory, CPU time, cgroups, mounts and file changes.

use std::collections::HashSet;
use std::fs::{self, File};
use std::io::Read;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;
use std::time::Duration;

use hull::error::Result;
use hull::linux::{files, mount};
use hull::{ensure, error};
use procfs::process::{Process, all_processes};
use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::mount::MountFlags;
use tokio::sync::Notify;
use tokio::time::sleep;

const CGROUPS: &str = "/sys/fs/cgroup";

pub fn pids() -> Result<HashSet<i32>> {
    Ok(all_processes()?.flatten().map(|process| process.pid).collect())
}

/// The proportional set size of a daemon, its descendants and every process that is not in `older`,
/// leaving out those whose arguments contain `workload`.
pub fn memory(daemon: i32, older: &HashSet<i32>, workload: &str) -> Result<u64> {
    let parent = |pid: &i32| Some(Process::new(*pid).ok()?.stat().ok()?.ppid);
    let counted = all_processes()?.flatten().filter(|process| {
        let belongs =
            !older.contains(&process.pid) || std::iter::successors(Some(process.pid), parent).any(|pid| pid == daemon);
        belongs && !process.cmdline().unwrap_or_default().join(" ").contains(workload)
    });
    Ok(counted.filter_map(|process| field(&format!("/proc/{}/smaps_rollup", process.pid), "Pss:").ok()).sum::<u64>()
        << 10)
}

pub fn resident_bytes(pid: i32) -> Result<u64> {
    Ok(field(&format!("/proc/{pid}/status"), "VmRSS:")? << 10)
}

fn field(path: &str, name: &str) -> Result<u64> {
    let text = fs::read_to_string(path)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next()?.parse().ok());
    value.ok_or_else(|| error!(Failed, "{path} has no {name}"))
}

/// Exact, and blind to the rest of the machine, but it leaves out the kernel's own threads.
pub fn process_cpu() -> Result<Duration> {
    let v2 = field(&format!("{CGROUPS}/cpu.stat"), "usage_usec").map(Duration::from_micros);
    let v1 = |folder| field(&format!("{CGROUPS}/{folder}/cpuacct.usage"), "").map(Duration::from_nanos);
    v2.or_else(|_| v1("cpuacct")).or_else(|_| v1("cpu,cpuacct"))
}

/// Everything that the machine did, kernel threads and bystanders included.
pub fn machine_cpu() -> Result<Duration> {
    use procfs::CurrentSI;
    let time = procfs::KernelStats::current()?.total;
    Ok(Duration::from_millis(
        time.user_ms()
            + time.nice_ms()
            + time.system_ms()
            + time.irq_ms().unwrap_or(0)
            + time.softirq_ms().unwrap_or(0),
    ))
}

/// Waits until the work that runtimes put off until after their replies is over.
pub async fn settle() -> Result<()> {
    const WINDOW: Duration = Duration::from_millis(200);
    for _ in 0..300 {
        let before = process_cpu()?;
        sleep(WINDOW).await;
        if process_cpu()? - before < WINDOW / 20 {
            break;
        }
    }
    Ok(())
}

/// A cgroup's folder in every hierarchy.
fn cgroup_folders(path: &str) -> Result<Vec<PathBuf>> {
    let is_v2 = Path::new(CGROUPS).join("cgroup.controllers").exists();
    let hierarchies = if is_v2 { vec![CGROUPS.into()] } else { files::list(Path::new(CGROUPS))? };
    Ok(hierarchies
        .iter()
        .filter(|root| !root.is_symlink())
        .map(|root| root.join(path.trim_start_matches('/')))
        .collect())
}

/// Makes a pod's cgroup, as a kubelet does before it calls the runtime.
pub fn create_cgroup(path: &str) -> Result<()> {
    if let Some(slice) = slice(path) {
        return systemctl("start", slice);
    }
    for folder in cgroup_folders(path)? {
        let missing: Vec<_> = folder.ancestors().take_while(|folder| !folder.exists()).collect();
        for folder in missing.into_iter().rev() {
            fs::create_dir(folder)?;
            if let Ok(controllers) = fs::read_to_string(folder.join("cgroup.controllers")) {
                for controller in controllers.split_whitespace() {
                    fs::write(folder.join("cgroup.subtree_control"), format!("+{controller}"))?;
                }
            } else if folder.join("cpuset.cpus").exists() {
                for file in ["cpuset.cpus", "cpuset.mems"] {
                    fs::write(folder.join(file), fs::read(folder.join("..").join(file))?)?;
                }
            }
        }
    }
    Ok(())
}

/// One that a runtime has not quite left yet stays until the node ends.
pub fn remove_cgroup(path: &str) -> Result<()> {
    if let Some(slice) = slice(path) {
        return systemctl("stop", slice);
    }
    cgroup_folders(path)?.iter().for_each(|folder| drop(fs::remove_dir(folder)));
    Ok(())
}

fn slice(path: &str) -> Option<&str> {
    path.rsplit('/').next().filter(|name| name.ends_with(".slice"))
}

fn systemctl(verb: &str, unit: &str) -> Result<()> {
    ensure!(Command::new("systemctl").args([verb, unit]).status()?.success(), Failed, "systemctl {verb} {unit} failed");
    Ok(())
}

/// While it lives, the node has more mounts, like those of other pods' volumes.
pub struct Mounts(PathBuf);

impl Mounts {
    pub fn new(count: usize) -> Result<Self> {
        let mounts = Self("/var/lib/kubelet/bench/volumes".into());
        for folder in std::iter::once(mounts.0.clone()).chain((1..count).map(|n| mounts.0.join(n.to_string()))) {
            fs::create_dir_all(&folder)?;
            rustix::mount::mount("tmpfs", &folder, "tmpfs", MountFlags::empty(), None)?;
        }
        Ok(mounts)
    }
}

impl Drop for Mounts {
    fn drop(&mut self) {
        drop(mount::unmount(&self.0));
    }
}

pub static FILE_CHANGED: Notify = Notify::const_new();

/// One instance for the whole run: closing one takes longer than a pod's start.
static INOTIFY: LazyLock<OwnedFd> = LazyLock::new(|| {
    let instance = inotify::init(CreateFlags::CLOEXEC).expect("start inotify");
    let mut events = File::from(instance.try_clone().expect("share inotify"));
    std::thread::spawn(move || {
        while events.read(&mut [0; 4096]).is_ok() {
            FILE_CHANGED.notify_waiters();
        }
    });
    instance
});

/// While it lives, a write to a file in the folder wakes the waiters of [`FILE_CHANGED`].
pub struct Watch(i32);

impl Watch {
    pub fn new(folder: &Path) -> Result<Self> {
        Ok(Self(inotify::add_watch(&*INOTIFY, folder, WatchFlags::MODIFY)?))
    }
}

impl Drop for Watch {
    fn drop(&mut self) {
        inotify::remove_watch(&*INOTIFY, self.0).ok();
    }
}
