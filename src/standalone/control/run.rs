//! `hull run`: objects that live as long as one client's stream, whose output it is sent.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::future::join_all;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio::task::JoinSet;
use tokio_stream::wrappers::ReceiverStream;
use tonic::Streaming;

use super::{Messages, objects};
use crate::error;
use crate::error::{Error, Result};
use crate::proto::hull::control::v1::{self as api, run_report::Report};
use crate::standalone::apply::{Mode, Outcome};
use crate::standalone::kinds::Kind;
use crate::standalone::manifest::Document;
use crate::standalone::object::{Json, Object};
use crate::standalone::pod::{Stage, Worker};
use crate::standalone::store::{Change, Life, Objects};
use crate::standalone::{Standalone, columns, logs};
use crate::task::blocking;

const PULL_REPORTS: Duration = Duration::from_millis(100);
/// With these a pod would wait for a change that nobody is going to make.
const HOPELESS: [&str; 3] = ["Failed", "FailedMount", "FailedCreatePodSandBox"];
const INTERRUPTED: i32 = 130;

#[derive(Clone)]
struct Client(mpsc::Sender<Result<api::RunReport>>);

impl Client {
    /// A client that has gone is noticed by its input's end.
    async fn send(&self, report: Report) {
        let _ = self.0.send(Ok(api::RunReport { report: Some(report) })).await;
    }
}

struct Run {
    standalone: Arc<Standalone>,
    client: Client,
    /// What the files held.
    roots: Vec<Outcome>,
    /// The uids of the workloads among them that have not ended.
    pending: HashSet<String>,
    /// The run's pods by uid, from when they appear until they are gone.
    pods: HashMap<String, Arc<Worker>>,
    /// By root: a pod's own code, or that of a failed Job's last failed pod.
    exit_codes: HashMap<String, i32>,
    followers: JoinSet<()>,
    /// How many times the run has been asked to stop.
    interruptions: u32,
    failure: Option<Error>,
}

pub fn start(standalone: &Arc<Standalone>, inputs: Streaming<api::Manifests>) -> Messages<api::RunReport> {
    let (sender, receiver) = mpsc::channel(16);
    let (client, own) = (Client(sender), standalone.clone());
    standalone.tasks.spawn(async move {
        match run(own, client.clone(), inputs).await {
            Ok(code) => client.send(Report::ExitCode(code)).await,
            Err(cause) => drop(client.0.send(Err(cause)).await),
        }
    });
    ReceiverStream::new(receiver).boxed()
}

async fn run(standalone: Arc<Standalone>, client: Client, mut inputs: Streaming<api::Manifests>) -> Result<i32> {
    let manifests = inputs.message().await?.unwrap_or_default();
    let namespace = manifests
        .namespace
        .clone()
        .filter(|name| standalone.store.read(|objects| objects.get(Kind::Namespace, "", name).is_none()));
    let (mut documents, report) = objects::read(manifests).await?;
    if !documents.iter().any(|document| document.kind.template_pointer().is_some()) {
        report.verdict()?;
        return Err(error!(Invalid, "nothing to run: the input has no pod and no workload"));
    }
    let missing = namespace.map(|name| json!({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name}}));
    documents.splice(..0, missing.map(|namespace| Document::unfiled(Kind::Namespace, namespace)));
    let (_, changes) = standalone.store.watch(&[Kind::WORKLOADS, &[Kind::Event]].concat(), |_| ());
    let (roots, warnings) = objects::store(&standalone, documents, report, Mode::Run, false).await?;
    let warnings = warnings.into_iter().map(|warning| format!("Warning: {warning}"));
    for notice in warnings.chain(roots.iter().filter_map(|root| whereabouts(&root.object))).collect::<Vec<_>>() {
        client.send(Report::Notice(notice)).await;
    }
    let pending =
        roots.iter().filter(|root| is_workload(&root.object)).map(|root| root.object.uid().to_owned()).collect();
    let (pods, exit_codes, followers) = Default::default();
    let mut run =
        Run { standalone, client, roots, pending, pods, exit_codes, followers, interruptions: 0, failure: None };
    let outcome = run.attend(changes, inputs).await;
    run.clear_up().await;
    outcome?;
    run.verdict()
}

/// Where a Service can be reached.
fn whereabouts(object: &Value) -> Option<String> {
    let address = object["spec"]["clusterIP"].text();
    (object["kind"] == "Service" && object["spec"]["ports"].is_set())
        .then(|| format!("service/{} at {address}, {}", object.name(), columns::service_ports(object)))
}

