//! `hull reset`.

use std::collections::BTreeSet;

use super::*;

const CLAIM: &str = "spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}";
const FILES: &str = "find /var/lib/hull /run/hull -mindepth 1 | sort";
/// In the guest, all nodes share one tree of cgroups.
const PARENT_CGROUPS: &str = "[ -v THROWAWAY_HOST ] || find /sys/fs/cgroup -maxdepth 2 -name hull";

/// What the kernel shows that hull could have changed.
fn machine() -> BTreeSet<String> {
    let script = "cut -d' ' -f1,5 /proc/self/mountinfo; ip -brief link | cut -d' ' -f1; ip route | cut -d' ' -f1-3
                  nft list tables; find /run -path '/run/netns/*'";
    sh(&format!("{script}; {PARENT_CGROUPS}")).lines().map(Into::into).collect()
}

/// The processes and cgroups of a node's pods.
async fn workings(node: &Node) -> Vec<String> {
    let ids: Vec<_> = node.sandboxes().await.into_iter().map(|sandbox| sandbox.id).collect();
    let cgroups = sh(&format!("(find /sys/fs/cgroup -type d || true) | grep -E '{}'", ids.join("|")));
    let pids = sh(&format!("grep -lE '{}' /proc/[0-9]*/cgroup 2>/dev/null || true", ids.join("|")));
    assert!(pids.lines().count() >= ids.len());
    cgroups.lines().chain(pids.lines()).map(Into::into).collect()
}

async fn assert_gone(paths: &[String], before: &BTreeSet<String>) {
    until("every process and cgroup has gone", async || !paths.iter().any(|path| fs::exists(path).unwrap())).await;
    // A veth pair goes with its namespace, which the kernel frees in the background.
    until("no veth pair is left", async || !machine().difference(before).any(|item| item.contains('@'))).await;
    assert_eq!(machine().symmetric_difference(before).collect::<Vec<_>>(), [""; 0]);
}

#[test]
fn it_ends_a_daemon_and_leaves_only_claims_which_open_again() {
    standalone(async |node| {
        // The plugins' own bridge and tables are not hull's, and stay.
        node.pod(PodSpec::new("first")).await.remove().await;
        until("its link goes", async || sh("ip -brief link show type veth").lines().count() == 2).await;
        sh(&format!("echo 0 > /proc/sys/net/ipv4/ip_forward; {PARENT_CGROUPS} -delete"));
        let before = machine();

        let spec = format!(
            "volumeClaimTemplates: [{{metadata: {{name: d}}, {CLAIM}}}], persistentVolumeClaimRetentionPolicy: {{whenDeleted: Delete}}"
        );
        let app = container("app", &format!("echo run >> /d/runs; {IDLE}"), "volumeMounts: [{name: d, mountPath: /d}]");
        let set = workload("StatefulSet", "s", &spec, &app).replace("{name: s}", "{name: s, namespace: n1}");
        let runs = async |expected: &str| {
            rolled_out("sts/s -n n1");
            until("it has run", async || attempt("exec -n n1 s-0 -- cat /d/runs", "").1 == expected).await;
        };
        apply(object("Namespace", "n1", "") + &set);
        runs("run").await;
        apply(object("Secret", "key", "stringData: {a: b}") + &object("Service", "s", "spec: {ports: [{port: 1}]}"));
        let volumes = format!(
            "volumes: [{{name: k, secret: {{secretName: key}}}}, {{name: h, hostPath: {{path: {}}}}}]",
            node.scratch.display()
        );
        let more = "volumeMounts: [{name: k, mountPath: /k}, {name: h, mountPath: /h, subPath: sub}], ports: [{containerPort: 1, hostPort: 81}]";
        let theirs = file(node, "sub/theirs", "kept");
        apply(pod("p", &volumes, IDLE, more));
        ready("p");
        let log = node
            .pod(PodSpec::on_host_network("cri"))
            .await
            .start(ContainerSpec::sleeper("app"))
            .await
            .status()
            .await
            .log_path;
        let mut kubelet = v1::runtime_service_client::RuntimeServiceClient::new(node.kubelet_channel());
        kubelet.run_pod_sandbox(PodSpec::new("kubelets").request()).await.unwrap();
        sh("mkdir /var/lib/hull/seccomp");
        let workings = workings(node).await;
        hull("reset -y --root /run/a --run-dir /run/b");
        sh("ip link show hull0 && nft list table ip hull0");

        let said = hull("reset --yes");
        assert_eq!(said, "ended the daemon\nremoved 4 pods and 1 image\nkept claim n1/d-s-0; --claims deletes it");
        assert_gone(&workings, &before).await;
        assert_eq!(sh("cat /proc/sys/net/ipv4/ip_forward"), "0");
        assert!(!fs::exists(log).unwrap() && fs::exists(theirs).unwrap());
        assert_eq!(
            sh("cd /var/lib/hull; ls -A /run/hull; echo * standalone/*"),
            "seccomp standalone standalone/claims standalone/objects.jsonl"
        );

        node.restart().await;
        assert_eq!(hull("get all,secret,pvc -A -o name"), "persistentvolumeclaim/d-s-0");
        apply(&set);
        runs("run\nrun").await;
        hull("reset --yes --claims");
        assert_eq!(sh(FILES), "/var/lib/hull/seccomp");
        sh("chmod 755 /var/lib/hull");
        node.restart().await;
    });
}

