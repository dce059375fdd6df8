//! Record files. They are not flushed: after a power cut their processes are gone anyway.

use std::fs;
use std::path::Path;

use prost::Message;

use crate::error::{Error, Result};
use crate::linux::boot_id;
use crate::linux::files::{self, Flush};
use crate::proto::hull::record::v1::Record;
pub use crate::proto::hull::record::v1::record::Object;
pub use crate::proto::hull::record::v1::{Container, Layers, Ready, Sandbox};
use crate::{ensure, error};

const FORMAT: u32 = 1;

impl Object {
    fn id(&self) -> &str {
        match self {
            Self::Sandbox(sandbox) => &sandbox.id,
            Self::Container(container) => &container.id,
        }
    }
}

pub fn write(folder: &Path, object: Object, is_this_boot: bool) -> Result<()> {
    let path = folder.join(object.id());
    let boot_id = if is_this_boot { boot_id() } else { "earlier" }.into();
    let record = Record { format: FORMAT, boot_id, object: Some(object), complete: true };
    files::replace(&path, &record.encode_to_vec(), Flush::No)
}

/// Every readable record, with whether it is of this boot. The rest are reported and moved to `damaged`.
pub fn read_all(folder: &Path, damaged: &Path) -> Result<Vec<(Object, bool)>> {
    let mut objects = Vec::new();
    for path in files::list_finished(folder)? {
        match read(&path) {
            Ok(record) => {
                // Setting it aside would tear down a pod that the newer release can still manage.
                ensure!(record.format <= FORMAT, Precondition, "read {}: a newer hull wrote it", path.display());
                objects.extend(record.object.map(|object| (object, record.boot_id == boot_id())));
            }
            Err(cause) => set_aside(&path, damaged, &cause),
        }
    }
    Ok(objects)
}

pub fn set_aside(record: &Path, damaged: &Path, cause: &Error) {
    let moved = fs::rename(record, damaged.join(record.file_name().unwrap_or_default()));
    tracing::error!(record = %record.display(), %cause, set_aside = moved.is_ok(), "unreadable record");
}

fn read(path: &Path) -> Result<Record> {
    let record = Record::decode(fs::read(path)?.as_slice())?;
    let is_whole = record.complete && record.object.as_ref().is_none_or(|object| path.ends_with(object.id()));
    if is_whole { Ok(record) } else { Err(error!(Failed, "it is cut short or misnamed")) }
}
