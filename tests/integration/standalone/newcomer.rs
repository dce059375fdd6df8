//! The errors that a newcomer meets say what to do next.

use std::net::TcpListener;

use crate::standalone::*;

/// The message of a script that must fail.
fn failure(script: &str) -> String {
    sh(&format!("! {{ {script}; }} 2>&1"))
}

#[test]
fn on_a_machine_that_is_not_ready() {
    standalone(async |node| {
        let manifest = file(node, "pod.yaml", pod("p", "restartPolicy: Never", "true", ""));
        assert_contains(&fails("serve", ""), "stop it first");
        node.kill_daemon();
        for verb in ["serve", "get pods", "run -", "image ls", "inspect p", "reset"] {
            let nobody = "setpriv --reuid 65534 --regid 65534 --clear-groups /proc/self/fd/3";
            assert_contains(&failure(&format!("{nobody} {verb} 3<{HULL} <{manifest}")), "try again with sudo");
        }
        for verb in ["get pods", "apply -f -", "inspect p"] {
            assert_contains(&failure(&format!("{HULL} {verb} <{manifest}")), "start `hull serve`");
        }
        for verb in ["serve", &format!("run {manifest}")] {
            assert_contains(&failure(&format!("setarch --uname-2.6 {HULL} {verb}")), "upgrade to 5.15 or later");
            // The node's /var/lib is an overlay, as a container's root is.
            assert_contains(&fails(&format!("--root /var/lib/other {verb}"), ""), "choose another folder with --root");
        }
        node.start_daemon().await;
    });
}

#[test]
fn with_an_image_that_is_not_there() {
    standalone(async |_| {
        let run = |image: &str, more: &str| fails("run -", pod("p", "", "true", more).replace(BUSYBOX, image));
        assert_contains(&run("busybox:absent", ""), "check the image's name and tag");
        assert_contains(&run("absent:1", "imagePullPolicy: Never"), "`hull image pull`");
        assert_contains(&fails("image pull absent", ""), "check the image's name and tag");
        assert_contains(&fails("image pull 127.0.0.1:5999/app", ""), "check the registry's name and the network");
        assert_contains(&fails("image rm absent", ""), "`hull image ls`");
    });
}

#[test]
fn with_a_port_that_is_in_use() {
    standalone(async |node| {
        let wants_port = |name| pod(name, "", IDLE, "ports: [{containerPort: 80, hostPort: 81}]");
        apply(wants_port("p"));
        ready("p");
        assert_contains(&fails("run -", wants_port("q")), "delete that pod, or choose another hostPort");

        let _holder = TcpListener::bind("127.0.0.1:7000").unwrap();
        assert_contains(&fails("port-forward p 7000:80", ""), "write :PORT for any free local port");
        node.kill_daemon();
        for table in ["metrics", "streaming"] {
            node.set_settings(&format!("[{table}]\naddress = '127.0.0.1:7000'"));
            let message = fails("serve", "");
            assert_contains(&message, &format!("{table}.address"));
            assert_contains(&message, "stop the program that `ss -lntp` shows");
        }
        node.restart_with("").await;
    });
}
