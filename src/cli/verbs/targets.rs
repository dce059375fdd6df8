//! Which objects a command line means: `pods`, `pod web db`, `deploy/web svc/web`, `-l`, `-f`.

use clap::Args;

use super::input::Files;
use crate::error::Result;
use crate::proto::hull::control::v1::Query;
use crate::standalone::kinds::Kind;
use crate::standalone::manifest::{self, Report};
use crate::standalone::object::Json;
use crate::{ensure, error};

#[derive(Args)]
pub struct Namespace {
    /// The namespace [default: default]
    #[arg(short = 'n', long = "namespace", value_name = "NAME", global = true)]
    pub given: Option<String>,
}

impl Namespace {
    pub fn name(&self) -> &str {
        self.given.as_deref().unwrap_or("default")
    }
}

#[derive(Args)]
pub struct Targets {
    #[command(flatten)]
    pub namespace: Namespace,
    /// Look in every namespace
    #[arg(short = 'A', long)]
    pub all_namespaces: bool,
    /// Choose by labels, as in 'app=web,tier in (a,b),!canary'
    #[arg(short = 'l', long, default_value = "", hide_default_value = true)]
    selector: String,
    /// Choose by fields, as in status.phase=Running
    #[arg(long, value_name = "SELECTOR", default_value = "", hide_default_value = true)]
    field_selector: String,
    /// Choose every object of the types
    #[arg(long)]
    all: bool,
    #[command(flatten)]
    files: Files,
}

pub fn query(kind: Kind, namespace: &str, name: Option<&str>) -> Query {
    Query {
        kind: kind.facts().name.into(),
        namespace: Some(namespace.into()),
        name: name.map(Into::into),
        ..Default::default()
    }
}

pub fn kind_of(name: &str) -> Result<Kind> {
    Kind::named(name).ok_or_else(|| error!(Failed, "the daemon knows a kind {name:?} that this hull does not"))
}

impl Targets {
    /// A type without a name means all its objects.
    pub fn queries(&self, words: &[String]) -> Result<Vec<Query>> {
        let mut queries = if self.files.files.is_empty() { self.named(words)? } else { self.in_files(words)? };
        for query in &mut queries {
            let filters = self.all || !self.selector.is_empty();
            ensure!(query.name.is_none() || !filters, Invalid, "a name cannot go with a selector or --all");
            if self.all_namespaces && kind_of(&query.kind)?.facts().namespaced {
                ensure!(query.name.is_none(), Invalid, "a resource cannot be retrieved by name across all namespaces");
                query.namespace = None;
            }
            (query.label_selector, query.field_selector) = (self.selector.clone(), self.field_selector.clone());
        }
        Ok(queries)
    }

    /// For verbs that act: a type without a name needs a selector or `--all`.
    pub fn chosen_queries(&self, words: &[String]) -> Result<Vec<Query>> {
        let (queries, chooses) =
            (self.queries(words)?, self.all || !self.selector.is_empty() || !self.field_selector.is_empty());
        ensure!(
            chooses || queries.iter().all(|query| query.name.is_some()),
            Invalid,
            "give a name, a selector with -l, or --all"
        );
        Ok(queries)
    }

    fn named(&self, words: &[String]) -> Result<Vec<Query>> {
        let namespace = self.namespace.name();
        let (types, names) = words
            .split_first()
            .ok_or_else(|| error!(Invalid, "name a type of resource, such as pods, or a file with -f"))?;
        if words.iter().any(|word| word.contains('/')) {
            let one = |word: &String| {
                let (kind, name) = word
                    .split_once('/')
                    .ok_or_else(|| error!(Invalid, "write all arguments as TYPE/NAME, or none: {word:?}"))?;
                Ok(query(Kind::from_argument(kind)?, namespace, Some(name)))
            };
            return words.iter().map(one).collect();
        }
        let mut queries = Vec::new();
        for word in types.split(',') {
            for kind in if word == "all" { Kind::WORKLOADS.to_vec() } else { vec![Kind::from_argument(word)?] } {
                queries.extend(names.is_empty().then(|| query(kind, namespace, None)));
                queries.extend(names.iter().map(|name| query(kind, namespace, Some(name))));
            }
        }
        Ok(queries)
    }

    fn in_files(&self, words: &[String]) -> Result<Vec<Query>> {
        ensure!(words.is_empty(), Invalid, "names cannot go with -f");
        let (manifests, mut report) = (self.files.read(self.namespace.given.clone())?, Report::default());
        let documents = manifest::read(&manifests.files, manifests.namespace.as_deref(), &mut report)?;
        report.verdict()?;
        Ok(documents
            .iter()
            .map(|document| query(document.kind, document.object.namespace(), Some(document.object.name())))
            .collect())
    }
}
