//! One cgroup path across every hierarchy of a v1, hybrid or v2 machine.

mod devices;
mod layout;
mod limits;
mod stats;
pub mod systemd;

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::path::{Component, Path, PathBuf};
use std::time::{Duration, Instant};

pub use layout::{Hierarchy, Layout, layout};
pub use limits::validate_limits;
use rustix::process::Pid;
pub use stats::{DiskIo, Memory, Pressure, Stall, Throttling};

use super::confined::Root;
use super::files::if_present;
use super::process::send_signal;
use crate::ensure;
use crate::error::{Context, Result};

const REMOVAL_PATIENCE: Duration = Duration::from_secs(10);

/// A path below the hierarchies' roots.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Cgroup(PathBuf);

impl Cgroup {
    pub fn parse(path: &str) -> Result<Self> {
        let relative = Path::new(path.trim_start_matches('/'));
        let is_plain = relative.components().all(|part| matches!(part, Component::Normal(_)));
        ensure!(is_plain && !path.contains(['\n', '\0']), Invalid, "cgroup path {path:?} is not a plain path");
        Ok(Self(relative.components().collect()))
    }

    pub fn child(&self, name: &str) -> Self {
        Self(self.0.join(name))
    }

    pub fn parent(&self) -> Option<Self> {
        self.0.parent().map(|parent| Self(parent.into()))
    }

    pub fn folder(&self, hierarchy: &Hierarchy) -> PathBuf {
        hierarchy.mount.join(&self.0)
    }

    /// A controller's file, such as `memory.max`; `None` where no hierarchy has the controller.
    fn file(&self, name: &str) -> Option<PathBuf> {
        let controller = name.split('.').next()?;
        Some(self.folder(layout().hierarchy_of(controller)?).join(name))
    }

    fn read(&self, name: &str) -> Option<String> {
        read(&self.file(name)?).ok()
    }

    fn write(&self, name: &str, value: &str) -> Result<()> {
        let Some(file) = self.file(name) else {
            crate::bail!(Precondition, "set {name}: this machine has no such cgroup controller")
        };
        write(&file, value).context(|| format!("write {value:?} to {}", file.display()))
    }

    /// Creates the cgroup and its missing parents, with every controller available in it.
    pub fn create(&self) -> Result<()> {
        self.create_bare()?;
        self.enable_controllers().context(|| format!("enable the controllers of cgroup {self}"))
    }

    /// Creates the cgroup, on v2 with only the controllers that its parent already passes down.
    pub fn create_bare(&self) -> Result<()> {
        for hierarchy in layout().all() {
            self.create_in(hierarchy).context(|| format!("create cgroup {}", self.folder(hierarchy).display()))?;
        }
        Ok(())
    }

    /// Creates a cgroup that only tracks processes. In the other v1 hierarchies, its parent stands in for it.
    pub fn create_tracker(&self) -> Result<()> {
        for hierarchy in layout().all() {
            let cgroup = self.tracker_in(hierarchy);
            cgroup.create_in(hierarchy).context(|| format!("create cgroup {}", cgroup.folder(hierarchy).display()))?;
        }
        self.enable_controllers().context(|| format!("enable the controllers of cgroup {self}"))
    }

    fn tracker_in(&self, hierarchy: &Hierarchy) -> Self {
        self.parent().filter(|_| !layout().tracks_with(hierarchy)).unwrap_or_else(|| self.clone())
    }

    fn create_in(&self, hierarchy: &Hierarchy) -> io::Result<()> {
        let folder = self.folder(hierarchy);
        match (fs::create_dir(&folder), self.parent()) {
            (Err(error), Some(parent)) if error.kind() == ErrorKind::NotFound => {
                parent.create_in(hierarchy)?;
                return self.create_in(hierarchy);
            }
            (Err(error), _) if error.kind() != ErrorKind::AlreadyExists => return Err(error),
            _ => {}
        }
        if hierarchy.has("cpuset") {
            for file in ["cpuset.cpus", "cpuset.mems"] {
                self.inherit(hierarchy, file)?;
            }
        }
        Ok(())
    }

    /// A v1 cpuset starts empty, and takes no process until it is filled. Returns its value.
    fn inherit(&self, hierarchy: &Hierarchy, file: &str) -> io::Result<String> {
        let path = self.folder(hierarchy).join(file);
        let value = read(&path)?;
        let Some(parent) = self.parent().filter(|_| value.trim().is_empty()) else { return Ok(value) };
        let inherited = parent.inherit(hierarchy, file)?;
        write(&path, &inherited)?;
        Ok(inherited)
    }

    /// On v2 a cgroup has only the controllers that its parent passes down.
    fn enable_controllers(&self) -> io::Result<()> {
        let (Some(root), Some(parent)) = (layout().v2(), self.parent()) else { return Ok(()) };
        let missing = || -> io::Result<Vec<&String>> {
            let present = read(&self.folder(root).join("cgroup.controllers"))?;
            Ok(layout().v2_controllers.iter().filter(|name| !present.split_whitespace().any(|p| p == *name)).collect())
        };
        let wanted = missing()?;
        if wanted.is_empty() {
            return Ok(());
        }
        parent.enable_controllers()?;
        // One that cannot be enabled matters only if a limit needs it, and that write then fails.
        for controller in wanted {
            let _ = write(&parent.folder(root).join("cgroup.subtree_control"), &format!("+{controller}"));
        }
        Ok(())
    }

