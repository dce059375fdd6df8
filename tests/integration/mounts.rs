//! Volumes, devices and CDI.

use std::fs;

use hull::proto::v1::{self, MountPropagation};
use tonic::Code;

use crate::support::*;

fn privileged_pod(name: &str) -> PodSpec {
    PodSpec::on_host_network(name).security(|context| context.privileged = true)
}

#[test]
fn folders_and_files_are_mounted_as_asked() {
    on_node(async |node| {
        let at = |name: &str| node.scratch.join(name);
        sh(&format!(
            "cd {}; mkdir data; mount -m -t tmpfs below data/below; echo one >file; ln -s file link",
            node.scratch.display()
        ));
        let spec = ContainerSpec::sleeper("app")
            .mount(at("link"), "/made/for/file")
            .mount(at("missing"), "/data/deep/er")
            .mount(at("data"), "/data")
            .mount_with(at("data"), "/plain", |mount| mount.readonly = true)
            .mount_with(at("data"), "/recursive", |mount| (mount.readonly, mount.recursive_read_only) = (true, true))
            .security(|context| context.readonly_rootfs = true);
        let container = node.pod(PodSpec::on_host_network("volumes")).await.start(spec.clone()).await;
        container.exec("echo two >>/made/for/file; touch /data/a /data/deep/er/b /plain/below/c /dev/shm/d").await;
        assert_eq!(fs::read_to_string(at("file")).unwrap(), "one\ntwo\n");
        assert!(["data/a", "missing/b", "data/below/c"].iter().all(|name| at(name).exists()));
        for path in ["/plain/x", "/recursive/x", "/recursive/below/x", "/x", "/etc/hosts", "/sys/fs/cgroup/x"] {
            assert_contains(&container.exec_fails(&format!("touch {path}")).await, "Read-only");
        }
        assert_eq!(container.status().await.mounts, spec.0.mounts);
        container.remove().await;
        assert!(at("data/below/c").exists());
    });
}

#[test]
fn mounts_propagate_only_as_asked_and_restarts_add_none_to_the_host() {
    on_node(async |node| {
        let shared = node.scratch.join("shared");
        sh(&format!(
            "mount -m -t tmpfs shared {0}; mount -m -t tmpfs below {0}/below; echo x >{0}.file",
            shared.display()
        ));
        let propagating = |mode: MountPropagation| move |mount: &mut v1::Mount| mount.set_propagation(mode);
        let spec = ContainerSpec::sleeper("app")
            .security(|context| context.privileged = true)
            .mount(&shared, "/private")
            .mount_with(&shared, "/slave", propagating(MountPropagation::PropagationHostToContainer))
            .mount_with(&shared, "/both", propagating(MountPropagation::PropagationBidirectional))
            .mount(node.scratch.join("nested"), "/both/nested")
            .mount(shared.with_extension("file"), "/both/below/file");
        let pod = node.pod(privileged_pod("csi")).await;
        let host_mounts = || sh(&format!("grep -c {} /proc/self/mountinfo", shared.display()));
        for _ in 0..15 {
            pod.start(spec.clone()).await.remove().await;
        }
        let container = pod.start(spec).await;
        assert_eq!(host_mounts(), "2");

        sh(&format!(
            "cd {}; for at in host below/host; do mount -m -t tmpfs host $at; touch $at/seen; done",
            shared.display()
        ));
        assert_eq!(
            container.exec("echo /*/host/seen /*/below/host/seen").await,
            "/both/host/seen /slave/host/seen /both/below/host/seen /slave/below/host/seen"
        );
        if hull::linux::apparmor::enabled() {
            assert_eq!(container.exec("cat /proc/self/attr/current").await, "unconfined");
        }
        container
            .exec("for at in /both/ours /slave/hidden; do mkdir $at; mount -t tmpfs ours $at; touch $at/seen; done")
            .await;
        assert!(shared.join("ours/seen").exists() && !shared.join("hidden/seen").exists());

        sh(&format!("mount --make-private {}", shared.display()));
        let unshared = ContainerSpec::sleeper("other").mount_with(
            &shared,
            "/both",
            propagating(MountPropagation::PropagationBidirectional),
        );
        assert_contains(&refused(pod.try_create(unshared).await, Code::FailedPrecondition), "shared mount");
    });
}

