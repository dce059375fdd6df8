//! Whether a pod costs more on a node with ten times as many.

use std::time::Duration;

use hull::error::Result;
use hull::proto::v1::NamespaceMode;

use crate::full::FullNode;
use crate::report::Report;
use crate::runtime::Runtime;
use crate::{Options, node, pods};

/// What was measured, its unit, and its amount for the whole node.
type Cost = (&'static str, &'static str, f64);

pub async fn measure(runtime: &Runtime, options: &Options, report: &mut Report) -> Result<()> {
    let (few, many) = (options.scale / 10, options.scale);
    let small = costs(runtime, few, options.may_restart).await?;
    let large = costs(runtime, many, options.may_restart).await?;
    for ((work, unit, small), (.., large)) in small.into_iter().zip(large) {
        let (small, large) = (small / few as f64, large / many as f64);
        report.add(&format!("{work}, for each of {few} pods"), unit, &runtime.name, small);
        report.add(&format!("{work}, for each of {many} pods"), unit, &runtime.name, large);
        report.add(&format!("{work}, {many} against {few}"), "×", &runtime.name, large / small);
    }
    Ok(())
}

async fn costs(runtime: &Runtime, count: usize, may_restart: bool) -> Result<Vec<Cost>> {
    if may_restart {
        // Memory that earlier pods freed would hide what these add.
        runtime.restart(0).await?;
    }
    pods::life(runtime, NamespaceMode::Node).await?;
    let empty = pods::idle_memory(runtime)?;
    let full = FullNode::fill(runtime, NamespaceMode::Node, count).await?;
    let time = |work, time: Duration| (work, "µs", time.as_secs_f64() * 1e6);
    let mut costs = vec![
        ("Added PSS", "KiB", full.memory.saturating_sub(empty) as f64 / 1024.0),
        time("Start", full.time_to_fill),
        time("List", median(21, || full.list()).await?),
        time("Stats", median(7, || full.stats()).await?),
    ];
    if may_restart {
        costs.push(time("Daemon restart", median(3, || full.restart()).await?));
        node::settle().await?;
    }
    costs.push(time("Removal", full.empty().await?));
    Ok(costs)
}

async fn median<F: Future<Output = Result<Duration>>>(samples: usize, sample: impl Fn() -> F) -> Result<Duration> {
    let mut times = Vec::new();
    for _ in 0..samples {
        times.push(sample().await?);
    }
    times.sort();
    Ok(times[samples / 2])
}
