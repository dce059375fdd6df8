//! A container's life, as CRI reports it.

use std::time::Duration;

use hull::proto::v1::{self, ContainerEventType, ContainerState};
use tonic::Code;

use crate::support::*;

#[test]
fn endings_have_their_codes_and_reasons() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("endings")).await;
        let ending = async |name, script| pod.start(ContainerSpec::script(name, script)).await.ending().await;
        assert_eq!(ending("succeeds", "true").await, (0, "Completed".into()));
        assert_eq!(ending("fails", "exit 7").await, (7, "Error".into()));
        assert_eq!(ending("pretends", "exit 137").await, (137, "Error".into()));

        let second =
            ContainerSpec::script("fails", "true").with(|config| config.metadata.as_mut().unwrap().attempt = 1);
        let status = pod.start(second).await.exited().await;
        assert_eq!(status.metadata.unwrap().attempt, 1);
        assert!(
            0 < status.created_at && status.created_at < status.started_at && status.started_at <= status.finished_at
        );
        assert_eq!(status.image.unwrap().image, "docker.io/library/busybox:1.36");
        assert_contains(&status.image_ref, "docker.io/library/busybox@sha256:");
        assert_eq!(status.image_id, node.pull(BUSYBOX).await);

        let missing = pod
            .try_create(ContainerSpec::sleeper("missing").with(|config| config.command = vec!["nowhere".into()]))
            .await
            .unwrap();
        assert_contains(&refused(missing.try_start().await, Code::Unknown), "executable file not found");
        let status = missing.status().await;
        assert_eq!((status.exit_code, status.reason.as_str(), status.finished_at > 0), (128, "StartError", true));
        assert_contains(&status.message, "nowhere");
        refused(missing.try_start().await, Code::FailedPrecondition);
    });
}

#[test]
fn a_stop_sends_the_signal_once_and_kills_after_the_grace() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("stops")).await;
        let start = async |spec| {
            let container = pod.start(spec).await;
            container.await_output("ready").await;
            container
        };
        let waits = |name, trap| {
            ContainerSpec::script(name, &format!("trap {trap}; echo ready; while :; do sleep 1 & wait; done"))
        };

        let polite = start(waits("polite", "'exit 3' TERM")).await;
        polite.stop(600).await;
        assert_eq!(polite.status().await.exit_code, 3);

        let chosen =
            start(waits("chosen", "'exit 4' USR1").with(|config| config.set_stop_signal(v1::Signal::Sigusr1))).await;
        chosen.stop(600).await;
        assert_eq!((chosen.status().await.exit_code, chosen.status().await.stop_signal()), (4, v1::Signal::Sigusr1));

        let stubborn = start(waits("stubborn", "'echo asked' TERM")).await;
        let impatient = async {
            stubborn.await_output("asked").await;
            stubborn.stop(1).await;
        };
        tokio::join!(stubborn.stop(600), impatient);
        assert_eq!(stubborn.ending().await, (137, "Error".into()));
        assert_eq!(stubborn.log("stdout").await, "ready\nasked\n");

        let unstarted = pod.try_create(ContainerSpec::sleeper("unstarted")).await.unwrap();
        unstarted.stop(0).await;
        assert_eq!(unstarted.status().await.state(), ContainerState::ContainerCreated);
    });
}

