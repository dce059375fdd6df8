//! Helpers: short-lived children of the shim that become a pause process, a container or an exec.
//!
//! A pid namespace that others can see never holds a process with more rights than its workload.
//! A helper that makes a new one may be its first process, since nobody can join until the start is
//! reported. One that joins stays outside until it has dropped its rights, then clones the workload.

pub mod container;
mod devices;
pub mod exec;
mod mounts;
pub mod outside;
pub mod pause;
mod root;
mod workload;

use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::Path;

use nix::sched::{CloneFlags, setns, unshare};

use super::launch::MAX_MESSAGE;
use super::launcher::{BLANK_PROC, Toolkit};
use super::protocol::{Report, report};
use crate::error::{Context, Result};
use crate::linux::mount::{INERT, Mount};
use crate::linux::process::{Child, Side};
use crate::linux::{credentials, message};

/// A helper's end of its socket to the shim.
#[derive(Clone, Copy)]
pub struct Reporter<'a>(pub BorrowedFd<'a>);

impl Reporter<'_> {
    fn send(self, body: report::Body, descriptor: Option<BorrowedFd>) -> Result<()> {
        message::send(self.0, &Report { body: Some(body) }, descriptor.as_slice()).context(|| "report to the shim")
    }

    /// Sends a failure, or an empty report for success.
    pub fn conclude(self, outcome: Result<()>) {
        let body = outcome.err().map(|error| {
            let mut text = error.to_string();
            text.truncate(text.floor_char_boundary(MAX_MESSAGE));
            report::Body::Failed(text)
        });
        let _ = message::send(self.0, &Report { body }, &[]);
    }
}

/// The standard streams of a workload. One with no pipe and no terminal is `/dev/null`.
pub struct Stdio {
    pub pipes: [Option<OwnedFd>; 3],
    pub tty: bool,
}

impl Stdio {
    pub fn descriptors(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.pipes.iter().flatten().map(AsFd::as_fd)
    }
}

pub struct Helper<'a> {
    pub child: &'a Child,
    pub reporter: Reporter<'a>,
    pub toolkit: &'a Toolkit,
    /// It was cloned as the first process of a new pid namespace.
    pub is_init: bool,
}

impl Helper<'_> {
    /// Carries on in a new child of the shim. Returns only there.
    fn hand_over(&self, namespaces: CloneFlags) -> Result<()> {
        if let Side::Old(successor) = self.child.hand_over(namespaces).context(|| "clone the workload")? {
            let reported = self.reporter.send(report::Body::Pid(successor.as_raw_pid()), None);
            self.child.exit(i32::from(reported.is_err()));
        }
        Ok(())
    }

    /// Becomes the first process of a new pid namespace, unless it already is.
    fn become_init(&self) -> Result<()> {
        if self.is_init { Ok(()) } else { self.hand_over(CloneFlags::CLONE_NEWPID) }
    }

    /// Leaves the host's mounts for a copy of the blank namespace.
    fn enter_blank(&self) -> Result<()> {
        setns(&self.toolkit.blank, CloneFlags::CLONE_NEWNS).context(|| "enter the empty mount namespace")?;
        unshare(CloneFlags::CLONE_NEWNS).context(|| "copy the empty mount namespace")
    }

    /// Becomes root of a user namespace, in a copy of the current mount namespace that it owns.
    fn enter_user_namespace(&self, namespace: BorrowedFd) -> Result<()> {
        setns(namespace, CloneFlags::CLONE_NEWUSER).context(|| "enter the user namespace")?;
        credentials::become_user(0, 0, &[]).context(|| "become root of the user namespace")?;
        unshare(CloneFlags::CLONE_NEWNS).context(|| "make a mount namespace")
    }

    /// Mounts the `/proc` of this process's pid namespace in its copy of the blank namespace. A user
    /// namespace may do that only where another is fully visible, so its helper does this twice.
    fn mount_proc(&self) -> Result<()> {
        let mount = || Mount::new("proc", &[] as &[&str], INERT)?.attach_path(Path::new(BLANK_PROC));
        mount().context(|| "mount /proc")
    }

    /// Leaves the shim a stage: a blank namespace with this new pid namespace's `/proc`. A helper
    /// outside the pid namespace cannot mount that, so those that join later take it from there.
    fn publish_stage(&self) -> Result<()> {
        self.mount_proc()?;
        let stage = self.toolkit.proc.namespace("mnt")?;
        self.reporter.send(report::Body::Stage(true), Some(stage.as_fd()))?;
        unshare(CloneFlags::CLONE_NEWNS).context(|| "leave the stage")
    }

    fn set_oom_score(&self, score: i32) -> Result<()> {
        self.toolkit.proc.write("self/oom_score_adj", &score.to_string())
    }
}
