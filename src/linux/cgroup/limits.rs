//! CRI resources as cgroup files.

use super::{Cgroup, layout};
use crate::ensure;
use crate::error::Result;
use crate::proto::v1::LinuxContainerResources as Resources;

/// Refuses limits that cannot be set, before anything is written.
pub fn validate_limits(resources: &Resources) -> Result<()> {
    for key in resources.unified.keys() {
        // `cgroup.procs` and its kin would act on other processes.
        let is_limit = key.contains('.') && !key.contains('/') && !key.starts_with('.');
        let is_limit = is_limit && (!key.starts_with("cgroup.") || key.starts_with("cgroup.max."));
        ensure!(is_limit, Invalid, "unified resource {key:?} is not a controller's setting");
        ensure!(layout().is_v2() || key == "pids.max", Invalid, "unified resource {key:?} needs cgroup v2");
    }
    for size in resources.hugepage_limits.iter().map(|limit| &limit.page_size) {
        ensure!(size.chars().all(|c| c.is_ascii_alphanumeric()), Invalid, "{size:?} is not a huge page size");
    }
    let (memory, total) = (resources.memory_limit_in_bytes, resources.memory_swap_limit_in_bytes);
    ensure!(
        total <= 0 || total >= memory,
        Invalid,
        "the memory and swap limit {total} is below the memory limit {memory}"
    );
    Ok(())
}

/// The `cpu.weight` for v1 shares: a curve through 2 → 1, 1024 → 100 and 262144 → 10000.
pub(super) fn cpu_weight(shares: i64) -> u64 {
    let log = (shares.clamp(2, 262_144) as f64).log2();
    // The small subtraction keeps rounding noise from lifting the three exact points.
    (10f64.powf((log * log + 125.0 * log) / 612.0 - 7.0 / 34.0) - 1e-9).ceil() as u64
}

/// A number for a limit file, where a negative one means no limit.
fn amount(value: i64) -> String {
    match value {
        0.. => value.to_string(),
        _ if layout().is_v2() => "max".into(),
        _ => "-1".into(),
    }
}

impl Cgroup {
    /// Writes the limits that are set, and leaves the rest as they are.
    pub fn set_limits(&self, resources: &Resources) -> Result<()> {
        if layout().is_v2() {
            self.limit_cpu_v2(resources)?;
            self.limit_memory_v2(resources)?;
        } else {
            self.limit_cpu_v1(resources)?;
            self.limit_memory_v1(resources)?;
        }
        for (file, value) in [("cpuset.cpus", &resources.cpuset_cpus), ("cpuset.mems", &resources.cpuset_mems)] {
            if !value.is_empty() {
                self.write(file, value)?;
            }
        }
        for limit in &resources.hugepage_limits {
            let (size, ending) = (&limit.page_size, if layout().is_v2() { "max" } else { "limit_in_bytes" });
            self.write_unless_absent(&format!("hugetlb.{size}.{ending}"), &limit.limit.to_string())?;
            self.write_unless_absent(&format!("hugetlb.{size}.rsvd.{ending}"), &limit.limit.to_string())?;
        }
        resources.unified.iter().try_for_each(|(file, value)| match file.as_str() {
            "memory.swap.max" => self.write_unless_absent(file, value),
            _ => value.lines().try_for_each(|line| self.write(file, line)),
        })
    }

    /// A kubelet sends huge page and swap limits whether or not the kernel accounts for them.
    fn write_unless_absent(&self, name: &str, value: &str) -> Result<()> {
        if self.file(name).is_some_and(|file| file.exists()) { self.write(name, value) } else { Ok(()) }
    }

    fn limit_cpu_v1(&self, resources: &Resources) -> Result<()> {
        let period = || self.write_if_set("cpu.cfs_period_us", resources.cpu_period);
        self.write_if_set("cpu.shares", resources.cpu_shares)?;
        // The kernel checks each write against the parent's share, so a new period may fit only the new quota.
        let early = period();
        self.write_if_set("cpu.cfs_quota_us", resources.cpu_quota)?;
        early.or_else(|_| period())
    }

    fn limit_cpu_v2(&self, resources: &Resources) -> Result<()> {
        if resources.cpu_shares != 0 {
            self.write("cpu.weight", &cpu_weight(resources.cpu_shares).to_string())?;
        }
        match (resources.cpu_quota, resources.cpu_period) {
            (0, _) => Ok(()),
            (quota, 0) => self.write("cpu.max", &amount(quota)),
            (quota, period) => self.write("cpu.max", &format!("{} {period}", amount(quota))),
        }
    }

    fn limit_memory_v1(&self, resources: &Resources) -> Result<()> {
        let memory = || self.write_if_set("memory.limit_in_bytes", resources.memory_limit_in_bytes);
        // The total may never be below the memory limit, so a raise succeeds only after it.
        let early = memory();
        if let Some(total) = memory_and_swap(resources) {
            self.write_unless_absent("memory.memsw.limit_in_bytes", &amount(total))?;
        }
        early.or_else(|_| memory())
    }

    fn limit_memory_v2(&self, resources: &Resources) -> Result<()> {
        if let Some(swap) = swap_allowance(resources) {
            self.write_unless_absent("memory.swap.max", &amount(swap))?;
        }
        self.write_if_set("memory.max", resources.memory_limit_in_bytes)
    }

    fn write_if_set(&self, name: &str, value: i64) -> Result<()> {
        if value == 0 { Ok(()) } else { self.write(name, &amount(value)) }
    }
}

/// Unset, it equals the memory limit, which allows no swap.
fn memory_and_swap(resources: &Resources) -> Option<i64> {
    [resources.memory_swap_limit_in_bytes, resources.memory_limit_in_bytes].into_iter().find(|limit| *limit != 0)
}

/// Swap alone, as v2 counts it. A negative amount means no limit.
pub(super) fn swap_allowance(resources: &Resources) -> Option<i64> {
    memory_and_swap(resources)
        .map(|total| if total < 0 { total } else { total - resources.memory_limit_in_bytes.max(0) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn shares_become_the_weights_that_other_runtimes_give() {
        assert_eq!([0, 2, 102, 1024, 262_144, 999_999].map(super::cpu_weight), [1, 1, 17, 100, 10_000, 10_000]);
    }
}
