//! The processes that the probe has stopped, and resuming them and whatever stopped because of them.

use std::collections::HashSet;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aya::maps::{HashMap, MapData};
use levee_common::{Hold, Line, MAX_HOLDS, StopSignals};
use levee_policies::memory::holds::{HeldProcess, REACTION_TIME, Sender, Stopped};
use levee_policies::units::{Bytes, CgroupId, Moment};
use nix::errno::Errno;
use nix::sys::signal::Signal;
use procfs::ProcError;
use procfs::process::Process;

use crate::model::roster::Roster;
use crate::sys::{self, PidFd};

/// How long the probe's `SIGSTOP` may take to be sent after the probe has asked for it. A `SIGCONT`
/// that is sent sooner could arrive before the stop.
const SIGNAL_IN_FLIGHT: Duration = Duration::from_millis(1);

struct Maps {
    holds: HashMap<MapData, u32, Hold>,
    stop_signals: HashMap<MapData, u32, StopSignals>,
}

/// A process that had stopped itself because of a hold, and has been resumed.
pub struct Repair {
    pub workload: CgroupId,
    pub pid: u32,
}

#[derive(Default)]
pub struct Holds {
    maps: Option<Maps>,
    current: Vec<(u32, Hold)>,
    /// The holds that ended so recently that a parent process may still react to the stop. Each
    /// entry has the PID, the hold and the time at which it ended.
    ended: Vec<(u32, Hold, Moment)>,
    total: u64,
}

impl Holds {
    pub fn new(
        holds: HashMap<MapData, u32, Hold>,
        stop_signals: HashMap<MapData, u32, StopSignals>,
    ) -> Self {
        Self { maps: Some(Maps { holds, stop_signals }), ..Self::default() }
    }

    pub fn refresh(&mut self) {
        let Some(maps) = &self.maps else { return };
        let mut seen: HashSet<_> =
            self.current.iter().map(|(pid, it)| (*pid, it.held_at)).collect();
        self.current.clear();
        // Iteration restarts if the probe removes the current key, so it needs a bound.
        self.current.extend(maps.holds.iter().take(MAX_HOLDS as usize).flatten());
        let new = self.current.iter().filter(|(pid, hold)| seen.insert((*pid, hold.held_at)));
        self.total += new.count() as u64;
    }

