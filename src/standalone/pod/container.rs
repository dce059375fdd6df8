//! One container's spec as a request to the runtime.

use std::collections::HashMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::Value;

use super::environment::{self, Data};
use super::folder::{self, Folder};
use super::volumes::Volume;
use super::{resources, sandbox, security};
use crate::error::{Context, Result};
use crate::image::Image;
use crate::linux::files;
use crate::proto::v1;
use crate::runtime::HOST_IMAGE;
use crate::standalone::manifest::names;
use crate::standalone::object::Json;
use crate::{bail, error};

pub const NAME_LABEL: &str = "io.kubernetes.container.name";
/// The image as the spec named it, by which a later change is noticed.
pub const IMAGE_ANNOTATION: &str = "hull/image";

/// What the `host` image takes from the machine: programs and libraries, and none of its data.
const HOST_PATHS: [&str; 10] = [
    "/usr",
    "/bin",
    "/sbin",
    "/lib",
    "/lib32",
    "/lib64",
    "/libx32",
    "/etc/alternatives",
    "/etc/ld.so.cache",
    "/etc/ssl/certs",
];
const HOST_ACCOUNTS: [(&str, &str); 2] = [
    ("passwd", "root:x:0:0:root:/root:/bin/sh\nnobody:x:65534:65534:nobody:/:/bin/false\n"),
    ("group", "root:x:0:\nnogroup:x:65534:\n"),
];

/// All that goes into one run of a container.
pub struct Recipe {
    /// With its addresses in its status.
    pub pod: Value,
    pub container: Value,
    pub attempt: u32,
    /// `None` is the `host` image.
    pub image: Option<Arc<Image>>,
    pub variables: Data,
    pub volumes: Arc<Vec<Volume>>,
    pub image_volumes: HashMap<String, Arc<Image>>,
    pub folder: Folder,
    pub seccomp_profiles: PathBuf,
}

fn image_spec(id: &str, name: &str) -> Option<v1::ImageSpec> {
    Some(v1::ImageSpec { image: id.into(), user_specified_image: name.into(), ..Default::default() })
}

impl Recipe {
    /// Prepares the container's files and mounts, and returns its request. It blocks.
    pub fn config(self) -> Result<v1::ContainerConfig> {
        let (spec, container, name) = (&self.pod["spec"], &self.container, self.container["name"].text());
        let image_user = self.image.as_ref().and_then(|image| image.config.user().as_deref()).unwrap_or_default();
        let security = security::of_container(spec, container, image_user, &self.seccomp_profiles)?;
        let [mut command, args] =
            ["command", "args"].map(|field| environment::expand_all(&container[field], &self.variables));
        if self.image.is_none() && command.is_empty() && args.is_empty() {
            command.push("sh".into());
        }
        // The run before the last one can no longer be asked for.
        if let Some(log) = self.attempt.checked_sub(2).map(|attempt| self.folder.log(name, attempt)) {
            [Folder::older(&log), log].iter().try_for_each(|path| files::remove_file(path))?;
        }
        Ok(v1::ContainerConfig {
            metadata: Some(v1::ContainerMetadata { name: name.into(), attempt: self.attempt }),
            image: image_spec(self.image.as_ref().map_or(HOST_IMAGE, |image| &image.id), container["image"].text()),
            command,
            args,
            working_dir: container["workingDir"].plain(),
            mounts: self.mounts(security.readonly_rootfs)?,
            envs: self.variables.into_iter().map(|(key, value)| v1::KeyValue { key, value }).collect(),
            labels: sandbox::identity(&self.pod).into_iter().chain([(NAME_LABEL.into(), name.into())]).collect(),
            annotations: [(IMAGE_ANNOTATION.into(), container["image"].plain())].into(),
            log_path: Folder::log_name(name, self.attempt),
            stdin: container["stdin"].flag(),
            stdin_once: container["stdinOnce"].flag(),
            tty: container["tty"].flag(),
            linux: Some(v1::LinuxContainerConfig {
                resources: Some(resources::of_container(spec, container)),
                security_context: Some(security),
            }),
            stop_signal: v1::Signal::from_str_name(container["lifecycle"]["stopSignal"].text())
                .unwrap_or_default()
                .into(),
            ..Default::default()
        })
    }

