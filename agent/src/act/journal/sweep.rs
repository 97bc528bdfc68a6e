//! Undoing whatever a dead agent may have left in one armed cgroup.

use std::collections::BTreeSet;
use std::io;

use levee_common::MAX_ANCESTORS;
use nix::sys::signal::Signal;
use procfs::process::{Process, Stat};

use crate::cgroup::Cgroup;
use crate::sys::PidFd;

/// Resumes and thaws everything in the cgroup, and restores its OOM scores. Returns the number of
/// processes that were resumed or thawed. Every step is tried before a failure is reported.
pub fn sweep(armed: &Cgroup) -> io::Result<usize> {
    let inside = armed.pids()?;
    // Find the wrappers before their children resume, which erases the evidence.
    let outside: BTreeSet<_> = inside.iter().flat_map(|pid| wrappers_of(*pid, &inside)).collect();
    let mut outcomes = vec![armed.signal(Signal::SIGCONT, may_be_stopped)];
    outcomes.push(Ok(outside.into_iter().filter(|(pid, started)| resume(*pid, *started)).count()));
    armed.walk(&mut |cgroup| {
        let thawed =
            cgroup.thaw().and_then(|thawed| Ok(if thawed { cgroup.pids()?.len() } else { 0 }));
        outcomes.extend([thawed, cgroup.restore_oom_scores().map(|()| 0)]);
    });
    outcomes.into_iter().sum()
}

/// Whether the process may be stopped. This includes one whose `SIGSTOP` is pending until a system
/// call finishes, and one that `/proc` hides.
fn may_be_stopped(pid: i32) -> bool {
    const STOP_PENDING: u64 = 1 << (Signal::SIGSTOP as u64 - 1);
    let Ok(mut threads) = Process::new(pid).and_then(|process| process.tasks()) else {
        return true;
    };
    threads.any(|thread| {
        let status = thread.and_then(|thread| thread.status());
        status.is_ok_and(|it| it.state.starts_with('T') || it.shdpnd & STOP_PENDING != 0)
    })
}

fn stat(pid: i32) -> Option<Stat> {
    Process::new(pid).and_then(|process| process.stat()).ok()
}

/// Returns the ancestors outside the cgroup that have stopped because this process did, each with its start
/// time. The probe's record of who stopped whom was lost with the agent. So a wrapper is recognised by two
/// signs: it is stopped too, and it has collected its child's stop, which clears the child's `exit_code`.
fn wrappers_of(pid: i32, inside: &BTreeSet<i32>) -> Vec<(i32, u64)> {
    let (mut wrappers, mut child) = (Vec::new(), stat(pid));
    while let Some(stopped) =
        child.take().filter(|it| it.state == 'T' && it.exit_code.unwrap_or(0) == 0)
        && wrappers.len() < MAX_ANCESTORS
    {
        let parent = stat(stopped.ppid).filter(|parent| !inside.contains(&parent.pid));
        // With a terminal, `sudo` is two processes, of which only the upper one stops.
        child = parent.and_then(|parent| match parent.state {
            'T' => Some(parent),
            _ => stat(parent.ppid).filter(|upper| upper.state == 'T' && upper.comm == parent.comm),
        });
        wrappers.extend(child.iter().map(|wrapper| (wrapper.pid, wrapper.starttime)));
    }
    wrappers
}

fn resume(pid: i32, started: u64) -> bool {
    let handle =
        PidFd::open(pid).ok().filter(|_| stat(pid).is_some_and(|it| it.starttime == started));
    handle.is_some_and(|handle| handle.signal(Signal::SIGCONT).is_ok())
}
