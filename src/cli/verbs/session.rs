//! `hull exec` and `hull attach`.

use std::io::{self, IsTerminal, Read, Write};
use std::process::ExitCode;

use clap::Args;
use futures_util::TryStreamExt;
use rustix::termios::{self, OptionalActions, Termios};
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::mpsc;
use tokio_stream::wrappers::ReceiverStream;

use super::client::{Client, container_name, messages};
use super::targets::Namespace;
use crate::bail;
use crate::cli::print;
use crate::error::Result;
use crate::proto::hull::control::v1::{self as api, session_input::Input};
use crate::standalone::object::{Json, containers};

#[derive(Args)]
pub struct Attach {
    /// A pod, or TYPE/NAME for one of a workload's pods
    pod: String,
    #[command(flatten)]
    namespace: Namespace,
    /// The container [default: the first]
    #[arg(short, long)]
    container: Option<String>,
    /// Pass standard input on
    #[arg(short = 'i', long)]
    stdin: bool,
    /// Use a terminal
    #[arg(short, long)]
    tty: bool,
    /// Print only the container's output
    #[arg(short, long)]
    quiet: bool,
}

#[derive(Args)]
pub struct Exec {
    #[command(flatten)]
    target: Attach,
    /// The program and its arguments, after --
    #[arg(last = true, required = true)]
    command: Vec<String>,
}

impl Exec {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        let code = self.target.converse(client, self.command).await?;
        if code != 0 {
            eprintln!("command terminated with exit code {code}");
        }
        Ok(ExitCode::from(code as u8))
    }
}

/// Gives the terminal its settings back when dropped.
struct RawMode(Termios);

impl RawMode {
    fn enter() -> Result<Self> {
        let before = termios::tcgetattr(io::stdin())?;
        let mut raw = before.clone();
        raw.make_raw();
        termios::tcsetattr(io::stdin(), OptionalActions::Now, &raw)?;
        Ok(Self(before))
    }
}

impl Drop for RawMode {
    fn drop(&mut self) {
        let _ = termios::tcsetattr(io::stdin(), OptionalActions::Now, &self.0);
    }
}

type Inputs = mpsc::Sender<api::SessionInput>;

fn message(input: Input) -> api::SessionInput {
    api::SessionInput { input: Some(input) }
}

impl Attach {
    pub async fn run(self, client: &Client) -> Result<ExitCode> {
        self.converse(client, Vec::new()).await.map(|_| ExitCode::SUCCESS)
    }

    async fn converse(&self, client: &Client, command: Vec<String>) -> Result<i32> {
        let (_, pod) = client.pod(self.namespace.name(), &self.pod).await?;
        let name = container_name(&pod, self.container.as_deref(), self.quiet);
        let (mut stdin, mut tty) = (self.stdin, self.tty && self.stdin && io::stdin().is_terminal());
        let is_raw = tty;
        // A container's own process has the streams that its spec gave it.
        if let Some(spec) =
            containers(&pod["spec"]).find(|spec| spec["name"] == *name.container).filter(|_| command.is_empty())
        {
            (stdin, tty) = (stdin && spec["stdin"].flag(), spec["tty"].flag());
        }
        if self.tty && self.stdin && !(tty && is_raw) && !self.quiet {
            eprintln!("Unable to use a TTY - the input is not a terminal, or the container has none");
        }
        let (inputs, receiver) = mpsc::channel(4);
        inputs.send(message(Input::Start(api::SessionStart { name: Some(name), command, stdin, tty }))).await?;
        if tty {
            follow_size(inputs.clone())?;
        }
        let mut outputs = messages(client.api().await?.session(ReceiverStream::new(receiver)).await)?;
        let _raw = (tty && is_raw).then(RawMode::enter).transpose()?;
        if stdin {
            let inputs = inputs.clone();
            std::thread::spawn(move || pass_input(&inputs));
        }
        while let Some(output) = outputs.try_next().await? {
            match output.exit_code {
                Some(code) => return Ok(code),
                None if output.is_stderr => io::stderr().write_all(&output.data)?,
                None => print::out(output.data)?,
            }
        }
        bail!(Failed, "the daemon hung up")
    }
}

fn pass_input(inputs: &Inputs) {
    let mut buffer = vec![0; 64 << 10];
    while let Ok(length @ 1..) = io::stdin().read(&mut buffer)
        && inputs.blocking_send(message(Input::Data(buffer[..length].into()))).is_ok()
    {}
    let _ = inputs.blocking_send(message(Input::EndOfInput(true)));
}

fn follow_size(inputs: Inputs) -> Result<()> {
    let mut resized = signal(SignalKind::window_change())?;
    tokio::spawn(async move {
        while let Ok(size) = termios::tcgetwinsize(io::stdin()) {
            let size = api::TerminalSize { width: size.ws_col.into(), height: size.ws_row.into() };
            if inputs.send(message(Input::Resize(size))).await.is_err() || resized.recv().await.is_none() {
                break;
            }
        }
    });
    Ok(())
}
