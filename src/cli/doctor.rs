//! `hull doctor`: what on this machine would stop hull, and how to mend it. It changes nothing.

use std::fs;
use std::path::Path;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::Value;

use super::connect;
use super::print::{Table, out, row};
use crate::daemon::machine::{self, OLDEST_KERNEL};
use crate::daemon::{Config, Paths};
use crate::error::Result;
use crate::linux::cgroup::layout;
use crate::network;
use crate::proto::v1::{self, runtime_service_client::RuntimeServiceClient};

const OLDEST_TESTED_KERNEL: (u32, u32) = (6, 1);
const PATIENCE: Duration = Duration::from_secs(5);
/// The first that names an endpoint decides: flags beat configuration files.
const KUBELET_FLAGS: [&str; 2] = ["/etc/default/kubelet", "/var/lib/kubelet/kubeadm-flags.env"];
const KUBELET_CONFIGS: [&str; 2] = ["/var/lib/kubelet/instance-config.yaml", "/var/lib/kubelet/config.yaml"];
const CRICTL_CONFIG: &str = "/etc/crictl.yaml";

enum Finding {
    Fine(String),
    /// Some use of hull is affected. The second text is the remedy.
    Warning(String, String),
    /// No pod can run.
    Problem(String, String),
}

use Finding::{Fine, Problem, Warning};

pub async fn run(paths: &Paths) -> Result<ExitCode> {
    let findings = [
        ("user", user()),
        ("kernel", kernel(&machine::kernel_release())),
        ("cgroups", cgroups()),
        ("overlayfs", overlayfs(&paths.root)),
        ("nftables", nftables()),
        ("settings", settings(paths)),
        ("daemon", daemon(paths).await),
        ("network", network(paths).await),
        ("kubelet", kubelet(paths)),
        ("crictl", crictl(paths)),
    ];
    let rows = findings.iter().flat_map(|(name, finding)| match finding {
        Fine(text) => vec![row(["ok", name, text])],
        Warning(text, remedy) => vec![row(["warning", name, text]), row(["", "", &format!("→ {remedy}")])],
        Problem(text, remedy) => vec![row(["problem", name, text]), row(["", "", &format!("→ {remedy}")])],
    });
    out(Table::default().render(rows))?;
    Ok(u8::from(findings.iter().any(|(_, finding)| matches!(finding, Problem(..)))).into())
}

fn user() -> Finding {
    match rustix::process::geteuid().is_root() {
        true => Fine("root".into()),
        false => Problem("not root, so the checks below may be wrong".into(), "run it with sudo".into()),
    }
}

fn kernel(release: &str) -> Finding {
    let version = machine::kernel_version(release);
    let remedy = format!("upgrade to Linux {}.{} or later", OLDEST_TESTED_KERNEL.0, OLDEST_TESTED_KERNEL.1);
    if version < OLDEST_KERNEL {
        Problem(format!("{release} lacks mount calls that hull needs"), remedy)
    } else if version < OLDEST_TESTED_KERNEL {
        Warning(format!("{release} is older than any that hull is tested on"), remedy)
    } else {
        Fine(release.into())
    }
}

fn cgroups() -> Finding {
    let layout = layout();
    let on_v2 =
        layout.v2().and_then(|root| fs::read_to_string(root.mount.join("cgroup.controllers")).ok()).unwrap_or_default();
    let has = |name: &&str| {
        on_v2.split_whitespace().any(|found| found == *name) || layout.v1.iter().any(|hierarchy| hierarchy.has(name))
    };
    let missing: Vec<_> = ["cpu", "memory", "pids"].into_iter().filter(|name| !has(name)).collect();
    match missing.is_empty() {
        true => Fine(if layout.is_v2() { "v2" } else { "v1" }.into()),
        false => Problem(
            format!("no controller for {}", missing.join(", ")),
            "mount /sys/fs/cgroup, and take any cgroup_disable= off the kernel's command line".into(),
        ),
    }
}

fn overlayfs(root: &Path) -> Finding {
    if let Some(problem) = machine::unfit_filesystem(root) {
        return Problem(problem, machine::FILESYSTEM_REMEDY.into());
    }
    match fs::read_to_string("/proc/filesystems").unwrap_or_default().split_whitespace().any(|name| name == "overlay") {
        true => Fine(format!("usable under {}", root.display())),
        false => Warning("the module is not loaded yet".into(), "check that `modprobe overlay` works".into()),
    }
}

fn nftables() -> Finding {
    match network::firewall_program() {
        Some(path) => Fine(path.display().to_string()),
        None => Warning("no nft, which the built-in network needs".into(), "install the nftables package".into()),
    }
}

