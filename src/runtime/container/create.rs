//! Creating a container: everything short of its process, so that a start has little left to do or fail.

use std::sync::Arc;

use aws_lc_rs::digest::{SHA256, digest};
use prost::Message;

use super::Container;
use super::rootfs::{self, Contents};
use crate::error::{Context, Result};
use crate::image::Image;
use crate::linux::cgroup::validate_limits;
use crate::linux::{files, now};
use crate::proto::v1::{self, ContainerEventType, ContainerState, NamespaceMode};
use crate::runtime::records::{self, Object};
use crate::runtime::sandbox::Isolation;
use crate::runtime::{HOST_IMAGE, Owner, Runtime, Sandbox, new_id, signals, spec};
use crate::shim::protocol::PidMode;
use crate::{bail, ensure, error, fault, task};

/// A checked request, with its images held.
struct Plan {
    record: records::Container,
    config: v1::ContainerConfig,
    image: Option<Arc<Image>>,
    sandbox: Arc<Sandbox>,
    /// The path of the pid namespace to join.
    pid_namespace: Option<String>,
}

impl Runtime {
    /// Creates a container. Repeating a request returns the container that the first one made.
    pub async fn create_container(
        self: &Arc<Self>,
        sandbox: &Arc<Sandbox>,
        config: v1::ContainerConfig,
    ) -> Result<Arc<Container>> {
        let metadata = config.metadata.clone().unwrap_or_default();
        ensure!(!metadata.name.is_empty(), Invalid, "create container: its metadata needs a name");
        let (runtime, sandbox, name) = (self.clone(), sandbox.clone(), metadata.name.clone());
        let create = task::detached(async move {
            let _turn = runtime.names.take_turn(format!("{metadata:?} {:?}", pod_name(&sandbox))).await;
            let request_digest = digest(&SHA256, &config.encode_to_vec()).as_ref().to_vec();
            match runtime.container_named(&sandbox, &metadata) {
                Some(first) if first.is_result_of(&sandbox, &request_digest) => Ok(first),
                Some(first) => bail!(AlreadyExists, "container {} has the same name and attempt", first.id()),
                None => runtime.build(runtime.plan(sandbox, config, request_digest)?).await,
            }
        });
        create.await.context(|| format!("create container {name}")).map_err(rootfs::lead_with_reason)
    }

    fn container_named(&self, sandbox: &Sandbox, metadata: &v1::ContainerMetadata) -> Option<Arc<Container>> {
        self.containers.first(|other| {
            pod_name(&other.sandbox) == pod_name(sandbox)
                && other.config.metadata.as_ref() == Some(metadata)
                && sandbox.owner().shares_names_with(other.sandbox.owner())
        })
    }

    fn plan(&self, sandbox: Arc<Sandbox>, mut config: v1::ContainerConfig, request_digest: Vec<u8>) -> Result<Plan> {
        sandbox.ensure_ready()?;
        ensure!(
            !config.log_path.split('/').any(|part| part == ".."),
            Invalid,
            "the log path {:?} leaves the pod's log directory",
            config.log_path
        );
        let linux = config.linux.get_or_insert_default();
        linux.resources.as_ref().map(validate_limits).transpose()?;
        let options = linux.security_context.as_ref().and_then(|context| context.namespace_options.as_ref());
        let users = Isolation::users_of(options.and_then(|options| options.userns_options.as_ref()))?;
        ensure!(
            users.is_none() || users == sandbox.isolation.users,
            Invalid,
            "its user namespace differs from the sandbox's"
        );
        let (pid, target) = self.choose_pid_namespace(&sandbox, options)?;

        let name = config.image.as_ref().map(|spec| spec.image.clone()).unwrap_or_default();
        ensure!(!name.is_empty(), Invalid, "no image was given");
        let image =
            (sandbox.owner() != Owner::Standalone || name != HOST_IMAGE).then(|| self.images.get(&name)).transpose()?;
        let mut layers = vec![image.as_ref().map(|image| image.layers.clone()).unwrap_or_default()];
        for spec in config.mounts.iter().filter_map(rootfs::image_of) {
            layers.push(self.images.get(&spec.image).context(|| rootfs::IMAGE_VOLUME_FAILED)?.layers.clone());
        }
        let (image_id, image_name, image_digest) = match &image {
            Some(image) => image_names(image, config.image.as_ref()),
            None => (name.clone(), name.clone(), name),
        };
        let holder = target.as_ref().map_or(sandbox.pid(), |target| target.pid());
        let pid_namespace = holder.filter(|_| pid == PidMode::Shared).map(|pid| format!("/proc/{pid}/ns/pid"));
        let record = records::Container {
            id: new_id(),
            sandbox_id: sandbox.id().into(),
            config: Some(stored(&config)),
            request_digest,
            created_at: now(),
            image_id,
            image_name,
            image_digest,
            layers: layers.into_iter().map(|diff_ids| records::Layers { diff_ids }).collect(),
            stop_signal: stop_signal(&config, image.as_deref())?,
            pid: pid.into(),
            pid_target: target.map(|target| target.id().to_owned()).unwrap_or_default(),
            ..Default::default()
        };
        Ok(Plan { record, config, image, sandbox, pid_namespace })
    }

