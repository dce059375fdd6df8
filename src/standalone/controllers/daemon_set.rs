//! One pod on this machine, if the template suits it.

use serde_json::json;

use super::pass::{Pass, is_live, nonzero, share};
use super::revisions;
use crate::standalone::kinds::Kind;
use crate::standalone::node;
use crate::standalone::object::{Json, Object};

pub fn reconcile(pass: &mut Pass, set: &Object) {
    let (spec, pods) = (&set["spec"], pass.claim(set, Kind::Pod));
    let revision = revisions::record(pass, set, &pods);
    let wanted = i64::from(node::suits(&spec["template"]["spec"]));
    let rolls = spec["updateStrategy"]["type"] == "RollingUpdate";
    let surges = share(&spec["updateStrategy"]["rollingUpdate"]["maxSurge"], 1, true) > 0;
    let is_current = |pod: &Object| pod.labels()[revisions::LABEL] == *revision;
    let (kept, outdated): (Vec<_>, Vec<_>) =
        pods.iter().filter(|pod| is_live(pod)).cloned().partition(|pod| !rolls || is_current(pod));

    let replaced = pass.census(&kept, set).available >= wanted;
    pass.delete_surplus(set, &kept, kept.len() as i64 - wanted);
    for pod in pods
        .iter()
        .filter(|pod| pod.is_finished())
        .chain(outdated.iter().filter(|pod| replaced || !surges || !pod.has_condition("Ready")))
    {
        pass.delete(set, pod);
    }
    if (kept.len() as i64) < wanted && (surges || pods.is_empty()) {
        let mut pod = pass.new_pod(set, &format!("{}-", set.name()));
        pod["metadata"]["labels"][revisions::LABEL] = revision.as_str().into();
        pod["metadata"]["labels"]["pod-template-generation"] = set["metadata"]["generation"].plain().into();
        pass.create(set, pod);
    }

    // During a surge, the machine counts as updated only once the old pod has gone.
    let (census, updated) = (pass.census(&pods, set), outdated.is_empty() && kept.iter().any(is_current));
    let status = json!({
        "desiredNumberScheduled": wanted,
        "currentNumberScheduled": census.live.min(1),
        "numberMisscheduled": 0,
        "numberReady": census.ready.min(1),
        "numberAvailable": nonzero(census.available.min(1)),
        "numberUnavailable": nonzero((wanted - census.available).max(0)),
        "updatedNumberScheduled": nonzero(updated.into()),
    });
    pass.report(set, status);
}
