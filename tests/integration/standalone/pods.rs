//! The life of a pod.

use crate::standalone::*;

#[test]
fn the_reference_manifests_give_their_stated_results() {
    standalone(async |node| {
        let folder = repository().join("tests/manifests").display().to_string();
        hull(&format!("apply -f {folder}/endings.yaml -f {folder}/web-with-log-sidecar.yaml"));
        for (name, phase, reason, code, restarts) in [
            ("succeeds", "Succeeded", "Completed", 0, 0),
            ("fails", "Failed", "Error", 7, 0),
            ("hog", "Failed", "OOMKilled", 137, 0),
            ("flaky", "Succeeded", "Completed", 0, 1),
        ] {
            let pod = once(&format!("pod/{name}"), ".status.phase", phase);
            let (status, ending) = (app_status(&pod), app_status(&pod).at("state.terminated"));
            assert_eq!(
                (ending["reason"].text(), ending["exitCode"].int(), status["restartCount"].int()),
                (reason, code, restarts)
            );
        }
        let web = ready("web");
        let shipped = async || {
            fetch(&format!("http://{}/?mine", web["status"]["podIP"].text())).unwrap();
            hull("logs web -c reader").lines().any(|line| line.starts_with("shipped:") && line.contains("?mine"))
        };
        until("the request is shipped", shipped).await;
        assert_eq!(exec("web", "cat /tmp/message"), "hooked");

        node.cri()
            .stop_container(v1::StopContainerRequest { container_id: container_id(&web), timeout: 5 })
            .await
            .unwrap();
        let restarted = container_id(&once("pod/web", ".status.containerStatuses[0].restartCount", "1"));
        let listed = node.containers().await.into_iter().find(|container| container.id == restarted).unwrap();
        assert_eq!(listed.metadata.unwrap().attempt, 1);
        assert_contains(&hull("get pod web"), " 1 (");
    });
}

#[test]
fn a_crashing_container_restarts_at_once_and_then_after_ten_and_twenty_seconds() {
    standalone(async |_| {
        apply(pod("crash", "", "echo run $(date +%s); echo last words > /dev/termination-log; exit 3", ""));
        let waits = async |restarts: i64, delay: &str| {
            eventually(delay, async || {
                let pod = get("pod/crash");
                let (count, waiting) = (&app_status(&pod)["restartCount"], app_status(&pod).at("state.waiting"));
                let is_waiting = waiting["reason"] == "CrashLoopBackOff" && waiting["message"].text().contains(delay);
                (*count == restarts && is_waiting).then_some(pod)
            })
            .await
        };
        let [first, second] = [waits(1, "back-off 10s").await, waits(2, "back-off 20s").await];
        let [earlier, later] = [&first, &second].map(|pod| app_status(pod).at("lastState.terminated"));
        assert!(
            later["startedAt"].time().unwrap().as_second() - earlier["finishedAt"].time().unwrap().as_second() >= 10
        );
        assert_eq!(
            (later["exitCode"].int(), later["message"].text(), second["status"]["phase"].text()),
            (3, "last words\n", "Running")
        );
        assert_contains(&hull("get pods"), "CrashLoopBackOff");
        assert_eq!(hull("logs crash --previous"), hull("logs crash"));
    });
}

#[test]
fn with_never_a_pod_runs_until_its_last_container_ends() {
    standalone(async |_| {
        let hog = container(
            "hog",
            "exec dd if=/dev/zero of=/dev/null bs=200M count=1",
            "resources: {limits: {memory: 32Mi}}",
        );
        apply(
            pod("two", "restartPolicy: Never", "until [ -e /tmp/end ]; do sleep 0.1; done", "")
                .replace("containers: [", &format!("containers: [{hog}, ")),
        );
        once("pod/two", ".status.containerStatuses[0].state.terminated.exitCode", "137");
        assert_eq!(once("pod/two", ".status.containerStatuses[1].ready", "true")["status"]["phase"], "Running");
        assert_contains(&hull("get pods"), "1/2     OOMKilled");
        attempt("exec two -c app -- touch /tmp/end", "");
        once("pod/two", ".status.phase", "Failed");
    });
}

#[test]
fn an_init_container_runs_once_and_a_sidecar_gates_the_app_and_stops_last() {
    standalone(async |node| {
        let mount = "volumeMounts: [{name: v, mountPath: /v}]";
        let inits = [
            container("init", "echo init >> /v/order", mount),
            container(
                "side",
                "trap 'echo side-stop >> /v/order; exit' TERM; echo side >> /v/order; sleep 999 & wait",
                &format!(
                    "restartPolicy: Always, startupProbe: {{exec: {{command: [test, -e, /v/open]}}, periodSeconds: 1, failureThreshold: 99, timeoutSeconds: 30}}, {mount}"
                ),
            ),
        ];
        let spec = format!(
            "initContainers: [{}], volumes: [{{name: v, hostPath: {{path: {}}}}}]",
            inits.join(", "),
            node.scratch.display()
        );
        let hook = "lifecycle: {preStop: {exec: {command: [sh, -c, 'echo hook >> /v/order']}}}";
        apply(pod(
            "p",
            &spec,
            "trap 'sleep 1; echo app-stop >> /v/order; exit' TERM; echo app >> /v/order; sleep 999 & wait",
            &format!("{mount}, {hook}"),
        ));
        let order = || fs::read_to_string(node.scratch.join("order")).unwrap_or_default().replace('\n', " ");
        until("the probe has failed", async || hull("get events").contains("Startup probe failed")).await;
        assert_contains(&hull("get pods"), "0/2     Init:1/2");
        until("the sidecar runs", async || order().contains("side")).await;
        assert_eq!(order(), "init side ");
        file(node, "open", "");
        ready("p");
        until("the app runs", async || order().contains("app")).await;
        hull("delete pod p");
        assert_eq!(order(), "init side app hook app-stop side-stop ");
    });
}

