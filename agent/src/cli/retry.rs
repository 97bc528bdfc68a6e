//! `levee exec --retry`: staying as the job's parent, to run it again after an eviction.

use std::env;
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, ExitCode};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result};

use super::notice;
use crate::cgroup::Cgroup;
use crate::sys::{self, state_dir::StateDir};

/// The reflex reports a kill just after it has made it, so the job's end may be seen first.
const TIME_TO_REPORT: Duration = Duration::from_millis(500);
const POLL: Duration = Duration::from_millis(200);

/// Runs this same `levee exec` as a child, and again after each of up to `retries` evictions.
/// `name_of` gives the workload's name for a child's PID, and `cgroup_of` the cgroup for that name.
/// Returns the last run's exit status.
pub fn supervise(
    dir: &StateDir,
    retries: u32,
    name_of: impl Fn(u32) -> String,
    cgroup_of: impl Fn(&str) -> String,
) -> Result<ExitCode> {
    let mut attempt = 0;
    loop {
        let since = sys::now();
        let mut command = Command::new("/proc/self/exe");
        command.args(["exec", &format!("--attempt={attempt}")]).args(env::args_os().skip(2));
        let mut child = command.spawn().context("cannot start the job")?;
        let status = child.wait()?;
        if !status.success() {
            sleep(TIME_TO_REPORT);
        }
        let eviction = notice::of_eviction(dir, &name_of(child.id()), since);
        eviction.iter().for_each(notice::print);
        if attempt == retries || eviction.is_none() {
            // As in a shell, a death by a signal is 128 more than its number.
            let code = status.code().unwrap_or(128 + status.signal().unwrap_or_default());
            return Ok(ExitCode::from(code as u8));
        }
        // The job's other processes may still be using their grace period. The last sleep gives
        // systemd time to forget the scope's name.
        let (top, cgroup) = (Cgroup::root()?, cgroup_of(&name_of(child.id())));
        let mut is_running = true;
        while is_running {
            is_running = top.open(&cgroup).is_ok_and(|job| job.is_populated());
            sleep(POLL);
        }
        attempt += 1;
        eprintln!("levee: the job was evicted, so it is run again (retry {attempt} of {retries})");
    }
}
