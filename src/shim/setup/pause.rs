//! Making a pod's namespaces, and the pause process that holds them.

use std::os::fd::AsFd;
use std::path::Path;

use nix::sched::{CloneFlags, unshare};
use nix::sys::signal::{SigSet, Signal};

use super::Helper;
use crate::error::{Context, Result};
use crate::linux::cgroup::Cgroup;
use crate::linux::credentials::{self, Capabilities};
use crate::linux::mount::Mount;
use crate::linux::{link, process, userns};
use crate::shim::launcher::BLANK_ROOT;
use crate::shim::protocol::{CreateSandbox, IdRange, PidMode, report};

const PAUSE_ID: u32 = 65535;

pub fn run(helper: &Helper, sandbox: &CreateSandbox, cgroup: Option<&Cgroup>) -> Result<()> {
    cgroup.map(Cgroup::enter_v1_tracker).transpose()?;
    helper.set_oom_score(sandbox.oom_score_adj)?;
    helper.enter_blank()?;
    if let (Some(uids), Some(gids)) = (&sandbox.uids, &sandbox.gids) {
        let namespace = userns::create(&helper.toolkit.proc, &[uids.mapping()?], &[gids.mapping()?])?;
        helper.mount_proc()?;
        helper.enter_user_namespace(namespace.as_fd())?;
    }
    make_namespaces(helper, sandbox)?;
    if sandbox.pid() != PidMode::Host {
        helper.become_init()?;
    }
    if sandbox.pid() == PidMode::Shared {
        helper.publish_stage()?;
    }
    if sandbox.pid() == PidMode::Shared || sandbox.uids.is_some() {
        leave_proc_behind().context(|| "enter an empty root")?;
    }
    drop_rights(sandbox).context(|| "drop the pause process's rights")?;
    execute(helper).context(|| "execute the pause program")
}

fn make_namespaces(helper: &Helper, sandbox: &CreateSandbox) -> Result<()> {
    let mut namespaces = CloneFlags::empty();
    namespaces.set(CloneFlags::CLONE_NEWNET | CloneFlags::CLONE_NEWUTS, sandbox.own_network);
    namespaces.set(CloneFlags::CLONE_NEWIPC, sandbox.own_ipc);
    unshare(namespaces).context(|| "make the pod's namespaces")?;
    if sandbox.own_network {
        nix::unistd::sethostname(&sandbox.hostname).context(|| format!("set the hostname {:?}", sandbox.hostname))?;
        link::bring_up_loopback().context(|| "bring up the loopback link")?;
        let network = helper.toolkit.proc.namespace("net")?;
        helper.reporter.send(report::Body::Network(true), Some(network.as_fd()))?;
    }
    sandbox.sysctls.iter().try_for_each(|(name, value)| helper.toolkit.proc.set_sysctl(name, value))
}

fn leave_proc_behind() -> std::io::Result<()> {
    let root = Mount::empty()?;
    root.attach_path(Path::new(BLANK_ROOT))?;
    root.become_root()
}

fn drop_rights(sandbox: &CreateSandbox) -> std::io::Result<()> {
    let id = |range: &Option<IdRange>| range.map_or(PAUSE_ID, |range| PAUSE_ID.min(range.length - 1));
    let none = Capabilities::default();
    none.bound()?;
    credentials::become_user(id(&sandbox.uids), id(&sandbox.gids), &[])?;
    none.apply()?;
    Ok(rustix::thread::set_no_new_privs(true)?)
}

/// Sets up what `pause_program.rs` expects.
fn execute(helper: &Helper) -> Result<()> {
    rustix::process::setsid()?;
    process::reset_signals()?;
    process::set_ignored(Signal::SIGCHLD, true)?;
    SigSet::from_iter([Signal::SIGINT, Signal::SIGTERM]).thread_block()?;
    rustix::stdio::dup2_stdin(helper.reporter.0)?;
    for stream in [rustix::stdio::stdout(), rustix::stdio::stderr()] {
        rustix::io::fcntl_setfd(stream, rustix::io::FdFlags::CLOEXEC)?;
    }
    match process::execute_file(helper.toolkit.pause.as_fd(), c"/pause")? {}
}
