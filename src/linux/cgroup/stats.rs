//! A cgroup's counters. Each is `None` where the kernel does not keep it, or the cgroup is gone.

use super::{Cgroup, layout, read};

/// In bytes, apart from the faults.
#[derive(Clone, Copy, Default)]
pub struct Memory {
    pub usage: u64,
    /// Usage less the file cache that is cheap to drop.
    pub working_set: u64,
    pub rss: u64,
    pub cache: u64,
    pub active_file: u64,
    pub inactive_file: u64,
    pub mapped_file: u64,
    pub swap: Option<u64>,
    pub page_faults: u64,
    pub major_page_faults: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Throttling {
    pub periods: u64,
    pub throttled_periods: u64,
    pub throttled_nanoseconds: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Stall {
    /// Percent of the last 10, 60 and 300 seconds.
    pub averages: [f64; 3],
    pub total_nanoseconds: u64,
}

#[derive(Clone, Copy, Default)]
pub struct Pressure {
    pub some: Stall,
    pub full: Stall,
}

/// One block device's traffic.
#[derive(Clone, Default)]
pub struct DiskIo {
    /// `major:minor`.
    pub device: String,
    pub read_bytes: u64,
    pub written_bytes: u64,
    pub reads: u64,
    pub writes: u64,
}

/// The number after `key` in a file of "key number" lines.
fn field(text: &str, key: &str) -> Option<u64> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

/// The value after `key=` in a line.
fn assigned<T: std::str::FromStr + Default>(line: &str, key: &str) -> T {
    line.split(' ').find_map(|word| word.strip_prefix(key)?.strip_prefix('=')?.parse().ok()).unwrap_or_default()
}

fn by_version<T>(v1: T, v2: T) -> T {
    if layout().is_v2() { v2 } else { v1 }
}

impl Cgroup {
    fn number(&self, name: &str) -> Option<u64> {
        self.read(name)?.trim().parse().ok()
    }

    pub fn cpu_nanoseconds(&self) -> Option<u64> {
        if layout().is_v2() {
            Some(field(&self.read("cpu.stat")?, "usage_usec")? * 1000)
        } else {
            self.number("cpuacct.usage")
        }
    }

    /// Nanoseconds in user mode and in the kernel.
    pub fn cpu_split(&self) -> Option<(u64, u64)> {
        let text = self.read(by_version("cpuacct.stat", "cpu.stat"))?;
        let (user, system, unit) = by_version(("user", "system", 10_000_000), ("user_usec", "system_usec", 1000));
        Some((field(&text, user)? * unit, field(&text, system)? * unit))
    }

    pub fn throttling(&self) -> Option<Throttling> {
        let text = self.read("cpu.stat")?;
        let (time, unit) = by_version(("throttled_time", 1), ("throttled_usec", 1000));
        Some(Throttling {
            periods: field(&text, "nr_periods")?,
            throttled_periods: field(&text, "nr_throttled")?,
            throttled_nanoseconds: field(&text, time)? * unit,
        })
    }

    pub fn memory(&self) -> Option<Memory> {
        let usage = self.number(by_version("memory.usage_in_bytes", "memory.current"))?;
        let text = self.read("memory.stat")?;
        let get = |v1, v2| field(&text, by_version(v1, v2)).unwrap_or(0);
        let inactive_file = get("total_inactive_file", "inactive_file");
        Some(Memory {
            usage,
            working_set: usage.saturating_sub(inactive_file),
            active_file: get("total_active_file", "active_file"),
            inactive_file,
            rss: get("total_rss", "anon"),
            cache: get("total_cache", "file"),
            mapped_file: get("total_mapped_file", "file_mapped"),
            swap: if layout().is_v2() { self.number("memory.swap.current") } else { field(&text, "total_swap") },
            page_faults: get("total_pgfault", "pgfault"),
            major_page_faults: get("total_pgmajfault", "pgmajfault"),
        })
    }

    /// `None` for no limit, which v1 writes as a number near the largest.
    pub fn memory_limit(&self) -> Option<i64> {
        self.number(by_version("memory.limit_in_bytes", "memory.max"))
            .filter(|limit| *limit < 1 << 62)
            .map(|limit| limit as i64)
    }

    /// How many of its processes the OOM killer has ended, whichever limit was reached.
    pub fn oom_kills(&self) -> Option<u64> {
        field(&self.read(by_version("memory.oom_control", "memory.events"))?, "oom_kill")
    }

    pub fn threads(&self) -> Option<u64> {
        self.number("pids.current")
    }

    /// Pressure stall information for `cpu`, `memory` or `io`.
    pub fn pressure(&self, resource: &str) -> Option<Pressure> {
        let text = read(&self.folder(layout().v2()?).join(format!("{resource}.pressure"))).ok()?;
        let stall = |kind: &str| {
            let line = text.lines().find(|line| line.starts_with(kind)).unwrap_or_default();
            let averages = ["avg10", "avg60", "avg300"].map(|key| assigned(line, key));
            Stall { averages, total_nanoseconds: assigned::<u64>(line, "total") * 1000 }
        };
        Some(Pressure { some: stall("some"), full: stall("full") })
    }

    pub fn disk_io(&self) -> Vec<DiskIo> {
        let device = |line: &str| line.split(' ').next().unwrap_or_default().to_owned();
        if layout().is_v2() {
            let disk = |line| {
                let [read_bytes, written_bytes, reads, writes] =
                    ["rbytes", "wbytes", "rios", "wios"].map(|key| assigned(line, key));
                DiskIo { device: device(line), read_bytes, written_bytes, reads, writes }
            };
            return self.read("io.stat").unwrap_or_default().lines().map(disk).collect();
        }
        let bytes = self.read("blkio.throttle.io_service_bytes_recursive").unwrap_or_default();
        let operations = self.read("blkio.throttle.io_serviced_recursive").unwrap_or_default();
        let disk = |device: String| {
            let get = |text, kind| field(text, &format!("{device} {kind}")).unwrap_or(0);
            let (reads, writes) = (get(&operations, "Read"), get(&operations, "Write"));
            DiskIo { read_bytes: get(&bytes, "Read"), written_bytes: get(&bytes, "Write"), reads, writes, device }
        };
        bytes.lines().filter(|line| line.contains(" Read ")).map(device).map(disk).collect()
    }
}
