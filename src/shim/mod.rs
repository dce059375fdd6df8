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
mod launch;
pub mod launcher;
mod link;
mod output;
mod setup;
mod supervisor;

pub use crate::proto::hull::shim::v1 as protocol;

/// The protocol version in each greeting.
const VERSION: u32 = 1;
