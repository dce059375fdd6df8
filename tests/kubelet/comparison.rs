//! The same manifests on a real Kubernetes and on standalone hull must give the same results.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use hull::standalone::columns::pod_status;
use hull::standalone::object::{Json, container_statuses};
use serde_json::{Value, json};

use crate::cluster::{Cluster, on_cluster};
use crate::support::*;

/// The files of `tests/compared`. Each goes into a namespace of its name.
const FILES: [&str; 3] = ["workloads", "lifecycle", "contents"];
const KINDS: &str = "pods,svc,deploy,rs,sts,ds,jobs,cronjobs,pvc,pv,cm,secrets";
const HULL: &str = env!("CARGO_BIN_EXE_hull");
/// Other parts of an object that must be the same wherever it has them.
const FIELDS: &str = "data binaryData type status.phase status.reason status.qosClass status.replicas status.readyReplicas \
                      status.availableReplicas status.updatedReplicas status.numberReady status.desiredNumberScheduled status.succeeded \
                      status.failed status.completedIndexes status.capacity status.accessModes";

/// Objects by case. A case is one object, or those that one template made.
type Cases = BTreeMap<String, Vec<Value>>;

async fn cases(cluster: &Cluster<'_>, program: &str) -> Cases {
    let listed: Value = serde_json::from_str(&cluster.sh(&format!("{program} get {KINDS} -A -o json")).await).unwrap();
    let is_ours = |object: &&Value| {
        (FILES.contains(&object.namespace()) || object["kind"] == "PersistentVolume")
            && object.name() != "kube-root-ca.crt"
    };
    let mut cases = Cases::new();
    for object in listed["items"].items().iter().filter(is_ours) {
        let name = object.labels()["case"].as_str().unwrap_or(object.name());
        cases.entry(format!("{}/{name}", object["kind"].text())).or_default().push(object.clone());
    }
    cases
}

fn has_settled(object: &Value) -> bool {
    match object["kind"].text() {
        "Pod" if object.annotation("settles").is_empty() => object.is_finished(),
        "Pod" => pod_status(object) == object.annotation("settles") && object["status"]["conditions"].is_set(),
        "Job" => object.is_finished() || object.has_condition("Suspended") || object.controller().is_set(),
        "Deployment" => {
            object.condition("Progressing").is_set() && object.condition("Progressing")["reason"] != "ReplicaSetUpdated"
        }
        "CronJob" => object["status"]["active"].is_set(),
        _ => true,
    }
}

fn summary(object: &Value) -> Value {
    // How often a crashing container has restarted depends on when one looks.
    let most_restarts = if object.annotation("settles") == "CrashLoopBackOff" { 1 } else { i64::MAX };
    let ending = |state: &Value| {
        let message = state["terminated"].get("message").filter(|_| state["terminated"]["reason"] != "StartError");
        json!([state["terminated"]["reason"], state["terminated"]["exitCode"], message])
    };
    let container = |status: &Value| {
        json!({
            "name": status["name"], "ready": status["ready"], "restarts": status["restartCount"].int().min(most_restarts),
            "waiting": status["state"]["waiting"]["reason"], "ended": ending(&status["state"]),
            // A kubelet forgets the earlier run of a container that has ended, once it collects it.
            "before": status["state"]["terminated"].is_null().then(|| ending(&status["lastState"])),
        })
    };
    let condition = |condition: &Value| {
        (condition["type"].plain(), format!("{} {}", condition["status"].text(), condition["reason"].text()))
    };
    let fields = FIELDS.split_whitespace().filter(|path| object.at(path).is_set()).map(|path| (path, object.at(path)));
    json!({
        "fields": fields.collect::<BTreeMap<_, _>>(),
        "labels": object.labels().entries().keys().collect::<Vec<_>>(),
        "owner": object.controller()["kind"],
        "conditions": object["status"]["conditions"].items().iter().map(condition).collect::<BTreeMap<_, _>>(),
        "containers": container_statuses(object).map(container).collect::<Vec<_>>(),
    })
}

