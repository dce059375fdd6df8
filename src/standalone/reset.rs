//! Forgetting the applied objects, once their pods are gone.

use std::fs;
use std::path::Path;

use super::controllers::has_own_folder;
use super::kinds::Kind;
use super::object::{Json, Object};
use super::pod::Folder;
use super::store::{Objects, Store};
use super::{CLAIMS, FOLDER, PODS};
use crate::error::Result;
use crate::linux::files;

/// Removes all objects and their files under the daemon's `root`. Unless `with_claims`, the claims whose
/// data is there stay, and are returned as `namespace/name`. It blocks.
pub fn reset(root: &Path, with_claims: bool) -> Result<Vec<String>> {
    let folder = root.join(FOLDER);
    files::list(&folder.join(PODS))?.into_iter().try_for_each(|pod| Folder(pod).release())?;
    files::remove_own_tree(&folder.join(PODS))?;
    if with_claims {
        files::remove_own_tree(&folder.join(CLAIMS))?;
    }
    let kept = Store::reduce(&folder, |objects| if with_claims { Vec::new() } else { claims_to_keep(objects) })?;
    for emptied in [&folder.join(CLAIMS), &folder] {
        let _ = fs::remove_dir(emptied);
    }
    let claims = kept.iter().filter(|object| Kind::of(object) == Kind::PersistentVolumeClaim);
    Ok(claims.map(|claim| format!("{}/{}", claim.namespace(), claim.name())).collect())
}

/// The claims with a folder of their own, and their namespaces.
fn claims_to_keep(objects: &Objects) -> Vec<Object> {
    let mut claims = objects.list(Kind::PersistentVolumeClaim, None);
    claims.retain(|claim| has_own_folder(claim));
    let mut namespaces = objects.list(Kind::Namespace, None);
    namespaces.retain(|namespace| claims.iter().any(|claim| claim.namespace() == namespace.name()));
    [namespaces, claims].concat()
}