    pub fn count(&self) -> usize {
        self.current.len()
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    /// Returns the workload and the memory line of each stopped process.
    pub fn all(&self) -> impl Iterator<Item = (CgroupId, u32)> {
        self.current.iter().map(|(_, hold)| (CgroupId(hold.workload), hold.line))
    }

    /// Returns the workloads that have a process which has allocated at least `least` while held at `line`.
    pub fn overrunning(&self, line: u32, least: Bytes) -> impl Iterator<Item = CgroupId> {
        let holds = self.current.iter().map(|(_, hold)| hold);
        holds
            .filter(move |it| it.line == line && it.overran >= least.0)
            .map(|it| CgroupId(it.workload))
    }

    /// Returns the kills by the probe whose alarms were lost. Each kill is returned only once.
    pub fn take_unreported(&mut self) -> Vec<Hold> {
        let Some(maps) = &mut self.maps else { return Vec::new() };
        let lost = self.current.extract_if(.., |(_, hold)| hold.killed == Hold::UNREPORTED);
        let taken = Vec::from_iter(lost.filter(|(pid, _)| maps.holds.remove(pid).is_ok()));
        self.ended.extend(taken.iter().map(|(pid, hold)| (*pid, *hold, sys::now())));
        taken.into_iter().map(|(_, hold)| hold).collect()
    }

    /// Ends the holds that `due` picks, and returns those whose process has been resumed.
    pub fn release(
        &mut self,
        due: impl Fn(&Hold) -> bool,
        roster: &Roster,
        now: Moment,
    ) -> Vec<Hold> {
        let Some(maps) = self.maps.as_mut().filter(|_| !self.current.is_empty()) else {
            return Vec::new();
        };
        let (mut resumed, stopped) = (Vec::new(), stopped(&sys::entries(&maps.stop_signals)));
        self.current.retain(|(pid, hold)| {
            if !due(hold) || now.since(Moment(hold.signalled_at)) < SIGNAL_IN_FLIGHT {
                return true;
            }
            let is_in_workload = || {
                let member = roster.member(CgroupId(hold.workload)).cloned();
                let member = member.or_else(|| roster.find_offline(CgroupId(hold.workload)));
                member.is_some_and(|it| {
                    it.cgroup.pids().is_ok_and(|pids| pids.contains(&(*pid as i32)))
                })
            };
            let Ok(process) = find(*pid, hold.started, is_in_workload) else { return true };
            // Remove the hold from the map before resuming, so that a stop that races with this
            // leaves a new entry.
            let _ = maps.holds.remove(pid);
            self.ended.push((*pid, *hold, now));
            let process =
                process.filter(|_| !held_process(*pid, hold).is_stopped_by_others(&stopped));
            if process.is_some_and(|it| it.signal(Signal::SIGCONT).is_ok()) && hold.killed == 0 {
                resumed.push(*hold);
            }
            false
        });
        resumed
    }

    /// Resumes the processes, such as wrappers, that stopped themselves because of a hold that has
    /// now ended. `node` is the node's line, and `stops_made` is its count of stops from before the
    /// last [`Self::refresh`].
    pub fn repair(&mut self, node: &Line, stops_made: u64, now: Moment) -> Vec<Repair> {
        let is_watching = node.stops_settled.load(Relaxed) != stops_made;
        let Some(maps) = self.maps.as_mut().filter(|_| is_watching) else { return Vec::new() };
        let signals = sys::entries(&maps.stop_signals);
        let (mut repairs, stopped) = (Vec::<Repair>::new(), stopped(&signals));
        // A wrapper that is resumed would resume its child, which may be held again.
        let is_held_again = |pid: &u32| self.current.iter().any(|(held, _)| held == pid);
        for (pid, hold, _) in self.ended.iter().filter(|(pid, ..)| !is_held_again(pid)) {
            let followers = held_process(*pid, hold).followers(&stopped);
            for (pid, StopSignals { started, .. }) in
                signals.iter().filter(|it| followers.contains(&it.0))
            {
                // If /proc hides the process, trust the PID: it was seen too recently to have been reused.
                if repairs.iter().all(|done| done.pid != *pid)
                    && let Ok(Some(process)) = find(*pid, *started, || true)
                    && process.signal(Signal::SIGCONT).is_ok()
                {
                    repairs.push(Repair { workload: CgroupId(hold.workload), pid: *pid });
                }
            }
        }
        self.ended.retain(|(.., at)| now.since(*at) < REACTION_TIME);
        self.ended.drain(..self.ended.len().saturating_sub(MAX_HOLDS as usize));
        if self.current.is_empty() && self.ended.is_empty() {
            signals.iter().for_each(|(pid, _)| drop(maps.stop_signals.remove(pid)));
            node.stops_settled.store(stops_made, Relaxed);
        }
        repairs
    }
}

fn held_process(pid: u32, hold: &Hold) -> HeldProcess<'_> {
    HeldProcess { pid, ancestors: &hold.ancestors, since: Moment(hold.held_at) }
}

fn stopped(signals: &[(u32, StopSignals)]) -> Vec<Stopped> {
    let stopped = |(pid, it): &(u32, StopSignals)| Stopped {
        pid: *pid,
        by_itself_at: (it.by_itself_at != 0).then_some(Moment(it.by_itself_at)),
        by_other: (it.signal != 0)
            .then_some(Sender { pid: it.sender, is_certain: it.signal == Signal::SIGSTOP as u32 }),
    };
    signals.iter().map(stopped).collect()
}

/// Opens the process with this PID and start time. Returns `None` if it has exited, even if the PID
/// has been reused. With `hidepid`, `/proc` may hide a live process, and `is_same` then decides.
fn find(pid: u32, started: u64, is_same: impl FnOnce() -> bool) -> anyhow::Result<Option<PidFd>> {
    let handle = match PidFd::open(pid.try_into()?) {
        // EINVAL and ENOENT mean that the PID has been reused for a thread.
        Err(Errno::ESRCH | Errno::EINVAL | Errno::ENOENT) => return Ok(None),
        handle => handle?,
    };
    let stat = match Process::new(pid.try_into()?).and_then(|process| process.stat()) {
        Err(ProcError::NotFound(_) | ProcError::PermissionDenied(_)) => {
            return Ok(is_same().then_some(handle));
        }
        stat => stat?,
    };
    let exited = stat.state == 'Z' && stat.num_threads == 1;
    let is_same = stat.starttime == started / (1_000_000_000 / procfs::ticks_per_second());
    Ok((is_same && !exited).then_some(handle))
}
