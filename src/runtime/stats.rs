//! Usage figures of containers and pods, as CRI reports them.

use std::path::Path;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::{Container, Sandbox};
use crate::error::Result;
use crate::linux::cgroup::{Cgroup, Memory, Stall};
use crate::linux::files::{self, Usage};
use crate::linux::now;
use crate::proto::v1;

const SECOND: i64 = 1_000_000_000;
/// A kubelet asks every ten seconds, and should get a new measurement each time.
const DISK_MAX_AGE: i64 = 8 * SECOND;

fn value(value: u64) -> Option<v1::UInt64Value> {
    Some(v1::UInt64Value { value })
}

/// Turns a CPU time counter into a rate, over at least a second where it can.
#[derive(Default)]
pub struct CpuMeter(Mutex<Option<(i64, u64, Option<u64>)>>);

impl CpuMeter {
    fn measure(&self, cgroup: &Cgroup, since: i64) -> Option<v1::CpuUsage> {
        let (used, timestamp) = (cgroup.cpu_nanoseconds()?, now());
        let mut last = self.0.lock();
        let (then, used_then, known_rate) = last.unwrap_or((since, 0, None));
        let rate = known_rate.filter(|_| timestamp - then < SECOND).unwrap_or_else(|| {
            let rate = (used.saturating_sub(used_then) as f64 / (timestamp - then).max(1) as f64 * 1e9) as u64;
            *last = Some((timestamp, used, Some(rate)));
            rate
        });
        Some(v1::CpuUsage {
            timestamp,
            usage_core_nano_seconds: value(used),
            usage_nano_cores: value(rate),
            psi: pressure(cgroup, "cpu"),
        })
    }
}

/// The size of a writable layer: the last measurement, renewed in the background when it is asked for.
#[derive(Default)]
pub struct DiskMeter(Arc<Mutex<DiskReading>>);

#[derive(Clone, Copy, Default)]
struct DiskReading {
    usage: Usage,
    at: i64,
    is_being_renewed: bool,
}

impl DiskMeter {
    fn read(&self, folder: &Path) -> (Usage, i64) {
        static ONE_AT_A_TIME: LazyLock<Semaphore> = LazyLock::new(|| Semaphore::new(1));
        let mut reading = self.0.lock();
        if !reading.is_being_renewed && now() - reading.at > DISK_MAX_AGE {
            reading.is_being_renewed = true;
            let (shared, folder) = (self.0.clone(), folder.to_owned());
            tokio::spawn(async move {
                let _turn = ONE_AT_A_TIME.acquire().await;
                let usage = tokio::task::spawn_blocking(move || files::usage(&folder)).await.unwrap_or_default();
                *shared.lock() = DiskReading { usage, at: now(), is_being_renewed: false };
            });
        }
        (reading.usage, if reading.at == 0 { now() } else { reading.at })
    }
}

fn pressure(cgroup: &Cgroup, resource: &str) -> Option<v1::PsiStats> {
    let data = |Stall { averages: [avg10, avg60, avg300], total_nanoseconds }| v1::PsiData {
        total: total_nanoseconds,
        avg10,
        avg60,
        avg300,
    };
    cgroup
        .pressure(resource)
        .map(|pressure| v1::PsiStats { full: Some(data(pressure.full)), some: Some(data(pressure.some)) })
}

fn memory_usage(cgroup: &Cgroup, memory: &Memory, limit: i64) -> v1::MemoryUsage {
    v1::MemoryUsage {
        timestamp: now(),
        working_set_bytes: value(memory.working_set),
        available_bytes: u64::try_from(limit)
            .ok()
            .filter(|limit| *limit > 0)
            .and_then(|limit| value(limit.saturating_sub(memory.working_set))),
        usage_bytes: value(memory.usage),
        rss_bytes: value(memory.rss),
        page_faults: value(memory.page_faults),
        major_page_faults: value(memory.major_page_faults),
        psi: pressure(cgroup, "memory"),
    }
}

fn io_usage(cgroup: &Cgroup) -> Option<v1::IoUsage> {
    pressure(cgroup, "io").map(|psi| v1::IoUsage { timestamp: now(), psi: Some(psi) })
}

impl Container {
    /// The writable layer's last measured size, and when that was.
    pub fn disk_usage(&self) -> (Usage, i64) {
        self.disk.read(&self.writable)
    }

