//! Killing an exec together with everything that it started.

use std::collections::HashSet;

use rustix::process::Pid;

use crate::linux::cgroup::Cgroup;
use crate::linux::process::send_signal;

/// A bound on chasing processes that keep forking.
const MAX_ROUNDS: usize = 32;

/// Kills `leader`, its session, and their descendants in other sessions. Each is stopped as it is
/// found, so that none forks away or is orphaned while the rest are looked for.
pub fn kill_family(leader: Pid, cgroup: &Cgroup) {
    let mut family = HashSet::from([leader.as_raw_pid()]);
    let _ = send_signal(leader, libc::SIGSTOP);
    for _ in 0..MAX_ROUNDS {
        let known = family.len();
        for pid in cgroup.processes() {
            let Ok(stat) = procfs::process::Process::new(pid.as_raw_pid()).and_then(|process| process.stat()) else {
                continue;
            };
            if (family.contains(&stat.session) || family.contains(&stat.ppid)) && family.insert(stat.pid) {
                let _ = send_signal(pid, libc::SIGSTOP);
            }
        }
        if family.len() == known {
            break;
        }
    }
    for pid in family.into_iter().filter_map(Pid::from_raw) {
        let _ = send_signal(pid, libc::SIGKILL);
    }
}
