//! Pods outlive the daemon, and every other process's death is cleaned up after.

use std::fs;

use hull::proto::v1::{self, ContainerState};
use tonic::Code;

use crate::support::*;

fn signal(pid: i32, name: &str) {
    sh(&format!("kill -{name} {pid}"));
}

#[test]
fn pods_run_log_and_exit_while_the_daemon_is_down_for_an_upgrade() {
    on_node(async |node| {
        let installed = node.scratch.join("hull");
        let install_and_start = async || {
            sh(&format!("cp {0} {1}.new; mv {1}.new {1}", env!("CARGO_BIN_EXE_hull"), installed.display()));
            node.start_daemon_as(std::process::Command::new(&installed).arg("serve")).await;
        };
        node.kill_daemon();
        install_and_start().await;
        let waits = |name, then: &str| {
            ContainerSpec::script(name, &format!("until [ -e /s/go ]; do usleep 20000; done; {then}"))
                .mount(&node.scratch, "/s")
        };
        let pod = node.pod(PodSpec::new("survivor")).await;
        let (ip, unstarted) =
            (pod.ip().await, pod.try_create(ContainerSpec::script("unstarted", "id -u")).await.unwrap());
        let (talker, quitter) = (
            pod.start(waits("talker", "seq 200000; touch /s/done; exec sleep 9999")).await,
            pod.start(waits("quitter", "exit 7")).await,
        );
        let mut busy = Vec::new();
        for index in 0..setting("HULL_TEST_BUSY_PODS", 110) {
            let pod = node.pod(PodSpec::on_host_network(&format!("busy-{index}"))).await;
            let container =
                pod.start(ContainerSpec::script("app", "i=0; while :; do echo $i; i=$((i+1)); sleep 1; done")).await;
            busy.push((container.pid().await, container));
        }
        let (before, quitter_pid) = (talker.status().await, quitter.pid().await);

        node.kill_daemon();
        fs::write(node.scratch.join("go"), "").unwrap();
        until("both have finished", async || {
            node.scratch.join("done").exists() && !fs::exists(format!("/proc/{quitter_pid}")).unwrap()
        })
        .await;
        install_and_start().await;

        assert_eq!(quitter.ending().await, (7, "Error".into()));
        assert_eq!((talker.status().await, pod.ip().await), (before, ip));
        talker.await_output("200000\n").await;
        assert!(talker.log("stdout").await == sh("seq 200000") + "\n");
        unstarted.try_start().await.unwrap();
        assert_eq!(unstarted.ending().await.0, 0);
        for (pid, container) in busy {
            assert_eq!((container.pid().await, container.exec("echo here").await), (pid, "here".into()));
            assert!(container.log("stdout").await.lines().zip(0..).all(|(line, index)| line == index.to_string()));
        }
    });
}

#[test]
fn a_killed_shim_pause_output_process_or_launcher_is_cleaned_up_after() {
    on_node(async |node| {
        let start = async |name| {
            let pod = node.pod(PodSpec::new(name)).await;
            (pod.start(ContainerSpec::sleeper("app")).await, pod)
        };
        for daemon_is_up in [true, false] {
            let (container, pod) = start(if daemon_is_up { "seen" } else { "unseen" }).await;
            let (shim, processes) = (pod.shim_pid().await, [container.pid().await, pod.pause_pid().await]);
            if daemon_is_up {
                signal(shim, "KILL");
            } else {
                node.kill_daemon();
                signal(shim, "KILL");
                node.start_daemon().await;
            }
            assert_eq!((container.ending().await, pod.is_ready().await), ((255, "Unknown".into()), false));
            until("its processes are gone", async || {
                processes.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap())
            })
            .await;
        }

        let (container, pod) = start("pause").await;
        signal(pod.pause_pid().await, "KILL");
        until("the sandbox is not ready", async || !pod.is_ready().await).await;
        container.stop(0).await;
        assert_eq!(container.ending().await, (137, "Error".into()));

        let (container, pod) = start("output").await;
        let find = format!("pgrep -P {} hull-output || true", pod.shim_pid().await);
        signal(eventually("the output process has its name", async || sh(&find).parse().ok()).await, "KILL");
        assert_contains(&container.exited().await.message, "output process");

        let (container, _) = start("before").await;
        let launcher = sh(&format!("pgrep -P {} hull-shim", node.daemon_pid()));
        signal(launcher.parse().unwrap(), "KILL");
        until("the launcher is dead", async || sh(&format!("ps -o state= {launcher}")) == "Z").await;
        assert_eq!(start("after").await.0.exec("echo new").await + &container.exec("echo old").await, "newold");
    });
}

