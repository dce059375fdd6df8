//! The measurements on a full node. They share one filling, which takes a peer seconds.

use std::time::{Duration, Instant};

use futures_util::{StreamExt, TryStreamExt, stream};
use hull::ensure;
use hull::error::Result;
use hull::proto::v1::{self, NamespaceMode};

use crate::pod::{Pod, WORKLOAD};
use crate::pods::{life, prepare, turns, warm_up};
use crate::report::Report;
use crate::runtime::Runtime;
use crate::{Options, Rows, node, probes};

const AT_ONCE: usize = 16;
const EXTRA_MOUNTS: usize = 1000;
const PROBED: usize = 100;

pub struct FullNode<'a> {
    runtime: &'a Runtime,
    pods: Vec<Pod<'a>>,
    pub time_to_fill: Duration,
    /// The PSS of all but the workloads.
    pub memory: u64,
}

impl<'a> FullNode<'a> {
    pub async fn fill(runtime: &'a Runtime, network: NamespaceMode, count: usize) -> Result<Self> {
        let mut pods = prepare(runtime, network, count)?;
        node::settle().await?;
        let (older, began) = (node::pids()?, Instant::now());
        stream::iter(&mut pods).map(Pod::start).buffer_unordered(AT_ONCE).try_collect::<Vec<_>>().await?;
        let time_to_fill = began.elapsed();
        node::settle().await?;
        Ok(Self { runtime, pods, time_to_fill, memory: node::memory(runtime.pid(), &older, WORKLOAD)? })
    }

    pub async fn list(&self) -> Result<Duration> {
        let began = Instant::now();
        let running = self.runtime.running_pods().await?;
        ensure!(running >= self.pods.len(), Failed, "{}: the lists are incomplete", self.runtime.name);
        Ok(began.elapsed())
    }

    pub async fn stats(&self) -> Result<Duration> {
        let began = Instant::now();
        let answer = self.runtime.cri().list_container_stats(v1::ListContainerStatsRequest::default()).await?;
        let measured = answer.get_ref().stats.iter().filter(|stats| stats.cpu.is_some()).count();
        ensure!(measured >= self.pods.len(), Failed, "{}: the stats are incomplete", self.runtime.name);
        Ok(began.elapsed())
    }

    /// The time from the start of the new daemon until it lists every pod as running.
    pub async fn restart(&self) -> Result<Duration> {
        self.runtime.restart(self.pods.len()).await
    }

    pub async fn empty(self) -> Result<Duration> {
        let began = Instant::now();
        stream::iter(&self.pods).map(Pod::remove).buffer_unordered(AT_ONCE).try_collect::<Vec<_>>().await?;
        Ok(began.elapsed())
    }
}

pub async fn measure(all: &[Runtime], options: &Options, report: &mut Report) -> Result<()> {
    warm_up(all, NamespaceMode::Pod).await?;
    for runtime in turns(all, options.rounds) {
        let (name, count) = (&runtime.name, options.pods);
        let full = FullNode::fill(runtime, NamespaceMode::Pod, count).await?;
        report.time(&format!("Start {count} pods, {AT_ONCE} at a time, CNI"), name, full.time_to_fill);
        report.memory(&format!("PSS of all but the workloads, {count} pods"), name, full.memory);
        if options.wants(Rows::Full) {
            for _ in 0..50 {
                report.time(&format!("List sandboxes and containers, {count} pods"), name, full.list().await?);
            }
            for _ in 0..7 {
                report.time(&format!("ListContainerStats, {count} pods"), name, full.stats().await?);
            }
            one_more(&format!("Start a pod beside {count}, host network"), runtime, report).await?;
        }
        if options.wants(Rows::Mounts) {
            let _mounts = node::Mounts::new(EXTRA_MOUNTS)?;
            node::settle().await?;
            one_more(&format!("Start a pod beside {count} and {EXTRA_MOUNTS} more mounts"), runtime, report).await?;
        }
        if options.wants(Rows::Probes) {
            probes::each_second(runtime, &full.pods[..count.min(PROBED)], report).await?;
        }
        if options.wants(Rows::Restart) && options.may_restart {
            report.time(&format!("Restart the daemon, {count} pods"), name, full.restart().await?);
            node::settle().await?;
        }
        report.time(&format!("Remove those {count}"), name, full.empty().await?);
    }
    Ok(())
}

async fn one_more(title: &str, runtime: &Runtime, report: &mut Report) -> Result<()> {
    for _ in 0..7 {
        report.time(title, &runtime.name, life(runtime, NamespaceMode::Node).await?.0);
    }
    Ok(())
}
