//! The reconcilers. After any change, one pass runs them all over the store, in one transaction.
//!
//! A reconciler keeps no memory of its own and does no I/O: it compares an object with its
//! dependents and edits the store. So a crash can only fall between two passes.

mod claims;
mod cron_job;
mod daemon_set;
mod deployment;
mod garbage;
mod job;
mod pass;
mod replica_set;
mod revisions;
mod stateful_set;

use std::sync::Arc;
use std::time::{Duration, Instant};

use jiff::Timestamp;
use tracing::warn;

pub use self::claims::{bind_claims, has_own_folder};
pub use self::deployment::{CHANGE_CAUSE, REVISION, TEMPLATE_HASH};
pub use self::job::{give_job_its_selector, is_uncounted};
use self::pass::Pass;
use super::Standalone;
use super::kinds::Kind;
use super::object::Object;
use crate::linux::files;
use crate::task::blocking;

/// Timers are set by the calendar, which can jump, so none is trusted for longer than this.
const LONGEST_WAIT: Duration = Duration::from_secs(30);

type Reconciler = fn(&mut Pass, &Object);

/// Owners come before what they own, so that one pass takes a new Deployment all the way to pods.
const RECONCILERS: [(Kind, Reconciler); 6] = [
    (Kind::CronJob, cron_job::reconcile),
    (Kind::Job, job::reconcile),
    (Kind::Deployment, deployment::reconcile),
    (Kind::ReplicaSet, replica_set::reconcile),
    (Kind::StatefulSet, stateful_set::reconcile),
    (Kind::DaemonSet, daemon_set::reconcile),
];

/// How long a loop that looks at every object should rest, so that it takes a tenth of a core at most.
pub fn rest_after(started: Instant) -> Duration {
    (started.elapsed() * 9).min(Duration::from_millis(100))
}

impl Standalone {
    pub(super) async fn run_controllers(self: Arc<Self>) {
        let mut revisions = self.store.revisions();
        loop {
            let started = Instant::now();
            let (due, freed_claims) = self.store.change(|objects| {
                let mut pass = Pass::new(objects);
                for (kind, reconcile) in RECONCILERS {
                    for owner in pass.objects.list(kind, None) {
                        if self.tends(pass.objects.life(&owner)) {
                            reconcile(&mut pass, &owner);
                        }
                    }
                }
                garbage::collect(pass.objects);
                (pass.due, claims::reconcile(pass.objects))
            });
            freed_claims.into_iter().for_each(|uid| self.discard_claim(&uid));
            tokio::time::sleep(rest_after(started)).await;
            let wait = due.map(|due| {
                Duration::try_from(due.duration_since(Timestamp::now())).unwrap_or_default().min(LONGEST_WAIT)
            });
            let _ = tokio::time::timeout(wait.unwrap_or(Duration::MAX), revisions.changed()).await;
        }
    }

    /// Only here is a claim's data removed: never by a sweep, which a damaged store could mislead.
    fn discard_claim(&self, uid: &str) {
        let (store, folder) = (self.store.clone(), self.claim_folder(uid));
        self.tasks.spawn(async move {
            if let Err(cause) = blocking(move || store.flush().and_then(|()| files::remove_tree(&folder))).await {
                warn!("{cause}");
            }
        });
    }
}
