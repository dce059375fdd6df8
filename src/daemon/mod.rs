//! `hull serve`: settings, sockets, and the wiring between the parts.

mod authority;
mod config;
mod folders;
pub mod machine;
mod metrics;
pub mod on_demand;
mod reset;
mod sockets;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

pub use config::Config;
pub use reset::reset;
use tokio::signal::unix::{SignalKind, signal};

use self::folders::{ROOT, RUN};
use crate::cri::image_control::ImageControl;
use crate::cri::images::{ImageIds, ImageService};
use crate::cri::{MAX_REQUEST, RuntimeService, Socket};
use crate::error::{Context, Result};
use crate::network::Network;
use crate::proto::hull::images::v1::images_server::ImagesServer;
use crate::proto::v1::image_service_server::ImageServiceServer;
use crate::runtime::{Owner, Runtime};
use crate::standalone::{ControlService, Duty, Standalone};
use crate::{image, streaming};

const EXIT_PATIENCE: Duration = Duration::from_secs(2);

/// Where a daemon's settings, durable data and runtime files are.
#[derive(Clone, Debug)]
pub struct Paths {
    /// `None` is the default file, which need not exist.
    pub config: Option<PathBuf>,
    pub root: PathBuf,
    pub run: PathBuf,
}

impl Paths {
    /// The socket for `crictl` and the `hull` command.
    pub fn socket(&self) -> PathBuf {
        self.run.join("hull.sock")
    }

    pub fn kubelet_socket(&self) -> PathBuf {
        self.run.join("kubelet.sock")
    }
}

/// The async threads only pass messages, so a few serve any machine, and each extra one costs wake-ups.
pub fn async_runtime() -> tokio::runtime::Builder {
    crate::linux::heap::use_one_arena();
    let mut builder = tokio::runtime::Builder::new_multi_thread();
    builder.worker_threads(std::thread::available_parallelism().map_or(2, |cores| (cores.get() / 2).clamp(1, 4)));
    builder
}

/// Serves until SIGTERM or SIGINT. Pods keep running afterwards. A daemon that is started `on_demand`
/// serves only `hull.sock`, and also leaves when it is no longer needed.
pub async fn serve(paths: &Paths, on_demand: bool) -> Result<()> {
    machine::ensure_root()?;
    machine::ensure_fit(&paths.root)?;
    let config = Config::load(paths.config.as_deref())?;
    rustix::process::umask(0o022.into());
    let _marker = on_demand.then(|| on_demand::mark(&paths.run)).transpose()?;
    if !on_demand {
        on_demand::until_gone(&paths.run).await?;
    }
    let (mut terminate, mut interrupt) = (signal(SignalKind::terminate())?, signal(SignalKind::interrupt())?);
    let ((root, _root_lock), (run, _run_lock)) = (ROOT.claim(&paths.root)?, RUN.claim(&paths.run)?);

    let runtime = open_runtime(&root, &run, &config).await?;
    let images = runtime.images();
    if !on_demand {
        runtime.network().start_collecting();
    }
    let streams = streaming::Server::bind(config.streaming.address).await?;
    metrics::serve(&config.metrics, runtime.clone()).await?;
    config::reload_registries(paths.config.clone(), images.clone());

    let duty =
        if on_demand { Duty::OnDemand } else { Duty::Serve { static_pods: config.standalone.manifests.clone() } };
    let standalone = Standalone::start(runtime.clone(), &root, duty)?;

    let in_use = |chosen: fn(Owner) -> bool| -> ImageIds {
        let (runtime, standalone) = (runtime.clone(), standalone.clone());
        Arc::new(move || &runtime.images_in_use(chosen) | &standalone.image_ids())
    };
    let cri = |socket, foreign| {
        let image_service = ImageServiceServer::new(ImageService::new(images.clone(), foreign));
        RuntimeService::routes(runtime.clone(), streams.clone(), socket)
            .add_service(image_service.max_decoding_message_size(MAX_REQUEST))
    };
    let for_kubelet = cri(Socket::Kubelet, in_use(|owner| owner != Owner::Kubelet));
    let for_all = cri(Socket::All, Arc::new(Default::default))
        .add_service(ImagesServer::new(ImageControl::new(images.clone(), in_use(|_| true))))
        .add_service(ControlService::server(standalone.clone()));
    let (kubelet, all) = (
        (!on_demand).then(|| sockets::Listener::bind(paths.kubelet_socket())).transpose()?,
        sockets::Listener::bind(paths.socket())?,
    );

    tracing::info!(version = env!("CARGO_PKG_VERSION"), socket = %paths.socket().display(), "serving");
    sd_notify::notify(&[sd_notify::NotifyState::Ready]).context(|| "tell systemd that hull is ready")?;
    let other_duty = async {
        match &kubelet {
            Some(kubelet) => kubelet.serve(for_kubelet).await,
            None => on_demand::until_unwanted(&all, &standalone, &run).await,
        }
    };
    tokio::select! {
        () = other_duty => {}
        () = all.serve(for_all) => {}
        _ = terminate.recv() => {}
        _ = interrupt.recv() => {}
    }
    let _ = tokio::time::timeout(EXIT_PATIENCE, runtime.record_endings()).await;
    if on_demand {
        all.hide();
        runtime.network().built_in().retire().await?;
    }
    Ok(())
}

async fn open_runtime(root: &Path, run: &Path, config: &Config) -> Result<Arc<Runtime>> {
    let images = image::Store::open(&root.join("images"), config.registry.clone(), config.images.clone())?;
    let network = Network::open(&root.join("network"), config.cni.clone(), config.network.clone())?;
    Runtime::open(root, run, config.runtime.clone(), config.handler.clone(), images, network).await
}
