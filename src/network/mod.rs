//! Pod networking: CNI plugins, or the built-in bridge.
//!
//! ```text
//! prepare ──► intent on disk ──► attach ──► … ──► detach succeeds ──► intent removed
//! ```
//! An intent holds all that `detach` needs, so it works after a restart, a reboot or a change of
//! configuration.

mod bridge;
mod builtin;
mod cni;
mod firewall;
mod netlink;
mod program;

use std::collections::HashMap;
use std::fs;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::RwLock;
use tracing::warn;

pub use bridge::{Forwarding, Ranges};
pub use builtin::{BuiltIn, Settings};
pub use cni::CniSettings;
pub use firewall::{Forward, Front, Protocol, program as firewall_program};

use crate::error::{Context, Result};
use crate::linux::files::{self, Flush};
use crate::proto::v1;
use crate::task::blocking;
use crate::{ensure, error};

const FORMAT: u32 = 1;

/// Which network a sandbox may use.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    /// CNI, or the built-in network only if the settings say so.
    Kubelet,
    /// CNI if it is configured, else the built-in network.
    Any,
    BuiltIn,
}

#[derive(Serialize, Deserialize)]
struct Intent {
    version: u32,
    attachment: Attachment,
}

#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Attachment {
    Cni(Arc<cni::Attachment>),
    BuiltIn(builtin::Lease),
}

#[derive(Clone)]
struct Entry {
    attachment: Attachment,
    /// False until `attach` is called: before that there is nothing for a plugin to undo.
    attempted: bool,
}

pub struct Network {
    intents: PathBuf,
    cni: Arc<CniSettings>,
    built_in: BuiltIn,
    entries: Mutex<HashMap<String, Entry>>,
    /// CNI forbids a GC while an ADD or a DEL runs.
    collecting: RwLock<()>,
}

impl Network {
    /// Reads the intents in `folder`. No link or rule is touched until a sandbox needs it.
    pub fn open(folder: &Path, cni: CniSettings, settings: Settings) -> Result<Arc<Self>> {
        let intents = folder.join("intents");
        files::create_private_dir(&intents)?;
        let built_in = BuiltIn::new(folder.join("bridge.json"), settings)?;
        let mut entries = HashMap::new();
        for path in
            files::list_finished(&intents)?.iter().filter(|path| path.extension().is_some_and(|end| end == "json"))
        {
            let id = path.file_stem().unwrap_or_default().to_string_lossy().into_owned();
            match read_intent(path) {
                Ok(attachment) => {
                    if let Attachment::BuiltIn(lease) = &attachment {
                        built_in.adopt(&id, lease.clone());
                    }
                    entries.insert(id, Entry { attachment, attempted: true });
                }
                Err(cause) => {
                    warn!("set aside the network record {}: {cause}", path.display());
                    drop(fs::rename(path, path.with_extension("damaged")));
                }
            }
        }
        Ok(Arc::new(Self {
            intents,
            cni: Arc::new(cni),
            built_in,
            entries: entries.into(),
            collecting: RwLock::new(()),
        }))
    }

    pub fn built_in(&self) -> &BuiltIn {
        &self.built_in
    }

    /// Whether a sandbox could get a network now; the error says why not.
    pub async fn ready(&self, choice: Choice) -> Result<()> {
        match self.choose(choice).await? {
            Some(list) => list.status(&self.cni).await,
            None => Ok(()),
        }
    }

    /// Decides how the sandbox will be connected, and records it.
    pub async fn prepare(&self, sandbox_id: &str, config: &v1::PodSandboxConfig, choice: Choice) -> Result<()> {
        let (attachment, flush) = match self.choose(choice).await? {
            Some(list) => (Attachment::Cni(Arc::new(cni::Attachment::new(list, sandbox_id, config)?)), Flush::Yes),
            // Nothing of the built-in network outlives a power cut.
            None => (Attachment::BuiltIn(self.built_in.reserve(sandbox_id, config).await?), Flush::No),
        };
        self.entries.lock().insert(sandbox_id.into(), Entry { attachment: attachment.clone(), attempted: false });
        let (path, intent) =
            (self.intent_path(sandbox_id), serde_json::to_vec(&Intent { version: FORMAT, attachment })?);
        blocking(move || files::replace(&path, &intent, flush)).await
    }

