//! What this process may grant to others, given that it may lack `CAP_SYS_RESOURCE`.

use std::fs;

use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};

/// Raises the open-file limit as near to `wanted` as allowed, and returns the limit in force.
pub fn raise_open_files(wanted: u64) -> u64 {
    let hard = getrlimit(Resource::Nofile).maximum.unwrap_or(u64::MAX);
    let set =
        |limit: &u64| setrlimit(Resource::Nofile, Rlimit { current: Some(*limit), maximum: Some(*limit) }).is_ok();
    [wanted.max(hard), hard].into_iter().find(set).unwrap_or(hard)
}

/// The lowest `oom_score_adj` that this process's descendants can be given.
pub fn lowest_oom_score() -> i32 {
    if caps::has_cap(None, caps::CapSet::Effective, caps::Capability::CAP_SYS_RESOURCE).unwrap_or(false) {
        return -1000;
    }
    fs::read_to_string("/proc/self/oom_score_adj").ok().and_then(|text| text.trim().parse().ok()).unwrap_or(0)
}
