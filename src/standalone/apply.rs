//! Brings documents into the store: merged with what is there, checked, and given what only the
//! server can give.

use serde_json::{Value, json};

use super::controllers;
use super::kinds::{Kind, Support};
use super::manifest::{self, Document, Findings, Report};
use super::object::{Json, Object, merge, new_uid, replacement, take};
use super::services;
use super::store::{Entry, Life, Objects};
use crate::ensure;
use crate::error::Result;
use crate::network::Ranges;

/// What to do about an object that already exists.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Mode {
    /// Update it.
    Apply,
    /// Refuse.
    Create,
    /// Refuse, unless it is a claim or a namespace. Only those two outlive the run.
    Run,
}

pub struct Outcome {
    pub object: Object,
    /// `created`, `configured` or `unchanged`.
    pub verb: &'static str,
}

/// Applies every document, or fails naming every problem; the caller then rolls back. Without
/// `ranges`, new Services get no address.
pub fn apply(
    objects: &mut Objects,
    documents: &[Document],
    mode: Mode,
    ranges: Option<Ranges>,
    report: &mut Report,
) -> Result<Vec<Outcome>> {
    let mut outcomes = Vec::new();
    for document in documents {
        let mut findings = Findings::default();
        let namespace = document.object.namespace();
        let comes_along =
            documents.iter().any(|other| other.kind == Kind::Namespace && other.object.name() == namespace);
        match objects.get(Kind::Namespace, "", namespace) {
            Some(found) if found.is_deleting() => {
                findings.error("metadata.namespace", format!("namespace {namespace:?} is being deleted"))
            }
            None if !namespace.is_empty() && !comes_along => {
                findings.error("metadata.namespace", Kind::Namespace.not_found(namespace))
            }
            _ => {}
        }
        report.add(document, findings);
        let (outcome, findings) = apply_one(objects, document, mode, ranges);
        report.add(document, findings);
        outcomes.extend(outcome);
    }
    // Now, so that no pod finds a claim from its own file unbound.
    controllers::bind_claims(objects);
    report.verdict().map(|()| outcomes)
}

fn apply_one(
    objects: &mut Objects,
    document: &Document,
    mode: Mode,
    ranges: Option<Ranges>,
) -> (Option<Outcome>, Findings) {
    let (kind, mut wanted) = (document.kind, document.object.clone());
    let version = take(&mut wanted["metadata"], "resourceVersion");
    let lasts = mode != Mode::Run || matches!(kind, Kind::PersistentVolumeClaim | Kind::Namespace);
    let entry = objects.entry(kind, wanted.namespace(), wanted.name()).cloned();
    let live = entry.as_ref().map(|entry| &entry.object);
    if let Some(entry) = &entry {
        let findings = conflicts(entry, &version, mode, lasts);
        if !findings.is_clean() {
            return (None, findings);
        }
        // A run uses a claim or a namespace that it finds, and leaves it as it is.
        if mode == Mode::Run {
            return (Some(Outcome { object: entry.object.clone(), verb: "unchanged" }), findings);
        }
    }
    let mut object = merged(entry.as_ref(), &wanted);
    let mut findings = admit(objects, kind, &mut object, live, ranges);
    if !findings.is_clean() {
        return (None, findings);
    }
    let outcome = match live {
        None => Outcome {
            object: objects.create(object, if lasts { Life::Durable } else { Life::Transient }),
            verb: "created",
        },
        Some(live) => {
            if live.is_deleting() {
                findings.warn("", "is being deleted; apply it again once it is gone");
            }
            update(objects, live, object)
        }
    };
    if lasts {
        objects.set_applied(&outcome.object, wanted);
    }
    (Some(outcome), findings)
}

/// Why a document that names this `version` may not touch the object that exists.
fn conflicts(entry: &Entry, version: &Value, mode: Mode, lasts: bool) -> Findings {
    let mut findings = Findings::default();
    findings.require(mode != Mode::Create, "", "already exists");
    findings.require(lasts, "", "already exists; delete it, or run in another namespace with --namespace");
    findings.require(!lasts || entry.life == Life::Durable, "", "belongs to a `hull run` that is under way");
    let fresh = version.is_null() || version == "" || *version == entry.object["metadata"]["resourceVersion"];
    findings.require(
        fresh,
        "metadata.resourceVersion",
        "conflict: the object has been modified; apply your changes to the latest version",
    );
    findings
}

/// The stored object with all of `wanted`, and without what only the last applied document had.
fn merged(entry: Option<&Entry>, wanted: &Value) -> Value {
    let mut object = entry.map_or(json!({}), |entry| Value::clone(&entry.object));
    // A strategy is replaced whole, or the old one's defaults would contradict a new type.
    for field in ["strategy", "updateStrategy"] {
        if entry.is_some() && wanted["spec"][field].is_set() {
            take(&mut object["spec"], field);
        }
    }
    let last_applied = entry.and_then(|entry| entry.applied.as_deref());
    merge(&mut object, &replacement(last_applied.unwrap_or(&json!({})), wanted));
    object
}

fn update(objects: &mut Objects, live: &Object, new: Value) -> Outcome {
    let object = objects.edit(live, |stored| *stored = new);
    Outcome { verb: if object == *live { "unchanged" } else { "configured" }, object }
}

/// Changes an object by a JSON merge patch. A `resourceVersion` in the patch must be the current one.
pub fn patch(objects: &mut Objects, live: &Object, patch: &Value) -> Result<Outcome> {
    let (kind, mut object) = (Kind::of(live), Value::clone(live));
    ensure!(kind.facts().support != Support::Internal, Invalid, "{} are made only by hull", kind.plural());
    ensure!(patch.is_object(), Invalid, "a patch must be a JSON object");
    merge(&mut object, patch);
    let same = |path: &str| object.at(path) == live.at(path);
    ensure!(
        same("metadata.resourceVersion"),
        Precondition,
        "{} {:?} has been modified; try again",
        kind.plural(),
        live.name()
    );
    let fixed = "apiVersion kind status metadata.name metadata.namespace metadata.uid metadata.generation \
                 metadata.creationTimestamp metadata.deletionTimestamp metadata.deletionGracePeriodSeconds";
    for path in fixed.split(' ') {
        ensure!(same(path), Invalid, "{path} cannot be patched");
    }
    if kind == Kind::Secret {
        manifest::defaults::fold_string_data(&mut object);
    }
    let mut report = Report::default();
    report.add(&Document::unfiled(kind, Value::clone(live)), admit(objects, kind, &mut object, Some(live), None));
    report.verdict()?;
    Ok(update(objects, live, object))
}

/// Completes and checks the object that is to replace `live`.
fn admit(objects: &Objects, kind: Kind, object: &mut Value, live: Option<&Object>, ranges: Option<Ranges>) -> Findings {
    let mut findings = manifest::complete(kind, object);
    if !findings.is_clean() {
        return findings;
    }
    match (kind, live) {
        (Kind::Service, _) => services::allocate(objects, object, live.map(|live| &**live), ranges, &mut findings),
        (Kind::Job, None) => {
            let generated = object["spec"]["selector"].is_null() || object["spec"]["manualSelector"].flag();
            findings.require(
                generated,
                "spec.selector",
                "is generated; remove it and the controller-uid labels, or set manualSelector",
            );
            object["metadata"]["uid"] = new_uid().into();
            controllers::give_job_its_selector(object);
        }
        _ => {}
    }
    if let Some(live) = live {
        manifest::check_update(kind, live, object, &mut findings);
    }
    findings
}