fn settings(paths: &Paths) -> Finding {
    match Config::load(paths.config.as_deref()) {
        Ok(_) => Fine("valid".into()),
        Err(error) => {
            Problem(error.to_string(), "correct the file; with an empty one, `hull config` shows every default".into())
        }
    }
}

async fn status(socket: &Path) -> Result<v1::RuntimeStatus> {
    let ask = async {
        let answer =
            RuntimeServiceClient::new(connect::channel(socket).await?).status(v1::StatusRequest::default()).await?;
        Ok(answer.into_inner().status.unwrap_or_default())
    };
    tokio::time::timeout(PATIENCE, ask).await?
}

async fn daemon(paths: &Paths) -> Finding {
    match status(&paths.socket()).await {
        Ok(_) => Fine(format!("answers on {}", paths.socket().display())),
        Err(error) => {
            Warning(error.to_string(), "`systemctl start hull` or `hull serve` starts it; `hull run` needs none".into())
        }
    }
}

async fn network(paths: &Paths) -> Finding {
    let Ok(status) = status(&paths.kubelet_socket()).await else {
        return Warning("CNI is not checked without the daemon".into(), "start it, and run this again".into());
    };
    match status.conditions.into_iter().find(|condition| !condition.status) {
        None => Fine("ready for a kubelet".into()),
        Some(condition) => Warning(
            format!("not ready for a kubelet: {}", condition.message),
            "install the cluster's CNI plugins and configuration; standalone pods need neither".into(),
        ),
    }
}

fn yaml_text(path: &str, key: &str) -> Option<String> {
    let document: Value = serde_saphyr::from_str(&fs::read_to_string(path).ok()?).ok()?;
    document[key].as_str().filter(|text| !text.is_empty()).map(str::to_owned)
}

fn endpoint_flag(path: &str) -> Option<String> {
    let text = fs::read_to_string(path).ok()?;
    let lines = text.lines().filter(|line| !line.trim_start().starts_with('#'));
    let mut words = lines.flat_map(|line| line.split([' ', '\t', '=', '"', '\''])).filter(|word| !word.is_empty());
    words.find(|word| *word == "--container-runtime-endpoint")?;
    words.next().map(str::to_owned)
}

fn leads_to(endpoint: &str, socket: &Path) -> bool {
    // `/var/run` is `/run`, and the socket need not exist yet.
    let path = endpoint.trim_start_matches("unix://");
    socket == Path::new(path)
        || path.strip_prefix("/var").is_some_and(|rest| rest.starts_with("/run/") && socket == Path::new(rest))
}

fn kubelet(paths: &Paths) -> Finding {
    let flags = KUBELET_FLAGS.iter().filter_map(|file| Some((*file, endpoint_flag(file)?)));
    let configs = KUBELET_CONFIGS.iter().filter_map(|file| Some((*file, yaml_text(file, "containerRuntimeEndpoint")?)));
    let remedy = |file| {
        format!("set the endpoint in {file} to unix://{}, and restart the kubelet", paths.kubelet_socket().display())
    };
    let [_, main] = KUBELET_CONFIGS;
    match flags.chain(configs).next() {
        Some((_, endpoint)) if leads_to(&endpoint, &paths.kubelet_socket()) => Fine(format!("uses {endpoint}")),
        Some((file, endpoint)) if leads_to(&endpoint, &paths.socket()) => {
            Warning(format!("uses {endpoint}, and would kill the pods that it did not start"), remedy(file))
        }
        Some((file, endpoint)) => Warning(format!("uses {endpoint}"), remedy(file)),
        None if Path::new(main).exists() => Warning("has no containerRuntimeEndpoint".into(), remedy(main)),
        None => Fine("none is set up in the usual places".into()),
    }
}

fn crictl(paths: &Paths) -> Finding {
    let remedy = format!("run `crictl config runtime-endpoint unix://{}`", paths.socket().display());
    match yaml_text(CRICTL_CONFIG, "runtime-endpoint") {
        Some(endpoint) if leads_to(&endpoint, &paths.socket()) => Fine(format!("uses {endpoint}")),
        Some(endpoint) => Warning(format!("uses {endpoint}, so it does not see every pod"), remedy),
        None => Fine(format!("not set up; to use it, {remedy}")),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn kernels_are_compared_by_number() {
        assert!(matches!(kernel("5.4.0-216-generic"), Problem(..)));
        assert!(matches!(kernel("5.15.0"), Warning(..)));
        assert!(matches!(kernel("6.12-rc1"), Fine(_)));
    }
}
