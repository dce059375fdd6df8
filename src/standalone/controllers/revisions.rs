//! The templates that a StatefulSet or a DaemonSet has had, as ControllerRevisions.

use serde_json::json;

use super::CHANGE_CAUSE;
use super::pass::{Pass, from_template};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object, fingerprint};

/// The label that names a pod's revision.
pub const LABEL: &str = "controller-revision-hash";

/// Makes the owner's template its newest revision, forgets old ones that no pod has, and returns
/// the newest one's name.
pub fn record(pass: &mut Pass, owner: &Object, pods: &[Object]) -> String {
    let template = &owner["spec"]["template"];
    // It is also a label's value, so it must fit in 63 characters.
    let name = format!("{:.52}-{}", owner.name(), fingerprint(format!("{}{template}", owner["kind"]).as_bytes()));
    let (own, mut others): (Vec<_>, Vec<_>) =
        pass.claim(owner, Kind::ControllerRevision).into_iter().partition(|revision| revision.name() == name);
    others.sort_by_key(|revision| revision["revision"].int());
    let next = others.last().map_or(0, |revision| revision["revision"].int()) + 1;
    match own.first() {
        Some(own) if own["revision"].int() >= next => {}
        Some(own) => drop(pass.objects.edit(own, |own| own["revision"] = next.into())),
        None => {
            let metadata =
                json!({"labels": template.labels(), "annotations": {CHANGE_CAUSE: owner.annotation(CHANGE_CAUSE)}});
            let mut revision = from_template(Kind::ControllerRevision, owner, &name, &json!({"metadata": metadata}));
            (revision["revision"], revision["data"]) = (next.into(), json!({"spec": {"template": template}}));
            pass.create(owner, revision);
        }
    }
    others.retain(|old| {
        owner["status"]["currentRevision"] != old.name() && pods.iter().all(|pod| pod.labels()[LABEL] != old.name())
    });
    let surplus = (others.len() as i64 - owner["spec"]["revisionHistoryLimit"].int()).max(0) as usize;
    others[..surplus].iter().for_each(|old| pass.objects.remove(old));
    name
}
