//! What is done now and then while a pod runs.

use std::time::Duration;

use jiff::Timestamp;
use tokio::time::sleep;

use super::folder::Folder;
use super::{Worker, resources, state};
use crate::error::Result;
use crate::linux::files;
use crate::standalone::object::Json;
use crate::task::blocking;

/// A log is rotated at this size, and one rotated file is kept.
const MAX_LOG: u64 = 10 << 20;
const UPKEEP_MILLISECONDS: i64 = 10_000;

impl Worker {
    /// Rotates logs and measures emptyDirs. Returns, with a message, only if one has outgrown its limit.
    pub(super) async fn upkeep(&self) -> String {
        loop {
            // All pods wake at the same moments, which costs an idle machine less.
            let wait = UPKEEP_MILLISECONDS - Timestamp::now().as_millisecond().rem_euclid(UPKEEP_MILLISECONDS);
            sleep(Duration::from_millis(wait as u64)).await;
            if let Err(cause) = self.rotate_logs().await {
                self.warn("FailedLogRotation", cause);
            }
            for volume in
                self.pod()["spec"]["volumes"].items().iter().filter(|volume| volume["emptyDir"]["medium"].is_null())
            {
                let Some(limit) = resources::amount(&volume["emptyDir"], "sizeLimit").filter(|limit| *limit > 0) else {
                    continue;
                };
                let path = self.folder.volume(volume["name"].text());
                if blocking(move || Ok(files::usage(&path).bytes)).await.is_ok_and(|used| used > limit as u64) {
                    return format!(
                        "Usage of EmptyDir volume {} exceeds the limit {}. ",
                        volume["name"], volume["emptyDir"]["sizeLimit"]
                    );
                }
            }
        }
    }

    async fn rotate_logs(&self) -> Result<()> {
        let running = |slot: &state::Slot| {
            Some((self.folder.log(&slot.name, slot.attempt?), slot.container.clone().filter(|_| slot.is_running())?))
        };
        let logs: Vec<_> = self.state.borrow().slots.iter().filter_map(running).collect();
        for (log, container) in logs {
            if log.metadata().is_ok_and(|metadata| metadata.len() >= MAX_LOG) {
                tokio::fs::rename(&log, Folder::older(&log)).await?;
                if container.reopen_log().await.is_err() {
                    tokio::fs::rename(Folder::older(&log), &log).await?;
                }
            }
        }
        Ok(())
    }
}
