//! What a pod's containers share, with each other and with the host.

use std::fs;

use hull::proto::v1::{self, NamespaceMode};
use tonic::Code;

use crate::support::*;

/// Which of `net`, `ipc`, `uts`, `pid`, `mnt` and `user` two processes have in common.
fn shared(a: i32, b: i32) -> String {
    let namespace = |pid, kind| fs::read_link(format!("/proc/{pid}/ns/{kind}")).unwrap();
    ["net", "ipc", "uts", "pid", "mnt", "user"]
        .into_iter()
        .filter(|kind| namespace(a, *kind) == namespace(b, *kind))
        .collect::<Vec<_>>()
        .join(" ")
}

fn targeting(name: &str, target: &Container) -> ContainerSpec {
    let options =
        v1::NamespaceOption { pid: NamespaceMode::Target.into(), target_id: target.id.clone(), ..Default::default() };
    ContainerSpec::sleeper(name).security(|context| context.namespace_options = Some(options))
}

#[test]
fn each_namespace_mode_shares_what_it_should() {
    on_node(async |node| {
        let host = std::process::id() as i32;
        let pod = node.pod(PodSpec::new("apart")).await;
        let (pause, app) = (pod.pause_pid().await, pod.start(ContainerSpec::sleeper("app")).await);
        assert_eq!(shared(pause, host), "user");
        assert_eq!(shared(pause, app.pid().await), "net ipc uts user");
        let debugger = pod.start(targeting("debugger", &app)).await;
        let second = pod.start(targeting("second", &debugger)).await;
        assert_eq!(shared(app.pid().await, second.pid().await), "net ipc uts pid user");
        until("it sees all three", async || debugger.exec("pidof sleep | wc -w").await == "3").await;
        app.stop(0).await;
        assert_eq!(debugger.ending().await.0, 137);

        let pod = node.pod(PodSpec::new("together").namespaces(|options| options.set_pid(NamespaceMode::Pod))).await;
        refused(pod.try_create(targeting("stranger", &second)).await, Code::NotFound);
        let app = pod.start(ContainerSpec::sleeper("app")).await;
        assert_eq!(shared(pod.pause_pid().await, app.pid().await), "net ipc uts pid user");
        assert_eq!(app.exec("tr -d '\\0' </proc/1/cmdline").await, "/pause");
        let orphan = app.exec("sleep 9999 & echo $!").await;
        app.exec(&format!("kill -KILL {orphan}")).await;
        let is_gone = format!("[ ! -e /proc/{orphan} ]");
        until("the orphan is reaped", async || app.try_exec(&is_gone, 0).await.unwrap().exit_code == 0).await;

        let all = v1::NamespaceOption { network: 2, pid: 2, ipc: 2, ..Default::default() };
        let pod = node.pod(PodSpec::new("host").namespaces(|options| *options = all.clone())).await;
        assert_eq!(shared(host, pod.start(ContainerSpec::sleeper("app")).await.pid().await), "net ipc uts pid user");
        assert_eq!(pod.status().await.linux.unwrap().namespaces.unwrap().options, Some(all));
        assert_eq!(pod.ip().await, "");
    });
}

#[test]
fn containers_share_localhost_memory_and_the_pods_settings() {
    on_node(async |node| {
        let words = |words: &[&str]| words.iter().map(ToString::to_string).collect();
        let dns = v1::DnsConfig {
            servers: words(&["10.0.0.1", "10.0.0.2"]),
            searches: words(&["a.local", "b.local"]),
            options: words(&["ndots:5"]),
        };
        let sysctls = [("net.ipv4.conf.eth0.arp_ignore", "2"), ("kernel.shmmni", "1234")]
            .map(|(name, value)| (name.into(), value.into()));
        let before = sh("cat /proc/sys/kernel/shmmni");
        let pod = node
            .pod(
                PodSpec::new("web")
                    .with(|config| config.dns_config = Some(dns))
                    .linux(|linux| linux.sysctls = sysctls.into()),
            )
            .await;
        let server = ContainerSpec::script(
            "server",
            "echo hello >/dev/shm/index.html; httpd -h /dev/shm; echo up; exec sleep 9999",
        );
        pod.start(server).await.await_output("up").await;
        let client = pod.start(ContainerSpec::sleeper("client")).await;
        assert_eq!(
            client.exec("wget -qO- 127.0.0.1; cat /dev/shm/index.html; hostname; cat /etc/hostname").await,
            "hello\nhello\nweb\nweb"
        );
        assert_eq!(
            client.exec("cat /etc/resolv.conf").await,
            "search a.local b.local\nnameserver 10.0.0.1\nnameserver 10.0.0.2\noptions ndots:5"
        );
        assert_eq!(
            client
                .exec(
                    "cd /proc/sys; cat net/ipv4/conf/eth0/arp_ignore kernel/shmmni net/ipv4/ip_unprivileged_port_start"
                )
                .await,
            "2\n1234\n0"
        );
        assert_eq!(sh("cat /proc/sys/kernel/shmmni"), before);
        assert_eq!(sh(&format!("curl -sf {}", pod.ip().await)), "hello");

        pod.stop().await;
        assert_eq!(
            (pod.is_ready().await, pod.ip().await, client.status().await.exit_code),
            (false, String::new(), 137)
        );
        refused(pod.try_create(ContainerSpec::sleeper("late")).await, Code::FailedPrecondition);
    });
}