#[test]
fn a_stuck_shim_or_a_hung_volume_holds_up_nothing_else() {
    on_node(async |node| {
        let stuck = node.pod(PodSpec::on_host_network("stuck")).await;
        let container = stuck.start(ContainerSpec::sleeper("app")).await;
        signal(stuck.shim_pid().await, "STOP");
        node.restart().await;

        // A FUSE mount whose server never answers.
        let (server, hung) =
            (fs::File::options().read(true).write(true).open("/dev/fuse").unwrap(), node.scratch.join("hung"));
        let options = format!("fd={},rootmode=40000,user_id=0,group_id=0", std::os::fd::AsRawFd::as_raw_fd(&server));
        fs::create_dir(&hung).unwrap();
        nix::mount::mount(Some("hung"), &hung, Some("fuse"), nix::mount::MsFlags::empty(), Some(options.as_str()))
            .unwrap();
        let waiting = node.pod(PodSpec::on_host_network("waiting")).await;

        let others = async {
            assert_eq!(container.status().await.state(), ContainerState::ContainerRunning);
            assert_eq!(
                node.cri()
                    .list_container_stats(v1::ListContainerStatsRequest::default())
                    .await
                    .unwrap()
                    .get_ref()
                    .stats
                    .len(),
                1
            );
            assert_eq!(waiting.output_of(ContainerSpec::script("fine", "echo prompt")).await, "prompt");
        };
        let stop = async {
            let request = v1::StopContainerRequest { container_id: container.id.clone(), timeout: 0 };
            let stopped = node.cri().stop_container(request).await;
            stuck.stop().await;
            stopped
        };
        let (created, stopped, ()) =
            tokio::join!(waiting.try_create(ContainerSpec::sleeper("app").mount(&hung, "/data")), stop, others);
        assert_contains(&refused(created, Code::DeadlineExceeded), hung.to_str().unwrap());
        assert_contains(&refused(stopped, Code::DeadlineExceeded), "shim");
        waiting.remove().await;
    });
}

#[test]
fn after_a_reboot_nothing_is_ready_addresses_are_freed_and_no_stranger_is_signalled() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::new("rebooted")).await;
        let (ended, running) = (
            pod.try_create(ContainerSpec::script("ended", "exit 3")).await.unwrap(),
            pod.start(ContainerSpec::sleeper("running")).await,
        );
        let record = format!("/var/lib/hull/containers/{}", ended.id);
        let first = fs::read(&record).unwrap();
        ended.try_start().await.unwrap();
        until("the exit is on record", async || fs::read(&record).unwrap() != first).await;

        // The run folder is kept, as it is when on a disk, so that the old process numbers are there to misuse.
        let old = [pod.shim_pid().await, pod.pause_pid().await, running.pid().await];
        node.kill_daemon();
        old.into_iter().for_each(|pid| signal(pid, "KILL"));
        until("the old processes are gone", async || {
            old.iter().all(|pid| !fs::exists(format!("/proc/{pid}")).unwrap())
        })
        .await;
        sh(
            "findmnt -rno TARGET | grep -E '^/run/(hull|netns)/' | xargs umount -l; echo other-boot >/run/boot; mount --bind /run/boot /proc/sys/kernel/random/boot_id",
        );
        let mut strangers = old.map(|pid| {
            fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).unwrap();
            std::process::Command::new("sleep").arg("999").spawn().unwrap()
        });
        node.start_daemon().await;

        assert!(!pod.is_ready().await);
        assert_eq!((ended.ending().await, running.ending().await), ((3, "Error".into()), (255, "Unknown".into())));
        refused(running.try_exec("true", 0).await, Code::FailedPrecondition);
        running.stop(0).await;
        pod.remove().await;
        for stranger in &mut strangers {
            assert!(stranger.try_wait().unwrap().is_none());
            stranger.kill().and_then(|()| stranger.wait()).unwrap();
        }
        sh("umount /proc/sys/kernel/random/boot_id");
    });
}

