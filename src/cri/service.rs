//! CRI's runtime service.

use std::sync::Arc;
use std::time::Duration;

use futures_util::FutureExt;
use futures_util::stream::{self, BoxStream, StreamExt};
use tokio_stream::wrappers::BroadcastStream;
use tonic::service::Routes;
use tonic::{Request, Response, Status};

use super::view::{Socket, View, if_found};
use super::{MAX_REQUEST, describe, lists, metrics};
use crate::error::Result;
use crate::proto::Answer;
use crate::proto::v1::runtime_service_server::RuntimeServiceServer;
use crate::proto::v1::{self, Empty};
use crate::runtime::{CgroupDriver, Runtime, Streams};
use crate::{streaming, task};

/// Items in one message of a streamed list.
const BATCH: usize = 100;

pub(super) type Messages<T> = BoxStream<'static, Result<T, Status>>;

fn answer<T>(value: T) -> Answer<T> {
    Ok(Response::new(value))
}

/// Sends a list as several messages, each made by `wrap`.
pub(super) fn in_batches<I: Send + 'static, M: 'static>(items: Vec<I>, wrap: fn(Vec<I>) -> M) -> Answer<Messages<M>> {
    answer(stream::iter(items).chunks(BATCH).map(move |batch| Ok(wrap(batch))).boxed())
}

fn seconds(count: i64) -> Duration {
    // A century, so that no deadline overflows.
    Duration::from_secs(count.clamp(0, 100 * 365 * 86_400) as u64)
}

pub struct RuntimeService {
    view: View,
    streams: Arc<streaming::Server>,
}

impl RuntimeService {
    pub fn routes(runtime: Arc<Runtime>, streams: Arc<streaming::Server>, socket: Socket) -> Routes {
        let view = View { runtime, socket };
        let server = RuntimeServiceServer::new(Self { view: view.clone(), streams });
        let mut routes = Routes::new(server.max_decoding_message_size(MAX_REQUEST));
        lists::add(&mut routes, &view);
        routes
    }

    fn runtime(&self) -> &Arc<Runtime> {
        &self.view.runtime
    }
}

#[tonic::async_trait]
impl v1::runtime_service_server::RuntimeService for RuntimeService {
    type GetContainerEventsStream = Messages<v1::ContainerEventResponse>;
    type StreamPodSandboxesStream = Messages<v1::ListPodSandboxResponse>;
    type StreamContainersStream = Messages<v1::ListContainersResponse>;
    type StreamContainerStatsStream = Messages<v1::ListContainerStatsResponse>;
    type StreamPodSandboxStatsStream = Messages<v1::ListPodSandboxStatsResponse>;
    type StreamPodSandboxMetricsStream = Messages<v1::ListPodSandboxMetricsResponse>;

    async fn version(&self, _: Request<v1::VersionRequest>) -> Answer<v1::VersionResponse> {
        answer(v1::VersionResponse {
            // A kubelet exits on any other value.
            version: "0.1.0".into(),
            runtime_name: "hull".into(),
            runtime_version: env!("CARGO_PKG_VERSION").into(),
            runtime_api_version: "v1".into(),
        })
    }

    async fn status(&self, request: Request<v1::StatusRequest>) -> Answer<v1::StatusResponse> {
        answer(describe::node(&self.view, request.get_ref().verbose).await)
    }

    async fn runtime_config(&self, _: Request<v1::RuntimeConfigRequest>) -> Answer<v1::RuntimeConfigResponse> {
        let driver = match self.runtime().cgroup_driver() {
            CgroupDriver::Systemd => v1::CgroupDriver::Systemd,
            CgroupDriver::Cgroupfs => v1::CgroupDriver::Cgroupfs,
        };
        answer(v1::RuntimeConfigResponse {
            linux: Some(v1::LinuxRuntimeConfiguration { cgroup_driver: driver.into() }),
        })
    }

    /// The pod CIDR is not needed: addresses come from the CNI configuration or the settings.
    async fn update_runtime_config(&self, _: Request<v1::UpdateRuntimeConfigRequest>) -> Answer<Empty> {
        answer(Empty {})
    }

    /// A subscriber that falls behind gets an error, and so knows to list again.
    async fn get_container_events(&self, _: Request<Empty>) -> Answer<Self::GetContainerEventsStream> {
        let socket = self.view.socket;
        let events = BroadcastStream::new(self.runtime().subscribe()).filter_map(move |event| async move {
            match event {
                Ok(event) => socket.sees(event.sandbox.owner()).then(|| Ok(describe::event(event))),
                Err(lag) => Some(Err(Status::data_loss(format!("send container events: {lag}")))),
            }
        });
        answer(events.boxed())
    }

    async fn run_pod_sandbox(&self, request: Request<v1::RunPodSandboxRequest>) -> Answer<v1::SandboxId> {
        let v1::RunPodSandboxRequest { config, runtime_handler } = request.into_inner();
        let sandbox =
            self.runtime().run_sandbox(self.view.socket.owner(), config.unwrap_or_default(), runtime_handler).await?;
        answer(v1::SandboxId { pod_sandbox_id: sandbox.id().into() })
    }

