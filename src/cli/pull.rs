//! Pulling with the user's login, and showing progress on standard error.

use std::collections::HashMap;
use std::io::{IsTerminal, stderr};

use indicatif::{DecimalBytes, MultiProgress, ProgressBar, ProgressFinish, ProgressStyle};
use tonic::transport::Channel;

use super::connect::refusal;
use super::login;
use crate::error;
use crate::error::Result;
use crate::proto::hull::images::v1::images_client::ImagesClient;
use crate::proto::hull::images::v1::{ImageSummary, LayerProgress, LayerState, PullRequest};

const BAR: &str = "{prefix}  {msg:7}  {bar:30}  {decimal_bytes:>9} / {decimal_total_bytes}";

/// Draws a bar for each layer on a terminal, and elsewhere writes a line at each change of state.
pub async fn pull(daemon: Channel, image: &str, quiet: bool) -> Result<ImageSummary> {
    let request = PullRequest { image: image.into(), auth: login::credentials(&image.parse()?)? };
    let mut reports = ImagesClient::new(daemon).pull(request).await.map_err(refusal)?.into_inner();
    let mut printer = Printer::default();
    while let Some(report) = reports.message().await.map_err(refusal)? {
        report.layers.iter().filter(|_| !quiet).try_for_each(|layer| printer.show(layer))?;
        if let Some(image) = report.image {
            return Ok(image);
        }
    }
    Err(error!(Failed, "pull {image}: the daemon hung up"))
}

pub struct Printer {
    bars: Option<MultiProgress>,
    layers: HashMap<String, (LayerState, Option<ProgressBar>)>,
}

impl Default for Printer {
    fn default() -> Self {
        Self { bars: stderr().is_terminal().then(MultiProgress::new), layers: HashMap::new() }
    }
}

impl Printer {
    pub fn show(&mut self, layer: &LayerProgress) -> Result<()> {
        let (shown, bar) = self.layers.entry(layer.id.clone()).or_insert((LayerState::Waiting, None));
        let (name, state) = (format!("{:.12}", layer.id), layer.state().as_str_name().to_lowercase());
        if let Some(bars) = &self.bars {
            let style = ProgressStyle::with_template(BAR)?;
            let new = || {
                ProgressBar::new(layer.size).with_style(style).with_prefix(name).with_finish(ProgressFinish::Abandon)
            };
            let bar = bar.get_or_insert_with(|| bars.add(new()));
            bar.set_position(layer.received);
            bar.set_message(state);
        } else if *shown != layer.state() {
            eprintln!("{name}  {state:7}  {}", DecimalBytes(layer.size));
        }
        *shown = layer.state();
        Ok(())
    }
}
