//! The OOM taint. An event sets it, and it clears once every pool has room again.

use serde::{Deserialize, Serialize};

use super::{Cause, Reading, TaintInfo, TaintInput, TaintRule};
use crate::settings::{Mode, parsed};
use crate::snapshot::Pool;
use crate::units::{Headroom, Percent, Span};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    #[serde(deserialize_with = "parsed")]
    pub clear_below: Percent,
    #[serde(deserialize_with = "parsed")]
    pub clear_after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self { mode: Mode::Enforce, clear_below: Percent(80.0), clear_after: Span::secs(60) }
    }
}

/// Takes a reading for the taint. `cause` is whatever has happened since the last reading. `pools`
/// is `None` if any cannot be read.
pub fn read(settings: &Settings, cause: Option<Cause>, pools: Option<&[Pool]>) -> Reading {
    let has_room = |it: &Pool| it.used() < settings.clear_below && it.headroom() > Headroom::ZERO;
    let calm = pools.is_some_and(|pools| pools.iter().all(has_room));
    cause.map_or(Reading::calm_if(calm), Reading::Above)
}

/// The rule's state, which is empty because each reading is judged alone.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct State {}

impl TaintRule for State {
    type Settings = Settings;
    const INFO: TaintInfo = TaintInfo {
        condition: "LeveeOOM",
        resource: None,
        needs_every_tick: true,
        withdraws_capacity: true,
        evicts: false,
    };

    fn mode_and_calm(settings: &Settings) -> (Mode, Span) {
        (settings.mode, settings.clear_after)
    }

    fn measure(&mut self, settings: &Settings, input: &TaintInput<'_>) -> Reading {
        read(settings, input.is_memory_unrelieved.then_some(Cause::NoRelief), input.pools)
    }
}
