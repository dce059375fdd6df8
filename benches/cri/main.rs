//! Measures CRI runtimes side by side. `lab/bench` sets some up and runs this.

mod daemon;
mod far;
mod full;
mod logs;
mod node;
mod pod;
mod pods;
mod probes;
mod pulls;
mod report;
mod runtime;
mod scale;
mod shapes;
mod streams;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::RangedU64ValueParser;
use clap::{Parser, ValueEnum};
use hull::error::{Context, Result};

use crate::report::Report;
use crate::runtime::Runtime;

/// Measures CRI runtimes in turn, round after round, so that they share whatever noise there is.
///
/// Run it as root in a throwaway node, with each runtime's docker.io mirrored to `lab/registry`.
#[derive(Parser)]
struct Options {
    /// The runtimes. The first is compared with the best of the others
    #[arg(required = true, value_name = "NAME=SOCKET")]
    runtimes: Vec<String>,
    /// What to measure [default: everything]
    #[arg(long, value_delimiter = ',')]
    rows: Vec<Rows>,
    /// A second daemon of the first runtime that uses its built-in network instead of CNI
    #[arg(long, value_name = "SOCKET")]
    built_in: Option<PathBuf>,
    /// Samples of each quick measurement. `exec` takes four times as many, and `shapes` a tenth
    #[arg(long, default_value_t = 50)]
    samples: usize,
    /// Samples of each slow one: full nodes, logs, large streams and pulls
    #[arg(long, default_value_t = 3)]
    rounds: usize,
    /// Pods on a full node
    #[arg(long, default_value_t = 110)]
    pods: usize,
    /// Pods on the larger node of the `scale` rows
    #[arg(long, default_value_t = 1000, value_parser = RangedU64ValueParser::<usize>::new().range(10..))]
    scale: usize,
    /// Time restarts too: end each daemon with SIGTERM, and run its command line again
    #[arg(long)]
    may_restart: bool,
    /// Also write every sample to this file
    #[arg(long, value_name = "FILE")]
    json: Option<PathBuf>,
    /// Cargo passes this
    #[arg(long, hide = true)]
    bench: bool,
}

impl Options {
    fn wants(&self, rows: Rows) -> bool {
        self.rows.is_empty() || self.rows.contains(&rows)
    }
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Rows {
    /// Memory with no pods
    Idle,
    /// Start and remove a pod on the host's network
    Host,
    /// The same with CNI, and with the built-in network
    Network,
    /// CPU time of a pod's whole life
    Cpu,
    /// Start a pod with 10 containers, 30 mounts, seccomp, a user namespace or 100 layers
    Shapes,
    /// ExecSync
    Exec,
    /// Exec, attach and port-forward: the first byte, and 64 MiB
    Streams,
    /// Fill the node; its memory, lists, stats and one more start; empty it
    Full,
    /// One more start on that full node, with 1,000 extra mounts
    Mounts,
    /// Probe 100 pods of that full node each second
    Probes,
    /// Restart the daemon of that full node. Needs --may-restart
    Restart,
    /// The first runtime's costs for each pod, with 100 and with 1,000 on the host's network
    Scale,
    Logs,
    LogsShort,
    LogsLong,
    LogsTty,
    Pull,
    PullOneLayer,
    PullManyLayers,
    PullTinyFiles,
    PullZstd,
    /// Through a link with 50 ms of delay
    PullFar,
    /// The first runtime's peak memory over a 5 GB layer
    PullGiant,
}

fn main() -> ExitCode {
    let options = Options::parse();
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().expect("start the async runtime");
    let mut report = Report::default();
    let outcome = runtime.block_on(measure(&options, &mut report));
    print!("{}", report.table());
    let saved = options.json.map_or(Ok(()), |path| report.save(&path));
    outcome
        .and(saved)
        .inspect_err(|error| eprintln!("bench: {error}"))
        .map_or(ExitCode::FAILURE, |()| ExitCode::SUCCESS)
}

async fn measure(options: &Options, report: &mut Report) -> Result<()> {
    let mut all = Vec::new();
    for argument in &options.runtimes {
        let (name, socket) = argument.split_once('=').unwrap_or((argument, argument));
        all.push(Runtime::connect(name, socket.as_ref()).await.context(|| name)?);
        report.add_runtime(name);
    }
    let Options { samples, rounds, .. } = *options;
    let mut has_filled = false;
    for rows in Rows::value_variants().iter().filter(|rows| options.wants(**rows)) {
        let name = rows.to_possible_value().map(|value| value.get_name().to_owned()).unwrap_or_default();
        eprintln!("measuring {name}");
        match rows {
            Rows::Idle => pods::idle(&all, report),
            Rows::Host => pods::on_host_network(&all, samples, report).await,
            Rows::Network => pods::on_pod_network(&all, options.built_in.as_deref(), samples, report).await,
            Rows::Cpu => pods::cpu(&all, rounds, report).await,
            Rows::Shapes => shapes::measure(&all, samples.div_ceil(10), report).await,
            Rows::Exec => probes::one_at_a_time(&all, samples * 4, report).await,
            Rows::Streams => streams::measure(&all, samples, rounds, report).await,
            Rows::Full | Rows::Mounts | Rows::Probes | Rows::Restart => {
                match std::mem::replace(&mut has_filled, true) {
                    false => full::measure(&all, options, report).await,
                    true => Ok(()),
                }
            }
            Rows::Scale => scale::measure(&all[0], options, report).await,
            Rows::Logs => logs::measure(&all, logs::USUAL, rounds, report).await,
            Rows::LogsShort => logs::measure(&all, logs::SHORT, rounds, report).await,
            Rows::LogsLong => logs::measure(&all, logs::LONG, rounds, report).await,
            Rows::LogsTty => logs::measure(&all, logs::TTY, rounds, report).await,
            Rows::Pull => pulls::timed(&all, "large", rounds, report).await,
            Rows::PullOneLayer => pulls::timed(&all, "one-layer", rounds, report).await,
            Rows::PullManyLayers => pulls::timed(&all, "many-layers", rounds, report).await,
            Rows::PullTinyFiles => pulls::timed(&all, "tiny-files", rounds, report).await,
            Rows::PullZstd => pulls::timed(&all, "zstd", rounds, report).await,
            Rows::PullFar => pulls::far(&all, rounds, report).await,
            Rows::PullGiant => pulls::giant(&all[0], report).await,
        }
        .context(|| name)?;
    }
    Ok(())
}
