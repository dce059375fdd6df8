//! `hull run`, with and without a daemon.

use super::*;

fn on_host(name: &str, script: &str, spec: &str) -> String {
    pod(name, &format!("restartPolicy: Never, {spec}"), script, "").replace(BUSYBOX, "host")
}

async fn daemon_leaves() {
    until("the daemon leaves", async || {
        Command::new("flock").args(["-n", "/run/hull", "true"]).status().unwrap().success()
    })
    .await;
}

#[test]
fn needs_no_daemon_settings_or_plugins_and_leaves_the_machine_as_it_was() {
    standalone(async |node| {
        node.kill_daemon();
        sh("rm -r /etc/hull/* /etc/cni/net.d; echo 0 > /proc/sys/net/ipv4/ip_forward");
        let machine = || sh("ip -brief link; nft list ruleset; cat /proc/sys/net/ipv4/ip_forward");
        let before = machine();
        let (code, stdout, stderr) = attempt("run -", on_host("a", "echo out; echo err >&2; printf tail; exit 7", ""));
        assert_eq!(
            (code, &*stdout, &*stderr),
            (7, "[app] out\n[app] tail", "[app] err\napp exited with code 7 (Error)")
        );
        daemon_leaves().await;
        // A veth pair goes with its namespace, which the kernel frees in the background.
        until("the pod's link goes", async || machine().matches('@').count() == before.matches('@').count()).await;
        assert_eq!(machine(), before);
        assert_contains(&fails("get pods", ""), "start `hull serve`");

        let start = |n: i32| {
            Background::hull(
                node,
                &format!(
                    "run -n run{n} {}",
                    file(node, &format!("{n}.yaml"), on_host("same", &format!("sleep 1; exit {n}"), ""))
                ),
            )
        };
        let mut runs: Vec<_> = (1..=4).map(start).collect();
        for (run, n) in runs.iter_mut().zip(1..) {
            assert_eq!(run.code().await, n, "{}", run.output());
        }
        // `hull serve` waits for that daemon to go, instead of failing.
        node.start_daemon().await;
        assert_eq!(hull("get ns -o name"), "namespace/default\nnamespace/kube-system");
    });
}

#[test]
fn the_host_image_has_the_programs_but_none_of_the_data() {
    standalone(async |_| {
        sh("echo private > /etc/private");
        let script =
            "! touch /usr/x 2>/dev/null && touch /tmp/x && ls /etc /home /root /var 2>/dev/null | tr '\\n' ' '; id -un";
        let (code, stdout, _) = attempt("run -", on_host("a", script, ""));
        assert_eq!(code, 0);
        assert!(stdout.contains("passwd") && stdout.ends_with("root"), "{stdout}");
        assert!(["private", "shadow", "/home", "/var"].iter().all(|name| !stdout.contains(name)), "{stdout}");
    });
}

#[test]
fn ctrl_c_stops_gracefully_a_second_one_kills_and_a_killed_client_leaves_nothing() {
    standalone(async |node| {
        let run = async |script: &str| {
            let manifest =
                on_host("a", script, "terminationGracePeriodSeconds: 999") + &object("ConfigMap", "beside", "");
            let mut run = Background::hull(node, &format!("run {}", file(node, "pod.yaml", manifest)));
            run.says("[app] up").await;
            run
        };
        let mut graceful = run("trap 'echo bye; exit 5' TERM; echo up; sleep 999 & wait").await;
        until("it is listed as running", async || hull("get pods").contains("Running")).await;
        assert_contains(&fails("run -", on_host("a", "true", "")), "already exists");
        graceful.interrupt();
        assert_eq!(graceful.code().await, 5);
        assert_contains(&graceful.output(), "[app] bye");

        let mut stubborn = run("echo up; sleep 999").await;
        stubborn.interrupt();
        stubborn.says("Stopping").await;
        stubborn.interrupt();
        assert_eq!(stubborn.code().await, 137);

        drop(run(&format!("echo up; {IDLE}")).await);
        until("its objects go", async || hull("get pods,cm -o name").is_empty()).await;

        let mut orphaned = run("echo up; sleep 999").await;
        node.restart().await;
        assert_eq!(orphaned.code().await, 1);
        until("the next daemon removes its pod", async || node.sandboxes().await.is_empty()).await;
    });
}

#[test]
fn ends_with_the_workloads_code_or_says_why_it_cannot_start() {
    standalone(async |_| {
        let job = |script| {
            let template =
                format!("{{spec: {{restartPolicy: Never, containers: [{}]}}}}", container("app", script, ""));
            format!(
                "{{apiVersion: batch/v1, kind: Job, metadata: {{name: j}}, spec: {{backoffLimit: 0, template: {template}}}}}"
            )
        };
        let (code, _, stderr) = attempt("run -", job("exit 9"));
        assert_eq!(code, 9);
        assert_contains(&stderr, "  done  ");
        assert_eq!(attempt("run -", on_host("a", "", "").replace("[sh, -c,", "[/missing,")).0, 128);
        assert_contains(&fails("run -", job("true").replace(BUSYBOX, "absent:1")), "ErrImagePull");
        assert_contains(
            &fails("run -", pod("a", "", "true", "envFrom: [{secretRef: {name: none}}]")),
            r#"secret "none" not found"#,
        );
        assert_contains(
            &fails("run -", pod("a", "nodeSelector: {kubernetes.io/os: windows}", "true", "")),
            "nodeSelector",
        );
        assert_contains(&fails("run -", object("ConfigMap", "a", "")), "nothing to run");
        assert_eq!(hull("get all,cm -o name"), "");

        let claim = fs::read(repository().join("examples/claim.yaml")).unwrap();
        assert_eq!([(); 2].map(|()| attempt("run -", &claim).1), ["[app] run number 1", "[app] run number 2"]);
    });
}

#[test]
fn passes_on_every_line_of_a_large_output() {
    standalone(async |_| {
        let (code, stdout, _) = attempt("run -", on_host("a", "seq 200000", ""));
        assert_eq!(code, 0);
        assert!(stdout.lines().eq((1..=200_000).map(|n| format!("[app] {n}"))));
    });
}
