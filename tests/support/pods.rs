//! Pods and containers over CRI, with requests shaped as a kubelet's are.

use std::fs;
use std::path::Path;

use hull::proto::v1::{self, ContainerState, NamespaceMode};
use hull::runtime::{DEFAULT_MASKED_PATHS, DEFAULT_READ_ONLY_PATHS};
use tonic::Status;

use super::{Node, eventually, until};

pub const BUSYBOX: &str = "busybox:1.36";

#[derive(Clone)]
pub struct PodSpec {
    pub config: v1::PodSandboxConfig,
    pub handler: String,
}

impl PodSpec {
    /// A pod with its own network, and a pid namespace for each container.
    pub fn new(name: &str) -> Self {
        let metadata = v1::PodSandboxMetadata {
            name: name.into(),
            uid: format!("uid-{name}"),
            namespace: "test".into(),
            attempt: 0,
        };
        let log_directory = format!("/var/log/pods/{name}");
        let config = v1::PodSandboxConfig {
            metadata: Some(metadata),
            hostname: name.into(),
            log_directory,
            ..Default::default()
        };
        Self { config, handler: String::new() }.namespaces(|options| options.set_pid(NamespaceMode::Container))
    }

    /// Quicker, since it runs no CNI plugin.
    pub fn on_host_network(name: &str) -> Self {
        Self::new(name).namespaces(|options| options.set_network(NamespaceMode::Node))
    }

    pub fn with(mut self, change: impl FnOnce(&mut v1::PodSandboxConfig)) -> Self {
        change(&mut self.config);
        self
    }

    pub fn linux(self, change: impl FnOnce(&mut v1::LinuxPodSandboxConfig)) -> Self {
        self.with(|config| change(config.linux.get_or_insert_default()))
    }

    pub fn security(self, change: impl FnOnce(&mut v1::LinuxSandboxSecurityContext)) -> Self {
        self.linux(|linux| change(linux.security_context.get_or_insert_default()))
    }

    pub fn namespaces(self, change: impl FnOnce(&mut v1::NamespaceOption)) -> Self {
        self.security(|context| change(context.namespace_options.get_or_insert_default()))
    }

    pub fn request(&self) -> v1::RunPodSandboxRequest {
        v1::RunPodSandboxRequest { config: Some(self.config.clone()), runtime_handler: self.handler.clone() }
    }
}

#[derive(Clone)]
pub struct ContainerSpec(pub v1::ContainerConfig);

impl ContainerSpec {
    /// A busybox container that runs a shell script.
    pub fn script(name: &str, script: &str) -> Self {
        let owned = |words: &[&str]| words.iter().map(ToString::to_string).collect();
        let config = v1::ContainerConfig {
            metadata: Some(v1::ContainerMetadata { name: name.into(), attempt: 0 }),
            command: owned(&["sh", "-c", script]),
            log_path: format!("{name}/0.log"),
            ..Default::default()
        };
        Self(config).image(BUSYBOX).security(|context| {
            (context.masked_paths, context.readonly_paths) =
                (owned(DEFAULT_MASKED_PATHS), owned(DEFAULT_READ_ONLY_PATHS));
        })
    }

    pub fn sleeper(name: &str) -> Self {
        Self::script(name, "exec sleep 9999")
    }

    pub fn with(mut self, change: impl FnOnce(&mut v1::ContainerConfig)) -> Self {
        change(&mut self.0);
        self
    }

    pub fn image(self, image: &str) -> Self {
        self.with(|config| config.image = Some(v1::ImageSpec { image: image.into(), ..Default::default() }))
    }

    pub fn security(self, change: impl FnOnce(&mut v1::LinuxContainerSecurityContext)) -> Self {
        self.with(|config| change(config.linux.get_or_insert_default().security_context.get_or_insert_default()))
    }

    pub fn resources(self, change: impl FnOnce(&mut v1::LinuxContainerResources)) -> Self {
        self.with(|config| change(config.linux.get_or_insert_default().resources.get_or_insert_default()))
    }

