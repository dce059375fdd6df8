//! Keeps a number of like pods alive.

use serde_json::json;

use super::pass::{Pass, nonzero};
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object};

pub fn reconcile(pass: &mut Pass, set: &Object) {
    let pods = pass.claim(set, Kind::Pod);
    let (census, wanted) = (pass.census(&pods, set), set["spec"]["replicas"].int());
    for _ in census.live..wanted {
        let pod = pass.new_pod(set, &format!("{}-", set.name()));
        pass.create(set, pod);
    }
    pass.delete_surplus(set, &pods, census.live - wanted);
    let status = json!({
        "replicas": census.live,
        "fullyLabeledReplicas": nonzero(census.live),
        "readyReplicas": nonzero(census.ready),
        "availableReplicas": nonzero(census.available),
    });
    pass.report(set, status);
}
