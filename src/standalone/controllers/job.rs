//! Runs pods until enough have succeeded.
//!
//! A Job's pod carries a finalizer until its ending is counted. The count goes up and the finalizer
//! comes off in one transaction, so no ending is counted twice or lost, whoever deletes the pod.

use std::collections::BTreeSet;

use jiff::Timestamp;
use serde_json::{Value, json};

use super::pass::{Pass, is_live, nonzero};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{
    Json, Object, after, compact, condition, container_statuses, items_mut, merge, now, take,
};
use crate::standalone::store::Objects;

const FINALIZER: &str = "batch.kubernetes.io/job-tracking";
const INDEX: &str = "batch.kubernetes.io/job-completion-index";
const FIRST_DELAY_SECONDS: i64 = 10;
const LONGEST_DELAY_SECONDS: i64 = 600;

/// Ties a new Job, which has its uid, to its pods by labels.
pub fn give_job_its_selector(job: &mut Value) {
    if !job["spec"]["manualSelector"].flag() {
        let (uid, name) = (job.uid(), job.name());
        let labels = json!({
            "batch.kubernetes.io/controller-uid": uid, "controller-uid": uid, "batch.kubernetes.io/job-name": name, "job-name": name,
        });
        let spec = json!({"selector": {"matchLabels": {"batch.kubernetes.io/controller-uid": uid}}, "template": {"metadata": {"labels": labels}}});
        merge(&mut job["spec"], &spec);
    }
    if job.labels().is_null() && job["spec"]["template"].labels().is_set() {
        job["metadata"]["labels"] = job["spec"]["template"].labels().clone();
    }
}

/// Whether a pod must stay in the store until its Job has counted it.
pub fn is_uncounted(pod: &Value) -> bool {
    pod["metadata"]["finalizers"].items().iter().any(|name| name == FINALIZER)
}

pub fn stop_tracking(objects: &mut Objects, pod: &Object) {
    objects.edit(pod, |pod| drop(take(&mut pod["metadata"], "finalizers")));
}

struct Tally {
    succeeded: i64,
    failed: i64,
    indexes: BTreeSet<i64>,
    /// The reason and the message, once the Job is bound to fail.
    failure: Option<(String, String)>,
}

pub fn reconcile(pass: &mut Pass, job: &Object) {
    let (spec, before, pods) = (&job["spec"], &job["status"], pass.claim(job, Kind::Pod));
    if job.is_finished() {
        return retire(pass, job, &pods);
    }
    let started = if spec["suspend"].flag() { Value::Null } else { before["startTime"].or(&now()).clone() };
    let mut tally = count_endings(pass, job, &pods);
    let live: Vec<Object> = pods.iter().filter(|pod| is_live(pod)).cloned().collect();
    let stopping = pods.iter().filter(|pod| pod.is_deleting() && !pod.is_finished()).count() as i64;
    tally.failure = tally.failure.take().or_else(|| exceeded_limit(pass, spec, &tally, &live, started.time()));
    let has_enough =
        spec["completions"].as_i64().map_or(tally.succeeded > 0 && live.is_empty(), |wanted| tally.succeeded >= wanted);

    let at_rest = live.is_empty() && stopping == 0;
    let mut conditions = Vec::from_iter(suspension(job));
    let success = ("CompletionsReached".to_owned(), "Reached expected number of succeeded pods".to_owned());
    let verdict = match &tally.failure {
        Some(failure) => Some((["FailureTarget", "Failed"], failure)),
        None => has_enough.then_some((["SuccessCriteriaMet", "Complete"], &success)),
    };
    if let Some((kinds, (reason, message))) = verdict {
        live.iter().for_each(|pod| pass.delete(job, pod));
        conditions.extend(
            kinds[..if at_rest { 2 } else { 1 }].iter().map(|kind| condition(job, kind, true, reason, message)),
        );
        match (at_rest, &tally.failure) {
            (true, Some(_)) => pass.objects.warn(job, "Failed", message),
            (true, None) => pass.objects.note(job, "Completed", "Job completed"),
            _ => {}
        }
    } else {
        resize(pass, job, &tally, &pods, if spec["podReplacementPolicy"] == "Failed" { stopping } else { 0 });
    }
    let status = json!({
        "startTime": started,
        "completionTime": (at_rest && has_enough && tally.failure.is_none()).then(now),
        "active": nonzero(live.len() as i64),
        "ready": live.iter().filter(|pod| pod.has_condition("Ready")).count(),
        "terminating": stopping,
        "succeeded": nonzero(tally.succeeded),
        "failed": nonzero(tally.failed),
        "completedIndexes": print_indexes(&tally.indexes),
        "conditions": conditions,
    });
    pass.objects.set_status(job, compact(status));
}

