//! The one way in which every workload owns, counts, makes and deletes its dependents.

use std::collections::HashMap;

use jiff::Timestamp;
use serde_json::{Value, json};

use crate::linux::random;
use crate::standalone::kinds::Kind;
use crate::standalone::manifest::defaults;
use crate::standalone::object::{Json, Object, after, compact, name_letters};
use crate::standalone::selector::Selector;
use crate::standalone::static_pods;
use crate::standalone::store::Objects;

/// Generated names fit a host name: this much prefix, and five letters.
const LONGEST_PREFIX: usize = 58;

pub struct Pass<'a> {
    pub objects: &'a mut Objects,
    pub now: Timestamp,
    /// When some reconciler must run again even if nothing changes.
    pub due: Option<Timestamp>,
    /// The objects of each kind by their controller's uid, as the pass found them.
    dependents: HashMap<(Kind, String), Vec<Object>>,
}

/// How many pods are in each state. Those that have ended or are being deleted do not count.
#[derive(Clone, Copy, Default)]
pub struct Census {
    pub live: i64,
    pub ready: i64,
    pub available: i64,
}

pub fn is_live(pod: &Value) -> bool {
    !pod.is_deleting() && !pod.is_finished()
}

/// A count given as a number or as a percentage of `total`.
pub fn share(value: &Value, total: i64, round_up: bool) -> i64 {
    match value.text().trim_end_matches('%').parse::<i64>() {
        Ok(percent) => (percent * total + if round_up { 99 } else { 0 }) / 100,
        Err(_) => value.int(),
    }
}

pub fn reference_to(owner: &Value, is_controller: bool) -> Value {
    json!({
        "apiVersion": owner["apiVersion"], "kind": owner["kind"], "name": owner.name(), "uid": owner.uid(),
        "controller": is_controller, "blockOwnerDeletion": true,
    })
}

/// A new object in `owner`'s namespace, with a template's labels, annotations and spec.
pub fn from_template(kind: Kind, owner: &Value, name: &str, template: &Value) -> Value {
    let metadata = compact(json!({
        "name": name,
        "namespace": owner.namespace(),
        "labels": template.labels(),
        "annotations": template["metadata"]["annotations"],
    }));
    let mut object = compact(
        json!({"apiVersion": kind.facts().api_version, "kind": kind.facts().name, "metadata": metadata, "spec": template["spec"]}),
    );
    if kind == Kind::Pod {
        defaults::fill_pod(&mut object["spec"]);
    }
    object
}

impl<'a> Pass<'a> {
    pub fn new(objects: &'a mut Objects) -> Self {
        let mut dependents = HashMap::<_, Vec<_>>::new();
        for kind in [Kind::Pod, Kind::ReplicaSet, Kind::Job, Kind::ControllerRevision] {
            for object in objects.list(kind, None) {
                dependents.entry((kind, object.controller()["uid"].text().to_owned())).or_default().push(object);
            }
        }
        Self { objects, now: Timestamp::now(), due: None, dependents }
    }

    /// Whether `time` has come. If not, another pass is set for then.
    pub fn reached(&mut self, time: Timestamp) -> bool {
        if time > self.now {
            self.due = Some(self.due.map_or(time, |due| due.min(time)));
        }
        time <= self.now
    }

    pub fn owned(&self, owner: &Value, kind: Kind) -> Vec<Object> {
        self.dependents.get(&(kind, owner.uid().to_owned())).cloned().unwrap_or_default()
    }

    /// The owner's dependents, after letting go of those that its selector no longer matches and
    /// adopting orphans that it does.
    pub fn claim(&mut self, owner: &Object, kind: Kind) -> Vec<Object> {
        let selector = Selector::of(owner);
        let (mut kept, strayed): (Vec<_>, Vec<_>) =
            self.owned(owner, kind).into_iter().partition(|object| selector.matches(object.labels()));
        for object in strayed {
            self.objects.disown(&object, owner.uid());
        }
        for orphan in self.dependents.get(&(kind, String::new())).into_iter().flatten() {
            let fits = orphan.namespace() == owner.namespace() && selector.matches(orphan.labels());
            let is_free = |orphan: &Object| {
                orphan.controller().is_null() && !orphan.is_deleting() && !static_pods::is_static(orphan)
            };
            let named_for_it =
                owner["kind"] != "StatefulSet" || orphan.name().starts_with(&format!("{}-", owner.name()));
            if fits
                && named_for_it
                && self.objects.life(orphan) == self.objects.life(owner)
                && self.objects.current(orphan).is_some_and(|now| is_free(&now))
            {
                kept.push(self.objects.edit(orphan, |orphan| add_controller(orphan, owner)));
            }
        }
        kept
    }

