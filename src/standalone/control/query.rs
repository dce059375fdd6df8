//! Which objects a request is about.

use serde_json::Value;

use crate::error;
use crate::error::Result;
use crate::proto::hull::control::v1 as api;
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object};
use crate::standalone::selector::Selector;
use crate::standalone::store::Objects;

pub struct Query {
    pub kind: Kind,
    namespace: Option<String>,
    name: Option<String>,
    labels: Selector,
    fields: Selector,
}

impl Query {
    pub fn new(query: Option<api::Query>) -> Result<Self> {
        let query = query.unwrap_or_default();
        let kind = Kind::named(&query.kind).ok_or_else(|| error!(Invalid, "unknown kind {:?}", query.kind))?;
        Ok(Self {
            kind,
            namespace: query.namespace.filter(|_| kind.facts().namespaced),
            name: query.name,
            labels: Selector::parse_labels(&query.label_selector)?,
            fields: Selector::parse_fields(&query.field_selector, kind)?,
        })
    }

    pub fn matches(&self, object: &Value) -> bool {
        let is = |wanted: &Option<String>, own: &str| wanted.as_ref().is_none_or(|wanted| wanted == own);
        is(&self.namespace, object.namespace())
            && is(&self.name, object.name())
            && self.labels.matches(object.labels())
            && self.fields.matches_fields(object)
    }

    pub fn list(&self, objects: &Objects) -> Vec<Object> {
        objects.list(self.kind, self.namespace.as_deref()).into_iter().filter(|object| self.matches(object)).collect()
    }

    /// Like `list`, but an object that is asked for by name must exist.
    pub fn find(&self, objects: &Objects) -> Result<Vec<Object>> {
        match (self.list(objects), &self.name) {
            (found, Some(name)) if found.is_empty() => Err(self.kind.not_found(name)),
            (found, _) => Ok(found),
        }
    }
}
