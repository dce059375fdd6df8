//! Objects and pods across restarts of the daemon, and of the machine.

use crate::standalone::*;

#[test]
fn pods_run_on_through_a_restart_and_an_exit_meanwhile_is_seen() {
    standalone(async |node| {
        let volume =
            format!("restartPolicy: Never, volumes: [{{name: v, hostPath: {{path: {}}}}}]", node.scratch.display());
        let leaves = pod(
            "leaves",
            &volume,
            "until [ -e /v/go ]; do sleep 0.1; done; touch /v/gone; exit 7",
            "volumeMounts: [{name: v, mountPath: /v}]",
        );
        apply(pod("stays", "", IDLE, "readinessProbe: {exec: {command: ['true']}, timeoutSeconds: 30}") + &leaves);
        let [before, _] = ["stays", "leaves"].map(ready);
        node.kill_daemon();
        file(node, "go", "");
        until("it exits", async || node.scratch.join("gone").exists()).await;
        node.start_daemon().await;
        assert_eq!(app_status(&once("pod/leaves", ".status.phase", "Failed")).at("state.terminated.exitCode"), 7);
        assert_eq!(get("pod/stays")["status"], before["status"]);
        assert_eq!(exec("stays", "echo here"), "here");
    });
}

#[test]
fn after_a_reboot_pods_come_back_as_their_policy_says() {
    standalone(async |node| {
        apply(
            pod("always", "", IDLE, "")
                + &pod("never", "restartPolicy: Never", IDLE, "")
                + &pod("done", "restartPolicy: OnFailure", "echo once", ""),
        );
        all_ready(&["always", "never"]);
        let done = once("pod/done", ".status.phase", "Succeeded");
        reboot(node).await;
        once("pod/always", ".status.containerStatuses[0].restartCount", "1");
        let address = ready("always")["status"]["podIP"].plain();
        sh(&format!("busybox ping -c1 -W30 {address}"));
        assert_eq!(app_status(&once("pod/never", ".status.phase", "Failed"))["restartCount"], 0);
        assert_eq!((get("pod/done"), hull("logs done")), (done, "once".into()));
    });
}

#[test]
fn a_damaged_record_is_reported_and_the_rest_are_served() {
    standalone(async |node| {
        for name in ["first", "second", "third"] {
            apply(object("ConfigMap", name, ""));
        }
        node.kill_daemon();
        sh(
            r#"cd /var/lib/hull/standalone; sed -i '/"second"/s/put/p/' objects.jsonl; printf '[{"put":{"obj' >> objects.jsonl"#,
        );
        node.start_daemon().await;
        assert_contains(&node.daemon_log(), "skipped a record on line");
        apply(object("ConfigMap", "fourth", ""));
        node.restart().await;
        assert_eq!(hull("get cm -o name"), "configmap/first\nconfigmap/fourth\nconfigmap/third");
    });
}

#[test]
fn on_a_full_disk_apply_changes_nothing_and_delete_still_works() {
    standalone(async |node| {
        node.kill_daemon();
        sh("mount -t tmpfs -o size=64k tmpfs /var/lib/hull/standalone");
        node.start_daemon().await;
        apply(object("ConfigMap", "small", ""));
        sh("! cat /dev/zero 2>/dev/null > /var/lib/hull/standalone/filler");
        let large = object("ConfigMap", "large", &format!("data: {{a: {}}}", "x".repeat(20_000)));
        assert_contains(&fails("apply -f -", &large), "No space left");
        assert_eq!(hull("get cm -o name"), "configmap/small");
        hull("delete cm small");
        sh("rm /var/lib/hull/standalone/filler");
        apply(&large);
        node.restart().await;
        assert_eq!(hull("get cm -o name"), "configmap/large");
        sh("umount -l /var/lib/hull/standalone");
    });
}

#[test]
fn the_kubelet_sees_no_standalone_pod_and_cannot_collect_an_applied_image() {
    standalone(async |node| {
        let id = node.pull("nginx:1.25").await;
        apply(
            workload("Deployment", "none", "replicas: 0", "{name: app, image: 'nginx:1.25'}") + &pod("p", "", IDLE, ""),
        );
        ready("p");
        let mut pods = v1::runtime_service_client::RuntimeServiceClient::new(node.kubelet_channel());
        assert!(
            pods.list_pod_sandbox(v1::ListPodSandboxRequest::default()).await.unwrap().into_inner().items.is_empty()
        );
        let mut images = v1::image_service_client::ImageServiceClient::new(node.kubelet_channel());
        let listed = images.list_images(v1::ListImagesRequest::default()).await.unwrap().into_inner().images;
        assert!(listed.iter().any(|image| image.id == id && image.pinned));
    });
}

#[test]
fn an_apply_that_is_cut_short_stores_all_of_its_objects_or_none() {
    standalone(async |node| {
        apply(object("ConfigMap", "earlier", ""));
        let manifest = object("ConfigMap", "a", "") + &object("Secret", "b", "") + &object("ConfigMap", "c", "");
        for (point, action, stored) in
            [("objects.changed", "error", 1), ("objects.changed", "kill", 1), ("objects.written", "kill", 4)]
        {
            fs::write(format!("{}/{point}", Node::FAULTS), action).unwrap();
            fails("apply -f -", &manifest);
            node.restart().await;
            assert_eq!(list("cm,secrets").len(), stored, "{action} at {point}");
        }
    });
}