    /// Whether a pod has been ready for as long as its owner asks.
    pub fn is_available(&mut self, pod: &Value, owner: &Value) -> bool {
        let seconds = owner["spec"]["minReadySeconds"].int();
        let since = || pod.condition("Ready")["lastTransitionTime"].time().unwrap_or_default();
        is_live(pod) && pod.has_condition("Ready") && (seconds == 0 || self.reached(after(since(), seconds)))
    }

    pub fn census(&mut self, pods: &[Object], owner: &Value) -> Census {
        let mut census = Census::default();
        for pod in pods.iter().filter(|pod| is_live(pod)) {
            census.live += 1;
            census.ready += i64::from(pod.has_condition("Ready"));
            census.available += i64::from(self.is_available(pod, owner));
        }
        census
    }

    /// A pod from the owner's template, with a name that is free.
    pub fn new_pod(&self, owner: &Value, prefix: &str) -> Value {
        let names = std::iter::repeat_with(|| format!("{prefix:.LONGEST_PREFIX$}{}", name_letters(&random::<5>())));
        let name =
            { names }.find(|name| self.objects.get(Kind::Pod, owner.namespace(), name).is_none()).unwrap_or_default();
        let mut pod = from_template(Kind::Pod, owner, &name, &owner["spec"]["template"]);
        pod["metadata"]["generateName"] = prefix.into();
        pod
    }

    /// Stores a dependent, unless its name is taken or its namespace is going.
    pub fn create(&mut self, owner: &Object, mut object: Value) -> Option<Object> {
        let (kind, name) = (Kind::of(&object), object.name().to_owned());
        self.objects.get(Kind::Namespace, "", owner.namespace()).filter(|namespace| !namespace.is_deleting())?;
        if let Some(holder) = self.objects.get(kind, owner.namespace(), &name) {
            if !holder.is_deleting() {
                self.objects.warn(owner, "FailedCreate", format!("{} {name:?} already exists", kind.plural()));
            }
            return None;
        }
        add_controller(&mut object, owner);
        if matches!(kind, Kind::Pod | Kind::Job) {
            self.objects.note(
                owner,
                "SuccessfulCreate",
                format!("Created {}: {name}", kind.facts().name.to_lowercase()),
            );
        }
        Some(self.objects.create(object, self.objects.life(owner)))
    }

    pub fn delete(&mut self, owner: &Value, object: &Object) {
        if !object.is_deleting() {
            self.objects.note(
                owner,
                "SuccessfulDelete",
                format!("Deleted {}: {}", object["kind"].text().to_lowercase(), object.name()),
            );
            self.objects.delete(object, None);
        }
    }

    /// Deletes `count` of the live pods, least useful first: unstarted, then not ready, then newest.
    pub fn delete_surplus(&mut self, owner: &Value, pods: &[Object], count: i64) -> Vec<Object> {
        let mut live: Vec<Object> = pods.iter().filter(|pod| count > 0 && is_live(pod)).cloned().collect();
        live.sort_by_cached_key(|pod| {
            let ready_since = pod.condition("Ready")["lastTransitionTime"].time();
            (
                pod["status"]["phase"] == "Running",
                pod.has_condition("Ready"),
                std::cmp::Reverse((ready_since, pod.created())),
            )
        });
        live.truncate(count.max(0) as usize);
        live.iter().for_each(|pod| self.delete(owner, pod));
        live
    }

    /// Sets an owner's status, with the generation that it reflects.
    pub fn report(&mut self, owner: &Object, mut status: Value) {
        status["observedGeneration"] = owner["metadata"]["generation"].clone();
        self.objects.set_status(owner, compact(status));
    }
}

fn add_controller(object: &mut Value, owner: &Value) {
    let others = object["metadata"]["ownerReferences"].items().iter().cloned();
    object["metadata"]["ownerReferences"] = others.chain([reference_to(owner, true)]).collect();
}

/// Kubernetes leaves most counts out while they are zero.
pub fn nonzero(count: i64) -> Option<i64> {
    (count != 0).then_some(count)
}
