//! Giving the guest swap, or taking from its kernel something that the probes need.

use std::fs;

use anyhow::{Result, ensure};
use levee_tests::{kernel, run};
use nix::libc;

const BTF: &str = "/sys/kernel/btf/vmlinux";

/// Returns the words that must come before each job's own.
pub fn as_the_command_line_asks() -> Result<Vec<String>> {
    if kernel::argument("levee.swap").is_some() {
        fs::create_dir("/scratch/swap")?;
        for step in ["fallocate -l 512M", "mkswap", "swapon"] {
            run(&format!("busybox {step} /scratch/swap/file"))?;
        }
    }
    match kernel::argument("levee.without").as_deref() {
        Some("bpf") => deny_bpf(),
        hook => hook.map(hide).transpose().map(|_| Vec::new()),
    }
}

/// Makes the kernel look like one that has no such hook, and no kprobes either.
fn hide(hook: &str) -> Result<()> {
    let (mut btf, name) = (fs::read(BTF)?, format!("\0{hook}\0"));
    let found = btf.windows(name.len()).position(|it| it == name.as_bytes());
    ensure!(found.inspect(|at| btf[at + 1] = b'X').is_some(), "the kernel has no {hook}");
    fs::write("/opt/btf", btf)?;
    run(&format!("busybox mount --bind /opt/btf {BTF}"))?;
    run("busybox mount -t tmpfs tmpfs /sys/bus/event_source/devices").map(drop)
}

/// With a seccomp filter, as a container runtime does.
fn deny_bpf() -> Result<Vec<String>> {
    let filter = [
        (libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0),
        (libc::BPF_JMP | libc::BPF_JEQ | libc::BPF_K, 1, libc::SYS_bpf as u32),
        (libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ERRNO | libc::EPERM as u32),
        (libc::BPF_RET | libc::BPF_K, 0, libc::SECCOMP_RET_ALLOW),
    ];
    let encode = |(code, skip_unless, value): (u32, u8, u32)| {
        [&(code as u16).to_ne_bytes()[..], &[0, skip_unless], &value.to_ne_bytes()].concat()
    };
    fs::write("/opt/no-bpf", filter.map(encode).concat())?;
    Ok(["setpriv", "--seccomp-filter", "/opt/no-bpf"].map(String::from).into())
}
