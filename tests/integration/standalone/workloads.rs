//! Deployments, ReplicaSets, StatefulSets and DaemonSets.

use std::collections::HashMap;
use std::io::Read;
use std::net::TcpStream;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use crate::standalone::*;

fn nginx(tag: &str) -> String {
    format!(
        "{{name: app, image: 'nginx:{tag}', readinessProbe: {{httpGet: {{port: 80}}, periodSeconds: 1, timeoutSeconds: 30}}}}"
    )
}

fn idle(version: &str) -> String {
    container("app", IDLE, &format!("env: [{{name: V, value: {version}}}]"))
}

/// A Deployment's deleted pod counts against `maxSurge` for this long.
const LEAVING_SECONDS: i64 = 3;

/// Every version of every pod, in order, while something happens.
struct History(Background);

/// The pods that have not ended, and whether each is ready and staying.
type Moment = HashMap<String, bool>;

impl History {
    async fn start(node: &Node) -> Self {
        let columns = [
            "N:.metadata.name",
            r#"R:.status.conditions[?(@.type=="Ready")].status"#,
            "P:.status.phase",
            "C:.metadata.creationTimestamp",
            "D:.metadata.deletionTimestamp",
            "G:.metadata.deletionGracePeriodSeconds",
        ];
        let watch = format!("get pods -w --no-headers -o 'custom-columns={}'", columns.join(","));
        let mut history = Self(Background::hull(node, &watch));
        history.catch_up("marker-first").await;
        history
    }

    /// Returns what the watch printed before it saw a pod that is made now.
    async fn catch_up(&mut self, marker: &str) -> String {
        apply(pod(marker, "nodeName: elsewhere", "true", ""));
        self.0.says(marker).await;
        hull(&format!("delete pod {marker}"));
        self.0.output().split_once(marker).unwrap().0.into()
    }

    /// The moment after each change. With `leaving`, a pod that takes longer than that to stop is left out.
    async fn moments(mut self, leaving: Option<i64>) -> Vec<Moment> {
        let output = self.catch_up("marker-last").await;
        let second = |time: &str| Value::from(time).time().map(|time| time.as_second());
        let (mut pods, mut overdue_at, mut now) = (Moment::new(), HashMap::new(), 0);
        let moments = output.lines().filter(|line| !line.starts_with("marker")).map(|line| {
            let [name, ready, phase, created, deadline, grace] = line.split_whitespace().collect::<Vec<_>>()[..] else {
                panic!("{line}")
            };
            match phase {
                "Succeeded" | "Failed" => pods.remove(name),
                _ => pods.insert(name.to_owned(), ready == "True" && deadline == "<none>"),
            };
            if let Some((deadline, leaving)) = second(deadline).zip(leaving) {
                overdue_at.insert(name, deadline - grace.parse::<i64>().unwrap() + leaving);
            }
            now = now.max(second(created).unwrap());
            pods.retain(|name, _| overdue_at.get(name.as_str()).is_none_or(|overdue| now < *overdue));
            pods.clone()
        });
        moments.collect()
    }

    /// The most pods that a Deployment had, and the fewest ready ones once `full` had been ready.
    async fn extremes(self, full: usize) -> (usize, usize) {
        let moments = self.moments(Some(LEAVING_SECONDS)).await;
        let ready = moments.iter().map(|pods| pods.values().filter(|ready| **ready).count());
        (moments.iter().map(HashMap::len).max().unwrap(), ready.skip_while(|count| *count < full).min().unwrap())
    }
}

/// Makes requests one after another while `work` runs, and returns how many succeeded and failed.
fn under_load(address: &str, work: impl FnOnce()) -> (usize, usize) {
    let request = || -> std::io::Result<bool> {
        let (mut stream, mut page) =
            (TcpStream::connect_timeout(&address.parse().unwrap(), PATIENCE / 10)?, String::new());
        stream.set_read_timeout(Some(PATIENCE / 10))?;
        stream.write_all(b"GET / HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page).map(|_| page.contains("Welcome"))
    };
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let load = scope.spawn(|| {
            let paced =
                std::iter::repeat_with(request).inspect(|_| std::thread::sleep(std::time::Duration::from_millis(1)));
            let outcomes: Vec<bool> =
                paced.take_while(|_| !done.load(Relaxed)).map(|outcome| outcome.unwrap_or(false)).collect();
            (outcomes.iter().filter(|good| **good).count(), outcomes.iter().filter(|good| !**good).count())
        });
        let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
        done.store(true, Relaxed);
        outcome.map(|()| load.join().unwrap()).unwrap()
    })
}

