//! The processes that the probe has stopped, and resuming them.

use std::collections::HashSet;
use std::time::Duration;

use aya::maps::{HashMap, MapData};
use levee_common::{Hold, MAX_HOLDS, OVERRUN_CHARGE};
use levee_policies::units::{CgroupId, Moment};
use nix::errno::Errno;
use nix::sys::signal::Signal;
use procfs::ProcError;
use procfs::process::Process;

use crate::sys::PidFd;

/// The kernel may send the probe's signal a moment after the probe asked. Resuming sooner could
/// come before the stop.
const SIGNAL_IN_FLIGHT: Duration = Duration::from_millis(1);

#[derive(Default)]
pub struct Holds {
    map: Option<HashMap<MapData, u32, Hold>>,
    current: Vec<(u32, Hold)>,
    total: u64,
}

impl Holds {
    pub fn new(map: HashMap<MapData, u32, Hold>) -> Self {
        Self { map: Some(map), ..Self::default() }
    }

    pub fn refresh(&mut self) {
        let Some(map) = &self.map else { return };
        let mut seen: HashSet<_> =
            self.current.iter().map(|(pid, it)| (*pid, it.held_at)).collect();
        self.current.clear();
        // Iteration starts again if the probe removes a key under it, hence the bound.
        self.current.extend(map.iter().take(MAX_HOLDS as usize).flatten());
        let new = self.current.iter().filter(|(pid, hold)| seen.insert((*pid, hold.held_at)));
        self.total += new.count() as u64;
    }

    pub fn count(&self) -> usize {
        self.current.len()
    }

    pub fn total(&self) -> u64 {
        self.total
    }

    pub fn holds(&self, workload: CgroupId) -> bool {
        self.current.iter().any(|(_, hold)| hold.workload == workload.0)
    }

    /// The workloads that go on charging although `line` holds them.
    pub fn overrunning(&self, line: u32) -> impl Iterator<Item = CgroupId> {
        let holds = self.current.iter().map(|(_, hold)| hold);
        holds
            .filter(move |it| it.line == line && it.charged >= OVERRUN_CHARGE)
            .map(|it| CgroupId(it.workload))
    }

    /// The probe's kills whose alarms were lost, each once.
    pub fn take_unreported(&mut self) -> Vec<Hold> {
        let Some(map) = &mut self.map else { return Vec::new() };
        let lost = self.current.extract_if(.., |(_, hold)| hold.killed == Hold::UNREPORTED);
        lost.filter_map(|(pid, hold)| map.remove(&pid).ok().map(|()| hold)).collect()
    }

    /// Ends the holds that `due` picks, and returns those whose process was still there.
    pub fn release(&mut self, due: impl Fn(&Hold) -> bool, now: Moment) -> Vec<Hold> {
        let Some(map) = &mut self.map else { return Vec::new() };
        let mut resumed = Vec::new();
        self.current.retain(|(pid, hold)| {
            if !due(hold) || now.since(Moment(hold.signalled_at)) < SIGNAL_IN_FLIGHT {
                return true;
            }
            let Ok(process) = find(*pid, hold) else { return true };
            // The mark goes first. A stop that crosses this leaves a new mark behind it.
            let _ = map.remove(pid);
            if process.is_some_and(|it| it.signal(Signal::SIGCONT).is_ok()) && hold.killed == 0 {
                resumed.push(*hold);
            }
            false
        });
        resumed
    }
}

/// The very process that was held: `None` if it has gone, even if its id is in use again.
fn find(pid: u32, hold: &Hold) -> anyhow::Result<Option<PidFd>> {
    let handle = match PidFd::open(pid.try_into()?) {
        // The last two mean that the id now belongs to a thread.
        Err(Errno::ESRCH | Errno::EINVAL | Errno::ENOENT) => return Ok(None),
        handle => handle?,
    };
    let stat = match Process::new(pid.try_into()?).and_then(|process| process.stat()) {
        Err(ProcError::NotFound(_)) => return Ok(None),
        stat => stat?,
    };
    let started = hold.started / (1_000_000_000 / procfs::ticks_per_second());
    let exited = stat.state == 'Z' && stat.num_threads == 1;
    Ok((stat.starttime == started && !exited).then_some(handle))
}
