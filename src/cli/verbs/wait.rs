//! `hull wait`.

use std::time::Duration;

use clap::Args;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use jiff::SignedDuration;
use serde_json::Value;

use super::client::{Client, query_for};
use super::format;
use super::get::Missing;
use super::jsonpath::Template;
use super::targets::Targets;
use crate::cli::print;
use crate::error::Result;
use crate::proto::hull::control::v1::get_request::Form;
use crate::standalone::kinds::Kind;
use crate::standalone::object::Json;
use crate::{bail, ensure};

const A_WEEK: Duration = Duration::from_secs(7 * 24 * 3600);

/// Reads `90s` or `1m30s`. As for kubectl, less than zero is a week.
pub fn duration(text: &str) -> Result<Duration, String> {
    let parsed = if text == "0" { Ok(SignedDuration::ZERO) } else { text.parse::<SignedDuration>() };
    Ok(parsed.map_err(|_| "write a duration with its unit, as in 30s or 2m")?.try_into().unwrap_or(A_WEEK))
}

/// Gives up on `work` after `limit`, unless that is zero.
pub async fn within<T>(limit: Duration, what: &str, work: impl Future<Output = Result<T>>) -> Result<T> {
    let limit = if limit.is_zero() { Duration::MAX } else { limit };
    tokio::time::timeout(limit, work).await.unwrap_or_else(|_| bail!(Timeout, "timed out waiting for {what}"))
}

#[derive(Clone)]
enum Goal {
    Create,
    Delete,
    Condition(String, String),
    Path(Template, Option<String>),
}

impl Goal {
    fn argument(text: &str) -> Result<Self, String> {
        Ok(match text.split_once('=').unwrap_or((text, "")) {
            ("create", "") => Self::Create,
            ("delete", "") => Self::Delete,
            ("condition", condition) if !condition.is_empty() => {
                let (kind, status) = condition.split_once('=').unwrap_or((condition, "true"));
                Self::Condition(kind.into(), status.into())
            }
            ("jsonpath", test) if !test.is_empty() => {
                let (path, value) = test
                    .split_once("}=")
                    .map_or((test, None), |(path, value)| (path, Some(value.trim_matches(['\'', '"']).into())));
                Self::Path(Template::of_path(path).map_err(|cause| cause.to_string())?, value)
            }
            _ => return Err("use create, delete, condition=TYPE[=STATUS] or jsonpath={PATH}[=VALUE]".into()),
        })
    }

    fn is_met(&self, object: &Value) -> bool {
        match self {
            Self::Create => true,
            Self::Delete => false,
            Self::Condition(kind, status) => {
                let observed = object["status"]["observedGeneration"].as_i64();
                let is = |field: &Value, wanted: &str| field.text().eq_ignore_ascii_case(wanted);
                let holds = object["status"]["conditions"]
                    .items()
                    .iter()
                    .any(|found| is(&found["type"], kind) && is(&found["status"], status));
                holds
                    && (object["kind"] == "Pod"
                        || observed.is_none_or(|observed| observed >= object["metadata"]["generation"].int()))
            }
            Self::Path(path, wanted) => {
                path.values(object).iter().any(|value| wanted.as_ref().is_none_or(|wanted| value.plain() == *wanted))
            }
        }
    }
}

#[derive(Args)]
pub struct Wait {
    /// TYPE[,TYPE…] [NAME…], or TYPE/NAME…
    #[arg(value_name = "WHAT")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
    /// create, delete, condition=TYPE[=STATUS] or jsonpath={PATH}[=VALUE]
    #[arg(long = "for", value_name = "GOAL", value_parser = Goal::argument)]
    goal: Goal,
    /// How long to wait; 0 checks once
    #[arg(long, default_value = "30s", value_parser = duration, allow_hyphen_values = true)]
    timeout: Duration,
}

impl Wait {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (mut objects, mut missing) = (Vec::new(), Missing::default());
        for query in self.targets.chosen_queries(&self.words)? {
            if matches!(self.goal, Goal::Create) && !self.timeout.is_zero() {
                let mut listings = client.listings(query.clone(), Form::Table, true).await?;
                let appears = async {
                    while listings.try_next().await?.is_some_and(|listing| listing.items.is_empty()) {}
                    Ok(())
                };
                within(self.timeout, "the object to be created", appears).await?;
            }
            objects.extend(missing.note(client.objects([query]).await)?.into_iter().flatten());
        }
        let awaits_absence = matches!(self.goal, Goal::Delete);
        missing.verdict(awaits_absence)?;
        ensure!(awaits_absence || !objects.is_empty(), NotFound, "no matching resources found");
        try_join_all(objects.iter().map(|object| self.wait_for(client, object))).await.map(drop)
    }

    async fn wait_for(&self, client: &Client, object: &Value) -> Result<()> {
        let what = format!("the condition on {}/{}", Kind::of(object).facts().plural, object.name());
        if !self.goal.is_met(object) {
            ensure!(!self.timeout.is_zero(), Timeout, "timed out waiting for {what}");
            let mut versions = client.versions(query_for(object)).await?;
            let is_met = |version: Option<Value>| match self.goal {
                Goal::Delete => version.is_none_or(|version| version.uid() != object.uid()),
                _ => version.is_some_and(|version| self.goal.is_met(&version)),
            };
            let reached = async {
                while !versions.try_next().await?.is_some_and(is_met) {}
                Ok(())
            };
            within(self.timeout, &what, reached).await?;
        }
        print::line(format_args!("{} condition met", format::reference(object)))
    }
}
