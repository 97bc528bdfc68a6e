//! Choosing the rule and the victims for one shortage of memory.

use std::sync::Arc;
use std::time::Duration;

use super::{Alerts, Evidence, Input, Shortage};
use crate::decision::{Case, Eviction, Figures, Rule};
use crate::eviction::victims::{self, Need};
use crate::jobs::Work;
use crate::settings::{Mode, VictimOrder};
use crate::snapshot::Candidate;
use crate::units::{Bytes, CgroupId};

/// The least memory that evictions aim to free. An allocator stopped exactly at the line leaves a
/// deficit of a few pages, and covering just that would kill workloads that hold next to nothing.
const LEAST_NEED: Bytes = Bytes::mib(1);
/// A job is a newcomer beside one that is this many times older, and has done as much more work.
const NEWCOMER_RATIO: f64 = 10.0;

pub struct VictimSelection<'a> {
    pub input: &'a Input<'a>,
    pub alerts: Alerts,
    pub candidates: Vec<Candidate>,
    pub evidence: Evidence,
    pub shortage: Option<Shortage>,
    /// Whether a held workload has gone far past the line.
    pub overrun: bool,
    /// Earlier victims' memory that has been counted as available.
    pub counted: Bytes,
    pub falling: Bytes,
    /// The memory that earlier victims gave back and something unknown has taken.
    pub written_off: Option<Bytes>,
    /// The culprits for whose growth another workload has been evicted already.
    pub spared: Vec<CgroupId>,
}