    /// Connects a prepared sandbox, and returns its addresses with the primary one first.
    pub async fn attach(&self, sandbox_id: &str, netns: &Path) -> Result<Vec<IpAddr>> {
        let attachment = {
            let mut entries = self.entries.lock();
            let entry = entries.get_mut(sandbox_id);
            let entry =
                entry.ok_or_else(|| error!(Precondition, "no network was prepared for sandbox {sandbox_id}"))?;
            entry.attempted = true;
            entry.attachment.clone()
        };
        match attachment {
            Attachment::BuiltIn(lease) => Ok(vec![self.built_in.connect(sandbox_id, lease, netns).await?.into()]),
            Attachment::Cni(attachment) => {
                let _no_collection = self.collecting.read().await;
                let result = attachment.add(&self.cni, netns).await?;
                let (path, content) = (self.result_path(sandbox_id), result.to_string());
                blocking(move || files::replace(&path, content.as_bytes(), Flush::No)).await?;
                cni::addresses(&result)
            }
        }
    }

    /// Undoes `prepare` and `attach`, however far they got. After an error, call it again.
    pub async fn detach(&self, sandbox_id: &str, netns: Option<&Path>) -> Result<()> {
        let Some(entry) = self.entries.lock().get(sandbox_id).cloned() else { return Ok(()) };
        let paths = [self.result_path(sandbox_id), self.intent_path(sandbox_id)];
        match entry.attachment {
            Attachment::BuiltIn(_) => self.built_in.release(sandbox_id).await?,
            Attachment::Cni(attachment) if entry.attempted => {
                let _no_collection = self.collecting.read().await;
                let saved = tokio::fs::read(&paths[0]).await.unwrap_or_default();
                attachment.delete(&self.cni, netns, serde_json::from_slice::<Value>(&saved).ok()).await?;
            }
            Attachment::Cni(_) => {}
        }
        blocking(move || paths.iter().try_for_each(|path| files::remove_file(path))).await?;
        self.entries.lock().remove(sandbox_id);
        Ok(())
    }

    /// The sandboxes that have an intent.
    pub fn recorded(&self) -> Vec<String> {
        self.entries.lock().keys().cloned().collect()
    }

    /// Lets plugins that have GC free, in the background, what belongs to no recorded sandbox. That includes
    /// another runtime's addresses, so they are asked only if hull's own pods use CNI.
    pub fn start_collecting(self: &Arc<Self>) {
        if self.entries.lock().values().any(|entry| matches!(entry.attachment, Attachment::Cni(_))) {
            tokio::spawn(self.clone().collect());
        }
    }

    async fn collect(self: Arc<Self>) {
        let Ok(Some(list)) = self.choose(Choice::Any).await else { return };
        let _alone = self.collecting.write().await;
        if let Err(cause) = list.collect(&self.cni, &self.recorded()).await {
            warn!("{cause}");
        }
    }

    /// The CNI configuration to use, or `None` for the built-in network. It is read each time, so a
    /// change takes effect with the next sandbox.
    async fn choose(&self, choice: Choice) -> Result<Option<cni::List>> {
        if choice == Choice::BuiltIn || (choice == Choice::Kubelet && self.built_in.settings().for_kubelet) {
            return Ok(None);
        }
        let settings = self.cni.clone();
        let list = blocking(move || cni::List::load(&settings)).await?;
        let folder = self.cni.config_dir.display();
        ensure!(list.is_some() || choice == Choice::Any, Precondition, "no CNI configuration in {folder}");
        Ok(list)
    }

    fn intent_path(&self, sandbox_id: &str) -> PathBuf {
        self.intents.join(format!("{sandbox_id}.json"))
    }

    /// The plugins' answer is kept apart, so that saving it cannot tear the flushed intent.
    fn result_path(&self, sandbox_id: &str) -> PathBuf {
        self.intents.join(format!("{sandbox_id}.result"))
    }
}

fn read_intent(path: &Path) -> Result<Attachment> {
    let intent: Intent = serde_json::from_slice(&fs::read(path)?).context(|| "parse it")?;
    ensure!(intent.version == FORMAT, Precondition, "its format version is {}", intent.version);
    Ok(intent.attachment)
}
