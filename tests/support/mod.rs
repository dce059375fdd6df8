//! What the test executables share. Each uses a part of it.
#![allow(dead_code)]

mod leaks;
mod node;
mod pods;

use std::path::Path;
use std::process::{Command, Output};
use std::time::{Duration, Instant};

pub use node::{Node, on_node};
#[allow(unused_imports)]
pub use pods::{BUSYBOX, Container, ContainerSpec, Pod, PodSpec};

/// Generous, because the guest is emulated. It only bounds how long a failure takes to show.
pub const PATIENCE: Duration = Duration::from_secs(90);

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR"))
}

/// Repeats `look` until it finds something.
pub async fn eventually<T>(what: &str, mut look: impl AsyncFnMut() -> Option<T>) -> T {
    let started = Instant::now();
    loop {
        if let Some(found) = look().await {
            return found;
        }
        assert!(started.elapsed() < PATIENCE, "never happened: {what}");
        tokio::time::sleep((started.elapsed() / 8).clamp(Duration::from_millis(2), Duration::from_millis(250))).await;
    }
}

/// Repeats `holds` until it is true.
pub async fn until(what: &str, mut holds: impl AsyncFnMut() -> bool) {
    eventually(what, async || holds().await.then_some(())).await;
}

/// Runs a bash script on the node, and returns its output. It must succeed.
#[track_caller]
pub fn sh(script: &str) -> String {
    succeeded(Command::new("bash").args(["-euo", "pipefail", "-c", script]))
}

/// Runs a command, and returns its trimmed output. It must succeed.
#[track_caller]
pub fn succeeded(command: &mut Command) -> String {
    let Output { status, stdout, stderr } = command.output().unwrap_or_else(|cause| panic!("{command:?}: {cause}"));
    let stdout = String::from_utf8_lossy(&stdout);
    assert!(status.success(), "{command:?}: {status}\n{stdout}{}", String::from_utf8_lossy(&stderr));
    stdout.trim_end().into()
}

/// The message of a call that must fail with this code.
#[track_caller]
pub fn refused<T>(result: Result<T, tonic::Status>, code: tonic::Code) -> String {
    let Err(status) = result else { panic!("the call succeeded, but should fail with {code:?}") };
    assert_eq!(status.code(), code, "{}", status.message());
    status.message().into()
}

#[track_caller]
pub fn assert_contains(text: &str, part: &str) {
    assert!(text.contains(part), "{part:?} is not in {text:?}");
}

/// The size of a repeated test: the variable's value, else `usual`, or a tenth of that in the emulated guest.
pub fn setting(variable: &str, usual: usize) -> usize {
    let usual = if std::env::var_os("THROWAWAY_HOST").is_some() { usual.div_ceil(10) } else { usual };
    std::env::var(variable).map_or(usual, |value| value.parse().expect("a number"))
}
