//! The rules that relate one field of an object to another, or to the object's earlier version.

use base64::prelude::*;
use serde_json::Value;

use super::{Findings, names, pod_rules};
use crate::standalone::kinds::{Kind, Support};
use crate::standalone::object::{Json, items_mut, take};
use crate::standalone::schedule::Schedule;
use crate::standalone::selector::Selector;

const MAX_DATA: usize = 1 << 20;
const MAX_OBJECT: usize = 3 << 20;

/// Checks an object that has passed the schema and has its defaults.
pub fn check(kind: Kind, object: &Value, findings: &mut Findings) {
    check_name(kind, object.name(), findings);
    findings.require(object.to_string().len() <= MAX_OBJECT, "", "larger than the limit of 3 MiB");
    if let Some(pointer) = kind.template_pointer() {
        let mut template = object.pointer(pointer).cloned().unwrap_or_default();
        add_claim_volumes(&mut template, &object["spec"]["volumeClaimTemplates"]);
        pod_rules::check(&template, &pointer.trim_start_matches('/').replace('/', "."), findings);
    }
    let spec = &object["spec"];
    match kind {
        Kind::ReplicaSet | Kind::Deployment | Kind::StatefulSet | Kind::DaemonSet => check_workload(spec, findings),
        Kind::Job => check_job(spec, "spec", findings),
        Kind::CronJob => {
            check_job(&spec["jobTemplate"]["spec"], "spec.jobTemplate.spec", findings);
            if let Err((field, problem)) = Schedule::of(spec) {
                findings.error(format!("spec.{field}"), problem);
            }
        }
        Kind::Service => check_service(spec, findings),
        Kind::ConfigMap | Kind::Secret => check_data(object, findings),
        Kind::PersistentVolume if spec["persistentVolumeReclaimPolicy"] != "Retain" => {
            findings.warn(
                "spec.persistentVolumeReclaimPolicy",
                "has no effect: hull never empties a folder that it did not make",
            );
        }
        _ if kind.facts().support == Support::Inert => findings.warn("", "stored, but has no effect on one machine"),
        _ => {}
    }
}

/// A StatefulSet's containers may mount its claim templates.
fn add_claim_volumes(template: &mut Value, claims: &Value) {
    let claims = claims.items().iter().map(|claim| serde_json::json!({"name": claim.name()}));
    template["spec"]["volumes"] = template["spec"]["volumes"].items().iter().cloned().chain(claims).collect();
}

fn check_name(kind: Kind, name: &str, findings: &mut Findings) {
    let longer_than = |limit: usize| (name.len() > limit).then(|| format!("must be at most {limit} characters"));
    let problem = match kind {
        Kind::Namespace | Kind::Service | Kind::StatefulSet => names::label(name),
        Kind::Job => names::subdomain(name).or(longer_than(63)),
        Kind::CronJob => names::subdomain(name).or(longer_than(52)),
        Kind::Role | Kind::RoleBinding | Kind::ClusterRole | Kind::ClusterRoleBinding => names::word(name),
        _ => names::subdomain(name),
    };
    problem.into_iter().for_each(|problem| findings.error("metadata.name", problem));
}

fn check_selector(spec: &Value, path: &str, findings: &mut Findings) {
    let (selector, path) = (Selector::from_spec(&spec["selector"]), format!("{path}.selector"));
    findings.require(!selector.is_empty(), &path, "must not be empty");
    findings.require(selector.matches(spec["template"].labels()), &path, "does not match the template's labels");
    for (index, expression) in spec["selector"]["matchExpressions"].items().iter().enumerate() {
        let consistent = expression["operator"].text().ends_with("In") == expression["values"].is_set();
        findings.require(
            consistent,
            format!("{path}.matchExpressions[{index}]"),
            "values go with In and NotIn, and only with them",
        );
    }
}

fn check_workload(spec: &Value, findings: &mut Findings) {
    check_selector(spec, "spec", findings);
    let pod = &spec["template"]["spec"];
    findings.require(
        pod["restartPolicy"] == "Always",
        "spec.template.spec.restartPolicy",
        "must be Always; for work that ends, use a Job",
    );
    findings.require(
        pod["activeDeadlineSeconds"].is_null(),
        "spec.template.spec.activeDeadlineSeconds",
        "is only for pods and Jobs",
    );
    for field in ["strategy", "updateStrategy"] {
        let (rolling, path) = (&spec[field]["rollingUpdate"], format!("spec.{field}.rollingUpdate"));
        findings.require(
            rolling.is_null() || spec[field]["type"] == "RollingUpdate",
            &path,
            "goes only with type RollingUpdate",
        );
        let stuck = ["maxSurge", "maxUnavailable"].iter().all(|bound| rolling[bound] == 0 || rolling[bound] == "0%");
        findings.require(!stuck, &path, "maxSurge and maxUnavailable cannot both be zero");
    }
    let in_time =
        spec["progressDeadlineSeconds"].as_i64().is_none_or(|deadline| deadline > spec["minReadySeconds"].int());
    findings.require(in_time, "spec.progressDeadlineSeconds", "must be greater than minReadySeconds");
    for (index, claim) in spec["volumeClaimTemplates"].items().iter().enumerate() {
        let path = format!("spec.volumeClaimTemplates[{index}].metadata.name");
        names::label(claim.name()).into_iter().for_each(|problem| findings.error(&path, problem));
    }
}

