//! Levee's probes: one file for each signal, and the memory line with its holds.
//!
//! The agent loads each program separately, so a kernel may refuse any of them.
#![cfg_attr(target_arch = "bpf", no_std, no_main, feature(asm_experimental_arch))]
#![allow(unsafe_code, reason = "the probes read kernel memory and call helpers")]

#[cfg(target_arch = "bpf")]
mod allowance;
#[cfg(target_arch = "bpf")]
mod cost;
#[cfg(target_arch = "bpf")]
mod disk;
#[cfg(target_arch = "bpf")]
mod growth;
#[cfg(target_arch = "bpf")]
mod hold;
#[cfg(target_arch = "bpf")]
mod kernel;
#[cfg(target_arch = "bpf")]
mod line;
#[cfg(target_arch = "bpf")]
mod load;
#[cfg(target_arch = "bpf")]
mod maps;
#[cfg(target_arch = "bpf")]
mod network;
#[cfg(target_arch = "bpf")]
mod oom;
#[cfg(target_arch = "bpf")]
mod place;
#[cfg(target_arch = "bpf")]
mod reclaim;
#[cfg(target_arch = "bpf")]
mod stall;
#[cfg(target_arch = "bpf")]
mod stops;
#[cfg(target_arch = "bpf")]
mod waits;

/// The kernel offers its probing helpers only to programs with a GPL-compatible licence.
#[cfg(target_arch = "bpf")]
#[unsafe(link_section = "license")]
#[unsafe(no_mangle)]
static LICENSE: [u8; 13] = *b"Dual MIT/GPL\0";

#[cfg(target_arch = "bpf")]
#[panic_handler]
fn panic(_: &core::panic::PanicInfo) -> ! {
    // The verifier refuses a program that can reach this loop.
    loop {}
}

#[cfg(not(target_arch = "bpf"))]
fn main() -> Result<(), &'static str> {
    Err("the probes run in the kernel: build them with `cargo xtask build-ebpf`")
}