#[test]
fn the_reference_workloads_give_their_stated_results() {
    standalone(async |node| {
        let history = History::start(node).await;
        hull(&format!("apply -f {}/tests/manifests/workloads.yaml", repository().display()));
        ["deploy/orders", "sts/store", "ds/agent"].into_iter().for_each(rolled_out);
        assert_eq!(once("job/report", ".status.conditions[1].type", "Complete")["status"]["succeeded"], 2);
        assert_eq!(
            ["app=orders", "app=agent", "job-name=report"].map(|label| list(&format!("pods -l {label}")).len()),
            [3, 1, 2]
        );
        assert!(history.moments(None).await.iter().find(|pods| pods.contains_key("store-1")).unwrap()["store-0"]);
        assert_contains(&hull("get all"), "deployment.apps/orders   3/3     3            3");
    });
}

#[test]
fn a_rollout_fails_no_request_and_keeps_its_bounds_and_a_bad_one_stalls_until_undone() {
    standalone(async |node| {
        let spec = "replicas: 10, progressDeadlineSeconds: 600, strategy: {rollingUpdate: {maxSurge: 25%, maxUnavailable: 0%}}";
        let version = |tag: &str| workload("Deployment", "web", spec, &nginx(tag));
        node.pull("nginx:1.25").await;
        let history = History::start(node).await;
        apply(version("1.17.1") + &object("Service", "web", "spec: {selector: {app: web}, ports: [{port: 80}]}"));
        rolled_out("deploy/web");
        let address = format!("{}:80", get("svc/web")["spec"]["clusterIP"].text());
        eventually("it serves", async || fetch(&address)).await;
        let (good, bad) = under_load(&address, || {
            apply(version("1.25"));
            rolled_out("deploy/web");
            let serving = uids("pods -l app=web --field-selector status.phase=Running");
            apply(version("absent").replace("Seconds: 600", "Seconds: 8"));
            assert_contains(&fails("rollout status deploy/web", ""), "exceeded its progress deadline");
            assert_contains(&hull("get deploy web"), "10/10   3            10");
            assert_eq!(hull("rollout undo deploy/web"), "deployment.apps/web rolled back");
            rolled_out("deploy/web");
            assert!(uids("pods --field-selector status.phase=Running").iter().all(|uid| serving.contains(uid)));
        });
        println!("{good} requests");
        assert!(good > 100 && bad == 0, "{good} good, {bad} bad");
        assert_eq!(history.extremes(10).await, (13, 10));
        assert_eq!(fetch(&address).unwrap(), "Welcome to nginx 1.25!");
        assert_eq!(
            hull("rollout history deploy/web").lines().skip(2).map(|line| &line[..1]).collect::<String>(),
            "134"
        );
    });
}

#[test]
fn bounds_round_as_in_kubernetes() {
    standalone(async |_| {
        let stalls_at = async |name: &str, spec: &str, expected: [i64; 2]| {
            apply(workload("Deployment", name, spec, &idle("a")));
            rolled_out(&format!("deploy/{name}"));
            apply(workload("Deployment", name, spec, "{name: app, image: 'absent:1'}"));
            let sizes = || {
                let mut sets = list(&format!("rs -l app={name}"));
                sets.sort_by_key(|set| set.annotation("deployment.kubernetes.io/revision").to_owned());
                sets.iter().map(|set| set["status"]["replicas"].int()).collect::<Vec<_>>()
            };
            until("it stalls", async || {
                sizes() == expected && list(&format!("pods -l app={name}")).len() as i64 == expected[0] + expected[1]
            })
            .await;
        };
        stalls_at("ten", "replicas: 10", [8, 5]).await;
        stalls_at("two", "replicas: 2, strategy: {rollingUpdate: {maxSurge: 0, maxUnavailable: 10%}}", [1, 1]).await;
    });
}

#[test]
fn applying_again_touches_only_what_changed() {
    standalone(async |node| {
        let both = |version: &str| {
            workload("Deployment", "a", "replicas: 2", &idle("same"))
                + &workload("Deployment", "b", "", &nginx(version))
        };
        apply(both("1.17.1"));
        hull("scale deploy/b --replicas=2");
        ["deploy/a", "deploy/b"].into_iter().for_each(rolled_out);
        let [a, b] = ["a", "b"].map(|name| uids(&format!("pods -l app={name}")));
        assert_eq!(apply(both("1.17.1")), "deployment.apps/a unchanged\ndeployment.apps/b unchanged");
        assert_eq!(uids("pods"), [a.clone(), b.clone()].concat());

        let history = History::start(node).await;
        assert_eq!(apply(both("1.25")), "deployment.apps/a unchanged\ndeployment.apps/b configured");
        rolled_out("deploy/b");
        until("the old pods go", async || list("pods").len() == 4).await;
        let after = uids("pods");
        assert!(after[..2] == a && after.iter().all(|uid| !b.contains(uid)));
        assert_eq!(history.extremes(4).await, (5, 4));

        let objects = get("deploy,rs");
        fails("apply -f -", both("1.17.1") + "---\nkind: [");
        assert_eq!((get("deploy,rs"), uids("pods")), (objects, after));
        assert_eq!(attempt("delete --cascade=foreground -f -", both("1.25")).0, 0);
        assert_eq!(hull("get all -o name"), "");
    });
}

