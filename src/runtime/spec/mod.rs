//! Turning a CRI request into an OCI runtime spec.
//!
//! Mounts, devices and hooks come only from the request and the operator's CDI files. Annotations
//! and image labels are never read.

mod apparmor;
mod capabilities;
mod cdi;
mod devices;
mod mounts;
mod process;
mod seccomp;
mod selinux;
mod user;

use std::path::{Component, Path, PathBuf};

use oci_spec::image::Config;
use oci_spec::runtime::{self as oci, LinuxNamespaceType as Namespace};
pub use selinux::Labels;

use super::{Runtime, Sandbox};
use crate::ensure;
use crate::error::Result;
use crate::linux::cgroup::{Cgroup, layout};
use crate::linux::confined::Root;
use crate::proto::v1;
use crate::shim::bundle::Bundle;
use crate::shim::protocol::{Extras, PidMode, Resolved};

/// What Kubernetes hides and protects in every container that is not privileged.
pub const DEFAULT_MASKED_PATHS: &[&str] = &[
    "/proc/acpi",
    "/proc/asound",
    "/proc/interrupts",
    "/proc/kcore",
    "/proc/keys",
    "/proc/latency_stats",
    "/proc/sched_debug",
    "/proc/scsi",
    "/proc/timer_list",
    "/proc/timer_stats",
    "/sys/devices/virtual/powercap",
    "/sys/firmware",
];
pub const DEFAULT_READ_ONLY_PATHS: &[&str] =
    &["/proc/bus", "/proc/fs", "/proc/irq", "/proc/sys", "/proc/sysrq-trigger"];

/// Security profiles that are compiled or loaded once.
#[derive(Default)]
pub struct Profiles {
    seccomp: seccomp::Cache,
    apparmor: apparmor::DefaultProfile,
}

pub struct Request<'a> {
    pub sandbox: &'a Sandbox,
    pub config: &'a v1::ContainerConfig,
    pub image: Option<&'a Config>,
    pub root: &'a Root,
    pub bundle: &'a Bundle,
    pub cgroup: &'a Cgroup,
    /// The request's mounts and the image's, all as binds.
    pub mounts: Vec<v1::Mount>,
    pub labels: &'a Labels,
    pub pid: PidMode,
    pub pid_namespace: Option<&'a str>,
}

pub struct Described {
    pub spec: oci::Spec,
    pub extras: Extras,
}

impl Described {
    pub fn device_rules(&self) -> &[oci::LinuxDeviceCgroup] {
        self.spec
            .linux()
            .as_ref()
            .and_then(|linux| linux.resources().as_ref()?.devices().as_deref())
            .unwrap_or_default()
    }
}

type SecurityContext = v1::LinuxContainerSecurityContext;

impl Runtime {
    /// Blocks.
    pub(super) fn make_spec(&self, request: &Request) -> Result<Described> {
        let context = security_context(request.config);
        let (sandbox, is_outside) = (request.sandbox, !request.sandbox.record.runtime.is_empty());
        let edits = cdi::resolve(&self.settings.cdi_dirs, &request.config.cdi_devices)?;
        let hooks = edits.hooks()?;
        ensure_sandbox_allows(sandbox, &context, hooks.is_some())?;

        let user = user::resolve(request, &context, &edits.additional_gids)?;
        let environment = process::environment(request, &edits.env, &user.home)?;
        ensure!(
            !is_outside || environment.iter().all(|v| str::from_utf8(v).is_ok()),
            Invalid,
            "an outside runtime needs a UTF-8 environment"
        );
        let capabilities = capabilities::resolve(&context)?;
        let seccomp = self.profiles.seccomp.resolve(&context, &capabilities.granted)?;
        let mut process = process::describe(request, &user, &environment, self.open_files)?;
        self.confine(&mut process, request, &context, &capabilities)?;

        let mut linux = linux_section(request, &context, &edits, &user)?;
        // The shim loads the compiled filter, and need not parse the profile at each start and exec.
        linux.set_seccomp(seccomp.as_ref().filter(|_| is_outside).map(|compiled| compiled.profile.clone()));
        let mounts = mounts::describe(request, &context, &edits)?;
        let resolved = Resolved {
            enter_late: hooks.is_some()
                || sandbox.isolation.users.is_some()
                || mounts.iter().any(|mount| mount.uid_mappings().is_some()),
            has_hooks: hooks.is_some(),
            uid: user.uid,
            gid: user.gid,
            groups: user.groups,
        };
        let mut spec = bare_spec(request, &context);
        spec.set_hooks(hooks).set_process(Some(process)).set_mounts(Some(mounts)).set_linux(Some(linux));

        let filter = seccomp.map(|compiled| compiled.filter.clone()).unwrap_or_default();
        let extras =
            Extras { environment, seccomp: filter.program, seccomp_flags: filter.flags, resolved: Some(resolved) };
        Ok(Described { spec, extras })
    }

