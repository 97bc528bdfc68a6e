//! Noticing OOM kills without the probe, from the kernel's counters.

use crate::cgroup::{Cgroup, keyed};
use crate::model::roster::Roster;

#[derive(Clone, Copy, Default)]
struct Counts {
    /// All kills, for whatever reason.
    kills: u64,
    /// How often any cgroup's memory limit has run out.
    at_limits: u64,
    at_shared_limits: u64,
}

#[derive(Default)]
pub struct OomCounters {
    last: Option<Counts>,
}

/// The kernel's OOM kills since the counters were last read.
pub struct Kills {
    pub count: u64,
    /// Whether what ran out was the node's memory, or a limit that online and offline work share.
    pub shared: bool,
}

impl OomCounters {
    pub fn look(&mut self, vmstat: &str, root: &Cgroup, roster: &Roster) -> Option<Kills> {
        // `memory.events` includes descendants, so the top level covers every limit.
        let top_level = root.children().ok()?.into_iter().filter_map(|(_, it)| root.open(it).ok());
        let limits = roster.limits.iter().filter(|limit| limit.threshold.is_none());
        let shared = limits.map(|limit| limit.cgroup.counter("memory.events.local", "oom"));
        let now = Counts {
            kills: match root.is_scoped() {
                true => root.counter("memory.events", "oom_kill")?,
                false => keyed(vmstat, "oom_kill")?,
            },
            at_limits: top_level.filter_map(|cgroup| cgroup.counter("memory.events", "oom")).sum(),
            at_shared_limits: shared.flatten().sum(),
        };
        let last = self.last.replace(now)?;
        (now.kills > last.kills).then(|| Kills {
            count: now.kills - last.kills,
            shared: now.at_limits == last.at_limits || now.at_shared_limits > last.at_shared_limits,
        })
    }
}
