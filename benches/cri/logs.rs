//! How fast a workload's output reaches its log.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::time::Duration;

use hull::ensure;
use hull::error::Result;
use hull::proto::v1::NamespaceMode;
use tokio::time::sleep;

use crate::pod::{PATIENCE, Pod};
use crate::pods::turns;
use crate::report::Report;
use crate::runtime::Runtime;

pub struct Output {
    title: &'static str,
    lines: usize,
    width: usize,
    tty: bool,
}

pub const USUAL: Output = Output { title: "Log 2 million 100-byte lines", lines: 2_000_000, width: 100, tty: false };
pub const SHORT: Output = Output { title: "Log 1 million 10-byte lines", lines: 1_000_000, width: 10, tty: false };
pub const LONG: Output = Output { title: "Log 2,000 lines of 64 KiB", lines: 2000, width: 64 << 10, tty: false };
pub const TTY: Output =
    Output { title: "Log 100,000 100-byte lines from a TTY", lines: 100_000, width: 100, tty: true };

pub async fn measure(all: &[Runtime], output: Output, rounds: usize, report: &mut Report) -> Result<()> {
    const REPEATS: usize = 20;
    /// One character, which no runtime can split between two records.
    const END: &str = "@";
    for runtime in turns(all, rounds) {
        let script = format!("for i in $(seq {REPEATS}); do cat $TOKEN/lines; done; echo {END}");
        let mut pod = Pod::prepare(runtime, NamespaceMode::Node)?.running(&script);
        pod.container().tty = output.tty;
        let line = "x".repeat(output.width - 1) + "\n";
        fs::write(pod.folder.join("token/lines"), line.repeat(output.lines / REPEATS))?;
        rustix::fs::sync();
        let began = pod.launch().await?;
        while !pod.logs_end_near(END) {
            ensure!(began.elapsed() < PATIENCE, Timeout, "{}: the log never ended", runtime.name);
            sleep(Duration::from_millis(2)).await;
        }
        report.time(output.title, &runtime.name, began.elapsed());
        pod.remove().await?;
        let is_whole = |record: &String| record.contains(" stdout F ");
        let lines = BufReader::new(File::open(pod.log())?).lines().map_while(Result::ok).filter(is_whole).count();
        ensure!(lines == output.lines + 1, Failed, "{}: the log has {lines} lines", runtime.name);
    }
    Ok(())
}
