//! `hull rollout`.

use std::collections::BTreeMap;
use std::time::Duration;

use clap::{ArgAction, Args, Subcommand};
use futures_util::TryStreamExt;
use jiff::Timestamp;
use serde_json::{Value, json};

use super::client::{Client, query_for};
use super::describe;
use super::format;
use super::targets::Targets;
use super::wait::{duration, within};
use crate::cli::print::{self, Table};
use crate::error::Result;
use crate::standalone::columns::or_none;
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, replacement, take};
use crate::standalone::{CHANGE_CAUSE, REVISION, TEMPLATE_HASH};
use crate::{bail, ensure, error};

#[derive(Args)]
pub struct Workloads {
    /// TYPE [NAME…], or TYPE/NAME…: Deployments, StatefulSets or DaemonSets
    #[arg(value_name = "WHAT")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
}

#[derive(Subcommand)]
pub enum Rollout {
    /// Wait for the rollout to finish
    Status {
        #[command(flatten)]
        workloads: Workloads,
        /// With false, print the present state and return
        #[arg(short, long, action = ArgAction::Set, default_value = "true", default_missing_value = "true", num_args = 0..=1, require_equals = true)]
        watch: bool,
        /// How long to wait; 0 is for ever
        #[arg(long, default_value = "0", value_parser = duration)]
        timeout: Duration,
    },
    /// List the revisions, or show one
    History {
        #[command(flatten)]
        workloads: Workloads,
        /// Show this revision's template
        #[arg(long, default_value = "0", hide_default_value = true)]
        revision: i64,
    },
    /// Go back to an earlier revision
    Undo {
        #[command(flatten)]
        workloads: Workloads,
        /// The revision [default: the previous one]
        #[arg(long, value_name = "REVISION", default_value = "0", hide_default_value = true)]
        to_revision: i64,
    },
    /// Replace all pods, as a change of the template would
    Restart(Workloads),
    /// Hold a Deployment's rollouts
    Pause(Workloads),
    /// Let them go on
    Resume(Workloads),
}

struct Revision {
    template: Value,
    cause: String,
}

impl Rollout {
    pub async fn run(self, client: &Client) -> Result<()> {
        let (Self::Status { workloads, .. }
        | Self::History { workloads, .. }
        | Self::Undo { workloads, .. }
        | Self::Restart(workloads)
        | Self::Pause(workloads)
        | Self::Resume(workloads)) = &self;
        let objects = client.objects(workloads.targets.queries(&workloads.words)?).await?;
        ensure!(!objects.is_empty(), NotFound, "no matching resources found");
        for object in &objects {
            self.run_on(client, object).await?;
        }
        Ok(())
    }

    async fn run_on(&self, client: &Client, object: &Value) -> Result<()> {
        let name = format::reference(object);
        ensure!(
            matches!(Kind::of(object), Kind::Deployment | Kind::StatefulSet | Kind::DaemonSet),
            Invalid,
            "{name} has no rollouts"
        );
        let is_paused = object["spec"]["paused"].flag();
        let change = async |patch: Value, verb: &str| {
            client.patch(object, json!({"spec": patch})).await?;
            print::line(format_args!("{name} {verb}"))
        };
        match *self {
            Self::Status { watch, timeout, .. } => {
                within(timeout, "the condition", follow(client, object, watch)).await
            }
            Self::History { revision, .. } => show_history(object, &history(client, object).await?, revision),
            Self::Undo { .. } | Self::Restart(_) if is_paused => {
                bail!(Precondition, "{name} is paused: run `hull rollout resume` first")
            }
            Self::Undo { to_revision, .. } => match undoing(object, &history(client, object).await?, to_revision)? {
                Some(template) => change(json!({"template": template}), "rolled back").await,
                None => print::line(format_args!(
                    "{name} skipped rollback (current template already matches revision {to_revision})"
                )),
            },
            Self::Restart(_) => {
                let annotations = json!({"kubectl.kubernetes.io/restartedAt": format!("{:.3}", Timestamp::now())});
                change(json!({"template": {"metadata": {"annotations": annotations}}}), "restarted").await
            }
            _ if object["kind"] != "Deployment" => bail!(Invalid, "{name}: only a Deployment can be paused"),
            Self::Pause(_) if is_paused => bail!(Precondition, "{name} is already paused"),
            Self::Resume(_) if !is_paused => bail!(Precondition, "{name} is not paused"),
            Self::Pause(_) => change(json!({"paused": true}), "paused").await,
            Self::Resume(_) => change(json!({"paused": null}), "resumed").await,
        }
    }
}

