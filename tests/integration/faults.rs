//! A failure, a killed daemon and a caller that gives up, at every step of a pod's life.

use std::fs;
use std::path::Path;
use std::time::Duration;

use hull::proto::v1::{self, ContainerState};
use procfs::process::Process;
use tonic::Status;

use crate::support::*;

/// Repeats a call as a kubelet would, starting the daemon again if it has died.
async fn insist<T>(node: &Node, patience: Duration, call: impl AsyncFn() -> Result<T, Status>) -> T {
    let mut patience = Some(patience);
    eventually("the call succeeds", async || {
        let result = tokio::time::timeout(patience.take().unwrap_or(PATIENCE), call()).await.ok()?;
        if result.is_err() && node.cri().version(v1::VersionRequest::default()).await.is_err() {
            node.restart().await;
        }
        result.ok()
    })
    .await
}

/// Takes a pod through its life, and checks that its workload ran as often as it is reported to have.
async fn live(node: &Node, spec: PodSpec, patience: Duration) {
    let runs = node.scratch.join("runs");
    fs::write(&runs, "").unwrap();
    let pod = insist(node, patience, async || node.try_pod(spec.clone()).await).await;
    let workload = ContainerSpec::script("app", "echo run >>/runs; echo up; exec sleep 9999").mount(&runs, "/runs");
    let container = loop {
        let container = insist(node, patience, async || pod.try_create(workload.clone()).await).await;
        let start = async || {
            let _ = container.try_start().await;
            let status = node
                .cri()
                .container_status(v1::ContainerStatusRequest { container_id: container.id.clone(), verbose: false })
                .await?;
            Some(status.into_inner().status.unwrap().state())
                .filter(|state| *state != ContainerState::ContainerCreated)
                .ok_or(Status::unknown("not started"))
        };
        if insist(node, patience, start).await == ContainerState::ContainerRunning {
            break container;
        }
        assert_eq!(container.status().await.reason, "StartError");
        container.remove().await;
        fs::write(&runs, "").unwrap();
    };
    until("the workload runs", async || !fs::read(&runs).unwrap().is_empty()).await;
    // What a killed daemon left half-made is listed until the next one has undone it, in the background.
    let listed = async || (node.sandboxes().await.len(), node.containers().await.len());
    until("only this pod is listed", async || listed().await == (1, 1)).await;

    insist(node, patience, async || {
        node.cri().stop_container(v1::StopContainerRequest { container_id: container.id.clone(), timeout: 0 }).await
    })
    .await;
    assert_eq!(fs::read_to_string(&runs).unwrap(), "run\n");
    insist(node, patience, async || node.cri().remove_container(container.reference()).await).await;
    insist(node, patience, async || node.cri().stop_pod_sandbox(pod.reference()).await).await;
    insist(node, patience, async || node.cri().remove_pod_sandbox(pod.reference()).await).await;
    until("nothing is listed", async || node.sandboxes().await.is_empty() && node.containers().await.is_empty()).await;
    node.assert_nothing_leaks().await;
}

fn at_every_step(action: &'static str, patience: Duration) {
    on_node(async |node| {
        node.pull(BUSYBOX).await;
        let reached = Path::new(Node::FAULTS).join("reached");
        fs::write(&reached, "").unwrap();
        live(node, PodSpec::new("rehearsal"), PATIENCE).await;
        let points: std::collections::BTreeSet<_> =
            fs::read_to_string(reached).unwrap().lines().map(String::from).collect();
        assert!(points.len() >= 18, "{points:?}");
        for point in points {
            println!("{action} at {point}");
            let trigger = Path::new(Node::FAULTS).join(&point);
            fs::write(&trigger, action).unwrap();
            live(
                node,
                if point.starts_with("sandbox.") { PodSpec::new("pod") } else { PodSpec::on_host_network("pod") },
                patience,
            )
            .await;
            assert!(!trigger.exists(), "{point} was not reached");
        }
    });
}

#[test]
fn an_error_at_any_step_is_undone_or_retried() {
    at_every_step("error", PATIENCE);
}