fn is_workload(object: &Value) -> bool {
    Kind::of(object).template_pointer().is_some()
}

impl Run {
    /// Follows the workloads until they have ended or been stopped, and all their pods are gone.
    async fn attend(
        &mut self,
        mut changes: mpsc::Receiver<Change>,
        mut inputs: Streaming<api::Manifests>,
    ) -> Result<()> {
        let (mut is_connected, mut is_ending) = (true, false);
        let mut pull_reports = tokio::time::interval_at(tokio::time::Instant::now() + PULL_REPORTS, PULL_REPORTS);
        while !(is_ending && self.pods.is_empty() && changes.is_empty()) {
            tokio::select! {
                change = changes.recv() => {
                    self.observe(change.ok_or_else(|| error!(Failed, "the run fell too far behind its pods"))?).await;
                }
                input = inputs.message(), if is_connected => {
                    is_connected = matches!(input, Ok(Some(_)));
                    self.interruptions += 1;
                    if is_connected && self.interruptions > 1 {
                        self.standalone.store.change(|objects| self.pods.values().for_each(|worker| objects.delete(&worker.pod(), Some(0))));
                    }
                }
                _ = pull_reports.tick() => self.report_pulls().await,
                // Once the workloads have ended, their logs are read before they are removed.
                _ = self.followers.join_next(), if !self.followers.is_empty() => {}
            }
            if !is_ending
                && (self.interruptions > 0
                    || self.failure.is_some()
                    || (self.pending.is_empty() && self.followers.is_empty()))
            {
                is_ending = true;
                self.delete_roots(is_workload);
            }
        }
        Ok(())
    }

    /// The exit code: the first that is not 0, in the order of the files.
    fn verdict(self) -> Result<i32> {
        let mut codes = self.roots.iter().filter_map(|root| self.exit_codes.get(root.object.uid())).copied().peekable();
        let fallback = if codes.peek().is_none() && self.interruptions > 0 { INTERRUPTED } else { 0 };
        let code = codes.find(|code| *code != 0).unwrap_or(fallback);
        self.failure.map_or(Ok(code), Err)
    }

    fn delete_roots(&self, wanted: impl Fn(&Value) -> bool) {
        self.standalone.store.change(|objects| {
            for root in self.roots.iter().map(|root| &root.object).filter(|root| wanted(root)) {
                if objects.life(root) == Life::Transient {
                    objects.delete(root, None);
                }
            }
        });
    }

    /// The object of the files that `object` is, or descends from.
    fn root_of(&self, objects: &Objects, object: &Object) -> Option<Object> {
        let owner = |object: &Object| {
            objects.get(
                Kind::named(object.controller()["kind"].text())?,
                object.namespace(),
                object.controller()["name"].text(),
            )
        };
        // No chain is longer than CronJob, Job and Pod. A root may be gone, so it is known by its uid.
        let line: Vec<Object> = std::iter::successors(Some(object.clone()), owner).take(2).collect();
        let is_in_line = |root: &&Object| {
            line.iter().any(|member| member.uid() == root.uid() || member.controller()["uid"] == root.uid())
        };
        self.roots.iter().map(|root| &root.object).find(is_in_line).cloned()
    }

    async fn observe(&mut self, Change { kind, object, is_gone, .. }: Change) {
        if kind == Kind::Event {
            if object["type"] == "Warning" {
                self.observe_warning(&object).await;
            }
            return;
        }
        if (is_gone || object.is_finished()) && self.pending.remove(object.uid()) && kind == Kind::Job {
            let code = self.exit_codes.entry(object.uid().into()).or_default();
            *code = if object.has_condition("Complete") { 0 } else { (*code).max(1) };
        }
        if kind == Kind::Pod {
            self.observe_pod(object, is_gone).await;
        }
    }

