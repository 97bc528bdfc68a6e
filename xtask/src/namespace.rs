//! A network namespace of our own, in which a guest and the servers that it needs can meet.
//!
//! `xtask` calls itself again within it.

use std::env;
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, command, is_root, tied};

/// The guest's ports are reached at the address that it has itself.
const NODE: &str = "10.0.2.20";

/// This program, with a hidden task of this name, in a new namespace.
pub fn enter(task: &str) -> Result<Command> {
    let mut inside = tied("unshare");
    inside.arg("--net").args((!is_root()).then_some("--map-root-user"));
    inside.arg(env::current_exe()?).arg(task);
    Ok(inside)
}

/// Returns QEMU's `-netdev` for a guest that serves these ports.
pub fn set_up(ports: &[u16]) -> Result<String> {
    let links = command("ip").args(["-oneline", "link", "show", "up"]).read()?;
    ensure!(links.is_empty(), "this runs only in a new network namespace");
    command("ip").args(["link", "set", "lo", "up"]).run()?;
    // From the loopback's address, which the guest sees as the gateway's and not as its own.
    command("ip").args(["route", "add", "local", NODE, "dev", "lo", "src", "127.0.0.1"]).run()?;
    let forwards = ports.iter().map(|port| format!(",hostfwd=tcp:{NODE}:{port}-{NODE}:{port}"));
    Ok(format!("user,net=10.0.2.0/24,host=10.0.2.1,ipv6=off{}", String::from_iter(forwards)))
}
