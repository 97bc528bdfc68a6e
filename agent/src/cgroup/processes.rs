//! Listing and signalling the processes of a cgroup's subtree.

use std::collections::BTreeSet;
use std::io;

use nix::errno::Errno;
use nix::sys::signal::Signal;

use super::{Cgroup, is_gone, keyed};
use crate::sys::PidFd;

/// Process handles that are open at once.
const BATCH: usize = 256;
/// Nesting beyond this is not listed, which keeps a workload from exhausting the stack.
const MAX_NESTING: usize = 64;

impl Cgroup {
    /// False once the cgroup has been removed, and true if that cannot be told.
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
        if self.write("cgroup.kill", "1").is_ok() {
            return Ok(true);
        }
        self.signal(Signal::SIGKILL, |_| true).map(|_| false)
    }

    /// Signals those processes of the subtree that `wanted` picks, and returns their number.
    pub fn signal(&self, signal: Signal, wanted: impl Fn(i32) -> bool) -> io::Result<usize> {
        let pids: Vec<_> = self.pids()?.into_iter().filter(|pid| wanted(*pid)).collect();
        let mut signalled = 0;
        for batch in pids.chunks(BATCH) {
            let handles: Vec<_> = batch.iter().map(|pid| (pid, PidFd::open(*pid))).collect();
            // An id may have changed hands since the first listing. One that is listed again after
            // its handle was opened is ours, or else the handle is that of a dead process.
            let still_here = self.pids()?;
            for (_, handle) in handles.into_iter().filter(|(pid, _)| still_here.contains(pid)) {
                match handle.and_then(|handle| handle.signal(signal)) {
                    Ok(()) => signalled += 1,
                    Err(Errno::ESRCH) => {}
                    Err(error) => return Err(error.into()),
                }
            }
        }
        Ok(signalled)
    }

    pub fn pids(&self) -> io::Result<BTreeSet<i32>> {
        let mut pids = BTreeSet::new();
        self.collect_pids(&mut pids, MAX_NESTING)?;
        Ok(pids)
    }

    fn collect_pids(&self, pids: &mut BTreeSet<i32>, nesting: usize) -> io::Result<()> {
        let listed = match self.read("cgroup.procs") {
            Err(error) if is_gone(&error) => return Ok(()),
            listed => listed?,
        };
        // Processes outside our PID namespace are listed as 0.
        pids.extend(
            listed.lines().filter_map(|pid| pid.parse::<i32>().ok()).filter(|pid| *pid > 0),
        );
        for (_, name) in self.children().unwrap_or_default() {
            if nesting > 0
                && let Ok(child) = self.open(name)
            {
                // A threaded cgroup refuses the read: its parent has listed its processes.
                let _ = child.collect_pids(pids, nesting - 1);
            }
        }
        Ok(())
    }
}
