//! The figures that a kubelet serves when it takes them all from the runtime.

use serde_json::json;

use crate::cluster::{container, on_cluster};

#[test]
fn a_kubelet_serves_pod_and_container_figures() {
    on_cluster("PodAndContainerStatsFromCRI: true", async |cluster| {
        let script = "dd if=/dev/zero of=/file bs=1M count=2; exec ping 10.88.0.1";
        cluster.start("measured", json!({"containers": [container("app", script, json!({}))]})).await;
        let get = "kubectl get --raw /api/v1/nodes/testnode/proxy";
        let figures = ".pods[0] | [.cpu.usageCoreNanoSeconds, .memory.workingSetBytes, .network.rxBytes, .process_stats.process_count,
            (.containers[0] | .cpu.usageCoreNanoSeconds, .memory.workingSetBytes, .logs.usedBytes, .rootfs.usedBytes - 2000000)] | all(. > 0)";
        cluster.await_output(&format!("{get}/stats/summary | jq '{figures}'"), "true").await;
        for (path, metric) in [
            ("resource", "pod_cpu_usage_seconds_total{"),
            ("cadvisor", r#"container_memory_rss{container="app""#),
            ("cadvisor", "container_network_receive_bytes_total{"),
        ] {
            cluster.await_output(&format!("{get}/metrics/{path} | grep 'pod=\"measured\"'"), metric).await;
        }
    });
}
