//! Manifests on one machine, driven through the `hull` command.

mod isolation;
mod network;
mod reset;
mod run;
mod volumes;

/// Nothing in these depends on the kernel's version or on the cgroup driver.
#[path = "."]
mod heavy {
    mod docs;
    mod examples;
    mod input;
    mod jobs;
    mod leftovers;
    mod newcomer;
    mod pods;
    mod probes;
    mod recovery;
    mod services;
    mod static_pods;
    mod verbs;
    mod workloads;
}

use std::fs;
use std::io::Write;
use std::path::PathBuf;
use std::process::{Child, Command, Stdio};

use hull::proto::v1;
use hull::standalone::object::Json;
use serde_json::Value;

use crate::support::*;

const HULL: &str = env!("CARGO_BIN_EXE_hull");
/// A main process that stops as soon as it is asked to.
const IDLE: &str = "trap exit TERM; sleep 9999 & wait";

/// Like `on_node`, but deletes all objects before the leak check, which it extends to their files and rules.
fn standalone(test: impl AsyncFnOnce(&Node)) {
    on_node(async |node| {
        test(node).await;
        hull("delete all,pvc --all -A --now");
        until("no pod or claim is left", async || hull("get pods,pvc -A -o name").is_empty()).await;
        until("their folders go", async || sh("find /var/lib/hull/standalone -mindepth 2").is_empty()).await;
        assert!(!sh("nft list ruleset").contains("dnat to"));
    });
}

/// Runs `hull` with arguments as a shell would read them. It must succeed.
#[track_caller]
fn hull(arguments: &str) -> String {
    sh(&format!("{HULL} {arguments}"))
}

/// The exit code, standard output and standard error of `hull`, given this input.
fn attempt(arguments: &str, input: impl AsRef<[u8]>) -> (i32, String, String) {
    let mut command = Command::new("bash");
    command
        .args(["-c", &format!("exec {HULL} {arguments}")])
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .stderr(Stdio::piped());
    let mut child = command.spawn().unwrap();
    let (mut stdin, input) = (child.stdin.take().unwrap(), input.as_ref().to_vec());
    // A command may end without reading all its input.
    std::thread::spawn(move || stdin.write_all(&input));
    let output = child.wait_with_output().unwrap();
    let [stdout, stderr] =
        [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).trim_end().to_owned());
    (output.status.code().unwrap(), stdout, stderr)
}

/// The message of a command that must exit with 1.
#[track_caller]
fn fails(arguments: &str, input: impl AsRef<[u8]>) -> String {
    let (code, stdout, stderr) = attempt(arguments, input);
    assert_eq!(code, 1, "{arguments}: {stdout}{stderr}");
    stderr
}

#[track_caller]
fn apply(manifest: impl AsRef<[u8]>) -> String {
    let (code, stdout, stderr) = attempt("apply -f -", manifest);
    assert_eq!(code, 0, "{stderr}");
    stdout
}

#[track_caller]
fn get(what: &str) -> Value {
    serde_json::from_str(&hull(&format!("get {what} -o json"))).unwrap()
}

#[track_caller]
fn list(what: &str) -> Vec<Value> {
    get(what)["items"].items().to_vec()
}

/// The object, once a JSONPath in it has this value.
#[track_caller]
fn once(what: &str, path: &str, value: &str) -> Value {
    let (code, _, stderr) =
        attempt(&format!("wait {what} '--for=jsonpath={{{path}}}={value}' --timeout={}s", PATIENCE.as_secs()), "");
    assert_eq!(code, 0, "{stderr}\n{}", hull(&format!("describe {what}")));
    get(what)
}

