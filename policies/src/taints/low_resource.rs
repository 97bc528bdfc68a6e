//! The LowResource taint: capacity is too small for a job to fit.

use serde::{Deserialize, Serialize};

use super::{Cause, Reading, Streak, TaintInfo, TaintInput, TaintRule};
use crate::capacity::Resources;
use crate::settings::{Mode, parsed, parsed_some};
use crate::units::{Amount, Bytes, Factor, Millicores, Moment, Quantity, Span};

/// The smallest capacity that is worth offering, according to published figures.
const USEFUL: Resources =
    Resources { cpu_millicores: Millicores(1000), memory_bytes: Bytes(2_000_000_000) };
/// A default is never more than this share of the node, or a small node would always be tainted.
const MOST_OF_NODE: f64 = 0.1;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    #[serde(deserialize_with = "parsed_some")]
    pub cpu: Option<Amount<Millicores>>,
    #[serde(deserialize_with = "parsed_some")]
    pub memory: Option<Amount>,
    #[serde(deserialize_with = "parsed")]
    pub lasting: Span,
    /// The taint clears once capacity is this many times the `cpu` and `memory` levels.
    #[serde(deserialize_with = "parsed")]
    pub clear_at: Factor,
    #[serde(deserialize_with = "parsed")]
    pub clear_after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            cpu: None,
            memory: None,
            lasting: Span::secs(30),
            clear_at: Factor(1.5),
            clear_after: Span::secs(30),
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State(Streak);

impl State {
    pub fn read(
        &mut self,
        settings: &Settings,
        capacity: Resources,
        physical: Resources,
        now: Moment,
    ) -> Reading {
        let cpu = level(settings.cpu, USEFUL.cpu_millicores, physical.cpu_millicores);
        let memory = level(settings.memory, USEFUL.memory_bytes, physical.memory_bytes);
        let is_low = |factor: f64| {
            capacity.cpu_millicores.value() < cpu * factor
                || capacity.memory_bytes.value() < memory * factor
        };
        if self.0.has_lasted(is_low(1.0), settings.lasting, now) {
            Reading::Above(Cause::LowCapacity)
        } else {
            Reading::calm_if(!is_low(settings.clear_at.0.max(1.0)))
        }
    }
}

fn level<T: Quantity>(set: Option<Amount<T>>, useful: T, physical: T) -> f64 {
    set.map_or(useful.value().min(physical.value() * MOST_OF_NODE), |it| it.of(physical).value())
}

impl TaintRule for State {
    type Settings = Settings;
    const INFO: TaintInfo = TaintInfo {
        condition: "LeveeLowResource",
        resource: None,
        needs_every_tick: false,
        withdraws_capacity: false,
        evicts: false,
    };

    fn mode_and_calm(settings: &Settings) -> (Mode, Span) {
        (settings.mode, settings.clear_after)
    }

    fn measure(&mut self, settings: &Settings, input: &TaintInput<'_>) -> Reading {
        match input.capacity {
            // What the capacity rule only observes must not lead to a real taint.
            _ if input.capacity_mode < settings.mode => Reading::Calm,
            Some(capacity) => {
                self.read(settings, capacity.planned, capacity.physical, input.interval.now())
            }
            None => Reading::Between,
        }
    }
}
