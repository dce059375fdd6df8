//! What must hold of each parser for any bytes at all. The seeded tests and the fuzzer both call these.

pub mod layer;
pub mod names;
pub mod shim;
pub mod spdy;
