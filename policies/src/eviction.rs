//! Evictions outside a memory emergency: graceful, rationed, and given up when they do not help.
//!
//! A rule comes here once its throttle is at the floor and online work still suffers. After
//! repeated breaches in a window, one workload is asked to leave: the lowest priority, then the
//! largest part in the shortage. If the harm has had no break for a set time after the first
//! eviction, the rule stops evicting, or stops all offline work where the operator allows that.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::decision::{Case, Considered, Eviction, Figures, Rule, Verdict};
use crate::ledger::History;
use crate::settings::{Mode, Protect, parsed};
use crate::snapshot::{Candidate, Sample, Snapshot, Traits};
use crate::throttle::{Notice, Outcome, Part};
use crate::units::{CgroupId, Moment, Percent, Span};
use crate::victims::MAX_LISTED;

/// A break in the harm of this length is relief.
const RELIEF: Duration = Duration::from_secs(10);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// From `SIGTERM` to `SIGKILL`.
    #[serde(deserialize_with = "parsed")]
    pub grace: Span,
    /// This many breaches within `window` lead to an eviction.
    pub breaches: usize,
    #[serde(deserialize_with = "parsed")]
    pub window: Span,
    /// The most evictions in any `budget_period`.
    pub budget: usize,
    #[serde(deserialize_with = "parsed")]
    pub budget_period: Span,
    #[serde(deserialize_with = "parsed")]
    pub relief_within: Span,
    /// Without relief, stop all offline work.
    pub stop_all: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            grace: Span::secs(30),
            breaches: 3,
            window: Span::secs(60),
            budget: 5,
            budget_period: Span::secs(600),
            relief_within: Span::secs(60),
            stop_all: false,
        }
    }
}

/// All that the choice of a victim depends on, other than the shortage.
#[derive(Clone, Copy)]
pub struct Docket<'a> {
    pub settings: &'a Settings,
    pub protect: &'a Protect,
    pub history: &'a History,
    /// Victims that have yet to go.
    pub leaving: &'a [CgroupId],
    /// Those whose platform has lately refused to evict them.
    pub refused: &'a [CgroupId],
    /// What is left of it.
    pub budget: usize,
    pub snapshot: &'a Snapshot,
}

impl<'a> Docket<'a> {
    pub fn is_leaving(&self, sample: &Sample) -> bool {
        self.leaving.contains(&sample.workload.id)
    }

    pub fn may_evict(&self, sample: &Sample) -> bool {
        let traits = sample.workload.offline.as_deref();
        traits.is_some_and(|it| !self.protect.covers(it)) && self.may_ask(sample)
    }

    fn may_ask(&self, sample: &Sample) -> bool {
        !self.is_leaving(sample) && !self.refused.contains(&sample.workload.id)
    }

    /// One of `parts`, unless all are protected or leaving.
    fn choose(&self, parts: &[Part<'_>], rule: Rule, figures: Figures) -> Vec<Eviction> {
        let rank = |Part { sample: Sample { workload, .. }, amount }: &Part<'_>| {
            let often = self.history.evicted_often(workload.job(), self.snapshot.at);
            let priority = workload.offline.as_ref().map(|traits| traits.priority);
            (priority, if often { amount / -2.0 } else { -amount })
        };
        let victim = (parts.iter().filter(|part| self.may_evict(part.sample)))
            .min_by(|a, b| rank(a).partial_cmp(&rank(b)).unwrap_or(Ordering::Equal))
            .map(|part| part.sample.workload.id);
        self.evict(parts, |it| Some(it.workload.id) == victim, (rule, Mode::Enforce), figures)
    }

    /// Those of `parts` that `picks` names and that may go, with the rest as the other candidates.
    pub fn evict(
        &self,
        parts: &[Part<'_>],
        picks: impl Fn(&Sample) -> bool,
        (rule, mode): (Rule, Mode),
        figures: Figures,
    ) -> Vec<Eviction> {
        let goes = |part: &Part<'_>| picks(part.sample) && self.may_evict(part.sample);
        let verdict = |part: &Part<'_>, traits: &Traits| match self.protect.covers(traits) {
            true => Verdict::Protected,
            false if goes(part) => Verdict::Chosen,
            false if self.refused.contains(&part.sample.workload.id) => Verdict::Refused,
            false => Verdict::NotNeeded,
        };
        let case = Arc::new(Case { figures, candidates: explain(parts, verdict) });
        let victims = parts.iter().filter(|part| goes(part));
        victims.map(|part| self.eviction(part.sample, rule, mode, case.clone())).collect()
    }