#[test]
fn a_damaged_record_is_set_aside_and_what_it_held_is_freed() {
    on_node(async |node| {
        let (kept, lost) = (node.pod(PodSpec::new("kept")).await, node.pod(PodSpec::new("lost")).await);
        let (fine, torn) =
            (kept.start(ContainerSpec::sleeper("fine")).await, kept.start(ContainerSpec::sleeper("torn")).await);
        lost.start(ContainerSpec::sleeper("app")).await;
        node.kill_daemon();
        sh(&format!("cd /var/lib/hull; truncate -s -2 containers/{}; : >sandboxes/{}", torn.id, lost.id));
        // As a daemon leaves them when it is killed in the middle of a write.
        sh(&format!("cd /var/lib/hull; touch {{containers,sandboxes,network/intents}}/{}.unfinished", "a".repeat(64)));
        node.start_daemon().await;

        assert_eq!(node.containers().await.iter().map(|container| &container.id).collect::<Vec<_>>(), [&fine.id]);
        assert_eq!(fine.exec("echo served").await, "served");
        for id in [&torn.id, &lost.id] {
            assert_contains(&node.daemon_log(), id);
            assert!(fs::exists(format!("/var/lib/hull/damaged/{id}")).unwrap());
        }
    });
}

#[test]
fn with_no_space_or_inodes_the_daemon_starts_and_removal_works() {
    on_node(async |node| {
        for fill in ["cat /dev/zero >ballast", "touch $(seq 1500)"] {
            node.kill_daemon();
            sh("mount -t tmpfs -o size=32m,nr_inodes=1500 small /var/lib/hull");
            node.start_daemon().await;
            let pod = node.pod(PodSpec::new("crowded")).await;
            let (running, ending) =
                (pod.start(ContainerSpec::sleeper("running")).await, pod.start(ContainerSpec::sleeper("ending")).await);
            sh(&format!("cd /var/lib/hull; ({fill}) 2>/dev/null || true"));
            node.restart().await;

            assert_contains(
                pod.try_create(ContainerSpec::sleeper("new")).await.err().unwrap().message(),
                "No space left",
            );
            ending.stop(0).await;
            assert_eq!(running.exec("echo alive").await, "alive");
            let image = Some(v1::ImageSpec { image: BUSYBOX.into(), ..Default::default() });
            node.image_service().remove_image(v1::RemoveImageRequest { image }).await.unwrap();
            pod.remove().await;
            assert_eq!(sh("find /var/lib/hull/{containers,sandboxes,writable} -mindepth 1"), "");
            node.kill_daemon();
            sh("umount -l /var/lib/hull");
        }
    });
}

#[test]
fn a_root_is_never_flushed_so_removal_waits_for_no_disk() {
    on_node(async |node| {
        let container = node.pod(PodSpec::on_host_network("volatile")).await.start(ContainerSpec::sleeper("app")).await;
        assert_contains(&container.exec("grep ' / overlay' /proc/mounts").await, "volatile");
    });
}

#[test]
fn an_exit_is_known_even_if_the_run_folder_was_full_and_the_daemon_down() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("full")).await;
        let container =
            pod.start(ContainerSpec::script("app", "trap 'exit 7' TERM; echo ready; sleep 9999 & wait")).await;
        container.await_output("ready").await;
        let (pid, shim) = (container.pid().await, pod.shim_pid().await);
        node.kill_daemon();
        sh("mount -o remount,size=8m /run; cat /dev/zero >/run/ballast 2>/dev/null || true");
        signal(pid, "TERM");
        until("only the pause process is left", async || sh(&format!("ps -o comm= --ppid {shim}")) == "pause").await;
        node.start_daemon().await;
        assert_eq!(container.ending().await, (7, "Error".into()));
        sh("rm /run/ballast");
    });
}
