//! The columns that `kubectl get` shows for each kind.

use jiff::Timestamp;
use serde_json::Value;

use super::kinds::Kind;
use super::object::{Json, container_statuses, containers};
use super::selector::Selector;

/// A heading, and how to get its cell from an object.
pub type Column = (&'static str, fn(&Value) -> String);
/// The columns after NAME: the usual ones, and those that `-o wide` adds.
pub type Table = (&'static [Column], &'static [Column]);

const NONE: &str = "<none>";
const AGE: Column = ("AGE", |object| age(&object["metadata"]["creationTimestamp"]));
const SELECTOR: Column = ("SELECTOR", |object| or_none(Selector::of(object).to_string()));
const CONTAINERS: Column = ("CONTAINERS", |object| of_containers(object, "name"));
const IMAGES: Column = ("IMAGES", |object| of_containers(object, "image"));
const ACCESS_MODES: Column = ("ACCESS MODES", access_modes);
const PHASE: Column =
    ("STATUS", |object| if object.is_deleting() { "Terminating".into() } else { object.at("status.phase").plain() });
const STORAGE_CLASS: Column = ("STORAGECLASS", |object| object.at("spec.storageClassName").plain());
const ATTRIBUTES_CLASS: Column =
    ("VOLUMEATTRIBUTESCLASS", |object| or(object.at("spec.volumeAttributesClassName").plain(), "<unset>"));
const VOLUME_MODE: Column = ("VOLUMEMODE", |object| object.at("spec.volumeMode").plain());
const DATA: Column =
    ("DATA", |object| (object["data"].entries().len() + object["binaryData"].entries().len()).to_string());
const READY_REPLICAS: Column =
    ("READY", |object| format!("{}/{}", count(object, "status.readyReplicas"), count(object, "spec.replicas")));

pub fn of(kind: Kind) -> Table {
    match kind {
        Kind::Pod => POD,
        Kind::Service => SERVICE,
        Kind::Deployment => DEPLOYMENT,
        Kind::ReplicaSet => REPLICA_SET,
        Kind::StatefulSet => (&[READY_REPLICAS, AGE], &[CONTAINERS, IMAGES]),
        Kind::DaemonSet => DAEMON_SET,
        Kind::Job => JOB,
        Kind::CronJob => CRON_JOB,
        Kind::Namespace => (&[PHASE, AGE], &[]),
        Kind::ConfigMap => (&[DATA, AGE], &[]),
        Kind::Secret => (&[("TYPE", |secret| secret["type"].plain()), DATA, AGE], &[]),
        Kind::PersistentVolumeClaim => PERSISTENT_VOLUME_CLAIM,
        Kind::PersistentVolume => PERSISTENT_VOLUME,
        Kind::Event => EVENT,
        _ => (&[AGE], &[]),
    }
}

const POD: Table = (
    &[("READY", pod_ready), ("STATUS", pod_status), ("RESTARTS", pod_restarts), AGE],
    &[
        ("IP", |pod| or_none(pod.at("status.podIP").plain())),
        ("NODE", |pod| or_none(pod.at("spec.nodeName").plain())),
        ("NOMINATED NODE", |_| NONE.into()),
        ("READINESS GATES", |_| NONE.into()),
    ],
);

const SERVICE: Table = (
    &[
        ("TYPE", |service| service.at("spec.type").plain()),
        ("CLUSTER-IP", |service| or_none(service.at("spec.clusterIP").plain())),
        ("EXTERNAL-IP", external_addresses),
        ("PORT(S)", service_ports),
        AGE,
    ],
    &[SELECTOR],
);

const DEPLOYMENT: Table = (
    &[
        READY_REPLICAS,
        ("UP-TO-DATE", |it| count(it, "status.updatedReplicas")),
        ("AVAILABLE", |it| count(it, "status.availableReplicas")),
        AGE,
    ],
    &[CONTAINERS, IMAGES, SELECTOR],
);

const REPLICA_SET: Table = (
    &[
        ("DESIRED", |it| count(it, "spec.replicas")),
        ("CURRENT", |it| count(it, "status.replicas")),
        ("READY", |it| count(it, "status.readyReplicas")),
        AGE,
    ],
    &[CONTAINERS, IMAGES, SELECTOR],
);

const DAEMON_SET: Table = (
    &[
        ("DESIRED", |set| count(set, "status.desiredNumberScheduled")),
        ("CURRENT", |set| count(set, "status.currentNumberScheduled")),
        ("READY", |set| count(set, "status.numberReady")),
        ("UP-TO-DATE", |set| count(set, "status.updatedNumberScheduled")),
        ("AVAILABLE", |set| count(set, "status.numberAvailable")),
        ("NODE SELECTOR", |set| or_none(Selector::from_labels(set.at("spec.template.spec.nodeSelector")).to_string())),
        AGE,
    ],
    &[CONTAINERS, IMAGES, SELECTOR],
);

const JOB: Table = (
    &[("STATUS", job_status), ("COMPLETIONS", job_completions), ("DURATION", job_duration), AGE],
    &[CONTAINERS, IMAGES, SELECTOR],
);

const CRON_JOB: Table = (
    &[
        ("SCHEDULE", |cron| cron.at("spec.schedule").plain()),
        ("TIMEZONE", |cron| or_none(cron.at("spec.timeZone").plain())),
        ("SUSPEND", |cron| if cron.at("spec.suspend").flag() { "True" } else { "False" }.into()),
        ("ACTIVE", |cron| cron.at("status.active").items().len().to_string()),
        ("LAST SCHEDULE", |cron| age(cron.at("status.lastScheduleTime"))),
        AGE,
    ],
    &[CONTAINERS, IMAGES, SELECTOR],
);

const PERSISTENT_VOLUME_CLAIM: Table = (
    &[
        PHASE,
        ("VOLUME", |claim| claim.at("spec.volumeName").plain()),
        ("CAPACITY", |claim| claim.at("status.capacity.storage").plain()),
        ACCESS_MODES,
        STORAGE_CLASS,
        ATTRIBUTES_CLASS,
        AGE,
    ],
    &[VOLUME_MODE],
);

const PERSISTENT_VOLUME: Table = (
    &[
        ("CAPACITY", |volume| volume.at("spec.capacity.storage").plain()),
        ACCESS_MODES,
        ("RECLAIM POLICY", |volume| volume.at("spec.persistentVolumeReclaimPolicy").plain()),
        PHASE,
        ("CLAIM", |volume| {
            ["namespace", "name"].map(|part| volume["spec"]["claimRef"][part].text()).join("/").trim_matches('/').into()
        }),
        STORAGE_CLASS,
        ATTRIBUTES_CLASS,
        ("REASON", |_| String::new()),
        AGE,
    ],
    &[VOLUME_MODE],
);

const EVENT: Table = (
    &[
        ("LAST SEEN", |event| age(&event["lastTimestamp"])),
        ("TYPE", |event| event["type"].plain()),
        ("REASON", |event| event["reason"].plain()),
        ("OBJECT", |event| {
            format!(
                "{}/{}",
                event.at("involvedObject.kind").text().to_lowercase(),
                event.at("involvedObject.name").text()
            )
        }),
        ("MESSAGE", |event| event["message"].plain()),
    ],
    &[("FIRST SEEN", |event| age(&event["firstTimestamp"])), ("COUNT", |event| count(event, "count"))],
);

fn or(text: String, otherwise: &str) -> String {
    if text.is_empty() { otherwise.into() } else { text }
}

pub fn or_none(text: String) -> String {
    or(text, NONE)
}

fn count(object: &Value, path: &str) -> String {
    object.at(path).int().to_string()
}

fn of_containers(object: &Value, field: &str) -> String {
    let template = Kind::of(object).template_pointer().and_then(|pointer| object.pointer(pointer)).unwrap_or(object);
    template["spec"]["containers"].items().iter().map(|container| container[field].text()).collect::<Vec<_>>().join(",")
}

/// How long ago a time was.
pub fn age(time: &Value) -> String {
    time.time().map_or(NONE.into(), |time| duration(Timestamp::now().as_second() - time.as_second()))
}

/// Two or three significant figures, as kubectl prints them.
fn duration(seconds: i64) -> String {
    const MINUTE: i64 = 60;
    const HOUR: i64 = 60 * MINUTE;
    const DAY: i64 = 24 * HOUR;
    const YEAR: i64 = 365 * DAY;
    // Below the bound, the larger unit is shown, and the smaller if there is one and it is not zero.
    let forms = [
        (2 * MINUTE, (1, "s"), None),
        (10 * MINUTE, (MINUTE, "m"), Some((1, "s"))),
        (3 * HOUR, (MINUTE, "m"), None),
        (8 * HOUR, (HOUR, "h"), Some((MINUTE, "m"))),
        (2 * DAY, (HOUR, "h"), None),
        (8 * DAY, (DAY, "d"), Some((HOUR, "h"))),
        (2 * YEAR, (DAY, "d"), None),
        (8 * YEAR, (YEAR, "y"), Some((DAY, "d"))),
    ];
    let seconds = seconds.max(0);
    let (_, (size, unit), smaller) = forms.into_iter().find(|form| seconds < form.0).unwrap_or((0, (YEAR, "y"), None));
    let rest = smaller.map(|(small, unit)| (seconds % size / small, unit)).filter(|(amount, _)| *amount > 0);
    format!("{}{unit}{}", seconds / size, rest.map(|(amount, unit)| format!("{amount}{unit}")).unwrap_or_default())
}

/// The statuses of the containers that are meant to last: sidecars and the ordinary ones.
fn lasting(pod: &Value) -> impl Iterator<Item = &Value> {
    let inits = pod["spec"]["initContainers"].items().len();
    let statuses = container_statuses(pod).chain(std::iter::repeat(&Value::Null));
    let pairs = containers(&pod["spec"]).zip(statuses).enumerate();
    pairs
        .filter(move |(index, (spec, _))| *index >= inits || spec["restartPolicy"].is_set())
        .map(|(_, (_, status))| status)
}

fn pod_ready(pod: &Value) -> String {
    format!("{}/{}", lasting(pod).filter(|status| status["ready"].flag()).count(), lasting(pod).count())
}

fn pod_restarts(pod: &Value) -> String {
    let counted: Vec<&Value> =
        if pod.has_condition("Initialized") { lasting(pod).collect() } else { container_statuses(pod).collect() };
    let restarts: i64 = counted.iter().map(|status| status["restartCount"].int()).sum();
    match counted.iter().map(|status| &status["lastState"]["terminated"]["finishedAt"]).max_by_key(|time| time.text()) {
        Some(last) if restarts > 0 && last.is_set() => format!("{restarts} ({} ago)", age(last)),
        _ => restarts.to_string(),
    }
}

fn reason(status: &Value) -> &str {
    status["state"]["waiting"].or(&status["state"]["terminated"])["reason"].text()
}

pub fn pod_status(pod: &Value) -> String {
    let (status, inits) = (&pod["status"], pod["spec"]["initContainers"].items());
    if pod.is_deleting() && !pod.is_finished() {
        return "Terminating".into();
    }
    let is_done = |(spec, status): (&Value, &Value)| {
        status["state"]["terminated"]["exitCode"] == 0 || (spec["restartPolicy"].is_set() && status["started"].flag())
    };
    let behind = inits.iter().zip(status["initContainerStatuses"].items()).position(|pair| !is_done(pair));
    if let Some(index) = behind.filter(|_| !pod.has_condition("Initialized")) {
        return match reason(&status["initContainerStatuses"][index]) {
            "" | "PodInitializing" => format!("Init:{index}/{}", inits.len()),
            reason => format!("Init:{reason}"),
        };
    }
    let statuses = status["containerStatuses"].items();
    let mut reasons = statuses.iter().map(reason).filter(|reason| !reason.is_empty());
    match reasons.next() {
        Some("Completed") if pod.has_condition("Ready") => "Running",
        Some("Completed") => match reasons.find(|reason| *reason != "Completed") {
            Some(worse) => worse,
            None if statuses.iter().any(|status| status["ready"].flag()) => "NotReady",
            None => "Completed",
        },
        Some(reason) => reason,
        None => status["reason"].or(&status["phase"]).text(),
    }
    .into()
}

fn external_addresses(service: &Value) -> String {
    let spec = &service["spec"];
    let balanced = service.at("status.loadBalancer.ingress").items().iter().map(|ingress| ingress["ip"].plain());
    let addresses = balanced.chain(spec["externalIPs"].texts()).collect::<Vec<_>>().join(",");
    match spec["type"].text() {
        "ExternalName" => spec["externalName"].plain(),
        "LoadBalancer" => or(addresses, "<pending>"),
        _ => or_none(addresses),
    }
}

pub fn service_ports(service: &Value) -> String {
    let port = |port: &Value| match port["nodePort"].as_i64() {
        Some(node_port) => format!("{}:{node_port}/{}", port["port"], port["protocol"].text()),
        None => format!("{}/{}", port["port"], port["protocol"].text()),
    };
    or_none(service["spec"]["ports"].items().iter().map(port).collect::<Vec<_>>().join(","))
}

fn access_modes(object: &Value) -> String {
    let short =
        [("ReadWriteOnce", "RWO"), ("ReadOnlyMany", "ROX"), ("ReadWriteMany", "RWX"), ("ReadWriteOncePod", "RWOP")];
    let modes = object[if object["kind"] == "PersistentVolume" { "spec" } else { "status" }]["accessModes"].items();
    short
        .iter()
        .filter(|(long, _)| modes.iter().any(|mode| mode == long))
        .map(|(_, short)| *short)
        .collect::<Vec<_>>()
        .join(",")
}

fn job_status(job: &Value) -> String {
    let states = ["Complete", "Failed", "Suspended", "FailureTarget", "SuccessCriteriaMet"];
    states.into_iter().find(|state| job.has_condition(state)).unwrap_or("Running").into()
}

fn job_completions(job: &Value) -> String {
    match (count(job, "status.succeeded"), job.at("spec.completions").as_i64(), job.at("spec.parallelism").int()) {
        (done, None, parallel @ 2..) => format!("{done}/1 of {parallel}"),
        (done, wanted, _) => format!("{done}/{}", wanted.unwrap_or(1)),
    }
}

fn job_duration(job: &Value) -> String {
    let end = job.at("status.completionTime").time().unwrap_or_else(Timestamp::now);
    job.at("status.startTime").time().map(|start| duration(end.as_second() - start.as_second())).unwrap_or_default()
}
