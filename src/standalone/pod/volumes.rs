//! Turns a pod's volumes into places on the host.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{FileTypeExt, MetadataExt, PermissionsExt, chown};
use std::path::{Path, PathBuf};

use rustix::fs::OFlags;
use serde_json::Value;

use super::files_volume::Payload;
use super::folder::{self, Folder};
use super::resources;
use crate::error::{Context, Result};
use crate::linux::confined::{Root, descriptor_path};
use crate::linux::files;
use crate::standalone::kinds::Kind;
use crate::standalone::object::Json;
use crate::standalone::store::Objects;
use crate::standalone::{Standalone, controllers, node};
use crate::{ensure, error};

const SET_GROUP: u32 = 0o2000;

enum Source {
    Disk,
    Memory(i64),
    /// As under a kubelet, only a ConfigMap's files are on disk.
    Files {
        payload: Payload,
        in_memory: bool,
    },
    Host {
        kind: String,
    },
    Claim,
    /// A `local` PersistentVolume: it must exist, and `fsGroup` applies.
    Local,
}

/// One volume other than an image.
pub struct Volume {
    pub name: String,
    pub path: PathBuf,
    pub read_only: bool,
    source: Source,
}

/// Looks up all that the volumes need from other objects. Those that no container mounts are left
/// out, as in Kubernetes.
pub fn plan(standalone: &Standalone, objects: &Objects, pod: &Value, folder: &Folder) -> Result<Vec<Volume>> {
    let mounts: Vec<_> = crate::standalone::object::containers(&pod["spec"])
        .flat_map(|container| container["volumeMounts"].items())
        .collect();
    let wanted =
        |volume: &&Value| volume["image"].is_null() && mounts.iter().any(|mount| mount["name"] == volume["name"]);
    let plan = |volume: &Value| {
        plan_one(standalone, objects, pod, volume, folder).context(|| format!("set up volume {}", volume["name"]))
    };
    pod["spec"]["volumes"].items().iter().filter(wanted).map(plan).collect()
}

fn plan_one(
    standalone: &Standalone,
    objects: &Objects,
    pod: &Value,
    volume: &Value,
    folder: &Folder,
) -> Result<Volume> {
    let (name, claimed) = (volume["name"].plain(), &volume["persistentVolumeClaim"]);
    let on_host = |host: &Value| (PathBuf::from(host["path"].text()), Source::Host { kind: host["type"].plain() });
    let (path, source) = if let Some(payload) = Payload::of(objects, pod, volume)? {
        (folder.volume(&name), Source::Files { payload, in_memory: volume["configMap"].is_null() })
    } else if volume["hostPath"].is_set() {
        on_host(&volume["hostPath"])
    } else if claimed.is_set() {
        let get = |kind: Kind, name: &Value| {
            objects.get(kind, pod.namespace(), name.text()).ok_or_else(|| kind.not_found(name.text()))
        };
        match get(Kind::PersistentVolumeClaim, &claimed["claimName"])? {
            claim if controllers::has_own_folder(&claim) => (standalone.claim_folder(claim.uid()), Source::Claim),
            claim => {
                let spec = &get(Kind::PersistentVolume, &claim["spec"]["volumeName"])?["spec"];
                spec["local"]["path"]
                    .as_str()
                    .map_or_else(|| on_host(&spec["hostPath"]), |path| (path.into(), Source::Local))
            }
        }
    } else if volume["emptyDir"]["medium"] == "Memory" {
        let bounds =
            [resources::amount(&volume["emptyDir"], "sizeLimit"), resources::pod_limit(&pod["spec"], "memory")];
        (
            folder.volume(&name),
            Source::Memory(
                bounds.into_iter().flatten().filter(|size| *size > 0).fold(node::capacity("memory"), i64::min),
            ),
        )
    } else {
        (folder.volume(&name), Source::Disk)
    };
    Ok(Volume { name, path, read_only: matches!(source, Source::Files { .. }) || claimed["readOnly"].flag(), source })
}

