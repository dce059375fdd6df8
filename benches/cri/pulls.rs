//! The measurements that pull images.

use std::time::{Duration, Instant};

use hull::error::Result;
use tokio::time::sleep;

use crate::pods::turns;
use crate::report::Report;
use crate::runtime::Runtime;
use crate::{far, node};

pub fn reference(image: &str) -> String {
    format!("docker.io/bench/{image}:latest")
}

pub async fn timed(all: &[Runtime], image: &str, rounds: usize, report: &mut Report) -> Result<()> {
    timed_as(&format!("Pull bench/{image}, then sync"), all, &reference(image), rounds, report).await
}

async fn timed_as(title: &str, all: &[Runtime], image: &str, rounds: usize, report: &mut Report) -> Result<()> {
    // Not counted: it brings the registry's files into memory.
    pull_and_remove(&all[0], image).await?;
    for runtime in turns(all, rounds) {
        report.time(title, &runtime.name, pull_and_remove(runtime, image).await?);
    }
    Ok(())
}

/// The time until the image is on the disk, whether or not the runtime waits for that itself.
async fn pull_and_remove(runtime: &Runtime, image: &str) -> Result<Duration> {
    node::settle().await?;
    rustix::fs::sync();
    let began = Instant::now();
    runtime.pull(image).await?;
    rustix::fs::sync();
    let time = began.elapsed();
    runtime.remove_image(image).await?;
    Ok(time)
}

pub async fn far(all: &[Runtime], rounds: usize, report: &mut Report) -> Result<()> {
    far::serve().await?;
    for name in ["large", "many-layers"] {
        let title = format!("Pull bench/{name} with 50 ms of delay, then sync");
        timed_as(&title, all, &format!("{}/bench/{name}:latest", far::HOST), rounds, report).await?;
    }
    Ok(())
}

pub async fn giant(runtime: &Runtime, report: &mut Report) -> Result<()> {
    let image = reference("giant");
    let mut pull = std::pin::pin!(pull_and_remove(runtime, &image));
    let mut peak = 0;
    let time = loop {
        tokio::select! {
            time = &mut pull => break time?,
            () = sleep(Duration::from_millis(10)) => peak = peak.max(node::resident_bytes(runtime.pid())?),
        }
    };
    report.time("Pull one 5 GB layer, then sync", &runtime.name, time);
    report.memory("The daemon's peak RSS meanwhile", &runtime.name, peak);
    Ok(())
}
