//! Compiles the probes. The agent's build script and `cargo xtask` both include this file.

use std::env;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};

const TARGET: &str = "bpfel-unknown-none";

/// Builds the probes for kernels of architecture `arch`, and returns the object file.
pub fn build(workspace: &Path, target_dir: &Path, arch: &str) -> Result<PathBuf> {
    let mut missing = Vec::new();
    if !has_rust_src()? {
        missing.push("the Rust sources (`rustup component add rust-src`)");
    }
    if !has_linker() {
        missing.push("bpf-linker (`cargo install bpf-linker`, which needs LLVM)");
    }
    ensure!(
        missing.is_empty(),
        "building the probes needs {}. `cargo xtask setup` installs what is missing",
        missing.join(" and ")
    );
    let status = cargo("build", workspace, target_dir, arch).status().context("running cargo")?;
    ensure!(status.success(), "the probes did not compile");
    Ok(target_dir.join(TARGET).join("ebpf/levee-probes"))
}

/// A cargo command, such as `build` or `clippy`, aimed at the BPF target.
pub fn cargo(subcommand: &str, workspace: &Path, target_dir: &Path, arch: &str) -> Command {
    let arch = format!("--cfg=bpf_target_arch=\"{arch}\"");
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo
        .current_dir(workspace)
        .args([subcommand, "--locked", "--package", "levee-ebpf", "--profile", "ebpf"])
        .args(["--target", TARGET, "-Zbuild-std=core", "--target-dir"])
        .arg(target_dir)
        // The BPF target ships no `core`, and building one is unstable. This lets stable do it.
        .env("RUSTC_BOOTSTRAP", "1")
        .env("CARGO_ENCODED_RUSTFLAGS", ["-Clink-arg=--btf", &arch].join("\x1f"))
        // Inherited when clippy runs the agent's build script.
        .env_remove("RUSTC_WORKSPACE_WRAPPER");
    cargo
}

pub fn sysroot() -> Result<PathBuf> {
    let rustc = env::var_os("RUSTC").unwrap_or_else(|| "rustc".into());
    let output = Command::new(rustc).arg("--print=sysroot").output().context("running rustc")?;
    Ok(String::from_utf8(output.stdout)?.trim_end().into())
}

pub fn has_rust_src() -> Result<bool> {
    Ok(sysroot()?.join("lib/rustlib/src/rust/library/core").is_dir())
}

pub fn has_linker() -> bool {
    Command::new("bpf-linker").arg("--version").output().is_ok_and(|out| out.status.success())
}
