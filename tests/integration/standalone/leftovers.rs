//! What one command or object must leave alone.

use crate::standalone::*;

const CLAIM: &str = "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}";

#[test]
fn claims_follow_the_retention_policy_in_force_and_a_run_changes_none() {
    standalone(async |_| {
        for (first, last, left) in [("Delete", "Retain", 1), ("Retain", "Delete", 0)] {
            for policy in [first, last] {
                let spec = format!(
                    "volumeClaimTemplates: [{{metadata: {{name: d}}, {CLAIM}}}], persistentVolumeClaimRetentionPolicy: {{whenDeleted: {policy}}}"
                );
                apply(workload("StatefulSet", "s", &spec, &container("app", IDLE, "")));
                rolled_out("sts/s");
            }
            hull("delete sts s --cascade=foreground");
            assert_eq!(list("pvc").len(), left);
        }
        let claim = object("PersistentVolumeClaim", "c", CLAIM);
        apply(claim.replace("name: c", "name: c, labels: {a: b}"));
        let before = get("pvc/c");
        assert_eq!(attempt("run -", claim + &pod("p", "restartPolicy: Never", "true", "")).0, 0);
        assert_eq!(get("pvc/c"), before);
    });
}

#[test]
fn a_local_volume_must_exist_and_takes_the_group() {
    standalone(async |node| {
        let path = node.scratch.join("disk");
        let volume = format!(
            "spec: {{capacity: {{storage: 1Gi}}, accessModes: [ReadWriteOnce], local: {{path: {}}}}}",
            path.display()
        );
        let spec =
            "securityContext: {runAsUser: 5, fsGroup: 6}, volumes: [{name: v, persistentVolumeClaim: {claimName: c}}]";
        apply(object("PersistentVolume", "v", &volume) + &object("PersistentVolumeClaim", "c", CLAIM));
        apply(pod("p", spec, IDLE, "volumeMounts: [{name: v, mountPath: /v}]"));
        until("it is missed", async || hull("get events").contains("FailedMount")).await;
        fs::create_dir(&path).unwrap();
        ready("p");
        assert_eq!(exec("p", "touch /v/x; stat -c %g /v/x"), "6");
    });
}

#[test]
fn a_run_outlasts_its_config_map_and_a_pod_on_port_53_leaves_names_working() {
    standalone(async |node| {
        let more =
            "volumeMounts: [{name: c, mountPath: /c}], ports: [{containerPort: 53, hostPort: 53, protocol: UDP}]";
        let service = object("Service", "s", "spec: {selector: {app: p}, ports: [{port: 1}]}");
        let manifest = object("ConfigMap", "c", "data: {a: kept}")
            + &service
            + &pod("p", "volumes: [{name: c, configMap: {name: c}}]", IDLE, more);
        let mut run = Background::hull(node, &format!("run {}", file(node, "run.yaml", manifest)));
        ready("p");
        hull("delete cm c");
        run.says("Warning: pod/p").await;
        assert_eq!(exec("p", "cat /c/a"), "kept");
        assert_contains(
            &exec("p", "nslookup -type=a s.default.svc.cluster.local"),
            get("svc/s")["spec"]["clusterIP"].text(),
        );
        run.interrupt();
        run.code().await;
    });
}

#[test]
fn an_on_demand_daemon_opens_no_port_for_applied_pods_that_are_not_running() {
    standalone(async |node| {
        apply(
            pod("p", "", IDLE, "")
                + &object("Service", "s", "spec: {type: LoadBalancer, selector: {app: p}, ports: [{port: 81}]}"),
        );
        ready("p");
        power_off(node).await;
        let mut run = Background::hull(
            node,
            &format!("run {}", file(node, "run.yaml", pod("q", "", &format!("echo up; {IDLE}"), ""))),
        );
        run.says("[app] up").await;
        until("no rule leads to the dead pod", async || !sh("nft list ruleset").contains("dnat to")).await;
        run.interrupt();
        run.code().await;
        node.start_daemon().await;
    });
}
