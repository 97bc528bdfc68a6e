//! Noticing that the kernel's reclaim is failing, whatever memory seems to be available.
//!
//! Page cache can be pinned in ways that no counter shows, as by a pipe or a device. The kernel
//! then scans it over and over and frees next to nothing, and a node can hang so for minutes before
//! the OOM killer runs. Only kswapd's figures are used, since newer kernels count reclaim at a
//! cgroup's own limit among the others.

use crate::units::Bytes;

/// Reclaim that frees less than this share of what it scans is failing. The kernel's own
/// `vmpressure` calls the same share critical.
const LEAST_YIELD: f64 = 0.05;
/// The share of the page cache that must be scanned before reclaim counts as failing. A shorter
/// scan may only have met a run of pages that are dirty or in use.
const SHARE_OF_CACHE: f64 = 0.5;
const LEAST_SCAN: Bytes = Bytes::mib(64);

/// The node's running totals for reclaim.
#[derive(Clone, Copy, Debug)]
pub struct Totals {
    pub scanned: Bytes,
    pub freed: Bytes,
    /// How often an allocation has had to wait for reclaim.
    pub allocation_stalls: u64,
}

#[derive(Debug, Default)]
pub struct State {
    /// The totals when the present run of fruitless scanning began, and the latest ones.
    run: Option<(Totals, Totals)>,
}

impl State {
    /// Call while no memory is free. Returns whether reclaim is failing, and allocations wait for it.
    pub fn step(&mut self, totals: Totals, cache: Bytes) -> bool {
        let is_fruitless_since = |then: &Totals| {
            totals.freed - then.freed < (totals.scanned - then.scanned).times(LEAST_YIELD)
        };
        let run = self.run.filter(|(_, latest)| is_fruitless_since(latest));
        let start = run.map_or(totals, |(start, _)| start);
        self.run = Some((start, totals));
        totals.allocation_stalls > start.allocation_stalls
            && totals.scanned - start.scanned >= cache.times(SHARE_OF_CACHE).max(LEAST_SCAN)
    }
}
