//! The defaults that depend on other fields. The fixed ones are in `schema.txt`.

use base64::prelude::*;
use serde_json::{Value, json};

use crate::standalone::kinds::Kind;
use crate::standalone::node;
use crate::standalone::object::{Json, items_mut, take};

/// Fills in an object that has passed the schema.
pub fn fill(kind: Kind, object: &mut Value) {
    if let Some(template) = kind.template_pointer().and_then(|pointer| object.pointer_mut(pointer)) {
        fill_template(&mut template["spec"]);
    }
    match kind {
        Kind::Pod => fill_pod(&mut object["spec"]),
        Kind::Deployment => {
            fill_strategy(&mut object["spec"]["strategy"], json!({"maxSurge": "25%", "maxUnavailable": "25%"}))
        }
        Kind::DaemonSet => {
            fill_strategy(&mut object["spec"]["updateStrategy"], json!({"maxSurge": 0, "maxUnavailable": 1}))
        }
        Kind::StatefulSet => fill_strategy(&mut object["spec"]["updateStrategy"], json!({"partition": 0})),
        Kind::Job => fill_job(&mut object["spec"]),
        Kind::Namespace => object["metadata"]["labels"]["kubernetes.io/metadata.name"] = object.name().into(),
        Kind::Service => {
            items_mut(object, "/spec/ports")
                .iter_mut()
                .for_each(|port| set_default(port, "targetPort", port["port"].clone()));
        }
        _ => {}
    }
}

/// Moves a Secret's `stringData` into `data`, over what is there. Whatever has the wrong shape is
/// left for the schema to name.
pub fn fold_string_data(secret: &mut Value) {
    let is_texts =
        |map: &Value| map.is_object() && map.entries().values().all(|value| value.is_string() || value.is_null());
    if is_texts(&secret["stringData"]) && (secret["data"].is_null() || secret["data"].is_object()) {
        for (key, text) in take(secret, "stringData").entries() {
            secret["data"][key] = BASE64_STANDARD.encode(text.text()).into();
        }
    }
}

fn set_default(map: &mut Value, key: &str, default: Value) {
    if map[key].is_null() {
        map[key] = default;
    }
}

fn pull_policy(image: &str) -> Value {
    let (name, digest) = image.split_once('@').unwrap_or((image, ""));
    let tag = name.rsplit('/').next().and_then(|last| last.split_once(':')).map(|(_, tag)| tag);
    let floats = tag == Some("latest") || (tag.is_none() && digest.is_empty());
    if floats { "Always" } else { "IfNotPresent" }.into()
}

fn fill_template(spec: &mut Value) {
    for list in ["/initContainers", "/containers"] {
        for container in items_mut(spec, list) {
            set_default(container, "imagePullPolicy", pull_policy(container["image"].text()));
        }
    }
    for image in items_mut(spec, "/volumes").iter_mut().filter_map(|volume| volume.get_mut("image")) {
        set_default(image, "pullPolicy", pull_policy(image["reference"].text()));
    }
}

/// These apply to pods, but not to templates.
pub fn fill_pod(spec: &mut Value) {
    set_default(spec, "enableServiceLinks", true.into());
    if node::suits(spec) {
        set_default(spec, "nodeName", node::NAME.as_str().into());
    }
    let host_network = spec["hostNetwork"].flag();
    for list in ["/initContainers", "/containers"] {
        for container in items_mut(spec, list) {
            for (resource, limit) in container["resources"]["limits"].entries().clone() {
                set_default(&mut container["resources"]["requests"], &resource, limit);
            }
            for port in items_mut(container, "/ports").iter_mut().filter(|_| host_network) {
                set_default(port, "hostPort", port["containerPort"].clone());
            }
        }
    }
}

fn fill_strategy(strategy: &mut Value, rolling: Value) {
    if strategy["type"] == "RollingUpdate" {
        rolling
            .entries()
            .iter()
            .for_each(|(key, default)| set_default(&mut strategy["rollingUpdate"], key, default.clone()));
    }
}

/// These apply to Jobs, but not to a CronJob's template.
pub fn fill_job(spec: &mut Value) {
    if spec["parallelism"].is_null() {
        set_default(spec, "completions", 1.into());
    }
    let fixed = json!({"parallelism": 1, "completionMode": "NonIndexed", "backoffLimit": 6, "suspend": false});
    fixed.entries().iter().for_each(|(key, default)| set_default(spec, key, default.clone()));
    let replace_when = if spec["podFailurePolicy"].is_set() { "Failed" } else { "TerminatingOrFailed" };
    set_default(spec, "podReplacementPolicy", replace_when.into());
}
