//! The objects in memory, as a transaction sees and changes them.

use std::collections::BTreeMap;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::events::{Events, Severity};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object, after, new_uid, now, take, time_text};

/// Kind, namespace and name.
pub type Key = (Kind, String, String);

pub fn key(object: &Value) -> Key {
    (Kind::of(object), object.namespace().into(), object.name().into())
}

/// Whether an object outlives the daemon.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Life {
    Durable,
    /// It belongs to one `hull run`, and is never written to disk.
    Transient,
}

#[derive(Clone)]
pub struct Entry {
    pub object: Object,
    /// The document last applied, by which the next `apply` knows what to remove.
    pub applied: Option<Object>,
    pub life: Life,
}

#[derive(Default)]
pub struct Objects {
    pub(super) entries: BTreeMap<Key, Entry>,
    pub(super) revision: u64,
    /// What each key that the open transaction touched held before it.
    pub(super) before: BTreeMap<Key, Option<Entry>>,
    pub(super) events: Events,
    /// How many events the open transaction recorded.
    pub(super) new_events: usize,
}

impl Objects {
    /// Goes up with every change.
    pub fn revision(&self) -> u64 {
        self.revision
    }

    pub fn entry(&self, kind: Kind, namespace: &str, name: &str) -> Option<&Entry> {
        let namespace = if kind.facts().namespaced { namespace } else { "" };
        self.entries.get(&(kind, namespace.into(), name.into()))
    }

    pub fn get(&self, kind: Kind, namespace: &str, name: &str) -> Option<Object> {
        self.entry(kind, namespace, name).map(|entry| entry.object.clone())
    }

    fn own_entry(&self, object: &Value) -> Option<&Entry> {
        self.entries.get(&key(object)).filter(|entry| entry.object.uid() == object.uid())
    }

    /// The newest version of this very object, not of a later one with its name.
    pub fn current(&self, object: &Value) -> Option<Object> {
        self.own_entry(object).map(|entry| entry.object.clone())
    }

    pub fn life(&self, object: &Value) -> Life {
        self.own_entry(object).map_or(Life::Transient, |entry| entry.life)
    }

    /// The objects of a kind in one namespace or all, by namespace and name.
    pub fn list(&self, kind: Kind, namespace: Option<&str>) -> Vec<Object> {
        if kind == Kind::Event {
            return self.events.list(namespace);
        }
        let namespace = namespace.filter(|_| kind.facts().namespaced);
        let from = self.entries.range((kind, namespace.unwrap_or_default().to_owned(), String::new())..);
        let within = from.take_while(|(key, _)| key.0 == kind && namespace.is_none_or(|name| key.1 == name));
        within.map(|(_, entry)| entry.object.clone()).collect()
    }

    pub fn all(&self) -> impl Iterator<Item = &Object> {
        self.entries.values().map(|entry| &entry.object)
    }

    /// Stores a new object, giving it a uid unless it has one.
    pub fn create(&mut self, mut object: Value, life: Life) -> Object {
        if object.uid().is_empty() {
            object["metadata"]["uid"] = new_uid().into();
        }
        object["metadata"]["creationTimestamp"] = now();
        match Kind::of(&object) {
            Kind::Pod | Kind::PersistentVolumeClaim => object["status"] = json!({"phase": "Pending"}),
            Kind::Namespace => object["status"] = json!({"phase": "Active"}),
            _ => {}
        }
        if Kind::of(&object).template_pointer().is_some() {
            object["metadata"]["generation"] = 1.into();
        }
        self.put(object, None, life)
    }

    /// Changes an object if it still exists, and returns its newest version.
    pub fn edit(&mut self, object: &Object, change: impl FnOnce(&mut Value)) -> Object {
        let Some(Entry { object: old, applied, life }) = self.own_entry(object).cloned() else { return object.clone() };
        let mut new = Value::clone(&old);
        change(&mut new);
        if new == *old {
            return old;
        }
        if let Some(generation) = old["metadata"]["generation"].as_i64().filter(|_| new["spec"] != old["spec"]) {
            new["metadata"]["generation"] = (generation + 1).into();
        }
        self.put(new, applied, life)
    }

