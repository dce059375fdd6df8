//! hull's own guards between a container and the host.

use std::fs;
use std::os::unix::fs::MetadataExt;

use hull::proto::v1::{self, NamespaceMode};
use tonic::Code;

use crate::support::*;

/// Imports an image of one layer, which `prepare` fills.
fn import_image(node: &Node, name: &str, prepare: &str) {
    let folder = node.scratch.join(name.replace(':', "-"));
    let config = r#"{os: "linux", architecture: "amd64", rootfs: {type: "layers", diff_ids: [$id]}}"#;
    sh(&format!(
        "mkdir -p {0}/root/etc; cd {0}/root; {prepare}; tar -cf ../layer.tar .; cd ..
        jq -n --arg id sha256:$(sha256sum <layer.tar | cut -c-64) '{config}' >config.json
        jq -n '[{{Config: \"config.json\", RepoTags: [\"{name}\"], Layers: [\"layer.tar\"]}}]' >manifest.json
        tar -cf image.tar manifest.json config.json layer.tar",
        folder.display()
    ));
    succeeded(node.hull().args(["image", "import"]).arg(folder.join("image.tar")));
}

#[test]
fn no_process_that_enters_a_container_runs_the_real_executable() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("view")).await;
        let (shim, pause) = (pod.shim_pid().await, pod.pause_pid().await);
        let real = fs::metadata(env!("CARGO_BIN_EXE_hull")).unwrap();
        for pid in [shim, pause] {
            let running = fs::File::open(format!("/proc/{pid}/exe")).unwrap();
            let is_sealed =
                rustix::fs::fcntl_get_seals(&running).is_ok_and(|seals| seals.contains(rustix::fs::SealFlags::WRITE));
            let is_read_only =
                rustix::fs::fstatvfs(&running).unwrap().f_flag.contains(rustix::fs::StatVfsMountFlags::RDONLY);
            assert!(is_sealed || is_read_only);
            assert_ne!(running.metadata().unwrap().dev(), real.dev());
        }
    });
}

#[test]
fn the_pause_process_holds_nothing_even_for_a_sibling_that_may_trace_it() {
    on_node(async |node| {
        let pod =
            node.pod(PodSpec::on_host_network("pause").namespaces(|options| options.set_pid(NamespaceMode::Pod))).await;
        let pause = pod.pause_pid().await;
        let status = sh(&format!(
            "grep -E '^(Uid|Gid|Groups|CapPrm|CapBnd|NoNewPrivs|Seccomp):' /proc/{pause}/status | cut -f2 | xargs"
        ));
        assert_eq!(status, "65535 65535 0000000000000000 0000000000000000 1 2");
        assert_eq!(
            sh(&format!(
                "cd /proc/{pause}; find fd/ root/ cwd/ -mindepth 1; cat environ; cut -d' ' -f2-4 mounts | cut -d, -f1"
            )),
            "/ tmpfs ro"
        );

        // The sibling notes every process that it ever sees with more rights than its own, or another root.
        let watch = "echo watching; while :; do for p in /proc/[0-9]*; do grep -sH 'CapPrm:.*1ff' $p/status; ls -d $p/root/var/lib/hull 2>/dev/null; done; done";
        let tracer = ContainerSpec::script("tracer", watch).security(|context| {
            context.capabilities.get_or_insert_default().add_capabilities = vec!["SYS_PTRACE".into()]
        });
        let tracer = pod.start(tracer).await;
        tracer.await_output("watching").await;
        for _ in 0..setting("HULL_TEST_WATCHED_STARTS", 40) {
            pod.output_of(ContainerSpec::script("brief", "true")).await;
            tracer.exec("true").await;
        }
        assert_eq!(tracer.log("stdout").await, "watching\n");
    });
}

#[test]
fn a_working_directory_cannot_be_a_descriptor_of_the_hosts() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("cwd")).await;
        for descriptor in 3..setting("HULL_TEST_DESCRIPTORS", 40).max(12) {
            let spec =
                ContainerSpec::sleeper("app").with(|config| config.working_dir = format!("/proc/self/fd/{descriptor}"));
            let container = pod.try_create(spec).await.unwrap();
            assert_contains(container.try_start().await.unwrap_err().message(), "working directory");
            container.remove().await;
        }
    });
}

