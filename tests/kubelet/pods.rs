//! Pods and workloads under a kubelet. The checks share one cluster, and run at once.

use hull::proto::v1;
use serde_json::json;

use crate::cluster::{Cluster, container, on_cluster};
use crate::streams;
use crate::support::*;

const ENDING: &str = "{.status.phase} {.status.containerStatuses[0].state.terminated.reason} {.status.containerStatuses[0].state.terminated.exitCode} {.status.containerStatuses[0].restartCount}";

#[test]
fn a_kubelet_runs_pods_through_hull() {
    on_cluster("", async |cluster| {
        cluster.sh(&format!("kubectl apply -f {}/tests/manifests", repository().display())).await;
        tokio::join!(endings(cluster), web_with_sidecar(cluster), workloads(cluster), static_pod(cluster));
        tokio::join!(
            shared_budget(cluster),
            probes_and_hooks(cluster),
            log_rotation(cluster),
            resize(cluster),
            user_namespace(cluster),
            rollout(cluster)
        );
        streams::check(cluster).await;

        // What metrics-server reads.
        let usage = r#"container_memory_working_set_bytes{container="nginx""#;
        cluster.await_output("kubectl get --raw /api/v1/nodes/testnode/proxy/metrics/resource", usage).await;

        let running = "kubectl get pod web store-0 -o jsonpath='{..containerID}'";
        let before = cluster.sh(running).await;
        cluster.node.restart().await;
        cluster.start("after-restart", json!({"containers": [container("app", "sleep 9999", json!({}))]})).await;
        assert_eq!(cluster.sh(running).await, before);
    });
}

async fn endings(cluster: &Cluster<'_>) {
    let endings = [
        ("succeeds", "Succeeded Completed 0 0"),
        ("fails", "Failed Error 7 0"),
        ("hog", "Failed OOMKilled 137 0"),
        ("flaky", "Succeeded Completed 0 1"),
    ];
    for (pod, ending) in endings {
        cluster.await_field(&format!("pod {pod}"), ENDING, ending).await;
    }
}

async fn web_with_sidecar(cluster: &Cluster<'_>) {
    cluster.sh("kubectl wait --for condition=Ready pod/web --timeout 300s; curl -sf $(kubectl get pod web -o jsonpath={.status.podIP})/?marker").await;
    cluster.await_output("kubectl logs web -c reader | grep ^shipped:", "GET /?marker").await;
    assert_eq!(cluster.sh("kubectl exec web -c nginx -- cat /tmp/message").await, "hooked");

    let node = cluster.node;
    let named = async |name: &str| {
        let all = node.containers().await.into_iter().filter(|found| found.labels["io.kubernetes.pod.name"] == "web");
        all.filter(|found| found.metadata.as_ref().unwrap().name == name).max_by_key(|found| found.created_at).unwrap()
    };
    let (nginx, reader) = (named("nginx").await, named("reader").await);
    for found in [&nginx, &reader] {
        let pid = Container { node, id: found.id.clone() }.pid().await;
        // lsns fails if any process ends while it looks.
        let owners = format!("lsns -no TYPE,COMMAND -p {pid} | grep -E '^(net|ipc)' | sort | xargs");
        cluster.await_output(&owners, "ipc /pause net /pause").await;
    }
    // As `crictl stop` does it.
    Container { node, id: reader.id }.stop(0).await;
    let again = eventually("the reader runs again", async || {
        Some(named("reader").await).filter(|found| found.state() == v1::ContainerState::ContainerRunning)
    })
    .await;
    assert_eq!(again.metadata.unwrap().attempt, 1);
    cluster.await_field("pod web", "{.status.containerStatuses[*].restartCount}", "0 1").await;
}

async fn workloads(cluster: &Cluster<'_>) {
    cluster.await_field("deploy orders", "{.status.readyReplicas}", "3").await;
    cluster.await_field("sts store", "{.status.readyReplicas}", "2").await;
    cluster.await_field("ds agent", "{.status.numberReady}", "1").await;
    cluster.await_field("job report", "{.status.succeeded}", "2").await;
    let ready = cluster
        .sh("kubectl get pod store-0 -o jsonpath='{.status.conditions[?(@.type==\"Ready\")].lastTransitionTime}'")
        .await;
    assert!(ready <= cluster.sh("kubectl get pod store-1 -o jsonpath={.metadata.creationTimestamp}").await);
}

async fn static_pod(cluster: &Cluster<'_>) {
    let file = cluster.folder().join("manifests/fixed.json");
    let spec = json!({"terminationGracePeriodSeconds": 1, "hostNetwork": true, "containers": [container("app", "sleep 9999", json!({}))]});
    std::fs::write(
        &file,
        json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "fixed"}, "spec": spec}).to_string(),
    )
    .unwrap();
    cluster.await_field("pod fixed-testnode", "{.status.phase}", "Running").await;
    std::fs::remove_file(file).unwrap();
    let is_running = |sandbox: &v1::PodSandbox| {
        sandbox.metadata.as_ref().unwrap().name == "fixed-testnode"
            && sandbox.state() == v1::PodSandboxState::SandboxReady
    };
    until("the static pod goes", async || !cluster.node.sandboxes().await.iter().any(is_running)).await;
}

