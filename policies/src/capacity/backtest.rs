//! Running the capacity rule over a trace of a host's past use, to see what each model would have offered.

use std::time::Duration;

use jiff::Timestamp;
use serde::Serialize;

use super::forecast::SLOT_SECONDS;
use super::trace::Series;
use super::{Input, Model, Resources, Settings, State, Use, step};
use crate::units::{Amount, Bytes, Millicores, Moment, Span};

/// The first three days, in which the forecast model is still learning, are not scored.
pub const WARM_UP_SLOTS: usize = 3 * 288;
/// The trace stands for the CPU use of a node with this many cores, so that a core is one percent.
const CORES: f64 = 100.0;

/// Figures are percentages: of the predictions, and of the node.
#[derive(Debug, Serialize)]
pub struct Score {
    pub model: Model,
    /// How often the peak within the horizon would have needed some of what was offered.
    pub miss_percent: f64,
    pub mean_offer_percent: f64,
    /// The offer at the end of each slot.
    #[serde(skip)]
    pub offers: Vec<Option<f64>>,
}

#[derive(Debug, Serialize)]
pub struct Backtest {
    pub models: Vec<Score>,
    /// The mean offer of a model that knew each coming peak.
    pub oracle_offer_percent: f64,
    /// The offer of a fixed limit that leaves room for the highest peak of the trace.
    pub fixed_offer_percent: f64,
}

/// `size` is the node's size in the series' own unit.
pub fn run(series: &Series, size: f64, horizon: Duration) -> Result<Backtest, String> {
    let uses = Vec::from_iter(series.peaks.iter().map(|peak| Some((*peak)? / size * CORES)));
    let ahead = horizon.as_secs().div_ceil(SLOT_SECONDS as u64).max(1) as usize;
    let coming_peak = |slot: usize| {
        let coming = uses.get(slot + 1..=slot + ahead).filter(|_| uses[slot].is_some())?;
        Some((slot, coming.iter().flatten().copied().reduce(f64::max)?))
    };
    let scored = Vec::from_iter((WARM_UP_SLOTS..uses.len()).filter_map(coming_peak));
    if scored.is_empty() {
        let days = uses.len() as f64 / 288.0;
        return Err(format!("it covers {days:.1} days, and the first 3 are needed for learning"));
    }
    let mean = |of: &dyn Fn(usize, f64) -> f64| {
        scored.iter().map(|(slot, peak)| of(*slot, *peak)).sum::<f64>() / scored.len() as f64
    };
    let fixed = (CORES - series.peak() / size * CORES).max(0.0);
    let score = |model| {
        let mut settings = Settings { model, horizon: Span(horizon), ..Settings::default() };
        settings.cpu.configured = Some(Amount::Size(Millicores::of_cores(fixed)));
        let offers = offers(&settings, series.start, &uses);
        let offer = |slot: usize| offers[slot].unwrap_or_default();
        // Offers are rounded to a millicore.
        let is_missed = |slot, peak: f64| offer(slot) > (CORES - peak).max(0.0) + 0.001;
        Score {
            model,
            miss_percent: mean(&|slot, peak| if is_missed(slot, peak) { 100.0 } else { 0.0 }),
            mean_offer_percent: mean(&|slot, _| offer(slot)),
            offers,
        }
    };
    Ok(Backtest {
        models: Model::ALL.map(score).into(),
        oracle_offer_percent: mean(&|_, peak| (CORES - peak).max(0.0)),
        fixed_offer_percent: fixed,
    })
}

fn offers(settings: &Settings, start: Timestamp, uses: &[Option<f64>]) -> Vec<Option<f64>> {
    let (mut state, mut offered) = (State::default(), 0.0);
    let offer_after = |(slot, online): (usize, &Option<f64>)| {
        let (online, elapsed) = ((*online)?, (slot as i64 + 1) * SLOT_SECONDS);
        // The ratio model goes by the node's whole use, so jobs must take up what it offers.
        let offline = match settings.model {
            Model::Ratio => f64::min(offered, CORES - online).max(0.0),
            Model::Reclaimed | Model::Forecast => 0.0,
        };
        let input = Input {
            physical: Resources {
                cpu_millicores: Millicores::of_cores(CORES),
                memory_bytes: Bytes(1),
            },
            architecture: "x86_64",
            reserve: Bytes::ZERO,
            cpu: Use { node: online + offline, offline, ..Use::default() },
            memory: Use::default(),
            seconds: SLOT_SECONDS as f64,
            cpu_alarm: None,
            memory_alarm: None,
            tainted: false,
            time: Timestamp::from_second(start.as_second() + elapsed).ok()?,
        };
        let now = Moment(elapsed.unsigned_abs() * 1_000_000_000);
        offered = step(&mut state, settings, &input, now)?.offered.cpu_millicores.cores();
        Some(offered)
    };
    uses.iter().enumerate().map(offer_after).collect()
}
