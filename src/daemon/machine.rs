//! What no daemon can work without. Each error says how to get it.

use std::path::Path;

use crate::error::Result;
use crate::{bail, ensure};

/// Bidirectional volumes need `MOVE_MOUNT_SET_GROUP`.
pub const OLDEST_KERNEL: (u32, u32) = (5, 15);
/// By their `statfs` numbers.
const UNFIT_FILESYSTEMS: [(u32, &str); 2] = [(0x794c_7630, "overlayfs"), (0x6969, "NFS")];

pub fn ensure_root() -> Result<()> {
    ensure!(rustix::process::geteuid().is_root(), Precondition, "hull must run as root: try again with sudo");
    Ok(())
}

pub fn ensure_fit(root: &Path) -> Result<()> {
    let (release, (major, minor)) = (kernel_release(), OLDEST_KERNEL);
    ensure!(
        kernel_version(&release) >= OLDEST_KERNEL,
        Precondition,
        "Linux {release} lacks mount calls that hull needs; upgrade to {major}.{minor} or later"
    );
    if let Some(problem) = unfit_filesystem(root) {
        bail!(Precondition, "{problem}; {FILESYSTEM_REMEDY}");
    }
    Ok(())
}

pub fn kernel_release() -> String {
    rustix::system::uname().release().to_string_lossy().into_owned()
}

pub fn kernel_version(release: &str) -> (u32, u32) {
    let mut numbers =
        release.split(|character: char| !character.is_ascii_digit()).map(|number| number.parse().unwrap_or(0));
    (numbers.next().unwrap_or(0), numbers.next().unwrap_or(0))
}

pub const FILESYSTEM_REMEDY: &str = "mount ext4 or XFS there, or choose another folder with --root";

/// Why containers cannot have their layers in `root`, if they cannot.
pub fn unfit_filesystem(root: &Path) -> Option<String> {
    let writable = std::path::absolute(root).ok()?.join("writable");
    // A folder that does not exist yet would be made on its parent's filesystem.
    let found = writable.ancestors().find_map(|folder| rustix::fs::statfs(folder).ok())?;
    let (_, name) = UNFIT_FILESYSTEMS.iter().find(|(number, _)| found.f_type as u32 == *number)?;
    Some(format!("{} is on {name}, which cannot hold a container's writable layer", writable.display()))
}
