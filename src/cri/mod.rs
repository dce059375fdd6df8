//! The gRPC edge: requests in, status codes out.

mod describe;
pub mod image_control;
pub mod images;
mod lists;
mod metrics;
mod service;
mod view;

pub use service::RuntimeService;
pub use view::Socket;

/// The largest request, as large as the largest answer that a kubelet accepts.
pub const MAX_REQUEST: usize = 16 << 20;
