//! Which cgroup hierarchies this machine has, found once.

use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use cgroups_rs::fs::hierarchies::{is_cgroup2_unified_mode, mountinfo_self};

const ROOT: &str = "/sys/fs/cgroup";
/// The v2 controllers that limits or statistics use.
const USED: [&str; 6] = ["cpu", "cpuset", "hugetlb", "io", "memory", "pids"];

pub struct Hierarchy {
    pub mount: PathBuf,
    /// A v1 hierarchy's mount options, which name its controllers.
    options: Vec<String>,
}

impl Hierarchy {
    /// Whether this is the v1 hierarchy of `controller`.
    pub fn has(&self, controller: &str) -> bool {
        self.options.iter().any(|option| option == controller)
    }
}

pub struct Layout {
    /// Empty on a v2 machine.
    pub v1: Vec<Hierarchy>,
    /// The v2 hierarchy. On a hybrid machine it has no controllers, and only tracks processes.
    pub unified: Option<Hierarchy>,
    pub(super) v2_controllers: Vec<String>,
}

pub fn layout() -> &'static Layout {
    static LAYOUT: LazyLock<Layout> = LazyLock::new(Layout::discover);
    &LAYOUT
}

impl Layout {
    fn discover() -> Self {
        let unified_at = |mount: PathBuf| {
            mount.join("cgroup.controllers").exists().then_some(Hierarchy { mount, options: Vec::new() })
        };
        let root = Path::new(ROOT);
        if is_cgroup2_unified_mode() {
            let available = super::read(&root.join("cgroup.controllers")).unwrap_or_default();
            let used = available.split_whitespace().filter(|name| USED.contains(name));
            return Self {
                v1: Vec::new(),
                unified: unified_at(root.into()),
                v2_controllers: used.map(Into::into).collect(),
            };
        }
        let mut v1: Vec<Hierarchy> = Vec::new();
        // Later mounts hide earlier ones.
        for mount in mountinfo_self().into_iter().rev() {
            let is_visible = mount.mount_point.parent() == Some(root) && mount.mount_point.join("tasks").exists();
            if is_visible && !v1.iter().any(|known| known.mount == mount.mount_point) {
                v1.push(Hierarchy { mount: mount.mount_point, options: mount.super_opts });
            }
        }
        Self { v1, unified: unified_at(root.join("unified")), v2_controllers: Vec::new() }
    }

    pub fn is_v2(&self) -> bool {
        self.v2().is_some()
    }

    /// The unified hierarchy, if it is the one with the controllers.
    pub fn v2(&self) -> Option<&Hierarchy> {
        self.unified.as_ref().filter(|_| self.v1.is_empty())
    }

    pub fn all(&self) -> impl Iterator<Item = &Hierarchy> {
        self.unified.iter().chain(&self.v1)
    }

    /// The hierarchy in which processes are listed and killed.
    pub(super) fn tracking(&self) -> Option<&Hierarchy> {
        self.unified.as_ref().or(self.hierarchy_of("pids")).or(self.v1.first())
    }

    pub(super) fn tracks_with(&self, hierarchy: &Hierarchy) -> bool {
        self.tracking().is_some_and(|tracking| tracking.mount == hierarchy.mount)
    }

    pub(super) fn hierarchy_of(&self, controller: &str) -> Option<&Hierarchy> {
        self.v2().or_else(|| self.v1.iter().find(|hierarchy| hierarchy.has(controller)))
    }
}
