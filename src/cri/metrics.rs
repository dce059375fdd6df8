//! Pod metrics under cAdvisor's names, which a kubelet serves at `/metrics/cadvisor`.
//!
//! CRI's values are whole numbers, so times are in whole seconds.

use procfs::net::DeviceStatus;

use crate::linux::cgroup::{Cgroup, DiskIo, Memory, Pressure, Stall, Throttling};
use crate::linux::now;
use crate::proto::v1;
use crate::runtime::{Container, Sandbox};

const SECOND: u64 = 1_000_000_000;
const LABELS: [&str; 6] = ["container", "id", "image", "name", "namespace", "pod"];

/// One cgroup's counters, each read once.
struct Sample {
    cpu: Option<u64>,
    split: Option<(u64, u64)>,
    throttling: Option<Throttling>,
    memory: Option<Memory>,
    memory_limit: Option<i64>,
    oom_kills: Option<u64>,
    /// Of CPU, memory and I/O.
    pressure: [Option<Pressure>; 3],
    processes: u64,
    threads: Option<u64>,
    limits: v1::LinuxContainerResources,
    started_at: i64,
    disk: Option<u64>,
}

/// A name after `container_`, its help, and how to read it. A name that ends in `_total` is a counter.
type Family<T> = (&'static str, &'static str, fn(&T) -> Option<u64>);

fn positive(value: i64) -> Option<u64> {
    u64::try_from(value).ok().filter(|value| *value > 0)
}

fn seconds(stall: Stall) -> Option<u64> {
    Some(stall.total_nanoseconds / SECOND)
}

const OF_CGROUP: &[Family<Sample>] = &[
    ("cpu_usage_seconds_total", "CPU time used.", |s| Some(s.cpu? / SECOND)),
    ("cpu_user_seconds_total", "CPU time used in user mode.", |s| Some(s.split?.0 / SECOND)),
    ("cpu_system_seconds_total", "CPU time used in the kernel.", |s| Some(s.split?.1 / SECOND)),
    ("cpu_cfs_periods_total", "Quota periods in which it ran.", |s| Some(s.throttling?.periods)),
    ("cpu_cfs_throttled_periods_total", "Periods in which it used up its quota.", |s| {
        Some(s.throttling?.throttled_periods)
    }),
    ("cpu_cfs_throttled_seconds_total", "Time held back by its quota.", |s| {
        Some(s.throttling?.throttled_nanoseconds / SECOND)
    }),
    ("memory_usage_bytes", "All memory charged to it.", |s| Some(s.memory?.usage)),
    ("memory_working_set_bytes", "Memory less inactive file cache.", |s| Some(s.memory?.working_set)),
    ("memory_rss", "Anonymous memory, in bytes.", |s| Some(s.memory?.rss)),
    ("memory_cache", "File cache, in bytes.", |s| Some(s.memory?.cache)),
    ("memory_mapped_file", "Mapped files, in bytes.", |s| Some(s.memory?.mapped_file)),
    ("memory_swap", "Swap used, in bytes.", |s| Some(s.memory?.swap.unwrap_or(0))),
    ("memory_total_active_file_bytes", "File cache in recent use.", |s| Some(s.memory?.active_file)),
    ("memory_total_inactive_file_bytes", "File cache not in recent use.", |s| Some(s.memory?.inactive_file)),
    ("pressure_cpu_waiting_seconds_total", "Time in which some task waited for CPU.", |s| seconds(s.pressure[0]?.some)),
    ("pressure_cpu_stalled_seconds_total", "Time in which all waited for CPU.", |s| seconds(s.pressure[0]?.full)),
    ("pressure_memory_waiting_seconds_total", "Time in which some waited for memory.", |s| {
        seconds(s.pressure[1]?.some)
    }),
    ("pressure_memory_stalled_seconds_total", "Time in which all waited for memory.", |s| seconds(s.pressure[1]?.full)),
    ("pressure_io_waiting_seconds_total", "Time in which some task waited for I/O.", |s| seconds(s.pressure[2]?.some)),
    ("pressure_io_stalled_seconds_total", "Time in which all waited for I/O.", |s| seconds(s.pressure[2]?.full)),
    ("oom_events_total", "Processes ended by the OOM killer.", |s| s.oom_kills),
    ("processes", "Processes running.", |s| Some(s.processes)),
    ("threads", "Threads running.", |s| s.threads),
    ("fs_usage_bytes", "Size of the writable layer.", |s| s.disk),
    ("spec_cpu_period", "Quota period, in microseconds.", |s| positive(s.limits.cpu_period)),
    ("spec_cpu_quota", "CPU time allowed in each period, in microseconds.", |s| positive(s.limits.cpu_quota)),
    ("spec_cpu_shares", "Relative CPU weight.", |s| positive(s.limits.cpu_shares)),
    ("spec_memory_limit_bytes", "Memory limit; 0 for none.", |s| Some(s.memory_limit.and_then(positive).unwrap_or(0))),
    ("start_time_seconds", "When it started, in Unix time.", |s| Some(positive(s.started_at)? / SECOND)),
    ("last_seen", "When it was last measured, in Unix time.", |_| Some(positive(now())? / SECOND)),
];

