//! `hull reset`.

use std::io::{self, IsTerminal};

use clap::Args;

use super::print::line;
use crate::daemon::{self, Paths, machine};
use crate::ensure;
use crate::error::Result;
use crate::network::Forwarding;

#[derive(Args)]
pub struct Reset {
    /// Do not ask first
    #[arg(long, short)]
    yes: bool,
    /// Also delete PersistentVolumeClaims and their data
    #[arg(long)]
    claims: bool,
}

impl Reset {
    pub fn run(self, paths: &Paths) -> Result<()> {
        machine::ensure_root()?;
        if !self.yes {
            self.ask(paths)?;
        }
        let summary = daemon::reset(paths, self.claims)?;
        if summary.ended_daemon {
            line("ended the daemon")?;
        }
        line(format_args!("removed {} and {}", counted(summary.pods, "pod"), counted(summary.images, "image")))?;
        for claim in summary.kept_claims {
            line(format_args!("kept claim {claim}; --claims deletes it"))?;
        }
        if summary.forwarding == Forwarding::LeftOn {
            line("left IP forwarding on, as a newer link may need it; `sysctl net.ipv4.ip_forward=0` turns it off")?;
        }
        Ok(())
    }

    fn ask(&self, paths: &Paths) -> Result<()> {
        ensure!(io::stdin().is_terminal(), Precondition, "there is no terminal to ask on; --yes resets without asking");
        eprint!(
            "This ends the daemon, kills every pod, a kubelet's too, and deletes the objects, images and logs of {}.\n\
             Claims and their data {}. Go on? [y/N] ",
            paths.root.display(),
            if self.claims { "ARE DELETED TOO" } else { "stay" }
        );
        let mut answer = String::new();
        io::stdin().read_line(&mut answer)?;
        ensure!(["y", "yes"].contains(&answer.trim().to_lowercase().as_str()), Precondition, "nothing was changed");
        Ok(())
    }
}

fn counted(count: usize, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}
