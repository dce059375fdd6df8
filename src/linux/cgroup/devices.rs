//! Which devices a cgroup may use: list files on v1, an eBPF program on v2.

use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};

use oci_spec::runtime::{LinuxDeviceCgroup, LinuxDeviceType};

use super::Cgroup;
use crate::error::{Context, Result};
use crate::linux::checked;

impl Cgroup {
    /// Denies every device but those that an allowing rule matches.
    pub fn allow_only_devices(&self, rules: &[LinuxDeviceCgroup]) -> Result<()> {
        let allowed: Vec<_> = rules.iter().filter(|rule| rule.allow()).collect();
        if allowed.iter().any(|rule| kind(rule).is_none()) {
            return Ok(());
        }
        if let (true, Some(folder)) = (super::layout().is_v2(), self.open_unified()?) {
            let folder = folder.open_with(".".as_ref(), rustix::fs::OFlags::RDONLY)?;
            return attach(&program(&allowed), folder).context(|| format!("restrict the devices of cgroup {self}"));
        }
        self.write("devices.deny", "a")?;
        let number = |number: Option<i64>| number.map_or("*".into(), |number| number.to_string());
        let file = self.file("devices.allow").unwrap_or_default();
        let mut list = File::options().write(true).open(&file).context(|| format!("open {}", file.display()))?;
        for rule in allowed {
            let letter = if kind(rule) == Some(BLOCK) { 'b' } else { 'c' };
            let line = format!("{letter} {}:{} {}", number(rule.major()), number(rule.minor()), access(rule));
            list.write_all(line.as_bytes()).context(|| format!("write {line:?} to {}", file.display()))?;
        }
        Ok(())
    }
}

const BLOCK: i32 = 1;
const CHARACTER: i32 = 2;

/// `None` stands for all devices.
fn kind(rule: &LinuxDeviceCgroup) -> Option<i32> {
    match rule.typ()? {
        LinuxDeviceType::A => None,
        LinuxDeviceType::B => Some(BLOCK),
        _ => Some(CHARACTER),
    }
}

fn access(rule: &LinuxDeviceCgroup) -> &str {
    rule.access().as_deref().unwrap_or("rwm")
}

/// An eBPF instruction: operation, registers (source in the high half), offset, operand.
#[repr(C)]
#[derive(Clone, Copy)]
struct Instruction(u8, u8, i16, i32);

const LOAD_WORD: u8 = 0x61;
const AND: u8 = 0x57;
const SHIFT_RIGHT: u8 = 0x77;
const SET: u8 = 0xb7;
const JUMP_UNLESS_EQUAL: u8 = 0x55;
const JUMP_IF_ANY_BIT: u8 = 0x45;
const EXIT: u8 = 0x95;

/// The request, at register 1, is three words: access in the high half and kind in the low, major, minor.
fn program(allowed: &[&LinuxDeviceCgroup]) -> Vec<Instruction> {
    let (kind_at, access_at, major_at, minor_at) = (2, 3, 4, 5);
    let load = |register: u8, offset| Instruction(LOAD_WORD, 1 << 4 | register, offset, 0);
    let verdict = |allow| [Instruction(SET, 0, 0, allow), Instruction(EXIT, 0, 0, 0)];
    let mut program = vec![
        load(kind_at, 0),
        Instruction(AND, kind_at, 0, 0xffff),
        load(access_at, 0),
        Instruction(SHIFT_RIGHT, access_at, 0, 16),
        load(major_at, 4),
        load(minor_at, 8),
    ];
    for rule in allowed {
        let denied = [('m', 1), ('r', 2), ('w', 4)].into_iter().filter(|(letter, _)| !access(rule).contains(*letter));
        let mismatches = [
            kind(rule).map(|kind| (JUMP_UNLESS_EQUAL, kind_at, kind)),
            denied.map(|(_, bit)| bit).reduce(|all, bit| all | bit).map(|bits| (JUMP_IF_ANY_BIT, access_at, bits)),
            rule.major().map(|major| (JUMP_UNLESS_EQUAL, major_at, major as i32)),
            rule.minor().map(|minor| (JUMP_UNLESS_EQUAL, minor_at, minor as i32)),
        ];
        let mismatches: Vec<_> = mismatches.into_iter().flatten().collect();
        // Each mismatch jumps over the later tests and the verdict, to the next rule.
        for (index, &(jump, register, operand)) in mismatches.iter().enumerate() {
            program.push(Instruction(jump, register, (mismatches.len() - index + 1) as i16, operand));
        }
        program.extend(verdict(1));
    }
    program.extend(verdict(0));
    program
}

fn attach(program: &[Instruction], cgroup: impl AsFd) -> io::Result<()> {
    const PROG_LOAD: i32 = 5;
    const PROG_ATTACH: i32 = 8;
    const TYPE_CGROUP_DEVICE: u32 = 15;
    const ATTACH_CGROUP_DEVICE: u32 = 6;
    const ALLOW_MULTI: u32 = 2;
    /// The start of `bpf_attr` for loading: type, count, instructions, licence.
    #[repr(C)]
    struct Load(u32, u32, *const Instruction, *const libc::c_char);

    let load = Load(TYPE_CGROUP_DEVICE, program.len() as u32, program.as_ptr(), c"Apache-2.0".as_ptr());
    // SAFETY: the kernel only reads `load` and what it points to, all of which outlives the call.
    let loaded = checked(unsafe { libc::syscall(libc::SYS_bpf, PROG_LOAD, &load, size_of::<Load>()) })?;
    // SAFETY: a successful load returns a new descriptor that nothing else owns.
    let loaded = unsafe { OwnedFd::from_raw_fd(loaded as i32) };
    let attach = [cgroup.as_fd().as_raw_fd() as u32, loaded.as_raw_fd() as u32, ATTACH_CGROUP_DEVICE, ALLOW_MULTI];
    // SAFETY: the kernel only reads the four words of `attach`.
    checked(unsafe { libc::syscall(libc::SYS_bpf, PROG_ATTACH, attach.as_ptr(), size_of_val(&attach)) })?;
    Ok(())
}
