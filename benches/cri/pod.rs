//! One pod, asked for the way a kubelet asks for a Burstable pod with a service account.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU32, Ordering::Relaxed};
use std::time::{Duration, Instant};

use futures_util::future::try_join_all;
use hull::ensure;
use hull::error::{Context, Result};
use hull::linux::files;
use hull::proto::v1::{self, NamespaceMode, security_profile::ProfileType};
use tokio::time::timeout;

use crate::node::{self, FILE_CHANGED, Watch};
use crate::runtime::Runtime;

/// In the arguments of every process of a workload, and of no other.
pub const WORKLOAD: &str = "sleep 86400";
pub const PATIENCE: Duration = Duration::from_secs(300);
const LOG: &str = "app/0.log";
const NAME_LABEL: &str = "io.kubernetes.container.name";
const MASKED: &str = "/proc/asound /proc/acpi /proc/interrupts /proc/kcore /proc/keys /proc/latency_stats \
    /proc/timer_list /proc/timer_stats /proc/sched_debug /proc/scsi /sys/firmware /sys/devices/virtual/powercap";
const READ_ONLY: &str = "/proc/bus /proc/fs /proc/irq /proc/sys /proc/sysrq-trigger";

pub struct Pod<'a> {
    pub runtime: &'a Runtime,
    /// The kubelet's files for this pod, and its logs.
    pub folder: PathBuf,
    cgroup: String,
    sandbox: v1::PodSandboxConfig,
    containers: Vec<v1::ContainerConfig>,
    pub sandbox_id: String,
    container_ids: Vec<String>,
}

impl<'a> Pod<'a> {
    /// Does all that a kubelet does before its first call. None of it is timed.
    pub fn prepare(runtime: &'a Runtime, network: NamespaceMode) -> Result<Self> {
        static COUNT: AtomicU32 = AtomicU32::new(0);
        let uid = format!("{:08x}-0000-4000-8000-{:012x}", std::process::id(), COUNT.fetch_add(1, Relaxed));
        let folder = Path::new("/var/lib/kubelet/bench").join(&uid);
        fs::create_dir_all(folder.join("app"))?;
        fs::create_dir_all(folder.join("token"))?;
        fs::write(folder.join("etc-hosts"), "127.0.0.1 localhost\n")?;
        fs::write(folder.join("termination-log"), "")?;
        let cgroup = match runtime.uses_systemd {
            true => format!(
                "/kubepods.slice/kubepods-burstable.slice/kubepods-burstable-pod{}.slice",
                uid.replace('-', "_")
            ),
            false => format!("/kubepods/burstable/pod{uid}"),
        };
        node::create_cgroup(&cgroup).context(|| format!("create the cgroup {cgroup}"))?;
        let namespaces =
            v1::NamespaceOption { network: network.into(), pid: NamespaceMode::Container.into(), ..Default::default() };
        let sandbox = sandbox_config(&uid, &folder, &cgroup, &namespaces);
        let container = container_config(&sandbox, &runtime.image, &folder, namespaces);
        let pod = Self {
            runtime,
            folder,
            cgroup,
            sandbox,
            containers: vec![container],
            sandbox_id: String::new(),
            container_ids: Vec::new(),
        };
        Ok(pod.running("echo ready"))
    }

    /// The workload runs `script`, then waits for SIGTERM. It sees the folder's `token` at `$TOKEN`.
    pub fn running(mut self, script: &str) -> Self {
        self.container().command =
            vec!["sh".into(), "-c".into(), format!("trap 'exit 0' TERM; {script}; {WORKLOAD} & wait")];
        self
    }

    pub fn container(&mut self) -> &mut v1::ContainerConfig {
        &mut self.containers[0]
    }

    pub fn container_id(&self) -> String {
        self.container_ids[0].clone()
    }

    fn security(&mut self) -> &mut v1::LinuxContainerSecurityContext {
        self.container().linux.get_or_insert_default().security_context.get_or_insert_default()
    }

    pub fn with_containers(mut self, count: usize) -> Self {
        for index in 1..count {
            let (mut other, name) = (self.container().clone(), format!("app-{index}"));
            other.log_path = format!("app/{name}.log");
            other.labels.insert(NAME_LABEL.into(), name.clone());
            other.metadata = Some(v1::ContainerMetadata { name, attempt: 0 });
            self.containers.push(other);
        }
        self
    }

    pub fn with_mounts(mut self, count: usize) -> Result<Self> {
        for index in self.container().mounts.len()..count {
            let volume = self.folder.join(format!("volume-{index}"));
            fs::create_dir(&volume)?;
            self.container().mounts.push(v1::Mount::bind(&volume, &format!("/mnt/{index}"), index % 2 == 0));
        }
        Ok(self)
    }

