//! Who has been growing, and whether that is the cause of a shortage.
//!
//! A runaway shows within a second and a slow leak only over minutes, so sizes are remembered from
//! about one, ten and a hundred seconds ago. The shortest of those windows in which memory use has
//! risen decides. Where no earlier size is known, nobody is blamed.

use std::sync::Arc;
use std::time::Duration;

use rustc_hash::FxHashMap;

use crate::decision::Grower;
use crate::snapshot::{Sample, Snapshot, Workload};
use crate::units::{Bytes, CgroupId, Moment};

/// The windows over which growth is measured. Each spans between one and two times its length here.
const WINDOWS: [Duration; 3] = [Duration::ZERO, Duration::from_secs(10), Duration::from_secs(100)];
/// The least growth in shared memory that counts as filling a tmpfs.
const LEAST_SHARED_GROWTH: Bytes = Bytes::mib(1);
/// A suspect must have spent this many seconds in the kernel, and twice as many as any other workload.
const LEAST_KERNEL_SECONDS: f64 = 0.02;

/// How much memory has grown in each window.
pub type Growth = [Bytes; WINDOWS.len()];

/// One workload's memory, as it is compared over time.
#[derive(Clone, Copy, Debug, Default)]
pub struct Size {
    /// The workload's unreclaimable memory, including what has been swapped out.
    pub footprint: Bytes,
    pub shared: Bytes,
}

impl Size {
    fn of(sample: &Sample) -> Option<Self> {
        let usage = sample.memory?;
        let footprint = usage.total() + sample.swap_bytes.unwrap_or_default();
        Some(Self { footprint, shared: usage.shared_bytes })
    }
}

#[derive(Debug)]
struct Baseline {
    at: Moment,
    /// The node's unreclaimable memory.
    pinned: Bytes,
    /// Each workload's size and seconds in the kernel, or `None` for one that could not be read.
    sizes: FxHashMap<CgroupId, Option<(Size, f64)>>,
}

impl Baseline {
    /// Returns a workload's size and seconds in the kernel. One that is not listed started later,
    /// so both are zero.
    fn of(&self, id: CgroupId) -> Option<(Size, f64)> {
        self.sizes.get(&id).copied().unwrap_or(Some(Default::default()))
    }
}

/// The earlier sizes of the workloads. For each window it holds the baseline at which the window
/// begins, and the one that will take its place.
#[derive(Clone, Debug, Default)]
pub struct History(Option<[[Arc<Baseline>; 2]; WINDOWS.len()]>);

/// A workload as it is now.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub id: CgroupId,
    pub size: Size,
    /// Whether the workload is held, or has just charged memory.
    pub is_active: bool,
}

