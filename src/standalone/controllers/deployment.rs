//! Moves a Deployment's pods from its old ReplicaSets to the one for its present template.

use serde_json::{Value, json};

use super::pass::{Census, Pass, from_template, nonzero, share};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object, after, condition, fingerprint, merge, now};

pub const REVISION: &str = "deployment.kubernetes.io/revision";
pub const CHANGE_CAUSE: &str = "kubernetes.io/change-cause";
pub const TEMPLATE_HASH: &str = "pod-template-hash";
/// A deleted pod holds its place against `maxSurge` for this long. So pods that stop promptly never
/// exceed the surge, and slow ones delay a rollout no more than this.
const LEAVING_SECONDS: i64 = 3;

/// One ReplicaSet, and the size that this pass gives it.
struct Generation {
    set: Object,
    size: i64,
    census: Census,
    /// Pods that are being deleted: all of them, and those that still hold their place.
    stopping: i64,
    leaving: i64,
}

impl Generation {
    fn survey(pass: &mut Pass, set: Object, deployment: &Value) -> Self {
        let pods = pass.owned(&set, Kind::Pod);
        let (mut stopping, mut leaving) = (0, 0);
        for metadata in pods.iter().filter(|pod| pod.is_deleting()).map(|pod| &pod["metadata"]) {
            let deadline = metadata["deletionTimestamp"].time().unwrap_or_default();
            stopping += 1;
            leaving += i64::from(
                !pass.reached(after(deadline, LEAVING_SECONDS - metadata["deletionGracePeriodSeconds"].int())),
            );
        }
        Self { size: set["spec"]["replicas"].int(), census: pass.census(&pods, deployment), set, stopping, leaving }
    }

    fn available(&self) -> i64 {
        self.census.available.min(self.size)
    }

    fn shrink(&mut self, most: i64) -> i64 {
        let step = most.clamp(0, self.size);
        self.size -= step;
        step
    }
}

fn revision(object: &Value) -> i64 {
    object.annotation(REVISION).parse().unwrap_or(0)
}

pub fn reconcile(pass: &mut Pass, deployment: &Object) {
    let spec = &deployment["spec"];
    let hash = fingerprint(spec["template"].to_string().as_bytes());
    let mut sets = pass.claim(deployment, Kind::ReplicaSet);
    sets.sort_by_key(|set| revision(set));
    let existing = sets.iter().position(|set| set.labels()[TEMPLATE_HASH] == *hash).map(|index| sets.remove(index));
    let newest_other = sets.last().map_or(0, |set| revision(set));
    let new = if spec["paused"].flag() { existing } else { promote(pass, deployment, existing, &hash, newest_other) };
    let mut new = new.map(|set| Generation::survey(pass, set, deployment));
    let mut old: Vec<Generation> = sets.into_iter().map(|set| Generation::survey(pass, set, deployment)).collect();

    match &mut new {
        Some(new) if !spec["paused"].flag() && spec["strategy"]["type"] == "Recreate" => recreate(spec, new, &mut old),
        Some(new) if !spec["paused"].flag() => roll(spec, new, &mut old),
        _ => hold(spec, old.iter_mut().chain(&mut new).collect()),
    }
    for generation in old.iter().chain(&new) {
        let (set, before) = (&generation.set, generation.set["spec"]["replicas"].int());
        if generation.size != before {
            let way = if generation.size > before { "up" } else { "down" };
            let message = format!("Scaled {way} replica set {} from {before} to {}", set.name(), generation.size);
            pass.objects.note(deployment, "ScalingReplicaSet", message);
            pass.objects.edit(set, |set| set["spec"]["replicas"] = generation.size.into());
        }
    }
    let idle: Vec<_> = old.iter().filter(|old| old.size + old.census.live + old.stopping == 0).collect();
    let surplus = (idle.len() as i64 - spec["revisionHistoryLimit"].int()).max(0) as usize;
    idle[..surplus].iter().for_each(|old| pass.objects.remove(&old.set));
    report(pass, deployment, new.as_ref(), &old);
}

/// Makes the template's ReplicaSet the newest revision, creating it if need be.
fn promote(
    pass: &mut Pass,
    deployment: &Object,
    existing: Option<Object>,
    hash: &str,
    newest_other: i64,
) -> Option<Object> {
    let spec = &deployment["spec"];
    let set = existing.or_else(|| {
        let (mut template, mut selector) = (spec["template"].clone(), spec["selector"].clone());
        template["metadata"]["labels"][TEMPLATE_HASH] = hash.into();
        selector["matchLabels"][TEMPLATE_HASH] = hash.into();
        let own = json!({"metadata": {"labels": template.labels()}, "spec": {"replicas": 0, "selector": selector, "template": template}});
        pass.create(deployment, from_template(Kind::ReplicaSet, deployment, &format!("{:.242}-{hash}", deployment.name()), &own))
    })?;
    let number = revision(&set).max(newest_other + 1);
    let cause = deployment.annotation(CHANGE_CAUSE);
    if revision(deployment) != number {
        pass.objects
            .edit(deployment, |deployment| deployment["metadata"]["annotations"][REVISION] = number.to_string().into());
    }
    let same_cause = cause.is_empty() || set.annotation(CHANGE_CAUSE) == cause;
    if revision(&set) == number && same_cause && set["spec"]["minReadySeconds"].int() == spec["minReadySeconds"].int() {
        return Some(set);
    }
    Some(pass.objects.edit(&set, |set| {
        set["metadata"]["annotations"][REVISION] = number.to_string().into();
        merge(&mut set["spec"], &json!({"minReadySeconds": spec["minReadySeconds"]}));
        if !same_cause {
            set["metadata"]["annotations"][CHANGE_CAUSE] = cause.into();
        }
    }))
}

