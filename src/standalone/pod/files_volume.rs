//! Volumes whose files come from objects: configMap, secret, downwardAPI and projected.
//!
//! ```text
//! key ──► ..data/key        ..data ──► ..<version>        ..<version>/key
//! ```
//! One rename of `..data` switches every file at once. Containers get these volumes read-only.

use std::collections::BTreeMap;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::path::{Component, Path, PathBuf};

use serde_json::Value;

use super::environment;
use crate::ensure;
use crate::error::Result;
use crate::linux::{boot_id, files};
use crate::standalone::object::{Json, fingerprint};
use crate::standalone::store::Objects;

const CURRENT: &str = "..data";

/// Each file's content and mode.
#[derive(Default)]
pub struct Payload(BTreeMap<PathBuf, (Vec<u8>, u32)>);

impl Payload {
    /// What `volume` should hold now; `None` for other types of volume.
    pub fn of(objects: &Objects, pod: &Value, volume: &Value) -> Result<Option<Self>> {
        let Some(settings) =
            ["configMap", "secret", "downwardAPI", "projected"].iter().find_map(|kind| volume.get(kind))
        else {
            return Ok(None);
        };
        let mut payload = Self::default();
        let mut add = |path: &str, content: Vec<u8>, item: &Value| {
            let path = Path::new(path).components().filter(|part| matches!(part, Component::Normal(_))).collect();
            payload.0.insert(path, (content, item["mode"].or(&settings["defaultMode"]).int() as u32));
        };
        for source in settings["sources"].items().iter().chain([volume]) {
            for item in source["downwardAPI"]["items"].items() {
                add(item["path"].text(), environment::downward(item, pod, &Value::Null)?.into(), item);
            }
            let (kind, reference) = environment::chosen(source, "configMap", "secret");
            if reference.is_null() {
                continue;
            }
            let data = environment::data(objects, kind, pod.namespace(), reference, true)?;
            for item in reference["items"].items() {
                let (key, content) = (item["key"].text(), data.get(item["key"].text()));
                ensure!(
                    content.is_some() || reference["optional"].flag(),
                    NotFound,
                    "the {} has no key {key:?}",
                    kind.facts().name
                );
                content.into_iter().for_each(|content| add(item["path"].text(), content.clone(), item));
            }
            data.into_iter()
                .filter(|_| reference["items"].is_null())
                .for_each(|(key, content)| add(&key, content, &Value::Null));
        }
        Ok(Some(payload))
    }

    /// The same content has the same version until a reboot, after which files may be torn.
    fn version(&self) -> String {
        let parts = self.0.iter().map(|(path, (content, mode))| format!("{path:?}{mode}{}", fingerprint(content)));
        format!("..{}", fingerprint(parts.chain([boot_id().into()]).collect::<String>().as_bytes()))
    }

    /// Makes `folder` hold the payload, readable by `group` if there is one.
    pub fn write(&self, folder: &Path, group: Option<u32>) -> Result<()> {
        let version = self.version();
        if !fs::read_link(folder.join(CURRENT)).is_ok_and(|current| current == Path::new(&version)) {
            files::remove_tree(&folder.join(&version))?;
            self.write_version(&folder.join(&version), group)?;
            let next = folder.join("..data_tmp");
            files::remove_file(&next)?;
            symlink(&version, &next)?;
            fs::rename(next, folder.join(CURRENT))?;
        }
        let names: Vec<&Path> = self.0.keys().filter_map(|path| path.iter().next()).map(Path::new).collect();
        for name in names.iter().filter(|name| folder.join(name).symlink_metadata().is_err()) {
            symlink(Path::new(CURRENT).join(name), folder.join(name))?;
        }
        for path in files::list(folder)? {
            let name = Path::new(path.file_name().unwrap_or_default());
            let wanted = names.contains(&name) || name == Path::new(CURRENT) || name == Path::new(&version);
            // Anything else is a mount point that a container's other mounts needed.
            if !wanted && (path.is_symlink() || name.as_os_str().as_encoded_bytes().starts_with(b"..")) {
                files::remove_tree(&path)?;
            }
        }
        Ok(())
    }

    fn write_version(&self, root: &Path, group: Option<u32>) -> io::Result<()> {
        let finish = |path: &Path, mode: u32, for_group: u32| {
            chown(path, None, group)?;
            fs::set_permissions(path, Permissions::from_mode(mode | group.map_or(0, |_| for_group)))
        };
        fs::create_dir(root)?;
        finish(root, 0o755, 0o2000)?;
        for (path, (content, mode)) in &self.0 {
            let parents: Vec<PathBuf> = path.ancestors().skip(1).map(|parent| root.join(parent)).collect();
            for parent in parents.iter().rev().filter(|parent| !parent.exists()) {
                fs::create_dir(parent)?;
                finish(parent, 0o755, 0o2000)?;
            }
            fs::write(root.join(path), content)?;
            finish(&root.join(path), *mode, 0o440)?;
        }
        Ok(())
    }
}