async fn shared_budget(cluster: &Cluster<'_>) {
    let holder = |name| container(name, "exec dd if=/dev/zero of=/dev/null bs=40M count=1000000", json!({}));
    let spec = |containers| json!({"restartPolicy": "Never", "resources": {"limits": {"memory": "64Mi", "cpu": "200m"}}, "containers": containers});
    cluster.create("together", spec(json!([holder("first"), holder("second")]))).await;
    cluster
        .create(
            "alone",
            spec(json!([container("first", "exec dd if=/dev/zero of=/dev/null bs=40M count=1", json!({}))])),
        )
        .await;
    cluster.await_field("pod together", "{.status.containerStatuses[*].state.terminated.reason}", "OOMKilled").await;
    cluster.await_field("pod alone", ENDING, "Succeeded Completed 0 0").await;
    cluster.sh("kubectl delete pod together --wait=false").await;
}

async fn probes_and_hooks(cluster: &Cluster<'_>) {
    let note = |word: &str| json!({"exec": {"command": ["sh", "-c", format!("echo {word} >>/notes/hooks")]}});
    let more = json!({
        "volumeMounts": [{"name": "notes", "mountPath": "/notes"}],
        "lifecycle": {"postStart": note("started"), "preStop": note("stopping")},
        "startupProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1, "failureThreshold": 100},
        "readinessProbe": {"httpGet": {"port": 80, "path": "/passwd"}, "periodSeconds": 1},
        "livenessProbe": {"exec": {"command": ["test", "!", "-e", "/sick"]}, "periodSeconds": 1, "timeoutSeconds": 30, "failureThreshold": 1},
    });
    let volumes = json!([{"name": "notes", "hostPath": {"path": cluster.node.scratch}}]);
    cluster
        .start("probed", json!({"volumes": volumes, "containers": [container("app", "exec httpd -f -h /etc", more)]}))
        .await;
    cluster.sh("kubectl exec probed -- touch /sick").await;
    cluster
        .await_field(
            "pod probed",
            "{.status.containerStatuses[0].restartCount} {.status.containerStatuses[0].ready}",
            "1 true",
        )
        .await;
    assert_eq!(cluster.sh("xargs <hooks").await, "started stopping started");
}

async fn log_rotation(cluster: &Cluster<'_>) {
    // The kubelet rotates at 10 MiB.
    let script = "yes $(printf %01000d 0) | head -n 11000; i=0; while :; do echo tick $i; i=$((i+1)); sleep 0.2; done";
    cluster.start("chatty", json!({"containers": [container("app", script, json!({}))]})).await;
    cluster.await_output("cd /var/log/pods/default_chatty_*/app; ls 0.log.* && grep -m3 -c tick 0.log", "\n3").await;
    let ticks = cluster.sh("cd /var/log/pods/default_chatty_*/app; cat 0.log.* 0.log | awk '/tick/ {print $5}'").await;
    assert!(ticks.lines().zip(0..).all(|(tick, index)| tick == index.to_string()), "{ticks}");
}

async fn resize(cluster: &Cluster<'_>) {
    let resources = |memory, cpu| json!({"resources": {"limits": {"memory": memory, "cpu": cpu}}});
    cluster.start("resized", json!({"containers": [container("app", "sleep 9999", resources("32Mi", "200m"))]})).await;
    let amounts = json!({"memory": "64Mi", "cpu": "300m"});
    let patch =
        json!({"spec": {"containers": [{"name": "app", "resources": {"limits": amounts, "requests": amounts}}]}});
    cluster.sh(&format!("kubectl patch pod resized --subresource resize -p '{patch}'")).await;
    let status = "{.status.containerStatuses[0].resources.limits.memory} {.status.containerStatuses[0].resources.limits.cpu} {.status.containerStatuses[0].restartCount}";
    cluster.await_field("pod resized", status, "64Mi 300m 0").await;
    cluster
        .await_output(
            "kubectl exec resized -- sh -c 'cd /sys/fs/cgroup; cat memory.max || cat memory/memory.limit_in_bytes'",
            "67108864",
        )
        .await;
}

async fn user_namespace(cluster: &Cluster<'_>) {
    let app = container("app", "sleep 9999", json!({"volumeMounts": [{"name": "data", "mountPath": "/data"}]}));
    // Before Linux 6.3, the tmpfs that holds a token cannot be id-mapped.
    let spec = json!({"hostUsers": false, "automountServiceAccountToken": false, "volumes": [{"name": "data", "emptyDir": {}}], "containers": [app]});
    cluster.start("mapped", spec).await;
    let seen = cluster.sh("kubectl exec mapped -- sh -c 'touch /data/file; stat -c %u /data/file /bin/sh; cat /proc/self/uid_map' | xargs").await;
    assert!(seen.starts_with("0 0 0 ") && seen.ends_with(" 65536") && !seen.starts_with("0 0 0 0 "), "{seen}");
}

async fn rollout(cluster: &Cluster<'_>) {
    let served = "kubectl rollout status deploy/orders --timeout 400s >/dev/null
        curl -sf $(kubectl get pod -l app=orders --sort-by .metadata.creationTimestamp -o jsonpath='{.items[-1].status.podIP}')";
    assert_eq!(
        cluster.sh(&format!("kubectl set image deploy/orders app=nginx:1.25 >/dev/null; {served}")).await,
        "Welcome to nginx 1.25!"
    );
    assert_eq!(
        cluster.sh(&format!("kubectl rollout undo deploy/orders >/dev/null; {served}")).await,
        "Welcome to nginx!"
    );
}
