//! Tests that drive the real executable, each on a throwaway node of its own. They need root: run `make test`.

mod cgroups;
mod cni;
mod cni_protocol;
mod containers;
mod daemon;
mod execs;
mod faults;
mod formats;
mod guards;
mod handlers;
mod images;
mod logs;
mod mounts;
mod operations;
mod recovery;
mod sandboxes;
mod security;
mod standalone;
mod streaming;
#[path = "../support/mod.rs"]
mod support;

/// Nothing in these depends on the kernel's version or on the cgroup driver.
#[path = "."]
mod heavy {
    mod limits;
}
