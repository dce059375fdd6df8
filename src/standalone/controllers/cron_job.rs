//! Makes Jobs on a schedule.

use jiff::Timestamp;
use serde_json::json;

use super::give_job_its_selector;
use super::pass::{Pass, from_template};
use crate::standalone::kinds::Kind;
use crate::standalone::manifest::defaults;
use crate::standalone::object::{Json, Object, after, compact, new_uid, time_text};
use crate::standalone::schedule::Schedule;

pub fn reconcile(pass: &mut Pass, cron: &Object) {
    let (spec, status) = (&cron["spec"], &cron["status"]);
    let (mut finished, mut active): (Vec<_>, Vec<_>) =
        pass.owned(cron, Kind::Job).into_iter().partition(|job| job.is_finished());
    finished.sort_by_key(|job| std::cmp::Reverse(job.created()));
    for (ending, limit) in [("Complete", "successfulJobsHistoryLimit"), ("Failed", "failedJobsHistoryLimit")] {
        finished
            .iter()
            .filter(|job| job.has_condition(ending))
            .skip(spec[limit].int() as usize)
            .for_each(|job| pass.delete(cron, job));
    }
    let successes = finished.iter().filter_map(|job| job["status"]["completionTime"].time());
    let last_success = successes.chain(status["lastSuccessfulTime"].time()).max();

    let mut last_run = status["lastScheduleTime"].time();
    if let Some(time) =
        due_time(pass, cron, last_run).filter(|_| active.is_empty() || spec["concurrencyPolicy"] != "Forbid")
    {
        // Named by the minute, unless an `@every` schedule is finer than that.
        let unit = if spec["schedule"].text().contains("@every") { 1 } else { 60 };
        let name = format!("{}-{}", cron.name(), time.as_second() / unit);
        if pass.objects.get(Kind::Job, cron.namespace(), &name).is_none() {
            active.extract_if(.., |_| spec["concurrencyPolicy"] == "Replace").for_each(|job| pass.delete(cron, &job));
            let mut job = from_template(Kind::Job, cron, &name, &spec["jobTemplate"]);
            job["metadata"]["uid"] = new_uid().into();
            job["metadata"]["annotations"]["batch.kubernetes.io/cronjob-scheduled-timestamp"] = time_text(time);
            defaults::fill_job(&mut job["spec"]);
            give_job_its_selector(&mut job);
            active.extend(pass.create(cron, job));
        }
        last_run = Some(time);
    }
    let reference = |job: &Object| json!({"apiVersion": "batch/v1", "kind": "Job", "name": job.name(), "namespace": job.namespace(), "uid": job.uid()});
    let status = json!({
        "active": active.iter().map(reference).collect::<Vec<_>>(),
        "lastScheduleTime": last_run.map(time_text),
        "lastSuccessfulTime": last_success.map(time_text),
    });
    pass.objects.set_status(cron, compact(status));
}

/// The run that should start now, if any. Of several missed runs only the last is made up for.
fn due_time(pass: &mut Pass, cron: &Object, last_run: Option<Timestamp>) -> Option<Timestamp> {
    let (spec, since) = (&cron["spec"], last_run.unwrap_or(cron.created()));
    let schedule = Schedule::of(spec).ok().filter(|_| !spec["suspend"].flag())?;
    let latest = schedule.latest(since, pass.now);
    if let Some(next) = schedule.next(latest.unwrap_or(since)) {
        pass.reached(next);
    }
    latest.filter(|time| {
        spec["startingDeadlineSeconds"].as_i64().is_none_or(|seconds| after(*time, seconds + 1) > pass.now)
    })
}
