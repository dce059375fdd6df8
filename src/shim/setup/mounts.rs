//! A spec's mount entries as detached mounts, made while the host's files are still in view.

use std::path::{Path, PathBuf};

use oci_spec::runtime::{self, Linux};
use rustix::fs::Mode;

use crate::error::{Context, Result};
use crate::linux::cgroup::{Cgroup, layout};
use crate::linux::mount::{Attributes, Depth, Mount, Propagation, READ_ONLY};
use crate::linux::private_proc::PrivateProc;
use crate::linux::{selinux, userns};

/// A mount that is ready to be attached.
pub struct Prepared {
    pub destination: PathBuf,
    /// `None` stands for `/proc`, which can be had only later.
    pub mount: Option<Mount>,
    /// It is a peer of a host mount, so whatever is mounted on it appears on the host too.
    pub is_shared: bool,
}

/// A mount entry's options, sorted by what they act on.
struct Options<'a> {
    attributes: Attributes,
    bind: Option<Depth>,
    read_only_tree: bool,
    propagation: Propagation,
    filesystem: Vec<&'a str>,
}

impl<'a> Options<'a> {
    fn of(entry: &'a runtime::Mount) -> Self {
        let mut options = Self {
            attributes: Attributes::empty(),
            bind: (entry.typ().as_deref() == Some("bind")).then_some(Depth::Top),
            read_only_tree: false,
            propagation: Propagation::Private,
            filesystem: Vec::new(),
        };
        for option in entry.options().iter().flatten() {
            match option.as_str() {
                "ro" => options.attributes |= READ_ONLY,
                "nosuid" => options.attributes |= Attributes::MOUNT_ATTR_NOSUID,
                "nodev" => options.attributes |= Attributes::MOUNT_ATTR_NODEV,
                "noexec" => options.attributes |= Attributes::MOUNT_ATTR_NOEXEC,
                "rro" => options.read_only_tree = true,
                "bind" => options.bind = options.bind.or(Some(Depth::Top)),
                "rbind" => options.bind = Some(Depth::Tree),
                "slave" | "rslave" => options.propagation = Propagation::Slave,
                "shared" | "rshared" => options.propagation = Propagation::Shared,
                "rw" | "private" | "rprivate" | "relatime" | "strictatime" | "idmap" | "ridmap" => {}
                other => options.filesystem.push(other),
            }
        }
        options
    }
}

/// Prepares one entry. A v1 cgroup entry gives several mounts.
pub fn prepare(entry: &runtime::Mount, linux: &Linux, cgroup: &Cgroup, proc: &PrivateProc) -> Result<Vec<Prepared>> {
    let options = Options::of(entry);
    let destination = entry.destination();
    let mount = match (options.bind, entry.typ().as_deref().unwrap_or_default()) {
        (Some(depth), _) => {
            let source = entry.source().as_deref().unwrap_or(Path::new(""));
            Some(bind(source, depth, entry, &options, proc).context(|| format!("bind {}", source.display()))?)
        }
        (None, "proc") => None,
        (None, "cgroup") => return cgroup_view(destination, &options, linux, cgroup),
        (None, kind) => Some(filesystem(kind, &options, options.attributes, linux)?),
    };
    let is_shared = options.propagation == Propagation::Shared;
    Ok(vec![Prepared { destination: destination.clone(), mount, is_shared }])
}

fn bind(source: &Path, depth: Depth, entry: &runtime::Mount, options: &Options, proc: &PrivateProc) -> Result<Mount> {
    let mount = Mount::bind_path(source, depth)?;
    if let (Some(uids), Some(gids)) = (entry.uid_mappings(), entry.gid_mappings()) {
        mount.map_ids(userns::create(proc, uids, gids)?, depth).context(|| "map its owners")?;
    }
    mount.set_propagation(options.propagation, Depth::Tree)?;
    if options.read_only_tree {
        mount.restrict(READ_ONLY, Depth::Tree)?;
    }
    if !options.attributes.is_empty() {
        mount.restrict(options.attributes, Depth::Top)?;
    }
    Ok(mount)
}

/// We mount as the host's root, so in a user namespace the ids in the options need translating.
fn filesystem(kind: &str, options: &Options, attributes: Attributes, linux: &Linux) -> Result<Mount> {
    let (uids, gids) =
        (linux.uid_mappings().as_deref().unwrap_or_default(), linux.gid_mappings().as_deref().unwrap_or_default());
    let owner = (kind == "tmpfs" && !uids.is_empty()).then_some(["uid=0", "gid=0"]);
    let translate = |option: &str| {
        let (key, id) = option.split_once('=').filter(|(key, _)| ["uid", "gid"].contains(key))?;
        Some(format!("{key}={}", userns::host_id(if key == "uid" { uids } else { gids }, id.parse().ok()?)?))
    };
    let given = owner.iter().flatten().chain(&options.filesystem);
    let mut translated: Vec<_> = given.map(|option| translate(option).unwrap_or_else(|| option.to_string())).collect();
    if ["tmpfs", "devpts"].contains(&kind) {
        translated.extend(linux.mount_label().as_deref().map(selinux::mount_option));
    }
    Mount::new(kind, &translated, attributes).context(|| format!("make a {kind} filesystem"))
}

/// The container's own cgroup; or on v2 with no cgroup namespace, the whole tree, as `/proc/self/cgroup` names it.
fn cgroup_view(destination: &Path, options: &Options, linux: &Linux, cgroup: &Cgroup) -> Result<Vec<Prepared>> {
    let bind = |source: &Path, destination: PathBuf| -> Result<Prepared> {
        let mount = Mount::bind_path(source, Depth::Top).context(|| format!("bind {}", source.display()))?;
        mount.set_propagation(Propagation::Private, Depth::Top)?;
        mount.restrict(options.attributes, Depth::Top)?;
        Ok(Prepared { destination, mount: Some(mount), is_shared: false })
    };
    if let Some(unified) = layout().v2() {
        let has_namespace =
            linux.namespaces().iter().flatten().any(|ns| ns.typ() == runtime::LinuxNamespaceType::Cgroup);
        let source = if has_namespace { cgroup.folder(unified) } else { unified.mount.clone() };
        return Ok(vec![bind(&source, destination.into())?]);
    }
    let index = Mount::new("tmpfs", &["mode=755"], options.attributes - READ_ONLY)?;
    let mut views = Vec::new();
    for hierarchy in &layout().v1 {
        let name = hierarchy.mount.file_name().and_then(|name| name.to_str()).unwrap_or_default();
        rustix::fs::mkdirat(&index, name, Mode::from(0o755))?;
        // `cpu,cpuacct` is also reached by each controller's own name.
        for controller in name.split(',').filter(|controller| *controller != name) {
            rustix::fs::symlinkat(name, &index, controller)?;
        }
        views.push(bind(&cgroup.folder(hierarchy), destination.join(name))?);
    }
    index.restrict(options.attributes, Depth::Top)?;
    views.insert(0, Prepared { destination: destination.into(), mount: Some(index), is_shared: false });
    Ok(views)
}