#[test]
fn lists_take_filters_and_id_prefixes() {
    on_node(async |node| {
        let (first, second) =
            (node.pod(PodSpec::on_host_network("first")).await, node.pod(PodSpec::on_host_network("second")).await);
        let labelled = ContainerSpec::sleeper("a").with(|config| config.labels = [("app".into(), "a".into())].into());
        let (running, ended) = (first.start(labelled).await, second.start(ContainerSpec::script("b", "true")).await);
        ended.exited().await;
        let list = async |filter| {
            let listed = node.cri().list_containers(v1::ListContainersRequest { filter: Some(filter) }).await.unwrap();
            listed.into_inner().containers.into_iter().map(|container| container.id).collect::<Vec<_>>().join(" ")
        };
        let state = Some(v1::ContainerStateValue { state: ContainerState::ContainerExited.into() });
        assert_eq!(list(v1::ContainerFilter { id: running.id[..13].into(), ..Default::default() }).await, running.id);
        assert_eq!(
            list(v1::ContainerFilter { pod_sandbox_id: second.id[..13].into(), ..Default::default() }).await,
            ended.id
        );
        assert_eq!(list(v1::ContainerFilter { state, ..Default::default() }).await, ended.id);
        assert_eq!(
            list(v1::ContainerFilter { label_selector: running.status().await.labels, ..Default::default() }).await,
            running.id
        );
        assert_eq!(list(v1::ContainerFilter { id: "nothing".into(), ..Default::default() }).await, "");

        let mut streamed =
            node.cri().stream_containers(v1::ListContainersRequest::default()).await.unwrap().into_inner();
        assert_eq!(streamed.message().await.unwrap().unwrap().containers, node.containers().await);

        Container { node, id: running.id[..13].into() }.remove().await;
        running.remove().await;
        let status = v1::ContainerStatusRequest { container_id: running.id.clone(), verbose: false };
        refused(node.cri().container_status(status).await, Code::NotFound);
    });
}

#[test]
fn the_process_gets_its_command_environment_and_a_clean_slate() {
    on_node(async |node| {
        node.restart_with("[runtime]\nopen_files = 4321").await;
        let pod = node.pod(PodSpec::new("process")).await;
        let variable = |key: &str, value: &[u8]| v1::KeyValue { key: key.into(), value: value.into() };
        let container = pod
            .start(ContainerSpec::sleeper("app").with(|config| {
                config.command = vec!["sleep".into()];
                config.args = vec!["9999".into()];
                config.working_dir = "/new/folder".into();
                config.envs =
                    vec![variable("RAW", b"first"), variable("RAW", b"caf\xe9\nline"), variable("PATH", b"/bin")];
            }))
            .await;
        let pid = container.pid().await;
        assert_eq!(
            std::fs::read(format!("/proc/{pid}/environ")).unwrap(),
            b"PATH=/bin\0HOSTNAME=process\0RAW=caf\xe9\nline\0HOME=/root\0"
        );
        assert_eq!(sh(&format!("ls /proc/{pid}/fd | xargs")), "0 1 2");
        assert_eq!(container.try_exec("printf %s \"$RAW\"", 0).await.unwrap().stdout, b"caf\xe9\nline");
        assert_eq!(
            container.exec("pwd; readlink /proc/1/cwd; umask; ulimit -Sn; ulimit -Hn").await,
            "/new/folder\n/new/folder\n0022\n4321\n4321"
        );

        let clean = "SigBlk:\t0000000000000000\nSigIgn:\t0000000000000000";
        assert_eq!(sh(&format!("grep -E 'Sig(Blk|Ign)' /proc/{pid}/status")), clean);
        let cmd = ["grep", "-E", "Sig(Blk|Ign)", "/proc/self/status"].map(Into::into).into();
        let exec = node
            .cri()
            .exec_sync(v1::ExecSyncRequest { container_id: container.id.clone(), cmd, timeout: 0 })
            .await
            .unwrap();
        assert_eq!(String::from_utf8_lossy(&exec.get_ref().stdout).trim(), clean);
        assert!(
            !sh("cat /var/lib/hull/containers/* | tr -dc '[:print:]'").contains("RAW"),
            "the environment is on disk"
        );
    });
}

