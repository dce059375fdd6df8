//! RuntimeClass handlers that name an outside OCI runtime.

use hull::proto::v1;

use crate::support::*;

fn runs_pods_through(runtime: &'static str) {
    on_node(async |node| {
        // The wrapper shows that the runtime is really what starts things.
        let wrapper = node.scratch.join("wrapper");
        sh(&format!(
            "printf '#!/bin/sh\\necho \"$@\" >>%s.calls\\nexec %s \"$@\"\\n' {0} $(command -v {runtime}) >{0}; chmod +x {0}",
            wrapper.display()
        ));
        node.restart_with(&format!("[handler.outside]\nruntime = {wrapper:?}\n[handler.alias]")).await;
        let handlers = node.cri().status(v1::StatusRequest::default()).await.unwrap().into_inner().runtime_handlers;
        assert_eq!(handlers.iter().map(|handler| handler.name.as_str()).collect::<Vec<_>>(), ["", "alias", "outside"]);

        let pod = node.pod(PodSpec { handler: "outside".into(), ..PodSpec::new("classy") }).await;
        let spec = ContainerSpec::script("app", "trap 'exit 4' TERM; echo ready; while :; do sleep 1 & wait; done")
            .mount(&node.scratch, "/data");
        let container = pod.start(spec.security(|context| context.seccomp = Some(Default::default()))).await;
        container.await_output("ready").await;
        assert_eq!(
            container.exec("hostname; ls /data/wrapper; grep Seccomp: /proc/1/status").await,
            "classy\n/data/wrapper\nSeccomp:\t2"
        );
        assert_contains(&container.exec("ip addr").await, &pod.ip().await);
        assert_eq!(container.try_exec("exit 8", 0).await.unwrap().exit_code, 8);
        assert_eq!(sh(&format!("ps -o ppid= {} | xargs", container.pid().await)), pod.shim_pid().await.to_string());
        node.restart().await;
        container.stop(600).await;
        assert_eq!(container.ending().await, (4, "Error".into()));

        assert_eq!(
            pod.output_of(ContainerSpec::script("terminal", "tty").with(|config| config.tty = true)).await,
            "/dev/pts/0"
        );
        let hog = ContainerSpec::script("hog", "exec dd if=/dev/zero of=/dev/null bs=200M count=1");
        assert_eq!(
            pod.start(hog.resources(|limits| limits.memory_limit_in_bytes = 48 << 20)).await.ending().await,
            (137, "OOMKilled".into())
        );
        let missing = pod
            .try_create(ContainerSpec::sleeper("missing").with(|config| config.command = vec!["nowhere".into()]))
            .await
            .unwrap();
        assert_contains(missing.try_start().await.unwrap_err().message(), "nowhere");
        assert_eq!(sh(&format!("grep -c ' run ' {}.calls", wrapper.display())), "4");
    });
}

#[test]
fn crun_runs_a_pod() {
    runs_pods_through("crun");
}

#[test]
fn runc_runs_a_pod() {
    runs_pods_through("runc");
}