/// The first path at which `ours` has something that `theirs` has not. Kubernetes adds more of its own.
fn excess(ours: &Value, theirs: &Value) -> Option<String> {
    let generated = [
        "clusterIP",
        "clusterIPs",
        "uid",
        "controller-uid",
        "batch.kubernetes.io/controller-uid",
        "pod-template-hash",
        "job-name",
        "batch.kubernetes.io/job-name",
    ];
    match ours {
        Value::Object(fields) => {
            let mut compared = fields.iter().filter(|(key, _)| !generated.contains(&key.as_str()));
            compared.find_map(|(key, value)| Some(format!(".{key}{}", excess(value, &theirs[key])?)))
        }
        Value::Array(items) => items
            .iter()
            .enumerate()
            .find_map(|(index, item)| Some(format!("[{index}]{}", excess(item, &theirs[index])?))),
        _ => (ours != theirs).then(|| format!(": {ours} here, {theirs} in Kubernetes")),
    }
}

/// How a case differs, if it does.
fn difference(ours: &[Value], theirs: &[Value]) -> Option<String> {
    let [our_summaries, their_summaries] = [ours, theirs].map(|objects| objects.iter().map(summary).collect::<Value>());
    if our_summaries != their_summaries || !ours.iter().chain(theirs).all(has_settled) {
        return Some(format!("\n  hull:       {our_summaries}\n  Kubernetes: {their_summaries}"));
    }
    ours.iter()
        .zip(theirs)
        .find_map(|(ours, theirs)| excess(&ours["spec"], &theirs["spec"]))
        .map(|path| format!("spec{path}"))
}

/// What the pods printed, with the addresses that each system chose masked.
async fn output(cluster: &Cluster<'_>, program: &str, pods: &[Value]) -> String {
    let mask = r"sed -E 's/\b10\.[0-9]+\.[0-9]+\.[0-9]+/ADDRESS/g'";
    let logs = pods.iter().map(|pod| format!("{program} logs -n {} {} -c app | {mask}\n", pod.namespace(), pod.name()));
    cluster.sh(&logs.collect::<String>()).await
}

#[test]
fn standalone_hull_agrees_with_kubernetes() {
    on_cluster("", async |cluster| {
        for name in FILES {
            cluster.sh(&format!("kubectl create ns {name}; {HULL} create ns {name}")).await;
            cluster.await_output(&format!("kubectl get sa -n {name}"), "default").await;
            let file = repository().join(format!("tests/compared/{name}.yaml"));
            cluster
                .sh(&format!("for program in kubectl {HULL}; do $program apply -n {name} -f {}; done", file.display()))
                .await;
        }
        // A case counts once it has agreed in its settled state; some states come and go.
        let (mut agreed, started) = (BTreeMap::new(), Instant::now());
        let mut problems = loop {
            let (mut ours, mut theirs) = (cases(cluster, HULL).await, cases(cluster, "kubectl").await);
            let names: std::collections::BTreeSet<String> =
                ours.keys().chain(theirs.keys()).filter(|name| !agreed.contains_key(*name)).cloned().collect();
            let mut problems = Vec::new();
            for name in names {
                let pair = [&mut ours, &mut theirs].map(|cases| cases.remove(&name).unwrap_or_default());
                match difference(&pair[0], &pair[1]) {
                    Some(problem) => problems.push(format!("{name}: {problem}")),
                    None => drop(agreed.insert(name, pair)),
                }
            }
            if problems.is_empty() || started.elapsed() > 2 * PATIENCE {
                break problems;
            }
            tokio::time::sleep(Duration::from_secs(2)).await;
        };
        let pods: Vec<_> = agreed.iter().filter(|(name, _)| name.starts_with("Pod/")).collect();
        let has_log = |pod: &Value| {
            container_statuses(pod).any(|status| status["name"] == "app" && status["state"]["waiting"].is_null())
        };
        for (name, [ours, theirs]) in pods.iter().filter(|(_, [ours, _])| has_log(&ours[0])) {
            let (ours, theirs) = (output(cluster, HULL, ours).await, output(cluster, "kubectl", theirs).await);
            problems.extend(
                (ours != theirs).then(|| format!("{name} printed\n--- hull\n{ours}\n--- Kubernetes\n{theirs}")),
            );
        }
        assert!(problems.is_empty(), "{}", problems.join("\n"));
        println!("{} cases agree, {} of them pods", agreed.len(), pods.len());
        assert!(pods.len() >= 50);
        cluster.sh(&format!("{HULL} delete all --all -A --now --cascade=foreground")).await;
    });
}
