//! Applying, patching, listing and deleting objects.

use std::collections::HashSet;
use std::sync::Arc;

use futures_util::stream::{self, StreamExt};
use serde_json::Value;
use tokio_stream::wrappers::ReceiverStream;

use super::Messages;
use super::query::Query;
use crate::error::Result;
use crate::proto::hull::control::v1::{self as api, delete_request::Cascade, get_request::Form};
use crate::standalone::apply::{self, Mode, Outcome};
use crate::standalone::kinds::Kind;
use crate::standalone::manifest::{self, Document, Report};
use crate::standalone::object::{Json, Object};
use crate::standalone::store::{Change, Life, Objects, PERMANENT_NAMESPACES};
use crate::standalone::{Duty, Standalone, columns};
use crate::task::blocking;
use crate::{ensure, error};

fn outcome(object: &Value, verb: &str) -> api::Outcome {
    api::Outcome {
        kind: object["kind"].plain(),
        namespace: object.namespace().into(),
        name: object.name().into(),
        verb: verb.into(),
    }
}

fn outcomes(outcomes: &[Outcome], warnings: Vec<String>) -> api::Outcomes {
    api::Outcomes { outcomes: outcomes.iter().map(|done| outcome(&done.object, done.verb)).collect(), warnings }
}

/// An on-demand daemon would take an object and then leave without running it.
fn ensure_serving(standalone: &Standalone) -> Result<()> {
    ensure!(matches!(standalone.duty, Duty::Serve { .. }), Precondition, "this needs the daemon: start `hull serve`");
    Ok(())
}

/// Reads manifests off the async threads.
pub async fn read(manifests: api::Manifests) -> Result<(Vec<Document>, Report)> {
    let mut report = Report::default();
    blocking(move || Ok((manifest::read(&manifests.files, manifests.namespace.as_deref(), &mut report)?, report))).await
}

/// Stores the documents, or with `dry_run` only says what that would do. Also returns the warnings.
pub async fn store(
    standalone: &Arc<Standalone>,
    documents: Vec<Document>,
    report: Report,
    mode: Mode,
    dry_run: bool,
) -> Result<(Vec<Outcome>, Vec<String>)> {
    let needs_addresses = documents.iter().any(|document| document.kind == Kind::Service);
    let documents = Arc::new(documents);
    let attempt = |ranges, keep: bool| {
        let (store, documents, mut report) = (standalone.store.clone(), documents.clone(), report.clone());
        blocking(move || {
            store.commit(|objects| {
                let outcomes = apply::apply(objects, &documents, mode, ranges, &mut report)?;
                if !keep {
                    objects.roll_back();
                }
                Ok((outcomes, report.warnings))
            })
        })
    };
    if dry_run || !needs_addresses {
        return attempt(None, !dry_run).await;
    }
    // Addresses need the bridge, which bad input must not bring up.
    attempt(None, false).await?;
    attempt(Some(standalone.runtime.network().built_in().ranges().await?), true).await
}

pub async fn apply(standalone: &Arc<Standalone>, request: api::ApplyRequest) -> Result<api::Outcomes> {
    ensure_serving(standalone)?;
    let (documents, report) = read(request.manifests.unwrap_or_default()).await?;
    let mode = if request.only_create { Mode::Create } else { Mode::Apply };
    let (done, warnings) = store(standalone, documents, report, mode, request.dry_run).await?;
    if done.iter().any(|done| done.object["kind"] == "Service") {
        standalone.until_routed().await;
    }
    Ok(outcomes(&done, warnings))
}

pub async fn patch(standalone: &Arc<Standalone>, request: api::PatchRequest) -> Result<api::Outcomes> {
    let (query, patch, store) =
        (Query::new(request.query)?, serde_json::from_slice(&request.merge_patch)?, standalone.store.clone());
    let patch_all = move |objects: &mut Objects| {
        query.find(objects)?.iter().map(|live| apply::patch(objects, live, &patch)).collect()
    };
    let done: Vec<Outcome> = blocking(move || store.commit(patch_all)).await?;
    Ok(outcomes(&done, Vec::new()))
}

