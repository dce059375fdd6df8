//! The standalone verbs. Their flags and output are kubectl's.

mod apply;
mod client;
mod create;
mod delete;
mod describe;
mod edit;
mod format;
mod get;
mod input;
mod jsonpath;
mod lines;
mod logs;
mod port_forward;
mod rollout;
mod run;
mod session;
mod targets;
mod top;
mod wait;

use std::process::ExitCode;

use clap::Subcommand;

use self::client::Client;
use crate::daemon::Paths;
use crate::error::Result;

#[derive(Subcommand)]
pub enum Verb {
    /// Run manifests in the foreground, with no daemon needed, and remove them afterwards
    Run(run::Run),
    /// Create or update the objects in manifests
    Apply(apply::Apply),
    /// Create a namespace, a ConfigMap, a Secret, or the objects in manifests
    Create(create::Create),
    /// List objects
    Get(get::Get),
    /// Show objects in detail, with their events
    Describe(describe::Describe),
    /// Print a container's output
    Logs(logs::Logs),
    /// Run a command in a container
    Exec(session::Exec),
    /// Connect to a container's own process
    Attach(session::Attach),
    /// Forward local ports to a pod
    PortForward(port_forward::PortForward),
    /// Wait for a condition on objects
    Wait(wait::Wait),
    /// Show the CPU and memory that pods use
    Top(top::Top),
    /// Change the labels of objects
    Label(edit::Label),
    /// Set the number of replicas
    Scale(edit::Scale),
    /// Follow, pause, restart or undo a rollout
    #[command(subcommand)]
    Rollout(rollout::Rollout),
    /// Delete objects
    Delete(delete::Delete),
}

impl Verb {
    pub async fn run(self, paths: &Paths) -> Result<ExitCode> {
        let client = &Client::new(paths);
        let done = match self {
            Self::Run(verb) => return verb.run(paths).await,
            Self::Exec(verb) => return verb.run(client).await,
            Self::Attach(verb) => return verb.run(client).await,
            Self::Apply(verb) => verb.run(client).await,
            Self::Create(verb) => verb.run(client).await,
            Self::Get(verb) => verb.run(client).await,
            Self::Describe(verb) => verb.run(client).await,
            Self::Logs(verb) => verb.run(client).await,
            Self::PortForward(verb) => verb.run(client).await,
            Self::Wait(verb) => verb.run(client).await,
            Self::Top(verb) => verb.run(client).await,
            Self::Label(verb) => verb.run(client).await,
            Self::Scale(verb) => verb.run(client).await,
            Self::Rollout(verb) => verb.run(client).await,
            Self::Delete(verb) => verb.run(client).await,
        };
        done.map(|()| ExitCode::SUCCESS)
    }
}
