//! What an operator uses: `config`, `doctor`, `inspect`, metrics and the package.

use std::fs;

use hull::proto::v1;

use crate::support::*;

#[test]
fn inspect_shows_processes_namespaces_budget_and_mounts() {
    on_node(async |node| {
        let budget = v1::LinuxContainerResources {
            memory_limit_in_bytes: 64 << 20,
            cpu_quota: 50_000,
            cpu_period: 100_000,
            ..Default::default()
        };
        let pod = node.pod(PodSpec::new("web").linux(|linux| linux.resources = Some(budget))).await;
        let app = pod
            .start(ContainerSpec::sleeper("app").mount_with(&node.scratch, "/data", |mount| mount.readonly = true))
            .await;
        pod.start(ContainerSpec::script("job", "exit 7")).await.exited().await;
        let tree = succeeded(node.hull().args(["inspect", "web"]));
        println!("{tree}");
        for expected in [
            format!("pod test/web, {:.13}, ready, {}", pod.id, pod.ip().await),
            "budget: 64.00 MiB of memory, 0.5 CPU".into(),
            format!("├─ pause, pid {}", pod.pause_pid().await),
            format!("├─ container app, {:.13}, pid {}", app.id, app.pid().await),
            "namespaces, pause's: net ipc uts\n".into(),
            "namespaces, its own: pid mnt".into(),
            format!("mount: /data from {}, read-only", node.scratch.display()),
            "exited with 7 (Error)".into(),
        ] {
            assert_contains(&tree, &expected);
        }
        pod.stop().await;
        assert_contains(&succeeded(node.hull().args(["inspect", &pod.id[..8]])), "not ready");
        let absent = node.hull().args(["inspect", "web", "-n", "other"]).output().unwrap();
        assert_contains(str::from_utf8(&absent.stderr).unwrap(), "no pod \"web\"");
    });
}

mod heavy {
    use super::*;

    #[test]
    fn config_fills_in_defaults_reads_back_and_shows_no_secret() {
        on_node(async |node| {
            node.set_settings(
                "[registry.'a.test']\nusername = 'ali'\npassword = 'sesame'\nproxy = 'http://ali:sesame@b.test'",
            );
            let printed = succeeded(node.hull().arg("config"));
            assert!(
                printed.contains("max_layers = 499") && printed.contains("/usr/lib/cni") && !printed.contains("sesame"),
                "{printed}"
            );
            let copy = node.scratch.join("copy.toml");
            fs::write(&copy, &printed).unwrap();
            assert_eq!(succeeded(node.hull().arg("config").arg("--config").arg(copy)), printed);
        });
    }

    #[test]
    fn doctor_names_each_finding_and_its_remedy() {
        on_node(async |node| {
            // The daemon finds nft whatever the PATH, so the doctor must too.
            let doctor = |arguments: &[&str]| {
                let output = node.hull().arg("doctor").args(arguments).env("PATH", "/bin").output().unwrap();
                (output.status.success(), String::from_utf8(output.stdout).unwrap())
            };
            fs::write("/etc/crictl.yaml", "runtime-endpoint: unix:///run/hull/hull.sock").unwrap();
            fs::write("/var/lib/kubelet/config.yaml", "containerRuntimeEndpoint: unix:///var/run/hull/kubelet.sock")
                .unwrap();
            let (healthy, report) = doctor(&[]);
            assert!(healthy && report.lines().all(|line| line.starts_with("ok")), "{report}");

            fs::write(
                "/var/lib/kubelet/kubeadm-flags.env",
                "ARGS=\"--v=2 --container-runtime-endpoint=unix:///run/hull/hull.sock\"",
            )
            .unwrap();
            fs::write("/etc/crictl.yaml", "runtime-endpoint: unix:///run/other.sock").unwrap();
            fs::remove_file(Node::CNI_FILE).unwrap();
            until("the missing network shows", async || doctor(&[]).1.contains("not ready for a kubelet")).await;
            let (healthy, report) = doctor(&[]);
            assert!(healthy, "{report}");
            assert_contains(&report, "kubeadm-flags.env to unix:///run/hull/kubelet.sock");
            assert_contains(&report, "crictl config runtime-endpoint unix:///run/hull/hull.sock");

            node.kill_daemon();
            node.set_settings("[imagez]");
            // The node's /var/lib is an overlay.
            let (healthy, report) = doctor(&["--root", "/var/lib/elsewhere"]);
            assert!(!healthy);
            ["is on overlayfs", "imagez", "systemctl start hull"]
                .iter()
                .for_each(|finding| assert_contains(&report, finding));
            node.set_settings("");
        });
    }