    /// Sets the process's rights, labels and OOM score.
    fn confine(
        &self,
        process: &mut oci::Process,
        request: &Request,
        context: &SecurityContext,
        capabilities: &capabilities::Capabilities,
    ) -> Result<()> {
        let oom_score =
            request.config.linux.as_ref().and_then(|linux| linux.resources.as_ref()).map_or(0, |r| r.oom_score_adj);
        process
            .set_capabilities(Some(capabilities.to_oci()?))
            .set_no_new_privileges(Some(context.no_new_privs))
            .set_oom_score_adj(Some(oom_score.clamp(self.lowest_oom_score.into(), 1000) as i32))
            .set_apparmor_profile(apparmor::resolve(context, &self.profiles.apparmor)?)
            .set_selinux_label(non_empty(&request.labels.process));
        Ok(())
    }
}

fn ensure_sandbox_allows(sandbox: &Sandbox, context: &SecurityContext, has_hooks: bool) -> Result<()> {
    let isolation = &sandbox.isolation;
    ensure!(!context.privileged || isolation.privileged, Invalid, "a privileged container needs a privileged sandbox");
    ensure!(!has_hooks || isolation.users.is_none(), Invalid, "CDI hooks are not supported in a user namespace");
    Ok(())
}

/// A spec with the container's root, and without the library's example hostname and annotations.
fn bare_spec(request: &Request, context: &SecurityContext) -> oci::Spec {
    let mut root = oci::Root::default();
    root.set_path(request.bundle.rootfs()).set_readonly(Some(context.readonly_rootfs));
    let mut spec = oci::Spec::default();
    spec.set_version("1.1.0".into()).set_hostname(None).set_annotations(None).set_root(Some(root));
    spec
}

/// Empty lists in a context mean no masks, but a request with no context at all gets the usual ones.
fn security_context(config: &v1::ContainerConfig) -> SecurityContext {
    config.linux.as_ref().and_then(|linux| linux.security_context.clone()).unwrap_or_else(|| {
        let owned = |paths: &[&str]| paths.iter().map(ToString::to_string).collect();
        SecurityContext {
            masked_paths: owned(DEFAULT_MASKED_PATHS),
            readonly_paths: owned(DEFAULT_READ_ONLY_PATHS),
            ..Default::default()
        }
    })
}

