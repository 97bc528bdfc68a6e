//! The taints that are set, and when each is set or cleared.

use std::collections::BTreeMap;
use std::fmt::{self, Display};

use serde::{Deserialize, Serialize};

use super::{Cause, Change, Latch, Reading, Settings, Taint, TaintInput, TaintRules};
use crate::contention::TickRules;
use crate::settings::Mode;
use crate::units::Moment;

/// A change to a taint that a rule has decided on.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct TaintDecision {
    pub taint: Taint,
    pub change: TaintChange,
    /// Whether the rule only observes, so that the change is reported but not made.
    pub is_observed: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TaintChange {
    Set(Cause),
    Clear(ClearReason),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ClearReason {
    CauseHasPassed,
    RuleNoLongerEnforces,
}

impl Display for ClearReason {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::CauseHasPassed => "its cause has stayed below the level that clears it",
            Self::RuleNoLongerEnforces => "its rule no longer enforces",
        })
    }
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub(crate) struct ActiveTaints {
    /// The taints that are really set.
    causes: BTreeMap<Taint, Cause>,
    /// Each taint's latch, with the mode that it was made for.
    latches: BTreeMap<Taint, (Mode, Latch)>,
    pub rules: TaintRules,
}

impl ActiveTaints {
    pub fn restored(settings: &Settings, taints: &[(Taint, Cause)]) -> Self {
        let mut restored = Self::default();
        restored.replace(taints);
        for (taint, cause) in taints {
            restored.rules.restore(settings, *taint, *cause);
        }
        restored
    }

    /// Takes over the taints as an operator has left them. A rule sets its taint again if the cause
    /// lasts.
    pub fn replace(&mut self, taints: &[(Taint, Cause)]) {
        self.causes = taints.iter().copied().collect();
        self.latches.retain(|_, (mode, _)| *mode != Mode::Enforce);
    }

    pub fn iter(&self) -> impl Iterator<Item = Taint> {
        self.causes.keys().copied()
    }

    pub fn step(
        &mut self,
        settings: &Settings,
        input: &TaintInput<'_>,
        contention: &TickRules,
    ) -> Vec<TaintDecision> {
        let decide = |taint: Taint| {
            let own_reading = self.rules.measure(settings, taint, input);
            let is_for_interference = self.causes.get(&taint) == Some(&Cause::Interference);
            let reading = match taint.info().resource {
                Some(resource) if contention.has_given_up(resource) => {
                    Reading::Above(Cause::Interference)
                }
                // After a restart the rule has yet to give up again, but the harm has not ended.
                Some(resource) if is_for_interference && contention.finds_harm(resource) => {
                    Reading::Between
                }
                _ => own_reading,
            };
            self.apply(settings, taint, reading, input.interval.now())
        };
        Taint::ALL.into_iter().filter_map(decide).collect()
    }

    /// Passes one reading to the taint's latch. No rule changes a taint that an operator has set.
    pub fn apply(
        &mut self,
        settings: &Settings,
        taint: Taint,
        reading: Reading,
        now: Moment,
    ) -> Option<TaintDecision> {
        let ((mode, calm), cause) = (settings.of(taint), self.causes.get(&taint).copied());
        if cause == Some(Cause::Operator) {
            return None;
        }
        let is_set = cause.is_some() && mode == Mode::Enforce;
        let (made_for, latch) =
            self.latches.entry(taint).or_insert((mode, Latch::restored(is_set)));
        if std::mem::replace(made_for, mode) != mode {
            *latch = Latch::restored(is_set);
        }
        let (change, is_observed) = match latch.step(reading, calm, now) {
            _ if cause.is_some() && !is_set => {
                (TaintChange::Clear(ClearReason::RuleNoLongerEnforces), false)
            }
            _ if mode == Mode::Off => return None,
            None => return None,
            Some(Change::Set(cause)) => (TaintChange::Set(cause), mode == Mode::Observe),
            Some(Change::Cleared) => {
                (TaintChange::Clear(ClearReason::CauseHasPassed), mode == Mode::Observe)
            }
        };
        match change {
            _ if is_observed => None,
            TaintChange::Set(cause) => self.causes.insert(taint, cause),
            TaintChange::Clear(_) => self.causes.remove(&taint),
        };
        Some(TaintDecision { taint, change, is_observed })
    }
}
