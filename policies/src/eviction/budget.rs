//! The budget for evictions outside a memory emergency.

use std::collections::VecDeque;

use super::Settings;
use crate::decision::Eviction;
use crate::units::Moment;

/// Rations the evictions that a rule, and not the operator or a memory shortage, calls for.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Budget {
    spent: VecDeque<Moment>,
}

impl Budget {
    pub fn left(&self, settings: &Settings, now: Moment) -> usize {
        let recent = self.spent.iter().filter(|at| now.since(**at) < settings.budget_period.0);
        settings.budget.saturating_sub(recent.count())
    }

    /// Returns whether the eviction may go ahead, and if so counts it against the budget where that
    /// applies.
    pub fn admit(&mut self, settings: &Settings, eviction: &Eviction, now: Moment) -> bool {
        if !eviction.is_budgeted() {
            return true;
        }
        self.spent.retain(|at| now.since(*at) < settings.budget_period.0);
        let admitted = self.spent.len() < settings.budget;
        self.spent.extend(admitted.then_some(now));
        admitted
    }

    /// Gives back the budget of an eviction that was admitted but did not happen.
    pub fn refund(&mut self, eviction: &Eviction) {
        self.spent.pop_back_if(|_| eviction.is_budgeted());
    }
}
