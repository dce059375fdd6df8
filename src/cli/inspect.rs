//! `hull inspect`: what a pod is made of, as a tree.

use std::collections::BTreeMap;
use std::fs;

use clap::Args;
use indicatif::BinaryBytes;
use serde_json::Value;
use tonic::transport::Channel;

use super::print::{inert, line};
use crate::error::Result;
use crate::linux::cgroup::{Cgroup, layout};
use crate::proto::v1::{self, runtime_service_client::RuntimeServiceClient};
use crate::{ensure, error};

const NAMESPACES: [&str; 7] = ["net", "ipc", "uts", "pid", "user", "mnt", "cgroup"];
/// cgroup v1 spells "no limit" as a huge number.
const UNLIMITED: u64 = 1 << 62;

type Client = RuntimeServiceClient<Channel>;

#[derive(Args)]
pub struct Inspect {
    /// A pod's name, or the start of its sandbox's id. It may be a kubelet's
    pod: String,
    /// Needed only if several namespaces have a pod of that name
    #[arg(long, short)]
    namespace: Option<String>,
}

struct Branch(String, Vec<Branch>);

fn leaf(text: String) -> Branch {
    Branch(text, Vec::new())
}

impl Branch {
    fn print(&self, first: &str, rest: &str) -> Result<()> {
        line(format_args!("{first}{}", inert(&self.0).replace('\n', " ")))?;
        self.1.iter().enumerate().try_for_each(|(index, branch)| {
            let (joint, stem) = if index + 1 == self.1.len() { ("└─ ", "   ") } else { ("├─ ", "│  ") };
            branch.print(&format!("{rest}{joint}"), &format!("{rest}{stem}"))
        })
    }
}

impl Inspect {
    pub async fn run(self, daemon: Channel) -> Result<()> {
        let client = &mut RuntimeServiceClient::new(daemon).max_decoding_message_size(usize::MAX);
        let id = self.find(client).await?;
        let answer = client
            .pod_sandbox_status(v1::PodSandboxStatusRequest { pod_sandbox_id: id.clone(), verbose: true })
            .await?
            .into_inner();
        let (details, status) = (details(&answer.info)?, answer.status.unwrap_or_default());
        let stats = client.pod_sandbox_stats(v1::SandboxId { pod_sandbox_id: id.clone() }).await.ok();
        let stats = stats.and_then(|answer| answer.into_inner().stats?.linux).unwrap_or_default();

        let (pause, cgroup) = (details["pid"].as_i64().unwrap_or(0), details["cgroup"].as_str().unwrap_or_default());
        let limits =
            vec![leaf(format!("budget: {}", budget(&Cgroup::parse(cgroup)?))), leaf(usage(&stats.cpu, &stats.memory))];
        let mut branches = vec![Branch(format!("cgroup {cgroup}"), limits)];
        branches.extend(details["shimPid"].as_i64().filter(|pid| *pid > 0).map(|pid| leaf(format!("shim, pid {pid}"))));
        branches.extend((pause > 0).then(|| Branch(format!("pause, pid {pause}"), namespaces(pause, None))));
        let filter = Some(v1::ContainerFilter { pod_sandbox_id: id.clone(), ..Default::default() });
        let mut containers =
            client.list_containers(v1::ListContainersRequest { filter }).await?.into_inner().containers;
        containers.sort_by_key(|container| container.created_at);
        for listed in containers {
            branches.push(container(client, listed.id, pause, &stats).await?);
        }

        let state = if status.state() == v1::PodSandboxState::SandboxReady { "ready" } else { "not ready" };
        let address = status.network.map(|network| network.ip).filter(|ip| !ip.is_empty()).map(|ip| format!(", {ip}"));
        let v1::PodSandboxMetadata { namespace, name, .. } = status.metadata.unwrap_or_default();
        Branch(format!("pod {namespace}/{name}, {id:.13}, {state}{}", address.unwrap_or_default()), branches)
            .print("", "")
    }

    /// The id of the pod's newest sandbox.
    async fn find(&self, client: &mut Client) -> Result<String> {
        let all = client.list_pod_sandbox(v1::ListPodSandboxRequest::default()).await?.into_inner().items;
        let all = all.into_iter().map(|sandbox| (sandbox.metadata.unwrap_or_default(), sandbox.created_at, sandbox.id));
        let all = all.filter(|(pod, ..)| self.namespace.as_ref().is_none_or(|namespace| *namespace == pod.namespace));
        let (named, others): (Vec<_>, Vec<_>) = all.partition(|(pod, ..)| pod.name == self.pod);
        let found = if named.is_empty() {
            others.into_iter().filter(|(.., id)| id.starts_with(&self.pod)).collect()
        } else {
            named
        };
        let is_one_pod = found
            .windows(2)
            .all(|pair| (&pair[0].0.namespace, &pair[0].0.name) == (&pair[1].0.namespace, &pair[1].0.name));
        ensure!(is_one_pod, Invalid, "{:?} fits more than one pod; add --namespace, or give more of the id", self.pod);
        let newest = found.into_iter().max_by_key(|(_, created_at, _)| *created_at);
        newest
            .map(|(.., id)| id)
            .ok_or_else(|| error!(NotFound, "no pod {:?}; `hull get pods -A` and `crictl pods` list them", self.pod))
    }
}

