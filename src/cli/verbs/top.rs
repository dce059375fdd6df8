//! `hull top`.

use clap::Args;

use super::client::Client;
use super::targets::Targets;
use crate::cli::connect::refusal;
use crate::cli::print::{self, Table};
use crate::error::Result;
use crate::proto::hull::control::v1::Usage;

#[derive(Args)]
pub struct Top {
    /// pod [NAME]
    #[arg(value_name = "WHAT", default_value = "pods")]
    words: Vec<String>,
    #[command(flatten)]
    targets: Targets,
    /// A row for each container
    #[arg(long)]
    containers: bool,
    /// Put the largest first
    #[arg(long, value_parser = ["cpu", "memory"])]
    sort_by: Option<String>,
    /// Leave out the headings
    #[arg(long)]
    no_headers: bool,
}

impl Top {
    pub async fn run(self, client: &Client) -> Result<()> {
        let mut usages = Vec::<Usage>::new();
        for query in self.targets.queries(&self.words)? {
            usages.extend(client.api().await?.top(query).await.map_err(refusal)?.into_inner().usages);
        }
        usages.dedup_by(|usage, sum| {
            let adds_up = !self.containers && (&usage.namespace, &usage.pod) == (&sum.namespace, &sum.pod);
            if adds_up {
                (sum.millicores, sum.memory_bytes) =
                    (sum.millicores + usage.millicores, sum.memory_bytes + usage.memory_bytes);
            }
            adds_up
        });
        if let Some(key) = &self.sort_by {
            usages.sort_by_key(|usage| {
                std::cmp::Reverse(if key == "cpu" { usage.millicores } else { usage.memory_bytes })
            });
        }
        if usages.is_empty() {
            eprintln!("No resources found in {} namespace.", self.targets.namespace.name());
            return Ok(());
        }
        let shown = [self.targets.all_namespaces, true, self.containers, true, true];
        let row = |cells: [&str; 5]| {
            cells.iter().zip(shown).filter(|(_, shown)| *shown).map(|(cell, _)| cell.to_string()).collect()
        };
        let headings =
            row(["NAMESPACE", if self.containers { "POD" } else { "NAME" }, "NAME", "CPU(cores)", "MEMORY(bytes)"]);
        let rows = usages.iter().map(|usage| {
            row([
                &usage.namespace,
                &usage.pod,
                &usage.container,
                &format!("{}m", usage.millicores),
                &format!("{}Mi", usage.memory_bytes >> 20),
            ])
        });
        print::out(Table::default().render((!self.no_headers).then_some(headings).into_iter().chain(rows)))
    }
}
