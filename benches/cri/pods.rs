//! The measurements of a plain pod's life.

use std::path::Path;
use std::time::Duration;

use hull::error::Result;
use hull::proto::v1::NamespaceMode;
use tokio::time::sleep;

use crate::node;
use crate::pod::{Pod, WORKLOAD};
use crate::report::Report;
use crate::runtime::Runtime;

/// Lets one runtime's after-work end before the next one's turn.
pub const PAUSE: Duration = Duration::from_millis(30);

pub fn idle(all: &[Runtime], report: &mut Report) -> Result<()> {
    for runtime in all {
        report.memory("PSS with no pods", &runtime.name, idle_memory(runtime)?);
    }
    Ok(())
}

pub fn idle_memory(runtime: &Runtime) -> Result<u64> {
    node::memory(runtime.pid(), &node::pids()?, WORKLOAD)
}

/// The times to start a pod, and to stop and remove it.
pub async fn life(runtime: &Runtime, network: NamespaceMode) -> Result<(Duration, Duration)> {
    life_of(Pod::prepare(runtime, network)?).await
}

pub async fn life_of(mut pod: Pod<'_>) -> Result<(Duration, Duration)> {
    sleep(PAUSE).await;
    let start = pod.start().await;
    sleep(PAUSE).await;
    let removal = pod.remove().await;
    Ok((start?, removal?))
}

/// A runtime's first pod is not counted: it may pull a pause image or make a bridge.
pub async fn warm_up(all: &[Runtime], network: NamespaceMode) -> Result<()> {
    for runtime in all {
        life(runtime, network).await?;
    }
    Ok(())
}

fn record_life(report: &mut Report, network: &str, runtime: &Runtime, (start, removal): (Duration, Duration)) {
    report.time(&format!("Start a pod, {network}"), &runtime.name, start);
    report.time(&format!("Stop and remove it, {network}"), &runtime.name, removal);
}

/// Each runtime `count` times, in an order that lets each follow each.
pub fn turns<T>(all: &[T], count: usize) -> impl Iterator<Item = &T> {
    (0..count).flat_map(move |round| {
        let place = move |turn| if round % 2 == 0 { round / 2 + turn } else { round / 2 + all.len() - turn };
        (0..all.len()).map(move |turn| &all[place(turn) % all.len()])
    })
}

pub async fn on_host_network(all: &[Runtime], samples: usize, report: &mut Report) -> Result<()> {
    warm_up(all, NamespaceMode::Node).await?;
    for runtime in turns(all, samples) {
        record_life(report, "host network", runtime, life(runtime, NamespaceMode::Node).await?);
    }
    Ok(())
}

pub async fn on_pod_network(
    all: &[Runtime],
    built_in: Option<&Path>,
    samples: usize,
    report: &mut Report,
) -> Result<()> {
    const BUILT_IN: &str = "built-in network against the peers' CNI";
    let built_in = match built_in {
        Some(socket) => Some(Runtime::connect(&all[0].name, socket).await?),
        None => None,
    };
    warm_up(all, NamespaceMode::Pod).await?;
    warm_up(built_in.as_slice(), NamespaceMode::Pod).await?;
    for runtime in turns(all, samples) {
        let times = life(runtime, NamespaceMode::Pod).await?;
        record_life(report, "CNI", runtime, times);
        match &built_in {
            Some(other) if other.name == runtime.name => {
                record_life(report, BUILT_IN, other, life(other, NamespaceMode::Pod).await?)
            }
            Some(_) => record_life(report, BUILT_IN, runtime, times),
            None => {}
        }
    }
    Ok(())
}

/// Counts until the node is quiet again, so work put off until after a reply counts too.
pub async fn cpu(all: &[Runtime], rounds: usize, report: &mut Report) -> Result<()> {
    const BATCH: u32 = 30;
    warm_up(all, NamespaceMode::Node).await?;
    for runtime in turns(all, rounds) {
        let mut pods = prepare(runtime, NamespaceMode::Node, BATCH as usize)?;
        node::settle().await?;
        let (processes, machine) = (node::process_cpu()?, node::machine_cpu()?);
        for pod in &mut pods {
            pod.start().await?;
            pod.remove().await?;
        }
        node::settle().await?;
        report.time(
            "CPU for a pod's life, the node's processes",
            &runtime.name,
            (node::process_cpu()? - processes) / BATCH,
        );
        report.time("CPU for a pod's life, the whole machine", &runtime.name, (node::machine_cpu()? - machine) / BATCH);
    }
    Ok(())
}

pub fn prepare(runtime: &Runtime, network: NamespaceMode, count: usize) -> Result<Vec<Pod<'_>>> {
    (0..count).map(|_| Pod::prepare(runtime, network)).collect()
}
