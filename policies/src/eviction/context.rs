//! Choosing a victim outside a memory emergency: the lowest priority first, then the largest part
//! in the shortage.

use std::cmp::Ordering;
use std::sync::Arc;

use super::victims::MAX_LISTED;
use super::{History, Settings};
use crate::decision::{Case, Considered, Eviction, Figures, Rule, Verdict};
use crate::settings::{Mode, Protect};
use crate::snapshot::{Candidate, OfflinePolicy, Sample, Snapshot};
use crate::throttle::Part;
use crate::units::{CgroupId, Percent};

/// All that the choice of a victim depends on, other than the shortage.
#[derive(Clone, Copy)]
pub struct EvictionContext<'a> {
    pub settings: &'a Settings,
    pub protect: &'a Protect,
    pub history: &'a History,
    /// The victims that have not yet exited.
    pub leaving: &'a [CgroupId],
    /// The workloads whose platform has lately refused to evict them.
    pub refused: &'a [CgroupId],
    /// How many more evictions the budget allows.
    pub budget: usize,
    pub snapshot: &'a Snapshot,
}

impl<'a> EvictionContext<'a> {
    pub fn is_leaving(&self, sample: &Sample) -> bool {
        self.leaving.contains(&sample.workload.id)
    }

    pub fn may_evict(&self, sample: &Sample) -> bool {
        let policy = sample.workload.offline.as_deref();
        policy.is_some_and(|it| !self.protect.covers(it)) && self.may_ask(sample)
    }

    fn may_ask(&self, sample: &Sample) -> bool {
        !self.is_leaving(sample) && !self.refused.contains(&sample.workload.id)
    }

    /// Chooses one victim from `parts`. It chooses none if all are protected, leaving, or refused
    /// by their platform.
    pub(super) fn choose(&self, parts: &[Part<'_>], rule: Rule, figures: Figures) -> Vec<Eviction> {
        let rank = |Part { sample: Sample { workload, .. }, amount }: &Part<'_>| {
            let often = self.history.evicted_often(workload.job(), self.snapshot.at);
            let priority = workload.offline.as_ref().map(|policy| policy.priority);
            (priority, if often { amount / -2.0 } else { -amount })
        };
        let victim = (parts.iter().filter(|part| self.may_evict(part.sample)))
            .min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal))
            .map(|part| part.sample.workload.id);
        self.evict(parts, |it| Some(it.workload.id) == victim, (rule, Mode::Enforce), figures)
    }

    /// Returns an eviction for each of `parts` that `picks` accepts and that may be evicted. The
    /// rest are listed as the other candidates.
    pub fn evict(
        &self,
        parts: &[Part<'_>],
        picks: impl Fn(&Sample) -> bool,
        (rule, mode): (Rule, Mode),
        figures: Figures,
    ) -> Vec<Eviction> {
        let goes = |part: &Part<'_>| picks(part.sample) && self.may_evict(part.sample);
        let verdict = |part: &Part<'_>, policy: &OfflinePolicy| match self.protect.covers(policy) {
            true => Verdict::Protected,
            false if goes(part) => Verdict::Chosen,
            false if self.refused.contains(&part.sample.workload.id) => Verdict::Refused,
            false => Verdict::NotNeeded,
        };
        let case = Arc::new(Case { figures, candidates: explain(parts, verdict) });
        let victims = parts.iter().filter(|part| goes(part));
        victims.map(|part| self.eviction(part.sample, rule, mode, case.clone())).collect()
    }

    /// Returns an eviction for every offline workload, protected or not, except those that may
    /// never be killed, are leaving, or were refused by their platform.
    pub fn everyone(&self, rule: Rule, mode: Mode, figures: Figures) -> Vec<Eviction> {
        let case = Arc::new(Case { figures, candidates: Vec::new() });
        let staying = self.stoppable().filter(|sample| self.may_ask(sample));
        staying.map(|sample| self.eviction(sample, rule, mode, case.clone())).collect()
    }

    pub fn stoppable(&self) -> impl Iterator<Item = &'a Sample> + use<'a> {
        let may_end = |it: &Sample| it.workload.offline.as_ref().is_some_and(|it| !it.never_kill);
        self.snapshot.running_offline().filter(move |sample| may_end(sample))
    }

    fn eviction(&self, sample: &Sample, rule: Rule, mode: Mode, case: Arc<Case>) -> Eviction {
        let victim = Candidate::of(sample);
        Eviction { victim, rule, mode, grace: self.settings.grace.0, case }
    }
}

/// Each workload's share of the shortage and what was decided, the chosen and the largest first.
fn explain(
    parts: &[Part<'_>],
    verdict: impl Fn(&Part<'_>, &OfflinePolicy) -> Verdict,
) -> Vec<Considered> {
    let whole = parts.iter().map(|part| part.amount).sum();
    let mut sorted = parts.to_vec();
    sorted.sort_by(|a, b| b.amount.total_cmp(&a.amount));
    let consider = |part: &Part<'_>| {
        let policy = part.sample.workload.offline.as_deref()?;
        Some(Considered {
            name: part.sample.workload.name.clone(),
            priority: policy.priority,
            relief_bytes: None,
            share_percent: Some(Percent::ratio(part.amount, whole)),
            verdict: verdict(part, policy),
        })
    };
    let mut listed: Vec<_> = sorted.iter().filter_map(consider).collect();
    listed.sort_by_key(|one| one.verdict != Verdict::Chosen);
    listed.truncate(MAX_LISTED);
    listed
}

/// Returns the grounds for throttling every workload whose part is `least` or more.
pub(crate) fn throttling_case(parts: &[Part<'_>], least: f64, figures: &Figures) -> Case {
    let verdict = |part: &Part<'_>, _: &OfflinePolicy| {
        if part.amount >= least { Verdict::Chosen } else { Verdict::NotNeeded }
    };
    Case { figures: figures.clone(), candidates: explain(parts, verdict) }
}

/// Returns the grounds for a limit that a job has had since it started.
pub(crate) fn inherited_case(figures: &Figures) -> Case {
    Case { figures: Figures { inherited: Some(true), ..figures.clone() }, candidates: Vec::new() }
}
