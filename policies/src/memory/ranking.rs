//! Narrowing thousands of offline workloads down to the few that a shortage can concern.
//!
//! The workloads are ranked once for each snapshot. In a shortage the rules are then shown a
//! shortlist: the next victims, the largest, those that have grown most, and those that have been
//! busiest in the kernel. The caller adds the workloads that have changed since the snapshot.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;

use super::growth::{self, Growth};
use crate::decision::Rule;
use crate::eviction::victims;
use crate::settings::Protect;
use crate::snapshot::{Candidate, Sample};
use crate::units::{Bytes, CgroupId};

/// Up to this many workloads are all looked at, and need no ranking.
pub const FEW: usize = 64;
/// The fewest and the most victims-to-be on a shortlist.
const LEAST_VICTIMS: usize = 16;
const MOST_VICTIMS: usize = 512;
/// How many of the largest workloads are on a shortlist, and how many of each other kind.
const NOTABLE: usize = 8;
const LEAST_NOTABLE_GROWTH: Bytes = Bytes::mib(1);

/// A running offline workload, as the last snapshot found it.
pub struct Entrant<'a> {
    pub sample: &'a Sample,
    /// The seconds of work that an eviction would throw away.
    pub work_seconds: f64,
    pub evicted_often: bool,
    pub refused: bool,
}

/// What some workloads add up to.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Sum {
    pub unprotected: Bytes,
    pub protected: Bytes,
    pub growth: Growth,
}

impl Sum {
    fn combine(self, other: &Self, operation: fn(Bytes, Bytes) -> Bytes) -> Self {
        Self {
            unprotected: operation(self.unprotected, other.unprotected),
            protected: operation(self.protected, other.protected),
            growth: std::array::from_fn(|it| operation(self.growth[it], other.growth[it])),
        }
    }
}

#[derive(Debug, Default)]
pub struct Ranking {
    /// The unprotected workloads in the order of eviction, each with what it would free.
    next_victims: Vec<(CgroupId, Bytes)>,
    /// Whether there are unprotected workloads beyond `next_victims`.
    is_truncated: bool,
    notable: Vec<CgroupId>,
    parts: FxHashMap<CgroupId, Sum>,
    total: Sum,
}

pub struct Shortlist {
    pub workloads: Vec<CgroupId>,
    pub reach: Reach,
}

/// How far a shortlist goes down the order of eviction.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum Reach {
    /// It has every unprotected workload.
    #[default]
    ToTheEnd,
    /// It has the first few, which would free this much.
    Covers(Bytes),
}

/// What the memory rule has made of a shortlist.
#[derive(Clone, Copy, Debug)]
pub struct Choice {
    /// The rule under which it would evict, if it would.
    pub rule: Option<Rule>,
    /// What it had to free or, if it chose nobody, what it would have thought worth freeing.
    pub needed: Bytes,
    /// Whether it would lower the line, since no eviction helps.
    pub gives_up: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Verdict {
    Stands,
    /// The rule must choose again from a list that covers this much.
    ListMore(Bytes),
    /// It must choose again among all workloads.
    ListAll,
}

impl Choice {
    /// Says whether the rule could have chosen otherwise, had it seen the unlisted workloads.
    pub fn verdict(self, reach: Reach) -> Verdict {
        // The ranking orders neither the protected workloads nor what is going on in the kernel now.
        let is_unranked = self.rule.is_some_and(|rule| rule.is_extreme() || rule == Rule::Suspect);
        match reach {
            _ if self.gives_up || is_unranked => Verdict::ListAll,
            Reach::Covers(covered) if covered < self.needed => Verdict::ListMore(self.needed),
            _ => Verdict::Stands,
        }
    }
}

impl Ranking {
    pub fn of<'a>(
        entrants: impl Iterator<Item = Entrant<'a>>,
        history: &growth::History,
        protect: &Protect,
    ) -> Self {
        let (mut ranking, mut ranks, mut kernel_seconds) =
            (Self::default(), Vec::new(), Vec::new());
        for Entrant { sample, work_seconds, evicted_often, refused } in entrants {
            let candidate = Candidate { evicted_often, refused, ..Candidate::of(sample) };
            let (Some(policy), Some(relief)) = (&sample.workload.offline, candidate.relief())
            else {
                continue;
            };
            let size = sample.memory.unwrap_or_default().total();
            let mut part = Sum { growth: history.growth_of(sample), ..Sum::default() };
            if protect.covers(policy) {
                part.protected = size;
            } else {
                part.unprotected = size;
                ranks.push((victims::rank(&candidate, policy, relief, work_seconds), relief));
            }
            kernel_seconds.extend(sample.cpu.map(|cpu| (sample.workload.id, cpu.kernel_seconds)));
            ranking.total = ranking.total.combine(&part, |a, b| a + b);
            ranking.parts.insert(sample.workload.id, part);
        }
        ranking.is_truncated = ranks.len() > MOST_VICTIMS;
        ranks.sort_unstable();
        let ranks = ranks.into_iter().take(MOST_VICTIMS);
        ranking.next_victims = ranks.map(|((.., id), relief)| (id, relief)).collect();
        ranking.note_highest(|part| part.unprotected + part.protected);
        for window in 0..Growth::default().len() {
            ranking.note_highest(|part| part.growth[window] - LEAST_NOTABLE_GROWTH);
        }
        let busiest = history.busiest_in_kernel(&kernel_seconds).into_iter().take(NOTABLE);
        ranking.notable.extend(busiest.map(|(id, _)| id));
        ranking
    }

    fn note_highest(&mut self, figure: impl Fn(&Sum) -> Bytes) {
        let mut all = Vec::from_iter(self.parts.iter().map(|(id, it)| (Reverse(figure(it)), *id)));
        all.retain(|(figure, _)| figure.0 > Bytes::ZERO);
        if all.len() > NOTABLE {
            all.select_nth_unstable(NOTABLE);
        }
        self.notable.extend(all.into_iter().take(NOTABLE).map(|(_, id)| id));
    }

    /// Lists enough workloads to cover `need` twice over. `is_open` says which can still be evicted.
    /// A workload may be listed twice.
    pub fn shortlist(&self, need: Bytes, is_open: impl Fn(CgroupId) -> bool) -> Shortlist {
        let (mut workloads, mut covered, mut count) = (self.notable.clone(), Bytes::ZERO, 0);
        for (id, relief) in &self.next_victims {
            if count >= LEAST_VICTIMS && covered >= need + need {
                return Shortlist { workloads, reach: Reach::Covers(covered) };
            }
            // One that has gone is listed too, so that it does not count among the rest.
            workloads.push(*id);
            if is_open(*id) {
                (covered, count) = (covered + *relief, count + 1);
            }
        }
        let reach = if self.is_truncated { Reach::Covers(covered) } else { Reach::ToTheEnd };
        Shortlist { workloads, reach }
    }

    /// Adds up the workloads other than `listed`, which must name none twice.
    pub fn rest(&self, listed: &[CgroupId]) -> Sum {
        let parts = listed.iter().filter_map(|id| self.parts.get(id));
        parts.fold(self.total, |rest, part| rest.combine(part, |a, b| a - b))
    }
}
