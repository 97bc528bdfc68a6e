//! The ledger of evictions: who is dying, and how much memory is on its way back.
//!
//! A victim takes time to exit. Until it has, or until a deadline, what it still holds counts as
//! returned; otherwise one shortage would claim victim after victim.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use crate::decision::Eviction;
use crate::settings::Mode;
use crate::units::{Bytes, CgroupId, Moment, Name};

/// The kernel uncharges pages just before it frees them, so a fall in a victim's usage is
/// believed only once it is this old.
const SETTLE: Duration = Duration::from_millis(20);
/// A victim whose usage rises by this much has been started again in the same cgroup.
const REVIVAL: Bytes = Bytes::mib(16);

/// A job is "evicted often" after this many evictions within `LATELY`.
const OFTEN: usize = 2;
const LATELY: Duration = Duration::from_secs(3600);
const MAX_HISTORY: usize = 256;

/// What has become of a victim's cgroup.
#[derive(Clone, Copy, Debug)]
pub enum Sighting {
    Empty,
    /// It has processes, and this much memory if that can be read.
    Populated(Option<Bytes>),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// `may_strand` is set if its memory was mostly shared, and so may not have come back.
    Gone { may_strand: bool },
    /// It has outlived the deadline. It stays in the ledger, but counts for nothing.
    Stuck,
}

/// Memory that the rules should count as available although it is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Pending {
    /// Held by victims that are dying.
    pub returning: Bytes,
    /// Held by workloads that would have been evicted, were the rule enforced.
    pub imagined: Bytes,
    pub dying: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Stage {
    Imagined,
    Dying,
    Stuck,
}

#[derive(Debug)]
struct Entry {
    stage: Stage,
    since: Moment,
    counted: Bytes,
    settling: Option<(Bytes, Moment)>,
    lowest: Option<Bytes>,
    may_strand: bool,
}

#[derive(Debug, Default)]
pub struct Ledger {
    entries: BTreeMap<CgroupId, Entry>,
    history: VecDeque<(Name, Moment)>,
}

impl Ledger {
    /// Enters a victim. Returns false, and changes nothing, if it has been dealt with already.
    pub fn admit(&mut self, eviction: &Eviction, now: Moment) -> bool {
        let victim = &eviction.victim;
        let stage = if eviction.mode == Mode::Enforce { Stage::Dying } else { Stage::Imagined };
        if self.excludes(victim.workload.id, eviction.mode) {
            return false;
        }
        let counted = victim.relief().unwrap_or_default();
        let may_strand = victim.usage.is_some_and(|usage| usage.shared_bytes > usage.private_bytes);
        let entry = Entry { stage, since: now, counted, settling: None, lowest: None, may_strand };
        self.entries.insert(victim.workload.id, entry);
        if self.history.len() == MAX_HISTORY {
            self.history.pop_front();
        }
        self.history.push_back((victim.workload.job().clone(), now));
        true
    }

    /// Whether a rule in `mode` has no reason to consider the workload again. A would-be victim of
    /// an observing rule stays within reach of the rules that enforce.
    pub fn excludes(&self, id: CgroupId, mode: Mode) -> bool {
        self.entries.get(&id).is_some_and(|it| it.stage != Stage::Imagined || mode != Mode::Enforce)
    }

    /// Brings each entry up to date, and returns what has changed.
    pub fn step(
        &mut self,
        mut look: impl FnMut(CgroupId) -> Sighting,
        deadline: Duration,
        now: Moment,
    ) -> Vec<(CgroupId, Fate)> {
        let mut fates = Vec::new();
        self.entries.retain(|&id, entry| {
            let fate = entry.step(look(id), deadline, now);
            fates.extend(fate.map(|fate| (id, fate)));
            !matches!(fate, Some(Fate::Gone { .. }))
        });
        fates
    }

    /// The totals of the victims for which `within` holds.
    pub fn pending(&self, within: impl Fn(CgroupId) -> bool) -> Pending {
        let mut pending = Pending::default();
        for (_, entry) in self.entries.iter().filter(|(id, _)| within(**id)) {
            match entry.stage {
                Stage::Imagined => pending.imagined = pending.imagined + entry.counted,
                Stage::Dying => {
                    pending.returning = pending.returning + entry.counted;
                    pending.dying += 1;
                }
                Stage::Stuck => {}
            }
        }
        pending
    }

    pub fn stuck(&self) -> usize {
        self.entries.values().filter(|entry| entry.stage == Stage::Stuck).count()
    }

    pub fn evicted_often(&self, job: &Name, now: Moment) -> bool {
        let recent = self.history.iter().filter(|(it, at)| it == job && now.since(*at) < LATELY);
        recent.count() >= OFTEN
    }
}

impl Entry {
    fn step(&mut self, sighting: Sighting, deadline: Duration, now: Moment) -> Option<Fate> {
        let Sighting::Populated(usage) = sighting else {
            return Some(Fate::Gone { may_strand: self.may_strand });
        };
        if self.stage == Stage::Imagined {
            self.counted = usage.unwrap_or(self.counted);
            return None;
        }
        if let Some(usage) = usage {
            let lowest = self.lowest.map_or(usage, |lowest| lowest.min(usage));
            if usage > lowest + REVIVAL {
                return Some(Fate::Gone { may_strand: false });
            }
            self.lowest = Some(lowest);
            let (sample, taken) = *self.settling.get_or_insert((usage, now));
            if now.since(taken) >= SETTLE {
                self.counted = self.counted.min(sample);
                self.settling = Some((usage, now));
            }
        }
        (self.stage == Stage::Dying && now.since(self.since) >= deadline).then(|| {
            self.stage = Stage::Stuck;
            Fate::Stuck
        })
    }
}
