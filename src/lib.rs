//! hull runs Kubernetes pods: as a kubelet's CRI runtime, and from YAML on one machine.
//!
//! `docs/architecture.md` has the process picture and says which module may import which.

pub mod cli;
pub mod cri;
pub mod daemon;
pub mod error;
pub mod fault;
pub mod image;
pub mod linux;
pub mod network;
pub mod proto;
pub mod quantity;
pub mod runtime;
pub mod shim;
pub mod standalone;
pub mod streaming;
pub mod task;
