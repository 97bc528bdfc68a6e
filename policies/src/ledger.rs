//! The ledger of evictions: who is dying, and how much memory is on its way back.
//!
//! A victim takes time to exit. Until it has, or until a deadline, what it still holds counts as
//! returned; otherwise one shortage would claim victim after victim. A victim that has only been
//! asked to leave counts for nothing, and the memory rules may still kill it. One whose platform
//! is being asked counts as dying if the matter is urgent, and otherwise as leaving.

use std::collections::{BTreeMap, VecDeque};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::decision::Eviction;
use crate::settings::Mode;
use crate::snapshot::Candidate;
use crate::units::{Bytes, CgroupId, Moment, Name};

/// The kernel uncharges pages just before it frees them, so a fall in a victim's usage is
/// believed only once it is this old.
const SETTLE: Duration = Duration::from_millis(20);
/// A victim whose usage rises by this much, beyond the error in its counters, has been started
/// again in the same cgroup.
const REVIVAL: Bytes = Bytes::mib(16);

/// A job is "evicted often" after this many evictions within `LATELY`.
const OFTEN: usize = 2;
const LATELY: Duration = Duration::from_secs(3600);
const MAX_HISTORY: usize = 256;
/// A whole tier may be leaving at once, and looking at each must not slow every pass.
const LOOK_AT_LEAVERS: Duration = Duration::from_millis(250);

/// After a platform's refusal, others are preferred for this long.
const REFUSAL: Duration = Duration::from_secs(30);

/// Which jobs have been evicted lately, other than for their own growth.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct History(VecDeque<(Name, Moment)>);

impl History {
    pub fn note(&mut self, job: &Name, now: Moment) {
        if self.0.len() == MAX_HISTORY {
            self.0.pop_front();
        }
        self.0.push_back((job.clone(), now));
    }

    pub fn evicted_often(&self, job: &Name, now: Moment) -> bool {
        self.0.iter().filter(|(it, at)| it == job && now.since(*at) < LATELY).count() >= OFTEN
    }
}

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
    /// Its grace is over, and it must now be killed.
    Overdue,
}

/// What entering a victim led to.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Admission {
    New,
    /// It had been asked to leave, and must now be killed.
    Hastened,
}

/// Memory that the rules should count as available although it is not.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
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
    Asking { urgent: bool },
    Leaving(Duration),
    Dying,
    Stuck,
}

#[derive(Debug)]
struct Entry {
    stage: Stage,
    since: Moment,
    looked: Moment,
    counted: Bytes,
    settling: Option<(Bytes, Moment)>,
    lowest: Option<Bytes>,
    may_strand: bool,
}

#[derive(Debug, Default)]
pub struct Ledger {
    entries: BTreeMap<CgroupId, Entry>,
    refusals: BTreeMap<CgroupId, Moment>,
    pub history: History,
    /// How far off a reading of a victim's usage may be.
    pub stat_error: Bytes,
}

impl Ledger {
    /// Enters a victim. Returns `None`, and changes nothing, if it has been dealt with already.
    pub fn admit(&mut self, eviction: &Eviction, now: Moment) -> Option<Admission> {
        let Eviction { victim, mode, grace, .. } = eviction;
        let stage = match mode {
            Mode::Enforce if grace.is_zero() => Stage::Dying,
            Mode::Enforce => Stage::Leaving(*grace),
            Mode::Off | Mode::Observe => Stage::Imagined,
        };
        let was_leaving = self.entries.get(&victim.workload.id).is_some_and(Entry::is_leaving);
        if self.excludes(victim.workload.id, *mode) || (was_leaving && stage != Stage::Dying) {
            return None;
        }
        self.entries.insert(victim.workload.id, Entry::new(victim, stage, now));
        if was_leaving {
            return Some(Admission::Hastened);
        }
        if !eviction.is_for_own_growth() {
            self.history.note(victim.workload.job(), now);
        }
        Some(Admission::New)
    }

    /// Enters a victim whose platform is to be asked, until [`Self::end_asking`]. Returns false,
    /// and changes nothing, if it has been asked already or is past asking.
    pub fn ask(&mut self, eviction: &Eviction, now: Moment) -> bool {
        let (victim, urgent) = (&eviction.victim, eviction.is_urgent());
        let is_due = match self.stage(victim.workload.id) {
            None | Some(Stage::Imagined) => true,
            Some(Stage::Asking { urgent: was }) => urgent && !was,
            Some(Stage::Leaving(_) | Stage::Dying | Stage::Stuck) => false,
        };
        if is_due {
            let entry = Entry::new(victim, Stage::Asking { urgent }, now);
            self.entries.insert(victim.workload.id, entry);
        }
        is_due
    }

    pub fn end_asking(&mut self, id: CgroupId) {
        if matches!(self.stage(id), Some(Stage::Asking { .. })) {
            self.entries.remove(&id);
        }
    }