fn details(info: &BTreeMap<String, String>) -> Result<Value> {
    Ok(serde_json::from_str(info.get("info").map_or("{}", String::as_str))?)
}

async fn container(
    client: &mut Client,
    container_id: String,
    pause: i64,
    stats: &v1::LinuxPodSandboxStats,
) -> Result<Branch> {
    let answer =
        client.container_status(v1::ContainerStatusRequest { container_id, verbose: true }).await?.into_inner();
    let (pid, status) = (details(&answer.info)?["pid"].as_i64().unwrap_or(0), answer.status.unwrap_or_default());
    let mut branches = vec![leaf(format!("image: {}", status.image.as_ref().map_or("", |image| &image.image)))];
    let state = match status.state() {
        v1::ContainerState::ContainerRunning => {
            branches.extend(namespaces(pid, Some(pause)));
            let own =
                stats.containers.iter().find(|stats| stats.attributes.as_ref().is_some_and(|of| of.id == status.id));
            branches.extend(own.map(|stats| leaf(usage(&stats.cpu, &stats.memory))));
            format!("pid {pid}")
        }
        v1::ContainerState::ContainerExited => format!("exited with {} ({})", status.exit_code, status.reason),
        _ => "not started".into(),
    };
    branches.extend(status.mounts.iter().map(|mount| {
        let source = mount.image.as_ref().map_or(&mount.host_path, |image| &image.image);
        leaf(format!(
            "mount: {} from {source}{}",
            mount.container_path,
            if mount.readonly { ", read-only" } else { "" }
        ))
    }));
    Ok(Branch(format!("container {}, {:.13}, {state}", status.metadata.unwrap_or_default().name, status.id), branches))
}

/// Asks the kernel, rather than repeating what was requested.
fn namespaces(pid: i64, pause: Option<i64>) -> Vec<Branch> {
    let identity = |pid: i64, kind: &str| fs::read_link(format!("/proc/{pid}/ns/{kind}")).ok();
    let mut groups: BTreeMap<&str, Vec<&str>> = BTreeMap::new();
    for kind in NAMESPACES {
        let Some(own) = identity(pid, kind) else { continue };
        let shares = |other: i64| identity(other, kind).as_ref() == Some(&own);
        let whose = if shares(1) {
            "the host's"
        } else if pause.is_some_and(shares) {
            "pause's"
        } else {
            "its own"
        };
        groups.entry(whose).or_default().push(kind);
    }
    groups.into_iter().map(|(whose, kinds)| leaf(format!("namespaces, {whose}: {}", kinds.join(" ")))).collect()
}

fn budget(cgroup: &Cgroup) -> String {
    let numbers = |files: &[&str]| -> Vec<u64> {
        let texts = layout().all().flat_map(|hierarchy| files.iter().map(|file| cgroup.folder(hierarchy).join(file)));
        let text: String = texts.filter_map(|path| fs::read_to_string(path).ok()).collect();
        text.split_whitespace().map_while(|word| word.parse().ok()).collect()
    };
    let memory = match numbers(&["memory.max", "memory.limit_in_bytes"])[..] {
        [bytes @ ..UNLIMITED, ..] => format!("{} of memory", BinaryBytes(bytes)),
        _ => "no memory limit".into(),
    };
    match numbers(&["cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"])[..] {
        [quota, period, ..] => format!("{memory}, {} CPU", quota as f64 / period as f64),
        _ => format!("{memory}, no CPU limit"),
    }
}

fn usage(cpu: &Option<v1::CpuUsage>, memory: &Option<v1::MemoryUsage>) -> String {
    let bytes = memory.as_ref().and_then(|memory| memory.working_set_bytes).unwrap_or_default().value;
    let nanoseconds = cpu.as_ref().and_then(|cpu| cpu.usage_core_nano_seconds).unwrap_or_default().value;
    format!("use: {} of memory, {:.2} CPU seconds so far", BinaryBytes(bytes), nanoseconds as f64 / 1e9)
}
