//! ExecSync, as probes and hooks use it.

use std::fs;

use futures_util::future::join_all;
use tonic::Code;

use crate::support::*;

#[test]
fn an_exec_gives_its_code_and_output_within_the_limit() {
    on_node(async |node| {
        let container = node.pod(PodSpec::on_host_network("exec")).await.start(ContainerSpec::sleeper("app")).await;
        let result = container.try_exec("echo out; echo err >&2; exit 9", 60).await.unwrap();
        assert_eq!((result.exit_code, &result.stdout[..], &result.stderr[..]), (9, &b"out\n"[..], &b"err\n"[..]));
        assert_eq!(container.try_exec("kill -TERM $$", 0).await.unwrap().exit_code, 143);

        container.stop(0).await;
        refused(container.try_exec("true", 0).await, Code::FailedPrecondition);
    });
}

#[test]
fn a_timeout_kills_every_descendant_but_a_plain_exit_does_not() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("probes")).await;
        let container = pod.start(ContainerSpec::script("app", "while :; do sleep 1; done")).await;
        let count =
            async |argument: &str| container.exec(&format!("ps -o args | grep -c '^sleep {argument}' || true")).await;

        // The child keeps the output open.
        assert_eq!(container.exec("sleep 777 & echo started").await, "started");
        refused(container.try_exec("(sleep 888 &); setsid sleep 888 & sleep 888", 1).await, Code::DeadlineExceeded);
        refused(container.try_exec("yes", 1).await, Code::DeadlineExceeded);
        until("the probe's processes are gone", async || count("888").await == "0").await;
        until("the first child still runs", async || count("777").await == "1").await;
        let shim = pod.shim_pid().await;
        until("the shim has no zombie", async || !sh(&format!("ps -o state= --ppid {shim}")).contains('Z')).await;
    });
}

#[test]
fn probes_on_many_pods_leave_memory_descriptors_and_mounts_flat() {
    on_node(async |node| {
        let mut containers = Vec::new();
        for index in 0..setting("HULL_TEST_PROBED_PODS", 100) {
            containers.push(
                node.pod(PodSpec::on_host_network(&format!("pod-{index}")))
                    .await
                    .start(ContainerSpec::sleeper("app"))
                    .await,
            );
        }
        let shim = Pod { node, id: node.sandboxes().await[0].id.clone(), spec: PodSpec::new("any") }.shim_pid().await;
        let probe_all = async |rounds| {
            for _ in 0..rounds {
                join_all(containers.iter().map(|container| container.exec("true"))).await;
            }
        };
        let held = |pid: i32| fs::read_dir(format!("/proc/{pid}/fd")).unwrap().count();
        let mebibytes = |pid| procfs::process::Process::new(pid).unwrap().status().unwrap().rssanon.unwrap() >> 10;
        let daemon = node.daemon_pid() as i32;
        let counts = || (held(daemon), held(shim), sh("wc -l </proc/self/mountinfo"));
        let idle = counts();
        probe_all(3).await;
        let memory = (mebibytes(daemon), mebibytes(shim));
        probe_all(10).await;
        until("the counts are as before", async || {
            counts().0 <= idle.0 && counts().1 <= idle.1 && counts().2 == idle.2
        })
        .await;
        until("memory is as before", async || mebibytes(daemon) <= memory.0 + 3 && mebibytes(shim) <= memory.1 + 1)
            .await;
    });
}
