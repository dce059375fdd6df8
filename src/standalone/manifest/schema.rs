//! Checks a value against `schema.txt`, and fills in its defaults.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use serde_json::{Map, Value};

use super::{Findings, join, names, scalars};
use crate::standalone::object::Json;

#[derive(Clone)]
pub struct Field {
    pub name: &'static str,
    shape: &'static str,
    flags: &'static str,
    refusal: Option<&'static str>,
}

impl Field {
    fn has(&self, flag: &str) -> bool {
        self.flags.split(' ').any(|own| own == flag)
    }

    fn default(&self) -> Option<Value> {
        self.flags.split(' ').find_map(|flag| serde_json::from_str(flag.strip_prefix('=')?).ok())
    }
}

pub static TYPES: LazyLock<HashMap<&str, Vec<Field>>> = LazyLock::new(|| {
    let (mut types, mut current) = (HashMap::<&str, Vec<Field>>::new(), "");
    for line in include_str!("schema.txt").lines().filter(|line| !line.is_empty() && !line.starts_with('#')) {
        if let Some(line) = line.strip_prefix("  ") {
            let (line, refusal) = line.split_once(" refused: ").map_or((line, None), |(line, why)| (line, Some(why)));
            let mut words = line.splitn(3, ' ');
            let [names, shape, flags] = std::array::from_fn(|_| words.next().unwrap_or_default());
            types.entry(current).or_default().extend(names.split(',').map(|name| Field {
                name,
                shape,
                flags,
                refusal,
            }));
        } else {
            let mut names = line.split(" + ");
            current = names.next().unwrap_or_default();
            let inherited = names.flat_map(|base| types[base].clone()).collect();
            types.insert(current, inherited);
        }
    }
    types
});

/// Checks `value`, which is at `path`, and brings it to its stored form.
pub fn conform(value: &mut Value, shape: &'static str, path: &str, findings: &mut Findings) {
    if let Some(inner) = shape.strip_prefix('[').and_then(|rest| rest.strip_suffix(']')) {
        match value {
            Value::Array(items) => conform_list(items, inner, path, findings),
            _ => findings.error(path, scalars::mismatch("a list", value)),
        }
    } else if let Some(inner) = shape.strip_prefix('{').and_then(|rest| rest.strip_suffix('}')?.split_once(':')) {
        match value {
            Value::Object(entries) => conform_map(entries, inner, path, findings),
            _ => findings.error(path, scalars::mismatch("a map", value)),
        }
    } else if let Some(fields) = TYPES.get(shape) {
        match value {
            Value::Object(entries) => conform_fields(entries, shape, fields, path, findings),
            _ => findings.error(path, scalars::mismatch("a map", value)),
        }
    } else if let Err(problem) = scalars::conform(value, shape) {
        findings.error(path, problem);
    }
}

fn conform_list(items: &mut [Value], shape: &'static str, path: &str, findings: &mut Findings) {
    for (index, item) in items.iter_mut().enumerate() {
        conform(item, shape, &format!("{path}[{index}]"), findings);
    }
    for field in TYPES.get(shape).into_iter().flatten().filter(|field| field.has("unique")) {
        let mut seen = HashSet::new();
        for (index, key) in items.iter().map(|item| item[field.name].text()).enumerate() {
            if !key.is_empty() && !seen.insert(key) {
                findings.error(format!("{path}[{index}].{}", field.name), format!("duplicate value {key:?}"));
            }
        }
    }
}

fn conform_map(
    entries: &mut Map<String, Value>,
    shapes: (&'static str, &'static str),
    path: &str,
    findings: &mut Findings,
) {
    for (key, value) in entries {
        let path = join(path, key);
        conform(&mut key.as_str().into(), shapes.0, &path, findings);
        conform(value, shapes.1, &path, findings);
    }
}

fn conform_fields(
    entries: &mut Map<String, Value>,
    shape: &str,
    fields: &[Field],
    path: &str,
    findings: &mut Findings,
) {
    let errors_before = findings.errors.len();
    let mut misspelt = Vec::new();
    for key in entries.keys().filter(|key| fields.iter().all(|field| field.name != *key)) {
        let nearest = names::nearest(key, fields.iter().map(|field| field.name));
        misspelt.extend(nearest);
        findings.error(join(path, key), unknown_field(key, shape, nearest));
    }
    for field in fields {
        if entries.get(field.name).is_some_and(|value| is_blank(value, field)) {
            entries.remove(field.name);
        }
        if let Some(default) = (!entries.contains_key(field.name)).then(|| field.default()).flatten() {
            entries.insert(field.name.into(), default);
        }
        let path = || join(path, field.name);
        match (entries.get_mut(field.name), field.refusal) {
            (None, _) if field.has("required") && !misspelt.contains(&field.name) => findings.error(path(), "required"),
            (None, _) => {}
            (Some(_), Some(reason)) => findings.error(path(), format!("not supported: {reason}")),
            (Some(value), None) => {
                if field.has("ignored") && *value != false && *value != "default" && *value != "default-scheduler" {
                    findings.warn(path(), "accepted, but has no effect on one machine");
                }
                conform(value, field.shape, &path(), findings);
            }
        }
    }
    let choices: Vec<_> = fields.iter().filter(|field| field.has("choice")).map(|field| field.name).collect();
    let chosen = choices.iter().filter(|name| entries.contains_key(**name)).count();
    if chosen == 0 && shape == "Volume" {
        entries.insert("emptyDir".into(), Map::new().into());
    } else if !choices.is_empty() && chosen != 1 && findings.errors.len() == errors_before {
        findings.error(path, format!("needs exactly one of {}", choices.join(", ")));
    }
}

