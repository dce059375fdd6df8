//! The processes that outlive the daemon.
//!
//! ```text
//! daemon ─► launcher ─fork─► shim, one per pod ─┬─ helper ─► pause
//!    │                         ▲                ├─ helper ─► container
//!    └───── shim.sock ─────────┘                ├─ helper ─► exec
//!    └───── output.sock ─────────────────────►  └─ output process, one per container
//! ```
//!
//! None of them has a second thread or an async runtime. The shim only polls, reaps and signals:
//! whatever can block on a volume or a disk happens in one of its children.

pub mod bundle;
pub mod client;
mod descendants;
pub mod hooks;
pub mod launch;
pub mod launcher;
mod link;
mod output;
mod setup;
mod supervisor;

use oci_spec::runtime::{LinuxIdMapping, LinuxIdMappingBuilder};

use crate::error::Result;
pub use crate::proto::hull::shim::v1 as protocol;

/// The exit code of a container whose program never ran.
pub const START_FAILED: i32 = 128;
/// The protocol version in each greeting.
const VERSION: u32 = 1;

impl protocol::IdRange {
    /// The range as a spec has it: the pod's ids count from 0.
    pub fn mapping(&self) -> Result<LinuxIdMapping> {
        Ok(LinuxIdMappingBuilder::default().container_id(0u32).host_id(self.host_id).size(self.length).build()?)
    }
}
