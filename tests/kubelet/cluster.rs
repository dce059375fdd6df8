//! A real Kubernetes over the node's `kubelet.sock`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use nix::sys::signal::{SIGKILL, killpg};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::*;

pub struct Cluster<'a> {
    pub node: &'a Node,
    script: Child,
}

/// Runs `test` with a Ready node. `gates` are the kubelet's feature gates, as in `Name: true`.
pub fn on_cluster(gates: &str, test: impl AsyncFnOnce(&Cluster)) {
    on_node(async |node| {
        let ready = node.scratch.join("ready");
        let mut command = Command::new(repository().join("lab/cluster"));
        command
            .args([Node::KUBELET_SOCKET, "sh", "-c", "touch $0; exec sleep infinity"])
            .arg(&ready)
            .env("KUBELET_GATES", gates);
        let mut cluster = Cluster { node, script: command.process_group(0).spawn().unwrap() };
        while !ready.exists() {
            assert!(cluster.script.try_wait().unwrap().is_none(), "the cluster did not start");
            tokio::time::sleep(std::time::Duration::from_millis(100)).await;
        }
        node.accept_present_state();
        test(&cluster).await;
        cluster.sh("kubectl delete deploy,sts,ds,rs,cronjob,job --all -A --wait=false; kubectl delete pod --all -A --grace-period=1 --wait=false").await;
        until("the kubelet has removed its pods", async || {
            cluster.sh("kubectl get pod -A -o name; ls /var/lib/kubelet/pods").await.is_empty()
        })
        .await;
    });
}

impl Cluster<'_> {
    /// The lab's folder: the kubeconfig, the static pods' `manifests`, and each component's log.
    pub fn folder(&self) -> PathBuf {
        self.node.scratch.parent().unwrap().into()
    }

    /// Runs a bash script in the scratch folder, with `kubectl` set up. Returns its output, or its errors.
    pub async fn try_sh(&self, script: &str) -> Result<String, String> {
        let mut command = tokio::process::Command::new("timeout");
        command
            .args(["--foreground", "420", "bash", "-euo", "pipefail", "-c", script])
            .env("KUBECONFIG", self.folder().join("kubeconfig"));
        let output = command.current_dir(&self.node.scratch).stdin(Stdio::null()).output().await.unwrap();
        let [stdout, stderr] =
            [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned());
        if output.status.success() { Ok(stdout) } else { Err(format!("{}: {stdout}{stderr}", output.status)) }
    }

    pub async fn sh(&self, script: &str) -> String {
        self.try_sh(script).await.unwrap_or_else(|failure| panic!("{script}\n{failure}"))
    }

    /// Waits until a script's output contains `expected`.
    pub async fn await_output(&self, script: &str, expected: &str) {
        let started = std::time::Instant::now();
        loop {
            match self.try_sh(script).await {
                Ok(output) if output.contains(expected) => return,
                last => assert!(started.elapsed() < 3 * PATIENCE, "{script} never gave {expected:?}, but {last:?}"),
            }
            // Each kubectl takes a while, and many checks run at once.
            tokio::time::sleep(std::time::Duration::from_secs(2)).await;
        }
    }

    /// Waits until a JSONPath template over an object gives `expected`.
    pub async fn await_field(&self, object: &str, template: &str, expected: &str) {
        self.await_output(&format!("kubectl get {object} -o jsonpath='<{template}>'"), &format!("<{expected}>")).await;
    }

    /// Creates a pod with a short grace period, and waits until it is ready.
    pub async fn start(&self, name: &str, spec: Value) {
        self.create(name, spec).await;
        self.sh(&format!("kubectl wait --for condition=Ready pod/{name} --timeout 300s")).await;
    }

    pub async fn create(&self, name: &str, mut spec: Value) {
        spec["terminationGracePeriodSeconds"] = spec.get("terminationGracePeriodSeconds").cloned().unwrap_or(json!(1));
        let pod = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec});
        self.sh(&format!("kubectl apply -f - <<'END'\n{pod}\nEND")).await;
    }
}

impl Drop for Cluster<'_> {
    fn drop(&mut self) {
        if std::thread::panicking() {
            let _ =
                Command::new("sh").args(["-c", "grep ^E kubelet.log | tail -n 15"]).current_dir(self.folder()).status();
        }
        let _ = killpg(Pid::from_raw(self.script.id() as i32), SIGKILL);
        let _ = self.script.wait();
    }
}

/// A busybox container that runs a script, with the fields of `more`.
pub fn container(name: &str, script: &str, more: Value) -> Value {
    let mut container = json!({"name": name, "image": BUSYBOX, "command": ["sh", "-c", script]});
    container.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
    container
}
