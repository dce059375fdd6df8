//! A container's mount list: ours, then the request's over them, shallowest first.

use std::path::{Path, PathBuf};

use oci_spec::runtime as oci;

use super::{Request, SecurityContext, cdi, clean};
use crate::ensure;
use crate::error::Result;
use crate::linux::selinux;
use crate::proto::v1::{self, MountPropagation};

/// Relabelling one of these for a pod would lock the machine out of its own files.
const SYSTEM_FOLDERS: &[&str] = &[
    "/", "/bin", "/boot", "/dev", "/etc", "/home", "/lib", "/lib64", "/proc", "/root", "/run", "/sbin", "/sys", "/tmp",
    "/usr", "/var", "/var/lib", "/var/log",
];

pub fn entry(destination: &str, kind: &str, source: impl Into<PathBuf>, options: &[&str]) -> oci::Mount {
    let mut mount = oci::Mount::default();
    mount.set_destination(clean(destination)).set_typ(Some(kind.into())).set_source(Some(source.into()));
    mount.set_options(Some(options.iter().map(ToString::to_string).collect()));
    mount
}

pub fn describe(request: &Request, context: &SecurityContext, edits: &cdi::Edits) -> Result<Vec<oci::Mount>> {
    let mut requested =
        request.mounts.iter().map(|mount| bind(mount, &request.labels.file)).collect::<Result<Vec<_>>>()?;
    requested.extend(edits.mounts());
    for destination in requested.iter().map(oci::Mount::destination) {
        let is_allowed = destination.parent().is_some() && destination != Path::new("/proc");
        ensure!(is_allowed, Invalid, "nothing can be mounted over {}", destination.display());
    }
    // A requested `/dev` brings its own `pts` and `mqueue`.
    let is_replaced = |ours: &oci::Mount| {
        let replaces = |path: &Path| {
            path == ours.destination()
                || (path == Path::new("/dev")
                    && ours.destination().starts_with(path)
                    && !ours.destination().ends_with("shm"))
        };
        requested.iter().any(|mount| replaces(mount.destination()))
    };
    let mut mounts: Vec<_> = standard(request, context).into_iter().filter(|ours| !is_replaced(ours)).collect();
    mounts.extend(requested);
    mounts.sort_by_key(|mount| mount.destination().components().count());
    Ok(mounts)
}

fn standard(request: &Request, context: &SecurityContext) -> Vec<oci::Mount> {
    let inert = |access| ["nosuid", "noexec", "nodev", access];
    let kernel = inert(if context.privileged { "rw" } else { "ro" });
    let file = ["rbind", "rprivate", if context.readonly_rootfs { "ro" } else { "rw" }];
    let pod_file = |name: &str| entry(&format!("/etc/{name}"), "bind", request.sandbox.etc().join(name), &file);
    vec![
        entry("/proc", "proc", "proc", &inert("rw")),
        entry("/dev", "tmpfs", "tmpfs", &["nosuid", "mode=755", "size=65536k"]),
        entry(
            "/dev/pts",
            "devpts",
            "devpts",
            &["nosuid", "noexec", "newinstance", "ptmxmode=0666", "mode=0620", "gid=5"],
        ),
        entry("/dev/mqueue", "mqueue", "mqueue", &inert("rw")),
        entry("/dev/shm", "bind", request.sandbox.shared_memory(), &["rbind", "rprivate", "rw"]),
        entry("/sys", "sysfs", "sysfs", &kernel),
        entry("/sys/fs/cgroup", "cgroup", "cgroup", &kernel),
        pod_file("hostname"),
        pod_file("hosts"),
        pod_file("resolv.conf"),
    ]
}

fn bind(mount: &v1::Mount, label: &str) -> Result<oci::Mount> {
    let propagation = match mount.propagation() {
        MountPropagation::PropagationPrivate => "rprivate",
        MountPropagation::PropagationHostToContainer => "rslave",
        MountPropagation::PropagationBidirectional => "rshared",
    };
    let access = match (mount.readonly, mount.recursive_read_only) {
        (_, true) => "rro",
        (true, false) => "ro",
        (false, false) => "rw",
    };
    let mut bind = entry(&mount.container_path, "bind", &mount.host_path, &["rbind", propagation, access]);
    if !mount.uid_mappings.is_empty() {
        let convert = |m: &v1::IdMapping| {
            oci::LinuxIdMappingBuilder::default().container_id(m.container_id).host_id(m.host_id).size(m.length).build()
        };
        bind.set_uid_mappings(Some(mount.uid_mappings.iter().map(convert).collect::<Result<_, _>>()?));
        bind.set_gid_mappings(Some(mount.gid_mappings.iter().map(convert).collect::<Result<_, _>>()?));
    }
    if mount.selinux_relabel && !label.is_empty() {
        let source = std::fs::canonicalize(&mount.host_path)?;
        ensure!(
            !SYSTEM_FOLDERS.iter().any(|folder| source == Path::new(folder)),
            Invalid,
            "{} may not be relabelled",
            source.display()
        );
        selinux::relabel(&source, label)?;
    }
    Ok(bind)
}
