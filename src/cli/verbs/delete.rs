//! `hull delete`.

use std::time::Duration;

use clap::{ArgAction, Args};
use futures_util::TryStreamExt;

use super::apply::{DryRun, DryRunFlag};
use super::client::{Client, messages};
use super::get::Missing;
use super::targets::{Targets, kind_of};
use super::wait::{duration, within};
use crate::cli::print;
use crate::ensure;
use crate::error::Result;
use crate::proto::hull::control::v1::{self as api, delete_request::Cascade};

#[derive(Args)]
pub struct Delete {
    /// TYPE[,TYPE…] [NAME…], or TYPE/NAME…
    #[arg(value_name = "WHAT")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
    /// Seconds that pods get to stop in, instead of their own grace period
    #[arg(long, value_name = "SECONDS", allow_negative_numbers = true)]
    grace_period: Option<i32>,
    /// The same as --grace-period=1
    #[arg(long, conflicts_with = "grace_period")]
    now: bool,
    /// Drop pods from the lists at once, and kill them
    #[arg(long)]
    force: bool,
    /// What becomes of dependents: foreground also waits for them, and orphan keeps them
    #[arg(long, default_value = "background", value_parser = ["background", "foreground", "orphan"])]
    cascade: String,
    /// Return only once the objects are gone
    #[arg(long, action = ArgAction::Set, default_value = "true", default_missing_value = "true", num_args = 0..=1, require_equals = true)]
    wait: bool,
    /// How long to wait; 0 is for ever
    #[arg(long, default_value = "0", value_parser = duration)]
    timeout: Duration,
    /// A name that does not exist is no error
    #[arg(long, action = ArgAction::Set, default_value = "false", default_missing_value = "true", num_args = 0..=1, require_equals = true)]
    ignore_not_found: bool,
    #[command(flatten)]
    how: DryRunFlag,
}

impl Delete {
    pub async fn run(self, client: &Client) -> Result<()> {
        ensure!(
            !self.force || self.grace_period.is_none_or(|seconds| seconds <= 0),
            Invalid,
            "--force cannot go with a grace period"
        );
        let given = self.grace_period.filter(|seconds| *seconds >= 0).map(|seconds| i64::from(seconds.max(1)));
        let request = api::DeleteRequest {
            query: None,
            grace_seconds: if self.force { Some(0) } else { given.or(self.now.then_some(1)) },
            cascade: Cascade::from_str_name(&self.cascade.to_uppercase()).unwrap_or_default().into(),
            wait: self.wait,
            dry_run: self.how.dry_run != DryRun::None,
        };
        let mut queries = self.targets.chosen_queries(&self.words)?;
        // A namespace takes its contents along, which would then be reported as missing.
        queries.sort_by_key(|query| query.kind == "Namespace");
        let (mut missing, mut under_way, mut count) = (Missing::default(), Vec::new(), 0);
        for query in &queries {
            let answer =
                client.api().await?.delete(api::DeleteRequest { query: Some(query.clone()), ..request.clone() }).await;
            let Some(mut progress) = missing.note(messages(answer))? else { continue };
            for api::Outcome { kind, namespace, name, .. } in progress.try_next().await?.unwrap_or_default().outcomes {
                let place = if namespace.is_empty() { namespace } else { format!(" from {namespace} namespace") };
                let verb = if self.force { "force deleted" } else { "deleted" };
                print::line(format_args!(
                    "{} {name:?} {verb}{place}{}",
                    kind_of(&kind)?.singular(),
                    self.how.dry_run.suffix()
                ))?;
                count += 1;
            }
            under_way.push(progress);
        }
        if count == 0 && queries.iter().all(|query| query.name.is_none()) {
            print::line("No resources found")?;
        }
        let all_gone = futures_util::future::try_join_all(under_way.iter_mut().map(|progress| progress.try_next()));
        within(self.timeout, "the deletion", all_gone).await?;
        missing.verdict(self.ignore_not_found)
    }
}