impl Volume {
    /// Whether its content follows other objects.
    pub fn is_live(&self) -> bool {
        matches!(self.source, Source::Files { .. })
    }

    /// Creates the volume, or brings it up to date. It blocks.
    pub fn realise(&self, security: &Value) -> Result<()> {
        self.create(security).context(|| format!("set up volume {:?}", self.name))
    }

    fn create(&self, security: &Value) -> Result<()> {
        let group = security["fsGroup"].as_u64().map(|group| group as u32);
        match &self.source {
            Source::Host { kind } => return check_host_path(&self.path, kind),
            Source::Local => check_host_path(&self.path, "Directory")?,
            Source::Memory(size) => folder::make_tmpfs(&self.path, *size)?,
            Source::Files { in_memory: true, .. } => folder::make_tmpfs(&self.path, node::capacity("memory"))?,
            _ => folder::make_dir(&self.path, 0o777)?,
        }
        match (&self.source, group) {
            (Source::Files { payload, .. }, _) => {
                group.map(|group| share(&self.path, group)).transpose()?;
                payload.write(&self.path, group)
            }
            (Source::Claim | Source::Local, Some(group)) if !self.read_only => {
                let settled =
                    fs::metadata(&self.path).is_ok_and(|root| root.gid() == group && root.mode() & SET_GROUP != 0);
                if settled && security["fsGroupChangePolicy"] == "OnRootMismatch" {
                    Ok(())
                } else {
                    share_tree(&self.path, group)
                }
            }
            (Source::Disk | Source::Memory(_), Some(group)) => share(&self.path, group),
            _ => Ok(()),
        }
    }
}

/// Gives a file or folder to `fsGroup`.
fn share(path: &Path, group: u32) -> Result<()> {
    chown(path, None, Some(group))?;
    let metadata = fs::metadata(path)?;
    let more = if metadata.is_dir() { SET_GROUP | 0o770 } else { 0o660 };
    Ok(fs::set_permissions(path, Permissions::from_mode(metadata.mode() | more))?)
}

/// Another pod may be changing the tree, so each entry is reached through the confined resolver.
fn share_tree(path: &Path, group: u32) -> Result<()> {
    let (root, mut pending) = (Root::open(path)?, vec![PathBuf::new()]);
    while let Some(relative) = pending.pop() {
        let Some(entry) = files::if_present(root.open_with(&relative, OFlags::PATH | OFlags::NOFOLLOW))? else {
            continue;
        };
        let entry = File::from(entry);
        let (kind, path) = (entry.metadata()?.file_type(), descriptor_path(&entry));
        if kind.is_dir() || kind.is_file() {
            share(&path, group)?;
        }
        if kind.is_dir() {
            pending.extend(files::list(&path)?.iter().filter_map(|inner| Some(relative.join(inner.file_name()?))));
        }
    }
    Ok(())
}

fn check_host_path(path: &Path, kind: &str) -> Result<()> {
    match kind {
        "" => return Ok(()),
        "DirectoryOrCreate" if !path.exists() => {
            std::os::unix::fs::DirBuilderExt::mode(fs::DirBuilder::new().recursive(true), 0o755).create(path)?;
        }
        "FileOrCreate" if !path.exists() => File::create_new(path)?.set_permissions(Permissions::from_mode(0o644))?,
        _ => {}
    }
    let found =
        fs::metadata(path).map_err(|cause| error!(Precondition, "hostPath {}: {cause}", path.display()))?.file_type();
    let kind = kind.trim_end_matches("OrCreate");
    let fits = match kind {
        "Directory" => found.is_dir(),
        "File" => found.is_file(),
        "Socket" => found.is_socket(),
        "CharDevice" => found.is_char_device(),
        _ => found.is_block_device(),
    };
    ensure!(fits, Precondition, "hostPath type check failed: {} is not a {kind}", path.display());
    Ok(())
}