async fn history(client: &Client, workload: &Value) -> Result<BTreeMap<i64, Revision>> {
    let is_deployment = workload["kind"] == "Deployment";
    let holders =
        client.selected(workload, if is_deployment { Kind::ReplicaSet } else { Kind::ControllerRevision }).await?;
    let revisions = holders.iter().filter(|holder| holder.controller()["uid"] == workload.uid()).map(|holder| {
        let mut template = holder["data"].or(holder)["spec"]["template"].clone();
        template.pointer_mut("/metadata/labels").filter(|_| is_deployment).map(|labels| take(labels, TEMPLATE_HASH));
        let number = holder.annotation(REVISION).parse().unwrap_or(holder["revision"].int());
        (number, Revision { template, cause: holder.annotation(CHANGE_CAUSE).into() })
    });
    Ok(revisions.collect())
}

fn numbered(history: &BTreeMap<i64, Revision>, number: i64) -> Result<&Revision> {
    history.get(&number).ok_or_else(|| error!(NotFound, "unable to find specified revision {number} in history"))
}

fn show_history(workload: &Value, history: &BTreeMap<i64, Revision>, number: i64) -> Result<()> {
    let name = format::reference(workload);
    if number != 0 {
        return print::out(format!(
            "{name} with revision #{number}\n{}",
            describe::template(&numbered(history, number)?.template)
        ));
    }
    let rows = history.iter().map(|(number, revision)| vec![number.to_string(), or_none(revision.cause.clone())]);
    print::line(format_args!(
        "{name}\n{}",
        Table::default().render([print::row(["REVISION", "CHANGE-CAUSE"])].into_iter().chain(rows))
    ))
}

/// The patch of the template that goes back to a revision, unless it is the present one.
fn undoing(workload: &Value, history: &BTreeMap<i64, Revision>, number: i64) -> Result<Option<Value>> {
    let present = &workload["spec"]["template"];
    let previous = history.values().rev().find(|revision| revision.template != *present);
    let wanted = match number {
        0 => previous
            .ok_or_else(|| error!(Precondition, "no rollout history found for {}", format::reference(workload)))?,
        _ => numbered(history, number)?,
    };
    Ok((wanted.template != *present).then(|| replacement(present, &wanted.template)))
}

async fn follow(client: &Client, workload: &Value, watch: bool) -> Result<()> {
    let (mut versions, mut shown) = (client.versions(query_for(workload)).await?, String::new());
    loop {
        let version =
            versions.try_next().await?.flatten().ok_or_else(|| error!(NotFound, "object has been deleted"))?;
        let (message, done) = progress(&version)?;
        if message != shown {
            print::line(&message)?;
        }
        if done || !watch {
            return Ok(());
        }
        shown = message;
    }
}

/// kubectl's words for how far a rollout is, and whether it is over.
fn progress(workload: &Value) -> Result<(String, bool)> {
    let (name, spec, status) = (workload.name(), &workload["spec"], &workload["status"]);
    let count = |field: &str| status[field].int();
    ensure!(
        spec["updateStrategy"]["type"] != "OnDelete",
        Invalid,
        "rollout status is only available for RollingUpdate strategy type"
    );
    if count("observedGeneration") < workload["metadata"]["generation"].int() {
        return Ok((
            format!("Waiting for {} spec update to be observed...", workload["kind"].text().to_lowercase()),
            false,
        ));
    }
    let (noun, wanted, updated, available) = match workload["kind"].text() {
        "StatefulSet" => return Ok(stateful_progress(spec, status)),
        "DaemonSet" => {
            ("daemon set", count("desiredNumberScheduled"), count("updatedNumberScheduled"), count("numberAvailable"))
        }
        _ => ("deployment", spec["replicas"].int(), count("updatedReplicas"), count("availableReplicas")),
    };
    let overdue = workload.condition("Progressing")["reason"] == "ProgressDeadlineExceeded";
    ensure!(!overdue, Timeout, "deployment {name:?} exceeded its progress deadline");
    let unit = if noun == "deployment" { "replicas" } else { "pods" };
    let behind = if updated < wanted {
        format!("{updated} out of {wanted} new {unit} have been updated")
    } else if count("replicas") > wanted {
        format!("{} old {unit} are pending termination", count("replicas") - wanted)
    } else if available < updated {
        format!("{available} of {updated} updated {unit} are available")
    } else {
        return Ok((format!("{noun} {name:?} successfully rolled out"), true));
    };
    Ok((format!("Waiting for {noun} {name:?} rollout to finish: {behind}..."), false))
}

fn stateful_progress(spec: &Value, status: &Value) -> (String, bool) {
    let (wanted, ready, updated) =
        (spec["replicas"].int(), status["readyReplicas"].int(), status["updatedReplicas"].int());
    match wanted - spec["updateStrategy"]["rollingUpdate"]["partition"].int() {
        _ if ready < wanted => (format!("Waiting for {} pods to be ready...", wanted - ready), false),
        due if updated < due => (
            format!("Waiting for partitioned roll out to finish: {updated} out of {due} new pods have been updated..."),
            false,
        ),
        _ => (format!("partitioned roll out complete: {updated} new pods have been updated..."), true),
    }
}
