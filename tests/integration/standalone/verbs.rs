//! The verbs' flags and output.

use crate::standalone::*;

fn names(arguments: &str) -> String {
    hull(&format!("get {arguments} -o 'jsonpath={{.items[*].metadata.name}}'"))
}

#[test]
fn get_selects_and_prints_as_kubectl_does() {
    standalone(async |node| {
        assert_eq!(attempt("get po", ""), (0, String::new(), "No resources found in default namespace.".into()));
        let mut watch = Background::hull(node, "get pods -w");
        assert_eq!(hull("create ns other"), "namespace/other created");
        assert_eq!(
            apply(pod("a", "", IDLE, "") + &pod("b", "restartPolicy: Never", "true", "")),
            "pod/a created\npod/b created"
        );
        assert_eq!(attempt("apply -n other -f -", pod("c", "", IDLE, "")).0, 0);
        ready("a");
        once("pod/b", ".status.phase", "Succeeded");
        watch.says("Completed").await;

        let words = |arguments: &str, line: usize| {
            hull(arguments).lines().nth(line).unwrap().split_whitespace().collect::<Vec<_>>().join(" ")
        };
        assert_eq!(words("get pods", 0), "NAME READY STATUS RESTARTS AGE");
        assert_eq!(
            words("get po -A -o wide --show-labels", 0),
            "NAMESPACE NAME READY STATUS RESTARTS AGE IP NODE NOMINATED NODE READINESS GATES LABELS"
        );
        assert!(
            words("get pod a --no-headers", 0).starts_with("a 1/1 Running 0 ")
                && words("get pods,cm", 2).starts_with("pod/b 0/1 Completed 0 ")
        );
        assert_eq!(words("get pods -o custom-columns=N:.metadata.name,P:.status.phase", 2), "b Succeeded");

        assert_eq!(hull("label pod a tier=front"), "pod/a labeled");
        assert_contains(&fails("label pod a tier=back", ""), "--overwrite is false");
        assert_contains(&fails("label pod a 'tier=no way' --overwrite", ""), "metadata.labels.tier");
        for (arguments, expected) in [
            ("-A", "a b c"),
            ("-n other", "c"),
            ("-l app=a", "a"),
            ("-l app!=a", "b"),
            ("-A -l 'app in (a, c),!tier'", "c"),
            ("-l 'tier,app notin (b)'", "a"),
            ("--field-selector status.phase!=Running", "b"),
            ("-A --field-selector metadata.namespace=other", "c"),
        ] {
            assert_eq!(names(&format!("pods {arguments}")), expected, "{arguments}");
        }
        assert_eq!(hull("label pod/a tier-"), "pod/a unlabeled");
        assert_eq!(
            attempt("get pod a none -o name", ""),
            (1, "pod/a".into(), r#"error: pods "none" not found"#.into())
        );
        for (arguments, message) in [
            ("get pots", "doesn't have a resource type"),
            ("get pods -l 'a in b'", "unable to parse"),
            ("get pods --field-selector spec.x=1", "field label not supported"),
            ("get pods -o xml", "use wide, json"),
            ("delete pods", "give a name, a selector"),
            ("delete ns default", "may not be deleted"),
            ("wait pod/b --for=condition=Ready --timeout=50ms", "timed out waiting for the condition on pods/b"),
        ] {
            assert_contains(&fails(arguments, ""), message);
        }
        assert_eq!(hull("wait --for=condition=ready pod -l app=a"), "pod/a condition met");
        assert_eq!(hull("delete pod none --ignore-not-found"), "");
        assert_eq!(hull("delete ns other"), r#"namespace "other" deleted"#);
        assert_eq!(names("pods -A"), "a b");
    });
}

#[test]
fn create_and_dry_runs() {
    standalone(async |node| {
        let [text, binary, variables] =
            [("in/a.conf", &b"text"[..]), ("in/b.bin", b"\xff"), ("env", b"# note\r\nK=v=w\r\n")]
                .map(|(name, content)| file(node, name, content));
        hull(&format!(
            "create configmap c --from-literal=x=1,2 --from-file={text} --from-file=raw={binary} --from-env-file={variables}"
        ));
        let map = get("cm/c");
        assert_eq!(
            serde_json::json!([map["data"], map["binaryData"]]),
            serde_json::json!([{"x": "1,2", "a.conf": "text", "K": "v=w"}, {"raw": "/w=="}])
        );
        assert_contains(&fails("create cm c", ""), "already exists");
        assert_contains(&fails("create cm d --from-literal=../x=1", ""), "data.../x");
        hull(&format!("create secret generic s -n kube-system --from-file={}/in", node.scratch.display()));
        assert_eq!(get("secret/s -n kube-system")["data"], serde_json::json!({"a.conf": "dGV4dA==", "b.bin": "/w=="}));

        let printed = hull("create cm e --from-literal=a=yes --dry-run=client -o yaml");
        assert_eq!(attempt("apply --dry-run=server -f -", &printed).1, "configmap/e created (server dry run)");
        hull("delete cm c --dry-run=server");
        assert_eq!(names("cm"), "c");
        node.kill_daemon();
        assert_eq!(attempt("apply --dry-run -f -", &printed).1, "configmap/e created (dry run)");
        node.start_daemon().await;
        apply(printed.replace("name: e", "name: e\n  annotations: {note: \"\\e[2J\"}"));
        assert_contains(&hull("describe cm e"), r"note: \u{1b}[2J");
    });
}

#[test]
fn logs_follow_tail_and_survive_rotation() {
    standalone(async |node| {
        let script = "trap exit TERM; [ -e /v/again ] || { touch /v/again; echo first; exit 1; }; mkfifo /v/say; echo second; cat <>/v/say & wait";
        let two = pod("p", "volumes: [{name: v}]", script, "volumeMounts: [{name: v, mountPath: /v}]");
        apply(
            two.replace("}], volumes", &format!("}}, {}], volumes", container("other", &format!("seq 5; {IDLE}"), ""))),
        );
        once("pod/p", ".status.containerStatuses[0].restartCount", "1");
        ready("p");
        let mut follower = Background::hull(node, "logs -f p -c app");
        follower.says("second").await;
        until("the other has printed", async || hull("logs p -c other").ends_with('5')).await;
        assert_eq!(
            attempt("logs p --previous", ""),
            (0, "first".into(), r#"Defaulted container "app" out of: app, other"#.into())
        );
        assert_eq!(hull("logs p -c other --tail=2 --prefix"), "[pod/p/other] 4\n[pod/p/other] 5");
        assert_eq!(hull("logs -l app=p --all-containers --tail=1"), "second\n5");
        assert!(
            hull("logs p -c other --tail=1 --timestamps").ends_with("Z 5")
                && hull("logs p -c other --since-time=2999-01-01T00:00:00Z").is_empty()
        );
        assert_contains(&fails("logs p -c none", ""), "container none is not valid for pod p");

        exec("p", "seq 300000 > /v/say");
        until("the log is rotated", async || !sh("find /var/lib/hull/standalone -name '*.log.1'").is_empty()).await;
        exec("p", "echo after > /v/say");
        follower.says("after").await;
        assert_eq!(follower.output().lines().count(), 300_002);
        assert_eq!(hull("logs p -c app --tail=2"), "300000\nafter");
    });
}

#[test]
fn exec_attach_port_forward_and_top() {
    standalone(async |node| {
        apply(pod(
            "p",
            "",
            "trap exit TERM; echo page > /tmp/index.html; httpd -p 80 -h /tmp; while :; do :; done",
            "ports: [{name: web, containerPort: 80}], readinessProbe: {tcpSocket: {port: 80}}",
        ));
        apply(
            pod("shell", "restartPolicy: Never", "read line; echo got $line", "stdin: true, stdinOnce: true")
                + &object("Service", "s", "spec: {selector: {app: p}, ports: [{port: 99, targetPort: web}]}"),
        );
        all_ready(&["p", "shell"]);
        until("it uses the CPU", async || {
            let usage = hull("top pod p --no-headers");
            usage.split_whitespace().nth(1).unwrap().trim_end_matches('m').parse::<u32>().unwrap() > 10
        })
        .await;

        assert_eq!(
            attempt("exec p -- sh -c 'echo out; echo err >&2; exit 3'", ""),
            (3, "out".into(), "err\ncommand terminated with exit code 3".into())
        );
        let large = "0123456789".repeat(500_000);
        assert!(attempt("exec -i p -- cat", &large).1 == large);
        // The size arrives after the start, and the FIFO is an input that never ends.
        let report = "tty; until stty size 2>/dev/null | grep 33; do sleep 0.1; done";
        let in_terminal = format!(
            "mkfifo /run/keys; timeout 90 script -qec 'stty cols 99 rows 33; {HULL} exec -it p -- sh -c \"{report}\"' /dev/null <>/run/keys"
        );
        assert_eq!(sh(&in_terminal).split_whitespace().collect::<Vec<_>>(), ["/dev/pts/0", "33", "99"]);
        assert_eq!(attempt("attach -i shell", "hello\n").1, "got hello");
        once("pod/shell", ".status.phase", "Succeeded");
        assert_contains(&fails("exec shell -- true", ""), "is not running");

        let mut forward = Background::hull(node, "port-forward svc/s 7000:99");
        forward.says("Forwarding from 127.0.0.1:7000 -> 80").await;
        assert_eq!([(); 3].map(|()| fetch("http://127.0.0.1:7000").unwrap()), ["page"; 3]);
        assert_eq!(fetch("http://192.0.2.1:7000"), None);
        hull("delete pod p");
        assert_eq!(forward.code().await, 1);
    });
}

#[test]
fn a_pull_secret_opens_a_private_registry() {
    standalone(async |node| {
        let nginx = "daemon off; pid nginx.pid; user root; events {} http { access_log off; server { listen 127.0.0.1:5001; \
                     location / { auth_basic lab; auth_basic_user_file users; proxy_pass http://127.0.0.1:5000; } } }";
        file(node, "users", "me:{PLAIN}secret\n");
        let server = Background::start(
            node,
            &format!(
                "nginx -e stderr -p {} -c {} -g 'master_process off;'",
                node.scratch.display(),
                file(node, "nginx.conf", nginx)
            ),
        );
        until("it listens", async || std::net::TcpStream::connect("127.0.0.1:5001").is_ok()).await;
        let private = |name: &str, spec: &str| {
            pod(name, spec, IDLE, "imagePullPolicy: Always").replace(BUSYBOX, "127.0.0.1:5001/library/busybox:1.36")
        };
        for (name, password) in [("wrong", "guess"), ("right", "secret")] {
            hull(&format!(
                "create secret docker-registry {name} --docker-server=127.0.0.1:5001 --docker-username=me --docker-password={password}"
            ));
        }
        apply(private("with", "imagePullSecrets: [{name: wrong}, {name: right}]"));
        ready("with");
        apply(private("without", ""));
        once("pod/without", ".status.containerStatuses[0].state.waiting.reason", "ImagePullBackOff");
        drop(server);
    });
}