/// Kubernetes cannot tell these values from an absent field.
fn is_blank(value: &Value, field: &Field) -> bool {
    match value {
        Value::Null => true,
        // An empty storage class is a request for none.
        Value::String(text) => text.is_empty() && field.name != "storageClassName" && !TYPES.contains_key(field.shape),
        Value::Array(items) => items.is_empty() && (field.shape.starts_with('[') || field.refusal.is_some()),
        Value::Object(entries) => entries.is_empty() && field.shape.starts_with('{'),
        Value::Number(_) if *value == 0 && !field.has("required") => {
            field.shape.starts_with("port") || (field.shape == "positive" && field.default().is_some())
        }
        _ => false,
    }
}

fn unknown_field(key: &str, shape: &str, nearest: Option<&str>) -> String {
    let places = [
        ("Container", "a container"),
        ("PodSpec", "the pod's spec"),
        ("ContainerSecurity", "a container's securityContext"),
        ("PodSecurity", "the pod's securityContext"),
        ("Resources", "resources"),
        ("Metadata", "metadata"),
        ("DeploymentSpec", "the workload's spec"),
    ];
    let home = places.iter().find(|(other, _)| *other != shape && TYPES[other].iter().any(|field| field.name == key));
    match (nearest, home) {
        (Some(nearest), _) => format!("unknown field; did you mean {nearest:?}?"),
        (None, Some((_, place))) => format!("unknown field here; it belongs in {place}"),
        (None, None) => "unknown field".into(),
    }
}

#[cfg(test)]
mod tests {
    use k8s_openapi::api::{apps::v1 as apps, batch::v1 as batch, core::v1 as core};
    use serde::de::{self, Deserialize, Deserializer, Visitor};

    use super::*;

    /// Learns a type's field names from the way it asks to be read.
    struct FieldNames<'a>(&'a mut Vec<&'static str>);

    impl<'de> Deserializer<'de> for FieldNames<'_> {
        type Error = de::value::Error;

        fn deserialize_any<V: Visitor<'de>>(self, _: V) -> Result<V::Value, Self::Error> {
            Err(de::Error::custom("only the names were wanted"))
        }

        fn deserialize_struct<V: Visitor<'de>>(
            self,
            _: &str,
            names: &'static [&'static str],
            visitor: V,
        ) -> Result<V::Value, Self::Error> {
            self.0.extend(names);
            self.deserialize_any(visitor)
        }

        serde::forward_to_deserialize_any! {
            bool i8 i16 i32 i64 u8 u16 u32 u64 f32 f64 char str string bytes byte_buf option unit
            unit_struct newtype_struct seq tuple tuple_struct map enum identifier ignored_any
        }
    }

    #[test]
    fn has_exactly_the_fields_that_kubernetes_has() {
        macro_rules! compare {
            ($($ours:ident $theirs:ty),*) => {$(
                let mut theirs = Vec::new();
                assert!(<$theirs>::deserialize(FieldNames(&mut theirs)).is_err());
                let mut ours: Vec<_> = TYPES[stringify!($ours)].iter().map(|field| field.name).collect();
                ours.sort();
                theirs.sort();
                assert_eq!(ours, theirs, stringify!($ours));
            )*};
        }
        compare!(
            PodSpec core::PodSpec, Container core::Container, Probe core::Probe, Lifecycle core::Lifecycle,
            Hook core::LifecycleHandler, Volume core::Volume, VolumeMount core::VolumeMount,
            Projection core::VolumeProjection, ValueSource core::EnvVarSource, PodSecurity core::PodSecurityContext,
            ContainerSecurity core::SecurityContext, ClaimSpec core::PersistentVolumeClaimSpec,
            VolumeSpec core::PersistentVolumeSpec, ServiceSpec core::ServiceSpec, ServicePort core::ServicePort,
            DeploymentSpec apps::DeploymentSpec, StatefulSetSpec apps::StatefulSetSpec,
            DaemonSetSpec apps::DaemonSetSpec, JobSpec batch::JobSpec, CronJobSpec batch::CronJobSpec
        );
    }
}
