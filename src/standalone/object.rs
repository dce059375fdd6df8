//! Reading and writing Kubernetes objects as JSON.
//!
//! Every stored object has passed the schema, so its fields have the right types and their defaults.
//! The accessors therefore need no errors: a missing field reads as empty, zero or false.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use jiff::Timestamp;
use serde_json::{Map, Value, json};

use crate::linux::random;
use crate::quantity::Quantity;

/// One version of a stored object.
pub type Object = Arc<Value>;

/// Accessors for any JSON value, and for the fields that all objects share.
pub trait Json {
    fn value(&self) -> &Value;

    fn text(&self) -> &str {
        self.value().as_str().unwrap_or_default()
    }

    fn int(&self) -> i64 {
        self.value().as_i64().unwrap_or_default()
    }

    fn flag(&self) -> bool {
        self.value().as_bool().unwrap_or_default()
    }

    fn is_set(&self) -> bool {
        !self.value().is_null()
    }

    /// This value if it is set, else the other.
    fn or<'a>(&'a self, other: &'a Value) -> &'a Value {
        if self.is_set() { self.value() } else { other }
    }

    fn items(&self) -> &[Value] {
        self.value().as_array().map_or(&[], Vec::as_slice)
    }

    fn entries(&self) -> &Map<String, Value> {
        static EMPTY: LazyLock<Map<String, Value>> = LazyLock::new(Map::new);
        self.value().as_object().unwrap_or(&EMPTY)
    }

    fn texts(&self) -> Vec<String> {
        self.items().iter().map(|item| item.text().to_owned()).collect()
    }

    fn text_map(&self) -> BTreeMap<String, String> {
        self.entries().iter().map(|(key, value)| (key.clone(), value.text().to_owned())).collect()
    }

    /// A scalar as a user would type it: a string has no quotes, and null is empty.
    fn plain(&self) -> String {
        match self.value() {
            Value::Null => String::new(),
            Value::String(text) => text.clone(),
            other => other.to_string(),
        }
    }

    fn time(&self) -> Option<Timestamp> {
        self.value().as_str()?.parse().ok()
    }

    fn quantity(&self) -> Option<Quantity> {
        self.value().as_str()?.parse().ok()
    }

    /// The value at a dotted path.
    fn at(&self, path: &str) -> &Value {
        path.split('.').fold(self.value(), |value, key| &value[key])
    }

    /// The item of a list whose `key` has this text.
    fn find(&self, key: &str, text: &str) -> &Value {
        self.items().iter().find(|item| item[key] == text).unwrap_or(&Value::Null)
    }

    fn name(&self) -> &str {
        self.value()["metadata"]["name"].text()
    }

    fn namespace(&self) -> &str {
        self.value()["metadata"]["namespace"].text()
    }

    fn uid(&self) -> &str {
        self.value()["metadata"]["uid"].text()
    }

    fn labels(&self) -> &Value {
        &self.value()["metadata"]["labels"]
    }

    fn annotation(&self, key: &str) -> &str {
        self.value()["metadata"]["annotations"][key].text()
    }

    fn created(&self) -> Timestamp {
        self.value()["metadata"]["creationTimestamp"].time().unwrap_or_default()
    }

    fn is_deleting(&self) -> bool {
        self.value()["metadata"]["deletionTimestamp"].is_set()
    }

    /// The reference to the owner that manages this object; null if it has none.
    fn controller(&self) -> &Value {
        let owners = self.value()["metadata"]["ownerReferences"].items();
        owners.iter().find(|owner| owner["controller"].flag()).unwrap_or(&Value::Null)
    }

    fn condition(&self, kind: &str) -> &Value {
        self.value()["status"]["conditions"].find("type", kind)
    }

    fn has_condition(&self, kind: &str) -> bool {
        self.condition(kind)["status"] == "True"
    }

    /// Whether a pod or a Job has run to its end.
    fn is_finished(&self) -> bool {
        match self.value()["status"]["phase"].as_str() {
            Some(phase) => matches!(phase, "Succeeded" | "Failed"),
            None => self.has_condition("Complete") || self.has_condition("Failed"),
        }
    }
}

impl Json for Value {
    fn value(&self) -> &Value {
        self
    }
}

/// The init containers and then the others, from a pod's spec.
pub fn containers(spec: &Value) -> impl Iterator<Item = &Value> {
    spec["initContainers"].items().iter().chain(spec["containers"].items())
}