    /// The mode, and the container that made the namespace if it is neither this one nor the pod.
    fn choose_pid_namespace(
        &self,
        sandbox: &Arc<Sandbox>,
        options: Option<&v1::NamespaceOption>,
    ) -> Result<(PidMode, Option<Arc<Container>>)> {
        let pods = sandbox.isolation.pid;
        let Some(options) = options else { return Ok((pods, None)) };
        match (NamespaceMode::try_from(options.pid), pods) {
            (Ok(NamespaceMode::Container), _) => Ok((PidMode::Own, None)),
            (Ok(NamespaceMode::Pod | NamespaceMode::Node), PidMode::Host)
            | (Ok(NamespaceMode::Pod), PidMode::Shared) => Ok((pods, None)),
            (Ok(NamespaceMode::Target), _) => {
                let target = self.containers.find(&options.target_id, |other| Arc::ptr_eq(&other.sandbox, sandbox));
                let target = target.context(|| "find the pid namespace's target in this pod")?;
                target.ensure_running()?;
                Ok(match target.record.pid() {
                    PidMode::Own => (PidMode::Shared, Some(target)),
                    mode => (mode, self.containers.get(&target.record.pid_target)),
                })
            }
            _ => bail!(Invalid, "its pid namespace mode must be CONTAINER, TARGET, or the sandbox's own"),
        }
    }

    async fn build(self: &Arc<Self>, plan: Plan) -> Result<Arc<Container>> {
        let leases =
            plan.record.layers.iter().map(|layers| self.images.lease(&layers.diff_ids)).collect::<Result<Vec<_>>>()?;
        self.probes.check(&plan.config.mounts).await?;
        let sandbox = plan.sandbox.clone();
        let _gate = sandbox.gate.read().await;
        sandbox.ensure_ready()?;

        let (intent, contents) = (plan.record.clone(), leases.iter().map(|lease| lease.folders()).collect());
        let (record, built) = match self.assemble(Arc::new(plan), contents).await {
            Ok(record) => (record, Ok(())),
            Err(cause) => (intent, Err(cause)),
        };
        let container = Container::new(record, &sandbox, leases, &self.folders, true);
        if let Err(cause) = built {
            if self.remove_container(&container).await.is_err() {
                self.discard_container(&container);
            }
            return Err(cause);
        }
        self.register(&container);
        self.announce(ContainerEventType::ContainerCreatedEvent, container.id(), &sandbox);
        Ok(container)
    }

    /// Makes the cgroup and the root side by side, then the spec. Returns the finished record.
    async fn assemble(self: &Arc<Self>, plan: Arc<Plan>, contents: Contents) -> Result<records::Container> {
        let runtime = self.clone();
        task::blocking(move || {
            let (id, sandbox) = (&plan.record.id, &plan.sandbox);
            let (bundle, cgroup) = (runtime.folders.bundle(id), sandbox.cgroup.child(id));
            records::write(&runtime.folders.container_records(), Object::Container(plan.record.clone()), true)?;
            fault::point("container.recorded")?;
            files::create_private_dir(&bundle.0)?;

            let limits = runtime.limits_for(&plan.config);
            let limited = cgroup.clone();
            let limit =
                tokio::task::spawn_blocking(move || limited.create().and_then(|()| limited.set_limits(&limits)));
            let described = runtime.describe(&plan, &contents);
            // Awaited first, so that undoing never runs beside it.
            tokio::runtime::Handle::current().block_on(limit)??;
            let described = described?;
            if sandbox.record.runtime.is_empty() {
                cgroup.allow_only_devices(described.device_rules())?;
            }
            fault::point("container.limited")?;

            bundle.write(&described.spec, &described.extras)?;
            fault::point("container.created")?;
            Ok(records::Container { resolved: described.extras.resolved, ..plan.record.clone() })
        })
        .await
    }