    pub fn mount(self, source: impl AsRef<Path>, destination: &str) -> Self {
        self.mount_with(source, destination, |_| {})
    }

    pub fn mount_with(self, source: impl AsRef<Path>, destination: &str, change: impl FnOnce(&mut v1::Mount)) -> Self {
        let host_path = source.as_ref().to_str().unwrap().into();
        let mut mount = v1::Mount { host_path, container_path: destination.into(), ..Default::default() };
        change(&mut mount);
        self.with(|config| config.mounts.push(mount))
    }
}

#[derive(Clone)]
pub struct Pod<'a> {
    pub node: &'a Node,
    pub id: String,
    pub spec: PodSpec,
}

#[derive(Clone)]
pub struct Container<'a> {
    pub node: &'a Node,
    pub id: String,
}

/// A number from the verbose part of a status.
fn detail(info: &std::collections::BTreeMap<String, String>, key: &str) -> i32 {
    serde_json::from_str::<serde_json::Value>(&info["info"]).unwrap()[key].as_i64().unwrap() as i32
}

impl Node {
    pub async fn try_pod(&self, spec: PodSpec) -> Result<Pod<'_>, Status> {
        let id = self.cri().run_pod_sandbox(spec.request()).await?.into_inner().pod_sandbox_id;
        Ok(Pod { node: self, id, spec })
    }

    pub async fn pod(&self, spec: PodSpec) -> Pod<'_> {
        self.try_pod(spec).await.unwrap()
    }
}

impl<'a> Pod<'a> {
    pub fn reference(&self) -> v1::SandboxId {
        v1::SandboxId { pod_sandbox_id: self.id.clone() }
    }

    /// Pulls the image, and gives the container the pod's namespace options unless it has its own.
    pub async fn request(&self, spec: ContainerSpec) -> v1::CreateContainerRequest {
        self.node.pull(&spec.0.image.as_ref().unwrap().image).await;
        let pods = self.spec.config.linux.clone().unwrap().security_context.unwrap().namespace_options;
        let spec = spec.security(|context| context.namespace_options = context.namespace_options.take().or(pods));
        v1::CreateContainerRequest {
            pod_sandbox_id: self.id.clone(),
            config: Some(spec.0),
            sandbox_config: Some(self.spec.config.clone()),
        }
    }

    pub async fn try_create(&self, spec: ContainerSpec) -> Result<Container<'a>, Status> {
        let request = self.request(spec).await;
        Ok(Container {
            node: self.node,
            id: self.node.cri().create_container(request).await?.into_inner().container_id,
        })
    }

    /// Creates a container and starts it.
    pub async fn start(&self, spec: ContainerSpec) -> Container<'a> {
        let container = self.try_create(spec).await.unwrap();
        container.try_start().await.unwrap();
        container
    }

    /// Runs a container to its end, which must be success. Returns its standard output, trimmed.
    pub async fn output_of(&self, spec: ContainerSpec) -> String {
        let container = self.start(spec).await;
        let (code, output, errors) =
            (container.exited().await.exit_code, container.log("stdout").await, container.log("stderr").await);
        assert_eq!(code, 0, "{output}{errors}");
        let _ = fs::remove_file(container.status().await.log_path);
        container.remove().await;
        output.trim_end().into()
    }

    async fn verbose_status(&self) -> v1::PodSandboxStatusResponse {
        let request = v1::PodSandboxStatusRequest { pod_sandbox_id: self.id.clone(), verbose: true };
        self.node.cri().pod_sandbox_status(request).await.unwrap().into_inner()
    }

    pub async fn status(&self) -> v1::PodSandboxStatus {
        self.verbose_status().await.status.unwrap()
    }

    pub async fn is_ready(&self) -> bool {
        self.status().await.state() == v1::PodSandboxState::SandboxReady
    }

    pub async fn ip(&self) -> String {
        self.status().await.network.unwrap().ip
    }

    pub async fn pause_pid(&self) -> i32 {
        detail(&self.verbose_status().await.info, "pid")
    }

    pub async fn shim_pid(&self) -> i32 {
        detail(&self.verbose_status().await.info, "shimPid")
    }

    pub async fn stop(&self) {
        self.node.cri().stop_pod_sandbox(self.reference()).await.unwrap();
    }

    pub async fn remove(&self) {
        self.node.cri().remove_pod_sandbox(self.reference()).await.unwrap();
    }
}

