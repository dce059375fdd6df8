//! A sandbox's run folder: the files that its containers share, and the mark that it is ready.

use std::fs::{self, File, Permissions};
use std::io::Write;
use std::os::unix::fs::{PermissionsExt, fchown};
use std::path::{Path, PathBuf};

use prost::Message;

use super::Sandbox;
use crate::ensure;
use crate::error::{Context, Result};
use crate::linux::files::{self, Flush, if_present};
use crate::linux::mount::{self, Mount};
use crate::linux::selinux;
use crate::proto::v1;
use crate::runtime::records::Ready;

const SHARED_MEMORY: &str = "shm";
const READY: &str = "ready";

pub fn shim_socket(folder: &Path) -> PathBuf {
    folder.join("shim.sock")
}

pub fn read_ready(folder: &Path) -> Option<Ready> {
    Ready::decode(fs::read(folder.join(READY)).ok()?.as_slice()).ok()
}

pub fn unmount_shared_memory(folder: &Path) -> Result<()> {
    mount::unmount(&folder.join(SHARED_MEMORY))
}

pub fn remove_files(folder: &Path) -> Result<()> {
    unmount_shared_memory(folder)?;
    files::remove_tree(folder)
}

impl Sandbox {
    /// The name in the pod's UTS namespace, which a host-network pod shares with the node.
    pub(in crate::runtime) fn hostname(&self) -> Result<String> {
        match self.config().hostname.as_str() {
            "" => Ok(nix::unistd::gethostname()?.to_string_lossy().into_owned()),
            given => Ok(given.into()),
        }
    }

    pub(in crate::runtime) fn shared_memory(&self) -> PathBuf {
        if self.isolation.host_ipc { "/dev/shm".into() } else { self.folder.join(SHARED_MEMORY) }
    }

    /// Blocks.
    pub(super) fn write_files(&self) -> Result<()> {
        let of_host =
            |path: &str| if_present(fs::read(path)).map(Option::unwrap_or_default).context(|| format!("read {path}"));
        let resolver = match &self.config().dns_config {
            Some(dns) => resolv_conf(dns)?.into_bytes(),
            None => of_host("/etc/resolv.conf")?,
        };
        let hostname = format!("{}\n", self.hostname()?).into_bytes();
        for (name, content) in [("hostname", hostname), ("hosts", of_host("/etc/hosts")?), ("resolv.conf", resolver)] {
            self.write_shared(&self.folder.join(name), &content).context(|| format!("write the pod's {name}"))?;
        }
        if !self.isolation.host_ipc {
            self.mount_shared_memory().context(|| "mount the pod's /dev/shm")?;
        }
        Ok(())
    }

    fn write_shared(&self, path: &Path, content: &[u8]) -> Result<()> {
        let (mut file, (uid, gid)) = (File::create(path)?, self.isolation.root());
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        fchown(&file, Some(uid), Some(gid))?;
        self.file_label().map_or(Ok(()), |label| selinux::relabel(path, label))
    }

    fn mount_shared_memory(&self) -> std::io::Result<()> {
        let (uid, gid) = self.isolation.root();
        let mut options = vec!["mode=1777".into(), "size=65536k".into(), format!("uid={uid}"), format!("gid={gid}")];
        options.extend(self.file_label().map(selinux::mount_option));
        fs::create_dir(self.shared_memory())?;
        Mount::new("tmpfs", &options, mount::INERT)?.attach_path(&self.shared_memory())
    }

    fn file_label(&self) -> Option<&str> {
        Some(self.record.selinux_file.as_str()).filter(|label| !label.is_empty())
    }

    pub(super) fn mark_ready(&self, ready: Ready) -> Result<()> {
        files::replace(&self.folder.join(READY), &ready.encode_to_vec(), Flush::No)?;
        self.ready.get_or_init(|| ready);
        Ok(())
    }
}

fn resolv_conf(dns: &v1::DnsConfig) -> Result<String> {
    for word in dns.servers.iter().chain(&dns.searches).chain(&dns.options) {
        ensure!(!word.contains(char::is_control), Invalid, "DNS setting {word:?} holds a control character");
    }
    let line = |key: &str, words: &[String]| {
        if words.is_empty() { String::new() } else { format!("{key} {}\n", words.join(" ")) }
    };
    let servers: String = dns.servers.chunks(1).map(|server| line("nameserver", server)).collect();
    Ok([line("search", &dns.searches), servers, line("options", &dns.options)].concat())
}