const OF_DISK: &[Family<DiskIo>] = &[
    ("fs_reads_bytes_total", "Bytes read from a device.", |disk| Some(disk.read_bytes)),
    ("fs_writes_bytes_total", "Bytes written to a device.", |disk| Some(disk.written_bytes)),
    ("fs_reads_total", "Reads from a device.", |disk| Some(disk.reads)),
    ("fs_writes_total", "Writes to a device.", |disk| Some(disk.writes)),
];

const OF_LINK: &[Family<DeviceStatus>] = &[
    ("network_receive_bytes_total", "Bytes received.", |link| Some(link.recv_bytes)),
    ("network_receive_packets_total", "Packets received.", |link| Some(link.recv_packets)),
    ("network_receive_packets_dropped_total", "Incoming packets dropped.", |link| Some(link.recv_drop)),
    ("network_receive_errors_total", "Errors in receiving.", |link| Some(link.recv_errs)),
    ("network_transmit_bytes_total", "Bytes sent.", |link| Some(link.sent_bytes)),
    ("network_transmit_packets_total", "Packets sent.", |link| Some(link.sent_packets)),
    ("network_transmit_packets_dropped_total", "Outgoing packets dropped.", |link| Some(link.sent_drop)),
    ("network_transmit_errors_total", "Errors in sending.", |link| Some(link.sent_errs)),
];

pub fn descriptors() -> Vec<v1::MetricDescriptor> {
    fn describe<T>(families: &[Family<T>], extra: Option<&str>) -> Vec<v1::MetricDescriptor> {
        let label_keys: Vec<String> = LABELS.into_iter().chain(extra).map(Into::into).collect();
        let one = |(name, help, _): &Family<T>| v1::MetricDescriptor {
            name: format!("container_{name}"),
            help: help.to_string(),
            label_keys: label_keys.clone(),
        };
        families.iter().map(one).collect()
    }
    [describe(OF_CGROUP, None), describe(OF_DISK, Some("device")), describe(OF_LINK, Some("interface"))].concat()
}

fn measure<T>(families: &[Family<T>], source: &T, labels: &[String], extra: Option<&String>) -> Vec<v1::Metric> {
    let metric = |(name, _, read): &Family<T>| {
        let kind = if name.ends_with("_total") { v1::MetricType::Counter } else { v1::MetricType::Gauge };
        Some(v1::Metric {
            name: format!("container_{name}"),
            timestamp: now(),
            metric_type: kind.into(),
            label_values: labels.iter().chain(extra).cloned().collect(),
            value: Some(v1::UInt64Value { value: read(source)? }),
        })
    };
    families.iter().filter_map(metric).collect()
}

fn of_cgroup(cgroup: &Cgroup, container: Option<&Container>, labels: &[String]) -> Vec<v1::Metric> {
    let sample = Sample {
        cpu: cgroup.cpu_nanoseconds(),
        split: cgroup.cpu_split(),
        throttling: cgroup.throttling(),
        memory: cgroup.memory(),
        memory_limit: cgroup.memory_limit(),
        oom_kills: cgroup.oom_kills(),
        pressure: ["cpu", "memory", "io"].map(|resource| cgroup.pressure(resource)),
        processes: cgroup.processes().len() as u64,
        threads: cgroup.threads(),
        limits: container.and_then(Container::resources).unwrap_or_default(),
        started_at: container.map_or(0, Container::started_at),
        disk: container.map(|container| container.disk_usage().0.bytes),
    };
    let disks = cgroup.disk_io().into_iter().flat_map(|disk| measure(OF_DISK, &disk, labels, Some(&disk.device)));
    measure(OF_CGROUP, &sample, labels, None).into_iter().chain(disks).collect()
}

/// Blocks on cgroup files.
pub fn of_pod(sandbox: &Sandbox) -> v1::PodSandboxMetrics {
    let pod = sandbox.config().metadata.clone().unwrap_or_default();
    let labels = |container: &str, cgroup: &Cgroup, image: &str, id: &str| {
        [container, &cgroup.to_string(), image, id, &pod.namespace, &pod.name].map(String::from)
    };
    let of_container = |container: &Container| {
        let status = container.status();
        let (name, image) = (status.metadata.unwrap_or_default().name, status.image.unwrap_or_default().image);
        let labels = labels(&name, container.cgroup(), &image, container.id());
        v1::ContainerMetrics {
            container_id: container.id().into(),
            metrics: of_cgroup(container.cgroup(), Some(container), &labels),
        }
    };
    let cgroup = sandbox.budget_cgroup();
    let own = labels("", &cgroup, "", sandbox.id());
    let mut metrics = of_cgroup(&cgroup, None, &own);
    metrics.extend(sandbox.links().iter().flat_map(|link| measure(OF_LINK, link, &own, Some(&link.name))));
    let running = sandbox.containers().into_iter().filter(|container| container.pid().is_some());
    v1::PodSandboxMetrics {
        pod_sandbox_id: sandbox.id().into(),
        metrics,
        container_metrics: running.map(|c| of_container(&c)).collect(),
    }
}
