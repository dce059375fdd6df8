//! Manifests in: files become documents, and documents become checked objects with their defaults.

pub mod defaults;
pub mod names;
mod pod_rules;
mod rules;
mod scalars;
mod schema;
mod yaml;

use std::collections::HashMap;
use std::fmt::Display;
use std::sync::Arc;

use serde_json::{Value, json};

pub use rules::check_update;

use super::kinds::{Kind, Support};
use super::object::{Json, take};
use crate::error::Result;
use crate::proto::hull::control::v1::File;
use crate::{bail, ensure};

/// The most that one command reads, over all its files.
pub const MAX_INPUT: usize = 8 << 20;
const MAX_REPORTED: usize = 50;
/// Metadata that a manifest may hold because it was printed from a cluster.
const SET_BY_SERVER: [&str; 7] = [
    "uid",
    "creationTimestamp",
    "deletionTimestamp",
    "deletionGracePeriodSeconds",
    "generation",
    "managedFields",
    "selfLink",
];

/// Whether a folder's entry is read as a manifest.
pub fn has_manifest_extension(path: &std::path::Path) -> bool {
    path.extension().is_some_and(|end| end == "yaml" || end == "yml" || end == "json")
}

fn join(path: &str, key: &str) -> String {
    if path.is_empty() { key.into() } else { format!("{path}.{key}") }
}

/// What is wrong or doubtful in one object, by field path.
#[derive(Default)]
pub struct Findings {
    errors: Vec<(String, String)>,
    warnings: Vec<(String, String)>,
}

impl Findings {
    pub fn error(&mut self, path: impl Display, message: impl Display) {
        self.errors.push((path.to_string(), message.to_string()));
    }

    pub fn warn(&mut self, path: impl Display, message: impl Display) {
        self.warnings.push((path.to_string(), message.to_string()));
    }

    pub fn require(&mut self, holds: bool, path: impl Display, rule: &str) {
        if !holds {
            self.error(path, rule);
        }
    }

    pub fn is_clean(&self) -> bool {
        self.errors.is_empty()
    }
}

/// Findings of a whole input, as lines for the user.
#[derive(Clone, Default)]
pub struct Report {
    errors: Vec<String>,
    pub warnings: Vec<String>,
}

impl Report {
    pub fn add(&mut self, document: &Document, findings: Findings) {
        for (found, lines) in [(findings.errors, &mut self.errors), (findings.warnings, &mut self.warnings)] {
            lines.extend(found.iter().map(|(path, message)| format!("{}: {message}", document.locate(path))));
        }
    }

    /// Fails with every error so far, one on each line.
    pub fn verdict(&self) -> Result<()> {
        let more = self.errors.len().saturating_sub(MAX_REPORTED);
        let tail = if more > 0 { format!("\n… and {more} more") } else { String::new() };
        let shown = self.errors.iter().take(MAX_REPORTED).map(|line| line.chars().take(500).collect::<String>());
        ensure!(self.errors.is_empty(), Invalid, "{}{tail}", shown.collect::<Vec<_>>().join("\n"));
        Ok(())
    }
}

/// One object as its file has it: of a known kind and with a name, but not checked further.
pub struct Document {
    pub kind: Kind,
    pub object: Value,
    file: String,
    lines: Arc<HashMap<String, usize>>,
    /// The object's path within a List.
    prefix: String,
}

impl Document {
    /// An object that comes from no file.
    pub fn unfiled(kind: Kind, object: Value) -> Self {
        Self { kind, object, file: String::new(), lines: Arc::default(), prefix: String::new() }
    }

    /// As in `web.yaml:12: Pod "web": spec.containers[0].image`. A field that the file lacks has the
    /// line of the nearest one around it.
    pub fn locate(&self, path: &str) -> String {
        let full = join(&self.prefix, path);
        let ends = full.rmatch_indices(['.', '[']).map(|(end, _)| end);
        let line = [full.len()].into_iter().chain(ends).chain([0]).find_map(|end| self.lines.get(&full[..end]));
        let place =
            line.filter(|_| !self.file.is_empty()).map_or(self.file.clone(), |line| format!("{}:{line}", self.file));
        let subject = match (self.object["kind"].text(), self.object.name()) {
            (kind, "") => kind.to_owned(),
            (kind, name) => format!("{kind} {name:?}").trim_start().to_owned(),
        };
        [place, subject, path.to_owned()].into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(": ")
    }
}