/// How many pods there may be beyond the wanted number, and how many fewer may be available.
fn bounds(spec: &Value) -> (i64, i64) {
    let (rolling, wanted) = (&spec["strategy"]["rollingUpdate"], spec["replicas"].int());
    match (share(&rolling["maxSurge"], wanted, true), share(&rolling["maxUnavailable"], wanted, false)) {
        (0, 0) if rolling.is_set() => (0, wanted.min(1)),
        (surge, unavailable) => (surge, unavailable.min(wanted)),
    }
}

fn roll(spec: &Value, new: &mut Generation, old: &mut [Generation]) {
    let (wanted, (surge, unavailable)) = (spec["replicas"].int(), bounds(spec));
    let occupied: i64 = old.iter().map(|old| old.size.max(old.census.live) + old.leaving).sum();
    new.size = new.size.max(wanted + surge - occupied).min(wanted);

    let needed = wanted - unavailable;
    let mut dispensable = old.iter().map(|old| old.size).sum::<i64>() + new.available() - needed;
    // Old pods that serve nothing go first, or they could hold up the rollout for ever.
    for old in old.iter_mut() {
        dispensable -= old.shrink(dispensable.min(old.size - old.available()));
    }
    let mut spare = old.iter().map(Generation::available).sum::<i64>() + new.available() - needed;
    for old in old {
        spare -= old.shrink(spare);
    }
}

fn recreate(spec: &Value, new: &mut Generation, old: &mut [Generation]) {
    old.iter_mut().for_each(|old| old.size = 0);
    if old.iter().all(|old| old.census.live + old.stopping == 0) {
        new.size = spec["replicas"].int();
    }
}

/// A paused Deployment does not roll, but it still scales: its largest generations take the change.
fn hold(spec: &Value, mut generations: Vec<&mut Generation>) {
    let (wanted, total) = (spec["replicas"].int(), generations.iter().map(|generation| generation.size).sum::<i64>());
    let midway = generations.iter().filter(|generation| generation.size > 0).count() > 1;
    let mut surplus = total - total.clamp(wanted, wanted + if midway && wanted > 0 { bounds(spec).0 } else { 0 });
    generations.sort_by_key(|generation| generation.size);
    for generation in generations.into_iter().rev() {
        let step = surplus.min(generation.size);
        (generation.size, surplus) = (generation.size - step, surplus - step);
    }
}

fn report(pass: &mut Pass, deployment: &Object, new: Option<&Generation>, old: &[Generation]) {
    let total = |count: fn(&Generation) -> i64| old.iter().chain(new).map(count).sum::<i64>();
    let (wanted, available) = (deployment["spec"]["replicas"].int(), total(|generation| generation.census.available));
    let mut status = json!({
        "replicas": nonzero(total(|generation| generation.census.live)),
        "updatedReplicas": nonzero(new.map_or(0, |new| new.census.live)),
        "readyReplicas": nonzero(total(|generation| generation.census.ready)),
        "availableReplicas": nonzero(available),
        "unavailableReplicas": nonzero((total(|generation| generation.size) - available).max(0)),
    });
    let availability = match available >= wanted - bounds(&deployment["spec"]).1 {
        true => {
            condition(deployment, "Available", true, "MinimumReplicasAvailable", "Deployment has minimum availability.")
        }
        false => condition(
            deployment,
            "Available",
            false,
            "MinimumReplicasUnavailable",
            "Deployment does not have minimum availability.",
        ),
    };
    status["conditions"] =
        json!([availability, progress(pass, deployment, &status, new.map_or("", |new| new.set.name()))]);
    pass.report(deployment, status);
}

/// The `Progressing` condition. Its update time is when the rollout last got anywhere.
fn progress(pass: &mut Pass, deployment: &Value, status: &Value, set: &str) -> Value {
    let (spec, before, earlier) = (&deployment["spec"], &deployment["status"], deployment.condition("Progressing"));
    let outdated = |status: &Value| status["replicas"].int() - status["updatedReplicas"].int();
    let counts = ["updatedReplicas", "readyReplicas", "availableReplicas"];
    let advanced =
        counts.iter().any(|count| status[count].int() > before[count].int()) || outdated(status) < outdated(before);
    let same_rollout = earlier["message"].text().contains(&format!("{set:?}"));
    let complete = counts.iter().chain(&["replicas"]).all(|count| status[count].int() == spec["replicas"].int());
    let deadline = after(earlier["lastUpdateTime"].time().unwrap_or(pass.now), spec["progressDeadlineSeconds"].int());
    let (state, reason, message) = if spec["paused"].flag() {
        ("Unknown", "DeploymentPaused", "Deployment is paused".into())
    } else if complete || (same_rollout && earlier["reason"] == "NewReplicaSetAvailable") {
        ("True", "NewReplicaSetAvailable", format!("ReplicaSet {set:?} has successfully progressed."))
    } else if same_rollout && !advanced && (earlier["status"] == "False" || pass.reached(deadline)) {
        ("False", "ProgressDeadlineExceeded", format!("ReplicaSet {set:?} has timed out progressing."))
    } else {
        ("True", "ReplicaSetUpdated", format!("ReplicaSet {set:?} is progressing."))
    };
    let kept_if = |same: bool, field: &str| if same { earlier[field].clone() } else { now() };
    json!({
        "type": "Progressing", "status": state, "reason": reason, "message": message,
        "lastTransitionTime": kept_if(earlier["status"] == state, "lastTransitionTime"),
        "lastUpdateTime": kept_if(earlier["message"] == message && !advanced, "lastUpdateTime"),
    })
}
