//! Carrying out an OCI spec: from a fresh child of the shim to the container's first instruction.

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};
use oci_spec::runtime::{LinuxNamespaceType, Spec};
use rustix::mount::{MountPropagationFlags, mount_change};

use super::root::RootPlan;
use super::workload::{Workload, namespace_flag, namespaces};
use super::{Helper, Stdio};
use crate::bail;
use crate::error::{Context, Result};
use crate::linux::cgroup::Cgroup;
use crate::linux::message;
use crate::linux::mount::{Depth, Mount};
use crate::shim::bundle::Bundle;
use crate::shim::hooks::{self, Moment};
use crate::shim::launcher::{BLANK_PROC, BLANK_ROOT};
use crate::shim::protocol::{Report, report};

/// The spec says which namespaces to join; these descriptors, and not its paths, say whose.
pub struct Order<'a> {
    pub bundle: &'a Bundle,
    pub cgroup: &'a Cgroup,
    /// A pidfd of the pause process.
    pub pod: BorrowedFd<'a>,
    pub own_pids: bool,
    pub shared_pids: Option<SharedPids<'a>>,
    pub stdio: &'a Stdio,
}

/// A pid namespace to join: a pidfd of its first process, and its stage.
#[derive(Clone, Copy)]
pub struct SharedPids<'a> {
    pub process: BorrowedFd<'a>,
    pub stage: BorrowedFd<'a>,
}

pub fn run(helper: &Helper, order: &Order) -> Result<()> {
    order.cgroup.enter_v1()?;
    let spec = order.bundle.spec()?;
    let workload = Workload::new(&spec, order.bundle.extras()?, order.stdio)?;
    workload.prepare(helper)?;
    join_pod(&spec, order.pod)?;
    let plan = RootPlan::gather(&spec, order.cgroup, &helper.toolkit.proc)?;

    // Hooks are host programs, so with them the root is built among the host's mounts.
    let has_hooks = [Moment::CreateRuntime, Moment::CreateContainer].iter().any(|at| !hooks::at(*at, &spec).is_empty());
    let host = has_hooks.then(|| helper.toolkit.proc.namespace("mnt")).transpose()?;
    let proc = leave_host(helper, order, &spec)?;
    let place = match host {
        Some(host) => copy_host_mounts(host).map(|()| order.bundle.rootfs())?,
        None => BLANK_ROOT.into(),
    };
    let root = plan.assemble(&place, proc)?;
    if has_hooks {
        run_creation_hooks(helper, &spec, order.bundle)?;
    }
    root.create_folder(workload.directory())?;
    let root = root.enter()?;

    if let Some(shared) = order.shared_pids {
        setns(shared.process, CloneFlags::CLONE_NEWPID).context(|| "join the pid namespace")?;
    }
    let start_hooks = || hooks::run(Moment::StartContainer, &spec, order.bundle, std::process::id() as i32);
    workload.execute(helper, &root, Some(&start_hooks), order.shared_pids.is_some())
}

/// Joins the pod's network, IPC and UTS namespaces, which decide what `/sys` and `/dev/mqueue` show.
fn join_pod(spec: &Spec, pod: BorrowedFd) -> Result<()> {
    let joined =
        namespaces(spec).filter(|namespace| namespace.path().is_some()).map(namespace_flag).collect::<CloneFlags>();
    let joined = joined & (CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWIPC | CloneFlags::CLONE_NEWUTS);
    if joined.is_empty() { Ok(()) } else { setns(pod, joined).context(|| "join the pod's namespaces") }
}

/// Moves to a nearly empty mount namespace, and into the container's user, cgroup and new pid
/// namespaces. Returns the `/proc` that the container should see.
fn leave_host(helper: &Helper, order: &Order, spec: &Spec) -> Result<Mount> {
    let has = |kind| namespaces(spec).any(|namespace| namespace.typ() == kind);
    match order.shared_pids {
        Some(shared) => {
            setns(shared.stage, CloneFlags::CLONE_NEWNS).context(|| "enter the pid namespace's stage")?;
            unshare(CloneFlags::CLONE_NEWNS).context(|| "leave the stage")?;
        }
        None => helper.enter_blank()?,
    }
    if order.shared_pids.is_none() && (has(LinuxNamespaceType::User) || !order.own_pids) {
        helper.mount_proc()?;
    }
    if has(LinuxNamespaceType::User) {
        helper.enter_user_namespace(order.pod)?;
    }
    if has(LinuxNamespaceType::Cgroup) {
        unshare(CloneFlags::CLONE_NEWCGROUP).context(|| "make a cgroup namespace")?;
    }
    if order.own_pids {
        helper.become_init()?;
        helper.publish_stage()?;
    }
    Mount::bind_path(Path::new(BLANK_PROC), Depth::Top).context(|| "bind /proc")
}

fn copy_host_mounts(host: OwnedFd) -> Result<()> {
    setns(host.as_fd(), CloneFlags::CLONE_NEWNS).context(|| "return to the host's mounts for hooks")?;
    unshare(CloneFlags::CLONE_NEWNS).context(|| "copy the host's mounts")?;
    mount_change("/", MountPropagationFlags::DOWNSTREAM | MountPropagationFlags::REC).context(|| "stop propagation")
}

fn run_creation_hooks(helper: &Helper, spec: &Spec, bundle: &Bundle) -> Result<()> {
    helper.reporter.send(report::Body::RunHooks(true), None)?;
    match message::receive::<Report>(helper.reporter.0)?.map(|(report, _)| report.body) {
        Some(None) => hooks::run(Moment::CreateContainer, spec, bundle, std::process::id() as i32),
        Some(Some(report::Body::Failed(cause))) => bail!(Failed, "{cause}"),
        _ => bail!(Failed, "run hooks: the shim gave no answer"),
    }
}
