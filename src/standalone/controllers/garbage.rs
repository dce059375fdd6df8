//! Cascading deletion: what has lost its owners or its namespace goes too.

use std::collections::HashSet;

use super::job;
use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object};
use crate::standalone::store::Objects;

pub fn collect(objects: &mut Objects) {
    let all: Vec<Object> = objects.all().cloned().collect();
    let uids: HashSet<&str> = all.iter().map(|object| object.uid()).collect();
    let closing: Vec<Object> =
        objects.list(Kind::Namespace, None).into_iter().filter(|namespace| namespace.is_deleting()).collect();
    for object in &all {
        let owners = object["metadata"]["ownerReferences"].items();
        let abandoned = !owners.is_empty() && !owners.iter().any(|owner| uids.contains(owner["uid"].text()));
        if !object.is_deleting()
            && (abandoned || closing.iter().any(|namespace| namespace.name() == object.namespace()))
        {
            objects.delete(object, None);
        }
        if job::is_uncounted(object) {
            if abandoned || object.controller()["kind"] != "Job" {
                job::stop_tracking(objects, object);
            }
        } else if object["metadata"]["deletionGracePeriodSeconds"] == 0 && object["kind"] == "Pod" {
            objects.remove(object);
        }
    }
    for namespace in closing.iter().filter(|namespace| all.iter().all(|object| object.namespace() != namespace.name()))
    {
        objects.remove(namespace);
    }
}