    /// The v2 folder, for cloning a process straight into it.
    pub fn open_unified(&self) -> Result<Option<Root>> {
        let open = |unified| Root::open(&self.folder(unified)).context(|| format!("open cgroup {self}"));
        layout().unified.as_ref().map(open).transpose()
    }

    /// Moves the calling, single-threaded process into the v1 hierarchies. Moving only the current
    /// thread skips a machine-wide lock that costs milliseconds.
    pub fn enter_v1(&self) -> Result<()> {
        layout().v1.iter().try_for_each(|hierarchy| self.enter(hierarchy))
    }

    /// The same for a cgroup made by [`Cgroup::create_tracker`].
    pub fn enter_v1_tracker(&self) -> Result<()> {
        layout().v1.iter().try_for_each(|hierarchy| self.tracker_in(hierarchy).enter(hierarchy))
    }

    fn enter(&self, hierarchy: &Hierarchy) -> Result<()> {
        let tasks = self.folder(hierarchy).join("tasks");
        write(&tasks, "0").context(|| format!("join {}", tasks.display()))
    }

    /// Moves another process in.
    pub fn add(&self, pid: i32) -> Result<()> {
        for procs in layout().all().map(|hierarchy| self.folder(hierarchy).join("cgroup.procs")) {
            write(&procs, &pid.to_string()).context(|| format!("move process {pid} to {}", procs.display()))?;
        }
        Ok(())
    }

    /// The processes in this cgroup and those below it.
    pub fn processes(&self) -> Vec<Pid> {
        let folders = layout().tracking().map(|hierarchy| tree(self.folder(hierarchy)));
        let lists = folders.into_iter().flatten().filter_map(|folder| read(&folder.join("cgroup.procs")).ok());
        lists
            .flat_map(|list| list.lines().filter_map(|pid| Pid::from_raw(pid.parse().ok()?)).collect::<Vec<_>>())
            .collect()
    }

    /// Sends SIGKILL to every process, without waiting. Pure v1 can miss one that is forking, which
    /// [`Cgroup::remove`] then catches.
    pub fn kill(&self) -> Result<()> {
        let killed = match &layout().unified {
            Some(unified) => if_present(write(&self.folder(unified).join("cgroup.kill"), "1")).map(drop),
            None => self.processes().into_iter().try_for_each(|pid| send_signal(pid, libc::SIGKILL)),
        };
        match killed {
            // It was removed under the open file.
            Err(error) if error.raw_os_error() == Some(libc::ENODEV) => Ok(()),
            result => result.context(|| format!("kill cgroup {self}")),
        }
    }

    /// Kills what is left and removes the cgroup, with any that were made below it. Blocks.
    pub fn remove(&self) -> Result<()> {
        let deadline = Instant::now() + REMOVAL_PATIENCE;
        let mut pause = Duration::from_micros(200);
        for folder in layout().all().map(|hierarchy| self.folder(hierarchy)) {
            while let Err(error) = if_present(fs::remove_dir(&folder)) {
                if error.raw_os_error() != Some(libc::EBUSY) || Instant::now() > deadline {
                    return Err(error).context(|| format!("remove cgroup {}", folder.display()));
                }
                self.kill()?;
                std::thread::sleep(pause);
                pause = (pause * 2).min(Duration::from_millis(100));
                for below in tree(folder.clone()).iter().skip(1).rev() {
                    let _ = fs::remove_dir(below);
                }
            }
        }
        Ok(())
    }
}

impl std::fmt::Display for Cgroup {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(formatter, "/{}", self.0.display())
    }
}

/// A folder and all below it, parents first.
fn tree(root: PathBuf) -> Vec<PathBuf> {
    let mut folders = vec![root];
    let mut next = 0;
    while let Some(entries) = folders.get(next).map(fs::read_dir) {
        let below = entries.into_iter().flatten().flatten().filter(|entry| entry.file_type().is_ok_and(|t| t.is_dir()));
        folders.extend(below.map(|entry| entry.path()));
        next += 1;
    }
    folders
}

fn read(path: &Path) -> io::Result<String> {
    // Through `take`, which skips the size probe that a cgroup file cannot answer.
    let mut text = String::with_capacity(4096);
    io::Read::read_to_string(&mut io::Read::take(File::open(path)?, u64::MAX), &mut text)?;
    Ok(text)
}

fn write(path: &Path, value: &str) -> io::Result<()> {
    File::options().write(true).open(path)?.write_all(value.as_bytes())
}

/// The v2 cgroup that a process is in now, if that is `within` or below it.
pub fn unified_cgroup_of(pid: Pid, within: &Cgroup) -> Option<Root> {
    let groups = procfs::process::Process::new(pid.as_raw_pid()).ok()?.cgroups().ok()?;
    let cgroup = Cgroup::parse(&groups.into_iter().find(|group| group.hierarchy == 0)?.pathname).ok()?;
    cgroup.0.starts_with(&within.0).then(|| cgroup.open_unified().ok().flatten())?
}
