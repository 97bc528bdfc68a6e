//! What killing a workload gives back, which is not always what its cgroup is charged for.
//!
//! Shared memory returns only if nothing names it, swap returns RAM only if it is compressed in
//! RAM, and protected cache returns although other cache counts for nothing. Amounts are bytes.

use std::time::Duration;

use crate::snapshot::Usage;
use crate::units::{Bytes, Moment};

/// After shared memory has failed to return as expected, none is counted on for this long.
const DISTRUST: Duration = Duration::from_secs(60);
/// How long shared memory may take to return. The kernel unmounts a private tmpfs, and frees an IPC
/// namespace, a little after its last process has exited.
pub const LINGERING: Duration = Duration::from_secs(1);
/// The same for a victim whose platform has to tear it down, as the kubelet unmounts a pod's volumes.
const LINGERING_ON_A_PLATFORM: Duration = Duration::from_secs(30);

/// Returns how long a victim's shared memory is still counted on after its processes have exited.
/// Levee waits for a platform only while half of the reserve is left.
pub fn lingering(has_platform: bool, available: Bytes, reserve: Bytes) -> Duration {
    if has_platform && available >= reserve.times(0.5) {
        LINGERING_ON_A_PLATFORM
    } else {
        LINGERING
    }
}

/// What a look at a workload's open files, mappings and mounts has found.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct SharedMemory {
    /// All the shared memory that the workload was charged for when it was inspected.
    pub charged: Bytes,
    /// The part of `charged` that is freed when the workload's processes exit.
    pub returning: Bytes,
    /// The size of the workload's shared anonymous mappings, touched or not.
    pub committed: Bytes,
}

/// The host's swap.
#[derive(Clone, Copy, Debug, Default)]
pub struct Swap {
    pub used: Bytes,
    pub free: Bytes,
    /// The RAM that zram devices take to store their part of `used`.
    pub zram: Bytes,
}

impl Swap {
    /// The RAM behind a workload's swapped pages. The kernel says neither which device has them nor
    /// how well they compress, so the host's average stands for both.
    pub fn ram_behind(self, swapped: Bytes) -> Bytes {
        self.zram.times((swapped.0 as f64 / self.used.0.max(1) as f64).min(1.0))
    }
}

/// What is known of a workload beside its cgroup's counters.
#[derive(Clone, Copy, Debug, Default)]
pub struct Holdings {
    pub shared: Option<SharedMemory>,
    pub zram: Bytes,
    pub protected_cache: Bytes,
}

/// Keeps track of whether shared memory has returned as expected.
#[derive(Debug, Default)]
pub struct Trust {
    last_shortfall_at: Option<Moment>,
}

impl Trust {
    /// Returns `usage` with all the memory that a kill would free counted as private.
    pub fn correct(&self, usage: Usage, holdings: Holdings, now: Moment) -> Usage {
        let (returning, mapped) = match holdings.shared {
            _ if self.last_shortfall_at.is_some_and(|at| now.since(at) < DISTRUST) => {
                (Bytes::ZERO, Bytes::ZERO)
            }
            // Shared memory taken since the inspection is assumed to return in the same proportion.
            Some(seen) if seen.charged > Bytes::ZERO => {
                let growth = (usage.shared_bytes.0 as f64 / seen.charged.0 as f64).max(1.0);
                (seen.returning.times(growth).min(usage.shared_bytes), Bytes::ZERO)
            }
            _ => (Bytes::ZERO, usage.shared_mapped_bytes),
        };
        let outside = holdings.zram + holdings.protected_cache;
        Usage {
            private_bytes: usage.private_bytes + returning + outside,
            shared_bytes: usage.shared_bytes - returning,
            shared_mapped_bytes: mapped,
        }
    }

    /// Takes note of what a victim has `left` behind, and returns whether that is more than was
    /// expected. `noise` is the least amount that can be told from none.
    pub fn check(&mut self, victim: Usage, left: Bytes, noise: Bytes, now: Moment) -> bool {
        let is_surprise = left >= expected_to_stay(victim) + noise;
        if is_surprise {
            self.last_shortfall_at = Some(now);
        }
        is_surprise
    }
}

pub fn expected_to_stay(victim: Usage) -> Bytes {
    victim.shared_bytes - victim.shared_mapped_bytes
}

/// Estimates how much of its `shared` memory a victim has left behind once its cgroup has been
/// removed. It goes by how far the host's shared memory has fallen since the kill.
pub fn left_behind(shared: Bytes, host_before: Bytes, host_now: Bytes) -> Bytes {
    shared - (host_before - host_now)
}
