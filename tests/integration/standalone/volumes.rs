//! Volumes, and the objects behind them.

use super::*;

fn claim(name: &str, more: &str) -> String {
    object(
        "PersistentVolumeClaim",
        name,
        &format!("spec: {{accessModes: [ReadWriteOnce], resources: {{requests: {{storage: 1Gi}}}}, {more}}}"),
    )
}

fn with_claim(name: &str, claim: &str, spec: &str) -> String {
    pod(
        name,
        &format!("volumes: [{{name: v, persistentVolumeClaim: {{claimName: {claim}}}}}], {spec}"),
        IDLE,
        "volumeMounts: [{name: v, mountPath: /v}]",
    )
}

#[test]
fn a_changed_config_map_switches_its_folder_at_once_but_not_a_sub_path_or_the_environment() {
    standalone(async |_| {
        let version = |n: u32| object("ConfigMap", "c", &format!("data: {{a: '{n}', b: '{n}', only{n}: x}}"));
        let volumes = "volumes: [{name: c, configMap: {name: c}}, {name: d, downwardAPI: {items: [{path: l, fieldRef: {fieldPath: \"metadata.labels['app']\"}}]}}]";
        let mounts = "volumeMounts: [{name: c, mountPath: /c}, {name: c, mountPath: /one, subPath: a}, {name: d, mountPath: /d}], envFrom: [{configMapRef: {name: c}}]";
        // A version's folder may vanish while it is read, but must never hold a mixture.
        let compare = "trap exit TERM; while :; do (cd -P /c/..data && A=$(cat a) && B=$(cat b) && [ $A != $B ] && echo mixed) 2>/dev/null; done";
        apply(version(0) + &pod("p", volumes, compare, mounts));
        ready("p");
        for n in 1..=5 {
            apply(version(n));
            until("the folder switches", async || attempt("exec p -- ls /c", "").1 == format!("a\nb\nonly{n}")).await;
        }
        assert_eq!(exec("p", "echo $(cat /c/a) $(cat /one) $a; ! touch /c/x 2>/dev/null"), "5 0 0");
        assert_eq!(hull("logs p"), "");
        hull("label pod p app=renamed --overwrite");
        until("the label follows", async || attempt("exec p -- cat /d/l", "").1 == "renamed").await;

        apply(object("ConfigMap", "fixed", "data: {a: one}, immutable: true"));
        for change in ["data: {a: two}, immutable: true", "data: {a: one}"] {
            assert_contains(&fails("apply -f -", object("ConfigMap", "fixed", change)), "field is immutable");
        }
    });
}

#[test]
fn a_secret_has_its_modes_and_group_and_is_never_readable_on_disk() {
    standalone(async |node| {
        apply(object("Secret", "s", "data: {a: ZnJvbS1kYXRh, b: bG9zZXI=}, stringData: {b: needle-in-a-haystack}"));
        let volume = "volumes: [{name: s, secret: {secretName: s, defaultMode: 0400, items: [{key: a, path: deep/a, mode: 0500}, {key: b, path: b}]}}]";
        let more = "volumeMounts: [{name: s, mountPath: /s}], envFrom: [{secretRef: {name: s}}]";
        apply(pod("p", &format!("securityContext: {{runAsUser: 5, fsGroup: 6}}, {volume}"), IDLE, more));
        ready("p");
        let seen =
            exec("p", "echo $(cat /s/deep/a) $(cat /s/b) $(stat -L -c '%a:%u:%g' /s/deep/a /s/b) $(stat -f -c %T /s)");
        assert_eq!(seen, "from-data needle-in-a-haystack 540:0:6 440:0:6 tmpfs");
        let search = "find /var/lib/hull -xdev -type f -not -path '*/images/*' -exec grep -l -e needle-in -e bmVlZGxlLWlu {} + || true";
        assert_eq!(sh(search), "");
        assert!(!hull("describe secret s").contains("needle") && !node.daemon_log().contains("needle"));
        node.restart().await;
        assert_eq!(get("secret/s")["data"]["b"], "bmVlZGxlLWluLWEtaGF5c3RhY2s=");
    });
}