/// The statuses of [`containers`], in the same order.
pub fn container_statuses(pod: &Value) -> impl Iterator<Item = &Value> {
    pod["status"]["initContainerStatuses"].items().iter().chain(pod["status"]["containerStatuses"].items())
}

/// A time as Kubernetes writes it: in whole seconds.
pub fn time_text(time: Timestamp) -> Value {
    Timestamp::from_second(time.as_second()).unwrap_or(time).to_string().into()
}

pub fn now() -> Value {
    time_text(Timestamp::now())
}

/// `time` plus some seconds, stopping at the end of the calendar.
pub fn after(time: Timestamp, seconds: i64) -> Timestamp {
    time.checked_add(jiff::SignedDuration::from_secs(seconds)).unwrap_or(Timestamp::MAX)
}

/// A condition that keeps the transition time of `object`'s while its status is the same.
pub fn condition(object: &Value, kind: &str, holds: bool, reason: &str, message: &str) -> Value {
    let (old, status) = (object.condition(kind), if holds { "True" } else { "False" });
    let since = if old["status"] == status { old["lastTransitionTime"].clone() } else { now() };
    compact(json!({"type": kind, "status": status, "lastTransitionTime": since, "reason": reason, "message": message}))
}

/// Drops the top level's null, empty-string and empty-list fields, which Kubernetes leaves out.
pub fn compact(mut value: Value) -> Value {
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, field| {
            field.is_set() && *field != "" && field.as_array().is_none_or(|items| !items.is_empty())
        });
    }
    value
}

/// Removes a field from a map, and returns it or null.
pub fn take(map: &mut Value, key: &str) -> Value {
    map.as_object_mut().and_then(|fields| fields.remove(key)).unwrap_or_default()
}

/// The items of the list at a JSON pointer, without creating it.
pub fn items_mut<'a>(value: &'a mut Value, pointer: &str) -> &'a mut [Value] {
    value.pointer_mut(pointer).and_then(Value::as_array_mut).map_or(&mut [], Vec::as_mut_slice)
}

/// Applies a JSON merge patch (RFC 7386).
pub fn merge(target: &mut Value, patch: &Value) {
    let Some(changes) = patch.as_object() else { return target.clone_from(patch) };
    if !target.is_object() {
        *target = json!({});
    }
    for (key, change) in changes {
        match change {
            Value::Null => drop(take(target, key)),
            _ => merge(&mut target[key], change),
        }
    }
}

/// The merge patch that sets all of `new`, and removes what only `old` has.
pub fn replacement(old: &Value, new: &Value) -> Value {
    let (Some(old), Some(new)) = (old.as_object(), new.as_object()) else { return new.clone() };
    let removed =
        old.iter().filter(|(key, _)| !new.contains_key(*key)).map(|(key, value)| (key.clone(), erasure(key, value)));
    let set = new.iter().map(|(key, value)| (key.clone(), replacement(old.get(key).unwrap_or(&Value::Null), value)));
    Value::Object(removed.chain(set).collect())
}

/// Labels and annotations have many writers, so only the keys that `value` holds are removed.
fn erasure(key: &str, value: &Value) -> Value {
    match key {
        "labels" | "annotations" => replacement(value, &json!({})),
        _ => Value::Null,
    }
}

/// A version 4 UUID.
pub fn new_uid() -> String {
    let mut bytes = random::<16>();
    (bytes[6], bytes[8]) = (bytes[6] & 0x0f | 0x40, bytes[8] & 0x3f | 0x80);
    [0..4, 4..6, 6..8, 8..10, 10..16].map(|part| hex::encode(&bytes[part])).join("-")
}

/// Spells bytes with the letters of Kubernetes' generated names, which form no words.
pub fn name_letters(bytes: &[u8]) -> String {
    const LETTERS: &[u8] = b"bcdfghjklmnpqrstvwxz2456789";
    bytes.iter().map(|byte| char::from(LETTERS[usize::from(*byte) % LETTERS.len()])).collect()
}

/// A short name for some content, the same in every version of hull.
pub fn fingerprint(content: &[u8]) -> String {
    name_letters(&aws_lc_rs::digest::digest(&aws_lc_rs::digest::SHA256, content).as_ref()[..10])
}
