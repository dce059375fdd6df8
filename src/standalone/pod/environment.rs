//! What a container is told: its variables, and the downward API.

use std::collections::BTreeMap;

use base64::prelude::*;
use serde_json::Value;

use super::resources;
use crate::error::Result;
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, containers};
use crate::standalone::store::Objects;
use crate::standalone::{node, services};
use crate::{ensure, error};

/// Names and their values, which need not be text.
pub type Data = BTreeMap<String, Vec<u8>>;

/// The content of the ConfigMap or Secret that `reference` names; empty if it is missing and optional.
pub fn data(objects: &Objects, kind: Kind, namespace: &str, reference: &Value, with_binary: bool) -> Result<Data> {
    let name = reference["name"].or(&reference["secretName"]).text();
    let Some(object) = objects.get(kind, namespace, name) else {
        ensure!(reference["optional"].flag(), NotFound, "{} {name:?} not found", kind.singular());
        return Ok(Data::new());
    };
    let decoded =
        |(key, text): (&String, &Value)| (key.clone(), BASE64_STANDARD.decode(text.text()).unwrap_or_default());
    let plain = |(key, text): (&String, &Value)| (key.clone(), text.text().into());
    let binary = object["binaryData"].entries().iter().filter(|_| with_binary).map(decoded);
    Ok(object["data"]
        .entries()
        .iter()
        .map(|entry| if kind == Kind::Secret { decoded(entry) } else { plain(entry) })
        .chain(binary)
        .collect())
}

/// The value of a `fieldRef` or a `resourceFieldRef` in `source`.
pub fn downward(source: &Value, pod: &Value, container: &Value) -> Result<String> {
    let (path, reference) = (source["fieldRef"]["fieldPath"].text(), &source["resourceFieldRef"]);
    if reference.is_set() {
        return resource(reference, &pod["spec"], container);
    }
    Ok(match (path, path.strip_suffix("']").and_then(|path| path.split_once("['"))) {
        (_, Some((map, key))) => pod.at(map)[key].plain(),
        ("metadata.labels" | "metadata.annotations", _) => {
            pod.at(path).entries().iter().map(|(key, value)| format!("{key}={value}")).collect::<Vec<_>>().join("\n")
        }
        ("spec.serviceAccountName", _) => {
            pod.at(path).or(pod.at("spec.serviceAccount")).as_str().unwrap_or("default").into()
        }
        // There is one address of each kind, so the lists read as it does.
        ("status.hostIPs" | "status.podIPs", _) => pod.at(path.trim_end_matches('s')).plain(),
        _ => pod.at(path).plain(),
    })
}

fn resource(reference: &Value, spec: &Value, own: &Value) -> Result<String> {
    let container = match reference["containerName"].as_str() {
        Some(name) => containers(spec)
            .find(|other| other["name"] == name)
            .ok_or_else(|| error!(NotFound, "no container {name:?}"))?,
        None => own,
    };
    let (side, resource) = reference["resource"].text().split_once('.').unwrap_or_default();
    let amount = match side {
        "limits" => resources::container_limit(spec, container, resource).unwrap_or_else(|| node::capacity(resource)),
        _ => resources::amount(&container["resources"][side], resource).unwrap_or(0),
    };
    let divisor = reference["divisor"].quantity().filter(|divisor| divisor.millis() > 0);
    let divisor =
        if resource == "cpu" { divisor.map_or(1000, |one| one.millis()) } else { divisor.map_or(1, |one| one.units()) };
    Ok(amount.unsigned_abs().div_ceil(divisor.unsigned_abs()).to_string())
}