/// Reads files into documents. Objects that name no namespace get `namespace`, or else `default`.
pub fn read(files: &[File], namespace: Option<&str>, report: &mut Report) -> Result<Vec<Document>> {
    let size: usize = files.iter().map(|file| file.content.len()).sum();
    ensure!(size <= MAX_INPUT, Invalid, "the input is larger than the limit of {} MiB", MAX_INPUT >> 20);
    let (mut documents, mut spent) = (Vec::new(), 0);
    for file in files {
        let at = |remark: yaml::Remark| format!("{}:{}: {}", file.name, remark.line, remark.message);
        let parsed =
            yaml::parse(&file.content, &mut spent).map_err(|remark| report.errors.push(at(remark))).unwrap_or_default();
        for parsed in parsed.into_iter().filter(|parsed| parsed.value.is_set()) {
            report.warnings.extend(parsed.warnings.into_iter().map(at));
            let lines = Arc::new(parsed.lines);
            for (prefix, object) in unlist(String::new(), parsed.value) {
                let mut document =
                    Document { kind: Kind::Pod, object, file: file.name.clone(), lines: lines.clone(), prefix };
                let mut findings = Findings::default();
                match identify(&mut document.object, namespace) {
                    Ok(kind) => document.kind = kind,
                    Err((path, problem)) => findings.error(path, problem),
                }
                let known = findings.is_clean();
                report.add(&document, findings);
                documents.extend(known.then_some(document));
            }
        }
    }
    if documents.is_empty() {
        report.verdict()?;
        bail!(Invalid, "no objects in {}", files.iter().map(|file| file.name.as_str()).collect::<Vec<_>>().join(", "));
    }
    Ok(documents)
}

/// The objects in a document, with their paths: itself, or the items of a List.
fn unlist(path: String, mut value: Value) -> Vec<(String, Value)> {
    if !value["kind"].text().ends_with("List") || !(value["items"].is_array() || value["items"].is_null()) {
        return vec![(path, value)];
    }
    let Value::Array(items) = take(&mut value, "items") else { return Vec::new() };
    items
        .into_iter()
        .enumerate()
        .flat_map(|(index, item)| unlist(join(&path, &format!("items[{index}]")), item))
        .collect()
}

/// Finds an object's kind, settles its namespace, and drops what only a server sets.
fn identify(object: &mut Value, namespace: Option<&str>) -> Result<Kind, (&'static str, String)> {
    if !object.is_object() {
        return Err(("", scalars::mismatch("a map", object).replace("a map,", "an object with apiVersion and kind,")));
    }
    let kind = known_kind(object["kind"].text()).map_err(|problem| ("kind", problem))?;
    let (version, facts) = (object["apiVersion"].text(), kind.facts());
    if version != facts.api_version && (kind, version) != (Kind::HorizontalPodAutoscaler, "autoscaling/v1") {
        return Err(("apiVersion", format!("must be {:?}", facts.api_version)));
    }
    let metadata = &object["metadata"];
    match &metadata["name"] {
        Value::String(name) if !name.is_empty() => {}
        Value::Null if metadata["generateName"].is_set() => {
            return Err(("metadata.generateName", "cannot be applied; give a name".into()));
        }
        Value::Null | Value::String(_) => return Err(("metadata.name", "required".into())),
        other => return Err(("metadata.name", scalars::mismatch("text", other))),
    }
    match (take(&mut object["metadata"], "namespace"), namespace) {
        _ if !facts.namespaced => {}
        (own, _) if own.is_null() || own == "" => {
            object["metadata"]["namespace"] = json!(namespace.unwrap_or("default"))
        }
        (own, Some(given)) if own != given => {
            return Err(("metadata.namespace", format!("{own} is not the namespace given, {given:?}")));
        }
        (own, _) => object["metadata"]["namespace"] = own,
    }
    take(object, "status");
    for field in SET_BY_SERVER {
        take(&mut object["metadata"], field);
    }
    if kind == Kind::Secret {
        defaults::fold_string_data(object);
    }
    Ok(kind)
}

fn known_kind(name: &str) -> Result<Kind, String> {
    let usable = || Kind::ALL.iter().filter(|kind| kind.facts().support != Support::Internal);
    if let Some(kind) = usable().find(|kind| kind.facts().name == name) {
        return Ok(*kind);
    }
    Err(match (name, names::nearest(name, usable().map(|kind| kind.facts().name))) {
        ("", _) => "required".into(),
        ("ReplicationController", _) => "not supported; use a Deployment".into(),
        ("Kustomization", _) => "not supported; run `kubectl kustomize FOLDER | hull apply -f -`".into(),
        ("NetworkPolicy", _) => {
            "not supported: it promises isolation that the built-in network does not enforce".into()
        }
        (_, Some(nearest)) => format!("unknown kind; did you mean {nearest:?}?"),
        (_, None) => "not supported on one machine".into(),
    })
}

/// Checks an object by itself, and gives it its defaults.
pub fn complete(kind: Kind, object: &mut Value) -> Findings {
    let mut findings = Findings::default();
    schema::conform(object, kind.facts().name, "", &mut findings);
    if findings.is_clean() {
        defaults::fill(kind, object);
        rules::check(kind, object, &mut findings);
    }
    findings
}
