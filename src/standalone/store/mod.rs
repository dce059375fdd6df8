//! All standalone objects: served from memory, changed in transactions, kept in a journal.

mod events;
mod journal;
mod objects;

use std::path::Path;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::sync::{mpsc, watch};
use tracing::warn;

use self::journal::{Journal, Record};
pub use self::objects::{Entry, Life, Objects};
use super::kinds::Kind;
use super::object::{Json, Object, take};
use crate::error::{Context, Result};
use crate::fault;

pub const PERMANENT_NAMESPACES: [&str; 2] = ["default", "kube-system"];
/// A watcher that falls this far behind is dropped.
const BACKLOG: usize = 100_000;

/// One object's change in one transaction. Events are announced as additions too.
#[derive(Clone)]
pub struct Change {
    pub kind: Kind,
    /// The new version, or the last one if it is gone.
    pub object: Object,
    pub old: Option<Object>,
    pub is_gone: bool,
}

struct Inner {
    objects: Objects,
    journal: Journal,
    watchers: Vec<(Vec<Kind>, mpsc::Sender<Change>)>,
    journal_is_failing: bool,
}

pub struct Store {
    inner: Mutex<Inner>,
    revision: watch::Sender<u64>,
}

impl Store {
    pub fn open(folder: &Path) -> Result<Self> {
        Self::replay(folder, |_| ())
    }

    /// Opens the store, and shows `on_deleted` each object whose deletion the journal still holds.
    pub fn replay(folder: &Path, mut on_deleted: impl FnMut(&Object)) -> Result<Self> {
        let mut objects = Objects::default();
        let journal = Journal::open(folder, |record| match record {
            Record::Put { object, applied } if Kind::named(object["kind"].text()).is_some() => {
                objects.revision =
                    objects.revision.max(object["metadata"]["resourceVersion"].text().parse().unwrap_or(0));
                objects.set(objects::key(&object), Some(Entry { object, applied, life: Life::Durable }));
            }
            Record::Remove { kind, namespace, name } => {
                if let Some(entry) = Kind::named(&kind).and_then(|kind| objects.set((kind, namespace, name), None)) {
                    on_deleted(&entry.object);
                }
            }
            _ => warn!("skipped a stored object of an unknown kind"),
        })?;
        for name in PERMANENT_NAMESPACES {
            if objects.get(Kind::Namespace, "", name).is_none() {
                let metadata = json!({"name": name, "labels": {"kubernetes.io/metadata.name": name}});
                objects.create(json!({"apiVersion": "v1", "kind": "Namespace", "metadata": metadata}), Life::Durable);
            }
        }
        // Those reach the disk with the first real change, so a daemon that applies nothing writes nothing.
        objects.before.clear();
        let revision = watch::Sender::new(objects.revision);
        Ok(Self {
            inner: Mutex::new(Inner { objects, journal, watchers: Vec::new(), journal_is_failing: false }),
            revision,
        })
    }

    /// Leaves nothing in `folder` of any object but the chosen ones, which must not be Secrets, and returns those.
    pub fn reduce(folder: &Path, choose: impl FnOnce(&Objects) -> Vec<Object>) -> Result<Vec<Object>> {
        let Inner { objects, journal, .. } = Self::open(folder)?.inner.into_inner();
        let chosen = choose(&objects);
        let records = chosen.iter().map(|object| {
            let applied = objects.entries[&objects::key(object)].applied.clone();
            Record::Put { object: spared(object), applied }
        });
        journal.start_over(records.collect())?;
        Ok(chosen)
    }

    pub fn read<T>(&self, look: impl FnOnce(&Objects) -> T) -> T {
        look(&self.inner.lock().objects)
    }

    /// Makes a change that stands even if the disk is full; the journal catches up when it can.
    pub fn change<T>(&self, work: impl FnOnce(&mut Objects) -> T) -> T {
        let mut inner = self.inner.lock();
        let outcome = work(&mut inner.objects);
        let was_failing = inner.journal_is_failing;
        if let Some(cause) = inner.record().err().filter(|_| !was_failing) {
            warn!("changes to objects are held only in memory: {cause}");
        }
        self.announce(&mut inner);
        outcome
    }

    /// Makes a user's change: all of it or none, and flushed on return. It blocks.
    pub fn commit<T>(&self, work: impl FnOnce(&mut Objects) -> Result<T>) -> Result<T> {
        let mut inner = self.inner.lock();
        let outcome = work(&mut inner.objects).and_then(|outcome| Ok((outcome, inner.record()?)));
        if outcome.is_err() {
            inner.objects.roll_back();
        }
        // Even then the revision has moved on, and somebody may be waiting for it.
        self.announce(&mut inner);
        drop(inner);
        let (outcome, wrote) = outcome?;
        if wrote {
            fault::point("objects.written")?;
            self.flush()?;
        }
        Ok(outcome)
    }

