//! Noticing that a frozen workload's supervisor needs it to run.

use std::collections::BTreeSet;
use std::fs;

use nix::sys::signal::Signal;
use procfs::process::{Process, StatFlags};

use crate::model::roster::Member;

/// How many of a workload's oldest and newest processes are inspected.
const OLDEST: usize = 8;
const NEWEST: usize = 64;
const END_SIGNALS: [Signal; 4] = [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP, Signal::SIGQUIT];

/// What the processes of a frozen workload reveal about what its supervisor is trying to do.
#[derive(Default)]
pub struct Processes {
    /// The processes whose parent is outside the workload. A new one is a command such as
    /// `ExecStop=`, which must be allowed to run.
    pub spawned: BTreeSet<i32>,
    /// Whether a process in `spawned` has yet to exec, while its parent sleeps until it does.
    /// Keeping it frozen would hang systemd.
    blocks_its_parent: bool,
    pub is_asked_to_end: bool,
}

impl Processes {
    /// Whether the workload must be thawed. `known` is what had been spawned when it was frozen.
    pub fn must_run(&self, known: &BTreeSet<i32>) -> bool {
        self.is_asked_to_end || self.blocks_its_parent || !self.spawned.is_subset(known)
    }

    pub fn of(member: &Member) -> Self {
        let end_signals: u64 = END_SIGNALS.into_iter().map(|it| 1 << (it as u64 - 1)).sum();
        let (pids, mut seen) = (member.cgroup.pids().unwrap_or_default(), Self::default());
        // PIDs rise with time, unless they have just wrapped around. A supervisor signals the oldest
        // process, and its own commands are the newest.
        let inspected = pids.iter().take(OLDEST).chain(pids.iter().skip(OLDEST).rev().take(NEWEST));
        for process in inspected.flat_map(|pid| Process::new(*pid)) {
            let (Ok(stat), Ok(status)) = (process.stat(), process.status()) else { continue };
            seen.is_asked_to_end |= (status.shdpnd | status.sigpnd) & end_signals != 0;
            if !pids.contains(&stat.ppid) {
                let parent = || Process::new(stat.ppid).and_then(|parent| parent.stat());
                seen.blocks_its_parent |= stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0
                    && parent().is_ok_and(|parent| parent.state == 'D');
                seen.spawned.insert(stat.pid);
            }
        }
        seen
    }
}

/// Whether a container's own program runs. Until then the runtime is at work in the cgroup, and
/// freezing that would hang the engine or fail the start. The runtime's processes either have yet
/// to exec, or are still in their parent's mount namespace.
pub fn has_started(container: &Member) -> bool {
    let mounts = |pid: i32| fs::read_link(format!("/proc/{pid}/ns/mnt")).ok();
    let pids = container.cgroup.pids().unwrap_or_default();
    pids.iter().take(OLDEST).flat_map(|pid| Process::new(*pid)?.stat()).any(|stat| {
        stat.flags & StatFlags::PF_FORKNOEXEC.bits() == 0 && mounts(stat.pid) != mounts(stat.ppid)
    })
}