fn check_job(spec: &Value, path: &str, findings: &mut Findings) {
    if spec["manualSelector"].flag() {
        check_selector(spec, path, findings);
    }
    let mut require = |holds: bool, field: &str, rule: &str| findings.require(holds, format!("{path}.{field}"), rule);
    let restarts = spec["template"]["spec"]["restartPolicy"].text();
    require(restarts != "Always", "template.spec.restartPolicy", "must be OnFailure or Never");
    require(
        spec["podFailurePolicy"].is_null() || restarts == "Never",
        "podFailurePolicy",
        "needs restartPolicy: Never",
    );
    let counted = spec["completions"].is_set() || spec["parallelism"].is_null();
    require(spec["completionMode"] != "Indexed" || counted, "completions", "required when completionMode is Indexed");
}

fn check_service(spec: &Value, findings: &mut Findings) {
    let (is_alias, headless, ports) =
        (spec["type"] == "ExternalName", spec["clusterIP"] == "None", spec["ports"].items());
    let on_host = spec["type"] == "NodePort" || spec["type"] == "LoadBalancer";
    findings.require(!is_alias || spec["externalName"].is_set(), "spec.externalName", "required for type ExternalName");
    findings.require(is_alias || headless || !ports.is_empty(), "spec.ports", "required");
    findings.require(!(headless && on_host), "spec.clusterIP", "cannot be None for this type");
    if !is_alias && spec["selector"].is_null() {
        findings.warn("spec", "without a selector it has no endpoints");
    }
    for (index, port) in ports.iter().enumerate() {
        let mut require = |holds: bool, field: &str, rule: &str| {
            findings.require(holds, format!("spec.ports[{index}].{field}"), rule)
        };
        require(ports.len() == 1 || port["name"].is_set(), "name", "required when there are several ports");
        for field in ["port", "nodePort"] {
            let twin = |other: &Value| other[field] == port[field] && other["protocol"] == port["protocol"];
            require(port[field].is_null() || !ports[..index].iter().any(twin), field, "is used twice");
        }
        require(on_host || port["nodePort"].is_null(), "nodePort", "needs type NodePort or LoadBalancer");
        require(
            port["nodePort"].as_i64().is_none_or(|port| (30000..=32767).contains(&port)),
            "nodePort",
            "must be from 30000 to 32767",
        );
    }
}

fn check_data(object: &Value, findings: &mut Findings) {
    let (data, binary) = (object["data"].entries(), object["binaryData"].entries());
    let size = |values: &serde_json::Map<_, Value>| values.values().map(|value| value.text().len()).sum::<usize>();
    let total = if object["kind"] == "Secret" { size(data) / 4 * 3 } else { size(data) + size(binary) / 4 * 3 };
    findings.require(total <= MAX_DATA + 2, "data", "larger than the limit of 1 MiB");
    for key in binary.keys().filter(|key| data.contains_key(*key)) {
        findings.error(format!("binaryData.{key}"), "is also a key of data");
    }
    let needed: &[&str] = match object["type"].text() {
        "kubernetes.io/dockerconfigjson" => &[".dockerconfigjson"],
        "kubernetes.io/dockercfg" => &[".dockercfg"],
        "kubernetes.io/tls" => &["tls.crt", "tls.key"],
        "kubernetes.io/ssh-auth" => &["ssh-privatekey"],
        _ => &[],
    };
    for key in needed {
        findings.require(data.contains_key(*key), format!("data.{key}"), "required for this type of Secret");
        let content = data.get(*key).and_then(|text| BASE64_STANDARD.decode(text.text()).ok());
        let is_json = content.is_none_or(|content| serde_json::from_slice::<Value>(&content).is_ok());
        findings.require(is_json || !key.starts_with(".docker"), format!("data.{key}"), "is not JSON");
    }
}

/// Checks that `new` changes nothing that is fixed once an object exists.
pub fn check_update(kind: Kind, old: &Value, new: &Value, findings: &mut Findings) {
    let sealed = old["immutable"].flag();
    let fixed = match kind {
        Kind::ConfigMap if sealed => "data binaryData immutable",
        Kind::Secret if sealed => "data immutable type",
        Kind::Secret => "type",
        Kind::ReplicaSet | Kind::Deployment | Kind::DaemonSet => "spec.selector",
        Kind::StatefulSet => "spec.selector spec.serviceName spec.podManagementPolicy spec.volumeClaimTemplates",
        Kind::Job => "spec.selector spec.template spec.completions spec.completionMode spec.podFailurePolicy",
        Kind::PersistentVolumeClaim => "spec.accessModes spec.storageClassName spec.volumeName spec.selector",
        Kind::PersistentVolume => "spec.hostPath spec.local",
        _ => "",
    };
    for path in fixed.split_whitespace() {
        findings.require(old.at(path) == new.at(path), path, "field is immutable");
    }
    if kind == Kind::Pod {
        let [old, new] = [old, new].map(fixed_part_of_pod);
        let changed = old.entries().keys().chain(new.entries().keys()).find(|key| old[key] != new[key]);
        let rule = "a pod's spec cannot change, apart from images and activeDeadlineSeconds; delete the pod first";
        changed.into_iter().for_each(|key| findings.error(format!("spec.{key}"), rule));
    }
}

fn fixed_part_of_pod(pod: &Value) -> Value {
    let mut spec = pod["spec"].clone();
    take(&mut spec, "activeDeadlineSeconds");
    take(&mut spec, "tolerations");
    for list in ["/initContainers", "/containers"] {
        for container in items_mut(&mut spec, list) {
            take(container, "image");
            take(container, "imagePullPolicy");
        }
    }
    spec
}
