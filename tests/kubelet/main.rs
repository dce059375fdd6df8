//! Tests under a real one-node Kubernetes. They need root, and Kubernetes on PATH: run `make test-kubelet`.

mod cluster;
mod comparison;
mod pods;
mod stats;
mod streams;
#[path = "../support/mod.rs"]
mod support;