impl VictimSelection<'_> {
    pub fn evictions(&self) -> Vec<Eviction> {
        let (rule, chosen) = self.choose();
        if chosen.is_empty() {
            return Vec::new();
        }
        let settings = self.input.settings;
        let limit = if rule.is_extreme() { settings.extreme_kill.mode } else { Mode::Enforce };
        let (mode, case) = (settings.mode.min(limit), Arc::new(self.case(&chosen)));
        let evict = |victim: &Candidate| Eviction {
            victim: victim.clone(),
            rule,
            mode,
            grace: Duration::ZERO,
            case: case.clone(),
        };
        chosen.into_iter().map(evict).collect()
    }

    fn choose(&self) -> (Rule, Vec<&Candidate>) {
        if let Some(choice) = self.overrunner() {
            return choice;
        }
        let (rule, deficit) = match self.shortage {
            None | Some(Shortage::MemoryNotFreed) => return (Rule::Reserve, Vec::new()),
            Some(Shortage::ReclaimFails) => {
                let has_grown = |it: &Candidate| self.evidence.growers.contains(&it.workload.id);
                return (Rule::Reclaim, self.ordinary(has_grown));
            }
            Some(Shortage::Foreseen(deficit)) => (Rule::Slope, deficit),
            Some(Shortage::Reached(deficit)) => (Rule::Reserve, deficit),
        };
        let offenders = &self.evidence.repeat_offenders;
        let repeaters = self.ordinary(|it| it.culprit && offenders.contains(&it.workload.id));
        if !repeaters.is_empty() {
            return (rule, repeaters);
        }
        if let Some(written_off) = self.written_off {
            if let Some(suspect) = self.suspect() {
                return (Rule::Suspect, vec![suspect]);
            } else if deficit <= written_off {
                return (rule, self.ordinary(|it| it.culprit));
            }
        }
        let chosen = self.ordinary(|_| true);
        let is_dangerous = deficit - self.written_off.unwrap_or_default() >= self.danger();
        if chosen.is_empty() && rule == Rule::Reserve && is_dangerous && self.allows_extreme() {
            let largest = victims::extreme(&self.candidates, self.need());
            return (Rule::ExtremeKill, largest.into_iter().collect());
        }
        (rule, self.newcomers_instead_of(&chosen).unwrap_or(chosen))
    }

    /// Returns the newcomers to evict in place of a long-running job whose growth met the line,
    /// if they have more memory than it has lately taken. A job is spared so only once, since it
    /// may be leaking.
    fn newcomers_instead_of(&self, chosen: &[&Candidate]) -> Option<Vec<&Candidate>> {
        let [veteran] = chosen else { return None };
        let (id, own) = (veteran.workload.id, self.work(veteran));
        let growth = *self.evidence.culprits_growth.get(&id)?;
        if own.seconds() < NEWCOMER_RATIO || self.spared.contains(&id) {
            return None;
        }
        let priority =
            |job: &Candidate| job.workload.offline.as_ref().map(|policy| policy.priority);
        let newcomers = self.ordinary(|job| {
            let work = self.work(job);
            priority(job) == priority(veteran)
                && work.age_seconds * NEWCOMER_RATIO <= own.age_seconds
                && work.seconds() * NEWCOMER_RATIO <= own.seconds()
        });
        let relief: Bytes = newcomers.iter().filter_map(|job| job.relief()).sum();
        (relief >= growth.max(self.need().deficit)).then_some(newcomers)
    }

    fn ranks_by_work(&self) -> bool {
        self.input.settings.victim_order == VictimOrder::LeastWork && !self.evidence.work.is_empty()
    }

    fn work(&self, candidate: &Candidate) -> Work {
        let work = self.evidence.work.get(&candidate.workload.id);
        work.copied().filter(|_| self.ranks_by_work()).unwrap_or_default()
    }

    fn overrunner(&self) -> Option<(Rule, Vec<&Candidate>)> {
        let (candidate, protected) = victims::offline(&self.candidates)
            .filter(|(candidate, policy)| {
                self.overrun && candidate.overrunning && !policy.never_kill
            })
            .map(|(candidate, policy)| (candidate, self.input.protect.covers(policy)))
            .filter(|(_, protected)| self.allows_extreme() || !protected)
            .max_by_key(|(candidate, protected)| (!protected, candidate.relief()))?;
        Some((if protected { Rule::ExtremeKill } else { Rule::Overrun }, vec![candidate]))
    }

    /// Returns the suspect, unless it is protected. Its size is ignored, since that says nothing of
    /// what killing it would free.
    fn suspect(&self) -> Option<&Candidate> {
        let mut all = victims::offline(&self.candidates);
        let (suspect, policy) =
            all.find(|(it, _)| Some(it.workload.id) == self.evidence.suspect)?;
        (!self.input.protect.covers(policy)).then_some(suspect)
    }

    fn ordinary(&self, picks: impl Fn(&Candidate) -> bool) -> Vec<&Candidate> {
        let work = |candidate: &Candidate| self.work(candidate).seconds();
        victims::ordinary_among(&self.candidates, picks, work, self.input.protect, self.need())
    }

    fn allows_extreme(&self) -> bool {
        self.input.settings.extreme_kill.mode != Mode::Off
    }

    fn need(&self) -> Need {
        let deficit = match self.shortage {
            Some(Shortage::Reached(deficit) | Shortage::Foreseen(deficit)) => deficit,
            _ => self.input.pool.headroom().deficit(),
        };
        let worthwhile = self.input.settings.min_relief.of(self.input.pool.reserve_bytes);
        Need {
            deficit: (deficit - self.written_off.unwrap_or_default()).max(LEAST_NEED),
            worthwhile,
        }
    }

    pub fn danger(&self) -> Bytes {
        self.input.settings.extreme_kill.danger.of(self.input.pool.reserve_bytes)
    }

    pub fn case(&self, chosen: &[&Candidate]) -> Case {
        let is_repeater = |it: &&Candidate| {
            it.culprit && self.evidence.repeat_offenders.contains(&it.workload.id)
        };
        let candidates = victims::explain(&self.candidates, self.input.protect, chosen);
        let is_listed = |job: &&Candidate| {
            self.ranks_by_work() && candidates.iter().any(|listed| listed.name == job.workload.name)
        };
        let work_done = |job: &Candidate| (job.workload.name.clone(), self.work(job).seconds());
        Case {
            figures: Figures {
                work_done: self.candidates.iter().filter(is_listed).map(work_done).collect(),
                pool: Some(self.input.pool.clone()),
                needed_bytes: Some(self.need().deficit),
                returning_bytes: Some(self.counted),
                falling_bytes_per_second: Some(self.falling),
                lead_bytes: Some(self.alerts.advance()).filter(|lead| *lead > Bytes::ZERO),
                unaccounted_bytes: self.written_off,
                grown_workload: chosen
                    .iter()
                    .find(|it| it.culprit)
                    .map(|it| it.workload.name.clone()),
                repeat_offender: chosen
                    .iter()
                    .copied()
                    .find(is_repeater)
                    .map(|it| it.workload.job().clone()),
                ..Figures::default()
            },
            candidates,
        }
    }
}
