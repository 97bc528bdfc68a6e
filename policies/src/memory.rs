//! The memory line for one pool: how much credit to grant, and whom to evict when it is gone.
//!
//! The line lies at the reserve. When headroom falls below it, and the memory on its way back from
//! earlier victims will not make up for that, the rule tries in turn:
//!
//! 1. evicting unprotected workloads;
//! 2. at the danger level, ExtremeKill;
//! 3. conceding: it reports that there is no relief and lowers the line a little below the present
//!    level. Held work goes on, and is weighed again if it grows. The line follows headroom back up.

use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::decision::{Case, Eviction, Figures, Rule};
use crate::ledger::Pending;
use crate::settings::{self, Mode, Protect};
use crate::slope::Slope;
use crate::snapshot::{Candidate, Pool};
use crate::units::{Bytes, Headroom, Moment, Percent};
use crate::victims::{self, Need};

/// How far below the present level a conceded line lies: twice the gap between wake-ups, so that
/// the reflex looks again before work is held.
pub const SLACK: Bytes = Bytes::mib(16);
/// An allocator stopped exactly at the line leaves a deficit of a few pages. Covering just that
/// would end workloads that hold next to nothing.
const LEAST_NEED: Bytes = Bytes::mib(1);
const SLOPE_WINDOW: Duration = Duration::from_millis(100);
/// How often a lasting deficit is weighed again, and how often it is reported.
const RECONSIDER: Duration = Duration::from_secs(1);
const REPORT_AGAIN: Duration = Duration::from_secs(60);

/// What stands between growth and the reserve.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Brake {
    /// The probe holds offline allocators. This share of recent charges is beyond its reach.
    Hold { unholdable: Percent },
    /// Nothing does: the reflex only polls.
    None,
}

#[derive(Clone, Debug)]
pub struct Input<'a> {
    pub settings: &'a settings::Memory,
    pub protect: &'a Protect,
    pub pool: &'a Pool,
    pub pending: Pending,
    pub brake: Brake,
    /// Set while a held workload keeps charging: how far past the line it is ended regardless.
    pub overrun_limit: Option<Bytes>,
    /// A victim has just gone whose memory may have stayed behind.
    pub stranded: bool,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct State {
    slope: Slope,
    /// How far below the reserve the line lies.
    conceded: Bytes,
    weighed: Moment,
    reported: Option<Moment>,
    /// Headroom when the present wait for a platform began, or zero if that is less.
    asked_at: Option<Headroom>,
}

impl State {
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
            conceded: Bytes::ZERO,
            weighed: Moment::default(),
            reported: None,
            asked_at: None,
        }
    }
}

#[derive(Clone, Debug, Default)]
pub struct Outcome {
    /// What may be charged before offline work is held. Holds end while it is positive.
    pub credit: Headroom,
    pub evictions: Vec<Eviction>,
    /// No eviction can restore the reserve.
    pub unrelieved: bool,
    /// Why not, when that is news.
    pub report: Option<Case>,
}

/// `candidates` is called only when there is a choice to make, since it may read every workload.
pub fn step(
    state: &mut State,
    input: &Input<'_>,
    candidates: impl FnOnce() -> Vec<Candidate>,
    now: Moment,
) -> Outcome {
    let mode = input.settings.mode;
    // Only a rule that is itself pretending may count would-be victims as gone.
    let imagined = if mode == Mode::Observe { input.pending.imagined } else { Bytes::ZERO };
    let headroom = input.pool.headroom() + imagined;
    let falling = state.slope.step(headroom, now);
    state.conceded = state.conceded.min((headroom - SLACK).deficit());

    let mut outcome = Outcome::default();
    let past_the_line = (headroom + state.conceded).deficit();
    let overrun = input.overrun_limit.is_some_and(|limit| past_the_line >= limit);
    let shortage = shortage(state, input, headroom, falling, now);
    if mode != Mode::Off && (overrun || shortage.is_some()) {
        state.weighed = now;
        let counted = input.pending.returning + imagined;
        let court = Court { input, candidates: candidates(), shortage, overrun, counted, falling };
        outcome.evictions = court.evictions();
        if outcome.evictions.iter().any(|eviction| eviction.mode == mode) {
            state.slope.forget();
        } else if matches!(shortage, Some(Shortage::Reached(_) | Shortage::Stranded))
            && input.pending.dying == 0
        {
            outcome.report = concede(state, &court, headroom, now);
        }
    }
    outcome.credit = headroom + state.conceded;
    outcome.unrelieved = state.conceded > Bytes::ZERO;
    outcome
}

#[derive(Clone, Copy, Debug)]
enum Shortage {
    /// The reserve is short by this much, even with what is on its way back.
    Reached(Bytes),
    /// It will be, before anything can stop the growth.
    Foreseen(Bytes),
    /// The victim's memory stayed behind. Others are not made to pay for the last few pages.
    Stranded,
}

