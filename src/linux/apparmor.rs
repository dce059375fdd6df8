//! AppArmor: whether it runs, which profiles it has, and entering one.

use std::fs;
use std::io::Write;
use std::process::{Command, Stdio};
use std::sync::LazyLock;

use super::DEFAULT_PATH;
use super::private_proc::PrivateProc;
use crate::ensure;
use crate::error::{Context, Result};

const PROFILES: &str = "/sys/kernel/security/apparmor/profiles";

pub fn enabled() -> bool {
    static ENABLED: LazyLock<bool> = LazyLock::new(|| {
        fs::read("/sys/module/apparmor/parameters/enabled").is_ok_and(|answer| answer.starts_with(b"Y"))
            && fs::exists(PROFILES).unwrap_or(false)
    });
    *ENABLED
}

pub fn is_loaded(profile: &str) -> Result<bool> {
    let listing = fs::read_to_string(PROFILES).context(|| format!("read {PROFILES}"))?;
    Ok(listing.lines().any(|line| line.rsplit_once(" (").is_some_and(|(name, _mode)| name == profile)))
}

/// Compiles a profile's text into the kernel.
pub fn load(text: &str) -> Result<()> {
    let mut parser = Command::new("apparmor_parser")
        .args(["--replace", "--skip-cache"])
        .env("PATH", DEFAULT_PATH)
        .stdin(Stdio::piped())
        .stderr(Stdio::piped())
        .spawn()
        .context(|| "run apparmor_parser (install the apparmor package)")?;
    let written = parser.stdin.take().map(|mut input| input.write_all(text.as_bytes()));
    let output = parser.wait_with_output()?;
    ensure!(output.status.success(), Failed, "apparmor_parser: {}", String::from_utf8_lossy(&output.stderr).trim());
    Ok(written.transpose().map(drop)?)
}

/// Confines this process, and any that it clones, from the next `execve` on.
pub fn enter_on_exec(proc: &PrivateProc, profile: &str) -> Result<()> {
    proc.write("thread-self/attr/apparmor/exec", &format!("exec {profile}"))
        .context(|| format!("enter AppArmor profile {profile}"))
}