#[test]
fn a_pod_waits_for_what_is_missing_and_starts_once_it_is_there() {
    standalone(async |_| {
        apply(object("ConfigMap", "c", "data: {other: x}"));
        apply(pod("key", "", IDLE, "env: [{name: A, valueFrom: {configMapKeyRef: {name: c, key: a}}}]"));
        apply(pod(
            "volume",
            "volumes: [{name: v, secret: {secretName: s}}]",
            IDLE,
            "volumeMounts: [{name: v, mountPath: /v}]",
        ));
        apply(pod("image", "", IDLE, "").replace(BUSYBOX, "absent:1"));
        apply(pod("never", "", IDLE, "imagePullPolicy: Never").replace(BUSYBOX, "nginx:1.25"));
        apply(pod("root", "securityContext: {runAsNonRoot: true}", IDLE, ""));
        apply(pod("elsewhere", "nodeSelector: {kubernetes.io/os: windows}", IDLE, ""));
        for (name, reason) in [
            ("key", "CreateContainerConfigError"),
            ("volume", "ContainerCreating"),
            ("image", "ImagePullBackOff"),
            ("never", "ErrImageNeverPull"),
            ("root", "CreateContainerConfigError"),
        ] {
            assert_eq!(
                once(&format!("pod/{name}"), ".status.containerStatuses[0].state.waiting.reason", reason)["status"]["phase"],
                "Pending"
            );
        }
        once("pod/elsewhere", ".status.conditions[0].reason", "Unschedulable");
        until("the secret is missed", async || hull("describe pod volume").contains(r#"secret "s" not found"#)).await;
        apply(object("ConfigMap", "c", "data: {a: found}") + &object("Secret", "s", "") + &pod("image", "", IDLE, ""));
        all_ready(&["key", "volume", "image"]);
        assert_eq!(exec("key", "echo $A"), "found");
    });
}

#[test]
fn a_new_image_restarts_only_its_container_and_a_lost_sandbox_is_made_again() {
    standalone(async |node| {
        let manifest = pod("p", &format!("initContainers: [{}]", container("init", "true", "")), IDLE, "");
        apply(&manifest);
        let address = ready("p")["status"]["podIP"].clone();
        assert_contains(
            &fails("apply -f -", manifest.replace("sleep", "nap")),
            "spec.containers: a pod's spec cannot change",
        );
        apply(manifest.replacen(BUSYBOX, "nginx:1.25", 1));
        once("pod/p", ".status.containerStatuses[0].restartCount", "1");
        assert_eq!(ready("p")["status"]["podIP"], address);
        exec("p", "test -e /etc/nginx");

        let sandbox = node.sandboxes().await.remove(0).id;
        node.cri().stop_pod_sandbox(v1::SandboxId { pod_sandbox_id: sandbox }).await.unwrap();
        let pod = once("pod/p", ".status.containerStatuses[0].restartCount", "2");
        assert_eq!(pod["status"]["initContainerStatuses"][0]["restartCount"], 1);
        assert_eq!(
            node.sandboxes().await.iter().map(|sandbox| sandbox.metadata.as_ref().unwrap().attempt).collect::<Vec<_>>(),
            [1]
        );
    });
}

#[test]
fn arguments_keep_the_entrypoint_and_variables_expand_as_in_kubernetes() {
    standalone(async |node| {
        let env = "[{name: A, value: one}, {name: B, value: '$(A) $(C) $$(A) $A $('}, {name: C, value: late}]";
        apply(pod("vars", "restartPolicy: Never", "echo \"$B|$(C)\"", &format!("env: {env}")));
        once("pod/vars", ".status.phase", "Succeeded");
        assert_eq!(hull("logs vars"), "one $(C) $(A) $A $(|late");

        apply(object(
            "Pod",
            "args",
            "spec: {containers: [{name: app, image: 'registry.k8s.io/pause:3.10', args: [$(X)], env: [{name: X, value: given}]}]}",
        ));
        let request = v1::ContainerStatusRequest { container_id: container_id(&ready("args")), verbose: true };
        let info: Value =
            serde_json::from_str(&node.cri().container_status(request).await.unwrap().into_inner().info["info"])
                .unwrap();
        assert_eq!(fs::read(format!("/proc/{}/cmdline", info["pid"])).unwrap(), b"/pause\0given\0");
    });
}

#[test]
fn the_grace_period_ends_in_a_kill_and_a_later_deletion_can_shorten_it() {
    standalone(async |_| {
        apply(pod(
            "slow",
            "terminationGracePeriodSeconds: 999",
            "trap 'echo asked' TERM; echo up; while :; do sleep 0.1; done",
            "",
        ));
        until("it is up", async || attempt("logs slow", "").1 == "up").await;
        hull("delete pod slow --wait=false");
        until("it is asked", async || hull("logs slow").contains("asked")).await;
        assert_contains(&hull("get pods"), "Terminating");
        assert_eq!(get("pod/slow")["metadata"]["deletionGracePeriodSeconds"], 999);
        hull(&format!("delete pod slow --grace-period=1 --timeout={}s", PATIENCE.as_secs()));
        assert_contains(&fails("get pod slow", ""), r#"pods "slow" not found"#);
    });
}
