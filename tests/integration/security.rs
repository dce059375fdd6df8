//! The security context, as the kernel reports it for a container and for an exec in it.

use std::fs;

use hull::linux::{apparmor, selinux};
use hull::proto::v1::security_profile::ProfileType;
use hull::proto::v1::{self, Int64Value, LinuxContainerSecurityContext as Context};
use tonic::Code;

use crate::support::*;

/// Fields of `/proc/*/status`, which must be the same for the main process and an exec.
async fn status_of(pod: &Pod<'_>, fields: &str, change: impl FnOnce(&mut Context)) -> String {
    let container = pod.start(ContainerSpec::sleeper("app").security(change)).await;
    let read =
        async |pid| container.exec(&format!("grep -E '^({fields}):' /proc/{pid}/status | cut -f2 | xargs")).await;
    let (main, exec) = (read("1").await, read("self").await);
    assert_eq!(main, exec);
    container.remove().await;
    main
}

fn profile(kind: ProfileType, name: &str) -> Option<v1::SecurityProfile> {
    Some(v1::SecurityProfile { profile_type: kind.into(), localhost_ref: name.into() })
}

#[test]
fn capabilities_follow_the_adds_and_drops() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("caps").security(|context| context.privileged = true)).await;
        let sets = async |uid, add: &[&str], drop: &[&str], ambient: &[&str]| {
            let [add_capabilities, drop_capabilities, add_ambient_capabilities] =
                [add, drop, ambient].map(|names| names.iter().map(ToString::to_string).collect());
            let capabilities = Some(v1::Capability { add_capabilities, drop_capabilities, add_ambient_capabilities });
            let change = |context: &mut Context| {
                (context.capabilities, context.run_as_user) = (capabilities, Some(Int64Value { value: uid }))
            };
            let masks = status_of(&pod, "CapInh|CapEff|CapBnd", change).await;
            masks.split(' ').map(|mask| u64::from_str_radix(mask, 16).unwrap()).collect::<Vec<_>>()
        };
        assert_eq!(sets(0, &[], &[], &[]).await, [0, 0xa804_25fb, 0xa804_25fb]);
        assert_eq!(sets(0, &["NET_ADMIN"], &["CHOWN"], &[]).await, [0, 0xa804_35fa, 0xa804_35fa]);
        assert_eq!(sets(0, &["NET_BIND_SERVICE"], &["ALL"], &[]).await, [0, 0x400, 0x400]);
        assert_eq!(sets(1000, &[], &[], &[]).await, [0, 0, 0xa804_25fb]);
        assert_eq!(sets(1000, &[], &["ALL"], &["NET_RAW"]).await, [0x2000, 0x2000, 0x2000]);
        assert_eq!(
            status_of(&pod, "CapEff", |context| context.privileged = true).await,
            sh("grep CapEff /proc/self/status | cut -f2")
        );
    });
}

#[test]
fn users_and_groups_come_from_the_request_and_the_image() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("users")).await;
        let identity = async |change: fn(&mut Context)| status_of(&pod, "Uid|Gid|Groups", change).await;
        assert_eq!(identity(|_| {}).await, "0 0 0 10");
        assert_eq!(identity(|context| context.run_as_username = "www-data".into()).await, "33 33 33");
        assert_eq!(
            identity(|context| (context.supplemental_groups, context.supplemental_groups_policy) = (vec![7], 1)).await,
            "0 0 0 7"
        );
        let numeric = |context: &mut Context| {
            (context.run_as_user, context.run_as_group) = (Some(Int64Value { value: 5 }), Some(Int64Value { value: 6 }))
        };
        assert_eq!(identity(numeric).await, "5 6 6");
        // Cut to 32 bits, the first would be root.
        for value in [1 << 32, -1, 1 << 31] {
            let spec =
                ContainerSpec::sleeper("app").security(|context| context.run_as_user = Some(Int64Value { value }));
            assert_contains(&refused(pod.try_create(spec).await, Code::InvalidArgument), &value.to_string());
        }

        let setuid = |no_new_privs| {
            let spec = ContainerSpec::script("setuid", "/nnp").image("registry.k8s.io/e2e-test-images/nonewprivs:1.3");
            spec.security(|context| {
                (context.run_as_user, context.no_new_privs) = (Some(Int64Value { value: 1000 }), no_new_privs);
                context.seccomp = profile(ProfileType::RuntimeDefault, "");
            })
        };
        assert_eq!(pod.output_of(setuid(false)).await, "Effective uid: 0");
        assert_eq!(pod.output_of(setuid(true)).await, "Effective uid: 1000");
    });
}

