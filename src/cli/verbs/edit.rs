//! `hull label` and `hull scale`.

use clap::Args;
use serde_json::{Map, Value, json};

use super::client::Client;
use super::format;
use super::targets::Targets;
use crate::cli::print;
use crate::ensure;
use crate::error::Result;
use crate::standalone::object::Json;

#[derive(Args)]
pub struct Label {
    /// TYPE NAME…, or TYPE/NAME…; then KEY=VALUE to set a label, or KEY- to remove one
    #[arg(value_name = "WHAT")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
    /// Allow a label's value to change
    #[arg(long)]
    overwrite: bool,
}

impl Label {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (changes, words): (Vec<String>, Vec<String>) =
            self.words.into_iter().partition(|word| word.contains('=') || word.ends_with('-'));
        ensure!(!changes.is_empty(), Invalid, "at least one label update is required");
        let change = |word: &String| match word.split_once('=') {
            Some((key, value)) => (key.to_owned(), value.into()),
            None => (word[..word.len() - 1].to_owned(), Value::Null),
        };
        let labels: Map<String, Value> = changes.iter().map(change).collect();
        let objects = client.targets(&self.targets, &words).await?;
        for (object, (key, value)) in objects.iter().flat_map(|object| labels.iter().map(move |label| (object, label)))
        {
            let old = &object.labels()[key];
            ensure!(
                self.overwrite || old.is_null() || value.is_null() || old == value,
                Invalid,
                "'{key}' already has a value ({}), and --overwrite is false",
                old.text()
            );
        }
        for object in &objects {
            let verb = match client.patch(object, json!({"metadata": {"labels": labels}})).await? {
                false => "not labeled",
                true if labels.values().all(Value::is_null) => "unlabeled",
                true => "labeled",
            };
            print::line(format_args!("{} {verb}", format::reference(object)))?;
        }
        Ok(())
    }
}

#[derive(Args)]
pub struct Scale {
    /// TYPE NAME…, or TYPE/NAME…
    #[arg(value_name = "WHAT")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
    /// The new number of pods
    #[arg(long, value_name = "COUNT")]
    replicas: u32,
    /// Scale only if this is the number now
    #[arg(long, value_name = "COUNT")]
    current_replicas: Option<i64>,
}

impl Scale {
    pub async fn run(self, client: &Client) -> Result<()> {
        let objects = client.targets(&self.targets, &self.words).await?;
        for object in &objects {
            let now = &object["spec"]["replicas"];
            ensure!(now.is_set(), Invalid, "{} cannot be scaled", format::reference(object));
            let expected = self.current_replicas.unwrap_or(now.int());
            ensure!(*now == expected, Precondition, "Expected replicas to be {expected}, was {now}");
        }
        for object in &objects {
            client.patch(object, json!({"spec": {"replicas": self.replicas}})).await?;
            print::line(format_args!("{} scaled", format::reference(object)))?;
        }
        Ok(())
    }
}