#[test]
fn it_needs_no_daemon_nor_whole_records_and_a_service_can_restart_meanwhile() {
    standalone(async |node| {
        let before = machine();
        apply(pod("p", "", IDLE, "") + &pod("q", "", IDLE, ""));
        all_ready(&["p", "q"]);
        let workings = workings(node).await;
        node.kill_daemon();
        sh("truncate -s 9 $(ls /var/lib/hull/sandboxes/* | head -1)");
        assert_eq!(hull("reset -y"), "removed 1 pod and 1 image");
        assert_gone(&workings, &before).await;
        assert_eq!(sh(FILES), "");
        assert_eq!(hull("reset -y"), "removed 0 pods and 0 images");

        let service = Background::start(node, &format!("sh -c '{HULL} serve; exec {HULL} serve'"));
        until("it serves", async || attempt("get pods", "").0 == 0).await;
        apply(pod("p", "", IDLE, ""));
        ready("p");
        hull("reset -y");
        until("it serves again", async || attempt("get pods", "").0 == 0).await;
        assert_eq!(hull("get pods -o name") + &hull("image ls -q"), "", "{}", service.output());
        drop(service);
        node.start_daemon().await;
    });
}

#[test]
fn it_asks_first_and_removes_nothing_that_others_made() {
    standalone(async |node| {
        apply(object("ConfigMap", "c", ""));
        let answer = |reply: &str| sh(&format!("script -qc '{HULL} reset' /dev/null <<< '{reply}'"));
        assert_contains(&fails("reset", "y\n"), "--yes");
        assert_contains(&answer(""), "nothing was changed");
        assert_contains(&fails("reset -y --root /run/other", ""), "give the --root that it was given");
        sh("mkdir -pm700 /run/home; mkdir /run/home/images; touch /run/home/images/cat.png");
        assert_contains(
            &fails("reset -y --root /run/home --run-dir /run/other", ""),
            "hull did not make /run/home/images",
        );
        assert_eq!(sh("find /run/home -type f"), "/run/home/images/cat.png");
        sh("mkdir -m700 /run/theirs; mkdir -p /run/theirs/{sandboxes,standalone}/a");
        for command in ["reset -y", "image ls"] {
            let refusal = |root: &str, run: &str| fails(&format!("{command} --root {root} --run-dir {run}"), "");
            assert_contains(&refusal("/run/new", "/run/theirs"), "hull did not make /run/theirs/sandboxes");
            assert_contains(&refusal("/run/home", "/run/other"), "hull did not make /run/home/images");
        }
        sh("rm -r /run/theirs/sandboxes");
        assert_contains(&fails("reset -y --root /run/theirs", ""), "hull did not make /run/theirs/standalone");
        assert_contains(&fails("reset -y --root /run/hull --run-dir /run/other", ""), "is not hull's --root");
        assert_eq!(hull("get cm -o name"), "configmap/c");

        let theirs = file(node, "disk/theirs", "kept");
        sh("ip link add hull0 type bridge; nft add table ip hull0");
        for place in ["standalone/claims/a b", "damaged"] {
            let place = format!("'/var/lib/hull/{place}'");
            sh(&format!("mount -m --bind {}/disk {place}", node.scratch.display()));
            assert_contains(&fails("reset -y --claims", ""), "unmount it first");
            sh(&format!("umount {place}; rmdir {place}; grep -q ConfigMap /var/lib/hull/standalone/objects.jsonl"));
        }
        let (link, linked) = ("/var/lib/hull/standalone/pods/link", file(node, "disk/tmp/theirs", "kept"));
        sh(&format!("mkdir -p $(dirname {link}); ln -s {}/disk {link}", node.scratch.display()));
        assert_contains(&fails("reset -y", ""), "did not make this symlink");
        sh(&format!("rm {link}"));
        assert_contains(&answer("y"), "removed 0 pods");
        assert!(fs::exists(theirs).unwrap() && fs::exists(linked).unwrap());
        assert_eq!(sh(FILES), "");
        assert_contains(&fails("run -", pod("p", "", "true", "")), "hull did not make the link of that name");
        sh("ip link delete hull0; nft delete table ip hull0");
        node.restart().await;
    });
}