#[test]
fn a_host_pid_container_takes_its_children_with_it() {
    on_node(async |node| {
        let pod =
            node.pod(PodSpec::on_host_network("host").namespaces(|options| options.set_pid(NamespaceMode::Node))).await;
        let container = pod.start(ContainerSpec::script("forks", "setsid sleep 9999 & echo $!; exit 6")).await;
        assert_eq!(container.ending().await, (6, "Error".into()));
        let child = format!("/proc/{}", container.log("stdout").await.trim());
        until("the child is killed", async || !fs::exists(&child).unwrap()).await;
        container.stop(10).await;
        container.stop(0).await;

        // An exec that races the exit fails or runs, and the pod still stops.
        for round in 0..10 {
            let container =
                pod.start(ContainerSpec::script(&format!("brief-{round}"), &format!("usleep {}", round * 700))).await;
            let _ = container.try_exec("sleep 9999", 0).await;
            assert_eq!(container.ending().await, (0, "Completed".into()));
        }
    });
}

#[test]
fn a_user_namespace_maps_the_root_the_volumes_and_the_processes() {
    on_node(async |node| {
        let mapping = vec![v1::IdMapping { host_id: 200_000, container_id: 0, length: 65536 }];
        let users = v1::UserNamespace { mode: NamespaceMode::Pod.into(), uids: mapping.clone(), gids: mapping.clone() };
        for (name, pid, network) in
            [("own", NamespaceMode::Container, NamespaceMode::Pod), ("shared", NamespaceMode::Pod, NamespaceMode::Node)]
        {
            let options = v1::NamespaceOption {
                pid: pid.into(),
                network: network.into(),
                userns_options: Some(users.clone()),
                ..Default::default()
            };
            let pod = node.pod(PodSpec::new(name).namespaces(|old| *old = options)).await;
            let map =
                |mount: &mut v1::Mount| (mount.uid_mappings, mount.gid_mappings) = (mapping.clone(), mapping.clone());
            let container =
                pod.start(ContainerSpec::sleeper("app").mount_with(node.scratch.join(name), "/data", map)).await;
            assert_eq!(container.exec("xargs </proc/self/uid_map; id -u").await, "0 200000 65536\n0");
            assert_eq!(container.exec("touch /new /data/new /dev/shm/new; echo >/dev/stderr; stat -c %u / /bin/sh /new /data /etc/hosts | uniq").await, "0");
            assert_eq!(sh(&format!("stat -c %u {}/{name}/new", node.scratch.display())), "0");
            assert_eq!(sh(&format!("awk '/^Uid/ {{print $2}}' /proc/{}/status", container.pid().await)), "200000");
            assert_eq!(sh(&format!("ls -A /proc/{}/root", pod.pause_pid().await)), "");
        }
    });
}

#[test]
fn the_kubelets_socket_shows_only_its_own_pods() {
    on_node(async |node| {
        let mut kubelet = v1::runtime_service_client::RuntimeServiceClient::new(node.kubelet_channel());
        let spec = PodSpec::on_host_network("same-name");
        let (theirs, ours) =
            (kubelet.run_pod_sandbox(spec.request()).await.unwrap().into_inner(), node.pod(spec).await);
        ours.start(ContainerSpec::sleeper("app")).await;
        let listed = kubelet.list_pod_sandbox(v1::ListPodSandboxRequest::default()).await.unwrap().into_inner().items;
        assert_eq!(listed.iter().map(|sandbox| &sandbox.id).collect::<Vec<_>>(), [&theirs.pod_sandbox_id]);
        assert!(
            kubelet
                .list_containers(v1::ListContainersRequest::default())
                .await
                .unwrap()
                .into_inner()
                .containers
                .is_empty()
        );
        kubelet.remove_pod_sandbox(ours.reference()).await.unwrap();
        assert_eq!((ours.is_ready().await, node.sandboxes().await.len()), (true, 2));

        let mut images = v1::image_service_client::ImageServiceClient::new(node.kubelet_channel());
        assert!(images.list_images(v1::ListImagesRequest::default()).await.unwrap().into_inner().images[0].pinned);
    });
}