#[test]
fn a_symlink_in_a_volume_leads_no_mount_or_mask_out_of_the_root() {
    on_node(async |node| {
        let scratch = node.scratch.display();
        sh(&format!(
            "cd {scratch}; mkdir volume outside dev; ln -s {scratch}/outside volume/absolute; ln -s ../../../../../../..{scratch}/outside volume/relative; ln -s / volume/root"
        ));
        let pod = node.pod(PodSpec::on_host_network("links")).await;
        let nested = |name, destination| {
            ContainerSpec::sleeper(name)
                .mount(node.scratch.join("volume"), "/v")
                .mount(node.scratch.join("inner"), destination)
        };
        for (name, destination) in [("absolute", "/v/absolute/new"), ("relative", "/v/relative/new")] {
            pod.start(nested(name, destination)).await.exec(&format!("grep {scratch}/outside/new /proc/mounts")).await;
        }
        assert_eq!(sh(&format!("ls -A {scratch}/outside")), "");
        let start_error =
            async |spec| pod.try_create(spec).await.unwrap().try_start().await.unwrap_err().message().to_owned();
        assert_contains(&start_error(nested("root", "/v/root")).await, "container's root");

        // A mask made from this `null` would be a writable view of the kernel setting.
        sh(&format!("ln -s /proc/sys/kernel/core_pattern {scratch}/dev/null"));
        assert_contains(
            &start_error(ContainerSpec::sleeper("mask").mount(node.scratch.join("dev"), "/dev")).await,
            "not the character device",
        );
    });
}

#[test]
fn a_sysctl_that_would_reach_the_host_is_refused() {
    on_node(async |node| {
        let host_ipc = PodSpec::new("ipc").namespaces(|options| options.set_ipc(NamespaceMode::Node));
        let cases = [
            (PodSpec::on_host_network("net"), "net.ipv4.ip_default_ttl"),
            (host_ipc, "kernel.shmmni"),
            (PodSpec::new("machine"), "vm.nothing"),
            (PodSpec::new("path"), "net/../vm/nothing"),
        ];
        for (spec, name) in cases {
            let spec = spec.linux(|linux| linux.sysctls = [(name.into(), "77".into())].into());
            assert_contains(&refused(node.try_pod(spec).await, Code::InvalidArgument), name);
        }
    });
}

#[test]
fn annotations_steer_nothing_and_the_daemons_files_are_roots_alone() {
    on_node(async |node| {
        sh(
            "mkdir /run/cdi; echo '{\"kind\": \"a.b/c\", \"devices\": [{\"name\": \"d\", \"containerEdits\": {\"env\": [\"STEERED=1\"]}}]}' >/run/cdi/a.json",
        );
        let pod = node.pod(PodSpec::on_host_network("inert")).await;
        let annotations = [("cdi.k8s.io/x".to_owned(), "a.b/c=d".to_owned())].into();
        let container = pod.start(ContainerSpec::sleeper("app").with(|config| config.annotations = annotations)).await;
        assert_eq!(container.exec("echo ${STEERED:-no}; echo changed >/etc/passwd").await, "no");
        assert_contains(&pod.output_of(ContainerSpec::script("other", "cat /etc/passwd")).await, "root:");

        assert_eq!(
            sh("stat -c %a:%U /run/hull /var/lib/hull /run/hull/*.sock | xargs"),
            "700:root 700:root 600:root 600:root"
        );
        assert!(!sh("ss -xlp").lines().any(|socket| socket.contains(" @") && socket.contains("hull")));
    });
}