    pub fn with_seccomp(mut self) -> Self {
        self.security().seccomp = profile(ProfileType::RuntimeDefault);
        self
    }

    /// Each pod has a range of its own, and its volumes are id-mapped.
    pub fn with_user_namespace(mut self) -> Self {
        static RANGE: AtomicU32 = AtomicU32::new(1);
        let ids = vec![v1::IdMapping { host_id: RANGE.fetch_add(1, Relaxed) << 16, container_id: 0, length: 1 << 16 }];
        for mount in &mut self.container().mounts {
            (mount.uid_mappings, mount.gid_mappings) = (ids.clone(), ids.clone());
        }
        let namespaces = self.security().namespace_options.get_or_insert_default();
        namespaces.userns_options =
            Some(v1::UserNamespace { mode: NamespaceMode::Pod.into(), uids: ids.clone(), gids: ids });
        let namespaces = Some(namespaces.clone());
        self.sandbox.linux.get_or_insert_default().security_context.get_or_insert_default().namespace_options =
            namespaces;
        self
    }

    pub fn with_image(mut self, image: v1::ImageSpec) -> Self {
        self.container().image = Some(image);
        self
    }

    pub async fn started(mut self) -> Result<Self> {
        self.start().await?;
        Ok(self)
    }

    /// The time from the first call until each workload's first line is in its log.
    pub async fn start(&mut self) -> Result<Duration> {
        let _watch = Watch::new(&self.folder.join("app"))?;
        let began = Instant::now();
        self.launch().await?;
        let first_line = async {
            loop {
                let changed = FILE_CHANGED.notified();
                if self.logs_end_near("ready\n") {
                    return began.elapsed();
                }
                changed.await;
            }
        };
        timeout(PATIENCE, first_line).await.context(|| format!("{}: wait for the first line", self.runtime.name))
    }

    /// Gives the moment just before the last StartContainer.
    pub async fn launch(&mut self) -> Result<Instant> {
        let (mut cri, name) = (self.runtime.cri(), &self.runtime.name);
        let request = v1::RunPodSandboxRequest { config: Some(self.sandbox.clone()), ..Default::default() };
        self.sandbox_id = cri.run_pod_sandbox(request).await.context(|| name)?.into_inner().pod_sandbox_id;
        let mut starting = Instant::now();
        for config in &self.containers {
            let request = v1::CreateContainerRequest {
                pod_sandbox_id: self.sandbox_id.clone(),
                config: Some(config.clone()),
                sandbox_config: Some(self.sandbox.clone()),
            };
            let container = cri.create_container(request).await.context(|| name)?.into_inner();
            self.container_ids.push(container.container_id.clone());
            starting = Instant::now();
            cri.start_container(container).await.context(|| name)?;
        }
        Ok(starting)
    }

    pub fn log(&self) -> PathBuf {
        self.folder.join(LOG)
    }

    /// Whether the last bytes of every container's log hold the text.
    pub fn logs_end_near(&self, text: &str) -> bool {
        let holds = |container: &v1::ContainerConfig| {
            let (file, mut tail) = (File::open(self.folder.join(&container.log_path)).ok()?, [0; 128]);
            let count = file.read_at(&mut tail, file.metadata().ok()?.len().saturating_sub(128)).ok()?;
            memchr::memmem::find(&tail[..count], text.as_bytes())
        };
        self.containers.iter().all(|container| holds(container).is_some())
    }

    /// The time that the kubelet's calls take. After a failed start, it removes what there is.
    pub async fn remove(&self) -> Result<Duration> {
        let (mut cri, name) = (self.runtime.cri(), &self.runtime.name);
        ensure!(!self.sandbox_id.is_empty(), NotFound, "{name}: the pod has no sandbox");
        let sandbox = v1::SandboxId { pod_sandbox_id: self.sandbox_id.clone() };
        let stop = async |container_id| {
            self.runtime.cri().stop_container(v1::StopContainerRequest { container_id, timeout: 30 }).await
        };
        let began = Instant::now();
        try_join_all(self.container_ids.iter().cloned().map(stop)).await.context(|| name)?;
        cri.stop_pod_sandbox(sandbox.clone()).await.context(|| name)?;
        for container_id in self.container_ids.iter().cloned() {
            cri.remove_container(v1::ContainerId { container_id }).await.context(|| name)?;
        }
        cri.remove_pod_sandbox(sandbox).await.context(|| name)?;
        Ok(began.elapsed())
    }
}

impl Drop for Pod<'_> {
    fn drop(&mut self) {
        drop(node::remove_cgroup(&self.cgroup));
        drop(files::remove_tree(&self.folder));
    }
}

