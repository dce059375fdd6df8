//! A container's device nodes, and the cgroup rules that let it use them.

use std::fs::{self, Metadata};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use oci_spec::runtime::{LinuxDevice, LinuxDeviceCgroup, LinuxDeviceType as Kind};

use super::user::User;
use super::{Request, cdi, clean};
use crate::ensure;
use crate::error::{Context, Result};

/// null, zero, full, random, urandom; tty, ptmx; any pts; tun, which is useless without CAP_NET_ADMIN.
const ALWAYS_ALLOWED: [(i64, Option<i64>); 9] = [
    (1, Some(3)),
    (1, Some(5)),
    (1, Some(7)),
    (1, Some(8)),
    (1, Some(9)),
    (5, Some(0)),
    (5, Some(2)),
    (136, None),
    (10, Some(200)),
];
/// Parts of the host's `/dev` of which a container has its own.
const PRIVATE: [&str; 5] = ["console", "fd", "mqueue", "pts", "shm"];

pub fn describe(
    request: &Request,
    privileged: bool,
    edits: &cdi::Edits,
    user: &User,
) -> Result<(Vec<LinuxDevice>, Vec<LinuxDeviceCgroup>)> {
    let mut granted = Vec::new();
    for device in &request.config.devices {
        let nodes = of_host(Path::new(&device.host_path), clean(&device.container_path))?;
        granted.extend(nodes.into_iter().map(|node| (node, device.permissions.as_str())));
    }
    granted.extend(edits.devices(user)?);

    let mut rules = vec![rule(privileged, Kind::A, None, None, "rwm")];
    if !privileged {
        // Making a node is harmless, since opening it is checked again.
        rules.extend([Kind::C, Kind::B].map(|kind| rule(true, kind, None, None, "m")));
        rules.extend(ALWAYS_ALLOWED.map(|(major, minor)| rule(true, Kind::C, Some(major), minor, "rwm")));
    }
    for (node, access) in granted.iter().filter(|(node, _)| node.typ() != Kind::P) {
        ensure!(access.chars().all(|letter| "rwm".contains(letter)), Invalid, "{access:?} are not device permissions");
        rules.push(rule(
            true,
            node.typ(),
            Some(node.major()),
            Some(node.minor()),
            if access.is_empty() { "rwm" } else { access },
        ));
    }
    let mut nodes: Vec<_> = granted.into_iter().map(|(node, _)| node).collect();
    if privileged {
        nodes.extend(of_host(Path::new("/dev"), "/dev".into())?);
    }
    Ok((nodes, rules))
}

fn rule(allow: bool, kind: Kind, major: Option<i64>, minor: Option<i64>, access: &str) -> LinuxDeviceCgroup {
    let mut rule = LinuxDeviceCgroup::default();
    rule.set_allow(allow).set_typ(Some(kind)).set_major(major).set_minor(minor).set_access(Some(access.into()));
    rule
}

/// The device at a host path, or all those in a folder, placed at `path`.
pub fn of_host(source: &Path, path: PathBuf) -> Result<Vec<LinuxDevice>> {
    let metadata = fs::metadata(source).context(|| format!("find device {}", source.display()))?;
    if !metadata.is_dir() {
        let device =
            node(&metadata, path).ok_or_else(|| crate::error!(Invalid, "{} is not a device", source.display()))?;
        return Ok(vec![device]);
    }
    let mut nodes = Vec::new();
    // Devices come and go while the folder is read.
    for entry in fs::read_dir(source).context(|| format!("list {}", source.display()))?.flatten() {
        let inside = path.join(entry.file_name());
        match entry.metadata() {
            _ if PRIVATE.iter().any(|name| entry.file_name() == *name) => {}
            Ok(metadata) if metadata.is_dir() => nodes.extend(of_host(&entry.path(), inside).unwrap_or_default()),
            Ok(metadata) => nodes.extend(node(&metadata, inside)),
            Err(_) => {}
        }
    }
    Ok(nodes)
}

fn node(metadata: &Metadata, path: PathBuf) -> Option<LinuxDevice> {
    let kind = metadata.file_type();
    let kind = kind.is_char_device().then_some(Kind::C).or(kind.is_block_device().then_some(Kind::B))?;
    let mut device = LinuxDevice::default();
    device.set_path(path).set_typ(kind).set_file_mode(Some(metadata.mode() & 0o777));
    device.set_major(rustix::fs::major(metadata.rdev()).into()).set_minor(rustix::fs::minor(metadata.rdev()).into());
    device.set_uid(Some(metadata.uid())).set_gid(Some(metadata.gid()));
    Some(device)
}
