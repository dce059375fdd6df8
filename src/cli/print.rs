//! Standard output: lines and tables.

use std::io::{self, Write};

use crate::error::{Context, Result};

const GAP: usize = 3;
/// As if killed by SIGPIPE.
const READER_GONE: i32 = 141;

/// Writes to standard output. If its reader has gone, as after `| head`, the process ends quietly.
pub fn out(bytes: impl AsRef<[u8]>) -> Result<()> {
    let mut stdout = io::stdout().lock();
    match stdout.write_all(bytes.as_ref()).and_then(|()| stdout.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => std::process::exit(READER_GONE),
        other => other.context(|| "write to standard output"),
    }
}

pub fn line(text: impl std::fmt::Display) -> Result<()> {
    out(format!("{text}\n"))
}

/// Spells out the control characters, line breaks apart, that would steer a terminal.
pub fn inert(text: &str) -> String {
    let mut safe = String::with_capacity(text.len());
    text.chars().for_each(|c| {
        if c.is_control() && !matches!(c, '\n' | '\t') { safe.extend(c.escape_default()) } else { safe.push(c) }
    });
    safe
}

/// Aligns rows. Columns never narrow again, so rows that come later stay in line.
#[derive(Default)]
pub struct Table(Vec<usize>);

impl Table {
    pub fn render(&mut self, rows: impl IntoIterator<Item = Vec<String>>) -> String {
        let rows: Vec<Vec<String>> = rows
            .into_iter()
            .map(|row| row.iter().map(|cell| inert(cell).replace(['\n', '\t'], " ")).collect())
            .collect();
        for row in &rows {
            self.0.resize(self.0.len().max(row.len()), 0);
            self.0.iter_mut().zip(row).for_each(|(width, cell)| *width = cell.chars().count().max(*width));
        }
        let render = |row: &Vec<String>| {
            let padded: String =
                row.iter().zip(&self.0).map(|(cell, width)| format!("{cell:0$}", (width + GAP).min(1000))).collect();
            padded.trim_end().to_owned() + "\n"
        };
        rows.iter().map(render).collect()
    }
}

pub fn row<const N: usize>(cells: [&str; N]) -> Vec<String> {
    cells.map(String::from).into()
}
