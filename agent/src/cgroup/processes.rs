//! Listing and signalling the processes of a cgroup's subtree.

use std::collections::BTreeSet;
use std::io;

use nix::libc;
use nix::sys::signal::Signal;

use super::{Cgroup, is_gone, keyed};
use crate::sys::PidFd;

/// The most process handles that are open at once.
const BATCH: usize = 256;
/// The most rounds of killing a frozen cgroup's processes. Each may find a fork that was under way.
const KILL_ROUNDS: usize = 4;

impl Cgroup {
    /// Whether the subtree has any process. Returns false if the cgroup has been removed, and true
    /// if it cannot be read for another reason.
    pub fn is_populated(&self) -> bool {
        match self.read("cgroup.events") {
            Ok(events) => keyed(&events, "populated") != Some(0),
            Err(error) => !is_gone(&error),
        }
    }

    pub fn has_own_processes(&self) -> bool {
        self.read("cgroup.procs").is_ok_and(|pids| !pids.is_empty())
    }

    /// Kills the subtree. Returns false if the kernel could not do it in one step, in which case a
    /// fork may have escaped and the caller must repeat the call until the cgroup is empty.
    pub fn kill(&self) -> io::Result<bool> {
        // On some kernels `cgroup.kill` also kills whatever is later cloned into the cgroup, which
        // is how systemd starts a service's `ExecStopPost=`.
        let is_service = self.path.extension().is_some_and(|it| it == "service");
        if (is_service && self.kill_while_frozen().is_ok_and(|is_whole| is_whole))
            || self.write("cgroup.kill", "1").is_ok()
        {
            return Ok(true);
        }
        self.signal(Signal::SIGKILL, |_| true).map(|_| false)
    }

    /// Freezes the cgroup, kills its processes and thaws it. Returns whether every process was killed.
    fn kill_while_frozen(&self) -> io::Result<bool> {
        self.freeze()?;
        let kill_all = || {
            let mut killed = BTreeSet::new();
            for _ in 0..KILL_ROUNDS {
                let listed = self.pids()?;
                if listed.is_subset(&killed) {
                    // Processes outside our PID namespace are not listed.
                    return Ok(!killed.is_empty() || !self.is_populated());
                }
                self.signal(Signal::SIGKILL, |pid| {
                    listed.contains(&pid) && !killed.contains(&pid)
                })?;
                killed.extend(listed);
            }
            Ok(false)
        };
        let outcome = kill_all();
        self.thaw().and(outcome)
    }

    /// Signals those processes of the subtree that `wanted` picks, and returns their number.
    pub fn signal(&self, signal: Signal, wanted: impl Fn(i32) -> bool) -> io::Result<usize> {
        let send = |handle: PidFd| Ok(handle.signal(signal)?);
        self.for_each_process(wanted, |pid| Ok(PidFd::open(pid)?), send)
    }

    /// Acts on those processes of the subtree that `wanted` picks, each through a handle that
    /// `open` makes for it, and returns their number. Every one is tried before a failure is reported.
    pub(super) fn for_each_process<Handle>(
        &self,
        wanted: impl Fn(i32) -> bool,
        open: impl Fn(i32) -> io::Result<Handle>,
        act: impl Fn(Handle) -> io::Result<()>,
    ) -> io::Result<usize> {
        let pids: Vec<_> = self.pids()?.into_iter().filter(|pid| wanted(*pid)).collect();
        let (mut count, mut outcome) = (0, Ok(()));
        for batch in pids.chunks(BATCH) {
            let handles: Vec<_> = batch.iter().map(|pid| (pid, open(*pid))).collect();
            // A PID may have been reused since the first listing. If it is still listed after its handle
            // was opened, the handle refers either to a process in this cgroup or to a dead one.
            let still_here = self.pids()?;
            for (_, handle) in handles.into_iter().filter(|(pid, _)| still_here.contains(pid)) {
                match handle.and_then(&act) {
                    Ok(()) => count += 1,
                    Err(error) if error.raw_os_error() == Some(libc::ESRCH) => {}
                    Err(error) => outcome = Err(error),
                }
            }
        }
        outcome.map(|()| count)
    }

    pub fn pids(&self) -> io::Result<BTreeSet<i32>> {
        let (mut pids, mut outcome) = (BTreeSet::new(), Ok(()));
        self.walk(&mut |cgroup| match cgroup.read("cgroup.procs") {
            Ok(listed) => pids.extend(parse_pids(&listed)),
            Err(error) if cgroup.id == self.id && !is_gone(&error) => outcome = Err(error),
            // A threaded cgroup refuses the read: its parent has listed its processes.
            Err(_) => {}
        });
        outcome.map(|()| pids)
    }
}

/// Parses `cgroup.procs`. Processes outside our PID namespace are listed as 0, and are left out.
fn parse_pids(listed: &str) -> impl Iterator<Item = i32> {
    listed.lines().filter_map(|pid| pid.parse().ok()).filter(|pid| *pid > 0)
}