    /// Follows a pod of the run from when it appears, and takes its exit code when it ends.
    async fn observe_pod(&mut self, object: Object, is_gone: bool) {
        let root = self.standalone.store.read(|objects| self.root_of(objects, &object));
        if root.is_some()
            && !self.pods.contains_key(object.uid())
            && let Some(worker) = self.standalone.ensure_worker(&object, Vec::new())
        {
            let alone = self
                .roots
                .iter()
                .filter(|root| is_workload(&root.object))
                .all(|root| root.object.uid() == object.uid());
            self.followers.spawn(follow_pod(worker.clone(), self.client.clone(), alone));
            self.pods.insert(object.uid().into(), worker);
        }
        let Some(worker) = self.pods.get(object.uid()).cloned().filter(|_| is_gone || object.is_finished()) else {
            return;
        };
        self.report_pulls().await;
        if is_gone {
            worker.until_state(|state| state.stage == Stage::Removed).await;
            self.pods.remove(object.uid());
        }
        let (code, ran) = {
            let state = worker.state.borrow();
            (state.exit_code(), state.slots.iter().any(|slot| slot.attempt.is_some()) || state.failure.is_some())
        };
        let counts = |root: &Object| {
            root["kind"] == "Pod" || (root["kind"] == "Job" && code != 0 && self.pending.contains(root.uid()))
        };
        if let Some(root) = root.filter(|root| ran && counts(root)) {
            self.exit_codes.insert(root.uid().into(), code);
        }
    }

    async fn observe_warning(&mut self, event: &Value) {
        let (about, reason) = (&event["involvedObject"], event["reason"].text());
        let pod = self.pods.get(about["uid"].text()).map(|worker| worker.pod());
        if pod.is_none() && self.roots.iter().all(|root| about["uid"] != root.object.uid()) {
            return;
        }
        let text =
            format!("{}/{}: {}", about["kind"].text().to_lowercase(), about["name"].text(), event["message"].text());
        let is_hopeless = pod.is_some_and(|pod| match pod.controller()["kind"].text() {
            "" => HOPELESS.contains(&reason) || reason == "FailedScheduling",
            kind => {
                HOPELESS.contains(&reason) && kind == "Job" && self.pending.contains(pod.controller()["uid"].text())
            }
        });
        match self.failure {
            None if is_hopeless => self.failure = Some(error!(Failed, "{text}")),
            _ => self.client.send(Report::Notice(format!("Warning: {text}"))).await,
        }
    }

    async fn report_pulls(&self) {
        let layers: Vec<_> = self.pods.values().flat_map(|worker| worker.take_pull_progress()).collect();
        if !layers.is_empty() {
            self.client.send(Report::Pull(api::RunPull { layers })).await;
        }
    }

    /// Removes all that the run made, apart from claims and a namespace that still holds something.
    async fn clear_up(&mut self) {
        self.delete_roots(|_| true);
        while self.followers.join_next().await.is_some() {}
        let store = &self.standalone.store;
        for namespace in self.roots.iter().filter(|root| root.object["kind"] == "Namespace" && root.verb == "created") {
            let name = namespace.object.name();
            store.change(|objects| {
                let holds = |object: &Object| object.namespace() == name && object.controller().is_null();
                if !objects.all().any(holds) {
                    objects.remove(&namespace.object);
                }
            });
        }
        if self.roots.iter().any(|root| root.object["kind"] == "Service") {
            self.standalone.until_routed().await;
        }
    }
}

/// Sends each container's output, run after run, until the pod has stopped.
async fn follow_pod(worker: Arc<Worker>, client: Client, alone: bool) {
    let names: Vec<String> = worker.state.borrow().slots.iter().map(|slot| slot.name.clone()).collect();
    let follow = async |(index, name): (usize, &String)| {
        let source = if alone { name.clone() } else { format!("{}/{name}", worker.pod().name()) };
        for attempt in 0.. {
            worker
                .until_state(|state| state.slots[index].attempt >= Some(attempt) || state.stage >= Stage::Stopped)
                .await;
            let (newest, container) = {
                let slot = &worker.state.borrow().slots[index];
                (slot.attempt, slot.container.clone().filter(|_| slot.attempt == Some(attempt)))
            };
            if newest < Some(attempt) {
                break;
            }
            let path = worker.folder.log(name, attempt);
            if let Ok(reader) = blocking(move || logs::Reader::open(&path, logs::Options::default())).await {
                let mut outputs = reader.stream(container.clone());
                while let Some(Ok(output)) = outputs.next().await {
                    client
                        .send(Report::Output(api::RunOutput { source: source.clone(), output: Some(output.into()) }))
                        .await;
                }
            }
            if let Some(status) = container.map(|container| container.status()) {
                let ending =
                    api::Output { data: status.reason.into(), is_stderr: true, exit_code: Some(status.exit_code) };
                client.send(Report::Output(api::RunOutput { source: source.clone(), output: Some(ending) })).await;
            }
        }
    };
    join_all(names.iter().enumerate().map(follow).collect::<Vec<_>>()).await;
}
