//! `hull image`.

use std::io::{self, IsTerminal};
use std::os::unix::ffi::OsStringExt;
use std::path::{Path, PathBuf};
use std::pin::Pin;

use clap::Subcommand;
use futures_util::{StreamExt, stream};
use indicatif::DecimalBytes;
use tokio::io::AsyncRead;
use tokio::sync::mpsc;
use tokio_util::io::ReaderStream;
use tonic::transport::Channel;

use super::connect::refusal;
use super::print::{Table, line, out, row};
use super::pull::pull;
use crate::error::{Context, Result};
use crate::proto::hull::images::v1::images_client::ImagesClient;
use crate::proto::hull::images::v1::{ImageSummary, ImportRequest, PinRequest, RemoveRequest};
use crate::proto::v1::Empty;
use crate::{ensure, error};

const CHUNK: usize = 256 << 10;

type Client = ImagesClient<Channel>;

#[derive(Subcommand)]
pub enum Command {
    /// Fetch an image from its registry, with the login in ~/.docker/config.json, and print its id
    Pull {
        image: String,
        /// Keep it from pruning and garbage collection
        #[arg(long)]
        pin: bool,
        /// Show no progress
        #[arg(long, short)]
        quiet: bool,
    },
    /// List the stored images
    #[command(visible_alias = "list")]
    Ls {
        /// Print only their ids
        #[arg(long, short)]
        quiet: bool,
    },
    /// Remove images, each with all its names
    Rm {
        #[arg(required = true)]
        images: Vec<String>,
        /// Even if pinned or in use. Containers keep running
        #[arg(long, short)]
        force: bool,
    },
    /// Remove every image that is neither pinned nor in use
    Prune,
    /// Store the images of an OCI archive, an OCI folder or a `docker save` file
    Import {
        /// The file or folder, or - for standard input
        path: PathBuf,
        /// Use this name instead of the one found inside
        #[arg(long)]
        name: Option<String>,
        /// Keep them from pruning and garbage collection
        #[arg(long)]
        pin: bool,
    },
    /// Keep images from pruning and garbage collection
    Pin {
        #[arg(required = true)]
        images: Vec<String>,
    },
    /// Undo `pin`
    Unpin {
        #[arg(required = true)]
        images: Vec<String>,
    },
}

pub async fn run(command: Command, daemon: Channel) -> Result<()> {
    let client = &mut ImagesClient::new(daemon.clone());
    match command {
        Command::Pull { image, pin, quiet } => {
            let id = pull(daemon, &image, quiet).await?.id;
            set_pinned(client, pin.then(|| id.clone()), true).await?;
            line(id)
        }
        Command::Ls { quiet } => {
            let images = client.list(Empty {}).await.map_err(refusal)?.into_inner().images;
            if quiet { images.iter().try_for_each(|image| line(&image.id)) } else { out(table(&images)) }
        }
        Command::Rm { images, force } => remove(client, images, force).await,
        Command::Prune => report("removed", &client.prune(Empty {}).await.map_err(refusal)?.into_inner().images),
        Command::Import { path, name, pin } => {
            let images = import(client, &path, name.unwrap_or_default())
                .await
                .context(|| format!("import {}", path.display()))?;
            set_pinned(client, images.iter().filter(|_| pin).map(|image| image.id.clone()), true).await?;
            report("imported", &images)
        }
        Command::Pin { images } => set_pinned(client, images, true).await,
        Command::Unpin { images } => set_pinned(client, images, false).await,
    }
}

async fn set_pinned(client: &mut Client, images: impl IntoIterator<Item = String>, pinned: bool) -> Result<()> {
    for image in images {
        client.pin(PinRequest { image, pinned }).await.map_err(refusal)?;
    }
    Ok(())
}

/// One that cannot be removed does not stop the rest.
async fn remove(client: &mut Client, images: Vec<String>, force: bool) -> Result<()> {
    let mut failures = Vec::new();
    for image in images {
        match client.remove(RemoveRequest { image, force }).await {
            Ok(removed) => report("removed", &[removed.into_inner()])?,
            Err(status) => failures.push(status.message().to_owned()),
        }
    }
    ensure!(failures.is_empty(), Failed, "{}", failures.join("; "));
    Ok(())
}

async fn import(client: &mut Client, path: &Path, name: String) -> Result<Vec<ImageSummary>> {
    let mut first = ImportRequest { name, ..ImportRequest::default() };
    let archive: Pin<Box<dyn AsyncRead + Send>> = if path == "-" {
        ensure!(!io::stdin().is_terminal(), Invalid, "standard input is a terminal, not an archive");
        Box::pin(tokio::io::stdin())
    } else if path.is_dir() {
        first.folder = path.canonicalize()?.into_os_string().into_vec();
        Box::pin(tokio::io::empty())
    } else {
        Box::pin(tokio::fs::File::open(path).await?)
    };
    // A request stream cannot carry an error, so a failed read stalls it and is reported beside it.
    let (failed, mut failure) = mpsc::unbounded_channel();
    let chunks = ReaderStream::with_capacity(archive, CHUNK).flat_map(move |read| match read {
        Ok(chunk) => stream::iter([ImportRequest { chunk: chunk.into(), ..ImportRequest::default() }]).left_stream(),
        Err(cause) => {
            drop(failed.send(cause));
            stream::pending().right_stream()
        }
    });
    tokio::select! {
        imported = client.import(stream::iter([first]).chain(chunks)) => Ok(imported.map_err(refusal)?.into_inner().images),
        Some(cause) = failure.recv() => Err(error!(Failed, "{cause}")),
    }
}

/// Its tags, else its digests.
fn names(image: &ImageSummary) -> Vec<&str> {
    let names = if image.repo_tags.is_empty() { &image.repo_digests } else { &image.repo_tags };
    if names.is_empty() { vec!["<none>"] } else { names.iter().map(String::as_str).collect() }
}

fn short_id(image: &ImageSummary) -> String {
    format!("{:.12}", image.id.trim_start_matches("sha256:"))
}

fn report(verb: &str, images: &[ImageSummary]) -> Result<()> {
    images.iter().try_for_each(|image| line(format!("{verb} {} {}", short_id(image), names(image).join(" "))))
}

fn table(images: &[ImageSummary]) -> String {
    let mut rows = Vec::new();
    for image in images {
        let states = [(image.pinned, "pinned"), (image.in_use, "in use")];
        let state = states.iter().filter_map(|(holds, word)| holds.then_some(*word)).collect::<Vec<_>>().join(", ");
        let (id, size) = (short_id(image), DecimalBytes(image.size).to_string());
        rows.extend(names(image).into_iter().map(|name| row([name, &id, &size, &state])));
    }
    rows.sort();
    Table::default().render([row(["NAME", "ID", "SIZE", "STATE"])].into_iter().chain(rows))
}
