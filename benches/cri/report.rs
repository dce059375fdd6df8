//! Samples in, a Markdown table out.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::Duration;

use hull::error::{Context, Result};
use serde::Serialize;

/// With fewer samples than this, a 99th percentile says nothing that the median does not.
const ENOUGH_FOR_TAIL: usize = 20;

#[derive(Default, Serialize)]
pub struct Report {
    runtimes: Vec<String>,
    rows: Vec<Row>,
}

#[derive(Serialize)]
struct Row {
    title: String,
    unit: &'static str,
    /// By runtime, in ascending order.
    samples: BTreeMap<String, Vec<f64>>,
}

impl Report {
    pub fn add_runtime(&mut self, name: &str) {
        self.runtimes.push(name.into());
    }

    pub fn time(&mut self, title: &str, runtime: &str, time: Duration) {
        self.add(title, "ms", runtime, time.as_secs_f64() * 1e3);
    }

    pub fn memory(&mut self, title: &str, runtime: &str, bytes: u64) {
        self.add(title, "MiB", runtime, bytes as f64 / f64::from(1 << 20));
    }

    pub fn add(&mut self, title: &str, unit: &'static str, runtime: &str, value: f64) {
        let index = self.rows.iter().position(|row| row.title == title).unwrap_or_else(|| {
            self.rows.push(Row { title: title.into(), unit, samples: BTreeMap::new() });
            self.rows.len() - 1
        });
        let samples = self.rows[index].samples.entry(runtime.into()).or_default();
        samples.insert(samples.partition_point(|sample| *sample < value), value);
    }

    pub fn table(&self) -> String {
        let mut lines = vec![
            format!("| Median (99th percentile) | {} | Best peer ÷ first |", self.runtimes.join(" | ")),
            format!("|---|{}", "--:|".repeat(self.runtimes.len() + 1)),
        ];
        for row in &self.rows {
            let columns: Vec<_> = self.runtimes.iter().map(|runtime| row.samples.get(runtime)).collect();
            let cells: Vec<_> =
                columns.iter().map(|samples| samples.map(|samples| cell(samples)).unwrap_or_default()).collect();
            let best = columns[1..].iter().flatten().map(|samples| percentile(samples, 50)).reduce(f64::min);
            let ratio = best.zip(columns[0]).map(|(best, first)| format!("{:.1}×", best / percentile(first, 50)));
            lines.push(format!(
                "| {}, {} | {} | {} |",
                row.title,
                row.unit,
                cells.join(" | "),
                ratio.unwrap_or_default()
            ));
        }
        lines.join("\n") + "\n"
    }

    pub fn save(&self, path: &Path) -> Result<()> {
        std::fs::write(path, serde_json::to_vec(self)?).context(|| format!("write {}", path.display()))
    }
}

/// By nearest rank.
fn percentile(sorted: &[f64], percent: usize) -> f64 {
    sorted[(sorted.len() * percent).div_ceil(100) - 1]
}

fn cell(sorted: &[f64]) -> String {
    let figure = |percent| {
        let value = percentile(sorted, percent);
        format!("{value:.*}", usize::from(value < 100.0) + usize::from(value < 10.0))
    };
    if sorted.len() < ENOUGH_FOR_TAIL { figure(50) } else { format!("{} ({})", figure(50), figure(99)) }
}