    /// The spec's mounts, and hull's own wherever the spec has none.
    fn mounts(&self, read_only_root: bool) -> Result<Vec<v1::Mount>> {
        let (name, wanted) = (self.container["name"].text(), self.container["volumeMounts"].items());
        let mount = |(index, mount): (usize, &Value)| {
            self.volume_mount(index, mount).context(|| format!("mount volume {}", mount["name"]))
        };
        let mut mounts = wanted.iter().enumerate().map(mount).collect::<Result<Vec<_>>>()?;
        folder::write(&self.folder.ending(name), b"", 0o666)?;
        let mut own = vec![
            v1::Mount::bind(&self.folder.etc("hosts"), "/etc/hosts", false),
            v1::Mount::bind(&self.folder.ending(name), self.container["terminationMessagePath"].text(), false),
        ];
        if self.image.is_none() {
            own.extend(self.host_image(read_only_root)?);
        }
        own.retain(|own| mounts.iter().all(|mount| Path::new(&mount.container_path) != Path::new(&own.container_path)));
        mounts.extend(own);
        Ok(mounts)
    }

    fn volume_mount(&self, index: usize, wanted: &Value) -> Result<v1::Mount> {
        let (name, target) =
            (wanted["name"].text(), Path::new("/").join(wanted["mountPath"].text()).display().to_string());
        let sub_path = wanted["subPath"]
            .as_str()
            .map_or_else(|| self.expand_sub_path(&wanted["subPathExpr"]), |path| Ok(path.into()))?;
        if let Some(image) = self.image_volumes.get(name) {
            return Ok(v1::Mount {
                image: image_spec(&image.id, ""),
                image_sub_path: sub_path,
                ..v1::Mount::bind(Path::new(""), &target, true)
            });
        }
        let volume =
            self.volumes.iter().find(|volume| volume.name == name).ok_or_else(|| error!(NotFound, "no such volume"))?;
        let source = match sub_path.as_str() {
            "" => volume.path.clone(),
            inner => self
                .folder
                .pin(self.container["name"].text(), index, &volume.path, Path::new(inner))
                .context(|| format!("subPath {inner:?}"))?,
        };
        let propagation = match wanted["mountPropagation"].text() {
            "HostToContainer" => v1::MountPropagation::PropagationHostToContainer,
            "Bidirectional" => v1::MountPropagation::PropagationBidirectional,
            _ => v1::MountPropagation::PropagationPrivate,
        };
        Ok(v1::Mount {
            propagation: propagation.into(),
            recursive_read_only: matches!(wanted["recursiveReadOnly"].text(), "Enabled" | "IfPossible"),
            selinux_relabel: volume.path.starts_with(&self.folder.0),
            ..v1::Mount::bind(&source, &target, volume.read_only || wanted["readOnly"].flag())
        })
    }

    fn expand_sub_path(&self, expression: &Value) -> Result<String> {
        let names = expression.text().split("$(").skip(1).filter_map(|rest| Some(rest.split_once(')')?.0));
        if let Some(name) = { names }.find(|name| self.variables.get(*name).is_none_or(Vec::is_empty)) {
            bail!(Invalid, "subPathExpr: missing value for {name}");
        }
        let path = environment::expand_text(expression, &self.variables);
        names::relative_path(&path).map_or(Ok(path), |problem| Err(error!(Invalid, "subPathExpr: {problem}")))
    }

    fn host_image(&self, read_only_root: bool) -> Result<Vec<v1::Mount>> {
        let present = HOST_PATHS.iter().filter(|path| Path::new(path).exists());
        let mut mounts: Vec<_> = present
            .map(|path| v1::Mount { recursive_read_only: true, ..v1::Mount::bind(Path::new(path), path, true) })
            .collect();
        for (name, content) in HOST_ACCOUNTS {
            if !self.folder.etc(name).exists() {
                folder::write(&self.folder.etc(name), content.as_bytes(), 0o644)?;
            }
            mounts.push(v1::Mount::bind(&self.folder.etc(name), &format!("/etc/{name}"), true));
        }
        let scratch = self.folder.0.join("tmp").join(self.container["name"].text());
        files::remove_tree(&scratch)?;
        folder::make_dir(&scratch, 0o1777)?;
        mounts.push(v1::Mount::bind(&scratch, "/tmp", read_only_root));
        Ok(mounts)
    }
}
