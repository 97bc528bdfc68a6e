//! The memory line for one pool: how much credit to grant, and whom to evict when it is gone.
//!
//! The line lies at the reserve. Offline work that is still growing is frozen a little ahead of
//! it, and has then reached it, unless [`parking`] has made it wait. When headroom falls below the line, and the memory on its way back
//! from earlier victims will not make up for that, the rule tries in turn:
//!
//! 1. evicting unprotected workloads;
//! 2. at the danger level, ExtremeKill;
//! 3. lowering the line: it reports that there is no relief and puts the line a little below the present
//!    level. Held work goes on, and is weighed again if it grows. The line follows headroom back up.

pub mod available;
pub mod backoff;
pub mod drop_off;
pub mod growth;
pub mod holds;
pub mod margins;
pub mod parking;
pub mod ranking;
pub mod reclaim;
pub mod relief;
mod selection;
pub mod silence;
pub mod slope;
pub mod spare_cache;
pub mod stall;
pub mod surge;
mod unaccounted;

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use self::selection::VictimSelection;
use crate::decision::{Case, Eviction, Rule};
use crate::eviction::ledger::Pending;
use crate::jobs::Work;
use crate::memory::slope::Slope;
use crate::settings::{self, Mode, Protect};
use crate::snapshot::{Candidate, Pool};
use crate::units::{Bytes, CgroupId, Headroom, Moment, Percent};

/// How far below the present level a lowered line lies: twice the gap between wake-ups, so that the
/// reflex looks again before work is held.
pub const SLACK: Bytes = Bytes::mib(16);
/// The growth after which work within the lead is frozen. It is half the gap between wake-ups, so
/// that a runaway grows this much between one grant and the next.
const GROWTH_TO_FREEZE: Bytes = Bytes::mib(4);
const SLOPE_WINDOW: Duration = Duration::from_millis(100);
/// How often victims are looked for again in a lasting deficit. `REPORT_AGAIN` is how often it is reported.
const RECONSIDER: Duration = Duration::from_secs(1);
const REPORT_AGAIN: Duration = Duration::from_secs(60);
const MAX_SPARED: usize = 64;

/// What can stop growth before it reaches the reserve.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Brake {
    /// The probe holds offline allocators. This share of recent charges is beyond its reach.
    Hold { unholdable: Percent },
    /// Nothing stops growth: the reflex only polls.
    None,
}

#[derive(Clone, Debug)]
pub struct Input<'a> {
    pub settings: &'a settings::Memory,
    pub protect: &'a Protect,
    pub pool: &'a Pool,
    pub pending: Pending,
    pub brake: Brake,
    /// How far past the line a held workload that keeps charging is killed regardless. `None`
    /// unless there is such a workload.
    pub overrun_limit: Option<Bytes>,
    /// Whether a victim has just exited whose memory may have stayed behind.
    pub stranded: bool,
}

/// What the probe and the parking rule say of a pool, beside its size.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Alerts {
    /// How far ahead of the line growing work is frozen.
    pub lead: Bytes,
    /// Whether work that has been growing, and has not been chosen as a victim, is held at this line.
    pub is_holding: bool,
    /// Whether allocations are waiting for reclaim that frees next to nothing.
    pub reclaim_fails: bool,
    /// How far below the reserve [`parking`] has put the line for the moment.
    pub tolerance: Bytes,
}

impl Alerts {
    /// How far ahead of the reserve the line lies at present.
    pub fn advance(self) -> Bytes {
        if self.is_holding { self.lead } else { Bytes::ZERO }
    }

    /// Returns how much of a fresh `credit` is left when the probe asks for a freeze. A pool may
    /// stay within the lead for a long time, and a file reader there must not be frozen, so a
    /// freeze needs some growth first.
    pub fn freeze_below(self, credit: Headroom) -> Bytes {
        let growth =
            if self.is_holding { Bytes::ZERO } else { GROWTH_TO_FREEZE.min(self.lead.times(0.5)) };
        self.lead.min((credit - growth).surplus())
    }
}

