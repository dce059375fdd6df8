//! Tests that drive the real executable, each on a throwaway node of its own. They need root: run `make test`.

mod containers;
mod images;
mod streaming;
#[path = "../support/mod.rs"]
mod support;
