//! Binds each claim to a PersistentVolume that fits, or else gives it a folder of its own.

use serde_json::{Value, json};

use crate::standalone::kinds::Kind;
use crate::standalone::object::{Json, Object};
use crate::standalone::selector::Selector;
use crate::standalone::store::Objects;

const CLAIM: Kind = Kind::PersistentVolumeClaim;
const VOLUME: Kind = Kind::PersistentVolume;

fn own_volume_name(claim: &Value) -> String {
    format!("pvc-{}", claim.uid())
}

pub fn has_own_folder(claim: &Value) -> bool {
    claim["spec"]["volumeName"] == own_volume_name(claim)
}

pub fn bind_claims(objects: &mut Objects) {
    objects.list(CLAIM, None).iter().filter(|claim| !claim.is_deleting()).for_each(|claim| bind(objects, claim));
}

/// Returns the uids of the claims that are gone and whose folders should follow.
pub fn reconcile(objects: &mut Objects) -> Vec<String> {
    let mut freed = Vec::new();
    bind_claims(objects);
    for claim in objects.list(CLAIM, None).into_iter().filter(|claim| claim.is_deleting()) {
        if !objects.list(Kind::Pod, Some(claim.namespace())).iter().any(|pod| uses(pod, &claim)) {
            objects.remove(&claim);
            freed.extend(has_own_folder(&claim).then(|| claim.uid().to_owned()));
        }
    }
    for volume in objects.list(VOLUME, None) {
        let holder = &volume["spec"]["claimRef"];
        let phase = match objects.get(CLAIM, holder["namespace"].text(), holder["name"].text()) {
            Some(claim) if holder["uid"] == claim.uid() => "Bound",
            _ if holder["uid"].is_set() => "Released",
            _ => "Available",
        };
        match volume.is_deleting() && phase != "Bound" {
            true => objects.remove(&volume),
            false => objects.set_status(&volume, json!({"phase": phase})),
        }
    }
    freed
}

fn uses(pod: &Value, claim: &Value) -> bool {
    let mounts = pod["spec"]["volumes"]
        .items()
        .iter()
        .any(|volume| volume["persistentVolumeClaim"]["claimName"] == claim.name());
    mounts && pod["status"]["startTime"].is_set() && !pod.is_finished()
}

fn bind(objects: &mut Objects, claim: &Object) {
    let spec = &claim["spec"];
    let mut volumes = if has_own_folder(claim) { Vec::new() } else { objects.list(VOLUME, None) };
    volumes.retain(|volume| fits(volume, claim));
    let best =
        volumes.iter().min_by_key(|volume| (volume["spec"]["claimRef"].is_null(), size(&volume["spec"]["capacity"])));
    let takes_any = spec["volumeName"].is_null() && spec["storageClassName"] != "" && spec["selector"].is_null();
    let (name, capacity, modes) = match best {
        Some(volume) => {
            let holder = json!({"apiVersion": "v1", "kind": claim["kind"], "namespace": claim.namespace(), "name": claim.name(), "uid": claim.uid()});
            objects.edit(volume, |volume| volume["spec"]["claimRef"] = holder);
            (volume.name().to_owned(), &volume["spec"]["capacity"], &volume["spec"]["accessModes"])
        }
        None if takes_any || has_own_folder(claim) => {
            (own_volume_name(claim), &spec["resources"]["requests"], &spec["accessModes"])
        }
        None if claim["status"]["phase"] == "Pending" => return,
        None => return objects.set_status(claim, json!({"phase": "Lost"})),
    };
    if spec["volumeName"] != name {
        objects.edit(claim, |claim| claim["spec"]["volumeName"] = name.into());
    }
    objects.set_status(claim, json!({"phase": "Bound", "capacity": capacity, "accessModes": modes}));
}

fn size(amounts: &Value) -> i64 {
    amounts["storage"].quantity().map_or(0, |amount| amount.units())
}

fn fits(volume: &Value, claim: &Value) -> bool {
    let (offer, want, holder) = (&volume["spec"], &claim["spec"], &volume["spec"]["claimRef"]);
    if holder["uid"].is_set() {
        return holder["uid"] == claim.uid();
    }
    let reserved = holder["name"] == claim.name() && holder["namespace"] == claim.namespace();
    let matches = offer["storageClassName"].text() == want["storageClassName"].text()
        && want["accessModes"].items().iter().all(|mode| offer["accessModes"].items().contains(mode))
        && Selector::from_spec(&want["selector"]).matches(volume.labels());
    let named = want["volumeName"].is_null() || want["volumeName"] == volume.name();
    let large_enough = size(&offer["capacity"]) >= size(&want["resources"]["requests"]);
    named && large_enough && !volume.is_deleting() && (reserved || (holder.is_null() && matches))
}
