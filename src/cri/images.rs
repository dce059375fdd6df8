//! CRI's image service.

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use serde_json::{Value, json};
use tonic::{Request, Response, Status};

use super::service::{Messages, in_batches};
use crate::error::{Error, Kind, Result};
use crate::image::{Image, Store};
use crate::proto::{Answer, v1};
use crate::{ensure, error};

/// Gives the ids of the images that some set of pods uses.
pub type ImageIds = Arc<dyn Fn() -> HashSet<String> + Send + Sync>;

pub struct ImageService {
    store: Arc<Store>,
    foreign: ImageIds,
}

impl ImageService {
    /// `foreign` gives the images of pods that this socket's client cannot see. They are reported as
    /// pinned and cannot be removed here.
    pub fn new(store: Arc<Store>, foreign: ImageIds) -> Self {
        Self { store, foreign }
    }

    fn list(&self, request: v1::ListImagesRequest) -> Result<Vec<v1::Image>> {
        let wanted = request.filter.and_then(|filter| filter.image).filter(|spec| !spec.image.is_empty());
        let images = match wanted {
            Some(spec) => Vec::from_iter(self.store.find(&spec.image)?),
            None => self.store.list(),
        };
        let foreign = (self.foreign)();
        Ok(images.iter().map(|image| describe(image, &foreign)).collect())
    }
}

#[tonic::async_trait]
impl v1::image_service_server::ImageService for ImageService {
    async fn pull_image(&self, request: Request<v1::PullImageRequest>) -> Answer<v1::PullImageResponse> {
        let request = request.into_inner();
        let image = self.store.pull(&name(request.image)?, request.auth, None).await.map_err(pull_status)?;
        Ok(Response::new(v1::PullImageResponse { image_ref: image.id.clone() }))
    }

    async fn remove_image(&self, request: Request<v1::RemoveImageRequest>) -> Answer<v1::Empty> {
        if let Some(image) = self.store.find(&name(request.into_inner().image)?)? {
            if (self.foreign)().contains(&image.id) {
                return Err(error!(Precondition, "remove image {}: pods of another socket use it", image.id).into());
            }
            self.store.remove(&image.id).await?;
        }
        Ok(Response::new(v1::Empty {}))
    }

    async fn image_status(&self, request: Request<v1::ImageStatusRequest>) -> Answer<v1::ImageStatusResponse> {
        let request = request.into_inner();
        let found = self.store.find(&name(request.image)?)?;
        let info = found.as_deref().filter(|_| request.verbose).map(info).unwrap_or_default();
        let image = found.map(|image| describe(&image, &(self.foreign)()));
        Ok(Response::new(v1::ImageStatusResponse { image, info }))
    }

    async fn list_images(&self, request: Request<v1::ListImagesRequest>) -> Answer<v1::ListImagesResponse> {
        Ok(Response::new(v1::ListImagesResponse { images: self.list(request.into_inner())? }))
    }

    type StreamImagesStream = Messages<v1::ListImagesResponse>;

    async fn stream_images(&self, request: Request<v1::ListImagesRequest>) -> Answer<Self::StreamImagesStream> {
        in_batches(self.list(request.into_inner())?, |images| v1::ListImagesResponse { images })
    }

    async fn image_fs_info(&self, _: Request<v1::Empty>) -> Answer<v1::ImageFsInfoResponse> {
        let usage = self.store.usage();
        let filesystem = v1::FilesystemUsage {
            timestamp: crate::linux::now(),
            fs_id: Some(v1::FilesystemIdentifier { mountpoint: self.store.folder().to_string_lossy().into() }),
            used_bytes: Some(v1::UInt64Value { value: usage.bytes }),
            inodes_used: Some(v1::UInt64Value { value: usage.inodes }),
        };
        // With no separate entry for containers, a kubelet knows that they share this filesystem.
        Ok(Response::new(v1::ImageFsInfoResponse {
            image_filesystems: vec![filesystem],
            container_filesystems: Vec::new(),
        }))
    }
}

fn name(spec: Option<v1::ImageSpec>) -> Result<String> {
    let name = spec.unwrap_or_default().image;
    ensure!(!name.is_empty(), Invalid, "the request names no image");
    Ok(name)
}

/// A kubelet looks for its known prefixes only under the code `Unknown`.
fn pull_status(error: Error) -> Status {
    let prefix = if error.kind() == Kind::Timeout { "RegistryUnavailable: " } else { "" };
    Status::unknown(format!("{prefix}{error}"))
}

fn describe(image: &Image, foreign: &HashSet<String>) -> v1::Image {
    let user = image.config.user().as_deref().and_then(|user| user.split(':').next()).unwrap_or_default();
    let uid = user.parse().ok().map(|value| v1::Int64Value { value });
    v1::Image {
        id: image.id.clone(),
        repo_tags: image.repo_tags.clone(),
        repo_digests: image.repo_digests.clone(),
        size: image.size,
        username: if uid.is_none() { user.into() } else { String::new() },
        uid,
        spec: None,
        pinned: image.pinned || foreign.contains(&image.id),
    }
}

fn info(image: &Image) -> BTreeMap<String, String> {
    let spec: Value = serde_json::from_str(&image.document).unwrap_or_default();
    BTreeMap::from([("info".into(), json!({ "imageSpec": spec }).to_string())])
}