    async fn stop_pod_sandbox(&self, request: Request<v1::SandboxId>) -> Answer<Empty> {
        if let Some(sandbox) = if_found(self.view.sandbox(&request.get_ref().pod_sandbox_id))? {
            self.runtime().stop_sandbox(&sandbox).await?;
        }
        answer(Empty {})
    }

    async fn remove_pod_sandbox(&self, request: Request<v1::SandboxId>) -> Answer<Empty> {
        if let Some(sandbox) = if_found(self.view.sandbox(&request.get_ref().pod_sandbox_id))? {
            self.runtime().remove_sandbox(&sandbox).await?;
        }
        answer(Empty {})
    }

    async fn update_pod_sandbox_resources(
        &self,
        request: Request<v1::UpdatePodSandboxResourcesRequest>,
    ) -> Answer<Empty> {
        let v1::UpdatePodSandboxResourcesRequest { pod_sandbox_id, overhead, resources } = request.into_inner();
        self.runtime()
            .update_sandbox(&self.view.sandbox(&pod_sandbox_id)?, resources.as_ref(), overhead.as_ref())
            .await?;
        answer(Empty {})
    }

    async fn pod_sandbox_status(
        &self,
        request: Request<v1::PodSandboxStatusRequest>,
    ) -> Answer<v1::PodSandboxStatusResponse> {
        let request = request.into_inner();
        answer(describe::sandbox(&*self.view.sandbox(&request.pod_sandbox_id)?, request.verbose))
    }

    async fn list_pod_sandbox(
        &self,
        request: Request<v1::ListPodSandboxRequest>,
    ) -> Answer<v1::ListPodSandboxResponse> {
        let sandboxes = self.view.sandboxes(&request.into_inner().filter.unwrap_or_default())?;
        answer(v1::ListPodSandboxResponse { items: sandboxes.iter().map(|sandbox| sandbox.summary()).collect() })
    }

    async fn stream_pod_sandboxes(
        &self,
        request: Request<v1::ListPodSandboxRequest>,
    ) -> Answer<Self::StreamPodSandboxesStream> {
        in_batches(self.list_pod_sandbox(request).await?.into_inner().items, |items| v1::ListPodSandboxResponse {
            items,
        })
    }

    async fn create_container(&self, request: Request<v1::CreateContainerRequest>) -> Answer<v1::ContainerId> {
        let request = request.into_inner();
        let sandbox = self.view.sandbox(&request.pod_sandbox_id)?;
        let container = self.runtime().create_container(&sandbox, request.config.unwrap_or_default()).await?;
        answer(v1::ContainerId { container_id: container.id().into() })
    }

    async fn start_container(&self, request: Request<v1::ContainerId>) -> Answer<Empty> {
        self.runtime().start_container(&self.view.container(&request.get_ref().container_id)?).await?;
        answer(Empty {})
    }

    async fn stop_container(&self, request: Request<v1::StopContainerRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        if let Some(container) = if_found(self.view.container(&request.container_id))? {
            self.runtime().stop_container(&container, seconds(request.timeout)).await?;
        }
        answer(Empty {})
    }

    async fn remove_container(&self, request: Request<v1::ContainerId>) -> Answer<Empty> {
        if let Some(container) = if_found(self.view.container(&request.get_ref().container_id))? {
            self.runtime().remove_container(&container).await?;
        }
        answer(Empty {})
    }

    async fn update_container_resources(&self, request: Request<v1::UpdateContainerResourcesRequest>) -> Answer<Empty> {
        let request = request.into_inner();
        self.runtime()
            .update_container(&self.view.container(&request.container_id)?, request.linux.unwrap_or_default())
            .await?;
        answer(Empty {})
    }

    async fn reopen_container_log(&self, request: Request<v1::ContainerId>) -> Answer<Empty> {
        self.view.container(&request.get_ref().container_id)?.reopen_log().await?;
        answer(Empty {})
    }

    async fn container_status(
        &self,
        request: Request<v1::ContainerStatusRequest>,
    ) -> Answer<v1::ContainerStatusResponse> {
        let request = request.into_inner();
        answer(describe::container(&*self.view.container(&request.container_id)?, request.verbose))
    }

    async fn list_containers(&self, request: Request<v1::ListContainersRequest>) -> Answer<v1::ListContainersResponse> {
        let containers = self.view.containers(&request.into_inner().filter.unwrap_or_default())?;
        answer(v1::ListContainersResponse {
            containers: containers.iter().map(|container| container.summary()).collect(),
        })
    }

    async fn stream_containers(
        &self,
        request: Request<v1::ListContainersRequest>,
    ) -> Answer<Self::StreamContainersStream> {
        in_batches(self.list_containers(request).await?.into_inner().containers, |containers| {
            v1::ListContainersResponse { containers }
        })
    }

    async fn exec_sync(&self, request: Request<v1::ExecSyncRequest>) -> Answer<v1::ExecSyncResponse> {
        let request = request.into_inner();
        let timeout = Some(seconds(request.timeout)).filter(|timeout| !timeout.is_zero());
        answer(self.view.container(&request.container_id)?.exec_sync(request.cmd, timeout).await?)
    }

