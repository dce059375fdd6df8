//! Objects by id.

use std::collections::BTreeMap;
use std::ops::Bound;
use std::sync::Arc;

use parking_lot::RwLock;

use crate::bail;
use crate::error::Result;

pub struct Index<T> {
    kind: &'static str,
    objects: RwLock<BTreeMap<String, Arc<T>>>,
}

impl<T> Index<T> {
    pub fn new(kind: &'static str) -> Self {
        Self { kind, objects: RwLock::default() }
    }

    pub fn insert(&self, id: &str, object: &Arc<T>) {
        self.objects.write().insert(id.into(), object.clone());
    }

    /// Returns whether it was there.
    pub fn remove(&self, id: &str) -> bool {
        self.objects.write().remove(id).is_some()
    }

    pub fn get(&self, id: &str) -> Option<Arc<T>> {
        self.objects.read().get(id).cloned()
    }

    pub fn all(&self) -> Vec<Arc<T>> {
        self.objects.read().values().cloned().collect()
    }

    pub fn first(&self, matches: impl Fn(&T) -> bool) -> Option<Arc<T>> {
        self.objects.read().values().find(|object| matches(object)).cloned()
    }

    /// The one visible object whose id starts with `prefix`.
    pub fn find(&self, prefix: &str, is_visible: impl Fn(&T) -> bool) -> Result<Arc<T>> {
        let (objects, kind) = (self.objects.read(), self.kind);
        let from = objects.range::<str, _>((Bound::Included(prefix), Bound::Unbounded));
        let mut found = from
            .take_while(|(id, _)| !prefix.is_empty() && id.starts_with(prefix))
            .filter(|(_, object)| is_visible(object));
        match (found.next(), found.next()) {
            (Some((_, object)), None) => Ok(object.clone()),
            (None, _) => bail!(NotFound, "{kind} {prefix:?} not found"),
            _ => bail!(Invalid, "more than one {kind} id starts with {prefix:?}"),
        }
    }
}
