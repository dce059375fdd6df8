//! A throwaway node for each test, with the real daemon, a registry and a CNI configuration.

use std::cell::RefCell;
use std::fs::{self, File};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::{env, thread};

use hull::proto::v1;
use hull::proto::v1::image_service_client::ImageServiceClient;
use hull::proto::v1::runtime_service_client::RuntimeServiceClient;
use tonic::transport::Channel;

use super::leaks::Baseline;
use super::{repository, until};

const INSIDE: &str = "HULL_TEST_INSIDE";
const PASSED: &str = "the test passed inside its node";

/// Runs `test` on a node of its own, by running this executable again inside `lab/testnode`.
/// Afterwards every pod is removed, and nothing may be left.
pub fn on_node(test: impl AsyncFnOnce(&Node)) {
    let name = thread::current().name().expect("a test has a name").to_owned();
    if env::var_os(INSIDE).is_none() {
        let mut command = Command::new(repository().join("lab/testnode"));
        command.arg(env::current_exe().unwrap()).args(["--exact", &name, "--nocapture"]).env(INSIDE, "1");
        let output = command.stdin(Stdio::null()).output().unwrap();
        let said = [output.stdout, output.stderr].map(|bytes| String::from_utf8_lossy(&bytes).into_owned()).concat();
        println!("{said}");
        return assert!(output.status.success() && said.contains(PASSED), "{name} failed inside its node");
    }
    tokio::runtime::Builder::new_multi_thread().worker_threads(1).enable_all().build().unwrap().block_on(async {
        let node = Node::start().await;
        test(&node).await;
        node.assert_nothing_leaks().await;
    });
    println!("{PASSED}");
}

/// The daemon uses its default folders, which the node has to itself.
pub struct Node {
    /// An empty folder on disk for the test's own files.
    pub scratch: PathBuf,
    daemon: RefCell<Option<Child>>,
    registry: Child,
    channels: RefCell<Vec<Channel>>,
    baseline: RefCell<Baseline>,
}

impl Node {
    pub const SOCKET: &str = "/run/hull/hull.sock";
    pub const KUBELET_SOCKET: &str = "/run/hull/kubelet.sock";
    pub const CNI_FILE: &str = "/etc/cni/net.d/10-lab.conflist";
    /// See `src/fault.rs`.
    pub const FAULTS: &str = "/run/faults";

    /// The folder that `lab/registry build` filled.
    pub fn images() -> PathBuf {
        env::var_os("HULL_TEST_IMAGES").map_or(repository().join("target/lab/registry"), PathBuf::from)
    }

    async fn start() -> Self {
        let scratch = Path::new(&env::var_os("NODE").expect("lab/testnode sets NODE")).join("scratch");
        for folder in [scratch.as_path(), Path::new(Self::FAULTS), Path::new("/etc/cni/net.d")] {
            fs::create_dir_all(folder).unwrap();
        }
        fs::copy(repository().join("lab/bridge.conflist"), Self::CNI_FILE).unwrap();
        let registry = serve_registry(&scratch);
        let node = Self {
            scratch,
            daemon: None.into(),
            registry,
            channels: Default::default(),
            baseline: Baseline::take().into(),
        };
        node.set_settings("");
        node.start_daemon().await;
        until("the registry listens", async || TcpStream::connect("127.0.0.1:5000").is_ok()).await;
        node
    }

    /// Writes the settings file: the lab's, with `extra` after it.
    pub fn set_settings(&self, extra: &str) {
        let lab = fs::read_to_string(repository().join("lab/hull.toml")).unwrap();
        fs::write("/etc/hull/config.toml", format!("{lab}\n{extra}")).unwrap();
    }

    /// The `hull` command.
    pub fn hull(&self) -> Command {
        let mut command = Command::new(env!("CARGO_BIN_EXE_hull"));
        command.env("HULL_FAULTS", Self::FAULTS).stdin(Stdio::null());
        command
    }

    pub async fn start_daemon(&self) {
        self.start_daemon_as(self.hull().arg("serve")).await;
    }

