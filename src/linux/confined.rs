//! The one resolver for paths that an image, a volume or a container controls.
//!
//! The kernel resolves each path as if the root were `/`, and the result is a descriptor. Nothing is
//! checked first and used by name later, so a path that changes meanwhile cannot lead outside
//! (CVE-2021-30465).

use std::ffi::OsStr;
use std::fs::File;
use std::io::{self, Read};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{self, FileType, Mode, OFlags, ResolveFlags};
use rustix::io::Errno;

/// The kernel's own bound on symlinks in one path.
const MAX_SYMLINKS: u32 = 40;
/// `openat2` answers EAGAIN when a rename or mount anywhere races with a `..`.
const MAX_RETRIES: u32 = 4096;

/// What [`Root::ensure`] creates where nothing is.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Entry {
    Folder,
    File,
}

/// A folder that paths cannot leave.
pub struct Root(OwnedFd);

impl Root {
    /// Opens a trusted path as a root.
    pub fn open(path: &Path) -> io::Result<Self> {
        Ok(Self(fs::open(path, OFlags::PATH | OFlags::DIRECTORY | OFlags::CLOEXEC, Mode::empty())?))
    }

    /// Opens `path` inside the root. Use `OFlags::PATH` unless the file's type is already known:
    /// opening a device or a FIFO has effects.
    pub fn open_with(&self, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
        let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
        let confine = ResolveFlags::IN_ROOT | ResolveFlags::NO_MAGICLINKS;
        let open = || fs::openat2(&self.0, path, flags | OFlags::CLOEXEC, Mode::empty(), confine);
        let settled = std::iter::repeat_with(open).take(MAX_RETRIES as usize).find(|r| !matches!(r, Err(Errno::AGAIN)));
        Ok(settled.unwrap_or(Err(Errno::AGAIN))?)
    }

    /// Resolves `path`, following symlinks, to a descriptor that only names it.
    pub fn resolve(&self, path: &Path) -> io::Result<OwnedFd> {
        self.open_with(path, OFlags::PATH)
    }

    /// Resolves `path`, first creating it and its parents (mode 0755, or 0644 for a file, less the
    /// umask) where they are missing. A dangling symlink gets its target created, inside the root.
    pub fn ensure(&self, path: &Path, entry: Entry) -> io::Result<OwnedFd> {
        self.ensure_within(path, entry, &mut { MAX_SYMLINKS })
    }

    fn ensure_within(&self, path: &Path, entry: Entry, symlinks_left: &mut u32) -> io::Result<OwnedFd> {
        let missing = match self.resolve(path) {
            Err(error) if error.kind() == io::ErrorKind::NotFound => error,
            found => return found,
        };
        let Some(parent_path) = path.parent() else { return Err(missing) };
        let parent = self.ensure_within(parent_path, Entry::Folder, symlinks_left)?;
        let Some(name) = path.file_name() else { return self.resolve(path) };
        let created = match entry {
            Entry::Folder => fs::mkdirat(&parent, name, Mode::from(0o755)),
            Entry::File => fs::mknodat(&parent, name, FileType::RegularFile, Mode::from(0o644), 0),
        };
        match created {
            Ok(()) => {}
            Err(Errno::EXIST) => {
                if let Ok(target) = fs::readlinkat(&parent, name, Vec::new()) {
                    *symlinks_left = symlinks_left.checked_sub(1).ok_or(Errno::LOOP)?;
                    self.ensure_within(&parent_path.join(OsStr::from_bytes(target.as_bytes())), entry, symlinks_left)?;
                }
            }
            Err(error) => return Err(error.into()),
        }
        self.resolve(path)
    }

    /// Reads a regular file of at most `limit` bytes; anything else is an error.
    pub fn read(&self, path: &Path, limit: u64) -> io::Result<Vec<u8>> {
        let handle = self.resolve(path)?;
        if file_type(&handle)? != FileType::RegularFile {
            return Err(io::Error::other("not a regular file"));
        }
        let mut content = Vec::new();
        File::open(descriptor_path(&handle))?.take(limit + 1).read_to_end(&mut content)?;
        if content.len() as u64 > limit {
            return Err(io::Error::other(format!("larger than the limit of {limit} bytes")));
        }
        Ok(content)
    }
}

impl From<OwnedFd> for Root {
    fn from(folder: OwnedFd) -> Self {
        Self(folder)
    }
}

impl AsFd for Root {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

/// The type of the file behind a descriptor.
pub fn file_type(file: impl AsFd) -> io::Result<FileType> {
    Ok(FileType::from_raw_mode(fs::fstat(file)?.st_mode))
}

/// A path that leads to exactly this descriptor's file, for calls that take no descriptor.
/// Only for processes that see the host's `/proc`.
pub fn descriptor_path(file: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_fd().as_raw_fd()).into()
}