    async fn exec(&self, request: Request<v1::ExecRequest>) -> Answer<v1::StreamUrl> {
        let v1::ExecRequest { container_id, cmd, tty, stdin, stdout, stderr } = request.into_inner();
        let (container, streams) = (self.view.container(&container_id)?, Streams { stdin, stdout, stderr, tty });
        container.ensure_running()?;
        let start = async move { container.exec(cmd, streams).await };
        answer(v1::StreamUrl { url: self.streams.command_url("exec", streams, start.boxed())? })
    }

    async fn attach(&self, request: Request<v1::AttachRequest>) -> Answer<v1::StreamUrl> {
        let v1::AttachRequest { container_id, tty, stdin, stdout, stderr } = request.into_inner();
        let (container, streams) = (self.view.container(&container_id)?, Streams { stdin, stdout, stderr, tty });
        container.ensure_running()?;
        let start = async move { container.attach(streams).await };
        answer(v1::StreamUrl { url: self.streams.command_url("attach", streams, start.boxed())? })
    }

    async fn port_forward(&self, request: Request<v1::PortForwardRequest>) -> Answer<v1::StreamUrl> {
        let request = request.into_inner();
        let sandbox = self.view.sandbox(&request.pod_sandbox_id)?;
        sandbox.ensure_ready()?;
        let dial = move |port| {
            let sandbox = sandbox.clone();
            async move { sandbox.dial(port).await }.boxed()
        };
        answer(v1::StreamUrl { url: self.streams.port_forward_url(request.port, Arc::new(dial))? })
    }

    async fn container_stats(&self, request: Request<v1::ContainerId>) -> Answer<v1::ContainerStatsResponse> {
        let container = self.view.container(&request.get_ref().container_id)?;
        answer(v1::ContainerStatsResponse { stats: Some(task::blocking(move || container.stats()).await?) })
    }

    async fn list_container_stats(
        &self,
        request: Request<v1::ListContainerStatsRequest>,
    ) -> Answer<v1::ListContainerStatsResponse> {
        let containers = self.view.measured_containers(request.into_inner().filter)?;
        let stats = task::blocking(move || containers.iter().map(|container| container.stats()).collect()).await?;
        answer(v1::ListContainerStatsResponse { stats })
    }

    async fn stream_container_stats(
        &self,
        request: Request<v1::ListContainerStatsRequest>,
    ) -> Answer<Self::StreamContainerStatsStream> {
        in_batches(self.list_container_stats(request).await?.into_inner().stats, |stats| {
            v1::ListContainerStatsResponse { stats }
        })
    }

    async fn pod_sandbox_stats(&self, request: Request<v1::SandboxId>) -> Answer<v1::PodSandboxStatsResponse> {
        let sandbox = self.view.sandbox(&request.get_ref().pod_sandbox_id)?;
        answer(v1::PodSandboxStatsResponse { stats: Some(task::blocking(move || sandbox.stats()).await?) })
    }

    async fn list_pod_sandbox_stats(
        &self,
        request: Request<v1::ListPodSandboxStatsRequest>,
    ) -> Answer<v1::ListPodSandboxStatsResponse> {
        let sandboxes = self.view.ready_sandboxes(request.into_inner().filter)?;
        // One that stops meanwhile is left out.
        let stats =
            task::blocking(move || Ok(sandboxes.iter().filter_map(|sandbox| sandbox.stats().ok()).collect())).await?;
        answer(v1::ListPodSandboxStatsResponse { stats })
    }

    async fn stream_pod_sandbox_stats(
        &self,
        request: Request<v1::ListPodSandboxStatsRequest>,
    ) -> Answer<Self::StreamPodSandboxStatsStream> {
        in_batches(self.list_pod_sandbox_stats(request).await?.into_inner().stats, |stats| {
            v1::ListPodSandboxStatsResponse { stats }
        })
    }

    async fn list_metric_descriptors(&self, _: Request<Empty>) -> Answer<v1::ListMetricDescriptorsResponse> {
        answer(v1::ListMetricDescriptorsResponse { descriptors: metrics::descriptors() })
    }

    async fn list_pod_sandbox_metrics(&self, _: Request<Empty>) -> Answer<v1::ListPodSandboxMetricsResponse> {
        let sandboxes = self.view.ready_sandboxes(None)?;
        let pod_metrics =
            task::blocking(move || Ok(sandboxes.iter().map(|sandbox| metrics::of_pod(sandbox)).collect())).await?;
        answer(v1::ListPodSandboxMetricsResponse { pod_metrics })
    }

    async fn stream_pod_sandbox_metrics(&self, request: Request<Empty>) -> Answer<Self::StreamPodSandboxMetricsStream> {
        let pod_metrics = self.list_pod_sandbox_metrics(request).await?.into_inner().pod_metrics;
        in_batches(pod_metrics, |pod_metrics| v1::ListPodSandboxMetricsResponse { pod_metrics })
    }
}
