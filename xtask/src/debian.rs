//! Unpacking Debian packages into a directory. It needs no privileges, and runs no package's scripts.

use std::fs;
use std::path::Path;

use anyhow::{Result, ensure};

use crate::shell::{Run, command, step};

/// Debian 13, whose kernel is 6.12. Its C library is new enough for programs built on it or on 12.
pub const SUITE: &str = "trixie";

/// Makes `tree` hold these packages and what they depend on, unless it does already.
pub fn unpack(tree: &Path, (suite, packages): (&str, &str), purpose: &str) -> Result<()> {
    ensure!(std::env::consts::ARCH == "x86_64", "guests run on x86-64 hosts only");
    let (stamp, recipe) = (tree.with_extension("stamp"), format!("{suite} {packages}"));
    if fs::read_to_string(&stamp).is_ok_and(|stamp| stamp == recipe) {
        return Ok(());
    }
    step(&format!("Downloading {purpose} from Debian. It is only unpacked: no script runs"));
    if tree.exists() {
        fs::remove_dir_all(tree)?;
    }
    fs::create_dir_all(tree)?;
    command("mmdebstrap")
        .args(["--variant=extract", "--mode=chrootless", &format!("--include={packages}"), suite])
        .arg(tree)
        .run()?;
    Ok(fs::write(stamp, recipe)?)
}