    #[test]
    fn metrics_are_off_until_asked_for_and_then_count() {
        on_node(async |node| {
            assert!(std::net::TcpStream::connect("127.0.0.1:9464").is_err());
            node.restart_with("[metrics]\naddress = '127.0.0.1:9464'").await;
            let pod = node.pod(PodSpec::on_host_network("counted")).await;
            let hog = ContainerSpec::script("hog", "exec dd if=/dev/zero of=/dev/null bs=64M count=1");
            assert_eq!(
                pod.start(hog.resources(|limits| limits.memory_limit_in_bytes = 16 << 20)).await.ending().await.1,
                "OOMKilled"
            );
            let absent = v1::ContainerStatusRequest { container_id: "f".repeat(64), verbose: false };
            refused(node.cri().container_status(absent).await, tonic::Code::NotFound);
            assert!(!node.hull().args(["image", "pull", "absent"]).output().unwrap().status.success());

            let scrape = || sh("curl -sf http://127.0.0.1:9464/metrics");
            until("the kill is counted", async || scrape().contains("hull_oom_kills_total 1\n")).await;
            let metrics = scrape();
            for expected in [
                r#"hull_call_seconds_bucket{method="runtime.v1.RuntimeService/RunPodSandbox",le="+Inf"} 1"#,
                r#"hull_call_errors_total{method="runtime.v1.RuntimeService/ContainerStatus",code="NotFound"} 1"#,
                r#"hull_pods{state="ready"} 1"#,
                r#"hull_containers{state="exited"} 1"#,
                r#"hull_pulls_total{result="ok"} 1"#,
                r#"hull_pulls_total{result="error"} 1"#,
                "hull_images 1",
            ] {
                assert!(metrics.lines().any(|line| line == expected), "{expected} is not in {metrics}");
            }
        });
    }

    #[test]
    fn the_package_has_a_daemon_that_reports_ready_with_its_pages_and_completions() {
        on_node(async |node| {
            let (folder, packaging) = (node.scratch.display(), repository().join("packaging"));
            let build =
                format!("DPKG_DEB_COMPRESSOR_TYPE=none {}/deb {} .", packaging.display(), env!("CARGO_BIN_EXE_hull"));
            sh(&format!("cd {folder}; {build}; dpkg-deb -x hull_*.deb root"));
            assert_contains(
                &sh(&format!("zcat {folder}/root/usr/share/man/man1/hull-image-pull.1.gz")),
                "Fetch an image",
            );
            let complete = format!(
                "source {folder}/root/usr/share/bash-completion/completions/hull; COMP_WORDS=(hull do) COMP_CWORD=1"
            );
            assert_eq!(sh(&format!("set +u; {complete}; _hull hull do hull; echo $COMPREPLY")), "doctor");

            let unit = fs::read_to_string(node.scratch.join("root/usr/lib/systemd/system/hull.service")).unwrap();
            let (program, verb) =
                unit.lines().find_map(|line| line.strip_prefix("ExecStart=")?.split_once(' ')).unwrap();
            let systemd = std::os::unix::net::UnixDatagram::bind("/run/notify").unwrap();
            systemd.set_read_timeout(Some(PATIENCE)).unwrap();
            node.kill_daemon();
            let mut command = std::process::Command::new(format!("{folder}/root{program}"));
            node.start_daemon_as(command.arg(verb).env("NOTIFY_SOCKET", "/run/notify")).await;
            let mut message = [0; 7];
            systemd.recv(&mut message).unwrap();
            assert_eq!(&message, b"READY=1");
        });
    }
}
