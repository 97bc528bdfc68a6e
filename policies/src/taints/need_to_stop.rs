//! NeedToStop: emptying a node at an operator's request.
//!
//! Offline work has a drain period in which to finish. What remains is then stopped gracefully,
//! and once it has gone the operator's stop command runs, once.

use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{Reading, TaintInfo, TaintInput, TaintRule};
use crate::decision::{Eviction, Figures, Rule};
use crate::eviction::EvictionContext;
use crate::settings::{Mode, parsed};
use crate::units::Span;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The mode of the drain's evictions and of the stop command. It does not affect the taint,
    /// which the operator sets.
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    #[serde(deserialize_with = "parsed")]
    pub drain: Span,
    /// A program and its arguments. No shell reads them.
    pub stop_command: Vec<String>,
}

impl Default for Settings {
    fn default() -> Self {
        Self { mode: Mode::Enforce, drain: Span::secs(600), stop_command: Vec::new() }
    }
}

#[derive(Debug)]
pub enum Step {
    Wait,
    Evict(Vec<Eviction>),
    /// No offline work is left.
    Drained,
}

pub fn step(settings: &Settings, tainted_for: Duration, context: &EvictionContext<'_>) -> Step {
    if settings.mode == Mode::Off || tainted_for < settings.drain.0 {
        Step::Wait
    } else if context.stoppable().next().is_none() {
        Step::Drained
    } else {
        Step::Evict(context.everyone(Rule::NeedToStop, settings.mode, Figures::default()))
    }
}

/// The rule's state, which is empty because only an operator sets or clears this taint.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct State {}

impl TaintRule for State {
    type Settings = Settings;
    const INFO: TaintInfo = TaintInfo {
        condition: "LeveeNeedToStop",
        resource: None,
        needs_every_tick: true,
        withdraws_capacity: true,
        evicts: true,
    };

    fn mode_and_calm(_: &Settings) -> (Mode, Span) {
        (Mode::Off, Span::secs(0))
    }

    fn measure(&mut self, _: &Settings, _: &TaintInput<'_>) -> Reading {
        Reading::Between
    }
}
