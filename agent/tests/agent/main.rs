//! Tests of the agent that need no guest. They signal nothing and change no cgroup.

mod cgroups;
mod cli;
mod compat;
mod config;
#[cfg(test)]
mod containers;
#[cfg(test)]
mod damage;
mod host;
#[cfg(test)]
mod incidents;
#[cfg(test)]
mod kubernetes;
#[cfg(test)]
mod link;
mod node;
mod parsers;
#[cfg(test)]
mod references;
#[cfg(test)]
mod report;
mod scratch;
mod stacks;
mod stored;
#[cfg(test)]
mod top;
#[cfg(test)]
mod usage_cache;
#[cfg(test)]
mod yarn;

use std::path::{Path, PathBuf};

use anyhow::Result;
use levee::model::config::Config;

fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/samples").join(name)
}

fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("..").join(path)
}

/// A running agent's, with something in every field.
#[cfg(test)]
fn status() -> levee::model::status::Status {
    serde_json::from_slice(&std::fs::read(sample("status.json")).unwrap()).unwrap()
}

fn read_config(contents: impl AsRef<[u8]>) -> Result<Config> {
    let dir = tempfile::tempdir()?;
    let file = dir.path().join("levee.toml");
    std::fs::write(&file, contents)?;
    Config::read(&file)
}
