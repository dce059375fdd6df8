//! Where the runtime keeps things.
//!
//! ```text
//! <root>/sandboxes/<id>     record           <run>/sandboxes/<id>/   shim.sock, ready, shm, /etc files
//! <root>/containers/<id>    record           <run>/containers/<id>/  the bundle
//! <root>/writable/<id>/     upper layer
//! <root>/skeleton/          the lowest layer of every root; on disk, because older kernels cannot id-map tmpfs
//! <root>/damaged/           unreadable records
//! ```

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::error::{Context, Result};
use crate::linux::files;
use crate::shim::bundle::Bundle;

pub struct Folders {
    root: PathBuf,
    run: PathBuf,
}

impl Folders {
    pub fn create(root: PathBuf, run: PathBuf) -> Result<Self> {
        let folders = Self { root, run };
        let durable = [folders.sandbox_records(), folders.container_records(), folders.writable(""), folders.damaged()];
        for folder in durable.into_iter().chain([folders.sandbox(""), folders.bundle("").0, folders.empty()]) {
            files::create_private_dir(&folder)?;
        }
        make_skeleton(&folders.skeleton()).context(|| format!("create {}", folders.skeleton().display()))?;
        Ok(folders)
    }

    pub fn sandbox_records(&self) -> PathBuf {
        self.root.join("sandboxes")
    }

    pub fn container_records(&self) -> PathBuf {
        self.root.join("containers")
    }

    pub fn damaged(&self) -> PathBuf {
        self.root.join("damaged")
    }

    pub fn writable(&self, container: &str) -> PathBuf {
        self.root.join("writable").join(container)
    }

    pub fn sandbox(&self, id: &str) -> PathBuf {
        self.run.join("sandboxes").join(id)
    }

    pub fn bundle(&self, container: &str) -> Bundle {
        Bundle(self.run.join("containers").join(container))
    }

    /// Holds the usual mount points, so that a start writes nothing to the container's own layer.
    pub fn skeleton(&self) -> PathBuf {
        self.root.join("skeleton")
    }

    /// A layer with nothing in it, since a read-only overlay needs two.
    pub fn empty(&self) -> PathBuf {
        self.root.join("empty")
    }
}

/// Leaves alone what exists: running containers have it as a layer.
fn make_skeleton(skeleton: &Path) -> std::io::Result<()> {
    for name in ["proc/", "sys/", "dev/", "etc/", "etc/hosts", "etc/hostname", "etc/resolv.conf"] {
        let path = skeleton.join(name);
        if !path.exists() {
            let mode = if name.ends_with('/') {
                fs::create_dir_all(&path).map(|()| 0o755)
            } else {
                fs::write(&path, "").map(|()| 0o644)
            };
            fs::set_permissions(&path, Permissions::from_mode(mode?))?;
        }
    }
    Ok(())
}
