//! Running another command in a running container.

use std::fs::File;
use std::io::Read;
use std::os::fd::BorrowedFd;
use std::path::Path;

use nix::sched::{CloneFlags, setns};
use oci_spec::runtime::Spec;
use prost::Message;

use super::workload::{Workload, namespace_flag, namespaces};
use super::{Helper, Stdio};
use crate::error::{Context, Result};
use crate::linux::cgroup::Cgroup;
use crate::linux::confined::Root;
use crate::linux::credentials;
use crate::shim::bundle::Bundle;
use crate::shim::protocol::ExecCommand;

pub struct Order<'a> {
    pub bundle: &'a Bundle,
    /// A file that holds the `ExecCommand`, which thus never passes through the shim's memory.
    pub command: BorrowedFd<'a>,
    pub stdio: &'a Stdio,
}

impl Order<'_> {
    /// The container's spec, with this command as its process.
    pub(super) fn spec(&self) -> Result<Spec> {
        let mut encoded = Vec::new();
        File::from(self.command.try_clone_to_owned()?).read_to_end(&mut encoded)?;
        let mut spec = self.bundle.spec()?;
        if let Some(process) = spec.process_mut() {
            process.set_args(Some(ExecCommand::decode(encoded.as_slice())?.args)).set_terminal(Some(self.stdio.tty));
        }
        Ok(spec)
    }
}

/// `container` is a pidfd of the container's main process.
pub fn run(helper: &Helper, order: &Order, cgroup: &Cgroup, container: BorrowedFd) -> Result<()> {
    cgroup.enter_v1()?;
    let spec = order.spec()?;
    let workload = Workload::new(&spec, order.bundle.extras()?, order.stdio)?;
    workload.prepare(helper)?;
    let joined: CloneFlags = namespaces(&spec).map(namespace_flag).collect();
    setns(container, joined).context(|| "enter the container")?;
    if joined.contains(CloneFlags::CLONE_NEWUSER) {
        credentials::become_user(0, 0, &[]).context(|| "become root of the user namespace")?;
    }
    workload.execute(helper, &Root::open(Path::new("/"))?, None, joined.contains(CloneFlags::CLONE_NEWPID))
}