    /// Waits until all changes so far are on disk. It blocks.
    pub fn flush(&self) -> Result<()> {
        let file = self.inner.lock().journal.file();
        file.map_or(Ok(()), |file| file.sync_data()).context(|| "flush the object store")
    }

    /// Looks at the objects, and follows every later change to these kinds.
    pub fn watch<T>(&self, kinds: &[Kind], look: impl FnOnce(&Objects) -> T) -> (T, mpsc::Receiver<Change>) {
        let (sender, receiver) = mpsc::channel(BACKLOG);
        let mut inner = self.inner.lock();
        inner.watchers.retain(|(_, watcher)| !watcher.is_closed());
        inner.watchers.push((kinds.to_vec(), sender));
        (look(&inner.objects), receiver)
    }

    /// For work that looks at everything again after any change.
    pub fn revisions(&self) -> watch::Receiver<u64> {
        self.revision.subscribe()
    }

    /// Waits until `look` finds what it is looking for.
    pub async fn until<T>(&self, mut look: impl FnMut(&Objects) -> Option<T>) -> T {
        let mut revisions = self.revisions();
        loop {
            if let Some(found) = self.read(&mut look) {
                return found;
            }
            // The sender is part of `self`, so this cannot fail.
            let _ = revisions.changed().await;
        }
    }

    fn announce(&self, inner: &mut Inner) {
        let objects = &mut inner.objects;
        let is_watched = inner.watchers.iter().any(|(kinds, _)| kinds.contains(&Kind::Event));
        let count = std::mem::take(&mut objects.new_events);
        let events = objects.events.newest(if is_watched { count } else { 0 }).map(|object| Change {
            kind: Kind::Event,
            object,
            old: None,
            is_gone: false,
        });
        let mut changes: Vec<Change> = events.collect();
        for (key, old) in std::mem::take(&mut objects.before) {
            let (kind, new) = (key.0, objects.entries.get(&key).map(|entry| entry.object.clone()));
            let mut old = old.map(|entry| entry.object);
            if let Some(object) = old.take_if(|old| new.as_ref().is_none_or(|new| new.uid() != old.uid())) {
                changes.push(Change { kind, object, old: None, is_gone: true });
            }
            let new = new.filter(|new| old.as_ref().is_none_or(|old| !Arc::ptr_eq(old, new)));
            changes.extend(new.map(|object| Change { kind, object, old, is_gone: false }));
        }
        inner.watchers.retain(|(kinds, watcher)| {
            changes
                .iter()
                .filter(|change| kinds.contains(&change.kind))
                .all(|change| watcher.try_send(change.clone()).is_ok())
        });
        self.revision.send_if_modified(|revision| std::mem::replace(revision, objects.revision) != objects.revision);
    }
}

/// An object without what would have it deleted: owners that are gone, or a deletion under way.
fn spared(object: &Object) -> Object {
    let mut spared = Value::clone(object);
    for field in ["ownerReferences", "deletionTimestamp", "deletionGracePeriodSeconds"] {
        take(&mut spared["metadata"], field);
    }
    if Kind::of(object) == Kind::Namespace && object.is_deleting() {
        spared["status"]["phase"] = "Active".into();
    }
    spared.into()
}

impl Inner {
    /// Writes the open transaction's durable part, and says whether it had one.
    fn record(&mut self) -> Result<bool> {
        let Objects { entries, before, .. } = &self.objects;
        let durable = |entry: &&Entry| entry.life == Life::Durable;
        let put = |entry: &Entry| Record::Put { object: entry.object.clone(), applied: entry.applied.clone() };
        let records = before.iter().filter_map(|(key, old)| {
            let removal =
                |_| Record::Remove { kind: key.0.facts().name.into(), namespace: key.1.clone(), name: key.2.clone() };
            entries.get(key).filter(durable).map(put).or_else(|| old.as_ref().filter(durable).map(removal))
        });
        let records: Vec<Record> = records.collect();
        if records.is_empty() {
            return Ok(false);
        }
        let everything = || entries.values().filter(durable).map(put).collect();
        let written = fault::point("objects.changed").and_then(|()| self.journal.write(records, everything));
        self.journal_is_failing = written.is_err();
        written.map(|()| true)
    }
}
