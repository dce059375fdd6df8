//! Forgetting the applied objects, once their pods are gone.

use std::fs;
use std::path::{Path, PathBuf};

use super::controllers::has_own_folder;
use super::kinds::Kind;
use super::object::{Json, Object};
use super::pod::Folder;
use super::store::{Objects, Store};
use super::{CLAIMS, FOLDER, PODS};
use crate::ensure;
use crate::error::Result;
use crate::linux::files;

/// The removal of all objects and their files. All calls block.
pub struct Reset {
    folder: PathBuf,
    with_claims: bool,
    /// The claims' data that goes.
    unwanted: Vec<PathBuf>,
}

impl Reset {
    /// Checks the files under the daemon's `root`, and removes none yet.
    pub fn prepare(root: &Path, with_claims: bool) -> Result<Self> {
        let folder = root.join(FOLDER);
        files::ensure_no_symlink(&folder)?;
        files::ensure_no_symlink(&folder.join(PODS))?;
        files::list(&folder.join(PODS))?.into_iter().try_for_each(|pod| Folder(pod).ensure_no_symlinks())?;
        let unwanted = if with_claims { vec![folder.join(CLAIMS)] } else { data_of_deleted_claims(&folder)? };
        unwanted.iter().try_for_each(|data| files::ensure_own_tree(data))?;
        Ok(Self { folder, with_claims, unwanted })
    }

    /// Returns the claims that stay, as `namespace/name`. No pod may be left.
    pub fn finish(self) -> Result<Vec<String>> {
        let Self { folder, with_claims, unwanted } = self;
        files::list(&folder.join(PODS))?.into_iter().try_for_each(|pod| Folder(pod).release())?;
        files::remove_own_tree(&folder.join(PODS))?;
        unwanted.iter().try_for_each(|data| files::remove_own_tree(data))?;
        let kept = Store::reduce(&folder, |objects| if with_claims { Vec::new() } else { claims_to_keep(objects) })?;
        for emptied in [&folder.join(CLAIMS), &folder] {
            let _ = fs::remove_dir(emptied);
        }
        let claims = kept.iter().filter(|object| Kind::of(object) == Kind::PersistentVolumeClaim);
        Ok(claims.map(|claim| format!("{}/{}", claim.namespace(), claim.name())).collect())
    }
}

/// Fails on data whose claim is neither kept nor known to be deleted: a reset would erase what is left of its record.
fn data_of_deleted_claims(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut deleted = Vec::new();
    let kept = Store::replay(folder, |object| deleted.push(object.uid().to_owned()))?.read(claims_to_keep);
    let mut unclaimed = files::list(&folder.join(CLAIMS))?;
    unclaimed.retain(|data| !data.ends_with("lost+found") && !kept.iter().any(|claim| data.ends_with(claim.uid())));
    for data in &unclaimed {
        ensure!(
            deleted.iter().any(|uid| data.ends_with(uid)),
            Precondition,
            "no claim on record owns {}, so the journal may be damaged; move that folder away, or delete all claims with --claims",
            data.display()
        );
    }
    Ok(unclaimed)
}

/// The claims with a folder of their own, and their namespaces.
fn claims_to_keep(objects: &Objects) -> Vec<Object> {
    let mut claims = objects.list(Kind::PersistentVolumeClaim, None);
    claims.retain(|claim| has_own_folder(claim));
    let mut namespaces = objects.list(Kind::Namespace, None);
    namespaces.retain(|namespace| claims.iter().any(|claim| claim.namespace() == namespace.name()));
    [namespaces, claims].concat()
}
