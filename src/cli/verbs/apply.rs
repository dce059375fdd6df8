//! `hull apply`.

use clap::{Args, ValueEnum};

use super::client::Client;
use super::format::{self, Format};
use super::input::Files;
use super::targets::{Namespace, kind_of, query};
use crate::cli::connect::refusal;
use crate::cli::print;
use crate::ensure;
use crate::error::Result;
use crate::proto::hull::control::v1 as api;
use crate::standalone::manifest::{self, Report};

#[derive(Clone, Copy, PartialEq, Eq, ValueEnum)]
pub enum DryRun {
    None,
    /// Check the input by itself; this needs no daemon
    Client,
    /// Also check it against the objects that exist
    Server,
}

impl DryRun {
    pub fn suffix(self) -> &'static str {
        match self {
            Self::None => "",
            Self::Client => " (dry run)",
            Self::Server => " (server dry run)",
        }
    }
}

#[derive(Args)]
pub struct DryRunFlag {
    /// Change nothing, and say what would happen
    #[arg(long, global = true, value_name = "HOW", default_value = "none", default_missing_value = "client", num_args = 0..=1, require_equals = true)]
    pub dry_run: DryRun,
}

/// The flags of the verbs that store manifests.
#[derive(Args)]
pub struct Storing {
    #[command(flatten)]
    pub namespace: Namespace,
    #[command(flatten)]
    how: DryRunFlag,
    /// Print the objects: json, yaml, name or jsonpath=TEMPLATE
    #[arg(short, long, global = true, value_name = "FORMAT", value_parser = Format::argument)]
    output: Option<Format>,
}

#[derive(Args)]
pub struct Apply {
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    storing: Storing,
}

impl Apply {
    pub async fn run(self, client: &Client) -> Result<()> {
        self.storing.store(client, self.files.read(self.storing.namespace.given.clone())?, false).await
    }
}

fn warn(warnings: &[String]) {
    warnings.iter().for_each(|warning| eprintln!("Warning: {}", print::inert(warning)));
}

impl Storing {
    pub async fn store(&self, client: &Client, manifests: api::Manifests, only_create: bool) -> Result<()> {
        let dry_run = self.how.dry_run;
        if dry_run == DryRun::Client {
            return self.check(&manifests);
        }
        ensure!(dry_run == DryRun::None || self.output.is_none(), Invalid, "-o needs --dry-run=client, or a real run");
        let request = api::ApplyRequest { manifests: Some(manifests), dry_run: dry_run == DryRun::Server, only_create };
        let answer = client.api().await?.apply(request).await.map_err(refusal)?.into_inner();
        warn(&answer.warnings);
        let (mut lines, mut queries) = (String::new(), Vec::new());
        for api::Outcome { kind, namespace, name, verb } in &answer.outcomes {
            lines += &format!("{}/{name} {verb}{}\n", kind_of(kind)?.singular(), dry_run.suffix());
            queries.push(query(kind_of(kind)?, namespace, Some(name)));
        }
        match &self.output {
            Some(format) => format.print(client.objects(queries).await?, false, true),
            None => print::out(lines),
        }
    }

    fn check(&self, manifests: &api::Manifests) -> Result<()> {
        let mut report = Report::default();
        let documents = manifest::read(&manifests.files, manifests.namespace.as_deref(), &mut report)?;
        for document in &documents {
            report.add(document, manifest::complete(document.kind, &mut document.object.clone()));
        }
        report.verdict()?;
        warn(&report.warnings);
        let objects: Vec<_> = documents.into_iter().map(|document| document.object).collect();
        match &self.output {
            Some(format) => format.print(objects, false, true),
            None => objects
                .iter()
                .try_for_each(|object| print::line(format_args!("{} created (dry run)", format::reference(object)))),
        }
    }
}
