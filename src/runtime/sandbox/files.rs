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
const ETC: &str = "etc";
/// Containers can write to these files, so they have a filesystem of their own, with this much to spare.
const ETC_ROOM: usize = 1 << 20;
const READY: &str = "ready";

pub fn shim_socket(folder: &Path) -> PathBuf {
    folder.join("shim.sock")
}

pub fn read_ready(folder: &Path) -> Option<Ready> {
    Ready::decode(fs::read(folder.join(READY)).ok()?.as_slice()).ok()
}

pub fn unmount(folder: &Path) -> Result<()> {
    [SHARED_MEMORY, ETC].into_iter().try_for_each(|name| mount::unmount(&folder.join(name)))
}

pub fn remove_files(folder: &Path) -> Result<()> {
    unmount(folder)?;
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

    /// The folder with the pod's `hostname`, `hosts` and `resolv.conf`.
    pub(in crate::runtime) fn etc(&self) -> PathBuf {
        self.folder.join(ETC)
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
        let files = [("hostname", hostname), ("hosts", of_host("/etc/hosts")?), ("resolv.conf", resolver)];
        let size = ETC_ROOM + files.iter().map(|(_, content)| content.len()).sum::<usize>();
        self.mount_memory(&self.etc(), "755", size).context(|| "mount the pod's /etc files")?;
        for (name, content) in files {
            self.write_shared(&self.etc().join(name), &content).context(|| format!("write the pod's {name}"))?;
        }
        if !self.isolation.host_ipc {
            self.mount_memory(&self.shared_memory(), "1777", 64 << 20).context(|| "mount the pod's /dev/shm")?;
        }
        Ok(())
    }

    fn write_shared(&self, path: &Path, content: &[u8]) -> std::io::Result<()> {
        let (mut file, (uid, gid)) = (File::create(path)?, self.isolation.root());
        file.write_all(content)?;
        file.set_permissions(Permissions::from_mode(0o644))?;
        fchown(&file, Some(uid), Some(gid))
    }

    fn mount_memory(&self, target: &Path, mode: &str, size: usize) -> std::io::Result<()> {
        let ((uid, gid), label) = (self.isolation.root(), &self.record.selinux_file);
        let mut options =
            vec![format!("mode={mode}"), format!("size={size}"), format!("uid={uid}"), format!("gid={gid}")];
        options.extend((!label.is_empty()).then(|| selinux::mount_option(label)));
        fs::create_dir(target)?;
        Mount::new("tmpfs", &options, mount::INERT)?.attach_path(target)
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
