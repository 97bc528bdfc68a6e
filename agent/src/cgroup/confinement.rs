//! The limits that a process would shed by leaving its cgroup.

use std::path::Path;

use super::Cgroup;
use crate::sys;

/// Each of these files is empty, or begins with `max`, unless it sets a limit.
const LIMITS: [&str; 7] = [
    "memory.max",
    "memory.high",
    "memory.swap.max",
    "cpu.max",
    "cpuset.cpus",
    "cpuset.mems",
    "io.max",
];

#[derive(Default)]
pub struct Confinement {
    /// A limit or a filter that cannot be carried over to another cgroup.
    pub binding: Option<String>,
    /// The lowest `pids.max`. systemd sets one on nearly every unit, so it is carried over.
    pub max_tasks: Option<u64>,
}

impl Cgroup {
    /// Returns what confines the cgroup at `from` and would not confine one at `to`. Both paths are
    /// relative to this cgroup.
    pub(crate) fn confinement(&self, from: &Path, to: &Path) -> std::io::Result<Confinement> {
        let mut found = Confinement::default();
        for path in from.ancestors().take_while(|above| !to.starts_with(above)) {
            let cgroup = self.open(path)?;
            let is_set = |file: &&str| {
                cgroup
                    .read(file)
                    .is_ok_and(|text| !text.trim().is_empty() && !text.starts_with("max"))
            };
            let has_filter = !cgroup.is_legacy() && sys::has_cgroup_filter(&cgroup.dir)?;
            let binding = LIMITS
                .into_iter()
                .find(is_set)
                .or(has_filter.then_some("a device or network filter"));
            found.binding =
                found.binding.or(binding.map(|what| format!("{what} on {}", cgroup.name())));
            let max_tasks = cgroup.read("pids.max").ok().and_then(|text| text.trim().parse().ok());
            found.max_tasks = found.max_tasks.into_iter().chain(max_tasks).min();
        }
        Ok(found)
    }
}