#[test]
fn a_deployment_recreates_pauses_restarts_and_forgets() {
    standalone(async |node| {
        let version = |version: &str| {
            workload(
                "Deployment",
                "d",
                "replicas: 2, revisionHistoryLimit: 1, minReadySeconds: 2, strategy: {type: Recreate}",
                &idle(version),
            )
        };
        let history = History::start(node).await;
        apply(version("a"));
        once("deploy/d", ".status.readyReplicas", "2");
        rolled_out("deploy/d");
        let available = get("deploy/d").condition("Available")["lastTransitionTime"].time().unwrap();
        assert!(available.as_second() - list("pods")[0].created().as_second() >= 2);
        hull("rollout pause deploy/d");
        apply(version("b"));
        hull("scale deploy d --replicas=1");
        once("deploy/d", ".status.replicas", "1");
        assert_eq!((list("rs").len(), exec("deploy/d", "echo $V")), (1, "a".into()));
        hull("rollout resume deploy/d");
        rolled_out("deploy/d");
        assert_eq!(exec("deploy/d", "echo $V"), "b");
        hull("rollout restart deploy/d");
        rolled_out("deploy/d");
        assert!(!list("pods")[0].annotation("kubectl.kubernetes.io/restartedAt").is_empty());
        apply(version("b"));
        rolled_out("deploy/d");
        assert_eq!(get("deploy/d").annotation("deployment.kubernetes.io/revision"), "3");
        assert_eq!(list("rs").len(), 2);
        assert_contains(&fails("rollout undo deploy/d --to-revision=1", ""), "unable to find specified revision 1");
        assert_contains(&hull("rollout history deploy/d --revision=2"), "V: b");
        let generations = |pods: &Moment| {
            pods.keys().map(|name| name[..12].to_owned()).collect::<std::collections::HashSet<_>>().len()
        };
        assert_eq!(history.moments(None).await.iter().map(generations).max(), Some(1));
    });
}

#[test]
fn a_replica_set_replaces_releases_and_adopts_pods() {
    standalone(async |_| {
        let settled = async |count: usize| {
            until("it settles", async || list("pods").iter().filter(|pod| pod.has_condition("Ready")).count() == count)
                .await
        };
        apply(workload("ReplicaSet", "r", "replicas: 2", &idle("a")));
        settled(2).await;
        let first = list("pods");
        apply(workload("ReplicaSet", "r", "replicas: 2", &idle("b")));
        once("rs/r", ".status.observedGeneration", "2");
        assert_eq!(list("pods"), first);
        hull(&format!("delete pod {}", first[0].name()));
        hull(&format!("label pod {} app=free --overwrite", first[1].name()));
        settled(3).await;
        assert!(get(&format!("pod/{}", first[1].name())).controller().is_null());
        let kept = uids("pods");
        hull("delete rs r --cascade=orphan");
        apply(workload("ReplicaSet", "r", "replicas: 2", &idle("b")));
        once("rs/r", ".status.readyReplicas", "2");
        assert_eq!(uids("pods"), kept);
        hull("delete rs r");
        until("its pods follow", async || uids("pods") == [first[1].uid()]).await;
    });
}

