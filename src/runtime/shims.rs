//! Keeping a launcher at hand, and getting shims from it.

use std::os::fd::OwnedFd;

use tokio::sync::Mutex;

use crate::error::Result;
use crate::linux::cgroup::systemd::{self, Systemd};
use crate::shim::launcher::Launcher;
use crate::task;

#[derive(Default)]
pub struct Shims(Mutex<Option<Slot>>);

struct Slot {
    launcher: Launcher,
    /// It has left the daemon's service, so that stopping the service stops no shim.
    is_independent: bool,
}

impl Shims {
    /// Starts the launcher now, so that a machine that cannot run pods is found out at start-up.
    pub async fn prepare(&self) -> Result<()> {
        Self::living(&mut *self.0.lock().await).await.map(drop)
    }

    /// Has a shim forked that serves `listener`.
    pub async fn launch(&self, listener: OwnedFd, manager: &Systemd) -> Result<()> {
        let mut slot = self.0.lock().await;
        let slot = Self::living(&mut slot).await?;
        if !slot.is_independent {
            let scope = format!("hull-shims-{}.scope", &super::new_id()[..12]);
            manager.start_scope(&scope, "system.slice", slot.launcher.pid(), None).await?;
            slot.is_independent = true;
        }
        slot.launcher.launch(listener)
    }

    async fn living(slot: &mut Option<Slot>) -> Result<&mut Slot> {
        let living = match slot.take_if(|slot| slot.launcher.is_alive()) {
            Some(living) => living,
            None => Slot { launcher: task::blocking(Launcher::start).await?, is_independent: !systemd::is_running() },
        };
        Ok(slot.insert(living))
    }
}