/// What is known about the cause of a shortage, beside the candidates themselves.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Evidence {
    /// Candidates whose job has lately been evicted for its own growth.
    pub repeat_offenders: Vec<CgroupId>,
    /// Candidates that have been growing, whether or not they caused the shortage.
    pub growers: Vec<CgroupId>,
    /// Memory in use that no cgroup is charged for.
    pub unaccounted: Option<Bytes>,
    /// The candidate that is likeliest to be taking that memory.
    pub suspect: Option<CgroupId>,
    /// What the candidates have done so far. One that is not listed has only just started.
    pub work: BTreeMap<CgroupId, Work>,
    /// How much each culprit has grown within the last ten or twenty seconds.
    pub culprits_growth: BTreeMap<CgroupId, Bytes>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    slope: Slope,
    /// How far below the reserve the line lies.
    #[serde(rename = "conceded")]
    line_lowered_by: Bytes,
    /// When victims were last looked for.
    #[serde(rename = "weighed")]
    considered_at: Moment,
    reported: Option<Moment>,
    /// Headroom when the present wait for a platform began, capped at zero.
    asked_at: Option<Headroom>,
    #[serde(default)]
    unaccounted: unaccounted::State,
    /// The latest culprits for whose growth another workload was evicted.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    spared: Vec<CgroupId>,
}

impl State {
    /// Whether `pool` is so near its line that the next step may evict.
    pub fn is_near_line(&self, pool: &Pool, pending: Pending, alerts: Alerts) -> bool {
        let expected = pool.headroom() + pending.returning + pending.imagined;
        (expected + self.line_lowered_by).surplus() <= alerts.advance()
    }

    /// Whether the rule has found no relief since it was in the state `earlier`.
    pub fn has_lowered_line_below(&self, earlier: &Self) -> bool {
        self.line_lowered_by > earlier.line_lowered_by
    }

    /// Whether [`Evidence::suspect`] is worth finding out.
    pub fn wants_suspect(&self, unaccounted: Option<Bytes>) -> bool {
        self.unaccounted.rise(unaccounted).is_some() && self.unaccounted.may_try_suspect()
    }

    /// Whether victims whose platform is being asked must be killed now, as headroom still falls.
    pub fn has_waited_enough(
        &mut self,
        settings: &settings::Memory,
        pool: &Pool,
        is_asking: bool,
    ) -> bool {
        self.asked_at =
            is_asking.then(|| self.asked_at.unwrap_or(pool.headroom().min(Headroom::ZERO)));
        let fall = settings.extreme_kill.danger.of(pool.reserve_bytes).max(SLACK);
        self.asked_at.is_some_and(|then| pool.headroom() + fall <= then)
    }
}