fn linux_section(
    request: &Request,
    context: &SecurityContext,
    edits: &cdi::Edits,
    user: &user::User,
) -> Result<oci::Linux> {
    let (nodes, rules) = devices::describe(request, context.privileged, edits, user)?;
    let mut resources = oci::LinuxResources::default();
    resources.set_devices(Some(rules));
    let unless_privileged = |paths: &Vec<String>| (!context.privileged).then(|| paths.clone());
    let (uids, gids) = request.sandbox.isolation.mappings()?.unzip();
    let is_shared =
        request.mounts.iter().any(|mount| mount.propagation() == v1::MountPropagation::PropagationBidirectional);
    let mut linux = oci::Linux::default();
    linux
        .set_namespaces(Some(namespaces(request, context.privileged)))
        .set_uid_mappings(uids)
        .set_gid_mappings(gids)
        .set_cgroups_path(Some(request.cgroup.to_string().into()))
        .set_resources(Some(resources))
        .set_devices(Some(nodes))
        .set_masked_paths(unless_privileged(&context.masked_paths))
        .set_readonly_paths(unless_privileged(&context.readonly_paths))
        .set_rootfs_propagation(Some(if is_shared { "rshared" } else { "rslave" }.into()))
        .set_mount_label(non_empty(&request.labels.file));
    Ok(linux)
}

fn namespaces(request: &Request, privileged: bool) -> Vec<oci::LinuxNamespace> {
    let isolation = &request.sandbox.isolation;
    let of_pod = |name: &str| Some(format!("/proc/{}/ns/{name}", request.sandbox.pid().unwrap_or_default()));
    let choices = [
        (true, Namespace::Mount, None),
        (request.pid != PidMode::Host, Namespace::Pid, request.pid_namespace.map(Into::into)),
        (!isolation.host_network, Namespace::Network, of_pod("net")),
        (!isolation.host_network, Namespace::Uts, of_pod("uts")),
        (!isolation.host_ipc, Namespace::Ipc, of_pod("ipc")),
        (isolation.users.is_some(), Namespace::User, of_pod("user")),
        (layout().is_v2() && (!privileged || isolation.users.is_some()), Namespace::Cgroup, None),
    ];
    let describe = |(_, kind, path): (bool, Namespace, Option<String>)| {
        let mut namespace = oci::LinuxNamespace::default();
        namespace.set_typ(kind).set_path(path.map(Into::into));
        namespace
    };
    choices.into_iter().filter(|(is_wanted, ..)| *is_wanted).map(describe).collect()
}

fn non_empty(text: &str) -> Option<String> {
    (!text.is_empty()).then(|| text.into())
}

/// A path in the container, made absolute, without `.` and `..`.
pub fn clean(path: &str) -> PathBuf {
    let mut cleaned = PathBuf::from("/");
    for part in Path::new(path).components() {
        match part {
            Component::Normal(name) => cleaned.push(name),
            Component::ParentDir => drop(cleaned.pop()),
            _ => {}
        }
    }
    cleaned
}

/// A seccomp or AppArmor choice, from the structured field or else its older spelling as text.
enum Profile<'a> {
    Unset,
    Unconfined,
    RuntimeDefault,
    Localhost(&'a str),
}

impl<'a> Profile<'a> {
    fn of(structured: Option<&'a v1::SecurityProfile>, text: &'a str) -> Result<Self> {
        use v1::security_profile::ProfileType;
        let Some(profile) = structured else {
            return match (text, text.strip_prefix("localhost/")) {
                (_, Some(name)) => Ok(Self::Localhost(name)),
                ("", _) => Ok(Self::Unset),
                ("unconfined", _) => Ok(Self::Unconfined),
                ("runtime/default" | "docker/default", _) => Ok(Self::RuntimeDefault),
                _ => crate::bail!(Invalid, "{text:?} is not a security profile"),
            };
        };
        match (ProfileType::try_from(profile.profile_type), profile.localhost_ref.as_str()) {
            (Ok(ProfileType::Unconfined), _) => Ok(Self::Unconfined),
            (Ok(ProfileType::RuntimeDefault), "") => Ok(Self::RuntimeDefault),
            (Ok(ProfileType::Localhost), name) if !name.is_empty() => {
                Ok(Self::Localhost(name.strip_prefix("localhost/").unwrap_or(name)))
            }
            _ => {
                crate::bail!(Invalid, "a security profile must be RuntimeDefault, Unconfined, or Localhost with a name")
            }
        }
    }
}
