//! Seccomp filters: compiled once in the daemon, loaded as plain bytes in each process.

use std::io::{self, Read, Seek};

use libseccomp::{ScmpAction, ScmpArch, ScmpArgCompare, ScmpCompareOp, ScmpFilterContext, ScmpSyscall};
use oci_spec::runtime::{
    LinuxSeccomp, LinuxSeccompAction, LinuxSeccompArg, LinuxSeccompFilterFlag, LinuxSeccompOperator, LinuxSyscall,
};

use super::checked;
use crate::bail;
use crate::error::{Context, Result};

/// Calls that an older libseccomp cannot name. From 424 on, all architectures number calls alike.
const RECENT_CALLS: &[(&str, i32)] = &[
    ("cachestat", 451),
    ("fchmodat2", 452),
    ("map_shadow_stack", 453),
    ("futex_wake", 454),
    ("futex_wait", 455),
    ("futex_requeue", 456),
    ("statmount", 457),
    ("listmount", 458),
    ("lsm_get_self_attr", 459),
    ("lsm_set_self_attr", 460),
    ("lsm_list_modules", 461),
    ("mseal", 462),
    ("setxattrat", 463),
    ("getxattrat", 464),
    ("listxattrat", 465),
    ("removexattrat", 466),
    ("open_tree_attr", 467),
    ("file_getattr", 468),
    ("file_setattr", 469),
];

/// A BPF program and the flags to load it with.
#[derive(Clone, Default)]
pub struct Filter {
    pub program: Vec<u8>,
    pub flags: u64,
}

pub fn compile(profile: &LinuxSeccomp) -> Result<Filter> {
    let default = action(profile.default_action(), profile.default_errno_ret())?;
    let mut context = ScmpFilterContext::new(default)?;
    // A binary tree of call numbers, in place of a list.
    context.set_ctl_optimize(2)?;
    for architecture in profile.architectures().iter().flatten() {
        // Another machine's architecture in the list is harmless, and libseccomp refuses some.
        if let Ok(architecture) = architecture.to_string().parse::<ScmpArch>() {
            let _ = context.add_arch(architecture);
        }
    }
    let mut recent = Vec::new();
    for rule in profile.syscalls().iter().flatten() {
        let action = action(rule.action(), rule.errno_ret())?;
        for name in rule.names().iter().filter(|_| action != default) {
            match (ScmpSyscall::from_name(name), RECENT_CALLS.iter().find(|(known, _)| known == name)) {
                (Ok(call), _) => add_rule(&mut context, action, call, rule).context(|| format!("rule for {name}"))?,
                (Err(_), Some((_, number))) => recent.extend(rule_by_number(*number, action, rule)?),
                // Profiles name calls of every architecture and age.
                (Err(_), None) if name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_')) => {}
                (Err(_), None) => bail!(Invalid, "{name:?} is not the name of a system call"),
            }
        }
    }
    if matches!(default, ScmpAction::Errno(errno) if errno != libc::ENOSYS) {
        recent.extend(newer_calls_are_missing(profile));
    }
    let mut exported = super::files::memory_file(b"")?;
    context.export_bpf(&exported)?;
    exported.rewind()?;
    exported.read_to_end(&mut recent)?;
    Ok(Filter { program: recent, flags: flags(profile) })
}

fn add_rule(context: &mut ScmpFilterContext, action: ScmpAction, call: ScmpSyscall, rule: &LinuxSyscall) -> Result<()> {
    let arguments = rule.args().as_deref().unwrap_or_default();
    let conditions: Vec<_> = arguments.iter().map(condition).collect();
    let repeats = |(at, arg): (usize, &LinuxSeccompArg)| arguments[..at].iter().any(|seen| seen.index() == arg.index());
    if arguments.iter().enumerate().any(repeats) {
        // Several conditions on one argument are alternatives.
        for condition in conditions {
            context.add_rule_conditional(action, call, &[condition])?;
        }
    } else {
        context.add_rule_conditional(action, call, &conditions)?;
    }
    Ok(())
}

/// Three instructions that go in front of libseccomp's program: load the call number, compare, return.
fn rule_by_number(number: i32, action: ScmpAction, rule: &LinuxSyscall) -> Result<Vec<u8>> {
    let verdict = match action {
        _ if rule.args().iter().flatten().next().is_some() => {
            bail!(Invalid, "this libseccomp is too old for conditions on system call {number}")
        }
        ScmpAction::Allow => libc::SECCOMP_RET_ALLOW,
        ScmpAction::Log => libc::SECCOMP_RET_LOG,
        ScmpAction::Errno(errno) => libc::SECCOMP_RET_ERRNO | errno as u32,
        ScmpAction::Trap => libc::SECCOMP_RET_TRAP,
        _ => libc::SECCOMP_RET_KILL_PROCESS,
    };
    Ok([
        instruction(LOAD, 0, 0, NUMBER),
        instruction(IF_EQUAL, 0, 1, number as u32),
        instruction(RETURN, 0, 0, verdict),
    ]
    .concat())
}

