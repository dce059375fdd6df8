//! When probes run, and what follows from their answers.

use std::time::Duration;

use jiff::Timestamp;
use serde_json::Value;
use tokio::time::{Instant, sleep_until};

use super::Worker;
use super::actions::Target;
use super::container::IMAGE_ANNOTATION;
use super::state::Role;
use crate::standalone::object::{Json, containers};

/// Until a startup or readiness probe first passes, it is also tried early, at this interval
/// doubling. Those tries can pass it, but not fail it.
const FIRST_EARLY_TRY: Duration = Duration::from_millis(20);

/// Why a running container must be stopped.
pub struct Verdict {
    pub message: String,
    pub grace_seconds: Option<i64>,
    /// It restarts whatever the policy says.
    pub is_outdated: bool,
}

struct Prober<'a> {
    worker: &'a Worker,
    target: &'a Target,
    kind: &'static str,
    probe: &'a Value,
    next: Instant,
    early: Option<(Instant, Duration)>,
}

impl<'a> Prober<'a> {
    fn new(worker: &'a Worker, target: &'a Target, kind: &'static str) -> Option<Self> {
        let probe = target.spec.get(format!("{}Probe", kind.to_lowercase()))?;
        let age = Timestamp::now().as_nanosecond() - i128::from(target.container.status().started_at);
        let delay = seconds(&probe["initialDelaySeconds"]);
        let first = Instant::now() + delay.saturating_sub(Duration::from_nanos(age.max(0) as u64));
        // A kubelet's first probe comes about one period after the start, and programs rely on that time.
        let next = if delay.is_zero() { first + seconds(&probe["periodSeconds"]) } else { first };
        Some(Self {
            worker,
            target,
            kind,
            probe,
            next,
            early: (kind != "Liveness").then_some((first, FIRST_EARLY_TRY)),
        })
    }

    /// Waits for the next answer that counts.
    async fn answer(&mut self) -> bool {
        while let Some((time, gap)) = self.early.filter(|(time, _)| *time < self.next) {
            sleep_until(time).await;
            if self.target.probe(self.probe).await.is_ok() {
                (self.early, self.next) = (None, Instant::now() + seconds(&self.probe["periodSeconds"]));
                return true;
            }
            self.early = Some((Instant::now() + gap, gap * 2));
        }
        sleep_until(self.next).await;
        let outcome = self.target.probe(self.probe).await;
        self.next = (self.next + seconds(&self.probe["periodSeconds"])).max(Instant::now());
        self.early = self.early.filter(|_| outcome.is_err());
        outcome
            .inspect_err(|cause| self.worker.warn("Unhealthy", format!("{} probe failed: {cause}", self.kind)))
            .is_ok()
    }

    /// Waits until enough answers in a row agree, and returns theirs.
    async fn settle(&mut self) -> bool {
        let (mut last, mut run) = (false, 0);
        loop {
            let passed = self.answer().await;
            (last, run) = (passed, if passed == last { run + 1 } else { 1 });
            if run >= self.probe[if passed { "successThreshold" } else { "failureThreshold" }].int() {
                return passed;
            }
        }
    }

    fn verdict(&self) -> Verdict {
        let message =
            format!("Container {} failed {} probe", self.target.spec["name"].text(), self.kind.to_lowercase());
        Verdict { message, grace_seconds: self.probe["terminationGracePeriodSeconds"].as_i64(), is_outdated: false }
    }
}

pub fn seconds(value: &Value) -> Duration {
    Duration::from_secs(value.int().max(0) as u64)
}

impl Worker {
    /// Keeps a running container's `started` and `ready` up to date, until it must be stopped.
    pub(super) async fn watch_health(&self, index: usize, target: &Target) -> Verdict {
        tokio::select! {
            verdict = self.follow_probes(index, target) => verdict,
            verdict = self.until_outdated(index, target) => verdict,
        }
    }

    async fn follow_probes(&self, index: usize, target: &Target) -> Verdict {
        let has_started = self.state.borrow().slots[index].started;
        if let Some(mut startup) = Prober::new(self, target, "Startup").filter(|_| !has_started)
            && !startup.settle().await
        {
            return startup.verdict();
        }
        let readiness = Prober::new(self, target, "Readiness");
        self.update(index, |slot| {
            slot.started = true;
            slot.ready |= readiness.is_none() && slot.role != Role::Init;
            slot.has_had_turn |= slot.role == Role::Sidecar;
        });
        let follow_readiness = async {
            let Some(mut readiness) = readiness else { return std::future::pending().await };
            loop {
                let ready = readiness.settle().await;
                self.state.send_if_modified(|state| std::mem::replace(&mut state.slots[index].ready, ready) != ready);
            }
        };
        let follow_liveness = async {
            let Some(mut liveness) = Prober::new(self, target, "Liveness") else { return std::future::pending().await };
            while liveness.settle().await {}
            liveness.verdict()
        };
        tokio::select! {
            verdict = follow_readiness => verdict,
            verdict = follow_liveness => verdict,
        }
    }

    async fn until_outdated(&self, index: usize, target: &Target) -> Verdict {
        let running = target.container.status().annotations.remove(IMAGE_ANNOTATION).unwrap_or_default();
        self.until_pod(|pod| containers(&pod["spec"]).nth(index).is_some_and(|spec| spec["image"] != *running)).await;
        let message = format!("Container {} definition changed", target.spec["name"].text());
        Verdict { message, grace_seconds: None, is_outdated: true }
    }
}
