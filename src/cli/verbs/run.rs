//! `hull run`.

use std::collections::HashMap;
use std::io::{self, Write};
use std::path::PathBuf;
use std::process::ExitCode;

use clap::Args;
use futures_util::TryStreamExt;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_stream::wrappers::UnboundedReceiverStream;

use super::client::{control, messages};
use super::input::Files;
use super::lines::Lines;
use super::targets::Namespace;
use crate::cli::connect;
use crate::cli::print;
use crate::cli::pull::Printer;
use crate::daemon::Paths;
use crate::error::Result;
use crate::proto::hull::control::v1::{self as api, run_report::Report};
use crate::{bail, ensure};

#[derive(Args)]
pub struct Run {
    /// Manifests, folders of them, or - for standard input
    #[arg(value_name = "FILE")]
    paths: Vec<PathBuf>,
    #[command(flatten)]
    files: Files,
    #[command(flatten)]
    namespace: Namespace,
}

/// Each container's unfinished lines, for standard output and standard error.
#[derive(Default)]
struct Outputs(HashMap<String, [Lines; 2]>);

impl Run {
    pub async fn run(mut self, paths: &Paths) -> Result<ExitCode> {
        self.files.files.extend(self.paths);
        ensure!(!self.files.files.is_empty(), Invalid, "name a manifest, as in `hull run pod.yaml`");
        let (inputs, receiver) = mpsc::unbounded_channel();
        inputs.send(self.files.read(self.namespace.given)?)?;
        let mut daemon = control(connect::on_demand(paths).await?);
        let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
        let mut reports = messages(daemon.run(UnboundedReceiverStream::new(receiver)).await)?;
        let (mut outputs, mut pulls, mut words) =
            (Outputs::default(), Printer::default(), "Stopping; press Ctrl-C again to kill");
        loop {
            let report = tokio::select! {
                report = reports.try_next() => report?,
                _ = async { tokio::select! { _ = interrupt.recv() => {}, _ = terminate.recv() => {} } } => {
                    eprintln!("{}", std::mem::replace(&mut words, "Killing"));
                    // If the daemon has finished meanwhile, its last report is on the way.
                    let _ = inputs.send(api::Manifests::default());
                    continue;
                }
            };
            match report.and_then(|report| report.report) {
                Some(Report::Output(api::RunOutput { source, output })) => {
                    outputs.show(source, output.unwrap_or_default())?
                }
                Some(Report::Notice(text)) => eprintln!("{}", print::inert(&text)),
                Some(Report::Pull(pull)) => pull.layers.iter().try_for_each(|layer| pulls.show(layer))?,
                Some(Report::ExitCode(code)) => return Ok(ExitCode::from(code as u8)),
                None => bail!(Failed, "the daemon hung up"),
            }
        }
    }
}

impl Outputs {
    fn show(&mut self, source: String, output: api::Output) -> Result<()> {
        let prefix = format!("[{source}] ");
        let [stdout, stderr] = self.0.entry(source.clone()).or_default();
        match output.exit_code {
            None if output.is_stderr => Ok(io::stderr().write_all(&stderr.feed(&prefix, &output.data))?),
            None => print::out(stdout.feed(&prefix, &output.data)),
            Some(code) => {
                print::out(stdout.finish(&prefix))?;
                io::stderr().write_all(&stderr.finish(&prefix))?;
                eprintln!("{source} exited with code {code} ({})", String::from_utf8_lossy(&output.data));
                self.0.remove(&source);
                Ok(())
            }
        }
    }
}