    pub fn note_refusal(&mut self, id: CgroupId, now: Moment) {
        self.refusals.insert(id, now);
    }

    /// Those whose platform has refused lately.
    pub fn refused(&self) -> Vec<CgroupId> {
        self.refusals.keys().copied().collect()
    }

    pub fn is_refused(&self, id: CgroupId) -> bool {
        self.refusals.contains_key(&id)
    }

    fn stage(&self, id: CgroupId) -> Option<Stage> {
        self.entries.get(&id).map(|entry| entry.stage)
    }

    /// Whether a memory rule in `mode` has no reason to consider the workload again. One that is
    /// leaving, or would be were its rule enforced, stays within reach of the rules that enforce.
    pub fn excludes(&self, id: CgroupId, mode: Mode) -> bool {
        self.is_doomed(id) || (self.entries.contains_key(&id) && mode != Mode::Enforce)
    }

    /// It has been killed, or is about to be, and so stays held.
    pub fn is_doomed(&self, id: CgroupId) -> bool {
        self.was_killed(id) || self.stage(id) == Some(Stage::Asking { urgent: true })
    }

    /// It would have been evicted, were its rule enforced.
    pub fn is_imagined(&self, id: CgroupId) -> bool {
        self.stage(id) == Some(Stage::Imagined)
    }

    pub fn was_killed(&self, id: CgroupId) -> bool {
        self.entries.get(&id).is_some_and(Entry::is_killed)
    }

    /// The real victims that have yet to go.
    pub fn victims(&self) -> Vec<CgroupId> {
        self.those(|stage| stage != Stage::Imagined)
    }

    /// Those of them that have been killed, and are not stuck.
    pub fn dying(&self) -> Vec<CgroupId> {
        self.those(|stage| stage == Stage::Dying)
    }

    fn those(&self, picks: impl Fn(Stage) -> bool) -> Vec<CgroupId> {
        self.entries.iter().filter(|(_, entry)| picks(entry.stage)).map(|(id, _)| *id).collect()
    }

    /// Takes back these victims' deadlines. They are then only followed, like would-be ones.
    pub fn reprieve(&mut self, picks: impl Fn(CgroupId) -> bool) {
        let leaving = self.entries.iter_mut().filter(|(id, it)| it.is_leaving() && picks(**id));
        leaving.for_each(|(_, entry)| entry.stage = Stage::Imagined);
    }

    /// Brings each entry up to date, and returns what has changed.
    pub fn step(
        &mut self,
        mut look: impl FnMut(CgroupId) -> Sighting,
        deadline: Duration,
        now: Moment,
    ) -> Vec<(CgroupId, Fate)> {
        self.refusals.retain(|_, at| now.since(*at) < REFUSAL);
        let mut fates = Vec::new();
        self.entries.retain(|&id, entry| {
            let is_slow = entry.is_leaving() || entry.stage == Stage::Asking { urgent: false };
            if is_slow && now.since(entry.looked) < LOOK_AT_LEAVERS {
                return true;
            }
            entry.looked = now;
            let fate = entry.step(look(id), deadline, REVIVAL + self.stat_error, now);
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
                Stage::Dying | Stage::Asking { urgent: true } => {
                    pending.returning = pending.returning + entry.counted;
                    pending.dying += 1;
                }
                Stage::Asking { urgent: false } | Stage::Leaving(_) | Stage::Stuck => {}
            }
        }
        pending
    }

    pub fn stuck(&self) -> usize {
        self.entries.values().filter(|entry| entry.stage == Stage::Stuck).count()
    }
}

impl Entry {
    fn new(victim: &Candidate, stage: Stage, now: Moment) -> Self {
        let counted = victim.relief().unwrap_or_default();
        let may_strand = victim.usage.is_some_and(|usage| usage.shared_bytes > usage.private_bytes);
        Self { stage, since: now, looked: now, counted, settling: None, lowest: None, may_strand }
    }

    fn is_leaving(&self) -> bool {
        matches!(self.stage, Stage::Leaving(_))
    }

    fn is_killed(&self) -> bool {
        matches!(self.stage, Stage::Dying | Stage::Stuck)
    }

    fn step(
        &mut self,
        sighting: Sighting,
        deadline: Duration,
        revival: Bytes,
        now: Moment,
    ) -> Option<Fate> {
        let Sighting::Populated(usage) = sighting else {
            return Some(Fate::Gone { may_strand: self.may_strand });
        };
        if !self.is_killed() {
            self.counted = usage.unwrap_or(self.counted);
            let Stage::Leaving(grace) = self.stage else { return None };
            return (now.since(self.since) >= grace).then(|| {
                (self.stage, self.since) = (Stage::Dying, now);
                Fate::Overdue
            });
        }
        if let Some(usage) = usage {
            let lowest = self.lowest.map_or(usage, |lowest| lowest.min(usage));
            if usage > lowest + revival {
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