#[test]
fn a_bad_request_names_its_cause_and_leaves_nothing() {
    on_node(async |node| {
        let bad_pods = [
            (PodSpec::new("a").with(|config| config.metadata = None), "metadata"),
            (PodSpec { handler: "gvisor".into(), ..PodSpec::new("b") }, "gvisor"),
            (PodSpec::new("c").linux(|linux| linux.cgroup_parent = "/../x".into()), "cgroup"),
            (PodSpec::new("d").with(|config| config.hostname = "x".repeat(65)), "hostname"),
            (
                PodSpec::new("e").linux(|linux| linux.sysctls = [("net.ipv4.nothing".into(), "1".into())].into()),
                "net.ipv4.nothing",
            ),
            (
                PodSpec::new("f")
                    .with(|config| config.dns_config.get_or_insert_default().searches = vec!["a\nnameserver b".into()]),
                "DNS",
            ),
        ];
        for (spec, cause) in bad_pods {
            assert_contains(node.try_pod(spec).await.err().unwrap().message(), cause);
        }
        assert!(node.sandboxes().await.is_empty());

        let pod = node.pod(PodSpec::on_host_network("pod")).await;
        let sleeper = || ContainerSpec::sleeper("app");
        let secret = v1::KeyValue { key: "TOKEN".into(), value: b"hunter2\0".into() };
        let bad_containers = [
            (sleeper().security(|context| context.run_as_username = "stranger".into()), "stranger"),
            (sleeper().security(|context| context.privileged = true), "privileged sandbox"),
            (
                sleeper().security(|context| {
                    context.capabilities.get_or_insert_default().add_capabilities = vec!["FLY".into()]
                }),
                "FLY",
            ),
            (sleeper().resources(|limits| limits.cpuset_cpus = "9999".into()), "cpuset.cpus"),
            (
                sleeper().resources(|limits| limits.unified = [("cgroup.procs".into(), "1".into())].into()),
                "cgroup.procs",
            ),
            (sleeper().mount("relative", "/data"), "not absolute"),
            (sleeper().mount("/tmp", "/"), "mounted over /"),
            (sleeper().with(|config| config.log_path = "../../escape".into()), "log path"),
            (sleeper().with(|config| config.envs = vec![secret]), "TOKEN"),
        ];
        for (spec, cause) in bad_containers {
            let status = pod.try_create(spec).await.err().unwrap();
            assert_contains(status.message(), cause);
            assert!(!status.message().contains("hunter2"));
        }
        assert_eq!(sh("find /run/hull/containers /var/lib/hull/{containers,writable} -mindepth 1"), "");
        pod.start(sleeper()).await;
    });
}

#[test]
fn a_repeated_request_gives_one_object() {
    on_node(async |node| {
        let spec = PodSpec::new("twice");
        // The first caller gives up while the work goes on.
        let _ = tokio::time::timeout(Duration::from_millis(3), node.try_pod(spec.clone())).await;
        let (pod, again) = tokio::join!(node.pod(spec.clone()), node.pod(spec.clone()));
        assert_eq!((&pod.id, node.sandboxes().await.len()), (&again.id, 1));
        refused(node.try_pod(spec.clone().with(|config| config.hostname = "other".into())).await, Code::AlreadyExists);

        node.pull(BUSYBOX).await;
        let (first, second) =
            tokio::join!(pod.try_create(ContainerSpec::sleeper("app")), pod.try_create(ContainerSpec::sleeper("app")));
        assert_eq!(first.unwrap().id, second.unwrap().id);
        refused(pod.try_create(ContainerSpec::script("app", "other")).await, Code::AlreadyExists);

        pod.remove().await;
        assert_ne!(node.pod(spec).await.id, pod.id);
    });
}

#[test]
fn events_follow_a_pod_from_start_to_removal() {
    use ContainerEventType::{ContainerCreatedEvent as Created, ContainerDeletedEvent as Deleted};
    use ContainerEventType::{ContainerStartedEvent as Started, ContainerStoppedEvent as Stopped};
    on_node(async |node| {
        let mut events = node.cri().get_container_events(v1::Empty {}).await.unwrap().into_inner();
        let mut expect = async |id: &str, kinds: &[ContainerEventType]| {
            let mut last = None;
            for kind in kinds {
                let event = events.message().await.unwrap().unwrap();
                assert_eq!((event.container_id.as_str(), event.container_event_type()), (id, *kind));
                assert_eq!(event.pod_sandbox_status.clone().unwrap().metadata.unwrap().name, "watched");
                last = Some(event);
            }
            last.unwrap()
        };
        let pod = node.pod(PodSpec::on_host_network("watched")).await;
        expect(&pod.id, &[Created, Started]).await;
        let container = pod.start(ContainerSpec::script("app", "exit 5")).await;
        assert_eq!(expect(&container.id, &[Created, Started, Stopped]).await.containers_statuses[0].exit_code, 5);
        container.remove().await;
        expect(&container.id, &[Deleted]).await;
        pod.remove().await;
        expect(&pod.id, &[Stopped, Deleted]).await;
    });
}
