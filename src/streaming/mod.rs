//! Exec, attach and port-forward over HTTP upgrades.
//!
//! ```text
//! CRI call ─► token ─► upgrade ─► spdy ──────────┐            ┌─ command       one Session
//!                         │         ▲ tunnelled  ├─ Channels ─┤
//!                         └─────► websocket ─────┘            └─ port_forward  TCP connections
//! ```
//!
//! Every queue is short and every send waits, so a slow reader slows its writer and nothing piles up.

mod channel;
mod command;
mod port_forward;
mod server;
pub mod spdy;
mod upgrade;
mod websocket;

pub use port_forward::Dial;
pub use server::Server;