#[track_caller]
fn ready(pod: &str) -> Value {
    hull(&format!("wait pod/{pod} --for=create --timeout={}s", PATIENCE.as_secs()));
    once(&format!("pod/{pod}"), r#".status.conditions[?(@.type=="Ready")].status"#, "True")
}

#[track_caller]
fn all_ready(pods: &[&str]) {
    for pod in pods {
        ready(pod);
    }
}

#[track_caller]
fn rolled_out(workload: &str) {
    hull(&format!("rollout status {workload} --timeout={}s", PATIENCE.as_secs()));
}

#[track_caller]
fn exec(pod: &str, script: &str) -> String {
    succeeded(Command::new(HULL).args(["exec", "-q", pod, "--", "sh", "-ec", script]))
}

/// A busybox container that runs a script, with more fields in YAML's flow style.
fn container(name: &str, script: &str, more: &str) -> String {
    format!("{{name: {name}, image: '{BUSYBOX}', command: [sh, -c, {}], {more}}}", Value::from(script))
}

/// A pod of one container named `app`; `spec` and `more` are its own and the container's further fields.
fn pod(name: &str, spec: &str, script: &str, more: &str) -> String {
    let app = container("app", script, more);
    format!(
        "---\n{{apiVersion: v1, kind: Pod, metadata: {{name: {name}, labels: {{app: {name}}}}}, spec: {{containers: [{app}], {spec}}}}}\n"
    )
}

/// A Deployment, ReplicaSet, StatefulSet or DaemonSet with one container.
fn workload(kind: &str, name: &str, spec: &str, container: &str) -> String {
    let template = format!("{{metadata: {{labels: {{app: {name}}}}}, spec: {{containers: [{container}]}}}}");
    format!(
        "---\n{{apiVersion: apps/v1, kind: {kind}, metadata: {{name: {name}}}, spec: {{selector: {{matchLabels: {{app: {name}}}}}, template: {template}, {spec}}}}}\n"
    )
}

/// An object of the core group.
fn object(kind: &str, name: &str, fields: &str) -> String {
    format!("---\n{{apiVersion: v1, kind: {kind}, metadata: {{name: {name}}}, {fields}}}\n")
}

fn app_status(pod: &Value) -> &Value {
    &pod["status"]["containerStatuses"][0]
}

fn container_id(pod: &Value) -> String {
    app_status(pod)["containerID"].text().trim_start_matches("hull://").into()
}

fn uids(what: &str) -> Vec<String> {
    list(what).iter().map(|object| object.uid().to_owned()).collect()
}

/// The body of a page, if it can be fetched.
fn fetch(url: &str) -> Option<String> {
    let output = Command::new("curl").args(["-sf", "-m5", url]).output().unwrap();
    output.status.success().then(|| String::from_utf8_lossy(&output.stdout).trim_end().into())
}

/// A command that runs beside the test, with both its streams in one file. It is killed when dropped.
struct Background {
    child: Child,
    log: PathBuf,
}

impl Background {
    fn start(node: &Node, script: &str) -> Self {
        let (file, log) = tempfile::NamedTempFile::new_in(&node.scratch).unwrap().keep().unwrap();
        let mut command = Command::new("bash");
        command
            .args(["-c", &format!("exec {script}")])
            .stdin(Stdio::null())
            .stdout(file.try_clone().unwrap())
            .stderr(file);
        Self { child: command.spawn().unwrap(), log }
    }

    fn hull(node: &Node, arguments: &str) -> Self {
        Self::start(node, &format!("{HULL} {arguments}"))
    }

    fn output(&self) -> String {
        String::from_utf8_lossy(&fs::read(&self.log).unwrap()).into()
    }

    async fn says(&mut self, text: &str) {
        until(&format!("it prints {text:?}"), async || {
            self.child.try_wait().unwrap().is_some() || self.output().contains(text)
        })
        .await;
        assert_contains(&self.output(), text);
    }

    fn interrupt(&self) {
        sh(&format!("kill -INT {}", self.child.id()));
    }

    async fn code(&mut self) -> i32 {
        eventually("it ends", async || self.child.try_wait().unwrap()).await.code().unwrap()
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = self.child.kill().and_then(|()| self.child.wait());
    }
}

/// Writes a file for a command to read.
fn file(node: &Node, name: &str, content: impl AsRef<[u8]>) -> String {
    let path = node.scratch.join(name);
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(&path, content).unwrap();
    path.display().to_string()
}

async fn reboot(node: &Node) {
    power_off(node).await;
    node.start_daemon().await;
}

/// Does to pods what a power cut does: the daemon and the shims die, and the bridge and its rules go.
async fn power_off(node: &Node) {
    let mut shims = Vec::new();
    for sandbox in
        node.sandboxes().await.into_iter().filter(|sandbox| sandbox.state() == v1::PodSandboxState::SandboxReady)
    {
        let request = v1::PodSandboxStatusRequest { pod_sandbox_id: sandbox.id, verbose: true };
        let info: Value =
            serde_json::from_str(&node.cri().pod_sandbox_status(request).await.unwrap().into_inner().info["info"])
                .unwrap();
        shims.push(info["shimPid"].to_string());
    }
    node.kill_daemon();
    sh(&format!("kill -9 {}; ip link delete hull0; nft flush ruleset", shims.join(" ")));
}
