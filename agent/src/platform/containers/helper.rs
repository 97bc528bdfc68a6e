//! The helper process that looks containers up.
//!
//! A rootless engine's files are the user's to forge, and may be on a filesystem that hangs. So
//! they are read by a short-lived process that has only that user's rights, and a deadline.

use std::collections::BTreeSet;
use std::io::Write;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};
use nix::sys::resource::{Resource, setrlimit};
use nix::unistd::{Gid, Uid, User, geteuid, setgid, setgroups, setuid};
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncBufReadExt, AsyncReadExt, BufReader};
use tokio::process::Command;
use tokio::time::timeout;

use super::engines::{Places, Store};
use crate::model::config::containers::Container;
use crate::sys;

/// The hidden command that runs the helper.
pub const COMMAND: &str = "look-up-containers";
/// An argument can hold 128 KiB, which is room for this many ids.
pub const MAX_IDS: usize = 1024;
const DEADLINE: Duration = Duration::from_secs(20);
const MAX_MEMORY: u64 = 128 << 20;
const MAX_CPU_SECONDS: u64 = 5;
const MAX_OUTPUT: u64 = 4 << 20;

#[derive(Serialize, Deserialize)]
pub struct Query {
    pub store: Store,
    pub ids: Vec<String>,
    pub label_keys: BTreeSet<String>,
}

/// Starts a helper, and passes on each container as the helper reports it.
pub async fn ask(query: &Query, mut found: impl FnMut(String, Container)) -> Result<()> {
    let mut command = Command::new("/proc/self/exe");
    command.arg0("levee").args([COMMAND, &serde_json::to_string(query)?]);
    command.stdin(Stdio::null()).stdout(Stdio::piped()).kill_on_drop(true);
    sys::without_oom_exemption(command.as_std_mut());
    let mut helper = command.spawn()?;
    let output = helper.stdout.take().context("the helper has no output")?;
    let mut lines = BufReader::new(output.take(MAX_OUTPUT)).lines();
    let read_all = async {
        while let Some(line) = lines.next_line().await? {
            let (id, container) = serde_json::from_str(&line)?;
            found(id, container);
        }
        Ok(())
    };
    let outcome = timeout(DEADLINE, read_all).await;
    // This waits for the helper to end, so that those stuck in a filesystem do not pile up.
    helper.kill().await?;
    outcome?
}

/// The helper's side. It prints a line for each container that it finds.
pub async fn answer(query: &str, out: &mut impl Write) -> Result<()> {
    let Query { store, mut ids, label_keys } = serde_json::from_str(query)?;
    setrlimit(Resource::RLIMIT_DATA, MAX_MEMORY, MAX_MEMORY)?;
    setrlimit(Resource::RLIMIT_CPU, MAX_CPU_SECONDS, MAX_CPU_SECONDS)?;
    let uid = Uid::from_raw(store.uid);
    let user =
        (!uid.is_root()).then(|| User::from_uid(uid)?.context("no such user")).transpose()?;
    if let Some(user) = user.as_ref().filter(|_| uid != geteuid()) {
        become_user(uid, user.gid).context("reading a user's containers needs CAP_SETUID")?;
    }
    let places = Places::of(store, user.as_ref().map(|user| user.dir.as_path()));
    let mut report = |id: &str, container: Container| {
        serde_json::to_writer(&mut *out, &(id, container)).is_ok() && writeln!(out).is_ok()
    };
    ids.retain(|id| !places.read(id, &label_keys).is_some_and(|container| report(id, container)));
    for id in ids {
        if let Ok(container) = places.ask(&id, &label_keys).await {
            report(&id, container);
        }
    }
    Ok(())
}

fn become_user(uid: Uid, gid: Gid) -> nix::Result<()> {
    setgroups(&[gid])?;
    setgid(gid)?;
    setuid(uid)
}