    fn limits_for(&self, config: &v1::ContainerConfig) -> v1::LinuxContainerResources {
        let mut limits = config.linux.as_ref().and_then(|linux| linux.resources.clone()).unwrap_or_default();
        if let Some(default) = self.settings.pids_limit {
            limits.unified.entry("pids.max".into()).or_insert(default.to_string());
        }
        limits
    }

    /// Mounts the root and the image volumes, and makes the spec from them. Blocks.
    fn describe(&self, plan: &Plan, contents: &Contents) -> Result<spec::Described> {
        let (id, sandbox) = (&plan.record.id, &plan.sandbox);
        let (bundle, writable) = (self.folders.bundle(id), self.folders.writable(id));
        let context = plan.config.linux.as_ref().and_then(|linux| linux.security_context.as_ref());
        let labels = spec::Labels::for_container(&sandbox.record, context)?;
        let mounter = rootfs::Mounter::new(&self.folders, &bundle, &sandbox.isolation, &labels.file)?;
        let root = mounter.mount_root(&contents[0], &writable)?;
        fault::point("container.mounted")?;
        let mut mounts = mounter.mount_image_volumes(&plan.config.mounts, &contents[1..])?;
        let image = plan.image.as_ref().map(|image| &image.config);
        mounts.extend(mounter.seed_volumes(&root, image, &plan.config.mounts, &writable)?);
        let cgroup = sandbox.cgroup.child(id);
        let (config, pid, pid_namespace) = (&plan.config, plan.record.pid(), plan.pid_namespace.as_deref());
        self.make_spec(&spec::Request {
            sandbox,
            config,
            image,
            root: &root,
            bundle: &bundle,
            cgroup: &cgroup,
            mounts,
            labels: &labels,
            pid,
            pid_namespace,
        })
    }
}

impl Container {
    fn is_result_of(&self, sandbox: &Arc<Sandbox>, request_digest: &[u8]) -> bool {
        Arc::ptr_eq(&self.sandbox, sandbox)
            && self.record.request_digest == request_digest
            && self.state() == ContainerState::ContainerCreated
    }
}

fn pod_name(sandbox: &Sandbox) -> Option<(&str, &str, &str)> {
    sandbox.config().metadata.as_ref().map(|pod| (pod.uid.as_str(), pod.name.as_str(), pod.namespace.as_str()))
}

/// The part of a request that is kept on disk.
fn stored(config: &v1::ContainerConfig) -> v1::ContainerConfig {
    let linux = config
        .linux
        .as_ref()
        .map(|linux| v1::LinuxContainerConfig { resources: linux.resources.clone(), security_context: None });
    v1::ContainerConfig { command: Vec::new(), args: Vec::new(), envs: Vec::new(), linux, ..config.clone() }
}

/// The id, tag and digest for a status, from the repository that the user named if the image has several.
fn image_names(image: &Image, spec: Option<&v1::ImageSpec>) -> (String, String, String) {
    let asked = spec.into_iter().flat_map(|spec| [&spec.user_specified_image, &spec.image]);
    let asked: Vec<String> =
        asked.filter_map(|name| Some(name.parse::<crate::image::Reference>().ok()?.to_string())).collect();
    let tag = image.repo_tags.iter().find(|tag| asked.contains(tag)).or(image.repo_tags.first());
    let repository = tag.and_then(|tag| tag.rsplit_once(':')).map(|(repository, _)| repository);
    let digests = || image.repo_digests.iter();
    let digest = digests().find(|digest| asked.contains(digest));
    let digest =
        digest.or_else(|| digests().find(|digest| digest.split('@').next() == repository)).or(digests().next());
    (image.id.clone(), tag.or(digest).unwrap_or(&image.id).clone(), digest.unwrap_or(&image.id).clone())
}

fn stop_signal(config: &v1::ContainerConfig, image: Option<&Image>) -> Result<i32> {
    let name = match config.stop_signal() {
        v1::Signal::RuntimeDefault => {
            image.and_then(|image| image.config.stop_signal().as_deref()).filter(|name| !name.is_empty())
        }
        requested => Some(requested.as_str_name()),
    };
    let name = name.unwrap_or("SIGTERM");
    signals::number(name).ok_or_else(|| error!(Invalid, "the stop signal {name:?} is not a signal"))
}
