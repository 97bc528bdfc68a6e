//! Choosing which CPUs make up the pool.
//!
//! The pool takes whole cores, so that offline work never runs on the SMT sibling of a CPU that was
//! left for services. It fills one cache domain before it begins the next, so that it shares at
//! most one last-level cache with them.

use std::collections::BTreeSet;

use serde::{Deserialize, Serialize};

use crate::snapshot::{Core, CpuLayout};
use crate::units::CpuList;

/// The pool gives up a cache domain that it would share, if it keeps this much of its size.
const LEAST_KEPT: f64 = 0.75;

/// Where the services that have waited were running.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(super) struct Preference {
    /// Whether the pool begins at the first CPUs. By default it begins at the last, since the first
    /// usually take most interrupts.
    pub starts_low: bool,
    /// CPUs that a service is pinned to. The pool takes them last.
    pub avoided: CpuList,
}

/// Returns the cores that offline work may have. Those leave out every dedicated CPU, and the
/// cores and NUMA nodes of the dedicated CPUs in `busy`, as far as some core remains.
pub(super) fn eligible<'a>(layout: &'a CpuLayout, busy: &CpuList) -> Vec<&'a Core> {
    let dedicated = CpuList::union(layout.dedicated.iter().map(|(_, cpus)| cpus));
    let busy_cores = layout.cores.iter().filter(|core| core.cpus.overlaps(busy));
    let busy_nodes = BTreeSet::from_iter(busy_cores.map(|core| core.numa_node));
    let mut cores = Vec::from_iter(&layout.cores);
    let mut narrow = |keeps: &dyn Fn(&Core) -> bool| {
        if cores.iter().any(|core| keeps(core)) {
            cores.retain(|core| keeps(core));
        }
    };
    narrow(&|core| !core.cpus.overlaps(busy));
    narrow(&|core| !core.cpus.overlaps(&dedicated));
    narrow(&|core| !busy_nodes.contains(&core.numa_node));
    cores
}

/// Chooses whole cores with no more than `most` CPUs in all, but always at least one core.
pub(super) fn choose(mut cores: Vec<&Core>, most: usize, preference: &Preference) -> CpuList {
    cores.sort_by_key(|core| (core.numa_node, core.cache));
    if !preference.starts_low {
        cores.reverse();
    }
    cores.sort_by_key(|core| core.cpus.overlaps(&preference.avoided));
    let mut total = 0;
    let fitting = cores.iter().take_while(|core| {
        total += core.cpus.len();
        total <= most
    });
    let mut count = fitting.count().max(1).min(cores.len());
    if let Some(first_left) = cores.get(count) {
        let in_split_domain = cores[..count].iter().rev();
        let whole = count - in_split_domain.take_while(|it| it.cache == first_left.cache).count();
        if whole as f64 >= LEAST_KEPT * count as f64 {
            count = whole;
        }
    }
    CpuList::union(cores[..count].iter().map(|core| &core.cpus))
}
