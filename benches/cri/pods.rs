//! The measurements that run pods.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::time::{Duration, Instant};

use hull::ensure;
use hull::error::Result;
use hull::proto::v1::{self, NamespaceMode};
use tokio::time::sleep;

use crate::node;
use crate::pod::{PATIENCE, Pod, WORKLOAD};
use crate::report::Report;
use crate::runtime::Runtime;

/// Lets one runtime's after-work end before the next one's turn.
const PAUSE: Duration = Duration::from_millis(30);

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
    let mut pod = Pod::prepare(runtime, network)?;
    sleep(PAUSE).await;
    let start = pod.start().await?;
    sleep(PAUSE).await;
    Ok((start, pod.remove().await?))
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
pub fn turns(all: &[Runtime], count: usize) -> impl Iterator<Item = &Runtime> {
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

pub async fn exec(all: &[Runtime], samples: usize, report: &mut Report) -> Result<()> {
    let mut pods = std::collections::HashMap::new();
    for runtime in all {
        pods.entry(&runtime.name).or_insert(Pod::prepare(runtime, NamespaceMode::Node)?).start().await?;
    }
    for runtime in turns(all, samples) {
        let container_id = pods[&runtime.name].container_id.clone();
        let request = v1::ExecSyncRequest { container_id, cmd: vec!["echo".into(), "probed".into()], timeout: 10 };
        sleep(PAUSE / 6).await;
        let began = Instant::now();
        let answer = runtime.cri().exec_sync(request).await?.into_inner();
        report.time("ExecSync", &runtime.name, began.elapsed());
        ensure!(answer.stdout == b"probed\n", Failed, "{}: the probe gave {answer:?}", runtime.name);
    }
    for pod in pods.values() {
        pod.remove().await?;
    }
    Ok(())
}

pub async fn logs(all: &[Runtime], rounds: usize, report: &mut Report) -> Result<()> {
    const LINES: usize = 2_000_000;
    const REPEATS: usize = 20;
    for runtime in turns(all, rounds) {
        let script = format!("for i in $(seq {REPEATS}); do cat $TOKEN/lines; done; echo finished");
        let mut pod = Pod::prepare(runtime, NamespaceMode::Node)?.running(&script);
        fs::write(pod.folder.join("token/lines"), format!("{:x<99}\n", "").repeat(LINES / REPEATS))?;
        rustix::fs::sync();
        let began = pod.launch().await?;
        while !pod.log_ends_with("finished\n") {
            ensure!(began.elapsed() < PATIENCE, Timeout, "{}: the log never ended", runtime.name);
            sleep(Duration::from_millis(2)).await;
        }
        report.time("Log 2 million 100-byte lines", &runtime.name, began.elapsed());
        let is_whole = |record: &String| record.contains(" stdout F ");
        let lines = BufReader::new(File::open(pod.log())?).lines().map_while(Result::ok).filter(is_whole).count();
        ensure!(lines == LINES + 1, Failed, "{}: the log has {lines} lines", runtime.name);
        pod.remove().await?;
    }
    Ok(())
}
