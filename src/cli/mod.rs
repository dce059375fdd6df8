//! Arguments and printing.

pub mod connect;
mod doctor;
mod image;
mod inspect;
mod login;
mod print;
mod pull;
mod reset;
mod verbs;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{Args, CommandFactory, Parser, Subcommand};

use crate::daemon::{self, Paths};
use crate::error::Result;

/// Runs Kubernetes pods: as a kubelet's CRI runtime, or from YAML on this machine.
#[derive(Parser)]
#[command(name = "hull", version)]
pub struct Cli {
    #[command(flatten)]
    places: Places,
    #[command(subcommand)]
    command: Command,
}

#[derive(Args)]
#[command(next_help_heading = "Daemon")]
struct Places {
    /// The settings file [default: /etc/hull/config.toml, if it exists]
    #[arg(long, global = true, env = "HULL_CONFIG", value_name = "FILE")]
    config: Option<PathBuf>,
    /// The folder for images, records and other durable data
    #[arg(long, global = true, env = "HULL_ROOT", value_name = "FOLDER", default_value = "/var/lib/hull")]
    root: PathBuf,
    /// The folder for sockets and runtime files
    #[arg(long, global = true, env = "HULL_RUN_DIR", value_name = "FOLDER", default_value = "/run/hull")]
    run_dir: PathBuf,
}

#[derive(Subcommand)]
enum Command {
    /// Run the daemon. Pods keep running when it stops
    Serve {
        /// Leave after the last client; `hull run` and `hull image` start such a daemon
        #[arg(long, hide = true)]
        on_demand: bool,
    },
    #[command(flatten)]
    Standalone(verbs::Verb),
    /// Pull, import, list and remove images
    #[command(subcommand)]
    Image(image::Command),
    /// Show what a pod is made of: its processes, namespaces, budget and mounts
    Inspect(inspect::Inspect),
    /// Check this machine, and say how to mend what is wrong
    Doctor,
    /// Print the settings, with every default filled in
    Config,
    /// End the daemon, and remove all that hull made: pods, objects, images and its network
    Reset(reset::Reset),
    /// Print a shell's completions for hull
    Completion { shell: clap_complete::Shell },
    /// Write the manual pages into a folder
    #[command(hide = true)]
    Manual { folder: PathBuf },
}

/// Runs the command line, and reports any error on standard error.
pub fn main() -> ExitCode {
    let Cli { places, command } = match Cli::try_parse() {
        Ok(cli) => cli,
        // As for kubectl, a mistake in the arguments exits with 1.
        Err(message) => return ExitCode::from(u8::from(message.print().is_err() || message.use_stderr())),
    };
    let paths = Paths { config: places.config, root: places.root, run: places.run_dir };
    run(command, &paths).unwrap_or_else(|error| {
        eprintln!("error: {}", print::inert(&error.to_string()));
        ExitCode::FAILURE
    })
}

fn run(command: Command, paths: &Paths) -> Result<ExitCode> {
    let client = tokio::runtime::Builder::new_current_thread;
    match command {
        Command::Standalone(verb) => return block_on(client(), verb.run(paths)),
        Command::Doctor => return block_on(client(), doctor::run(paths)),
        Command::Serve { on_demand } => {
            tracing_subscriber::fmt().with_writer(std::io::stderr).with_target(false).init();
            block_on(daemon::async_runtime(), daemon::serve(paths, on_demand))?
        }
        Command::Image(command) => {
            block_on(client(), async { image::run(command, connect::on_demand(paths).await?).await })?
        }
        Command::Inspect(inspect) => block_on(client(), async { inspect.run(connect::running(paths).await?).await })?,
        Command::Config => print::out(toml::to_string(&daemon::Config::load(paths.config.as_deref())?)?)?,
        Command::Reset(reset) => reset.run(paths)?,
        Command::Completion { shell } => {
            let mut script = Vec::new();
            clap_complete::generate(shell, &mut Cli::command(), "hull", &mut script);
            print::out(script)?
        }
        Command::Manual { folder } => clap_mangen::generate_to(Cli::command(), folder)?,
    }
    Ok(ExitCode::SUCCESS)
}

fn block_on<T>(mut builder: tokio::runtime::Builder, work: impl Future<Output = Result<T>>) -> Result<T> {
    let runtime = builder.enable_all().build()?;
    let outcome = runtime.block_on(work);
    // Work that is still under way has been recorded, and must not hold up the exit.
    runtime.shutdown_background();
    outcome
}
