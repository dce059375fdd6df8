//! Log files: their format, rotation, and disks that fail.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use tonic::Code;

use crate::support::*;

#[test]
fn long_lines_cross_reopens_whole_and_in_order() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("rotated")).await;
        let script = "pad=$(printf %020000d 0); i=0; until [ -e /stop ]; do echo o$i$pad; echo e$i$pad >&2; i=$((i+1)); usleep 500; done; echo; printf tail";
        let container = pod.start(ContainerSpec::script("app", script)).await;
        let path = container.status().await.log_path;
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o640);
        let mut files = Vec::new();
        for round in 0..5 {
            until("the log grows", async || fs::metadata(&path).unwrap().len() > 100_000).await;
            let rotated = format!("{path}.{round}");
            fs::rename(&path, &rotated).unwrap();
            node.cri().reopen_container_log(container.reference()).await.unwrap();
            files.push((fs::metadata(&rotated).unwrap().len(), rotated));
        }
        let _ = container.try_exec("touch /stop", 0).await;
        container.exited().await;
        assert!(files.iter().all(|(size, file)| fs::metadata(file).unwrap().len() == *size), "a rotated file grew");

        let whole = |stream| {
            files
                .iter()
                .map(|(_, file)| file)
                .chain([&path])
                .map(|file| Container::read_log(Path::new(file), stream))
                .collect::<String>()
        };
        let (stdout, stderr) = (whole("stdout"), whole("stderr"));
        let expected = |letter| {
            (0..stderr.lines().count()).map(|index| format!("{letter}{index}{:020000}\n", 0)).collect::<String>()
        };
        assert!(stderr == expected('e') && stdout == expected('o') + "\ntail", "lines were lost, repeated or mixed");

        fs::remove_file(&path).unwrap();
        refused(node.cri().reopen_container_log(container.reference()).await, Code::FailedPrecondition);
        assert!(!Path::new(&path).exists());
    });
}

#[test]
fn a_full_log_disk_never_blocks_and_the_loss_is_counted() {
    on_node(async |node| {
        node.restart_with("[metrics]\naddress = '127.0.0.1:9464'").await;
        let disk = node.scratch.join("disk").display().to_string();
        sh(&format!("mount -m -t tmpfs -o size=1m disk {disk}; head -c 1000k /dev/zero >{disk}/ballast"));
        let pod = node.pod(PodSpec::on_host_network("full").with(|config| config.log_directory = disk.clone())).await;
        let script = "seq 100000; touch /flooded; until [ -e /freed ]; do usleep 10000; done; echo resumed";
        let container = pod.start(ContainerSpec::script("app", script)).await;
        until("the container gets past its output", async || {
            container.try_exec("test -e /flooded", 0).await.unwrap().exit_code == 0
        })
        .await;
        sh(&format!("mount -o remount,size=16m {disk}"));
        let _ = container.try_exec("touch /freed", 0).await;
        let status = container.exited().await;
        assert_eq!(status.exit_code, 0);
        assert_contains(&status.message, "could not be written");
        let log = fs::read_to_string(status.log_path).unwrap();
        assert!(log.ends_with(" stdout F resumed\n"));
        let notice = log.lines().find_map(|line| line.split_once(" stderr F hull: ")).unwrap().1;
        let lost: u64 = notice.split(' ').next().unwrap().parse().unwrap();
        assert!(lost > 1_000_000, "{notice}");
        assert_contains(&sh("curl -sf http://127.0.0.1:9464/metrics"), &format!("\nhull_log_dropped_bytes {lost}\n"));
    });
}

#[test]
fn a_stalled_log_disk_holds_up_no_exec_stop_or_exit() {
    on_node(async |node| {
        // A FIFO that nobody reads takes no write once it is full.
        sh("mkdir -p /var/log/pods/stalled/app; mkfifo /var/log/pods/stalled/app/0.log");
        let reader =
            File::options().read(true).custom_flags(libc::O_NONBLOCK).open("/var/log/pods/stalled/app/0.log").unwrap();
        let pod = node.pod(PodSpec::on_host_network("stalled")).await;
        let container = pod.start(ContainerSpec::script("app", "exec yes")).await;
        until("the log is full", async || rustix::io::ioctl_fionread(&reader).unwrap() >= 60_000).await;
        assert_eq!(container.exec("echo alive").await, "alive");
        container.stop(0).await;
        assert_eq!(container.status().await.exit_code, 137);
        node.assert_nothing_leaks().await;
    });
}

#[test]
fn a_user_with_no_account_can_open_its_streams_and_a_terminal_logs_as_stdout() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("streams")).await;
        sh(&format!("mkdir {}/etc", node.scratch.display()));
        let as_stranger = |name, script| {
            let spec = ContainerSpec::script(name, script).mount(node.scratch.join("etc"), "/etc");
            spec.security(|context| context.run_as_user = Some(hull::proto::v1::Int64Value { value: 4321 }))
        };
        let container = pod.start(as_stranger("pipes", "id -u >/dev/stderr; echo $HOME >/dev/stdout; cat")).await;
        assert_eq!(container.ending().await.0, 0);
        assert_eq!((container.log("stderr").await, container.log("stdout").await), ("4321\n".into(), "/\n".into()));

        let terminal = as_stranger("terminal", "tty; echo $TERM >/dev/stderr; echo console >/dev/console")
            .with(|config| config.tty = true);
        assert_eq!(pod.output_of(terminal).await, "/dev/pts/0\r\nxterm\r\nconsole");
    });
}

#[test]
fn a_container_that_closes_its_streams_keeps_its_log() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("closed")).await;
        let script = "exec </dev/null >/dev/null 2>&1; touch /closed; until [ -e /go ]; do usleep 10000; done; echo again >/dev/console";
        for (name, tty, expected) in [("pipes", false, ""), ("terminal", true, "again\r\n")] {
            let container = pod.start(ContainerSpec::script(name, script).with(|config| config.tty = tty)).await;
            container.exec("until [ -e /closed ]; do usleep 10000; done").await;
            node.cri().reopen_container_log(container.reference()).await.unwrap();
            let _ = container.try_exec("touch /go", 0).await;
            assert_eq!((container.ending().await.0, container.log("stdout").await), (0, expected.into()));
        }
    });
}
