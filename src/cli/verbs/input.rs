//! Reads the files that a command names.

use std::fs::File;
use std::io::{self, Read};
use std::path::{Path, PathBuf};

use clap::Args;

use crate::ensure;
use crate::error::{Context, Result};
use crate::linux::files;
use crate::proto::hull::control::v1 as api;
use crate::standalone::manifest::{MAX_INPUT, has_manifest_extension};

#[derive(Args)]
pub struct Files {
    /// A manifest, a folder of them, or - for standard input
    #[arg(short = 'f', long = "filename", value_name = "FILE", value_delimiter = ',')]
    pub files: Vec<PathBuf>,
    /// Also read the folders inside folders
    #[arg(short = 'R', long)]
    pub recursive: bool,
}

impl Files {
    pub fn read(&self, namespace: Option<String>) -> Result<api::Manifests> {
        ensure!(!self.files.is_empty(), Invalid, "name a manifest with -f");
        let (mut files, mut room) = (Vec::new(), MAX_INPUT);
        for given in &self.files {
            let paths = if given.is_dir() { self.manifests_in(given)? } else { vec![given.clone()] };
            ensure!(!paths.is_empty(), Invalid, "{} holds no .yaml, .yml or .json file", given.display());
            for path in paths {
                let content = read_at_most(&path, room)?;
                ensure!(
                    content.len() <= room,
                    Invalid,
                    "the input is larger than the limit of {} MiB",
                    MAX_INPUT >> 20
                );
                room -= content.len();
                files.push(api::File {
                    name: if path == Path::new("-") { "stdin".into() } else { path.display().to_string() },
                    content,
                });
            }
        }
        Ok(api::Manifests { files, namespace })
    }

    fn manifests_in(&self, folder: &Path) -> Result<Vec<PathBuf>> {
        let (mut entries, mut found) = (files::list(folder)?, Vec::new());
        entries.sort();
        for path in entries {
            if !path.is_dir() {
                found.extend(has_manifest_extension(&path).then_some(path));
            } else if self.recursive && !path.is_symlink() {
                found.extend(self.manifests_in(&path)?);
            }
        }
        Ok(found)
    }
}

/// Reads a file, or standard input for `-`, to one byte past `limit`.
pub fn read_at_most(path: &Path, limit: usize) -> Result<Vec<u8>> {
    let text = path.to_string_lossy();
    ensure!(
        !text.starts_with("http://") && !text.starts_with("https://"),
        Invalid,
        "hull reads no URL: pipe it in, as in `curl -L {text} | hull apply -f -`"
    );
    let mut content = Vec::new();
    let source: io::Result<Box<dyn Read>> =
        if text == "-" { Ok(Box::new(io::stdin())) } else { File::open(path).map(|file| Box::new(file) as _) };
    source
        .and_then(|source| source.take(limit as u64 + 1).read_to_end(&mut content))
        .context(|| format!("read {text}"))?;
    Ok(content)
}