pub fn get(standalone: &Standalone, request: api::GetRequest) -> Result<Messages<api::Listing>> {
    let (form, query) = (request.form(), Query::new(request.query)?);
    let kind = query.kind;
    if !request.watch {
        let found = standalone.store.read(|objects| query.find(objects))?;
        return Ok(stream::iter([Ok(listing(kind, form, &found, false))]).boxed());
    }
    let (found, changes) = standalone.store.watch(&[kind], |objects| query.list(objects));
    let later = ReceiverStream::new(changes).filter_map(move |Change { object, old, is_gone, .. }| {
        // An object that stops matching is gone as far as this watcher goes.
        let (matches, matched) = (query.matches(&object), old.is_some_and(|old| query.matches(&old)));
        std::future::ready((matches || matched).then(|| Ok(listing(kind, form, &[object], is_gone || !matches))))
    });
    let overrun = stream::iter([Err(error!(Failed, "the watch fell too far behind"))]);
    Ok(stream::iter([Ok(listing(kind, form, &found, false))]).chain(later).chain(overrun).boxed())
}

fn listing(kind: Kind, form: Form, objects: &[Object], is_gone: bool) -> api::Listing {
    let (usual, wide) = columns::of(kind);
    let shown = || usual.iter().chain(wide.iter().filter(|_| form == Form::WideTable));
    let item = |object: &Object| {
        let item = api::Item {
            namespace: object.namespace().into(),
            name: object.name().into(),
            is_gone,
            ..Default::default()
        };
        match form {
            Form::Objects => api::Item { json: serde_json::to_vec(object).unwrap_or_default(), ..item },
            _ => api::Item {
                cells: shown().map(|(_, cell)| cell(object)).collect(),
                labels: object.labels().text_map(),
                ..item
            },
        }
    };
    api::Listing {
        headings: shown().map(|(heading, _)| (*heading).into()).collect(),
        items: objects.iter().map(item).collect(),
    }
}

pub async fn delete(standalone: &Arc<Standalone>, request: api::DeleteRequest) -> Result<Messages<api::Outcomes>> {
    let (cascade, query, store) = (request.cascade(), Query::new(request.query)?, standalone.store.clone());
    ensure!(query.kind != Kind::Event, Invalid, "events are dropped only by age");
    let (found, awaited) = store.change(|objects| -> Result<_> {
        let found = query.find(objects)?;
        for object in &found {
            let permanent = query.kind == Kind::Namespace && PERMANENT_NAMESPACES.contains(&object.name());
            ensure!(!permanent, Invalid, "namespace {:?} may not be deleted", object.name());
            if objects.life(object) == Life::Durable && query.kind != Kind::PersistentVolumeClaim {
                ensure_serving(standalone)?;
            }
        }
        let mut awaited = found.clone();
        if cascade == Cascade::Foreground {
            awaited = descendants(objects, awaited);
        }
        for object in found.iter().filter(|_| !request.dry_run) {
            if cascade == Cascade::Orphan {
                dependents(objects, std::slice::from_ref(object))
                    .iter()
                    .for_each(|dependent| objects.disown(dependent, object.uid()));
            }
            objects.delete(object, request.grace_seconds);
        }
        Ok((found, awaited))
    })?;
    blocking(move || store.flush()).await?;
    let deleted = api::Outcomes {
        outcomes: found.iter().map(|object| outcome(object, "deleted")).collect(),
        warnings: Vec::new(),
    };
    let standalone = standalone.clone();
    let wait = async move {
        for object in awaited.iter().filter(|_| request.wait && !request.dry_run) {
            standalone.store.until(|objects| objects.current(object).is_none().then_some(())).await;
        }
        if query.kind == Kind::Service {
            standalone.until_routed().await;
        }
    };
    Ok(stream::iter([Ok(deleted)]).chain(stream::once(wait).filter_map(async |()| None)).boxed())
}

fn dependents(objects: &Objects, owners: &[Object]) -> Vec<Object> {
    let uids: HashSet<&str> = owners.iter().map(|owner| owner.uid()).collect();
    let is_owned = |object: &&Object| {
        object["metadata"]["ownerReferences"].items().iter().any(|owner| uids.contains(owner["uid"].text()))
    };
    objects.all().filter(is_owned).filter(|object| !uids.contains(object.uid())).cloned().collect()
}

/// These objects, and all that they own at any depth.
fn descendants(objects: &Objects, mut family: Vec<Object>) -> Vec<Object> {
    loop {
        match dependents(objects, &family) {
            none if none.is_empty() => return family,
            more => family.extend(more),
        }
    }
}