/// Lets go of a finished Job's pods, and removes the Job once its time to live is up.
fn retire(pass: &mut Pass, job: &Object, pods: &[Object]) {
    pods.iter().filter(|pod| is_uncounted(pod)).for_each(|pod| stop_tracking(pass.objects, pod));
    let ended = job.condition("Complete").or(job.condition("Failed"))["lastTransitionTime"].time().unwrap_or_default();
    if job["spec"]["ttlSecondsAfterFinished"].as_i64().is_some_and(|seconds| pass.reached(after(ended, seconds))) {
        pass.objects.remove(job);
    }
}

/// The Suspended condition, which only a Job that is or was suspended has.
fn suspension(job: &Value) -> Option<Value> {
    match job["spec"]["suspend"].flag() {
        true => Some(condition(job, "Suspended", true, "JobSuspended", "Job suspended")),
        false => {
            job.condition("Suspended").is_set().then(|| condition(job, "Suspended", false, "JobResumed", "Job resumed"))
        }
    }
}

fn index_of(pod: &Value) -> Option<i64> {
    pod.annotation(INDEX).parse().ok()
}

fn count_endings(pass: &mut Pass, job: &Value, pods: &[Object]) -> Tally {
    let (spec, status, doom) = (&job["spec"], &job["status"], job.condition("FailureTarget"));
    let mut tally = Tally {
        succeeded: status["succeeded"].int(),
        failed: status["failed"].int(),
        indexes: parse_indexes(status["completedIndexes"].text()),
        failure: doom.is_set().then(|| (doom["reason"].plain(), doom["message"].plain())),
    };
    let is_given_up = |pod: &Value| {
        pod.is_deleting()
            && (spec["podReplacementPolicy"] != "Failed" || pod["metadata"]["deletionGracePeriodSeconds"] == 0)
    };
    for pod in pods.iter().filter(|pod| is_uncounted(pod) && (pod.is_finished() || is_given_up(pod))) {
        stop_tracking(pass.objects, pod);
        if pod["status"]["phase"] == "Succeeded" {
            tally.succeeded += i64::from(index_of(pod).is_none_or(|index| tally.indexes.insert(index)));
            continue;
        }
        let rule =
            spec["podFailurePolicy"]["rules"].items().iter().enumerate().find(|(_, rule)| rule_matches(rule, pod));
        tally.failed += i64::from(rule.is_none_or(|(_, rule)| rule["action"] != "Ignore"));
        if let Some((index, _)) = rule.filter(|(_, rule)| rule["action"] == "FailJob") {
            let message =
                format!("Pod {}/{} failed, matching FailJob rule at index {index}", pod.namespace(), pod.name());
            tally.failure.get_or_insert(("PodFailurePolicy".into(), message));
        }
    }
    tally
}

fn rule_matches(rule: &Value, pod: &Value) -> bool {
    let codes = &rule["onExitCodes"];
    let by_code = container_statuses(pod).any(|status| {
        let code = &status["state"]["terminated"]["exitCode"];
        let named = codes["containerName"].is_null() || codes["containerName"] == status["name"];
        codes.is_set()
            && named
            && code.int() != 0
            && codes["values"].items().contains(code) == (codes["operator"] == "In")
    });
    by_code
        || rule["onPodConditions"]
            .items()
            .iter()
            .any(|pattern| pod.condition(pattern["type"].text())["status"] == pattern["status"])
}

fn exceeded_limit(
    pass: &mut Pass,
    spec: &Value,
    tally: &Tally,
    live: &[Object],
    started: Option<Timestamp>,
) -> Option<(String, String)> {
    let limit = spec["backoffLimit"].int();
    let restarts: i64 =
        live.iter().flat_map(|pod| container_statuses(pod)).map(|status| status["restartCount"].int()).sum();
    if tally.failed > limit || restarts >= limit.max(1) {
        return Some(("BackoffLimitExceeded".into(), "Job has reached the specified backoff limit".into()));
    }
    let deadline = after(started?, spec["activeDeadlineSeconds"].as_i64()?);
    pass.reached(deadline).then(|| ("DeadlineExceeded".into(), "Job was active longer than specified deadline".into()))
}