    pub async fn start_daemon_as(&self, command: &mut Command) {
        let log = File::options().create(true).append(true).open(self.log_path()).unwrap();
        let mut daemon = command.stdout(log.try_clone().unwrap()).stderr(log).spawn().unwrap();
        let mut channels = Vec::new();
        for socket in [Self::SOCKET, Self::KUBELET_SOCKET] {
            let connect = async || {
                assert!(daemon.try_wait().unwrap().is_none(), "the daemon ended");
                hull::cli::connect::channel(Path::new(socket)).await.ok()
            };
            channels.push(super::eventually("the daemon listens", connect).await);
        }
        self.channels.replace(channels);
        assert!(self.daemon.replace(Some(daemon)).is_none(), "a daemon was already running");
    }

    /// Ends the daemon with SIGKILL.
    pub fn kill_daemon(&self) {
        if let Some(mut daemon) = self.daemon.take() {
            daemon.kill().unwrap();
            daemon.wait().unwrap();
        }
    }

    pub async fn restart(&self) {
        self.kill_daemon();
        self.start_daemon().await;
    }

    pub async fn restart_with(&self, extra_settings: &str) {
        self.set_settings(extra_settings);
        self.restart().await;
    }

    pub fn daemon_pid(&self) -> u32 {
        self.daemon.borrow().as_ref().expect("the daemon runs").id()
    }

    fn log_path(&self) -> PathBuf {
        self.scratch.with_file_name("hull.log")
    }

    pub fn daemon_log(&self) -> String {
        fs::read_to_string(self.log_path()).unwrap_or_default()
    }

    pub fn channel(&self) -> Channel {
        self.channels.borrow()[0].clone()
    }

    pub fn kubelet_channel(&self) -> Channel {
        self.channels.borrow()[1].clone()
    }

    pub fn cri(&self) -> RuntimeServiceClient<Channel> {
        RuntimeServiceClient::new(self.channel()).max_decoding_message_size(16 << 20)
    }

    pub fn image_service(&self) -> ImageServiceClient<Channel> {
        ImageServiceClient::new(self.channel())
    }

    /// Pulls an image unless it is present, and returns its id.
    pub async fn pull(&self, image: &str) -> String {
        let image = Some(v1::ImageSpec { image: image.into(), ..Default::default() });
        let status = v1::ImageStatusRequest { image: image.clone(), verbose: false };
        if let Some(present) = self.image_service().image_status(status).await.unwrap().into_inner().image {
            return present.id;
        }
        self.image_service()
            .pull_image(v1::PullImageRequest { image, ..Default::default() })
            .await
            .unwrap()
            .into_inner()
            .image_ref
    }

    pub async fn sandboxes(&self) -> Vec<v1::PodSandbox> {
        self.cri().list_pod_sandbox(v1::ListPodSandboxRequest::default()).await.unwrap().into_inner().items
    }

    pub async fn containers(&self) -> Vec<v1::Container> {
        self.cri().list_containers(v1::ListContainersRequest::default()).await.unwrap().into_inner().containers
    }

    /// Makes the leak check start from now, for a test that has set up more than the daemon.
    pub fn accept_present_state(&self) {
        self.baseline.replace(Baseline::take());
    }

    /// Removes every sandbox, and waits until the kernel and the folders show nothing of them.
    pub async fn assert_nothing_leaks(&self) {
        if self.daemon.borrow().is_none() {
            self.start_daemon().await;
        }
        for sandbox in self.sandboxes().await {
            self.cri().remove_pod_sandbox(v1::SandboxId { pod_sandbox_id: sandbox.id }).await.unwrap();
        }
        let baseline = self.baseline.borrow().clone();
        baseline.assert_restored(self.daemon_pid(), &self.scratch).await;
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if thread::panicking() {
            eprintln!("--- the daemon's log:\n{}", self.daemon_log());
        }
        self.kill_daemon();
        let _ = self.registry.kill().and_then(|()| self.registry.wait());
    }
}

fn serve_registry(scratch: &Path) -> Child {
    let settings = scratch.with_file_name("registry.yml");
    let content = serde_json::json!({
        "version": "0.1",
        "log": {"level": "error", "accesslog": {"disabled": true}},
        "storage": {"filesystem": {"rootdirectory": Node::images()}},
        "http": {"addr": "127.0.0.1:5000"},
    });
    fs::write(&settings, content.to_string()).unwrap();
    let mut command = Command::new("docker-registry");
    command
        .arg("serve")
        .arg(settings)
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .expect("`make test` installs docker-registry")
}