impl Container<'_> {
    pub fn reference(&self) -> v1::ContainerId {
        v1::ContainerId { container_id: self.id.clone() }
    }

    pub async fn try_start(&self) -> Result<(), Status> {
        self.node.cri().start_container(self.reference()).await.map(drop)
    }

    async fn ask_status(&self, verbose: bool) -> v1::ContainerStatusResponse {
        self.node
            .cri()
            .container_status(v1::ContainerStatusRequest { container_id: self.id.clone(), verbose })
            .await
            .unwrap()
            .into_inner()
    }

    pub async fn status(&self) -> v1::ContainerStatus {
        self.ask_status(false).await.status.unwrap()
    }

    pub async fn pid(&self) -> i32 {
        detail(&self.ask_status(true).await.info, "pid")
    }

    pub async fn exited(&self) -> v1::ContainerStatus {
        eventually("the container exits", async || {
            Some(self.status().await).filter(|status| status.state() == ContainerState::ContainerExited)
        })
        .await
    }

    /// Waits for the exit, and returns its code and reason.
    pub async fn ending(&self) -> (i32, String) {
        let status = self.exited().await;
        (status.exit_code, status.reason)
    }

    /// One stream of the log, put together again as a kubelet would.
    pub async fn log(&self, stream: &str) -> String {
        Self::read_log(Path::new(&self.status().await.log_path), stream)
    }

    pub fn read_log(path: &Path, wanted: &str) -> String {
        let text = String::from_utf8_lossy(&fs::read(path).unwrap()).into_owned();
        let mut joined = String::new();
        // The last record may still be on its way.
        for record in text.split_inclusive('\n').filter_map(|line| line.strip_suffix('\n')) {
            let [time, stream, tag, content] = record.splitn(4, ' ').collect::<Vec<_>>()[..] else {
                panic!("bad record {record:?}")
            };
            assert!(
                time.ends_with('Z') && ["stdout", "stderr"].contains(&stream) && ["F", "P"].contains(&tag),
                "bad record {record:?}"
            );
            if stream == wanted {
                joined.extend([content, if tag == "F" { "\n" } else { "" }]);
            }
        }
        joined
    }

    pub async fn await_output(&self, text: &str) {
        until(&format!("the container prints {text:?}"), async || self.log("stdout").await.contains(text)).await;
    }

    pub async fn try_exec(&self, script: &str, timeout: i64) -> Result<v1::ExecSyncResponse, Status> {
        let request = v1::ExecSyncRequest {
            container_id: self.id.clone(),
            cmd: ["sh", "-c", script].map(Into::into).into(),
            timeout,
        };
        Ok(self.node.cri().exec_sync(request).await?.into_inner())
    }

    /// Runs a script that must succeed, and returns its standard output, trimmed.
    pub async fn exec(&self, script: &str) -> String {
        let result = self.try_exec(script, 0).await.unwrap();
        assert_eq!(result.exit_code, 0, "{script}: {}", String::from_utf8_lossy(&result.stderr));
        String::from_utf8_lossy(&result.stdout).trim_end().into()
    }

    /// Runs a script that must fail, and returns its standard error.
    pub async fn exec_fails(&self, script: &str) -> String {
        let result = self.try_exec(script, 0).await.unwrap();
        assert_ne!(result.exit_code, 0, "{script} succeeded");
        String::from_utf8_lossy(&result.stderr).into()
    }

    pub async fn stop(&self, timeout: i64) {
        self.node
            .cri()
            .stop_container(v1::StopContainerRequest { container_id: self.id.clone(), timeout })
            .await
            .unwrap();
    }

    pub async fn remove(&self) {
        self.node.cri().remove_container(self.reference()).await.unwrap();
    }
}