#[test]
fn an_image_can_be_a_volume() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("images")).await;
        let (nginx, busybox) = (node.pull("nginx:1.25").await, node.pull(BUSYBOX).await);
        let with_image = |spec: ContainerSpec, image: &str, sub_path: &str, destination| {
            spec.mount_with("", destination, |mount| {
                (mount.image, mount.image_sub_path) =
                    (Some(v1::ImageSpec { image: image.into(), ..Default::default() }), sub_path.into());
            })
        };
        let spec = with_image(
            with_image(ContainerSpec::sleeper("app"), &nginx, "usr/share/nginx", "/site"),
            &busybox,
            "",
            "/single",
        );
        let container = pod.start(with_image(spec, &nginx, "../../../etc", "/confined")).await;
        assert_eq!(
            container.exec("cat /site/html/index.html; ls /single/bin/sh; ls /confined | xargs").await,
            "Welcome to nginx 1.25!\n/single/bin/sh\ngroup nginx passwd"
        );
        assert_contains(&container.exec_fails("touch /site/x").await, "Read-only");
        let missing = pod.try_create(with_image(ContainerSpec::sleeper("missing"), &nginx, "nowhere", "/site")).await;
        assert!(refused(missing, Code::Unknown).starts_with("ImageVolumeMountFailed"));
    });
}

#[test]
fn a_device_comes_with_only_the_access_asked_for() {
    on_node(async |node| {
        let pod = node.pod(privileged_pod("devices")).await;
        let device = v1::Device {
            container_path: "/dev/sub/log".into(),
            host_path: "/dev/kmsg".into(),
            permissions: "w".into(),
        };
        let container = pod.start(ContainerSpec::sleeper("app").with(|config| config.devices = vec![device])).await;
        assert_eq!(
            container.exec("ls /dev | xargs").await,
            "core fd full mqueue null ptmx pts random shm stderr stdin stdout sub tty urandom zero"
        );
        container.exec("stat -c %t:%T /dev/sub/log | grep 1:b; : >/dev/sub/log").await;
        assert_contains(&container.exec_fails(": </dev/sub/log").await, "not permitted");
        let privileged = pod.start(ContainerSpec::sleeper("all").security(|context| context.privileged = true)).await;
        privileged.exec(": >/dev/kmsg; grep 'sysfs /sys sysfs rw' /proc/mounts").await;
    });
}

#[test]
fn a_cdi_device_brings_its_nodes_mounts_variables_and_hooks() {
    on_node(async |node| {
        let scratch = node.scratch.display();
        let hook = |name: &str, script: &str| serde_json::json!({"hookName": name, "path": "/bin/sh", "args": ["sh", "-c", script], "env": ["PATH=/usr/bin:/bin"]});
        let note = |name| hook(name, &format!("echo {name} $(jq -r .status) $SECRET >>{scratch}/moments"));
        let in_root =
            hook("createContainer", "cd $(jq -r .root.path $(jq -r .bundle)/config.json) && cp opt/driver hooked");
        let edits = serde_json::json!({
            "env": ["GPU=0"],
            "additionalGids": [44],
            "deviceNodes": [{"path": "/dev/gpu0", "hostPath": "/dev/kmsg", "permissions": "w"}],
            "mounts": [{"hostPath": format!("{scratch}/driver"), "containerPath": "/opt/driver", "options": ["ro", "nosuid", "bind"]}],
            "hooks": [note("createRuntime"), in_root, hook("startContainer", "touch /started"), note("poststart"), note("poststop")],
        });
        let broken = serde_json::json!({"hooks": [hook("createRuntime", "echo no card; exit 1")]});
        let text = format!(
            "cdiVersion: 0.7.0\nkind: example.com/gpu\ncontainerEdits:\n  env: [VENDOR=example]\ndevices:\n- name: 0\n  containerEdits: {edits}\n- name: broken\n  containerEdits: {broken}\n"
        );
        sh(&format!("mkdir /run/cdi; echo driver >{scratch}/driver"));
        fs::write("/run/cdi/gpu.yaml", format!("\u{feff}{}", text.replace('\n', "\r\n"))).unwrap();

        let pod = node.pod(PodSpec::on_host_network("cdi")).await;
        let asking = |device: &str| {
            ContainerSpec::sleeper(device).with(|config| {
                config.cdi_devices = vec![v1::CdiDevice { name: format!("example.com/gpu={device}") }];
                config.envs = vec![v1::KeyValue { key: "SECRET".into(), value: "hunter2".into() }];
            })
        };
        let container = pod.start(asking("0")).await;
        assert_eq!(
            container.exec(": >/dev/gpu0; ls /started; echo $VENDOR $GPU $(id -G) $(cat /hooked)").await,
            "/started\nexample 0 0 10 44 driver"
        );
        container.remove().await;
        assert_eq!(
            sh(&format!("xargs <{scratch}/moments")),
            "createRuntime creating poststart running poststop stopped"
        );

        assert_contains(
            pod.try_create(asking("broken")).await.unwrap().try_start().await.unwrap_err().message(),
            "no card",
        );
        assert_contains(&refused(pod.try_create(asking("9")).await, Code::InvalidArgument), "example.com/gpu=9");
    });
}