impl Default for State {
    fn default() -> Self {
        Self {
            slope: Slope::over(SLOPE_WINDOW),
            line_lowered_by: Bytes::ZERO,
            considered_at: Moment::default(),
            reported: None,
            asked_at: None,
            unaccounted: unaccounted::State::default(),
            spared: Vec::new(),
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// What may be charged before the line is reached. Holds end while it is more than
    /// [`Alerts::advance`].
    pub credit: Headroom,
    pub evictions: Vec<Eviction>,
    /// Whether the reserve is short and no eviction can restore it.
    pub unrelieved: bool,
    /// The reason that no eviction helps. It is set only when it should be reported.
    pub report: Option<Case>,
}

/// Runs [`step_with`] with no alerts from a probe and no evidence of a cause.
pub fn step(
    state: &mut State,
    input: &Input<'_>,
    candidates: impl FnOnce() -> Vec<Candidate>,
    now: Moment,
) -> Outcome {
    step_with(state, input, Alerts::default(), || (candidates(), Evidence::default()), now)
}

/// Runs the memory rule for one pool, and returns the credit to grant and any evictions.
/// `investigate` is called only when there is a choice to make, since it may read every workload.
pub fn step_with(
    state: &mut State,
    input: &Input<'_>,
    alerts: Alerts,
    investigate: impl FnOnce() -> (Vec<Candidate>, Evidence),
    now: Moment,
) -> Outcome {
    let mode = input.settings.mode;
    // Only a rule that is itself observing may count would-be victims as gone.
    let imagined = if mode == Mode::Observe { input.pending.imagined } else { Bytes::ZERO };
    let headroom = input.pool.headroom() + imagined;
    let falling = state.slope.step(headroom, now);
    let headroom = headroom + alerts.tolerance;
    state.line_lowered_by = state.line_lowered_by.min(lowering_needed(headroom, alerts));
    state.unaccounted.expire(now);

    let mut outcome = Outcome::default();
    let past_the_line = (headroom + state.line_lowered_by).deficit();
    let overrun = input.overrun_limit.is_some_and(|limit| past_the_line >= limit);
    let shortage = shortage(state, input, alerts, headroom, falling, now);
    if mode != Mode::Off && (overrun || shortage.is_some()) {
        state.considered_at = now;
        let (candidates, evidence) = investigate();
        let reading = unaccounted::Reading {
            at: now,
            headroom: headroom + input.pending.returning,
            reserve: input.pool.reserve_bytes,
            unaccounted: evidence.unaccounted,
        };
        let selection = VictimSelection {
            input,
            alerts,
            candidates,
            shortage,
            overrun,
            counted: input.pending.returning + imagined,
            falling,
            written_off: state.unaccounted.written_off(reading),
            spared: state.spared.clone(),
            evidence: Evidence {
                suspect: evidence.suspect.filter(|_| state.unaccounted.may_try_suspect()),
                ..evidence
            },
        };
        outcome.evictions = selection.evictions();
        if let Some(first) = outcome.evictions.first().filter(|it| it.mode == mode) {
            let relief = outcome.evictions.iter().filter_map(|it| it.victim.relief()).sum();
            state.unaccounted.note_eviction(reading, relief, first.rule == Rule::Suspect);
            state.slope.forget();
            state.spared.extend(selection.evidence.culprits_growth.keys());
            state.spared.drain(..state.spared.len().saturating_sub(MAX_SPARED));
        } else if matches!(shortage, Some(Shortage::Reached(_) | Shortage::MemoryNotFreed))
            && input.pending.dying == 0
        {
            outcome.report = lower_the_line(state, &selection, headroom, now);
        }
    }
    outcome.credit = headroom + state.line_lowered_by;
    outcome.unrelieved = state.line_lowered_by > Bytes::ZERO;
    outcome
}

#[derive(Clone, Copy, Debug)]
enum Shortage {
    /// The reserve is short by this much, even with what is on its way back.
    Reached(Bytes),
    /// The reserve will be short by this much before anything can stop the growth.
    Foreseen(Bytes),
    /// The victim's memory stayed behind. No other workload is evicted for the last few pages.
    MemoryNotFreed,
    /// There seems to be headroom, but the kernel cannot reclaim it.
    ReclaimFails,
}

fn shortage(
    state: &State,
    input: &Input<'_>,
    alerts: Alerts,
    headroom: Headroom,
    falling: Bytes,
    now: Moment,
) -> Option<Shortage> {
    let expected = headroom + input.pending.returning;
    let to_the_line = expected - alerts.advance();
    let overdue = expected.deficit() > SLACK && now.since(state.considered_at) >= RECONSIDER;
    if input.stranded && expected.surplus() < SLACK + alerts.lead && expected.deficit() < SLACK {
        Some(Shortage::MemoryNotFreed)
    } else if to_the_line + state.line_lowered_by <= Headroom::ZERO || overdue {
        Some(Shortage::Reached(to_the_line.deficit()))
    } else if alerts.reclaim_fails && input.pending.dying == 0 {
        Some(Shortage::ReclaimFails)
    } else if state.line_lowered_by > Bytes::ZERO {
        None
    } else {
        let meanwhile = falling.times(input.settings.return_time.0.as_secs_f64());
        let left = match input.brake {
            Brake::Hold { unholdable } => {
                expected + input.pool.reserve_bytes - alerts.tolerance - unholdable.of(meanwhile)
            }
            Brake::None => expected - meanwhile,
        };
        (left < Headroom::ZERO).then(|| Shortage::Foreseen(left.deficit()))
    }
}

/// How far below the reserve the line must lie for held work to go on.
fn lowering_needed(headroom: Headroom, alerts: Alerts) -> Bytes {
    (headroom - SLACK - alerts.lead).deficit()
}

fn lower_the_line(
    state: &mut State,
    selection: &VictimSelection<'_>,
    headroom: Headroom,
    now: Moment,
) -> Option<Case> {
    let (was_lowered, danger) = (state.line_lowered_by > Bytes::ZERO, selection.danger());
    state.line_lowered_by = lowering_needed(headroom, selection.alerts);
    if matches!(selection.shortage, Some(Shortage::Reached(deficit)) if deficit < danger) {
        state.line_lowered_by = state.line_lowered_by.min(danger);
    }
    let news = !was_lowered && state.reported.is_none_or(|at| now.since(at) >= REPORT_AGAIN);
    news.then(|| {
        state.reported = Some(now);
        selection.case(&[])
    })
}
