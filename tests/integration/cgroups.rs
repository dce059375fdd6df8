//! Limits, OOM kills and usage figures, on whichever cgroup version and driver the node has.

use hull::linux::cgroup::{layout, systemd};
use hull::proto::v1;

use crate::support::*;

const MIB: i64 = 1 << 20;

/// Reads cgroup files as the container sees them: the first list on v1, the second on v2.
async fn read(container: &Container<'_>, v1: &str, v2: &str) -> String {
    container.exec(&format!("cd /sys/fs/cgroup; cat {} | xargs", if layout().is_v2() { v2 } else { v1 })).await
}

async fn limits(container: &Container<'_>) -> String {
    let v1 = "memory/memory.limit_in_bytes cpu/cpu.cfs_quota_us cpu/cpu.cfs_period_us cpuset/cpuset.cpus pids/pids.max";
    read(container, v1, "memory.max cpu.max cpuset.cpus pids.max").await
}

/// Fills `mebibytes` of memory, says so, and keeps it.
fn holder(name: &str, mebibytes: u32) -> ContainerSpec {
    ContainerSpec::script(
        name,
        &format!(
            "(dd if=/dev/zero bs={mebibytes}M count=1 2>/dev/null; kill $$) | (head -c1 >/dev/null; echo held; sleep 9999)"
        ),
    )
}

#[test]
fn limits_are_set_resized_and_outlast_a_systemd_reload() {
    on_node(async |node| {
        node.restart_with("[runtime]\npids_limit = 20").await;
        let pod = node.pod(PodSpec::on_host_network("limits")).await;
        let hugepage_limits = vec![v1::HugepageLimit { page_size: "2MB".into(), limit: 0 }];
        let first = v1::LinuxContainerResources {
            memory_limit_in_bytes: 32 * MIB,
            cpu_quota: 50_000,
            cpu_period: 100_000,
            cpu_shares: 1024,
            cpuset_cpus: "0".into(),
            oom_score_adj: 700,
            hugepage_limits,
            ..Default::default()
        };
        let container = pod.start(ContainerSpec::sleeper("app").resources(|limits| *limits = first)).await;
        assert_eq!(limits(&container).await, format!("{} 50000 100000 0 20", 32 * MIB));
        assert_eq!(
            read(&container, "cpu/cpu.shares", "cpu.weight").await,
            if layout().is_v2() { "100" } else { "1024" }
        );
        assert_eq!(container.exec("nproc; cat /proc/1/oom_score_adj /proc/self/oom_score_adj").await, "1\n700\n700");

        let linux = Some(v1::LinuxContainerResources {
            memory_limit_in_bytes: 64 * MIB,
            cpu_quota: 80_000,
            ..Default::default()
        });
        let update =
            v1::UpdateContainerResourcesRequest { container_id: container.id.clone(), linux, ..Default::default() };
        node.cri().update_container_resources(update).await.unwrap();
        if systemd::is_running() {
            sh("systemctl daemon-reload");
        }
        node.restart().await;
        assert_eq!(limits(&container).await, format!("{} 80000 100000 0 20", 64 * MIB));
        let reported = container.status().await.resources.unwrap().linux.unwrap();
        assert_eq!((reported.memory_limit_in_bytes, reported.cpu_quota, reported.cpu_shares), (64 * MIB, 80_000, 1024));
        container.exec("head -c1 /dev/zero >/dev/null; mknod /dev/port2 c 1 11").await;
        assert_contains(&container.exec_fails("head -c1 /dev/port2").await, "not permitted");
        assert_contains(&container.exec_fails("for i in $(seq 30); do sleep 9999 & done").await, "can't fork");
    });
}

#[test]
fn containers_that_each_fit_the_pods_budget_do_not_fit_together() {
    on_node(async |node| {
        let budget =
            |mebibytes| v1::LinuxContainerResources { memory_limit_in_bytes: mebibytes * MIB, ..Default::default() };
        let pod = node.pod(PodSpec::on_host_network("budget").linux(|linux| linux.resources = Some(budget(64)))).await;
        let hog = |name| ContainerSpec::script(name, "exec dd if=/dev/zero of=/dev/null bs=40M count=1");
        assert_eq!(pod.start(hog("alone")).await.ending().await, (0, "Completed".into()));

        // Either could be chosen by size, so the score decides.
        let first = pod.start(holder("first", 40)).await;
        first.await_output("held").await;
        let second = pod.start(hog("second").resources(|limits| limits.oom_score_adj = 1000)).await;
        assert_eq!(second.ending().await, (137, "OOMKilled".into()));

        let resize = v1::UpdatePodSandboxResourcesRequest {
            pod_sandbox_id: pod.id.clone(),
            resources: Some(budget(128)),
            overhead: None,
        };
        node.cri().update_pod_sandbox_resources(resize).await.unwrap();
        if systemd::is_running() {
            sh("systemctl daemon-reload");
        }
        assert_eq!(pod.start(hog("third")).await.ending().await, (0, "Completed".into()));
        let stats = node.cri().pod_sandbox_stats(pod.reference()).await.unwrap().into_inner().stats.unwrap();
        let memory = stats.linux.unwrap().memory.unwrap();
        assert_eq!(memory.available_bytes.unwrap().value + memory.working_set_bytes.unwrap().value, 128 * MIB as u64);
    });
}

