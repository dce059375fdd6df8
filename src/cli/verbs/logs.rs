//! `hull logs`.

use std::time::Duration;

use clap::Args;
use futures_util::TryStreamExt;
use futures_util::future::try_join_all;
use jiff::Timestamp;

use super::client::{Client, container_name, messages};
use super::lines::Lines;
use super::targets::{Namespace, query};
use super::wait::duration;
use crate::cli::print;
use crate::error::Result;
use crate::proto::hull::control::v1 as api;
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, containers};

const TAIL_WITH_SELECTOR: i64 = 10;

#[derive(Args)]
pub struct Logs {
    /// A pod, or TYPE/NAME for one of a workload's pods
    #[arg(required_unless_present = "selector", conflicts_with = "selector")]
    pod: Option<String>,
    #[arg(value_name = "CONTAINER", conflicts_with = "container", hide = true)]
    second: Option<String>,
    #[command(flatten)]
    namespace: Namespace,
    /// The container [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    /// Every container of the pod
    #[arg(long, conflicts_with = "container")]
    all_containers: bool,
    /// Every pod with these labels
    #[arg(short = 'l', long)]
    selector: Option<String>,
    /// Keep printing until the container ends
    #[arg(short, long)]
    follow: bool,
    /// The container's previous run
    #[arg(short, long)]
    previous: bool,
    /// Only the last lines [default: all, or 10 with a selector]
    #[arg(long, value_name = "LINES", allow_negative_numbers = true)]
    tail: Option<i64>,
    /// Only lines newer than this, as in 5m
    #[arg(long, value_name = "DURATION", value_parser = duration, conflicts_with = "since_time")]
    since: Option<Duration>,
    /// Only lines from this RFC 3339 time on
    #[arg(long, value_name = "TIME")]
    since_time: Option<Timestamp>,
    /// Start each line with its time
    #[arg(long)]
    timestamps: bool,
    /// Start each line with its pod and container
    #[arg(long)]
    prefix: bool,
}

impl Logs {
    pub async fn run(self, client: &Client) -> Result<()> {
        let namespace = self.namespace.name();
        let pods = match (&self.pod, self.selector.clone()) {
            (Some(word), _) => vec![client.pod(namespace, word).await?.1],
            (None, selector) => {
                client
                    .objects([api::Query {
                        label_selector: selector.unwrap_or_default(),
                        ..query(Kind::Pod, namespace, None)
                    }])
                    .await?
            }
        };
        let mut names = Vec::new();
        for pod in &pods {
            match self.all_containers {
                true => names.extend(
                    containers(&pod["spec"]).map(|container| container_name(pod, Some(container["name"].text()), true)),
                ),
                false => names.push(container_name(pod, self.container.as_deref().or(self.second.as_deref()), false)),
            }
        }
        if names.is_empty() {
            eprintln!("No resources found in {namespace} namespace.");
        }
        let prints = names.iter().map(|name| self.print(client, name, names.len() > 1));
        if self.follow {
            return try_join_all(prints).await.map(drop);
        }
        for print in prints {
            print.await?;
        }
        Ok(())
    }

    async fn print(&self, client: &Client, name: &api::ContainerName, is_one_of_many: bool) -> Result<()> {
        let since = self.since.map(|since| Timestamp::now().as_second() - since.as_secs() as i64);
        let request = api::LogsRequest {
            name: Some(name.clone()),
            follow: self.follow,
            previous: self.previous,
            timestamps: self.timestamps,
            tail: self
                .tail
                .or(self.selector.as_ref().map(|_| TAIL_WITH_SELECTOR))
                .and_then(|lines| lines.try_into().ok()),
            since_unix_seconds: since.or(self.since_time.map(|time| time.as_second())),
        };
        let mut outputs = messages(client.api().await?.logs(request).await)?;
        let prefix = if self.prefix { format!("[pod/{}/{}] ", name.pod, name.container) } else { String::new() };
        let mut lines = Lines::default();
        while let Some(output) = outputs.try_next().await? {
            print::out(if self.prefix || is_one_of_many { lines.feed(&prefix, &output.data) } else { output.data })?;
        }
        print::out(lines.finish(&prefix))
    }
}