#[test]
fn a_daemon_killed_at_any_step_finishes_or_undoes_it() {
    at_every_step("kill", PATIENCE);
}

#[test]
fn a_caller_that_gives_up_at_any_step_can_ask_again() {
    at_every_step("stall", Duration::from_millis(30));
}

/// `HULL_TEST_SOAK` sets the number of pods. The daemon is killed about once in every forty.
#[test]
fn random_daemon_kills_lose_no_line_or_code_and_leak_nothing() {
    on_node(async |node| {
        node.pull(BUSYBOX).await;
        let (mut seed, mut kills) = (0x9e37_79b9_7f4a_7c15_u64, 0);
        let mut random = |below: u64| {
            seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1_442_695_040_888_963_407);
            (seed >> 33) % below
        };
        let pods = setting("HULL_TEST_SOAK", 400);
        for index in 0..pods {
            let (code, spec) =
                (random(100), if random(10) == 0 { PodSpec::new("soak") } else { PodSpec::on_host_network("soak") });
            let killer = (random(40) == 0 || index == 0).then(|| {
                let (delay, daemon) =
                    (Duration::from_micros(random(25_000)), nix::unistd::Pid::from_raw(node.daemon_pid() as i32));
                std::thread::spawn(move || {
                    std::thread::sleep(delay);
                    nix::sys::signal::kill(daemon, nix::sys::signal::SIGKILL).unwrap();
                })
            });
            soak_one(node, spec, code as i32).await;
            if let Some(killer) = killer {
                killer.join().unwrap();
                node.restart().await;
                kills += 1;
            }
        }
        println!("{pods} pods, {kills} kills");
        stays_flat(node, pods / 2).await;
    });
}

/// A daemon that is killed forgets what it has leaked, so the soak ends with one that lives on.
async fn stays_flat(node: &Node, pods: usize) {
    let daemon = Process::new(node.daemon_pid() as i32).unwrap();
    let held_after = async |pods| {
        for index in 0..pods {
            soak_one(node, if index % 10 == 0 { PodSpec::new("soak") } else { PodSpec::on_host_network("soak") }, 0)
                .await;
        }
        node.assert_nothing_leaks().await;
        (daemon.status().unwrap().rssanon.unwrap(), daemon.fd_count().unwrap())
    };
    let (warm, last) = (held_after(pods / 5).await, held_after(pods).await);
    println!("KiB and descriptors: {warm:?}, and {last:?} after {pods} more pods");
    until("it holds no more memory", async || daemon.status().unwrap().rssanon.unwrap() < warm.0 + 2048).await;
    until("it holds no more descriptors", async || daemon.fd_count().unwrap() <= warm.1).await;
}

async fn soak_one(node: &Node, spec: PodSpec, code: i32) {
    let pod = insist(node, PATIENCE, async || node.try_pod(spec.clone()).await).await;
    let config =
        Some(ContainerSpec::script("app", &format!("seq 50; exit {code}")).with(|config| config.linux = None).0);
    let request = v1::CreateContainerRequest { pod_sandbox_id: pod.id.clone(), config, sandbox_config: None };
    let created =
        insist(node, PATIENCE, async || node.cri().create_container(request.clone()).await).await.into_inner();
    let status = insist(node, PATIENCE, async || {
        let _ = node.cri().start_container(created.clone()).await;
        let status = node
            .cri()
            .container_status(v1::ContainerStatusRequest { container_id: created.container_id.clone(), verbose: false })
            .await?;
        status.into_inner().status.filter(|status| status.finished_at > 0).ok_or(Status::unknown("not ended"))
    })
    .await;
    let expected: String = (1..=50).map(|line| format!("{line}\n")).collect();
    assert_eq!(
        (status.exit_code, Container::read_log(Path::new(&status.log_path), "stdout")),
        (code, expected),
        "{}",
        status.message
    );
    fs::remove_file(status.log_path).unwrap();
    insist(node, PATIENCE, async || node.cri().remove_pod_sandbox(pod.reference()).await).await;
}