    /// The whole offline tier, protected or not, except what may never be killed.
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
fn explain(parts: &[Part<'_>], verdict: impl Fn(&Part<'_>, &Traits) -> Verdict) -> Vec<Considered> {
    let whole = parts.iter().map(|part| part.amount).sum();
    let mut sorted = parts.to_vec();
    sorted.sort_by(|a, b| b.amount.total_cmp(&a.amount));
    let consider = |part: &Part<'_>| {
        let traits = part.sample.workload.offline.as_deref()?;
        Some(Considered {
            name: part.sample.workload.name.clone(),
            priority: traits.priority,
            relief_bytes: None,
            share_percent: Some(Percent::ratio(part.amount, whole)),
            verdict: verdict(part, traits),
        })
    };
    let mut listed: Vec<_> = sorted.iter().filter_map(consider).collect();
    listed.sort_by_key(|one| one.verdict != Verdict::Chosen);
    listed.truncate(MAX_LISTED);
    listed
}

/// The grounds for throttling every part of `least` or more.
pub(crate) fn throttling_case(parts: &[Part<'_>], least: f64, figures: &Figures) -> Case {
    let verdict = |part: &Part<'_>, _: &Traits| {
        if part.amount >= least { Verdict::Chosen } else { Verdict::NotNeeded }
    };
    Case { figures: figures.clone(), candidates: explain(parts, verdict) }
}

/// The grounds for a limit that a job has had from its birth.
pub(crate) fn inherited_case(figures: &Figures) -> Case {
    Case { figures: Figures { inherited: Some(true), ..figures.clone() }, candidates: Vec::new() }
}

/// One rule's progress from breaches to evictions to giving up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Escalation {
    breaches: VecDeque<Moment>,
    harmed_at: Moment,
    evicting_since: Option<Moment>,
    gave_up: bool,
}

impl Escalation {
    /// Call at every step.
    pub fn watch(&mut self, harmed: bool, now: Moment) {
        if harmed {
            self.harmed_at = now;
        } else if now.since(self.harmed_at) >= RELIEF {
            (self.evicting_since, self.gave_up) = (None, false);
        }
    }

    pub fn has_given_up(&self) -> bool {
        self.gave_up
    }

    /// Call when harm goes on because a limit does not work, which is no fault of its workload's.
    pub fn give_up(&mut self) {
        self.gave_up = true;
    }

    /// Call for each breach that no throttle can answer.
    pub fn breach(
        &mut self,
        docket: &Docket<'_>,
        (rule, figures): (Rule, Figures),
        culprits: &[Part<'_>],
        outcome: &mut Outcome,
    ) {
        let (settings, now) = (docket.settings, docket.snapshot.at);
        self.breaches.retain(|at| now.since(*at) < settings.window.0);
        self.breaches.push_back(now);
        if self.breaches.len() < settings.breaches {
            return;
        }
        self.breaches.clear();
        let is_vetoed = |part: &Part<'_>| docket.refused.contains(&part.sample.workload.id);
        if culprits.iter().any(is_vetoed) && !culprits.iter().any(|it| docket.may_evict(it.sample))
        {
            // What a platform has not let go cannot have failed to help.
            self.evicting_since = None;
            return;
        }
        // An eviction that the budget refuses cannot be blamed for bringing no relief.
        let is_refused = docket.budget == 0 && self.evicting_since.is_none();
        if is_refused
            || now.since(*self.evicting_since.get_or_insert(now)) < settings.relief_within.0
        {
            outcome.evictions.extend(docket.choose(culprits, rule, figures));
            return;
        }
        if !std::mem::replace(&mut self.gave_up, true) {
            outcome.notices.push(Notice::NoRelief(rule, figures.clone()));
        }
        if settings.stop_all {
            outcome.evictions.extend(docket.everyone(Rule::StopAll, Mode::Enforce, figures));
        }
    }
}

/// Rations the evictions that a rule, and not the operator or a memory shortage, calls for.
#[derive(Debug, Default)]
pub struct Budget {
    spent: VecDeque<Moment>,
}

impl Budget {
    pub fn left(&self, settings: &Settings, now: Moment) -> usize {
        let recent = self.spent.iter().filter(|at| now.since(**at) < settings.budget_period.0);
        settings.budget.saturating_sub(recent.count())
    }

    /// Whether the eviction may go ahead.
    pub fn admit(&mut self, settings: &Settings, eviction: &Eviction, now: Moment) -> bool {
        if !is_rationed(eviction) {
            return true;
        }
        self.spent.retain(|at| now.since(*at) < settings.budget_period.0);
        let admitted = self.spent.len() < settings.budget;
        self.spent.extend(admitted.then_some(now));
        admitted
    }

    /// For one that was admitted, and did not happen.
    pub fn refund(&mut self, eviction: &Eviction) {
        self.spent.pop_back_if(|_| is_rationed(eviction));
    }
}

fn is_rationed(eviction: &Eviction) -> bool {
    matches!(eviction.rule, Rule::Cpu | Rule::Disk | Rule::Scratch)
        && eviction.mode == Mode::Enforce
}
