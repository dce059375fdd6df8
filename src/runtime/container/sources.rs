//! Checking a request's mounts and their host paths. A path on a dead server can hang, so this
//! happens before anything is held or made, and under a deadline.

use std::fs::DirBuilder;
use std::os::unix::fs::DirBuilderExt;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use procfs::process::{MountOptFields, Process};
use rustix::fs::OFlags;

use super::rootfs::image_of;
use crate::error::{Context, Result};
use crate::linux::files::if_present;
use crate::linux::mount;
use crate::proto::v1::{self, MountPropagation};
use crate::{bail, ensure, task};

const PATIENCE: Duration = Duration::from_secs(10);

/// The paths being looked at, each since when.
#[derive(Default)]
pub struct SourceProbes(Arc<Mutex<Vec<(String, Instant)>>>);

impl SourceProbes {
    pub(super) async fn check(&self, mounts: &[v1::Mount]) -> Result<()> {
        mounts.iter().try_for_each(|mount| validate(mount).context(|| format!("mount {}", mount.container_path)))?;
        let binds: Vec<_> = mounts.iter().filter(|mount| image_of(mount).is_none()).cloned().collect();
        if binds.is_empty() {
            return Ok(());
        }
        // A path that already hangs gets no second thread.
        self.ensure_none_hangs(mounts, PATIENCE)?;
        let probing = self.0.clone();
        let probe = task::blocking(move || {
            binds.iter().try_for_each(|bind| {
                let entry = (bind.host_path.clone(), Instant::now());
                probing.lock().push(entry.clone());
                let checked = check_source(bind);
                probing.lock().retain(|other| *other != entry);
                checked.context(|| format!("mount {} at {}", bind.host_path, bind.container_path))
            })
        });
        match tokio::time::timeout(PATIENCE, probe).await {
            Ok(checked) => checked,
            Err(_) => self
                .ensure_none_hangs(mounts, Duration::ZERO)
                .and(Err(crate::error!(Timeout, "its volumes are too slow to answer"))),
        }
    }

    fn ensure_none_hangs(&self, mounts: &[v1::Mount], limit: Duration) -> Result<()> {
        let probing = self.0.lock();
        match probing
            .iter()
            .find(|(path, since)| since.elapsed() >= limit && mounts.iter().any(|mount| mount.host_path == *path))
        {
            Some((path, since)) => {
                bail!(Timeout, "the volume {path} has not answered for {} s", since.elapsed().as_secs())
            }
            None => Ok(()),
        }
    }
}

fn validate(mount: &v1::Mount) -> Result<()> {
    ensure!(!mount.container_path.is_empty(), Invalid, "it has no container path");
    ensure!(MountPropagation::try_from(mount.propagation).is_ok(), Invalid, "its propagation mode is unknown");
    if image_of(mount).is_some() {
        ensure!(mount.host_path.is_empty(), Invalid, "it has both an image and a host path");
        return Ok(());
    }
    ensure!(Path::new(&mount.host_path).is_absolute(), Invalid, "the host path {:?} is not absolute", mount.host_path);
    ensure!(
        mount.uid_mappings.is_empty() == mount.gid_mappings.is_empty(),
        Invalid,
        "it needs both uid and gid mappings, or neither"
    );
    let is_plain_read_only = mount.readonly && mount.propagation() == MountPropagation::PropagationPrivate;
    ensure!(
        !mount.recursive_read_only || is_plain_read_only,
        Invalid,
        "a recursive read-only mount must be read-only and private"
    );
    Ok(())
}

/// Creates a missing source as a folder, and checks that it can propagate as asked.
fn check_source(bind: &v1::Mount) -> Result<()> {
    if if_present(std::fs::metadata(&bind.host_path))?.is_none() {
        DirBuilder::new().recursive(true).mode(0o755).create(&bind.host_path)?;
    }
    let wanted = bind.propagation();
    if wanted == MountPropagation::PropagationPrivate {
        return Ok(());
    }
    let source = rustix::fs::open(&bind.host_path, OFlags::PATH | OFlags::CLOEXEC, 0.into())?;
    let id = mount::locate(source)?.mount_id;
    let suffices = |field: &MountOptFields| match field {
        MountOptFields::Shared(_) => true,
        MountOptFields::Master(_) => wanted == MountPropagation::PropagationHostToContainer,
        _ => false,
    };
    let mounts = Process::myself()?.mountinfo()?;
    let can_propagate = mounts.iter().any(|mount| mount.mnt_id as u64 == id && mount.opt_fields.iter().any(suffices));
    ensure!(can_propagate, Precondition, "it is not on a shared mount, which {} needs", wanted.as_str_name());
    Ok(())
}
