//! Exec probes, as a kubelet sends them.

use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use hull::ensure;
use hull::error::{Context, Result};
use hull::proto::v1;
use tokio::time::{sleep, sleep_until};

use crate::node;
use crate::pod::Pod;
use crate::pods::{PAUSE, turns};
use crate::report::Report;
use crate::runtime::Runtime;

const PERIOD: Duration = Duration::from_secs(1);
const PERIODS: u32 = 3;

async fn probe(pod: &Pod<'_>) -> Result<Duration> {
    let (container_id, name) = (pod.container_id(), &pod.runtime.name);
    let request = v1::ExecSyncRequest { container_id, cmd: vec!["echo".into(), "probed".into()], timeout: 60 };
    let began = Instant::now();
    let answer = pod.runtime.cri().exec_sync(request).await.context(|| name)?.into_inner();
    ensure!(answer.stdout == b"probed\n", Failed, "{name}: the probe gave {answer:?}");
    Ok(began.elapsed())
}

pub async fn one_at_a_time(all: &[Runtime], samples: usize, report: &mut Report) -> Result<()> {
    let mut pods = Vec::new();
    for runtime in all {
        pods.push(Pod::prepare(runtime, v1::NamespaceMode::Node)?.started().await?);
    }
    for pod in turns(&pods, samples) {
        sleep(PAUSE / 6).await;
        report.time("ExecSync", &pod.runtime.name, probe(pod).await?);
    }
    for pod in pods {
        pod.remove().await?;
    }
    Ok(())
}

/// The pods' turns are spread over the period. A pod has one probe at a time, so a slow runtime falls behind.
pub async fn each_second(runtime: &Runtime, pods: &[Pod<'_>], report: &mut Report) -> Result<()> {
    node::settle().await?;
    let (count, cpu, began) = (pods.len() as u32, node::process_cpu()?, Instant::now());
    let workers = pods.iter().zip(0..).map(async |(pod, place)| -> Result<_> {
        let mut times = Vec::new();
        for period in 0..PERIODS {
            sleep_until((began + PERIOD * period + PERIOD * place / count).into()).await;
            times.push(probe(pod).await?);
        }
        Ok(times)
    });
    for time in try_join_all(workers).await?.concat() {
        report.time(&format!("ExecSync, {count} pods probed each second"), &runtime.name, time);
    }
    node::settle().await?;
    report.time(
        &format!("The node's CPU for {count} such probes"),
        &runtime.name,
        (node::process_cpu()? - cpu) / PERIODS,
    );
    Ok(())
}
