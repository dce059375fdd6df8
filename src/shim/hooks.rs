//! OCI hooks. They come only from the operator's CDI files.

use std::fs::File;
use std::io::{Read, Seek};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use oci_spec::runtime::{Hook, Spec};
use rustix::event::PollFlags;
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::bundle::Bundle;
use crate::ensure;
use crate::error::{Context, Result};
use crate::linux::files::memory_file;
use crate::linux::readiness;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(60);

#[derive(Clone, Copy)]
pub enum Moment {
    /// In the host's namespaces, once the mounts are made. Includes the older `prestart`.
    CreateRuntime,
    /// In the container's namespaces, with the host's files still in view.
    CreateContainer,
    /// Inside the container, with its rights.
    StartContainer,
    Poststart,
    Poststop,
}

#[allow(deprecated)]
pub fn at(moment: Moment, spec: &Spec) -> Vec<&Hook> {
    let Some(hooks) = spec.hooks() else { return Vec::new() };
    let lists = match moment {
        Moment::CreateRuntime => vec![hooks.prestart(), hooks.create_runtime()],
        Moment::CreateContainer => vec![hooks.create_container()],
        Moment::StartContainer => vec![hooks.start_container()],
        Moment::Poststart => vec![hooks.poststart()],
        Moment::Poststop => vec![hooks.poststop()],
    };
    lists.into_iter().flatten().flatten().collect()
}

/// Runs the hooks of a moment in order, each with the container's state as its input. Blocks.
pub fn run(moment: Moment, spec: &Spec, bundle: &Bundle, pid: i32) -> Result<()> {
    let status = match moment {
        Moment::CreateRuntime | Moment::CreateContainer => "creating",
        Moment::StartContainer => "created",
        Moment::Poststart => "running",
        Moment::Poststop => "stopped",
    };
    for hook in at(moment, spec) {
        let state = serde_json::json!({
            "ociVersion": spec.version(),
            "id": bundle.0.file_name().and_then(|name| name.to_str()),
            "status": status,
            "pid": pid,
            "bundle": bundle.0,
            "annotations": spec.annotations(),
        });
        run_one(hook, &state.to_string()).context(|| format!("run hook {}", hook.path().display()))?;
    }
    Ok(())
}

fn run_one(hook: &Hook, state: &str) -> Result<()> {
    let mut command = Command::new(hook.path());
    if let Some((name, arguments)) = hook.args().as_deref().and_then(<[_]>::split_first) {
        command.arg0(name).args(arguments);
    }
    command.env_clear().envs(hook.env().iter().flatten().filter_map(|variable| variable.split_once('=')));
    let mut output: File = memory_file(b"")?;
    command.stdin(memory_file(state.as_bytes())?).stdout(output.try_clone()?).stderr(Stdio::from(output.try_clone()?));
    let mut child = command.spawn()?;

    let timeout =
        hook.timeout().and_then(|seconds| u64::try_from(seconds).ok()).map_or(DEFAULT_TIMEOUT, Duration::from_secs);
    let exit = pidfd_open(Pid::from_child(&child), PidfdFlags::empty())?;
    let in_time = readiness::wait(&exit, PollFlags::IN, timeout)?;
    if !in_time {
        child.kill()?;
    }
    let status = child.wait()?;
    ensure!(in_time, Timeout, "still running after {timeout:?}");
    let mut said = Vec::new();
    output.rewind()?;
    output.take(1024).read_to_end(&mut said)?;
    ensure!(status.success(), Failed, "{status}: {}", String::from_utf8_lossy(&said).trim());
    Ok(())
}
