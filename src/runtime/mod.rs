//! Sandboxes and containers: the one core that CRI and standalone pods both call.

mod session;

pub use session::{Session, Streams, TerminalSize};