fn pairs(pairs: &[(&str, &str)]) -> BTreeMap<String, String> {
    pairs.iter().map(|(key, value)| (key.to_string(), value.to_string())).collect()
}

fn words(text: &str) -> Vec<String> {
    text.split_whitespace().map(str::to_owned).collect()
}

fn profile(kind: ProfileType) -> Option<v1::SecurityProfile> {
    Some(v1::SecurityProfile { profile_type: kind.into(), ..Default::default() })
}

fn resources() -> v1::LinuxContainerResources {
    v1::LinuxContainerResources {
        cpu_period: 100_000,
        cpu_shares: 102,
        memory_limit_in_bytes: 512 << 20,
        ..Default::default()
    }
}

fn sandbox_config(uid: &str, folder: &Path, cgroup: &str, namespaces: &v1::NamespaceOption) -> v1::PodSandboxConfig {
    let name = format!("bench-{}", &uid[uid.len() - 6..]);
    let labels = [
        ("app", "bench"),
        ("io.kubernetes.pod.name", &name),
        ("io.kubernetes.pod.namespace", "default"),
        ("io.kubernetes.pod.uid", uid),
    ];
    v1::PodSandboxConfig {
        hostname: if namespaces.network() == NamespaceMode::Node { String::new() } else { name.clone() },
        log_directory: folder.to_string_lossy().into(),
        dns_config: Some(v1::DnsConfig {
            servers: words("10.96.0.10"),
            searches: words("default.svc.cluster.local svc.cluster.local cluster.local"),
            options: words("ndots:5"),
        }),
        labels: pairs(&labels),
        annotations: pairs(&[
            ("kubernetes.io/config.seen", "2027-01-01T00:00:00.000000000Z"),
            ("kubernetes.io/config.source", "api"),
        ]),
        linux: Some(v1::LinuxPodSandboxConfig {
            cgroup_parent: cgroup.into(),
            security_context: Some(v1::LinuxSandboxSecurityContext {
                namespace_options: Some(namespaces.clone()),
                seccomp: profile(ProfileType::RuntimeDefault),
                ..Default::default()
            }),
            overhead: Some(Default::default()),
            resources: Some(resources()),
            ..Default::default()
        }),
        metadata: Some(v1::PodSandboxMetadata { name, uid: uid.into(), namespace: "default".into(), attempt: 0 }),
        ..Default::default()
    }
}

fn container_config(
    sandbox: &v1::PodSandboxConfig,
    image: &v1::ImageSpec,
    folder: &Path,
    namespaces: v1::NamespaceOption,
) -> v1::ContainerConfig {
    const TOKEN: &str = "/var/run/secrets/kubernetes.io/serviceaccount";
    let environment = pairs(&[
        ("KUBERNETES_PORT", "tcp://10.96.0.1:443"),
        ("KUBERNETES_SERVICE_HOST", "10.96.0.1"),
        ("KUBERNETES_SERVICE_PORT", "443"),
        ("TOKEN", TOKEN),
    ]);
    v1::ContainerConfig {
        metadata: Some(v1::ContainerMetadata { name: "app".into(), attempt: 0 }),
        image: Some(image.clone()),
        envs: environment.into_iter().map(|(key, value)| v1::KeyValue { key, value: value.into() }).collect(),
        mounts: vec![
            v1::Mount::bind(&folder.join("token"), TOKEN, true),
            v1::Mount::bind(&folder.join("etc-hosts"), "/etc/hosts", false),
            v1::Mount::bind(&folder.join("termination-log"), "/dev/termination-log", false),
        ],
        labels: sandbox.labels.clone().into_iter().chain(pairs(&[(NAME_LABEL, "app")])).collect(),
        annotations: pairs(&[
            ("io.kubernetes.container.hash", "5f0c1d2e"),
            ("io.kubernetes.container.restartCount", "0"),
            ("io.kubernetes.container.terminationMessagePath", "/dev/termination-log"),
            ("io.kubernetes.container.terminationMessagePolicy", "File"),
            ("io.kubernetes.pod.terminationGracePeriod", "30"),
        ]),
        log_path: LOG.into(),
        linux: Some(v1::LinuxContainerConfig {
            resources: Some(v1::LinuxContainerResources { oom_score_adj: 990, ..resources() }),
            security_context: Some(v1::LinuxContainerSecurityContext {
                namespace_options: Some(namespaces),
                run_as_user: Some(v1::Int64Value { value: 0 }),
                masked_paths: words(MASKED),
                readonly_paths: words(READ_ONLY),
                seccomp: profile(ProfileType::Unconfined),
                ..Default::default()
            }),
        }),
        ..Default::default()
    }
}