/// `HULL_TEST_OOM_KILLS` sets the number of rounds.
#[test]
fn every_instant_oom_kill_is_reported_and_no_other_ending_is() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("oom")).await;
        let limited = |name: &str, script| {
            ContainerSpec::script(name, script).resources(|limits| limits.memory_limit_in_bytes = 16 * MIB)
        };
        for round in 0..setting("HULL_TEST_OOM_KILLS", 200) {
            let container = pod.start(limited("hog", "exec dd if=/dev/zero of=/dev/null bs=64M count=1")).await;
            assert_eq!(container.ending().await, (137, "OOMKilled".into()), "round {round}");
            container.remove().await;
        }

        let exits = pod.start(limited("exits", "dd if=/dev/zero of=/dev/null bs=64M count=1; exit 3")).await;
        assert_eq!(exits.ending().await, (3, "Error".into()));
        let stopped = pod
            .start(limited("stopped", "dd if=/dev/zero of=/dev/null bs=64M count=1; echo survived; sleep 9999"))
            .await;
        stopped.await_output("survived").await;
        stopped.stop(0).await;
        assert_eq!(stopped.ending().await, (137, "Error".into()));

        let small =
            ContainerSpec::script("small", "echo fits").resources(|limits| limits.memory_limit_in_bytes = 4 * MIB);
        assert_eq!(pod.output_of(small).await, "fits");
    });
}

#[test]
fn a_callers_cgroup_parent_holds_the_whole_pod() {
    on_node(async |node| {
        let (parent, path) =
            if systemd::is_running() { ("/a.slice/a-b.slice", "/a.slice/a-b.slice/hull-") } else { ("/a/b", "/a/b/") };
        let pod = node.pod(PodSpec::on_host_network("placed").linux(|linux| linux.cgroup_parent = parent.into())).await;
        let container = pod.start(ContainerSpec::sleeper("app")).await;
        for (pid, id) in [(pod.pause_pid().await, &pod.id), (container.pid().await, &container.id)] {
            for cgroup in procfs::process::Process::new(pid).unwrap().cgroups().unwrap() {
                // On v1 the pause process has no limits of its own, and sits in the parent.
                let is_in_parent = cgroup.hierarchy != 0 && id == &pod.id && cgroup.pathname == parent;
                assert!(
                    is_in_parent || cgroup.pathname.starts_with(path) && cgroup.pathname.ends_with(id),
                    "{cgroup:?}"
                );
            }
        }
        let shim = sh(&format!("cat /proc/{}/cgroup", pod.shim_pid().await));
        assert!(!shim.contains(parent) && shim.contains("hull-shims") == systemd::is_running(), "{shim}");
        let driver = node
            .cri()
            .runtime_config(v1::RuntimeConfigRequest {})
            .await
            .unwrap()
            .into_inner()
            .linux
            .unwrap()
            .cgroup_driver();
        assert_eq!(driver == v1::CgroupDriver::Systemd, systemd::is_running());
    });
}

#[test]
fn stats_and_metrics_show_what_a_pod_uses() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::new("measured")).await;
        // The kernel counts pages in batches, so its figures can be a little behind.
        let container = pod.start(holder("app", 22)).await;
        container.await_output("held").await;
        container.exec("dd if=/dev/zero of=/file bs=1M count=3; ping -c2 -i0.1 -s1000 10.88.0.1").await;
        let stats = eventually("the writable layer is measured", async || {
            let stats = node
                .cri()
                .list_container_stats(v1::ListContainerStatsRequest::default())
                .await
                .unwrap()
                .into_inner()
                .stats
                .pop()?;
            (stats.writable_layer.as_ref()?.used_bytes?.value >= 3 * MIB as u64).then_some(stats)
        })
        .await;
        assert_eq!(stats.attributes.unwrap().metadata.unwrap().name, "app");
        assert!((20 * MIB..40 * MIB).contains(&(stats.memory.unwrap().working_set_bytes.unwrap().value as i64)));
        assert!(stats.cpu.unwrap().usage_core_nano_seconds.unwrap().value > 1_000_000);
        assert_eq!(stats.cpu.unwrap().psi.is_some(), layout().is_v2() && std::fs::read("/proc/pressure/cpu").is_ok());

        let linux =
            node.cri().pod_sandbox_stats(pod.reference()).await.unwrap().into_inner().stats.unwrap().linux.unwrap();
        let link = linux.network.unwrap().default_interface.unwrap();
        assert!(link.name == "eth0" && link.tx_bytes.unwrap().value > 2000 && link.rx_bytes.unwrap().value > 2000);
        assert!(linux.process.unwrap().process_count.unwrap().value >= 3 && linux.containers.len() == 1);

        let descriptors = node.cri().list_metric_descriptors(v1::Empty {}).await.unwrap().into_inner().descriptors;
        let metrics =
            node.cri().list_pod_sandbox_metrics(v1::Empty {}).await.unwrap().into_inner().pod_metrics.pop().unwrap();
        let of_container = &metrics.container_metrics[0].metrics;
        for metric in metrics.metrics.iter().chain(of_container) {
            let descriptor = descriptors.iter().find(|descriptor| descriptor.name == metric.name).unwrap();
            assert_eq!(descriptor.label_keys.len(), metric.label_values.len());
        }
        assert!(
            of_container
                .iter()
                .any(|metric| metric.name == "container_memory_rss" && metric.value.unwrap().value >= 20 * MIB as u64)
        );
    });
}