fn shortage(
    state: &State,
    input: &Input<'_>,
    headroom: Headroom,
    falling: Bytes,
    now: Moment,
) -> Option<Shortage> {
    let expected = headroom + input.pending.returning;
    let overdue = expected.deficit() > SLACK && now.since(state.weighed) >= RECONSIDER;
    if input.stranded && expected.surplus() < SLACK && expected.deficit() < SLACK {
        Some(Shortage::Stranded)
    } else if expected + state.conceded <= Headroom::ZERO || overdue {
        Some(Shortage::Reached(expected.deficit()))
    } else if state.conceded > Bytes::ZERO {
        None
    } else {
        let meanwhile = falling.times(input.settings.return_time.0.as_secs_f64());
        let left = match input.brake {
            Brake::Hold { unholdable } => {
                expected + input.pool.reserve_bytes - unholdable.of(meanwhile)
            }
            Brake::None => expected - meanwhile,
        };
        (left < Headroom::ZERO).then(|| Shortage::Foreseen(left.deficit()))
    }
}

fn concede(state: &mut State, court: &Court<'_>, headroom: Headroom, now: Moment) -> Option<Case> {
    let was_conceded = state.conceded > Bytes::ZERO;
    state.conceded = (headroom - SLACK).deficit();
    if matches!(court.shortage, Some(Shortage::Reached(deficit)) if deficit < court.danger()) {
        state.conceded = state.conceded.min(court.danger());
    }
    let news = !was_conceded && state.reported.is_none_or(|at| now.since(at) >= REPORT_AGAIN);
    news.then(|| {
        state.reported = Some(now);
        court.case(&[])
    })
}

/// One weighing of the candidates against one shortage.
struct Court<'a> {
    input: &'a Input<'a>,
    candidates: Vec<Candidate>,
    shortage: Option<Shortage>,
    /// A held workload has gone far past the line.
    overrun: bool,
    /// Earlier victims' memory that has been counted as available.
    counted: Bytes,
    falling: Bytes,
}

impl Court<'_> {
    fn evictions(&self) -> Vec<Eviction> {
        let (rule, chosen) = self.choose();
        if chosen.is_empty() {
            return Vec::new();
        }
        let settings = self.input.settings;
        let limit = if rule.is_extreme() { settings.extreme_kill.mode } else { Mode::Enforce };
        let (mode, case) = (settings.mode.min(limit), Arc::new(self.case(&chosen)));
        let evict = |victim: &Candidate| Eviction {
            victim: victim.clone(),
            rule,
            mode,
            grace: Duration::ZERO,
            case: case.clone(),
        };
        chosen.into_iter().map(evict).collect()
    }

    fn choose(&self) -> (Rule, Vec<&Candidate>) {
        let ordinary = || victims::ordinary(&self.candidates, self.input.protect, self.need());
        let extreme_allowed = self.input.settings.extreme_kill.mode != Mode::Off;
        if self.overrun
            && let Some((candidate, protected)) = victims::offline(&self.candidates)
                .filter(|(candidate, traits)| candidate.overrunning && !traits.never_kill)
                .map(|(candidate, traits)| (candidate, self.input.protect.covers(traits)))
                .filter(|(_, protected)| extreme_allowed || !protected)
                .max_by_key(|(candidate, protected)| (!protected, candidate.relief()))
        {
            return (if protected { Rule::ExtremeKill } else { Rule::Overrun }, vec![candidate]);
        }
        match self.shortage {
            None | Some(Shortage::Stranded) => (Rule::Reserve, Vec::new()),
            Some(Shortage::Foreseen(_)) => (Rule::Slope, ordinary()),
            Some(Shortage::Reached(deficit)) => {
                let chosen = ordinary();
                if chosen.is_empty() && extreme_allowed && deficit >= self.danger() {
                    let largest = victims::extreme(&self.candidates, self.need());
                    (Rule::ExtremeKill, largest.into_iter().collect())
                } else {
                    (Rule::Reserve, chosen)
                }
            }
        }
    }

    fn need(&self) -> Need {
        let deficit = match self.shortage {
            Some(Shortage::Reached(deficit) | Shortage::Foreseen(deficit)) => deficit,
            None | Some(Shortage::Stranded) => self.input.pool.headroom().deficit(),
        };
        let worthwhile = self.input.settings.min_relief.of(self.input.pool.reserve_bytes);
        Need { deficit: deficit.max(LEAST_NEED), worthwhile }
    }

    fn danger(&self) -> Bytes {
        self.input.settings.extreme_kill.danger.of(self.input.pool.reserve_bytes)
    }

    fn case(&self, chosen: &[&Candidate]) -> Case {
        Case {
            figures: Figures {
                pool: Some(self.input.pool.clone()),
                needed_bytes: Some(self.need().deficit),
                returning_bytes: Some(self.counted),
                falling_bytes_per_second: Some(self.falling),
                ..Figures::default()
            },
            candidates: victims::explain(&self.candidates, self.input.protect, chosen),
        }
    }
}