/// Calls newer than any that the profile names answer ENOSYS in place of EPERM, as under runc, so
/// that a libc falls back to the older call.
fn newer_calls_are_missing(profile: &LinuxSeccomp) -> Vec<u8> {
    let names = profile.syscalls().iter().flatten().flat_map(|rule| rule.names());
    let newest = names.filter_map(|name| ScmpSyscall::from_name(name).ok()).map(ScmpSyscall::as_raw_syscall).max();
    let program = [
        instruction(LOAD, 0, 0, ARCHITECTURE),
        instruction(IF_EQUAL, 0, 4, NATIVE),
        instruction(LOAD, 0, 0, NUMBER),
        instruction(IF_GREATER, 2, 0, X32_CALLS),
        instruction(IF_GREATER, 0, 1, newest.unwrap_or(0).max(0) as u32),
        instruction(RETURN, 0, 0, libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32),
    ];
    program.concat()
}

const LOAD: u32 = libc::BPF_LD | libc::BPF_W | libc::BPF_ABS;
const IF_EQUAL: u32 = libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K;
const IF_GREATER: u32 = libc::BPF_JMP | libc::BPF_JGT | libc::BPF_K;
const RETURN: u32 = libc::BPF_RET | libc::BPF_K;
/// Offsets in `struct seccomp_data`.
const NUMBER: u32 = 0;
const ARCHITECTURE: u32 = 4;
const NATIVE: u32 = if cfg!(target_arch = "aarch64") { 0xc000_00b7 } else { 0xc000_003e };
/// Numbers above this are another ABI's.
const X32_CALLS: u32 = 0x3fff_ffff;

fn instruction(code: u32, skip_if_true: u8, skip_if_false: u8, operand: u32) -> Vec<u8> {
    [&(code as u16).to_ne_bytes()[..], &[skip_if_true, skip_if_false], &operand.to_ne_bytes()].concat()
}

fn action(action: LinuxSeccompAction, errno: Option<u32>) -> Result<ScmpAction> {
    let errno = u16::try_from(errno.unwrap_or(libc::EPERM as u32)).context(|| "errnoRet")?;
    Ok(match action {
        LinuxSeccompAction::ScmpActKill | LinuxSeccompAction::ScmpActKillThread => ScmpAction::KillThread,
        LinuxSeccompAction::ScmpActKillProcess => ScmpAction::KillProcess,
        LinuxSeccompAction::ScmpActTrap => ScmpAction::Trap,
        LinuxSeccompAction::ScmpActErrno => ScmpAction::Errno(errno.into()),
        LinuxSeccompAction::ScmpActTrace => ScmpAction::Trace(errno),
        LinuxSeccompAction::ScmpActLog => ScmpAction::Log,
        LinuxSeccompAction::ScmpActAllow => ScmpAction::Allow,
        LinuxSeccompAction::ScmpActNotify => bail!(Invalid, "SCMP_ACT_NOTIFY is not supported"),
    })
}

fn condition(argument: &LinuxSeccompArg) -> ScmpArgCompare {
    let value = argument.value();
    let (operator, operand) = match argument.op() {
        LinuxSeccompOperator::ScmpCmpNe => (ScmpCompareOp::NotEqual, value),
        LinuxSeccompOperator::ScmpCmpLt => (ScmpCompareOp::Less, value),
        LinuxSeccompOperator::ScmpCmpLe => (ScmpCompareOp::LessOrEqual, value),
        LinuxSeccompOperator::ScmpCmpEq => (ScmpCompareOp::Equal, value),
        LinuxSeccompOperator::ScmpCmpGe => (ScmpCompareOp::GreaterEqual, value),
        LinuxSeccompOperator::ScmpCmpGt => (ScmpCompareOp::Greater, value),
        LinuxSeccompOperator::ScmpCmpMaskedEq => (ScmpCompareOp::MaskedEqual(value), argument.value_two().unwrap_or(0)),
    };
    ScmpArgCompare::new(u32::try_from(argument.index()).unwrap_or(u32::MAX), operator, operand)
}

/// A profile that names no flags leaves speculation mitigations as they are, as other runtimes do.
fn flags(profile: &LinuxSeccomp) -> u64 {
    let Some(flags) = profile.flags() else { return libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW };
    let bit = |flag: &LinuxSeccompFilterFlag| match flag {
        LinuxSeccompFilterFlag::SeccompFilterFlagLog => libc::SECCOMP_FILTER_FLAG_LOG,
        LinuxSeccompFilterFlag::SeccompFilterFlagSpecAllow => libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW,
        // The rest concern other threads and notification listeners, of which there are none.
        _ => 0,
    };
    flags.iter().map(bit).fold(0, |all, bit| all | bit)
}

impl Filter {
    /// Filters the calling process. Needs `no_new_privs` or `CAP_SYS_ADMIN`.
    pub fn load(&self) -> io::Result<()> {
        let len = u16::try_from(self.program.len() / size_of::<libc::sock_filter>()).map_err(io::Error::other)?;
        let program = libc::sock_fprog { len, filter: self.program.as_ptr().cast_mut().cast() };
        // SAFETY: the kernel copies `len` instructions from `self.program`, which holds that many, and writes nothing.
        checked(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, self.flags, &program) })?;
        Ok(())
    }
}
