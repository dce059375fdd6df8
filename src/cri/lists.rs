//! The two lists that a kubelet asks for each second, answered from summaries that were encoded once.
//!
//! Copying and encoding every pod's labels again would be most of the work. Streamed lists are rare, and do that.

use std::convert::Infallible;
use std::future::ready;

use bytes::Bytes;
use tonic::body::Body;
use tonic::server::Grpc;
use tonic::service::Routes;
use tonic::{Request, Response, Status};
use tonic_prost::ProstCodec;
use tower::service_fn;

use super::MAX_REQUEST;
use super::view::View;
use crate::error::Result;
use crate::proto::v1;

/// On the wire, this is either list's response.
#[derive(prost::Message)]
struct List {
    #[prost(bytes = "bytes", repeated, tag = "1")]
    items: Vec<Bytes>,
}

/// Takes both calls over from the generated server.
pub fn add(routes: &mut Routes, view: &View) {
    route(routes, view, "ListPodSandbox", |view, request: v1::ListPodSandboxRequest| {
        Ok(view.sandboxes(&request.filter.unwrap_or_default())?.iter().map(|found| found.encoded_summary()).collect())
    });
    route(routes, view, "ListContainers", |view, request: v1::ListContainersRequest| {
        Ok(view.containers(&request.filter.unwrap_or_default())?.iter().map(|found| found.encoded_summary()).collect())
    });
}

fn route<R: prost::Message + Default + 'static>(
    routes: &mut Routes,
    view: &View,
    method: &str,
    list: fn(&View, R) -> Result<Vec<Bytes>>,
) {
    let view = view.clone();
    let answer = service_fn(move |request: Request<R>| {
        ready(list(&view, request.into_inner()).map(|items| Response::new(List { items })).map_err(Status::from))
    });
    let call = service_fn(move |request: hyper::Request<_>| {
        let (answer, request) = (answer.clone(), request.map(Body::new));
        let mut grpc = Grpc::new(ProstCodec::default()).max_decoding_message_size(MAX_REQUEST);
        async move { Ok::<_, Infallible>(grpc.unary(answer, request).await) }
    });
    let router = routes.axum_router_mut();
    *router = std::mem::take(router).route_service(&format!("/runtime.v1.RuntimeService/{method}"), call);
}
