//! Stops a daemon so that it can be started again as it was.

use std::fs::File;
use std::process::Stdio;

use hull::error;
use hull::error::Result;
use hull::linux::readiness;
use procfs::process::Process;
use rustix::process::{Pid, PidfdFlags, Signal, pidfd_open, pidfd_send_signal};
use tokio::process::Command;

/// Gives its command, with no wrapper script whose time would count against it.
pub async fn stop(pid: i32) -> Result<Command> {
    let process = Process::new(pid)?;
    let log = File::options().append(true).open(format!("/proc/{pid}/fd/2"))?;
    let mut command = Command::new(process.exe()?);
    command.args(process.cmdline()?.iter().skip(1)).env_clear().envs(process.environ()?).current_dir(process.cwd()?);
    command.stdin(Stdio::null()).stdout(log.try_clone()?).stderr(log);
    let pid = Pid::from_raw(pid).ok_or_else(|| error!(Failed, "the daemon is in another pid namespace"))?;
    let exit = readiness::watch(pidfd_open(pid, PidfdFlags::NONBLOCK)?)?;
    pidfd_send_signal(&exit, Signal::TERM)?;
    exit.readable().await?.retain_ready();
    Ok(command)
}
