//! The `[runtime]` and `[handler.NAME]` tables of the settings file.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::linux::cgroup::systemd;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    pub cgroup_driver: CgroupDriver,
    /// Every container's soft and hard limit on open files.
    pub open_files: u64,
    /// Every container's limit on processes and threads, unless its request sets one.
    pub pids_limit: Option<u64>,
    /// Where CDI files are; a later folder wins.
    pub cdi_dirs: Vec<PathBuf>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            cgroup_driver: if systemd::is_running() { CgroupDriver::Systemd } else { CgroupDriver::Cgroupfs },
            open_files: 1 << 20,
            pids_limit: None,
            cdi_dirs: vec!["/etc/cdi".into(), "/var/run/cdi".into()],
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum CgroupDriver {
    Systemd,
    Cgroupfs,
}

/// RuntimeClass handlers, by name.
pub type Handlers = BTreeMap<String, Handler>;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Handler {
    /// The path of an OCI runtime. Without one, the name is another for hull's own.
    pub runtime: Option<String>,
}