#[test]
fn a_sub_path_cannot_lead_out_of_its_volume() {
    standalone(async |node| {
        let outside = file(node, "outside/secret", "the host's");
        let plant = container(
            "plant",
            &format!("ln -s {}/outside /v/link", node.scratch.display()),
            "volumeMounts: [{name: v, mountPath: /v}]",
        );
        let mounts = "env: [{name: P, value: named}], volumeMounts: [{name: v, mountPath: /l, subPath: link}, {name: v, mountPath: /e, subPathExpr: a/$(P)}, {name: v, mountPath: /v}]";
        apply(pod("p", &format!("initContainers: [{plant}], volumes: [{{name: v}}]"), IDLE, mounts));
        ready("p");
        assert_eq!(exec("p", "ls /l; touch /l/mine /e/file; ls /v/a/named"), "file");
        hull("delete pod p");
        assert_eq!(sh(&format!("ls $(dirname {outside})")), "secret");

        apply(pod(
            "q",
            "volumes: [{name: v}]",
            IDLE,
            "env: [{name: P, value: ../..}], volumeMounts: [{name: v, mountPath: /e, subPathExpr: $(P)}]",
        ));
        once("pod/q", ".status.containerStatuses[0].state.waiting.reason", "CreateContainerConfigError");
    });
}

#[test]
fn size_limits_hold_in_memory_and_evict_on_disk() {
    standalone(async |_| {
        let volumes =
            "volumes: [{name: m, emptyDir: {medium: Memory, sizeLimit: 1Mi}}, {name: d, emptyDir: {sizeLimit: 1Mi}}]";
        apply(pod("p", volumes, IDLE, "volumeMounts: [{name: m, mountPath: /m}, {name: d, mountPath: /d}]"));
        ready("p");
        assert_contains(&exec("p", "! dd if=/dev/zero of=/m/x bs=1M count=2 2>&1"), "No space left");
        attempt("exec p -- dd if=/dev/zero of=/d/x bs=1M count=2", "");
        assert_eq!(once("pod/p", ".status.phase", "Failed")["status"]["reason"], "Evicted");
    });
}

#[test]
fn a_claim_outlives_its_pods_and_is_not_deleted_under_one() {
    standalone(async |_| {
        apply(with_claim("first", "data", ""));
        once("pod/first", ".status.conditions[0].reason", "Unschedulable");
        apply(claim("data", "storageClassName: anything"));
        ready("first");
        exec("first", "mkdir /v/d; echo kept > /v/d/f; chmod 600 /v/d/f; ln -s /etc/passwd /v/link");
        hull("delete pod first");
        apply(with_claim("second", "data", "securityContext: {runAsUser: 5, fsGroup: 6}"));
        ready("second");
        assert_eq!(sh("stat -c %g /etc/passwd"), "0");
        hull("delete pvc data --wait=false");
        assert_contains(&hull("get pvc"), "Terminating");
        assert_eq!(exec("second", "cat /v/d/f; stat -c %a:%g /v/d/f"), "kept\n660:6");
    });
}

#[test]
fn a_claim_binds_a_host_volume_whose_files_are_never_removed() {
    standalone(async |node| {
        let kept = file(node, "volume/kept", "here");
        let spec = format!(
            "storageClassName: manual, capacity: {{storage: 2Gi}}, accessModes: [ReadWriteOnce], hostPath: {{path: {}/volume}}",
            node.scratch.display()
        );
        apply(
            object("PersistentVolume", "disk", &format!("spec: {{{spec}}}"))
                + &claim("data", "storageClassName: manual")
                + &with_claim("p", "data", ""),
        );
        ready("p");
        assert_eq!(exec("p", "cat /v/kept"), "here");
        once("pv/disk", ".status.phase", "Bound");
        assert_contains(&hull("get pv"), "Bound    default/data");
        hull("delete pod/p pvc/data");
        once("pv/disk", ".status.phase", "Released");
        hull("delete pv disk");
        assert_eq!(fs::read_to_string(kept).unwrap(), "here");
    });
}
