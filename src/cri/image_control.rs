//! The service behind `hull image`.

use std::collections::HashSet;
use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::stream::{self, BoxStream, StreamExt};
use tokio::time::timeout;
use tonic::{Request, Response, Status, Streaming};

use super::images::ImageIds;
use crate::error;
use crate::error::Result;
use crate::image::{Image, ImportSource, Progress, Store};
use crate::proto::Answer;
use crate::proto::hull::images::v1::{self as api, ImageList, ImageSummary};
use crate::proto::v1::Empty;

const REPORT_EVERY: Duration = Duration::from_millis(100);

pub struct ImageControl {
    store: Arc<Store>,
    in_use: ImageIds,
}

impl ImageControl {
    /// `in_use` gives the images of all containers and applied objects.
    pub fn new(store: Arc<Store>, in_use: ImageIds) -> Self {
        Self { store, in_use }
    }

    fn answer_list(&self, images: &[Arc<Image>]) -> Answer<ImageList> {
        let in_use = (self.in_use)();
        Ok(Response::new(ImageList { images: images.iter().map(|image| summarize(image, &in_use)).collect() }))
    }
}

#[tonic::async_trait]
impl api::images_server::Images for ImageControl {
    type PullStream = BoxStream<'static, Result<api::PullReport, Status>>;

    async fn pull(&self, request: Request<api::PullRequest>) -> Answer<Self::PullStream> {
        let (request, store, in_use) = (request.into_inner(), self.store.clone(), self.in_use.clone());
        let progress = Progress::default();
        let watched = Some(progress.clone());
        // In a task, so that a client that stops reading does not stop layers that others await.
        let pull = tokio::spawn(async move {
            Ok(summarize(&*store.pull(&request.image, request.auth, watched).await?, &in_use()))
        });
        let pull = tokio_util::task::AbortOnDropHandle::<Result<ImageSummary>>::new(pull);
        let reports = stream::try_unfold(Some((pull, progress)), |running| async move {
            let Some((mut pull, progress)) = running else { return Ok(None) };
            let ended = timeout(REPORT_EVERY, &mut pull).await.ok();
            let image = ended.map(|joined| joined?).transpose()?;
            let report = api::PullReport { layers: progress.layers(), image };
            let running = report.image.is_none().then_some((pull, progress));
            Ok(Some((report, running)))
        });
        Ok(Response::new(reports.boxed()))
    }

    async fn import(&self, request: Request<Streaming<api::ImportRequest>>) -> Answer<ImageList> {
        let mut messages = request.into_inner();
        let first = messages.message().await?.unwrap_or_default();
        let name = Some(first.name).filter(|name| !name.is_empty()).map(|name| name.parse()).transpose()?;
        let source = match first.folder.is_empty() {
            true => ImportSource::Archive(messages.map(|message| Ok(message?.chunk.into())).boxed()),
            false => ImportSource::Folder(OsString::from_vec(first.folder).into()),
        };
        self.answer_list(&self.store.import(source, name).await?)
    }

    async fn list(&self, _: Request<Empty>) -> Answer<ImageList> {
        self.answer_list(&self.store.list())
    }

    async fn remove(&self, request: Request<api::RemoveRequest>) -> Answer<ImageSummary> {
        let request = request.into_inner();
        let image = summarize(&*self.store.get(&request.image)?, &(self.in_use)());
        if (image.in_use || image.pinned) && !request.force {
            let reason = if image.in_use { "in use" } else { "pinned" };
            return Err(error!(Precondition, "image {:?} is {reason}; --force removes it anyway", request.image).into());
        }
        self.store.remove(&image.id).await?;
        Ok(Response::new(image))
    }

    async fn prune(&self, _: Request<Empty>) -> Answer<ImageList> {
        let (mut images, in_use) = (self.store.list(), (self.in_use)());
        images.retain(|image| !image.pinned && !in_use.contains(&image.id));
        for image in &images {
            self.store.remove(&image.id).await?;
        }
        self.answer_list(&images)
    }

    async fn pin(&self, request: Request<api::PinRequest>) -> Answer<ImageSummary> {
        let request = request.into_inner();
        let image = self.store.pin(&request.image, request.pinned).await?;
        if image.pinned != request.pinned {
            return Err(
                error!(Precondition, "image {:?} is pinned by images.pinned in the settings", request.image).into()
            );
        }
        Ok(Response::new(summarize(&image, &(self.in_use)())))
    }
}

fn summarize(image: &Image, in_use: &HashSet<String>) -> ImageSummary {
    ImageSummary {
        id: image.id.clone(),
        repo_tags: image.repo_tags.clone(),
        repo_digests: image.repo_digests.clone(),
        size: image.size,
        pinned: image.pinned,
        in_use: in_use.contains(&image.id),
    }
}
