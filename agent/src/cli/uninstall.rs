//! `levee uninstall`

use std::fs;
use std::io::Write;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use clap::Args;

use super::{Location, block_on, change};
use crate::act::journal;
use crate::platform::{PLATFORMS, kubernetes};
use crate::record::audit_log::AuditLog;
use crate::record::{flight, usage_log};
use crate::sys::state_dir::{self, HOST_LOCK, Lock, StateDir};

const PATIENCE: Duration = Duration::from_secs(60);

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Keep this host's audit log, recordings and history of usage
    #[arg(long)]
    keep_audit_log: bool,
    /// Instead of cleaning this host, remove Levee's taints, labels, conditions and resources from
    /// every node of a cluster
    #[arg(long, conflicts_with_all = ["state_dir", "keep_audit_log"])]
    kubernetes: bool,
    /// With --kubernetes: a clean-up pod, as JSON, to run once on each node that Levee had marked
    /// or that the pod's nodeSelector picks
    #[arg(long, value_name = "JSON", requires = "kubernetes")]
    node_pod: Option<String>,
}

pub fn run(arguments: Arguments, out: &mut impl Write) -> Result<()> {
    if arguments.kubernetes {
        return block_on(kubernetes::uninstall(arguments.node_pod.as_deref(), out));
    }
    let dir = arguments.location.resolve();
    let _lock = outlast_agent(&dir)?;
    journal::undo(&dir)?;
    change::withdraw_from_platforms(&dir, out)?;
    // By name, since a chosen directory may hold other things.
    let mut files = vec![dir.checkpoint(), dir.lock()];
    // The first platform is the host, which has no checkpoint of its own.
    files.extend(PLATFORMS[1..].iter().map(|platform| dir.platform_checkpoint(platform.name)));
    if !arguments.keep_audit_log {
        files.extend(AuditLog::new(dir.audit_log()).files());
        files.extend(usage_log::files(&dir));
        files.extend(flight::list(&dir.recordings())?);
    }
    files.iter().try_for_each(|file| state_dir::remove(file))?;
    let _ = fs::remove_dir(dir.recordings());
    crate::serve::socket::unbind(&dir);
    if !dir.is_chosen() && matches!(state_dir::try_lock_host()?, Lock::Ours(_)) {
        state_dir::remove(Path::new(HOST_LOCK))?;
    }
    let stays = |dir: &&Path| fs::remove_dir(dir).is_err() && dir.exists();
    let mut kept: Vec<_> = [&*dir.runtime, &dir.durable].into_iter().filter(stays).collect();
    kept.dedup();
    writeln!(out, "Nothing is held or throttled, and Levee's state is removed.")?;
    Ok(kept.iter().try_for_each(|dir| writeln!(out, "{} still has files.", dir.display()))?)
}

/// An agent that has been told to stop may take a moment.
fn outlast_agent(dir: &StateDir) -> Result<fs::File> {
    let began = Instant::now();
    loop {
        match dir.try_lock()? {
            Lock::Ours(lock) => return Ok(lock),
            Lock::Theirs(pid) if began.elapsed() >= PATIENCE => {
                bail!("an agent (process {pid}) is still running: stop it first")
            }
            Lock::Theirs(_) => sleep(Duration::from_millis(200)),
        }
    }
}
