//! Start-up: adopt the pods that still run, and finish or undo whatever was interrupted.
//!
//! Nothing here waits for a shim or a plugin. The slow parts go on in the background.

use std::collections::BTreeSet;
use std::sync::Arc;

use futures_util::future::join_all;
use rustix::process::Pid;

use super::records::{self, Object};
use super::{Container, Runtime, Sandbox, container, is_id, sandbox};
use crate::error::Result;
use crate::linux::cgroup::Cgroup;
use crate::linux::{files, process};
use crate::shim::client::Shim;
use crate::shim::protocol::request::Action;
use crate::task;

impl Runtime {
    pub(super) fn recover(self: &Arc<Self>) -> Result<()> {
        let damaged = self.folders.damaged();
        let mut sandboxes = Vec::new();
        for (object, is_this_boot) in records::read_all(&self.folders.sandbox_records(), &damaged)? {
            if let Object::Sandbox(record) = object {
                let path = self.folders.sandbox_records().join(&record.id);
                match Sandbox::new(record, &self.folders) {
                    Ok(sandbox) => {
                        self.sandboxes.insert(sandbox.id(), &sandbox);
                        sandboxes.push((sandbox, is_this_boot));
                    }
                    Err(cause) => records::set_aside(&path, &damaged, &cause),
                }
            }
        }
        for (object, is_this_boot) in records::read_all(&self.folders.container_records(), &damaged)? {
            if let Object::Container(record) = object {
                self.recover_container(record, is_this_boot)?;
            }
        }
        let (strays, connected) = (self.find_strays()?, self.network.recorded().into_iter().collect());
        for (sandbox, is_this_boot) in sandboxes {
            self.adopt_sandbox(&sandbox, is_this_boot, &connected);
        }
        let runtime = self.clone();
        tokio::spawn(async move { runtime.sweep(strays).await });
        self.images.start_collecting();
        Ok(())
    }

    fn recover_container(self: &Arc<Self>, mut record: records::Container, is_this_boot: bool) -> Result<()> {
        let Some(sandbox) = self.sandboxes.get(&record.sandbox_id) else {
            return files::remove_file(&self.folders.container_records().join(&record.id));
        };
        let leases = record.layers.iter().map(|layers| self.images.lease_remaining(&layers.diff_ids)).collect();
        let resolved = self.folders.bundle(&record.id).extras().ok().and_then(|extras| extras.resolved);
        let was_cut_short = is_this_boot && resolved.is_none();
        record.resolved = resolved.or(record.resolved);
        let container = Container::new(record, &sandbox, leases, &self.folders, is_this_boot);
        if was_cut_short {
            // It was being created or removed, and nobody expects it to exist.
            self.discard_container(&container);
            return Ok(());
        }
        self.register(&container);
        if is_this_boot {
            self.refresh(&container);
        } else {
            self.declare_lost(&container, "the machine restarted");
        }
        Ok(())
    }

    /// Ids that have files or addresses but no record, as a damaged record leaves them.
    pub(super) fn find_strays(&self) -> Result<Strays> {
        let names = |folders: &[std::path::PathBuf]| -> Result<Vec<String>> {
            let entries = folders.iter().map(|folder| files::list(folder)).collect::<Result<Vec<_>>>()?;
            let names = entries.iter().flatten().filter_map(|path| path.file_name()?.to_str());
            Ok(names.filter(|name| is_id(name)).map(Into::into).collect())
        };
        let mut sandboxes = [names(&[self.folders.sandbox("")])?, self.network.recorded()].concat();
        sandboxes.retain(|id| self.sandboxes.get(id).is_none());
        let mut containers = names(&[self.folders.bundle("").0, self.folders.writable("")])?;
        containers.retain(|id| self.containers.get(id).is_none());
        Ok(Strays { sandboxes: sandboxes.into_iter().collect(), containers: containers.into_iter().collect() })
    }

    async fn sweep(self: Arc<Self>, strays: Strays) {
        // Containers first, since a sandbox's cgroup can hold theirs.
        join_all(strays.containers.iter().map(|id| task::until_done(|| self.sweep_container(id)))).await;
        join_all(strays.sandboxes.iter().map(|id| task::until_done(|| self.sweep_sandbox(id)))).await;
    }

    async fn sweep_container(&self, id: &str) -> Result<()> {
        let (bundle, writable) = (self.folders.bundle(id), self.folders.writable(id));
        task::blocking(move || {
            let path = bundle.spec().ok().and_then(|spec| spec.linux().as_ref()?.cgroups_path().clone());
            path.map(|path| Cgroup::parse(&path.to_string_lossy())?.remove()).transpose()?;
            container::remove_files(&bundle, &writable)
        })
        .await
    }

    async fn sweep_sandbox(&self, id: &str) -> Result<()> {
        let folder = self.folders.sandbox(id);
        let ready = sandbox::read_ready(&folder);
        if let Ok(shim) = Shim::connect(&sandbox::shim_socket(&folder)) {
            shim.tell(Action::ShutDown(true)).await;
            let ended = async { while shim.next_event().await.is_some() {} };
            let is_stuck = tokio::time::timeout(sandbox::SHIM_PATIENCE, ended).await.is_err();
            if let Some(pid) = ready.as_ref().and_then(|ready| Pid::from_raw(ready.shim_pid)).filter(|_| is_stuck) {
                process::send_signal(pid, libc::SIGKILL)?;
            }
        }
        sandbox::await_orphaned_plugins(id).await;
        self.release_network(id).await?;
        task::blocking(move || {
            ready
                .filter(|ready| !ready.cgroup.is_empty())
                .map(|ready| Cgroup::parse(&ready.cgroup)?.remove())
                .transpose()?;
            sandbox::remove_files(&folder)
        })
        .await
    }
}

pub(super) struct Strays {
    sandboxes: BTreeSet<String>,
    containers: BTreeSet<String>,
}

impl Strays {
    pub(super) fn first(&self) -> Option<&String> {
        self.containers.first().or(self.sandboxes.first())
    }
}