    /// Blocks on cgroup files. A container that does not run has only its writable layer.
    pub fn stats(&self) -> Result<v1::ContainerStats> {
        let (config, cgroup, (disk, measured_at)) = (self.config(), self.cgroup(), self.disk_usage());
        let running = self.pid().map(|_| cgroup);
        let limits = self.resources().unwrap_or_default();
        let memory = running.and_then(Cgroup::memory);
        let swap_limit = limits.unified.get("memory.swap.max").and_then(|limit| limit.parse().ok());
        let swap_limit =
            swap_limit.or(u64::try_from(limits.memory_swap_limit_in_bytes - limits.memory_limit_in_bytes).ok());
        Ok(v1::ContainerStats {
            attributes: Some(v1::ContainerAttributes {
                id: self.id().into(),
                metadata: config.metadata.clone(),
                labels: config.labels.clone(),
                annotations: config.annotations.clone(),
            }),
            cpu: running.and_then(|cgroup| self.cpu.measure(cgroup, self.started_at())),
            memory: memory.map(|memory| memory_usage(cgroup, &memory, limits.memory_limit_in_bytes)),
            writable_layer: Some(v1::FilesystemUsage {
                timestamp: measured_at,
                fs_id: self
                    .writable
                    .parent()
                    .map(|path| v1::FilesystemIdentifier { mountpoint: path.to_string_lossy().into_owned() }),
                used_bytes: value(disk.bytes),
                inodes_used: value(disk.inodes),
            }),
            swap: memory.and_then(|memory| memory.swap).map(|used| v1::SwapUsage {
                timestamp: now(),
                swap_available_bytes: swap_limit.and_then(|limit: u64| value(limit.saturating_sub(used))),
                swap_usage_bytes: value(used),
            }),
            io: running.and_then(io_usage),
        })
    }
}

impl Sandbox {
    /// The counters of the pod's links, by name, without loopback. A host-network pod has the node's. Blocks.
    pub fn links(&self) -> Vec<procfs::net::DeviceStatus> {
        let status = self.pid().and_then(|pid| procfs::process::Process::new(pid).ok()?.dev_status().ok());
        let mut links: Vec<_> =
            status.into_iter().flat_map(|status| status.into_values()).filter(|link| link.name != "lo").collect();
        links.sort_by(|a, b| a.name.cmp(&b.name));
        links
    }

    /// Blocks on cgroup files.
    pub fn stats(&self) -> Result<v1::PodSandboxStats> {
        self.ensure_ready()?;
        let (config, cgroup) = (self.config(), self.budget_cgroup());
        let link = |link: &procfs::net::DeviceStatus| v1::NetworkInterfaceUsage {
            name: link.name.clone(),
            rx_bytes: value(link.recv_bytes),
            rx_errors: value(link.recv_errs),
            tx_bytes: value(link.sent_bytes),
            tx_errors: value(link.sent_errs),
        };
        let interfaces: Vec<_> = self.links().iter().map(link).collect();
        let default_interface = interfaces.iter().find(|link| link.name == "eth0").or(interfaces.first()).cloned();
        let running: Vec<_> = self.containers().into_iter().filter(|container| container.pid().is_some()).collect();
        let processes: usize = running.iter().map(|container| container.cgroup().processes().len()).sum();
        let linux = v1::LinuxPodSandboxStats {
            cpu: self.cpu.measure(&cgroup, self.record.created_at),
            memory: cgroup.memory().map(|memory| memory_usage(&cgroup, &memory, cgroup.memory_limit().unwrap_or(0))),
            network: Some(v1::NetworkUsage { timestamp: now(), default_interface, interfaces }),
            process: Some(v1::ProcessUsage { timestamp: now(), process_count: value(processes as u64) }),
            containers: running.iter().map(|container| container.stats()).collect::<Result<_>>()?,
            io: io_usage(&cgroup),
        };
        let (metadata, labels, annotations) =
            (config.metadata.clone(), config.labels.clone(), config.annotations.clone());
        Ok(v1::PodSandboxStats {
            attributes: Some(v1::PodSandboxAttributes { id: self.id().into(), metadata, labels, annotations }),
            linux: Some(linux),
        })
    }
}
