//! Pulling, unpacking and storing images.

mod builder;
mod heavy;
mod layers;
mod mock;
mod stacks;
mod store;

use std::fs;
use std::path::{Path, PathBuf};

use hull::proto::v1;
use tonic::transport::Channel;
use tonic::{Code, Status};

use self::builder::{Image, Layer};
use crate::support::*;

const STORE: &str = "/var/lib/hull/images";

fn spec(image: &str) -> Option<v1::ImageSpec> {
    Some(v1::ImageSpec { image: image.into(), ..Default::default() })
}

/// Asks the registry even if the image is stored, and gives its id.
async fn pull_over(channel: Channel, image: String, auth: Option<v1::AuthConfig>) -> Result<String, Status> {
    let request = v1::PullImageRequest { image: spec(&image), auth, ..Default::default() };
    Ok(v1::image_service_client::ImageServiceClient::new(channel).pull_image(request).await?.into_inner().image_ref)
}

async fn pull(node: &Node, image: &str) -> Result<String, Status> {
    pull_over(node.channel(), image.into(), None).await
}

/// The pull must fail, and say `reason`.
async fn assert_refused(node: &Node, image: &str, reason: &str) {
    assert_contains(&refused(pull(node, image).await, Code::Unknown), reason);
    assert_eq!(status(node, image).await, None);
}

async fn status(node: &Node, image: &str) -> Option<v1::Image> {
    let request = v1::ImageStatusRequest { image: spec(image), verbose: false };
    node.image_service().image_status(request).await.unwrap().into_inner().image
}

async fn remove(node: &Node, image: &str) {
    node.image_service().remove_image(v1::RemoveImageRequest { image: spec(image) }).await.unwrap();
}

fn entries(folder: impl AsRef<Path>) -> Vec<PathBuf> {
    fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()).collect()
}

fn layer_folder(layer: &Layer) -> PathBuf {
    Path::new(STORE).join("layers").join(&layer.diff_id["sha256:".len()..])
}

async fn until_store_is_empty() {
    let is_empty = |folder| entries(Path::new(STORE).join(folder)).is_empty();
    until("the store is empty", async || ["images", "layers", "work"].into_iter().all(is_empty)).await;
}

fn on_busybox(layers: &[Layer]) -> Image {
    Image::of(&[&[Layer::busybox(&Node::images())], layers].concat())
}

/// What a script prints in a container of that image.
async fn output_in(node: &Node, image: &str, script: &str) -> String {
    let pod = node.pod(PodSpec::on_host_network("look")).await;
    let output = pod.output_of(ContainerSpec::script("look", script).image(image)).await;
    pod.remove().await;
    output
}