#[test]
fn a_stateful_set_keeps_its_order_and_its_data() {
    standalone(async |node| {
        let log = file(node, "order", "");
        let set = |version: &str, more: &str| {
            let script = format!(
                "trap 'echo -n \" -$HOSTNAME\" >> /order; exit' TERM; echo -n {version} >> /data/seen; echo -n \" +$HOSTNAME\" >> /order; touch /tmp/up; sleep 999 & wait"
            );
            let fields = "volumeMounts: [{name: data, mountPath: /data}, {name: order, mountPath: /order}], readinessProbe: {exec: {command: [test, -e, /tmp/up]}}";
            let claims = "volumeClaimTemplates: [{metadata: {name: data}, spec: {accessModes: [ReadWriteOnce], resources: {requests: {storage: 1Mi}}}}]";
            let manifest =
                workload("StatefulSet", "s", &format!("{claims}, {more}"), &container("app", &script, fields));
            manifest.replace(
                "spec: {containers",
                &format!("spec: {{volumes: [{{name: order, hostPath: {{path: {log}}}}}], containers"),
            )
        };
        let steps = async |expected: &str| {
            until(expected, async || fs::read_to_string(&log).unwrap().len() >= expected.len()).await;
            assert_eq!(fs::read_to_string(&log).unwrap(), expected);
            fs::write(&log, "").unwrap();
        };
        apply(set("a", "replicas: 3"));
        steps(" +s-0 +s-1 +s-2").await;
        apply(set("b", "replicas: 3, updateStrategy: {rollingUpdate: {partition: 1}}"));
        steps(" -s-2 +s-2 -s-1 +s-1").await;
        hull("delete pod s-0");
        steps(" -s-0 +s-0").await;
        hull("scale sts s --replicas=0");
        steps(" -s-2 -s-1 -s-0").await;
        hull("delete sts s --cascade=foreground");
        apply(set("c", "replicas: 3, podManagementPolicy: Parallel"));
        rolled_out("sts/s");
        assert_eq!(["s-0", "s-1", "s-2"].map(|pod| exec(pod, "cat /data/seen")), ["aac", "abc", "abc"]);

        apply(set("c", "replicas: 3, podManagementPolicy: Parallel").replace(BUSYBOX, "absent:1"));
        until("it stalls", async || hull("get pods").contains("ImagePull")).await;
        hull("rollout undo sts/s");
        rolled_out("sts/s");
        apply(set(
            "c",
            "replicas: 2, podManagementPolicy: Parallel, persistentVolumeClaimRetentionPolicy: {whenScaled: Delete}",
        ));
        until("one claim goes", async || {
            hull("get pvc -o name").replace("persistentvolumeclaim/", "") == "data-s-0\ndata-s-1"
        })
        .await;
    });
}

#[test]
fn a_daemon_set_has_one_pod_where_it_suits() {
    standalone(async |node| {
        let history = History::start(node).await;
        for version in ["a", "b"] {
            apply(workload("DaemonSet", "agent", "", &idle(version)));
            rolled_out("ds/agent");
        }
        hull("rollout undo ds/agent");
        rolled_out("ds/agent");
        assert_eq!(exec("ds/agent", "echo $V"), "a");
        assert_eq!(history.moments(None).await.iter().map(HashMap::len).max(), Some(1));
        apply(
            workload("DaemonSet", "agent", "", &idle("a"))
                .replace("spec: {containers", "spec: {nodeSelector: {kubernetes.io/os: windows}, containers"),
        );
        until("it has none", async || list("pods").is_empty()).await;
    });
}

#[test]
fn killing_the_daemon_during_a_rollout_makes_no_extra_pod() {
    standalone(async |node| {
        let starts = file(node, "starts", "");
        let version = |version: &str| {
            let app = container(
                "app",
                &format!("trap exit TERM; echo {version} >> /starts; sleep 999 & wait"),
                "volumeMounts: [{name: v, mountPath: /starts}]",
            );
            let manifest = workload(
                "Deployment",
                "d",
                "replicas: 8, strategy: {rollingUpdate: {maxSurge: 1, maxUnavailable: 0}}",
                &app,
            );
            manifest.replace("spec: {containers", &format!("spec: {{terminationGracePeriodSeconds: 1, volumes: [{{name: v, hostPath: {{path: {starts}}}}}], containers"))
        };
        let all_start_once = async |version: &str| {
            rolled_out("deploy/d");
            until("the old pods go", async || node.sandboxes().await.len() == 8).await;
            let expected = format!("{version}\n").repeat(8);
            until("all have started", async || fs::read_to_string(&starts).unwrap().len() >= expected.len()).await;
            assert_eq!(fs::read_to_string(&starts).unwrap(), expected);
            fs::write(&starts, "").unwrap();
        };
        let is_updated = || {
            let deployment = get("deploy/d");
            let status = &deployment["status"];
            status["observedGeneration"] == deployment["metadata"]["generation"] && status["updatedReplicas"] == 8
        };
        apply(version("a"));
        all_start_once("a").await;
        let mut kills = 0;
        // On a busy machine, one rollout can end before the daemon has been killed often enough.
        for name in ["b", "c", "d", "e", "f"] {
            apply(version(name));
            while !is_updated() {
                tokio::time::sleep(std::time::Duration::from_millis(7 * kills % 90)).await;
                assert!(list("pods").iter().filter(|pod| !pod.is_deleting()).count() <= 9);
                node.restart().await;
                kills += 1;
            }
            all_start_once(name).await;
            if kills >= 3 {
                break;
            }
        }
        assert!(kills >= 3, "{kills}");
    });
}
