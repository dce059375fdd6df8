//! Security contexts, as a kubelet hands them to a runtime.

use std::path::Path;

use serde_json::Value;

use crate::error::Result;
use crate::proto::v1::{self, NamespaceMode, security_profile::ProfileType};
use crate::runtime::{DEFAULT_MASKED_PATHS, DEFAULT_READ_ONLY_PATHS};
use crate::standalone::object::{Json, containers};
use crate::{bail, ensure};

fn namespaces(spec: &Value) -> v1::NamespaceOption {
    let mode =
        |field: &str, otherwise: NamespaceMode| if spec[field].flag() { NamespaceMode::Node } else { otherwise }.into();
    let own_processes =
        if spec["shareProcessNamespace"].flag() { NamespaceMode::Pod } else { NamespaceMode::Container };
    v1::NamespaceOption {
        network: mode("hostNetwork", NamespaceMode::Pod),
        ipc: mode("hostIPC", NamespaceMode::Pod),
        pid: mode("hostPID", own_processes),
        ..Default::default()
    }
}

fn selinux(options: &Value) -> Option<v1::SeLinuxOption> {
    let [user, role, r#type, level] = ["user", "role", "type", "level"].map(|field| options[field].plain());
    options.is_set().then_some(v1::SeLinuxOption { user, role, r#type, level })
}

fn profile(profile: &Value, localhost_ref: impl FnOnce(&str) -> String) -> Option<v1::SecurityProfile> {
    Some(v1::SecurityProfile {
        profile_type: ProfileType::from_str_name(profile["type"].as_str()?)?.into(),
        localhost_ref: profile["localhostProfile"].as_str().map(localhost_ref).unwrap_or_default(),
    })
}

pub fn of_sandbox(spec: &Value) -> v1::LinuxSandboxSecurityContext {
    v1::LinuxSandboxSecurityContext {
        namespace_options: Some(namespaces(spec)),
        privileged: containers(spec).any(|container| container["securityContext"]["privileged"].flag()),
        selinux_options: selinux(&spec["securityContext"]["seLinuxOptions"]),
        ..Default::default()
    }
}

/// `image_user` is the image's USER; Localhost seccomp profiles are under `profiles`.
pub fn of_container(
    spec: &Value,
    container: &Value,
    image_user: &str,
    profiles: &Path,
) -> Result<v1::LinuxContainerSecurityContext> {
    let (own, pod) = (&container["securityContext"], &spec["securityContext"]);
    let setting = |field: &str| own[field].or(&pod[field]);
    let image_user = image_user.split(':').next().filter(|user| !user.is_empty()).unwrap_or("0");
    let user = setting("runAsUser").as_i64().or(image_user.parse().ok());
    if setting("runAsNonRoot").flag() {
        ensure_not_root(user, image_user)?;
    }
    let capabilities = |field: &str| {
        own["capabilities"][field]
            .items()
            .iter()
            .map(|name| name.text().to_uppercase().trim_start_matches("CAP_").to_owned())
            .collect()
    };
    let groups = pod["supplementalGroups"].items().iter().chain([&pod["fsGroup"]]).filter_map(Value::as_i64);
    let policy = v1::SupplementalGroupsPolicy::from_str_name(pod["supplementalGroupsPolicy"].text());
    Ok(v1::LinuxContainerSecurityContext {
        capabilities: Some(v1::Capability {
            add_capabilities: capabilities("add"),
            drop_capabilities: capabilities("drop"),
            ..Default::default()
        }),
        privileged: own["privileged"].flag(),
        namespace_options: Some(namespaces(spec)),
        selinux_options: selinux(setting("seLinuxOptions")),
        run_as_user: user.map(|value| v1::Int64Value { value }),
        run_as_username: if user.is_none() { image_user.into() } else { String::new() },
        run_as_group: setting("runAsGroup").as_i64().map(|value| v1::Int64Value { value }),
        readonly_rootfs: own["readOnlyRootFilesystem"].flag(),
        supplemental_groups: groups.collect(),
        supplemental_groups_policy: policy.unwrap_or_default().into(),
        no_new_privs: own["allowPrivilegeEscalation"] == false,
        masked_paths: DEFAULT_MASKED_PATHS.iter().map(ToString::to_string).collect(),
        readonly_paths: DEFAULT_READ_ONLY_PATHS.iter().map(ToString::to_string).collect(),
        seccomp: profile(setting("seccompProfile"), |name| profiles.join(name).display().to_string()),
        apparmor: profile(setting("appArmorProfile"), str::to_owned),
        ..Default::default()
    })
}

fn ensure_not_root(user: Option<i64>, image_user: &str) -> Result<()> {
    let Some(user) = user else {
        bail!(
            Invalid,
            "container has runAsNonRoot and image has non-numeric user ({image_user}), cannot verify user is non-root"
        )
    };
    ensure!(user != 0, Invalid, "container has runAsNonRoot and would run as root");
    Ok(())
}