/// Starts or stops pods so that as many run as should.
fn resize(pass: &mut Pass, job: &Object, tally: &Tally, pods: &[Object], stopping: i64) {
    let (spec, live) = (&job["spec"], pods.iter().filter(|pod| is_live(pod)).count() as i64);
    let wanted = match spec["completions"].as_i64() {
        _ if spec["suspend"].flag() => 0,
        Some(completions) => completions - tally.succeeded,
        // In a work queue, one success means that the work has run out.
        None if tally.succeeded > 0 => live,
        None => i64::MAX,
    };
    let wanted = wanted.min(spec["parallelism"].int());
    for pod in pass.delete_surplus(job, pods, live - wanted) {
        stop_tracking(pass.objects, &pod);
    }
    if live + stopping >= wanted || !pass.reached(retry_time(pods)) {
        return;
    }
    let running: BTreeSet<i64> = pods
        .iter()
        .filter(|pod| is_live(pod) || (stopping > 0 && !pod.is_finished()))
        .filter_map(|pod| index_of(pod))
        .collect();
    let mut open =
        (0..spec["completions"].int()).filter(|index| !tally.indexes.contains(index) && !running.contains(index));
    for _ in live + stopping..wanted {
        let pod = match spec["completionMode"].text() {
            "Indexed" => open.next().map(|index| indexed_pod(pass, job, index)),
            _ => Some(pass.new_pod(job, &format!("{}-", job.name()))),
        };
        if let Some(mut pod) = pod {
            pod["metadata"]["finalizers"] = json!([FINALIZER]);
            pass.create(job, pod);
        }
    }
}

/// Each failure since the last success doubles the wait.
fn retry_time(pods: &[Object]) -> Timestamp {
    let ended = |phase: &'static str| {
        let finish = |pod: &Object| {
            container_statuses(pod).filter_map(|status| status["state"]["terminated"]["finishedAt"].time()).max()
        };
        pods.iter()
            .filter(move |pod| pod["status"]["phase"] == phase)
            .map(move |pod| finish(pod).unwrap_or(pod.created()))
    };
    let last_success = ended("Succeeded").max();
    let failures: Vec<Timestamp> = ended("Failed").filter(|time| Some(*time) > last_success).collect();
    let delay = (FIRST_DELAY_SECONDS << failures.len().saturating_sub(1).min(10)).min(LONGEST_DELAY_SECONDS);
    failures.into_iter().max().map_or(Timestamp::MIN, |last| after(last, delay))
}

fn indexed_pod(pass: &Pass, job: &Value, index: i64) -> Value {
    let hostname = format!("{:.52}-{index}", job.name());
    let mut pod = pass.new_pod(job, &format!("{hostname}-"));
    let marks = json!({INDEX: index.to_string()});
    merge(&mut pod, &json!({"metadata": {"labels": marks, "annotations": marks}, "spec": {"hostname": hostname}}));
    let source = json!({"fieldRef": {"apiVersion": "v1", "fieldPath": format!("metadata.labels['{INDEX}']")}});
    for list in ["/spec/initContainers", "/spec/containers"] {
        for container in items_mut(&mut pod, list)
            .iter_mut()
            .filter(|container| container["env"].find("name", "JOB_COMPLETION_INDEX").is_null())
        {
            let variable = json!({"name": "JOB_COMPLETION_INDEX", "valueFrom": source});
            container["env"] = container["env"].items().iter().cloned().chain([variable]).collect();
        }
    }
    pod
}

/// Reads `0-2,5`.
fn parse_indexes(text: &str) -> BTreeSet<i64> {
    let run = |text: &str| {
        let (first, last) = text.split_once('-').unwrap_or((text, text));
        Some(first.parse::<i64>().ok()?..=last.parse().ok()?)
    };
    text.split(',').filter_map(run).flatten().collect()
}

fn print_indexes(indexes: &BTreeSet<i64>) -> String {
    let indexes: Vec<i64> = indexes.iter().copied().collect();
    let runs = indexes.chunk_by(|earlier, later| earlier + 1 == *later).map(|run| match run {
        [first, _, .., last] => format!("{first}-{last}"),
        short => short.iter().map(i64::to_string).collect::<Vec<_>>().join(","),
    });
    runs.collect::<Vec<_>>().join(",")
}
