//! Lowering `memory.high` without stalling the host.
//!
//! The writer of that file reclaims until the cgroup is under the new limit. Meanwhile whoever
//! removes the cgroup waits with the kernel's cgroup lock held, and so does every other cgroup
//! operation on the host. So the limit comes down in steps, over clean cache alone.

use std::time::Duration;

use levee_policies::units::Bytes;

use crate::cgroup::{Cgroup, keyed};

/// The kernel reclaims this much clean cache in a few tens of milliseconds.
const STEP: Bytes = Bytes::mib(32);
/// A step that has reclaimed less than this is not worth hurrying after.
const LEAST_STEP: Bytes = Bytes::mib(4);
/// After this a write is interrupted. The limit stays, and the workload does the rest of the reclaim.
pub const LONGEST_WRITE: Duration = Duration::from_millis(50);

/// The next value on the way to `target`, and whether another step can follow at once.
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
