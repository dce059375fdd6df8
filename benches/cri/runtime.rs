//! One runtime under test.

use std::cell::Cell;
use std::path::Path;
use std::time::{Duration, Instant};

use hull::error::{Context, Result};
use hull::proto::v1::image_service_client::ImageServiceClient;
use hull::proto::v1::runtime_service_client::RuntimeServiceClient;
use hull::proto::v1::{self, CgroupDriver, ContainerState, PodSandboxState};
use hull::{ensure, error};
use tokio::net::UnixStream;
use tokio::time::{sleep, timeout};
use tonic::transport::{Channel, Endpoint};

use crate::pod::PATIENCE;
use crate::{daemon, node};

const WORKLOAD_IMAGE: &str = "docker.io/library/busybox:1.36";

pub struct Runtime {
    pub name: String,
    /// Of the process that listens on the socket.
    pid: Cell<i32>,
    pub uses_systemd: bool,
    /// The id of the image that every pod runs.
    pub image: v1::ImageSpec,
    channel: Channel,
}

impl Runtime {
    pub async fn connect(name: &str, socket: &Path) -> Result<Self> {
        let probe = UnixStream::connect(socket).await.context(|| format!("connect to {}", socket.display()))?;
        let pid = probe.peer_cred()?.pid().ok_or_else(|| error!(Failed, "the socket has no process"))?;
        let socket = socket.to_owned();
        let dial = tower::service_fn(move |_| {
            let socket = socket.clone();
            async move { UnixStream::connect(socket).await.map(hyper_util::rt::TokioIo::new) }
        });
        let channel = Endpoint::from_static("http://localhost").connect_with_connector(dial).await?;
        let mut runtime =
            Self { name: name.into(), pid: pid.into(), uses_systemd: false, image: Default::default(), channel };
        runtime.await_pods(0).await?;
        // Older runtimes lack this call, and a kubelet then keeps its default of cgroupfs.
        let config = runtime.cri().runtime_config(v1::RuntimeConfigRequest {}).await.ok();
        let driver = config.and_then(|config| config.into_inner().linux).map(|linux| linux.cgroup_driver());
        runtime.uses_systemd = driver == Some(CgroupDriver::Systemd);
        runtime.image = runtime.image_if_absent(WORKLOAD_IMAGE).await?;
        Ok(runtime)
    }

    pub fn cri(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel.clone())
    }

    pub fn pid(&self) -> i32 {
        self.pid.get()
    }

    /// Lists all sandboxes and containers, and gives the lesser count of running ones.
    pub async fn running_pods(&self) -> Result<usize> {
        let sandboxes = self.cri().list_pod_sandbox(v1::ListPodSandboxRequest::default()).await?.into_inner().items;
        let containers =
            self.cri().list_containers(v1::ListContainersRequest::default()).await?.into_inner().containers;
        let ready = sandboxes.iter().filter(|sandbox| sandbox.state() == PodSandboxState::SandboxReady).count();
        Ok(containers
            .iter()
            .filter(|container| container.state() == ContainerState::ContainerRunning)
            .count()
            .min(ready))
    }

    /// Some daemons listen before they can answer.
    async fn await_pods(&self, count: usize) -> Result<()> {
        let began = Instant::now();
        loop {
            let running = self.running_pods().await;
            if running.as_ref().is_ok_and(|running| *running >= count) {
                return Ok(());
            }
            ensure!(began.elapsed() < PATIENCE, Timeout, "{}: {} of {count} pods run", self.name, running?);
            // Asking too often would slow a long recovery, and too seldom would blur a short one.
            sleep(began.elapsed() / 50).await;
        }
    }

    /// The time from the start of the new daemon until it lists that many running pods.
    pub async fn restart(&self, pods: usize) -> Result<Duration> {
        let stopped = timeout(PATIENCE, daemon::stop(self.pid())).await;
        let mut command = stopped.context(|| format!("{}: stop the daemon", self.name))??;
        node::settle().await?;
        let began = Instant::now();
        self.pid.set(command.spawn()?.id().unwrap_or_default().cast_signed());
        self.await_pods(pods).await?;
        Ok(began.elapsed())
    }

    /// Pulls the image unless it is there, and names it by its id, as a kubelet does.
    pub async fn image_if_absent(&self, image: &str) -> Result<v1::ImageSpec> {
        let request = v1::ImageStatusRequest { image: Some(spec(image)), verbose: false };
        let id = match ImageServiceClient::new(self.channel.clone()).image_status(request).await?.into_inner().image {
            Some(present) => present.id,
            None => self.pull(image).await?,
        };
        Ok(v1::ImageSpec { image: id, ..spec(image) })
    }

    pub async fn pull(&self, image: &str) -> Result<String> {
        let request = v1::PullImageRequest { image: Some(spec(image)), ..Default::default() };
        let pulled = ImageServiceClient::new(self.channel.clone()).pull_image(request).await;
        Ok(pulled.context(|| format!("{}: pull {image}", self.name))?.into_inner().image_ref)
    }

    pub async fn remove_image(&self, image: &str) -> Result<()> {
        let request = v1::RemoveImageRequest { image: Some(spec(image)) };
        let removed = ImageServiceClient::new(self.channel.clone()).remove_image(request).await;
        removed.map(drop).context(|| format!("{}: remove {image}", self.name))
    }
}

fn spec(image: &str) -> v1::ImageSpec {
    v1::ImageSpec { image: image.into(), user_specified_image: image.into(), ..Default::default() }
}