/// The daemon reads account files from the image, before any volume is mounted, and whatever they are.
#[test]
fn an_images_account_files_cannot_hang_or_exhaust_the_daemon() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("accounts")).await;
        let cases = [
            ("mkfifo etc/passwd", "regular file"),
            ("truncate -s 11M etc/group", "limit"),
            ("ln -s /x proc; mkdir x", "plain folder"),
        ];
        for (index, (prepare, cause)) in cases.into_iter().enumerate() {
            let name = format!("hostile:{index}");
            import_image(node, &name, prepare);
            let outcome: Result<(), tonic::Status> =
                async { pod.try_create(ContainerSpec::sleeper(&name).image(&name)).await?.try_start().await }.await;
            assert_contains(outcome.unwrap_err().message(), cause);
        }
        node.cri().version(v1::VersionRequest::default()).await.unwrap();
    });
}

#[test]
fn an_image_volumes_sub_path_stays_in_the_image_whatever_its_names() {
    on_node(async |node| {
        // Turned into text and opened again, the first name would become the second.
        import_image(
            node,
            "names:1",
            r"mkdir $'\xff'; touch $'\xff/inside'; ln -s $'\xff' sub; ln -s / $'\xef\xbf\xbd'",
        );
        let image = Some(v1::ImageSpec { image: "names:1".into(), ..Default::default() });
        let spec = ContainerSpec::script("app", "ls /v")
            .mount_with("", "/v", |mount| (mount.image, mount.image_sub_path) = (image, "sub".into()));
        assert_eq!(node.pod(PodSpec::on_host_network("names")).await.output_of(spec).await, "inside");
    });
}

#[test]
fn a_container_can_neither_fill_the_run_folder_nor_nest_folders_beyond_removal() {
    on_node(async |node| {
        node.kill_daemon();
        node.start_daemon_as(std::process::Command::new("prlimit").args([
            "--nofile=256",
            env!("CARGO_BIN_EXE_hull"),
            "serve",
        ]))
        .await;
        let container = node.pod(PodSpec::on_host_network("greedy")).await.start(ContainerSpec::sleeper("app")).await;
        assert_contains(&container.exec_fails("dd if=/dev/zero of=/etc/resolv.conf bs=1M count=8").await, "No space");
        let mut folder: std::os::fd::OwnedFd =
            fs::File::open(format!("/proc/{}/root", container.pid().await)).unwrap().into();
        for _ in 0..1000 {
            rustix::fs::mkdirat(&folder, "d", 0o755.into()).unwrap();
            folder = rustix::fs::openat(&folder, "d", rustix::fs::OFlags::CLOEXEC, 0.into()).unwrap();
        }
        drop(folder);
        container.remove().await;
    });
}

#[test]
fn a_container_is_not_held_to_the_daemons_cpus() {
    on_node(async |node| {
        node.kill_daemon();
        node.start_daemon_as(std::process::Command::new("taskset").args(["1", env!("CARGO_BIN_EXE_hull"), "serve"]))
            .await;
        let container = node.pod(PodSpec::on_host_network("fresh")).await.start(ContainerSpec::sleeper("app")).await;
        assert_eq!(container.exec("nproc").await, sh("nproc"));
    });
}

#[test]
fn no_container_or_exec_holds_the_daemons_keys() {
    on_node(async |node| {
        node.kill_daemon();
        let with_key = "keyctl setperm $(keyctl add user operators-key x @s) 0x3f000000; cat /proc/keys; exec $0 serve";
        let mut command = std::process::Command::new("keyctl");
        node.start_daemon_as(command.args(["session", "-", "sh", "-c", with_key, env!("CARGO_BIN_EXE_hull")])).await;
        assert_contains(&node.daemon_log(), "operators-key");

        // The list has the keys that its reader possesses.
        let reader = ContainerSpec::script("app", "cat /proc/keys; echo read; exec sleep 9999");
        let unmasked = reader.security(|context| context.masked_paths = vec!["/proc/kcore".into()]);
        let container = node.pod(PodSpec::on_host_network("keys")).await.start(unmasked).await;
        container.await_output("read\n").await;
        for seen in [container.log("stdout").await, container.exec("cat /proc/keys").await] {
            assert!(seen.contains("_ses") && !seen.contains("operators-key"), "{seen}");
        }
    });
}
