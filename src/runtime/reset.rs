//! Removing every pod, whoever owns it.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::{StreamExt, stream};

use super::{Runtime, Sandbox, placement};
use crate::error::Result;
use crate::linux::cgroup::{Cgroup, layout};
use crate::linux::files;
use crate::{ensure, task};

const PODS_AT_ONCE: usize = 16;
const SWEEP_PATIENCE: Duration = Duration::from_secs(60);

impl Runtime {
    /// Kills and removes all pods with their logs, and returns how many there were. One that fails does not stop the rest.
    pub async fn remove_everything(self: &Arc<Self>) -> Result<usize> {
        let removals = stream::iter(self.sandboxes()).map(|sandbox| self.remove_with_logs(sandbox));
        let outcomes: Vec<_> = removals.buffer_unordered(PODS_AT_ONCE).collect().await;
        let count = outcomes.into_iter().collect::<Result<Vec<()>>>()?.len();
        self.until_swept().await?;
        let parent = Cgroup::parse(placement::OWN_PARENT)?;
        for hierarchy in layout().all() {
            // It stays if a daemon with other folders has pods in it.
            let _ = fs::remove_dir(parent.folder(hierarchy));
        }
        Ok(count)
    }

    async fn remove_with_logs(self: &Arc<Self>, sandbox: Arc<Sandbox>) -> Result<()> {
        self.stop_sandbox(&sandbox).await?;
        let logs: Vec<_> = sandbox.containers().iter().map(|container| container.status().log_path).collect();
        // A caller may have put a pipe or a link at a log's path.
        let is_file = |log: &&Path| fs::symlink_metadata(log).is_ok_and(|found| found.is_file());
        task::blocking(move || logs.iter().map(Path::new).filter(is_file).try_for_each(files::remove_file)).await?;
        self.remove_sandbox(&sandbox).await
    }

    /// Waits for start-up's sweep of what has lost its record.
    async fn until_swept(&self) -> Result<()> {
        let began = Instant::now();
        while let Some(id) = self.find_strays()?.first() {
            ensure!(
                began.elapsed() < SWEEP_PATIENCE,
                Timeout,
                "remove what is left of {id}: `hull serve` logs why it fails"
            );
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        Ok(())
    }
}
