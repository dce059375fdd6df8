//! Numbered pods, each with claims of its own, started and replaced in order.

use std::collections::BTreeMap;
use std::ops::Range;

use serde_json::{Value, json};

use super::pass::{Pass, from_template, is_live, nonzero, reference_to};
use super::revisions;
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object, merge};
use crate::standalone::store::Life;

struct Members<'a> {
    set: &'a Object,
    pods: BTreeMap<i64, Object>,
    wanted: Range<i64>,
    /// Pods below this number keep the current revision.
    partition: i64,
    current: String,
    update: String,
}

pub fn reconcile(pass: &mut Pass, set: &Object) {
    let (spec, owned) = (&set["spec"], pass.claim(set, Kind::Pod));
    let update = revisions::record(pass, set, &owned);
    let number = |pod: &Object| pod.name().strip_prefix(set.name())?.strip_prefix('-')?.parse().ok();
    let start = spec["ordinals"]["start"].int();
    let members = Members {
        set,
        pods: owned.iter().filter_map(|pod| Some((number(pod)?, pod.clone()))).collect(),
        wanted: start..start + spec["replicas"].int(),
        partition: start + spec["updateStrategy"]["rollingUpdate"]["partition"].int(),
        current: set["status"]["currentRevision"].as_str().unwrap_or(&update).to_owned(),
        update,
    };
    follow_retention_policy(pass, set);
    let in_order = spec["podManagementPolicy"] == "OrderedReady";
    let all_serve = members.fill(pass, in_order);
    let none_extra = (all_serve || !in_order) && members.trim(pass, in_order);
    if all_serve && none_extra && spec["updateStrategy"]["type"] == "RollingUpdate" {
        let outdated =
            members.pods.range(members.partition..).rev().find(|(_, pod)| !has_revision(pod, &members.update));
        outdated.into_iter().for_each(|(_, pod)| pass.delete(set, pod));
    }

    let census = pass.census(&owned, set);
    let count = |revision: &str| owned.iter().filter(|pod| is_live(pod) && has_revision(pod, revision)).count() as i64;
    let done = all_serve && none_extra && count(&members.update) == census.live;
    let current = if done { &members.update } else { &members.current };
    let status = json!({
        "replicas": owned.len(),
        "readyReplicas": nonzero(census.ready),
        "availableReplicas": census.available,
        "currentReplicas": nonzero(count(current)),
        "updatedReplicas": nonzero(count(&members.update)),
        "currentRevision": current,
        "updateRevision": members.update,
    });
    pass.report(set, status);
}