impl History {
    pub fn note(&mut self, snapshot: &Snapshot, pinned: Bytes) {
        let figures = |sample: &Sample| {
            Some((Size::of(sample)?, sample.cpu.map_or(0.0, |cpu| cpu.kernel_seconds)))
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

    /// Whether any snapshot has been noted.
    pub fn has_begun(&self) -> bool {
        self.0.is_some()
    }

    fn starts(&self) -> impl Iterator<Item = &Baseline> {
        self.0.iter().flatten().map(|[start, _]| &**start)
    }

    /// Returns the offline workloads that caused a shortage. If offline work accounts for most of
    /// the rise in the node's `pinned` memory, they are the fastest of those that still grow.
    /// `least` is the smallest rise that is not noise.
    pub fn culprits(&self, offline: &[Reading], pinned: Bytes, least: Bytes) -> Vec<CgroupId> {
        self.culprits_among(offline, Growth::default(), pinned, least)
    }

    /// Returns the [`culprits`](Self::culprits) among some of the offline workloads. The others have
    /// grown by `unlisted`.
    pub fn culprits_among(
        &self,
        offline: &[Reading],
        unlisted: Growth,
        pinned: Bytes,
        least: Bytes,
    ) -> Vec<CgroupId> {
        for (start, unlisted) in self.starts().zip(unlisted) {
            let growth = |it: &Reading| growth(start, it);
            let theirs = offline.iter().map(growth).sum::<Bytes>() + unlisted;
            let rise = pinned - start.pinned;
            if theirs.max(rise) < least {
                continue;
            }
            let active = || offline.iter().filter(|it| it.is_active && theirs + theirs >= rise);
            let enough = active().map(growth).max().unwrap_or_default().max(least).times(0.5);
            return active().filter(|it| growth(it) >= enough).map(|it| it.id).collect();
        }
        Vec::new()
    }

    pub(crate) fn growth_of(&self, sample: &Sample) -> Growth {
        let (Some(windows), Some(size)) = (&self.0, Size::of(sample)) else {
            return Growth::default();
        };
        let reading = Reading { id: sample.workload.id, size, is_active: false };
        windows.each_ref().map(|[start, _]| growth(start, &reading))
    }

    /// Whether a workload still grows, and has grown by `least` within the last ten or twenty seconds.
    pub fn is_growing(&self, reading: &Reading, least: Bytes) -> bool {
        reading.is_active && self.recent_growth(reading) >= least
    }

    /// How much a workload has grown within the last ten or twenty seconds.
    pub fn recent_growth(&self, reading: &Reading) -> Bytes {
        self.starts().take(2).map(|start| growth(start, reading)).max().unwrap_or_default()
    }

    /// Returns the workload that has grown most in the shortest window in which any has grown by
    /// `least`, with all that it has grown since it began to. `footprints` are the sizes now.
    pub fn top_grower(
        &self,
        footprints: &[(Workload, Bytes)],
        least: Bytes,
        now: Moment,
    ) -> Option<Grower> {
        let grown = |start: &Baseline, (workload, footprint): &(Workload, Bytes)| {
            start.of(workload.id).map_or(Bytes::ZERO, |(size, _)| *footprint - size.footprint)
        };
        let top = self.starts().find_map(|start| {
            let top = footprints.iter().max_by_key(|workload| grown(start, workload))?;
            (grown(start, top) >= least).then_some(top)
        })?;
        let most = self.starts().map(|start| grown(start, top)).max()?;
        let start = self.starts().find(|start| grown(start, top) >= most.times(0.9))?;
        let (name, within_seconds) = (top.0.name.clone(), now.since(start.at).as_secs_f64());
        Some(Grower { name, grown_bytes: grown(start, top), within_seconds })
    }

    /// Whether a workload's shared memory has just grown, or may have.
    pub fn is_filling_shared(&self, reading: &Reading) -> bool {
        let earlier = self.starts().next().and_then(|start| start.of(reading.id));
        reading.is_active
            && earlier
                .is_none_or(|(size, _)| reading.size.shared >= size.shared + LEAST_SHARED_GROWTH)
    }

    /// Returns the workload that is likeliest to be allocating memory that no cgroup is charged for. The
    /// kernel allocates such memory on the caller's CPU time, so this is the workload that has lately been
    /// far busier in the kernel than any other. `kernel_seconds` are the running totals now.
    pub fn suspect(&self, kernel_seconds: &[(CgroupId, f64)]) -> Option<CgroupId> {
        let ranked = self.busiest_in_kernel(kernel_seconds);
        let (&(id, most), next) = (ranked.first()?, ranked.get(1).map_or(0.0, |(_, time)| *time));
        (most >= LEAST_KERNEL_SECONDS && most >= 2.0 * next).then_some(id)
    }

    /// Returns the seconds that these workloads have lately spent in the kernel, the highest first.
    /// Those that have spent none are left out.
    pub(crate) fn busiest_in_kernel(&self, totals: &[(CgroupId, f64)]) -> Vec<(CgroupId, f64)> {
        let Some(start) = self.starts().next() else { return Vec::new() };
        let lately = |(id, total): &(CgroupId, f64)| Some((*id, total - start.of(*id)?.1));
        let mut ranked: Vec<_> = totals.iter().filter_map(lately).filter(|it| it.1 > 0.0).collect();
        ranked.sort_by(|(_, a), (_, b)| b.total_cmp(a));
        ranked
    }
}

fn growth(start: &Baseline, reading: &Reading) -> Bytes {
    start.of(reading.id).map_or(Bytes::ZERO, |(size, _)| reading.size.footprint - size.footprint)
}
