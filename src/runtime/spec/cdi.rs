//! The Container Device Interface: the operator's files that say what a named device adds to a container.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use oci_spec::runtime as oci;
use serde::Deserialize;
use serde_json::{Value, json};

use super::user::User;
use super::{clean, devices, mounts};
use crate::error::{Context, Result};
use crate::linux::files;
use crate::proto::v1;
use crate::{bail, ensure};

const MOMENTS: [&str; 6] = ["prestart", "createRuntime", "createContainer", "startContainer", "poststart", "poststop"];

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct File {
    kind: String,
    devices: Vec<Device>,
    #[serde(default)]
    container_edits: Value,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Device {
    name: Value,
    container_edits: Value,
}

/// An edit that hull cannot make, such as `intelRdt`, is an unknown field and so an error.
#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase", deny_unknown_fields)]
pub struct Edits {
    pub env: Vec<String>,
    pub additional_gids: Vec<u32>,
    device_nodes: Vec<Node>,
    mounts: Vec<Mount>,
    hooks: Vec<Hook>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Node {
    path: String,
    host_path: Option<String>,
    #[serde(rename = "type")]
    kind: Option<oci::LinuxDeviceType>,
    major: Option<i64>,
    minor: Option<i64>,
    file_mode: Option<u32>,
    #[serde(default)]
    permissions: String,
    uid: Option<u32>,
    gid: Option<u32>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase", deny_unknown_fields)]
struct Mount {
    host_path: String,
    container_path: String,
    #[serde(rename = "type")]
    kind: Option<String>,
    #[serde(default)]
    options: Vec<String>,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct Hook {
    hook_name: String,
    #[serde(flatten)]
    hook: oci::Hook,
}

/// The edits for the named devices, after those that each one's file has for all its devices.
pub fn resolve(folders: &[PathBuf], wanted: &[v1::CdiDevice]) -> Result<Edits> {
    let mut all = Edits::default();
    if wanted.is_empty() {
        return Ok(all);
    }
    let (files, unreadable) = read_all(folders)?;
    let mut applied = Vec::new();
    for name in wanted.iter().map(|device| &device.name) {
        let Some((path, file, device)) = find(&files, name)? else {
            bail!(Invalid, "no CDI file describes the device {name:?}{}", unreadable.concat())
        };
        for (key, edits) in
            [(path.to_string_lossy().into_owned(), &file.container_edits), (name.clone(), &device.container_edits)]
        {
            if !applied.contains(&key) && !edits.is_null() {
                all.extend(
                    Edits::deserialize(edits).context(|| format!("apply CDI device {name} from {}", path.display()))?,
                );
                applied.push(key);
            }
        }
    }
    Ok(all)
}

type Files = Vec<(PathBuf, File)>;

/// The readable files, those of later folders first, and what is wrong with the others.
fn read_all(folders: &[PathBuf]) -> Result<(Files, Vec<String>)> {
    let (mut readable, mut unreadable) = (Vec::new(), Vec::new());
    for path in folders.iter().rev().map(|folder| files::list(folder)).collect::<Result<Vec<_>>>()?.concat() {
        if path.extension().is_some_and(|ending| ending == "json" || ending == "yaml") {
            match read(&path) {
                Ok(file) => readable.push((path, file)),
                Err(cause) => unreadable.push(format!("; {} is unreadable: {cause}", path.display())),
            }
        }
    }
    Ok((readable, unreadable))
}

/// JSON is YAML too.
fn read(path: &Path) -> Result<File> {
    Ok(File::deserialize(serde_saphyr::from_str::<Value>(&fs::read_to_string(path)?)?)?)
}

fn find<'a>(files: &'a Files, name: &str) -> Result<Option<(&'a PathBuf, &'a File, &'a Device)>> {
    let Some((kind, device)) = name.split_once('=') else {
        bail!(Invalid, "{name:?} is not a CDI name like vendor.com/class=device")
    };
    // An unquoted `0` is a number in YAML.
    let is_wanted = |candidate: &&Device| {
        candidate.name.as_str().map_or_else(|| candidate.name.to_string().as_str() == device, |name| name == device)
    };
    let of_kind = files.iter().filter(|(_, file)| file.kind == kind);
    let mut found = of_kind.filter_map(|(path, file)| Some((path, file, file.devices.iter().find(is_wanted)?)));
    match (found.next(), found.next()) {
        (Some((first, ..)), Some((second, ..))) if first.parent() == second.parent() => {
            bail!(Invalid, "both {} and {} describe the CDI device {name}", first.display(), second.display())
        }
        (first, _) => Ok(first),
    }
}

impl Edits {
    fn extend(&mut self, more: Self) {
        self.env.extend(more.env);
        self.additional_gids.extend(more.additional_gids);
        self.device_nodes.extend(more.device_nodes);
        self.mounts.extend(more.mounts);
        self.hooks.extend(more.hooks);
    }

    /// Each node with its permissions. It belongs to the container's user unless the file says otherwise, and
    /// the rest that the file leaves out comes from the host's node.
    pub fn devices(&self, user: &User) -> Result<Vec<(oci::LinuxDevice, &str)>> {
        let unless_root = |id: u32| (id != 0).then_some(id);
        let describe = |node: &Node| -> Result<oci::LinuxDevice> {
            let mut device = oci::LinuxDevice::default();
            match (node.kind, node.major) {
                (Some(kind), major) if major.is_some() || kind == oci::LinuxDeviceType::P => {
                    device
                        .set_path(clean(&node.path))
                        .set_typ(kind)
                        .set_major(major.unwrap_or(0))
                        .set_minor(node.minor.unwrap_or(0));
                }
                _ => {
                    device =
                        devices::of_host(Path::new(node.host_path.as_ref().unwrap_or(&node.path)), clean(&node.path))?
                            .pop()
                            .unwrap_or(device)
                }
            }
            let (mode, uid, gid) = (
                node.file_mode.or(device.file_mode()),
                node.uid.or(unless_root(user.uid)).or(device.uid()),
                node.gid.or(unless_root(user.gid)).or(device.gid()),
            );
            device.set_file_mode(mode).set_uid(uid).set_gid(gid);
            Ok(device)
        };
        self.device_nodes.iter().map(|node| Ok((describe(node)?, node.permissions.as_str()))).collect()
    }

    pub fn mounts(&self) -> impl Iterator<Item = oci::Mount> {
        self.mounts.iter().map(|mount| {
            let options: Vec<_> = mount.options.iter().map(String::as_str).collect();
            mounts::entry(&mount.container_path, mount.kind.as_deref().unwrap_or("bind"), &mount.host_path, &options)
        })
    }

    pub fn hooks(&self) -> Result<Option<oci::Hooks>> {
        let mut by_moment: BTreeMap<&str, Vec<&oci::Hook>> = BTreeMap::new();
        for Hook { hook_name, hook } in &self.hooks {
            ensure!(MOMENTS.contains(&hook_name.as_str()), Invalid, "{hook_name:?} is not the name of a CDI hook");
            ensure!(
                hook.path().is_absolute(),
                Invalid,
                "the path of CDI hook {} is not absolute",
                hook.path().display()
            );
            by_moment.entry(hook_name).or_default().push(hook);
        }
        Ok((!by_moment.is_empty()).then(|| serde_json::from_value(json!(by_moment))).transpose()?)
    }
}
