//! Tests of the agent that need no guest. They signal nothing and change no cgroup.

mod cgroups;
mod cli;
mod config;
mod host;
#[cfg(test)]
mod kubernetes;
mod node;
mod parsers;
mod scratch;
mod stored;
#[cfg(test)]
mod yarn;

use std::path::{Path, PathBuf};

use anyhow::Result;
use levee::config::Config;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

fn read_config(contents: impl AsRef<[u8]>) -> Result<Config> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("levee.toml");
    std::fs::write(&file, contents)?;
    Config::read(&file)
}
