//! Building the probes, the agent and the programs that run in guests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::compile;
use crate::setup::{self, Need};
use crate::shell::{Run, cargo, make_empty, step, target_dir, workspace};

/// Executables by name.
pub type Programs = BTreeMap<String, PathBuf>;

/// The profile of all that is tested, lints too, so that build scripts and macros compile once.
pub const QUICK: &str = "--profile=quick";

/// Cargo builds these only when they are named.
pub const GUEST_TESTS: [&str; 3] = ["--test=scenarios", "--test=kubernetes", "--test=yarn"];

/// The same directory as the agent's build script uses.
fn probes_dir() -> PathBuf {
    target_dir().join("probes")
}

pub fn probes() -> Result<PathBuf> {
    step("Building the probes");
    compile::build(workspace(), &probes_dir(), std::env::consts::ARCH)
}

pub fn cargo_for_probes(subcommand: &str) -> Command {
    compile::cargo(subcommand, workspace(), &probes_dir(), std::env::consts::ARCH)
}

/// As it is shipped.
pub fn agent() -> Result<PathBuf> {
    step("Building the agent");
    cargo("build").args(["--release", "--locked", "--package", "levee"]).run()?;
    Ok(target_dir().join("release/levee"))
}

/// The agent, the scenarios and their helpers. The unit tests use the same build.
pub fn everything() -> Result<Programs> {
    step("Building the agent and the guest's programs");
    programs(
        cargo("build")
            .args([QUICK, "--workspace", "--bins", "--example", "manual"])
            .args(GUEST_TESTS),
    )
}

/// The same, but with the agent as it is shipped.
pub fn for_benchmarks() -> Result<Programs> {
    let mut all = everything()?;
    all.insert("levee".into(), agent()?);
    Ok(all)
}

/// The agent as it is shipped, and the program that writes its man pages.
pub fn for_packages() -> Result<Programs> {
    step("Building the agent");
    programs(cargo("build").args([
        "--release",
        "--package",
        "levee",
        "--bins",
        "--example",
        "manual",
    ]))
}

/// What an arm64 guest runs. Its `tree` has the libraries to link against.
pub fn for_arm64(tree: &Path) -> Result<Programs> {
    let programs = ["--package=levee-tests", "--test=scenarios", "--bin=load", "--bin=guest-init"];
    cross_build(tree, cargo("build").arg(QUICK).args(programs))
}

pub fn agent_for_arm64(tree: &Path) -> Result<PathBuf> {
    Ok(cross_build(tree, cargo("build").arg("--release"))?["levee"].clone())
}

fn cross_build(tree: &Path, build: &mut Command) -> Result<Programs> {
    setup::ensure(&[Need::Arm64])?;
    step("Building for arm64");
    let links = target_dir().join("arm64-libraries");
    make_empty(&links)?;
    for name in ["libelf.so", "libz.so"] {
        let library = tree.join(format!("usr/lib/aarch64-linux-gnu/{name}.1"));
        std::os::unix::fs::symlink(library, links.join(name))?;
    }
    // What those two need in turn is only in the guest.
    let flags = format!("-L{}\x1f-Clink-arg=-Wl,--allow-shlib-undefined", links.display());
    programs(
        build
            .args(["--package=levee", "--bin=levee"])
            // From the sources that the probes need anyway, so that no target need be installed.
            .args(["--target=aarch64-unknown-linux-gnu", "-Zbuild-std=std,panic_abort"])
            .env("RUSTC_BOOTSTRAP", "1")
            .env("CARGO_ENCODED_RUSTFLAGS", flags)
            .env("CARGO_TARGET_AARCH64_UNKNOWN_LINUX_GNU_LINKER", "aarch64-linux-gnu-gcc"),
    )
}

/// The agent as `cargo install` makes it from this repository's last commit.
pub fn installed() -> Result<PathBuf> {
    step("Installing the agent from git");
    let (root, url) = (target_dir().join("installed"), format!("file://{}", workspace().display()));
    let mut install = cargo("install");
    install.args(["--locked", "--force", "--git", &url, "levee", "--root"]).arg(&root);
    install.env("CARGO_TARGET_DIR", root.join("build")).run()?;
    Ok(root.join("bin/levee"))
}

fn programs(build: &mut Command) -> Result<Programs> {
    let flags = ["--locked", "--message-format", "json-render-diagnostics"];
    let messages = build.args(flags).read()?;
    let program = |line: &str| {
        let message: Value = serde_json::from_str(line).ok()?;
        let (name, path) = (message["target"]["name"].as_str()?, message["executable"].as_str()?);
        let manifest = Path::new(message["manifest_path"].as_str()?);
        let for_guests =
            ["agent", "tests"].iter().any(|it| manifest.starts_with(workspace().join(it)));
        for_guests.then(|| (name.to_owned(), PathBuf::from(path)))
    };
    Ok(messages.lines().filter_map(program).collect())
}
