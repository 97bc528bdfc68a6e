//! Lowering `memory.high` without stalling the host.
//!
//! A write to that file reclaims memory until the cgroup is under the new limit. Meanwhile a process that
//! removes the cgroup waits with the kernel's cgroup lock held, which blocks every other cgroup operation
//! on the host. So the limit is lowered in steps, each of which reclaims only clean page cache.

use std::time::Duration;

use levee_policies::units::Bytes;

use crate::cgroup::{Cgroup, keyed};

/// The most that one step reclaims. The kernel frees this much clean cache in a few tens of milliseconds.
const STEP: Bytes = Bytes::mib(32);
/// If a step reclaims less than this, the next step waits for a tick instead of following at once.
const LEAST_STEP: Bytes = Bytes::mib(4);
/// The time after which a write of a memory limit is interrupted. The limit stays in force, and the
/// workload does the rest of the reclaim.
pub const LONGEST_WRITE: Duration = Duration::from_millis(50);

/// Returns the next limit on the way to `target`, and whether another step can follow at once.
pub fn next_step(cgroup: &Cgroup, target: Bytes) -> (Bytes, bool) {
    let (Some(charged), Ok(stat)) = (cgroup.charged(), cgroup.read("memory.stat")) else {
        return (target, false);
    };
    let sum = |keys: [&str; 2]| Bytes(keys.into_iter().filter_map(|key| keyed(&stat, key)).sum());
    let clean = sum(["active_file", "inactive_file"]) - sum(["file_dirty", "file_writeback"]);
    // The kernel rounds down to a page, and the value must read back the same.
    let step = Bytes((charged - clean.min(STEP)).0.next_multiple_of(procfs::page_size()));
    if step <= target { (target, false) } else { (step, clean >= LEAST_STEP) }
}
