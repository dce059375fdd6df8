//! Recent events, for `describe` and `get events`. They are kept in memory only.

use std::collections::VecDeque;
use std::sync::Arc;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object, time_text};

const KEPT: usize = 4000;
const LONGEST_MESSAGE: usize = 1024;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Severity {
    Normal,
    Warning,
}

struct Event {
    serial: u64,
    kind: Kind,
    namespace: Box<str>,
    name: Box<str>,
    uid: Box<str>,
    severity: Severity,
    reason: &'static str,
    message: String,
    count: u64,
    first: Timestamp,
    last: Timestamp,
}

#[derive(Default)]
pub struct Events {
    recent: VecDeque<Event>,
    serial: u64,
}

impl Events {
    /// Records an event, or counts a repeat of one.
    pub fn record(&mut self, about: &Value, severity: Severity, reason: &'static str, mut message: String) {
        message.truncate(message.floor_char_boundary(LONGEST_MESSAGE));
        let (uid, now) = (about.uid(), Timestamp::now());
        let earlier = self
            .recent
            .iter()
            .rposition(|event| event.reason == reason && *event.uid == *uid && event.message == message);
        self.serial += 1;
        let event = match earlier.and_then(|index| self.recent.remove(index)) {
            Some(event) => Event { count: event.count + 1, last: now, ..event },
            None => Event {
                serial: self.serial,
                kind: Kind::of(about),
                namespace: about.namespace().into(),
                name: about.name().into(),
                uid: uid.into(),
                severity,
                reason,
                message,
                count: 1,
                first: now,
                last: now,
            },
        };
        if self.recent.len() == KEPT {
            self.recent.pop_front();
        }
        self.recent.push_back(event);
    }

    pub fn newest(&self, count: usize) -> impl Iterator<Item = Object> {
        self.recent.iter().skip(self.recent.len().saturating_sub(count)).map(Event::to_object)
    }

    pub fn list(&self, namespace: Option<&str>) -> Vec<Object> {
        self.recent
            .iter()
            .filter(|event| namespace.is_none_or(|name| *event.namespace == *name))
            .map(Event::to_object)
            .collect()
    }
}

impl Event {
    fn to_object(&self) -> Object {
        let facts = self.kind.facts();
        Arc::new(json!({
            "apiVersion": "v1",
            "kind": "Event",
            "metadata": {
                "name": format!("{}.{:x}", self.name, self.serial),
                "namespace": self.namespace,
                "creationTimestamp": time_text(self.first),
            },
            "involvedObject": {
                "apiVersion": facts.api_version, "kind": facts.name, "namespace": self.namespace, "name": self.name, "uid": self.uid,
            },
            "type": if self.severity == Severity::Warning { "Warning" } else { "Normal" },
            "reason": self.reason,
            "message": self.message,
            "count": self.count,
            "firstTimestamp": time_text(self.first),
            "lastTimestamp": time_text(self.last),
            "source": {"component": "hull"},
        }))
    }
}
