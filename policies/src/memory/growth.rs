//! Who has been growing, and whether that is the cause of a shortage.
//!
//! A runaway shows within a second and a slow leak only over minutes, so sizes are remembered from
//! about one, ten and a hundred seconds ago. The shortest of those windows in which memory use has
//! risen decides. Where no earlier size is known, nobody is blamed.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::snapshot::{Sample, Snapshot};
use crate::units::{Bytes, CgroupId, Moment};

/// Each window is between one and two of these long.
const WINDOWS: [Duration; 3] = [Duration::ZERO, Duration::from_secs(10), Duration::from_secs(100)];
/// Less than this is no filling of a tmpfs.
const LEAST_SHARED_GROWTH: Bytes = Bytes::mib(1);
/// A suspect has spent this many seconds in the kernel, and twice as many as any other workload.
const LEAST_KERNEL_SECONDS: f64 = 0.02;

/// One workload's figures.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    /// Its unreclaimable memory, with what has been swapped out.
    pub footprint: Bytes,
    pub shared: Bytes,
}

#[derive(Debug)]
struct Baseline {
    at: Moment,
    /// The node's unreclaimable memory.
    pinned: Bytes,
    /// `None` for a workload that could not be read.
    sizes: FxHashMap<CgroupId, Option<(Size, f64)>>,
}

impl Baseline {
    /// A workload that is not listed was born later, and has grown from nothing.
    fn of(&self, id: CgroupId) -> Option<(Size, f64)> {
        self.sizes.get(&id).copied().unwrap_or(Some(Default::default()))
    }
}

/// For each window, the baseline at which it begins and the one that will take its place.
#[derive(Clone, Debug, Default)]
pub struct History(Option<[[Arc<Baseline>; 2]; WINDOWS.len()]>);

/// A workload as it is now.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub id: CgroupId,
    pub size: Size,
    /// It is held, or has just charged memory.
    pub is_active: bool,
}

impl History {
    pub fn note(&mut self, snapshot: &Snapshot, pinned: Bytes) {
        let figures = |sample: &Sample| {
            let usage = sample.memory?;
            let footprint = usage.total() + sample.swap_bytes.unwrap_or_default();
            let kernel_seconds = sample.cpu.map_or(0.0, |cpu| cpu.kernel_seconds);
            Some((Size { footprint, shared: usage.shared_bytes }, kernel_seconds))
        };
        let sizes = snapshot.workloads.iter().map(|it| (it.workload.id, figures(it))).collect();
        let latest = Arc::new(Baseline { at: snapshot.at, pinned, sizes });
        let windows =
            self.0.get_or_insert_with(|| WINDOWS.map(|_| [(); 2].map(|()| latest.clone())));
        for ([start, next], length) in windows.iter_mut().zip(WINDOWS) {
            if snapshot.at.since(next.at) >= length {
                *start = std::mem::replace(next, latest.clone());
            }
        }
    }

    fn starts(&self) -> impl Iterator<Item = &Baseline> {
        self.0.iter().flatten().map(|[start, _]| &**start)
    }

    /// The offline workloads that are the cause: offline work accounts for most of the rise in the
    /// node's `pinned` memory, and these are the fastest of those that still grow. `least` is the
    /// smallest rise that is not noise.
    pub fn culprits(&self, offline: &[Reading], pinned: Bytes, least: Bytes) -> Vec<CgroupId> {
        for start in self.starts() {
            let growth = |it: &Reading| growth(start, it);
            let (theirs, rise) = (offline.iter().map(growth).sum::<Bytes>(), pinned - start.pinned);
            if theirs.max(rise) < least {
                continue;
            }
            let active = || offline.iter().filter(|it| it.is_active && theirs + theirs >= rise);
            let enough = active().map(growth).max().unwrap_or_default().max(least).times(0.5);
            return active().filter(|it| growth(it) >= enough).map(|it| it.id).collect();
        }
        Vec::new()
    }

    /// Whether it still grows, and has grown by `least` within the last ten or twenty seconds.
    pub fn is_growing(&self, reading: &Reading, least: Bytes) -> bool {
        reading.is_active && self.starts().take(2).any(|start| growth(start, reading) >= least)
    }

    /// Whether its shared memory has just grown, or may have.
    pub fn is_filling_shared(&self, reading: &Reading) -> bool {
        let earlier = self.starts().next().and_then(|start| start.of(reading.id));
        reading.is_active
            && earlier
                .is_none_or(|(size, _)| reading.size.shared >= size.shared + LEAST_SHARED_GROWTH)
    }

    /// The likeliest taker of memory that no cgroup is charged for. The kernel allocates that on
    /// the taker's time, so it is the workload that has lately been far busier in the kernel than
    /// any other. `kernel_seconds` are the running totals now.
    pub fn suspect(&self, kernel_seconds: &[(CgroupId, f64)]) -> Option<CgroupId> {
        let start = self.starts().next()?;
        let lately = |(id, total): &(CgroupId, f64)| Some((*id, total - start.of(*id)?.1));
        let mut ranked: Vec<_> = kernel_seconds.iter().filter_map(lately).collect();
        ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        let (&(id, most), next) = (ranked.first()?, ranked.get(1).map_or(0.0, |(_, time)| *time));
        (most >= LEAST_KERNEL_SECONDS && most >= 2.0 * next).then_some(id)
    }
}

fn growth(start: &Baseline, reading: &Reading) -> Bytes {
    start.of(reading.id).map_or(Bytes::ZERO, |(size, _)| reading.size.footprint - size.footprint)
}
