//! A pod's network namespace, pinned where CNI plugins and `ip netns` expect it until DEL has run.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::fs::{self, File};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use procfs::process::{Process, all_processes};

use super::Sandbox;
use crate::error::{Context, Result};
use crate::linux::mount::{self, Depth, Mount};
use crate::linux::private_proc::PrivateProc;
use crate::linux::{files, netns};
use crate::runtime::Runtime;
use crate::{fault, task};

const ORPHAN_PATIENCE: Duration = Duration::from_secs(120);
const FOLDER: &str = "/run/netns";

pub fn path(id: &str) -> PathBuf {
    Path::new(FOLDER).join(format!("hull-{id}"))
}

fn pin(namespace: &OwnedFd, path: &Path) -> std::io::Result<()> {
    fs::create_dir_all(FOLDER)?;
    Mount::bind(namespace, Depth::Top)?.attach(File::create(path)?)
}

fn is_pinned(path: &Path) -> bool {
    File::open(path).and_then(mount::locate).is_ok_and(|location| location.is_mount_root)
}

/// A plugin outlives a daemon that is killed, and could take an address after DEL has found none.
pub async fn await_orphaned_plugins(id: &str) {
    let id = OsString::from(id);
    let is_at_work = move |process: Process| {
        process.environ().is_ok_and(|variables| variables.get(OsStr::new("CNI_CONTAINERID")) == Some(&id))
    };
    let wait = task::blocking(move || {
        let deadline = Instant::now() + ORPHAN_PATIENCE;
        while all_processes()?.flatten().any(&is_at_work) && Instant::now() < deadline {
            std::thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    });
    let _ = wait.await;
}

impl Runtime {
    /// Pins the namespace, has the network fill it, and sets the pod's network sysctls. Returns its addresses.
    pub(super) async fn connect_network(
        &self,
        sandbox: &Arc<Sandbox>,
        namespace: OwnedFd,
        sysctls: BTreeMap<String, String>,
    ) -> Result<Vec<String>> {
        let path = path(sandbox.id());
        let target = path.clone();
        let pinned = task::blocking(move || Ok(pin(&namespace, &target).map(|()| namespace)?)).await;
        let namespace = pinned.context(|| format!("pin the network namespace at {}", path.display()))?;
        fault::point("sandbox.pinned")?;
        let addresses = self.network.attach(sandbox.id(), &path).await?;
        if !sysctls.is_empty() {
            task::blocking(move || {
                let proc = PrivateProc::new()?;
                netns::within(namespace.as_fd(), || {
                    Ok(sysctls.iter().try_for_each(|(name, value)| proc.set_sysctl(name, value)))
                })?
            })
            .await?;
        }
        Ok(addresses.iter().map(ToString::to_string).collect())
    }

    pub(in crate::runtime) async fn release_network(&self, id: &str) -> Result<()> {
        let path = path(id);
        self.network.detach(id, is_pinned(&path).then_some(&path)).await?;
        fault::point("sandbox.detached")?;
        task::blocking(move || mount::unmount(&path).and_then(|()| files::remove_file(&path))).await
    }
}