    pub fn set_status(&mut self, object: &Object, status: Value) {
        if self.own_entry(object).is_some_and(|entry| entry.object["status"] != status) {
            self.edit(object, |object| object["status"] = status);
        }
    }

    pub fn set_applied(&mut self, object: &Value, applied: Value) {
        if let Some(entry) = self.own_entry(object).filter(|entry| entry.applied.as_deref() != Some(&applied)).cloned()
        {
            self.replace(key(object), Some(Entry { applied: Some(Arc::new(applied)), ..entry }));
        }
    }

    /// Asks for an object to go. A pod is first stopped, a namespace emptied and a claim let go of.
    pub fn delete(&mut self, object: &Object, grace_seconds: Option<i64>) {
        let kind = Kind::of(object);
        if !matches!(kind, Kind::Pod | Kind::Namespace | Kind::PersistentVolumeClaim | Kind::PersistentVolume) {
            return self.remove(object);
        }
        self.edit(object, |object| {
            // A grace period of zero means that nothing waits for the pod, so only a caller may ask for it.
            let own = object["spec"]["terminationGracePeriodSeconds"].as_i64().map(|seconds| seconds.max(1));
            let grace = grace_seconds.filter(|_| kind == Kind::Pod).or(own).unwrap_or(0);
            let metadata = &mut object["metadata"];
            if metadata["deletionGracePeriodSeconds"]
                .as_i64()
                .is_none_or(|earlier| grace < earlier && grace_seconds.is_some())
            {
                metadata["deletionGracePeriodSeconds"] = grace.into();
                metadata["deletionTimestamp"] = time_text(after(Timestamp::now(), grace));
            }
            if kind == Kind::Namespace {
                object["status"]["phase"] = "Terminating".into();
            }
        });
    }

    /// Removes an object's reference to one of its owners.
    pub fn disown(&mut self, object: &Object, owner_uid: &str) {
        self.edit(object, |object| {
            let owners = take(&mut object["metadata"], "ownerReferences");
            let others: Vec<Value> = owners.items().iter().filter(|owner| owner["uid"] != owner_uid).cloned().collect();
            if !others.is_empty() {
                object["metadata"]["ownerReferences"] = others.into();
            }
        });
    }

    /// Drops an object at once.
    pub fn remove(&mut self, object: &Value) {
        if self.own_entry(object).is_some() {
            self.replace(key(object), None);
        }
    }

    pub fn note(&mut self, about: &Value, reason: &'static str, message: impl ToString) {
        self.record(about, Severity::Normal, reason, message.to_string());
    }

    pub fn warn(&mut self, about: &Value, reason: &'static str, message: impl ToString) {
        self.record(about, Severity::Warning, reason, message.to_string());
    }

    fn record(&mut self, about: &Value, severity: Severity, reason: &'static str, message: String) {
        self.events.record(about, severity, reason, message);
        self.new_events += 1;
    }

    fn put(&mut self, mut object: Value, applied: Option<Object>, life: Life) -> Object {
        object["metadata"]["resourceVersion"] = (self.revision + 1).to_string().into();
        let object = Arc::new(object);
        self.replace(key(&object), Some(Entry { object: object.clone(), applied, life }));
        object
    }

    fn replace(&mut self, key: Key, entry: Option<Entry>) {
        self.revision += 1;
        let old = self.set(key.clone(), entry);
        self.before.entry(key).or_insert(old);
    }

    pub(super) fn set(&mut self, key: Key, entry: Option<Entry>) -> Option<Entry> {
        match entry {
            Some(entry) => self.entries.insert(key, entry),
            None => self.entries.remove(&key),
        }
    }

    /// Undoes the open transaction.
    pub fn roll_back(&mut self) {
        for (key, entry) in std::mem::take(&mut self.before) {
            self.set(key, entry);
        }
    }
}