#[test]
fn seccomp_profiles_filter_the_container_and_its_execs() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("seccomp")).await;
        let with = |name, seccomp| ContainerSpec::sleeper(name).security(|context| context.seccomp = seccomp);
        assert_eq!(status_of(&pod, "Seccomp|NoNewPrivs", |_| {}).await, "0 0");
        assert_eq!(
            status_of(&pod, "Seccomp|NoNewPrivs", |context| context.seccomp = Some(Default::default())).await,
            "0 2"
        );
        pod.start(with("open", None)).await.exec("unshare -U true").await;
        let default = pod.start(with("default", profile(ProfileType::RuntimeDefault, ""))).await;
        assert_contains(&default.exec_fails("unshare -U true").await, "not permitted");

        let path = node.scratch.join("profile.json");
        let local = |name, rule: serde_json::Value| {
            fs::write(&path, serde_json::json!({"defaultAction": "SCMP_ACT_ALLOW", "syscalls": [rule]}).to_string())
                .unwrap();
            with(name, profile(ProfileType::Localhost, path.to_str().unwrap()))
        };
        let rule = serde_json::json!({"names": ["mkdir", "mkdirat", "unheard_of"], "action": "SCMP_ACT_ERRNO", "errnoRet": 28});
        assert_contains(&pod.start(local("local", rule)).await.exec_fails("mkdir /x").await, "No space");
        let rule = serde_json::json!({"names": ["mkdir", "mkdirat"], "action": "SCMP_ACT_ERRNO", "excludes": {"caps": ["CAP_CHOWN"]}});
        pod.start(local("changed", rule)).await.exec("mkdir /x").await;
        let rule = serde_json::json!({"names": ["mkdir "], "action": "SCMP_ACT_ERRNO"});
        assert_contains(&refused(pod.try_create(local("garbled", rule)).await, Code::InvalidArgument), "\"mkdir \"");
        let rule = serde_json::json!({"names": ["mkdir"], "action": "SCMP_ACT_NOTIFY"});
        assert_contains(
            &refused(pod.try_create(local("notify", rule)).await, Code::InvalidArgument),
            "SCMP_ACT_NOTIFY",
        );
    });
}

#[test]
fn a_security_module_confines_where_it_runs_and_is_refused_where_it_does_not() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("modules")).await;
        let with = |name, apparmor| ContainerSpec::sleeper(name).security(|context| context.apparmor = apparmor);
        refused(
            pod.try_create(with("unloaded", profile(ProfileType::Localhost, "unloaded"))).await,
            Code::FailedPrecondition,
        );
        let default = with("default", profile(ProfileType::RuntimeDefault, ""));
        if apparmor::enabled() {
            let container = pod
                .start(default.security(|context| {
                    context.capabilities.get_or_insert_default().add_capabilities = vec!["SYS_ADMIN".into()]
                }))
                .await;
            assert_eq!(
                container.exec("cat /proc/1/attr/current /proc/self/attr/current | uniq").await,
                "hull-default (enforce)"
            );
            assert_contains(&container.exec_fails("mount -t tmpfs x /tmp").await, "ermission denied");
        } else {
            assert_contains(&refused(pod.try_create(default).await, Code::FailedPrecondition), "AppArmor");
        }

        let options = v1::SeLinuxOption { level: "s0:c1,c2".into(), ..Default::default() };
        let labelled = ContainerSpec::script("labelled", "cat /proc/self/attr/current")
            .security(|context| context.selinux_options = Some(options));
        if selinux::enabled() {
            assert_contains(&pod.output_of(labelled).await, "container_t:s0:c1,c2");
        } else {
            assert_contains(&refused(pod.try_create(labelled).await, Code::FailedPrecondition), "SELinux");
        }
    });
}

#[test]
fn paths_are_masked_and_read_only_as_listed() {
    on_node(async |node| {
        let pod = node.pod(PodSpec::on_host_network("masks")).await;
        let script = "wc -c </proc/keys; ls /sys/firmware | wc -l; grep -c ' /proc/sys proc ro' /proc/mounts || true";
        assert_eq!(pod.output_of(ContainerSpec::script("listed", script)).await, "0\n0\n1");
        let unmasked = ContainerSpec::script("empty", "grep -c ' /proc/' /proc/mounts || true");
        assert_eq!(pod.output_of(unmasked.security(|context| *context = Context::default())).await, "0");

        let mut request = pod.request(ContainerSpec::script("bare", script)).await;
        request.config.as_mut().unwrap().linux = None;
        let bare =
            Container { node, id: node.cri().create_container(request).await.unwrap().into_inner().container_id };
        bare.try_start().await.unwrap();
        bare.exited().await;
        assert_eq!(bare.log("stdout").await, "0\n0\n1\n");
    });
}
