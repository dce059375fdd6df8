//! Jobs and CronJobs.

use crate::standalone::*;

fn job_spec(spec: &str, script: &str) -> String {
    format!(
        "{{template: {{spec: {{restartPolicy: Never, terminationGracePeriodSeconds: 1, containers: [{}]}}}}, {spec}}}",
        container("app", script, "")
    )
}

fn job(name: &str, spec: &str, script: &str) -> String {
    object("Job", name, &format!("spec: {}", job_spec(spec, script))).replace("v1", "batch/v1")
}

fn cron_job(name: &str, spec: &str, script: &str) -> String {
    object("CronJob", name, &format!("spec: {{jobTemplate: {{spec: {}}}, {spec}}}", job_spec("", script)))
        .replace("v1", "batch/v1")
}

fn ends(name: &str, condition: &str, reason: &str) -> Value {
    once(&format!("job/{name}"), &format!(r#".status.conditions[?(@.type=="{condition}")].reason"#), reason)["status"]
        .clone()
}

#[test]
fn jobs_end_as_their_limits_and_policies_say() {
    standalone(async |_| {
        let policy = |action: &str| {
            format!("podFailurePolicy: {{rules: [{{action: {action}, onExitCodes: {{operator: In, values: [42]}}}}]}}")
        };
        apply(
            [
                job(
                    "indexed",
                    "completions: 5, parallelism: 2, completionMode: Indexed",
                    "echo $JOB_COMPLETION_INDEX $HOSTNAME",
                ),
                job("retries", "backoffLimit: 1", "exit 1"),
                job("in-place", "backoffLimit: 1", "exit 1").replace("Never", "OnFailure"),
                job("fatal", &policy("FailJob"), "exit 42"),
                job("forgiven", &format!("backoffLimit: 0, {}", policy("Ignore")), "exit 42"),
                job("late", "activeDeadlineSeconds: 2", "sleep 999"),
                job("queue", "parallelism: 3", "true"),
                job("held", "suspend: true", "true"),
                job("brief", "ttlSecondsAfterFinished: 1", "true"),
            ]
            .concat(),
        );
        assert_eq!(ends("indexed", "Complete", "CompletionsReached")["completedIndexes"], "0-4");
        assert_eq!(
            hull("logs -l job-name=indexed"),
            (0..5).map(|n| format!("{n} indexed-{n}")).collect::<Vec<_>>().join("\n")
        );
        assert_eq!(ends("retries", "Failed", "BackoffLimitExceeded")["failed"], 2);
        let created: Vec<i64> = list("pods -l job-name=retries").iter().map(|pod| pod.created().as_second()).collect();
        assert!(created[0].abs_diff(created[1]) >= 10, "{created:?}");
        assert_eq!(ends("in-place", "Failed", "BackoffLimitExceeded")["failed"], 1);
        assert_eq!(ends("fatal", "Failed", "PodFailurePolicy")["failed"], 1);
        assert_eq!(ends("late", "Failed", "DeadlineExceeded")["failed"], 1);
        assert_eq!(ends("queue", "Complete", "CompletionsReached")["succeeded"], 3);
        until("it is tried again", async || list("pods -l job-name=forgiven").len() >= 2).await;
        assert!(get("job/forgiven")["status"]["failed"].is_null());
        assert_contains(&hull("get job held"), "Suspended   0/1");
        apply(job("held", "", "true"));
        ends("held", "Complete", "CompletionsReached");
        assert_contains(&fails("apply -f -", job("held", "", "false")), "spec.template: field is immutable");
        until("the brief one is removed", async || !hull("get jobs,pods").contains("brief")).await;
    });
}

#[test]
fn killing_the_daemon_during_a_job_loses_and_repeats_no_completion() {
    standalone(async |node| {
        let runs = file(node, "runs", "");
        node.pull(BUSYBOX).await;
        let manifest = job("j", "completions: 20, parallelism: 2", "echo $HOSTNAME >> /runs; sleep 0.05");
        let volume = format!(
            "volumes: [{{name: v, hostPath: {{path: {runs}}}}}], containers: [{{volumeMounts: [{{name: v, mountPath: /runs}}], "
        );
        let mut kills = 0;
        // On a busy machine, one Job can end before the daemon has been killed often enough.
        while kills < 3 {
            fs::write(&runs, "").unwrap();
            apply(manifest.replace("containers: [{", &volume));
            while !get("job/j").is_finished() {
                tokio::time::sleep(std::time::Duration::from_millis(7 * kills % 90)).await;
                // Deleting a finished pod must not undo its completion.
                hull("delete pods --field-selector status.phase=Succeeded --wait=false");
                node.restart().await;
                kills += 1;
            }
            let status = ends("j", "Complete", "CompletionsReached");
            assert!(status["succeeded"] == 20 && status["failed"].is_null(), "{kills} kills: {status}");
            assert_eq!(sh(&format!("sort -u {runs} | wc -l; wc -l < {runs}")), "20\n20");
            hull("delete job j --cascade=foreground");
        }
    });
}

#[test]
fn cron_jobs_keep_their_policies_and_make_up_for_one_missed_run() {
    standalone(async |node| {
        let every = "schedule: '@every 2s'";
        let policies = ["Allow", "Forbid", "Replace"]
            .map(|policy| cron_job(&policy.to_lowercase(), &format!("{every}, concurrencyPolicy: {policy}"), IDLE));
        apply(
            policies.concat()
                + &cron_job("short", &format!("{every}, successfulJobsHistoryLimit: 2"), "true")
                + &cron_job("held", &format!("{every}, suspend: true"), "true"),
        );
        let jobs =
            |cron: &str| list("jobs").into_iter().filter(|job| job.controller()["name"] == cron).collect::<Vec<_>>();
        let first = eventually("a first run", async || jobs("replace").pop()).await;
        until("several runs", async || jobs("allow").len() >= 4).await;
        until("history is cut", async || jobs("short").len() == 2).await;
        assert_eq!(["forbid", "replace", "held"].map(|cron| jobs(cron).len()), [1, 1, 0]);
        until("the first run is replaced", async || jobs("replace")[0].uid() != first.uid()).await;
        hull("delete cronjobs --all --cascade=foreground");

        // These were made long ago, and the daemon has been down since.
        let yearly = "schedule: '0 0 1 1 *', timeZone: Asia/Tokyo";
        apply(
            cron_job("missed", yearly, "true")
                + &cron_job("stale", &format!("{yearly}, startingDeadlineSeconds: 1"), "true"),
        );
        node.kill_daemon();
        sh(
            r#"sed -i -E 's/"creationTimestamp":"[0-9]{4}/"creationTimestamp":"2001/g' /var/lib/hull/standalone/objects.jsonl"#,
        );
        node.start_daemon().await;
        until("the last missed run is made", async || get("cj/missed")["status"]["lastSuccessfulTime"].is_set()).await;
        assert!(get("cj/missed")["status"]["lastScheduleTime"].text().ends_with("-12-31T15:00:00Z"));
        assert_eq!(["missed", "stale"].map(|cron| jobs(cron).len()), [1, 0]);
        assert_contains(&fails("apply -f -", cron_job("bad", "schedule: '* * *'", "true")), "spec.schedule");
    });
}