/// A container's variables. Later sources win: Services, then `envFrom`, then `env`.
pub fn variables(objects: &Objects, pod: &Value, container: &Value) -> Result<Data> {
    let namespace = pod.namespace();
    let mut variables =
        if pod["spec"]["enableServiceLinks"].flag() { service_links(objects, namespace) } else { Data::new() };
    for source in container["envFrom"].items() {
        let (kind, reference) = chosen(source, "configMapRef", "secretRef");
        let prefixed = |(key, value)| (format!("{}{key}", source["prefix"].text()), value);
        variables.extend(data(objects, kind, namespace, reference, false)?.into_iter().map(prefixed));
    }
    for variable in container["env"].items() {
        let source = &variable["valueFrom"];
        let value = match chosen(source, "configMapKeyRef", "secretKeyRef") {
            _ if source.is_null() => Some(expand(variable["value"].text(), &variables)),
            (_, Value::Null) => Some(downward(source, pod, container)?.into()),
            (kind, reference) => {
                let (key, name) = (reference["key"].text(), reference["name"].text());
                let value = data(objects, kind, namespace, reference, false)?.remove(key);
                let found = value.is_some() || reference["optional"].flag();
                ensure!(found, NotFound, "couldn't find key {key} in {} {namespace}/{name}", kind.facts().name);
                value
            }
        };
        variables.extend(value.map(|value| (variable["name"].plain(), value)));
    }
    Ok(variables)
}

/// Whichever of a ConfigMap's and a Secret's field `source` has.
pub fn chosen<'a>(source: &'a Value, config_map: &str, secret: &str) -> (Kind, &'a Value) {
    if source[secret].is_set() { (Kind::Secret, &source[secret]) } else { (Kind::ConfigMap, &source[config_map]) }
}

fn service_links(objects: &Objects, namespace: &str) -> Data {
    let shout = |name: &str| name.to_uppercase().replace('-', "_");
    let mut links = Data::new();
    for service in objects.list(Kind::Service, Some(namespace)) {
        let Some(address) = services::cluster_address(&service) else { continue };
        let mut link =
            |suffix: &str, value: &str| links.insert(format!("{}_{suffix}", shout(service.name())), value.into());
        link("SERVICE_HOST", &address.to_string());
        for (index, port) in service["spec"]["ports"].items().iter().enumerate() {
            let (number, protocol) = (port["port"].plain(), port["protocol"].text().to_lowercase());
            let (url, stem) =
                (format!("{protocol}://{address}:{number}"), format!("PORT_{number}_{}", shout(&protocol)));
            if index == 0 {
                link("SERVICE_PORT", &number);
                link("PORT", &url);
            }
            if let Some(name) = port["name"].as_str() {
                link(&format!("SERVICE_PORT_{}", shout(name)), &number);
            }
            for (suffix, value) in [("", url), ("_PROTO", protocol), ("_PORT", number), ("_ADDR", address.to_string())]
            {
                link(&format!("{stem}{suffix}"), &value);
            }
        }
    }
    links
}

/// Replaces `$(NAME)`. An unknown name stays as written, and `$$` is one dollar sign.
pub fn expand(text: &str, variables: &Data) -> Vec<u8> {
    // Variables that each name the one before twice double in size; the kernel takes no more than this.
    const LONGEST: usize = 128 << 10;
    let (mut output, mut rest) = (Vec::new(), text);
    while let Some((before, after)) = rest.split_once('$').filter(|_| output.len() <= LONGEST) {
        output.extend(before.as_bytes());
        match after.strip_prefix('(').and_then(|inner| inner.split_once(')')) {
            Some((name, after)) => {
                output.extend(variables.get(name).cloned().unwrap_or_else(|| format!("$({name})").into()));
                rest = after;
            }
            None => {
                output.push(b'$');
                rest = after.strip_prefix('$').unwrap_or(after);
            }
        }
    }
    output.extend(rest.as_bytes());
    output
}

pub fn expand_text(text: &Value, variables: &Data) -> String {
    String::from_utf8_lossy(&expand(text.text(), variables)).into_owned()
}

pub fn expand_all(texts: &Value, variables: &Data) -> Vec<String> {
    texts.items().iter().map(|text| expand_text(text, variables)).collect()
}
