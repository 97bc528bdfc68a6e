//! Two snapshots side by side, from which the slower rules take their rates.

use std::sync::LazyLock;

use rustc_hash::FxHashMap;

use crate::snapshot::{Device, Sample, Signals, Snapshot, Transfers, Waits, Workload};
use crate::units::{CgroupId, Moment, Name, Percent};

/// The sample that stands for a job before it started: every running total is zero.
static UNBORN: LazyLock<Sample> = LazyLock::new(|| Sample {
    workload: Workload { id: CgroupId(0), name: Name::new(""), offline: None },
    populated: false,
    memory: Some(Default::default()),
    swap_bytes: None,
    cache: Some(Default::default()),
    cpu: Some(Default::default()),
    limit_hits: Some(0),
    signals: Signals {
        wait_caused_seconds: Some(0.0),
        disks: Some(Vec::new()),
        network_bytes: Some(Default::default()),
        ..Signals::default()
    },
});

pub struct Interval<'a> {
    pub before: &'a Snapshot,
    pub after: &'a Snapshot,
    pub seconds: f64,
    /// The workloads that are in both snapshots, and the offline ones that started in between.
    pub pairs: Vec<Pair<'a>>,
}

#[derive(Clone, Copy)]
pub struct Pair<'a> {
    pub before: &'a Sample,
    pub after: &'a Sample,
    seconds: f64,
}

impl<'a> Interval<'a> {
    /// Pairs up the workloads of two snapshots. Returns `None` if no time has passed between them.
    pub fn between(before: &'a Snapshot, after: &'a Snapshot) -> Option<Self> {
        let seconds = after.at.since(before.at).as_secs_f64();
        let earlier: FxHashMap<_, _> =
            before.workloads.iter().map(|sample| (sample.workload.id, sample)).collect();
        let pair = |after: &'a Sample| {
            let is_born = after.workload.offline.is_some() && !earlier.is_empty();
            let before = earlier.get(&after.workload.id).copied().or(is_born.then(|| &*UNBORN))?;
            Some(Pair { before, after, seconds })
        };
        let pairs = after.workloads.iter().filter_map(pair).collect();
        (seconds > 0.0).then_some(Self { before, after, seconds, pairs })
    }

    pub fn now(&self) -> Moment {
        self.after.at
    }

    pub fn online(&self) -> impl Iterator<Item = &Pair<'a>> {
        self.pairs.iter().filter(|pair| pair.after.workload.offline.is_none())
    }

    /// Returns the online workloads that [matter](Snapshot::is_service).
    pub fn services(&self) -> impl Iterator<Item = &Pair<'a>> {
        self.pairs.iter().filter(|pair| self.after.is_service(&pair.after.workload))
    }

    /// Returns the offline workloads that still have processes.
    pub fn offline(&self) -> impl Iterator<Item = &Pair<'a>> {
        self.pairs.iter().filter(|it| it.after.workload.offline.is_some() && it.after.populated)
    }

    /// The cores that the whole node kept busy.
    pub fn busy_cores(&self) -> Option<f64> {
        Some((self.after.cpu?.busy_seconds - self.before.cpu?.busy_seconds).max(0.0) / self.seconds)
    }

    /// The share of the time for which a block device had requests, and what it completed.
    pub fn device(&self, number: &str) -> Option<(Percent, Transfers)> {
        let unused = Device { busy_seconds: 0.0, transfers: Transfers::NONE };
        let before = self.before.devices.get(number).unwrap_or(&unused);
        let after = self.after.devices.get(number)?;
        let busy = Percent::ratio(after.busy_seconds - before.busy_seconds, self.seconds);
        Some((busy, after.transfers.since(before.transfers)))
    }
}

impl Pair<'_> {
    /// Whether the workload had no processes at the start of the interval.
    pub fn is_newborn(&self) -> bool {
        !self.before.populated
    }

    /// How much a running total rose in each second.
    pub fn rate(&self, total: impl Fn(&Sample) -> Option<f64>) -> Option<f64> {
        Some((total(self.after)? - total(self.before)?).max(0.0) / self.seconds)
    }

    pub fn cores_used(&self) -> Option<f64> {
        self.rate(|it| Some(it.cpu?.used_seconds))
    }

    /// The run-queue waits that ended in the interval, if the workload is online and has ever had any.
    pub fn waits(&self) -> Option<Waits> {
        let (now, none) = (self.after.signals.waits.as_deref()?, Waits::default());
        let then = self.before.signals.waits.as_deref().unwrap_or(&none);
        Some(Waits {
            all: now.all.since(&then.all),
            behind_offline: now.behind_offline.since(&then.behind_offline),
        })
    }

    /// Whether a CPU quota held the workload back, in which case its waiting says nothing about the node.
    pub fn hit_cpu_limit(&self) -> bool {
        self.rate(|it| Some(it.cpu?.throttled_periods as f64)) > Some(0.0)
    }

    pub fn hit_memory_limit(&self) -> bool {
        self.before.limit_hits != self.after.limit_hits
    }
}