#[test]
fn a_claims_data_outlasts_a_deletion_under_way_a_damaged_journal_and_a_mount() {
    standalone(async |node| {
        apply(object("Namespace", "n1", ""));
        let spec = "terminationGracePeriodSeconds: 9999, volumes: [{name: d, persistentVolumeClaim: {claimName: d}}]";
        let holder =
            pod("p", spec, "trap true TERM; touch /d/up; sleep 9999; true", "volumeMounts: [{name: d, mountPath: /d}]");
        assert_eq!(attempt("apply -n n1 -f -", object("PersistentVolumeClaim", "d", CLAIM) + &holder).0, 0);
        let data = format!("/var/lib/hull/standalone/claims/{}", get("pvc/d -n n1").uid());
        until("the pod holds the claim", async || fs::exists(format!("{data}/up")).unwrap()).await;
        once("pod/p -n n1", ".status.phase", "Running");
        hull("delete ns n1 --wait=false");
        until("the claim is Terminating", async || get("pvc/d -n n1").is_deleting()).await;
        node.kill_daemon();

        let journal = "/var/lib/hull/standalone/objects.jsonl";
        sh(&format!("sed -i.whole /PersistentVolumeClaim/s/put/p/g {journal}"));
        assert_contains(&fails("reset -y", ""), &data);
        sh(&format!("mv {journal}.whole {journal}"));
        assert_eq!(hull("reset -y"), "removed 1 pod and 1 image\nkept claim n1/d; --claims deletes it");
        node.start_daemon().await;
        assert!(!get("pvc/d -n n1").is_deleting());
        assert_eq!(get("ns/n1")["status"]["phase"], "Active");

        sh(&format!("mount --bind {data} {data}"));
        hull("delete pvc/d -n n1");
        until("the mount is refused", async || node.daemon_log().contains(&format!("remove {data}"))).await;
        sh(&format!("umount {data}; test -e {data}/up"));
        assert_contains(&hull("reset -y"), "removed 0 pods");
        assert_eq!(sh(FILES), "");
        node.restart().await;
    });
}
