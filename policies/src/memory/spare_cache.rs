//! Reclaiming offline work's page cache before free memory runs out.
//!
//! Page cache counts as available, but a service that allocates faster than the kernel's background
//! reclaim has to reclaim for itself, and waits meanwhile. So part of the reserve is kept free, as
//! far as offline work has cache that it can do without.

use std::time::Duration;

use crate::units::Bytes;

/// The share of the reserve that is kept free. Reclaim begins once a quarter of that is missing.
const FREE_SHARE: f64 = 0.5;
/// The cache that is left alone, since it is likely to hold programs and small files.
const KEPT: Bytes = Bytes::mib(32);
/// Reclaim takes at most one part in this many of a core. The kernel does the rest.
const DUTY: u32 = 10;
/// The time until the next try, if there was nothing to reclaim.
const REST_AFTER_NOTHING: Duration = Duration::from_secs(5);

/// Returns how much cache to reclaim, if any.
pub fn wanted(free: Bytes, reserve: Bytes) -> Option<Bytes> {
    let target = reserve.times(FREE_SHARE);
    (free < target.times(0.75)).then_some(target - free)
}

/// Returns the part of a cgroup's `cached` files that it can do without. `in_use` is the part that
/// is mapped, or has yet to be written.
pub fn spare(cached: Bytes, in_use: Bytes) -> Bytes {
    cached - in_use - KEPT
}

/// Returns the time until the next try, after one that freed this much and took this long.
pub fn rest_after(freed: Bytes, took: Duration) -> Duration {
    if freed == Bytes::ZERO { REST_AFTER_NOTHING } else { took * (DUTY - 1) }
}