/// Makes the set an owner of its claims exactly while its policy says that they go with it. A set
/// of `hull run` never takes over a claim that was there before.
fn follow_retention_policy(pass: &mut Pass, set: &Value) {
    let deletes = set["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete";
    let templates = set["spec"]["volumeClaimTemplates"].items();
    let prefixes: Vec<String> =
        templates.iter().map(|template| claim_name(template, &format!("{}-", set.name()))).collect();
    let is_its = |claim: &Object| {
        prefixes
            .iter()
            .any(|prefix| claim.name().strip_prefix(prefix).is_some_and(|number| number.parse::<u32>().is_ok()))
    };
    for claim in pass.objects.list(Kind::PersistentVolumeClaim, Some(set.namespace())).into_iter().filter(is_its) {
        let owners = &claim["metadata"]["ownerReferences"];
        match (deletes, owners.find("uid", set.uid()).is_set()) {
            (false, true) => pass.objects.disown(&claim, set.uid()),
            (true, false) if pass.objects.life(set) == Life::Durable => {
                let owners = owners.items().iter().cloned().chain([reference_to(set, false)]).collect();
                pass.objects.edit(&claim, |claim| claim["metadata"]["ownerReferences"] = owners);
            }
            _ => {}
        }
    }
}

fn has_revision(pod: &Value, revision: &str) -> bool {
    pod.labels()[revisions::LABEL] == revision
}

impl Members<'_> {
    /// Creates missing pods, and says whether all the wanted ones are available.
    fn fill(&self, pass: &mut Pass, in_order: bool) -> bool {
        let mut all_serve = true;
        for number in self.wanted.clone() {
            let rolls = self.set["spec"]["updateStrategy"]["type"] == "RollingUpdate";
            match self.pods.get(&number) {
                Some(pod) if pass.is_available(pod, self.set) => continue,
                // A pod of a revision that was given up, and that never became ready, would block its own repair.
                Some(pod) if rolls && !has_revision(pod, &self.current) && !has_revision(pod, &self.update) => {
                    pass.delete(self.set, pod)
                }
                Some(pod) if pod.is_finished() => pass.delete(self.set, pod),
                Some(_) => {}
                None => self.create(pass, number),
            }
            all_serve = false;
            if in_order {
                break;
            }
        }
        all_serve
    }

    /// Deletes pods beyond the wanted numbers, highest first, and says whether there are none.
    fn trim(&self, pass: &mut Pass, in_order: bool) -> bool {
        let extra: Vec<_> = self.pods.iter().rev().filter(|(number, _)| !self.wanted.contains(number)).collect();
        for (_, pod) in extra.iter().take(if in_order { 1 } else { usize::MAX }) {
            pass.delete(self.set, pod);
            if self.set["spec"]["persistentVolumeClaimRetentionPolicy"]["whenScaled"] == "Delete" {
                for template in self.set["spec"]["volumeClaimTemplates"].items() {
                    let claim = pass.objects.get(
                        Kind::PersistentVolumeClaim,
                        pod.namespace(),
                        &claim_name(template, pod.name()),
                    );
                    claim.into_iter().for_each(|claim| pass.objects.delete(&claim, None));
                }
            }
        }
        extra.is_empty()
    }

    fn create(&self, pass: &mut Pass, number: i64) {
        let (set, name) = (self.set, format!("{}-{number}", self.set.name()));
        let held_back = pass
            .objects
            .get(Kind::ControllerRevision, set.namespace(), &self.current)
            .filter(|_| number < self.partition);
        let (revision, holder) =
            held_back.as_ref().map_or((&self.update, &**set), |revision| (&self.current, &revision["data"]));
        let mut pod = from_template(Kind::Pod, set, &name, &holder["spec"]["template"]);
        let labels = json!({revisions::LABEL: revision, "statefulset.kubernetes.io/pod-name": name, "apps.kubernetes.io/pod-index": number.to_string()});
        merge(
            &mut pod,
            &json!({"metadata": {"labels": labels}, "spec": {"hostname": name, "subdomain": set["spec"]["serviceName"]}}),
        );
        for template in set["spec"]["volumeClaimTemplates"].items() {
            let claim = claim_name(template, &name);
            match pass.objects.get(Kind::PersistentVolumeClaim, set.namespace(), &claim) {
                Some(leaving) if leaving.is_deleting() => return,
                Some(_) => {}
                None => self.create_claim(pass, template, &claim),
            }
            let others =
                pod["spec"]["volumes"].items().iter().filter(|volume| volume["name"] != template.name()).cloned();
            pod["spec"]["volumes"] = others
                .chain([json!({"name": template.name(), "persistentVolumeClaim": {"claimName": claim}})])
                .collect();
        }
        pass.create(set, pod);
    }

    /// A claim outlives its set, and even a `hull run`, unless the set's policy says otherwise.
    fn create_claim(&self, pass: &mut Pass, template: &Value, name: &str) {
        let mut claim = from_template(Kind::PersistentVolumeClaim, self.set, name, template);
        merge(&mut claim["metadata"], &json!({"labels": self.set["spec"]["selector"]["matchLabels"].entries()}));
        if self.set["spec"]["persistentVolumeClaimRetentionPolicy"]["whenDeleted"] == "Delete" {
            claim["metadata"]["ownerReferences"] = json!([reference_to(self.set, false)]);
        }
        pass.objects.create(claim, Life::Durable);
    }
}

fn claim_name(template: &Value, pod: &str) -> String {
    format!("{}-{pod}", template.name())
}
