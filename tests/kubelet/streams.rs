//! kubectl's streaming verbs, through the API server and the kubelet.

use serde_json::json;

use crate::cluster::{Cluster, container};
use crate::support::*;

pub async fn check(cluster: &Cluster<'_>) {
    tokio::join!(follow_logs(cluster), attach(cluster), async {
        let listens = json!({"readinessProbe": {"tcpSocket": {"port": 80}, "periodSeconds": 1}});
        let server = container("app", "echo hello >/tmp/index.html; exec httpd -f -h /tmp", listens);
        cluster.start("target", json!({"containers": [server]})).await;
        tokio::join!(exec(cluster), copy(cluster), port_forward(cluster), debug(cluster));
    });
}

async fn follow_logs(cluster: &Cluster<'_>) {
    let script = "echo first; until [ -e /go ]; do sleep 0.2; done; echo last";
    cluster
        .start("followed", json!({"restartPolicy": "Never", "containers": [container("app", script, json!({}))]}))
        .await;
    let follow = "kubectl logs -f followed | { read -r line; echo $line; kubectl exec followed -- touch /go >/dev/null 2>&1 || true; cat; }";
    assert_eq!(cluster.sh(follow).await, "first\nlast");
}

async fn attach(cluster: &Cluster<'_>) {
    let shouter = container("app", "tr a-z A-Z", json!({"stdin": true, "stdinOnce": true}));
    cluster.start("attached", json!({"restartPolicy": "Never", "containers": [shouter]})).await;
    assert_eq!(cluster.sh("echo quiet | kubectl attach -qi attached").await, "QUIET");
    cluster.await_field("pod attached", "{.status.phase}", "Succeeded").await;
}

async fn exec(cluster: &Cluster<'_>) {
    // `script` gives kubectl a terminal.
    let on_terminal = r#"mkfifo keys; script -qec "stty rows 31 cols 97; kubectl exec -it target -c app -- sh -c 'tty; until stty size | grep 31; do sleep 0.1; done; exit 5'" /dev/null <>keys || echo code $?"#;
    let output = cluster.sh(on_terminal).await;
    for expected in ["/dev/pts/", "31 97", "code 5"] {
        assert_contains(&output, expected);
    }
}

async fn copy(cluster: &Cluster<'_>) {
    let mebibytes = setting("HULL_TEST_COPY_MB", 200);
    let there_and_back = "kubectl cp -c app sent target:/file; kubectl cp -c app target:/file back >/dev/null; cmp sent back; stat -c %s back";
    assert_eq!(
        cluster.sh(&format!("head -c {mebibytes}M /dev/urandom >sent; {there_and_back}")).await,
        (mebibytes << 20).to_string()
    );
}

async fn port_forward(cluster: &Cluster<'_>) {
    let fetch = "kubectl port-forward target 18080:80 >/dev/null 2>&1 & trap \"kill $!\" EXIT
        for _ in 1 2 3; do curl -sf --retry 100 --retry-delay 1 --retry-connrefused 127.0.0.1:18080; done";
    assert_eq!(cluster.sh(fetch).await, "hello\nhello\nhello");
}

async fn debug(cluster: &Cluster<'_>) {
    cluster.sh(&format!("kubectl debug -q target --profile general --image {BUSYBOX} --target app -c debugger -- cat /proc/1/comm /proc/1/root/tmp/index.html")).await;
    cluster.await_output("kubectl logs target -c debugger", "\nhello").await;
}
