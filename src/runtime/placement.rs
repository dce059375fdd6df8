//! Where a pod's cgroups go, and who sets its budget.
//!
//! | Driver | With a `cgroup_parent`, whose owner sets the budget | Without, where hull does |
//! |---|---|---|
//! | cgroupfs | `<parent>/<id>` | `/hull/<pod id>/<id>` |
//! | systemd | `<parent slice>/hull-<pod id>.scope/<id>` | `/hull.slice/hull-<pod id>.scope/<id>` |

use std::sync::Arc;

use super::{CgroupDriver, Runtime, Sandbox};
use crate::error::{Context, Result};
use crate::linux::cgroup::{Cgroup, systemd, validate_limits};
use crate::proto::v1::LinuxContainerResources as Resources;
use crate::task;

const OWN_SLICE: &str = "hull.slice";
pub(super) const OWN_PARENT: &str = "/hull";

/// The cgroup that holds a pod's pause process and containers, and its systemd scope if it is one.
pub fn choose(driver: CgroupDriver, parent: &str, id: &str) -> Result<(Cgroup, String)> {
    match driver {
        CgroupDriver::Cgroupfs if parent.is_empty() => Ok((Cgroup::parse(OWN_PARENT)?.child(id), String::new())),
        CgroupDriver::Cgroupfs => Ok((Cgroup::parse(parent)?, String::new())),
        CgroupDriver::Systemd => {
            let scope = format!("hull-{id}.scope");
            Ok((systemd::slice_cgroup(slice_of(parent))?.child(&scope), scope))
        }
    }
}

fn slice_of(parent: &str) -> &str {
    parent.rsplit('/').find(|name| !name.is_empty()).unwrap_or(OWN_SLICE)
}

/// A pod's limits with its overhead added to those that are set.
pub fn budget(resources: Option<&Resources>, overhead: Option<&Resources>) -> Result<Resources> {
    let mut budget = resources.cloned().unwrap_or_default();
    if let Some(overhead) = overhead {
        let add =
            |limit: &mut i64, extra: i64| *limit = limit.saturating_add(if *limit > 0 { extra.max(0) } else { 0 });
        add(&mut budget.cpu_quota, overhead.cpu_quota);
        add(&mut budget.memory_limit_in_bytes, overhead.memory_limit_in_bytes);
        add(&mut budget.memory_swap_limit_in_bytes, overhead.memory_limit_in_bytes);
    }
    validate_limits(&budget)?;
    Ok(budget)
}

impl Sandbox {
    fn cgroup_parent(&self) -> &str {
        self.config().linux.as_ref().map_or("", |linux| &linux.cgroup_parent)
    }

    fn own_budget(&self) -> Result<Option<Resources>> {
        let linux = self.config().linux.as_ref().filter(|linux| linux.cgroup_parent.is_empty());
        linux.map(|linux| budget(linux.resources.as_ref(), linux.overhead.as_ref())).transpose()
    }

    pub(super) fn has_scope(&self) -> bool {
        !self.record.scope.is_empty()
    }

    pub(super) fn pause_cgroup(&self) -> Cgroup {
        self.cgroup.child(self.id())
    }

    /// Under cgroupfs: made before the pause process, which is cloned into it. Blocks.
    pub(super) fn create_cgroups(&self) -> Result<()> {
        self.pause_cgroup().create_tracker()?;
        self.own_budget()?.map_or(Ok(()), |budget| self.cgroup.set_limits(&budget))
    }

    /// The topmost cgroup that belongs to this sandbox alone.
    pub(super) fn own_cgroup(&self) -> Cgroup {
        if self.has_scope() || self.cgroup_parent().is_empty() { self.cgroup.clone() } else { self.pause_cgroup() }
    }

    /// Blocks.
    pub(super) fn remove_cgroups(&self) -> Result<()> {
        self.pause_cgroup().remove()?;
        self.own_cgroup().remove()
    }
}

impl Runtime {
    /// Under systemd a scope cannot be empty, so it is made around the running pause process.
    pub(super) async fn create_scope(&self, sandbox: &Arc<Sandbox>, pause: i32) -> Result<()> {
        let slice = slice_of(sandbox.cgroup_parent());
        self.systemd.start_scope(&sandbox.record.scope, slice, pause, sandbox.own_budget()?.as_ref()).await?;
        let leaf = sandbox.pause_cgroup();
        // Controllers can be passed down only once the scope's own cgroup holds no process.
        task::blocking(move || leaf.create_bare().and_then(|()| leaf.add(pause)).and_then(|()| leaf.create())).await
    }

    /// Resizes a pod whose budget hull sets. A kubelet resizes the cgroups that it owns itself.
    pub async fn update_sandbox(
        &self,
        sandbox: &Arc<Sandbox>,
        resources: Option<&Resources>,
        overhead: Option<&Resources>,
    ) -> Result<()> {
        if !sandbox.cgroup_parent().is_empty() {
            return Ok(());
        }
        let (budget, cgroup) = (budget(resources, overhead)?, sandbox.cgroup.clone());
        let resized = match sandbox.has_scope() {
            true => self.systemd.set_budget(&sandbox.record.scope, &budget).await,
            false => task::blocking(move || cgroup.set_limits(&budget)).await,
        };
        resized.context(|| format!("resize sandbox {}", sandbox.id()))
    }
}
