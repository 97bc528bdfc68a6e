//! Building the probes, the agent and the programs that run in guests.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use serde_json::Value;

use crate::compile;
use crate::shell::{Run, cargo, step, target_dir, workspace};

/// Executables by name.
pub type Programs = BTreeMap<String, PathBuf>;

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

pub fn agent() -> Result<PathBuf> {
    step("Building the agent");
    cargo("build").args(["--release", "--locked", "--package", "levee"]).run()?;
    Ok(target_dir().join("release/levee"))
}

/// The agent, the scenarios and their helpers. The unit tests use the same build.
pub fn everything() -> Result<Programs> {
    step("Building the agent and the guest's programs");
    let messages = cargo("build")
        .args(["--release", "--locked", "--workspace", "--bins"])
        .args(["--test", "scenarios", "--test", "kubernetes", "--test", "yarn"])
        .args(["--message-format", "json-render-diagnostics"])
        .read()?;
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
