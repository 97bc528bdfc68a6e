//! When a throttle is not enough: from breaches to evictions to giving up.
//!
//! A rule comes here once its throttle is at the floor and online work still suffers. After
//! repeated breaches in a window, one workload is asked to leave. If the harm has had no break for
//! a set time after the first eviction, the rule stops evicting, or stops all offline work where
//! the operator allows that.

use std::collections::VecDeque;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::EvictionContext;
use crate::decision::{Figures, Rule};
use crate::settings::Mode;
use crate::throttle::{Notice, Outcome, Part};
use crate::units::Moment;

/// A break in the harm that lasts this long counts as relief.
const RELIEF: Duration = Duration::from_secs(10);

/// One rule's progress from breaches to evictions to giving up.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Escalation {
    breaches: VecDeque<Moment>,
    harmed_at: Moment,
    evicting_since: Option<Moment>,
    gave_up: bool,
}

impl Escalation {
    /// Records whether online work is being harmed. Call it at every step.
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

    /// Gives up without evicting. Call it when harm goes on because a limit does not work, which is
    /// not the workload's fault.
    pub fn give_up(&mut self) {
        self.gave_up = true;
    }

    /// Records a breach that no throttle can answer. After enough of them it evicts a workload, or
    /// gives up if evictions have brought no relief.
    pub fn breach(
        &mut self,
        context: &EvictionContext<'_>,
        (rule, figures): (Rule, Figures),
        culprits: &[Part<'_>],
        outcome: &mut Outcome,
    ) {
        let (settings, now) = (context.settings, context.snapshot.at);
        self.breaches.retain(|at| now.since(*at) < settings.window.0);
        self.breaches.push_back(now);
        if self.breaches.len() < settings.breaches {
            return;
        }
        self.breaches.clear();
        let is_vetoed = |part: &Part<'_>| context.refused.contains(&part.sample.workload.id);
        if culprits.iter().any(is_vetoed) && !culprits.iter().any(|it| context.may_evict(it.sample))
        {
            // An eviction that the platform has refused cannot be blamed for bringing no relief.
            self.evicting_since = None;
            return;
        }
        // An eviction that the budget refuses cannot be blamed for bringing no relief.
        let is_refused = context.budget == 0 && self.evicting_since.is_none();
        if is_refused
            || now.since(*self.evicting_since.get_or_insert(now)) < settings.relief_within.0
        {
            outcome.evictions.extend(context.choose(culprits, rule, figures));
            return;
        }
        if !std::mem::replace(&mut self.gave_up, true) {
            outcome.notices.push(Notice::NoRelief(rule, figures.clone()));
        }
        if settings.stop_all {
            outcome.evictions.extend(context.everyone(Rule::StopAll, Mode::Enforce, figures));
        }
    }
}
