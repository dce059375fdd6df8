//! The pause process: a program of its own, with no libc, that `build.rs` compiles and hull embeds.
//!
//! It starts with SIGCHLD ignored, so the kernel reaps its orphans; with SIGINT and SIGTERM blocked,
//! so that it can wait for them even as pid 1; and with one descriptor, 0, which it closes to say
//! that it is locked down.
#![no_std]
#![no_main]

use core::arch::asm;

#[cfg(target_arch = "x86_64")]
mod abi {
    pub const AUDIT_ARCH: u32 = 0xc000_003e;
    pub const CLOSE: u32 = 3;
    pub const SIGTIMEDWAIT: u32 = 128;
    pub const PRCTL: u32 = 157;
    pub const EXIT_GROUP: u32 = 231;
    // The kernel leaves the stack aligned for a call, not for a function's entry.
    core::arch::global_asm!(".globl _start", "_start:", "call {}", sym super::main);
}

#[cfg(target_arch = "aarch64")]
mod abi {
    pub const AUDIT_ARCH: u32 = 0xc000_00b7;
    pub const CLOSE: u32 = 57;
    pub const SIGTIMEDWAIT: u32 = 137;
    pub const PRCTL: u32 = 167;
    pub const EXIT_GROUP: u32 = 94;
    core::arch::global_asm!(".globl _start", "_start:", "b {}", sym super::main);
}

const PR_SET_DUMPABLE: usize = 4;
const PR_SET_NAME: usize = 15;
const PR_SET_SECCOMP: usize = 22;
const SECCOMP_MODE_FILTER: usize = 2;
static SIGINT_AND_SIGTERM: u64 = 1 << 1 | 1 << 14;

/// A classic BPF instruction: operation, jump if true, jump if false, operand.
#[repr(C)]
struct Instruction(u16, u8, u8, u32);
#[repr(C)]
struct Filter(u16, &'static [Instruction; 8]);

const LOAD: u16 = 0x20;
const JUMP_IF_EQUAL: u16 = 0x15;
const RETURN: u16 = 0x06;
const KILL: u32 = 0x8000_0000;
const ALLOW: u32 = 0x7fff_0000;
static FILTER: Filter = Filter(
    8,
    &[
        Instruction(LOAD, 0, 0, 4),
        Instruction(JUMP_IF_EQUAL, 0, 4, abi::AUDIT_ARCH),
        Instruction(LOAD, 0, 0, 0),
        Instruction(JUMP_IF_EQUAL, 3, 0, abi::CLOSE),
        Instruction(JUMP_IF_EQUAL, 2, 0, abi::SIGTIMEDWAIT),
        Instruction(JUMP_IF_EQUAL, 1, 0, abi::EXIT_GROUP),
        Instruction(RETURN, 0, 0, KILL),
        Instruction(RETURN, 0, 0, ALLOW),
    ],
);

/// Only for calls that write no memory, and whose pointers are to statics.
fn call(number: u32, [a, b, c, d]: [usize; 4]) -> isize {
    let result;
    #[cfg(target_arch = "x86_64")]
    // SAFETY: no call in this file writes memory, and `syscall` changes only the registers named.
    unsafe {
        asm!("syscall", inlateout("rax") number as isize => result, in("rdi") a, in("rsi") b, in("rdx") c,
            in("r10") d, lateout("rcx") _, lateout("r11") _, options(nostack));
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: no call in this file writes memory, and `svc` changes only the register named.
    unsafe {
        asm!("svc 0", in("x8") number as usize, inlateout("x0") a => result, in("x1") b, in("x2") c, in("x3") d,
            options(nostack));
    }
    result
}

fn exit(code: usize) -> ! {
    loop {
        call(abi::EXIT_GROUP, [code, 0, 0, 0]);
    }
}

extern "C" fn main() -> ! {
    call(abi::PRCTL, [PR_SET_NAME, c"pause".as_ptr() as usize, 0, 0]);
    if call(abi::PRCTL, [PR_SET_DUMPABLE, 0, 0, 0]) != 0
        || call(abi::PRCTL, [PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &raw const FILTER as usize, 0]) != 0
    {
        exit(1);
    }
    call(abi::CLOSE, [0; 4]);
    while call(abi::SIGTIMEDWAIT, [&raw const SIGINT_AND_SIGTERM as usize, 0, 0, 8]) < 0 {}
    exit(0)
}

#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    exit(1)
}
