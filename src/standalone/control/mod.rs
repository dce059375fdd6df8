//! The gRPC service behind hull's own verbs.

mod objects;
mod query;
mod run;
mod streams;

use std::sync::Arc;

use futures_util::stream::{BoxStream, StreamExt, TryStreamExt};
use tonic::{Request, Response, Status, Streaming};

use super::Standalone;
use crate::error::Result;
use crate::proto::Answer;
use crate::proto::hull::control::v1::control_server::{Control, ControlServer};
use crate::proto::hull::control::v1::{self as api};

/// Room for the largest input, with its file names.
const MAX_REQUEST: usize = 2 * super::manifest::MAX_INPUT;

/// What a streaming call produces, before and after its errors become statuses.
type Messages<T> = BoxStream<'static, Result<T>>;
type Replies<T> = BoxStream<'static, Result<T, Status>>;

pub struct ControlService(Arc<Standalone>);

impl ControlService {
    pub fn server(standalone: Arc<Standalone>) -> ControlServer<Self> {
        ControlServer::new(Self(standalone)).max_decoding_message_size(MAX_REQUEST)
    }
}

fn replies<T: 'static>(messages: Result<Messages<T>>) -> Answer<Replies<T>> {
    Ok(Response::new(messages?.map_err(Status::from).boxed()))
}

#[tonic::async_trait]
impl Control for ControlService {
    type GetStream = Replies<api::Listing>;
    type DeleteStream = Replies<api::Outcomes>;
    type LogsStream = Replies<api::Output>;
    type SessionStream = Replies<api::Output>;
    type ForwardStream = Replies<api::Output>;
    type RunStream = Replies<api::RunReport>;

    async fn apply(&self, request: Request<api::ApplyRequest>) -> Answer<api::Outcomes> {
        Ok(Response::new(objects::apply(&self.0, request.into_inner()).await?))
    }

    async fn patch(&self, request: Request<api::PatchRequest>) -> Answer<api::Outcomes> {
        Ok(Response::new(objects::patch(&self.0, request.into_inner()).await?))
    }

    async fn get(&self, request: Request<api::GetRequest>) -> Answer<Self::GetStream> {
        replies(objects::get(&self.0, request.into_inner()))
    }

    async fn delete(&self, request: Request<api::DeleteRequest>) -> Answer<Self::DeleteStream> {
        replies(objects::delete(&self.0, request.into_inner()).await)
    }

    async fn top(&self, request: Request<api::Query>) -> Answer<api::Usages> {
        Ok(Response::new(streams::top(&self.0, request.into_inner()).await?))
    }

    async fn logs(&self, request: Request<api::LogsRequest>) -> Answer<Self::LogsStream> {
        replies(streams::logs(&self.0, request.into_inner()).await)
    }

    async fn session(&self, request: Request<Streaming<api::SessionInput>>) -> Answer<Self::SessionStream> {
        replies(streams::session(&self.0, request.into_inner()).await)
    }

    async fn forward(&self, request: Request<Streaming<api::ForwardInput>>) -> Answer<Self::ForwardStream> {
        replies(streams::forward(&self.0, request.into_inner()).await)
    }

    async fn run(&self, request: Request<Streaming<api::Manifests>>) -> Answer<Self::RunStream> {
        replies(Ok(run::start(&self.0, request.into_inner())))
    }
}
