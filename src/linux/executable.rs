//! Programs that a container can see running but can never overwrite (CVE-2019-5736).

use std::fs::File;
use std::io::{self, Read};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;

use rustix::fs::{MemfdFlags, Mode, OFlags, SealFlags};

use super::confined::{Root, descriptor_path};
use super::mount::{Mount, READ_ONLY};

/// The pause program, which `build.rs` compiles from `pause_program.rs`.
const PAUSE: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pause"));

pub fn pause() -> io::Result<OwnedFd> {
    sealed("pause", PAUSE)
}

/// An unwritable view of the running executable: a detached overlay with no upper layer, which
/// shares its memory with the file, or else a sealed copy.
pub fn unwritable_self() -> io::Result<OwnedFd> {
    let running = File::open("/proc/self/exe")?;
    overlay_view(&running).or_else(|_| sealed("hull", running))
}

fn overlay_view(running: &File) -> io::Result<OwnedFd> {
    let path = std::env::current_exe()?;
    let (Some(folder), Some(name)) = (path.parent(), path.file_name()) else {
        return Err(io::ErrorKind::NotFound.into());
    };
    let folder = Root::open(folder)?;
    // An overlay with no upper layer needs two lower ones; a folder on another filesystem serves,
    // but not on procfs or sysfs, which refuse to be stacked.
    let layers = format!("lowerdir={}:/dev", descriptor_path(&folder).display());
    let view = Mount::new("overlay", &[layers.as_str(), "xino=off"], READ_ONLY)?;
    let file = File::from(rustix::fs::openat(&view, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())?);
    // An upgrade may have put another version at the path.
    if file.metadata()?.ino() != running.metadata()?.ino() {
        return Err(io::ErrorKind::NotFound.into());
    }
    Ok(file.into())
}

fn sealed(name: &str, mut content: impl Read) -> io::Result<OwnedFd> {
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    // Kernels from 6.3 may insist on the EXEC flag; older ones refuse it.
    let memory = rustix::fs::memfd_create(name, flags | MemfdFlags::EXEC);
    let mut file = File::from(memory.or_else(|_| rustix::fs::memfd_create(name, flags))?);
    io::copy(&mut content, &mut file)?;
    rustix::fs::fcntl_add_seals(&file, SealFlags::SEAL | SealFlags::SHRINK | SealFlags::GROW | SealFlags::WRITE)?;
    // Read-only, because some kernels refuse to execute a file that is open for writing.
    Ok(File::open(descriptor_path(&file))?.into())
}
