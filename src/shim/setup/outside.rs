//! Having an OCI runtime such as runc or crun carry out the spec.
//!
//! The runtime detaches, which makes its process a child of the shim, as a subreaper. Its state
//! lives in the bundle and its cgroup is ours, so both go with the container.

use std::ffi::OsStr;
use std::fs;
use std::os::fd::AsFd;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::process::{self, Command};

use super::{Reporter, Stdio, exec};
use crate::error::{Context, Result};
use crate::linux::confined::{Root, descriptor_path};
use crate::linux::{DEFAULT_PATH, files, message};
use crate::shim::bundle::Bundle;
use crate::shim::protocol::report;
use crate::{bail, error};

pub fn start(reporter: Reporter, runtime: &Path, bundle: &Bundle, id: &str, stdio: &Stdio) -> Result<()> {
    let call = Call::new(runtime, bundle)?;
    call.run(reporter, &["run".as_ref(), "--bundle".as_ref(), bundle.0.as_ref()], id, stdio)
}

pub fn exec(reporter: Reporter, runtime: &Path, id: &str, order: &exec::Order) -> Result<()> {
    let call = Call::new(runtime, order.bundle)?;
    let process = call.scratch.join("process.json");
    fs::write(&process, serde_json::to_vec(order.spec()?.process())?)?;
    call.run(reporter, &["exec".as_ref(), "--process".as_ref(), process.as_ref()], id, order.stdio)
}

/// One run of the runtime, with a folder for the files that it reads and writes.
struct Call<'a> {
    runtime: &'a Path,
    bundle: &'a Bundle,
    scratch: PathBuf,
}

impl<'a> Call<'a> {
    fn new(runtime: &'a Path, bundle: &'a Bundle) -> Result<Self> {
        crate::linux::process::reset_signals()?;
        rustix::process::umask(0o022.into());
        let scratch = bundle.0.join(format!("call-{}", process::id()));
        files::create_private_dir(&scratch)?;
        Ok(Self { runtime, bundle, scratch })
    }

    fn run(&self, reporter: Reporter, verb: &[&OsStr], id: &str, stdio: &Stdio) -> Result<()> {
        let (log, pid_file) = (self.scratch.join("log"), self.scratch.join("pid"));
        let mut command = Command::new(self.runtime);
        command.env("PATH", DEFAULT_PATH);
        command.arg("--root").arg(self.bundle.0.join("state")).arg("--log").arg(&log);
        command.args(verb).arg("--detach").arg("--pid-file").arg(&pid_file);

        // A socket's address is short, so the runtime reaches the folder through our descriptor.
        let folder = Root::open(&self.scratch)?;
        let socket = descriptor_path(&folder).join("console");
        let console = stdio.tty.then(|| UnixListener::bind(&socket)).transpose()?;
        if stdio.tty {
            let theirs = socket.to_string_lossy().replace("self", &process::id().to_string());
            command.args(["--console-socket", &theirs]).args((verb[0] == "exec").then_some("--tty"));
        }
        let stream = |index: usize| -> Result<process::Stdio> {
            Ok(stdio.pipes[index]
                .as_ref()
                .map(|pipe| pipe.try_clone())
                .transpose()?
                .map_or(process::Stdio::null(), Into::into))
        };
        command.arg(id).stdin(stream(0)?).stdout(stream(1)?).stderr(stream(2)?);

        let status = command.status().context(|| format!("run {}", self.runtime.display()))?;
        if !status.success() {
            bail!(
                Failed,
                "{} ended with {status}: {}",
                self.runtime.display(),
                fs::read_to_string(log).unwrap_or_default().trim()
            );
        }
        reporter.send(report::Body::Pid(fs::read_to_string(pid_file)?.trim().parse()?), None)?;
        if let Some(console) = console {
            let master = message::receive_bytes(console.accept()?.0, &mut [0; 4096])?.descriptors.pop();
            let master = master.ok_or_else(|| error!(Failed, "{} sent no terminal", self.runtime.display()))?;
            reporter.send(report::Body::Terminal(true), Some(master.as_fd()))?;
        }
        Ok(())
    }
}

impl Drop for Call<'_> {
    fn drop(&mut self) {
        let _ = files::remove_tree(&self.scratch);
    }
}
