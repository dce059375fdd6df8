//! Images: fetched from registries or archives, unpacked once, and kept as overlayfs layers.
//!
//! ```text
//! <store>/images/<id>.json       names and configuration; written last
//! <store>/layers/<diff id>/fs    one unpacked layer; renamed here once it is flushed
//! <store>/layers/top-<hash>/fs   what one stack of layers needs on top (see `stack`)
//! <store>/work/                  unfinished and discarded trees; emptied at each start
//! ```

mod catalog;
mod credentials;
mod digest;
mod fetches;
mod import;
mod layers;
mod manifest;
mod progress;
mod pull;
mod reference;
mod registry;
mod settings;
mod source;
mod stack;
mod store;
pub mod unpack;
mod work;

pub use catalog::Image;
pub use credentials::DockerConfig;
pub use import::ImportSource;
pub use layers::Lease;
pub use progress::Progress;
pub use reference::Reference;
pub use settings::{Policy, Settings};
pub use store::{PullCounts, Store};
