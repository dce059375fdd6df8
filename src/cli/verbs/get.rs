//! `hull get`.

use clap::Args;
use futures_util::TryStreamExt;

use super::client::{Client, parse};
use super::format::Format;
use super::targets::{Targets, kind_of};
use crate::cli::print::{self, Table};
use crate::error::{self, Error, Result};
use crate::proto::hull::control::v1::{self as api, get_request::Form};
use crate::standalone::columns::or_none;
use crate::standalone::kinds::Kind;
use crate::{bail, ensure};

#[derive(Args)]
pub struct Get {
    /// TYPE[,TYPE…] [NAME…], or TYPE/NAME…; the type `all` is every workload and Service
    #[arg(value_name = "WHAT")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
    /// wide, json, yaml, name, jsonpath=TEMPLATE or custom-columns=HEADING:PATH,…
    #[arg(short, long, value_name = "FORMAT", value_parser = Format::argument)]
    output: Option<Format>,
    /// Keep printing changes
    #[arg(short, long)]
    watch: bool,
    /// Add a column with all labels
    #[arg(long)]
    show_labels: bool,
    /// Add a column for each of these labels
    #[arg(short = 'L', long, value_name = "LABELS", value_delimiter = ',')]
    label_columns: Vec<String>,
    /// Leave out the headings
    #[arg(long)]
    no_headers: bool,
    /// A name that does not exist is no error
    #[arg(long)]
    ignore_not_found: bool,
}

/// Collects "not found" errors, so that a command can go on to its other names.
#[derive(Default)]
pub struct Missing(Vec<String>);

impl Missing {
    pub fn note<T>(&mut self, outcome: Result<T>) -> Result<Option<T>> {
        match outcome {
            Err(cause) if cause.kind() == error::Kind::NotFound => {
                self.0.push(cause.to_string());
                Ok(None)
            }
            other => other.map(Some),
        }
    }

    pub fn verdict(self, ignore: bool) -> Result<()> {
        if ignore || self.0.is_empty() { Ok(()) } else { Err(Error::new(error::Kind::NotFound, self.0.join("\n"))) }
    }
}

impl Get {
    pub async fn run(self, client: &Client) -> Result<()> {
        let queries = self.targets.queries(&self.words)?;
        let form = match self.output {
            None => Form::Table,
            Some(Format::Wide) => Form::WideTable,
            Some(_) => Form::Objects,
        };
        if self.watch {
            let [query] = &queries[..] else { bail!(Invalid, "watch is only supported on one type or one object") };
            return self.follow(client, query, form).await;
        }
        let (mut missing, mut found) = (Missing::default(), Vec::<(Kind, api::Listing)>::new());
        for query in &queries {
            let (kind, listing) =
                (kind_of(&query.kind)?, missing.note(client.listing(query.clone(), form).await)?.unwrap_or_default());
            match found.last_mut().filter(|(last, _)| *last == kind) {
                Some((_, earlier)) => earlier.items.extend(listing.items),
                None => found.extend((!listing.items.is_empty()).then_some((kind, listing))),
            }
        }
        let by_name = queries.iter().all(|query| query.name.is_some());
        if let Some(format) = self.output.as_ref().filter(|_| form == Form::Objects && !(by_name && found.is_empty())) {
            let objects = found.iter().flat_map(|(_, listing)| &listing.items).map(parse).collect::<Result<_>>()?;
            format.print(objects, !by_name || queries.len() > 1, !self.no_headers)?;
        } else if found.is_empty() && !by_name && !self.ignore_not_found {
            let is_scoped = !self.targets.all_namespaces && kind_of(&queries[0].kind)?.facts().namespaced;
            eprintln!(
                "No resources found{}",
                if is_scoped { format!(" in {} namespace.", self.targets.namespace.name()) } else { String::new() }
            );
        } else {
            let with_kind = queries.iter().any(|query| query.kind != queries[0].kind);
            let tables = found
                .iter()
                .map(|(kind, listing)| Table::default().render(self.rows(*kind, listing, with_kind, !self.no_headers)));
            print::out(tables.collect::<Vec<_>>().join(if self.no_headers { "" } else { "\n" }))?;
        }
        missing.verdict(self.ignore_not_found)
    }

    async fn follow(&self, client: &Client, query: &api::Query, form: Form) -> Result<()> {
        let (kind, mut table, mut printed) = (kind_of(&query.kind)?, Table::default(), false);
        let mut listings = client.listings(query.clone(), form, true).await?;
        while let Some(listing) = listings.try_next().await? {
            if let Some(name) = query.name.as_ref().filter(|_| !self.ignore_not_found) {
                ensure!(!listing.items.is_empty(), NotFound, "{}", kind.not_found(name));
            }
            match self.output.as_ref().filter(|_| form == Form::Objects) {
                None if listing.items.is_empty() => {}
                None => print::out(table.render(self.rows(
                    kind,
                    &listing,
                    false,
                    !std::mem::replace(&mut printed, true) && !self.no_headers,
                )))?,
                Some(format) => {
                    for item in &listing.items {
                        if matches!(format, Format::Yaml) && printed {
                            print::line("---")?;
                        }
                        format.print(
                            vec![parse(item)?],
                            false,
                            !std::mem::replace(&mut printed, true) && !self.no_headers,
                        )?;
                    }
                }
            }
        }
        bail!(Failed, "the daemon hung up")
    }

    fn rows(&self, kind: Kind, listing: &api::Listing, with_kind: bool, with_headings: bool) -> Vec<Vec<String>> {
        let row = |namespace: &str, name: String, cells: &[String], chosen: Vec<String>, labels: String| {
            let namespace = (self.targets.all_namespaces && kind.facts().namespaced).then(|| namespace.to_owned());
            let lead = namespace.into_iter().chain((kind != Kind::Event).then_some(name));
            lead.chain(cells.iter().cloned()).chain(chosen).chain(self.show_labels.then_some(labels)).collect()
        };
        let chosen = self.label_columns.iter().map(|key| key.rsplit('/').next().unwrap_or(key).to_uppercase());
        let headings = with_headings
            .then(|| row("NAMESPACE", "NAME".into(), &listing.headings, chosen.collect(), "LABELS".into()));
        let rows = listing.items.iter().map(|item| {
            let name = if with_kind { format!("{}/{}", kind.singular(), item.name) } else { item.name.clone() };
            let chosen = self.label_columns.iter().map(|key| item.labels.get(key).cloned().unwrap_or_default());
            let labels: Vec<String> = item.labels.iter().map(|(key, value)| format!("{key}={value}")).collect();
            row(&item.namespace, name, &item.cells, chosen.collect(), or_none(labels.join(",")))
        });
        headings.into_iter().chain(rows).collect()
    }
}
