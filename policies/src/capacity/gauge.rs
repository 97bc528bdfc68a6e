//! The capacity of one resource, in cores or in bytes.

use std::collections::VecDeque;

use serde::{Deserialize, Serialize};

use super::forecast::{Expected, Forecast, Measured};
use super::settings::{Model, Settings};
use super::{Alarm, Input, Use, Verdict};
use crate::units::{Moment, Percent};

/// Under the reclaimed model, high use alone does not take capacity below this share of the
/// estimate: a node that batch work keeps full is doing what it should.
const RECLAIMED_FLOOR: f64 = 0.5;
/// An increase is calculated from at least this share of the node, so that a capacity of zero can grow.
const LEAST_BASE: f64 = 0.1;
/// For this many seconds after a start, the reclaimed model goes by the latest period alone.
/// Services load their data at such a time, and would make up most of so short a history.
const WARM_UP_SECONDS: f64 = 120.0;

/// A resource's bounds, with every default and share worked out.
pub struct Limits {
    pub physical: f64,
    pub overcommit_below: Percent,
    pub drop_off_above: Percent,
    pub configured: f64,
    pub floor: Option<f64>,
    pub ceiling: f64,
    pub reservation: f64,
    /// The upper bound that plans and taints impose.
    pub cap: f64,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gauge {
    /// The capacity that measured use allows. Plans and taints may allow less.
    pub earned: Option<f64>,
    pub verdict: Option<Verdict>,
    /// The mean use over the last period.
    pub used: Use,
    changed_at: Moment,
    /// Use multiplied by seconds, summed since the last verdict.
    sum: Use,
    seconds: f64,
    /// The worst alarm since the last verdict. `answered` is the alarm that the last verdict responded to.
    alarm: Option<Alarm>,
    answered: Option<Alarm>,
    online: VecDeque<(Moment, f64)>,
    /// The time that has been measured since the start.
    #[serde(default)]
    age_seconds: f64,
    #[serde(default)]
    pub forecast: Forecast,
    /// The latest forecast, which is `None` under other models and until enough is known.
    #[serde(default)]
    pub expected: Option<Expected>,
}

impl Gauge {
    pub fn restored(earned: f64, now: Moment) -> Self {
        Self { earned: Some(earned), changed_at: now, ..Self::default() }
    }

    /// Adds a measurement, and returns the capacity that has been earned. `used` is the mean use
    /// over the last `input.seconds`.
    pub fn step(
        &mut self,
        (settings, limits): (&Settings, &Limits),
        (used, input): (Use, &Input<'_>),
        alarm: Option<Alarm>,
        now: Moment,
    ) -> f64 {
        let seconds = input.seconds;
        self.sum = self.sum.zip(used, |sum, used| sum + used * seconds);
        self.seconds += seconds;
        self.age_seconds += seconds;
        self.alarm = self.alarm.max(alarm);
        let is_due = self.seconds >= settings.period.0.as_secs_f64();
        if is_due || self.verdict.is_none() || self.alarm > self.answered {
            let sum = std::mem::take(&mut self.sum);
            self.used = sum.zip(sum, |sum, _| sum / self.seconds);
            let measured =
                Measured { online: self.used.online(), seconds: self.seconds, time: input.time };
            self.update_forecast(is_due.then_some(measured), settings, limits);
            (self.seconds, self.answered) = (0.0, self.alarm.take());
            if is_due && self.is_warming_up(settings) {
                self.online.clear();
            }
            // Only a whole period is a fair sample of online use.
            self.online.extend(is_due.then_some((now, self.used.online())));
            self.online.retain(|(at, _)| now.since(*at) < settings.window.0);
            self.judge(settings, limits, now);
        }
        self.earned.unwrap_or_default()
    }

    fn update_forecast(
        &mut self,
        measured: Option<Measured>,
        settings: &Settings,
        limits: &Limits,
    ) {
        if settings.model != Model::Forecast {
            self.expected = None;
        } else if let Some(measured) = measured {
            self.forecast.observe(measured, limits.physical, settings.horizon.0);
            let Use { offline, dedicated, .. } = self.used;
            self.expected =
                self.forecast.expected(limits.physical - dedicated - limits.reservation - offline);
        }
    }

    fn is_warming_up(&self, settings: &Settings) -> bool {
        settings.model != Model::Ratio && self.age_seconds <= WARM_UP_SECONDS
    }

    fn judge(&mut self, settings: &Settings, limits: &Limits, now: Moment) {
        let Use { node, offline, .. } = self.used;
        let verdict = if self.answered.is_some() {
            Verdict::DropOff
        } else if self.expected.is_some() {
            // A forecast already leaves room for online work, so a full node is no reason to offer less.
            let has_more = self.earned.is_none_or(|it| it < self.estimate(settings, limits));
            if has_more { Verdict::OverCommit } else { Verdict::Keep }
        } else if Percent::ratio(node, limits.physical) < limits.overcommit_below {
            Verdict::OverCommit
        } else if Percent::ratio(offline, node) > limits.drop_off_above {
            Verdict::DropOff
        } else {
            Verdict::Keep
        };
        self.verdict = Some(verdict);

        let (floor, top) = match settings.model {
            Model::Ratio => (limits.floor.unwrap_or(limits.configured), limits.ceiling),
            Model::Reclaimed | Model::Forecast => {
                let left = self.estimate(settings, limits).max(limits.floor.unwrap_or(0.0));
                (limits.floor.unwrap_or(left * RECLAIMED_FLOOR), left.min(limits.ceiling))
            }
        };
        let floor = floor.min(top);
        let Some(current) = self.earned else {
            let start = if settings.model == Model::Ratio { limits.configured } else { top };
            (self.earned, self.changed_at) = (Some(start.clamp(floor, top)), now);
            return;
        };
        let ratio = settings.change_ratio.0 / 100.0;
        let may_rise =
            now.since(self.changed_at) >= settings.interval.0 || self.is_warming_up(settings);
        let wanted = match verdict {
            Verdict::OverCommit if may_rise => {
                let base = current.max(floor).max(limits.physical * LEAST_BASE);
                let next =
                    if settings.model == Model::Ratio { current + base * ratio } else { top };
                // A node that is idle because of a cap has not shown that it can take more.
                next.min(limits.cap.max(floor)).max(current)
            }
            // Whatever took capacity below its floor has passed, so it climbs back.
            Verdict::Keep if may_rise => (current + floor * ratio).min(floor).max(current),
            Verdict::DropOff if self.answered == Some(Alarm::Harm) => current * (1.0 - ratio),
            Verdict::DropOff => (current * (1.0 - ratio)).max(floor.min(current)),
            Verdict::OverCommit | Verdict::Keep => current,
        }
        .min(top);

        // The last small step to a fixed bound is allowed, or the bound could never be reached.
        let to_bound = settings.model == Model::Ratio && (wanted == top || wanted == floor);
        let change = (wanted - current).abs();
        // A forecast's margin may be smaller than the dead band, so the offer follows it exactly.
        let is_exact = to_bound || (self.expected.is_some() && wanted == top);
        if change > current * settings.dead_band.0 / 100.0 || (is_exact && change > 0.0) {
            (self.earned, self.changed_at) = (Some(wanted), now);
        }
    }

    /// Estimates how much of the resource online work leaves unused.
    fn estimate(&self, settings: &Settings, limits: &Limits) -> f64 {
        let mut uses: Vec<_> = self.online.iter().map(|(_, used)| *used).collect();
        uses.sort_by(f64::total_cmp);
        let rank = (uses.len() as f64 * settings.percentile.0 / 100.0).ceil() as usize;
        let recent = uses.get(rank.saturating_sub(1)).copied().unwrap_or(self.used.online());
        let online = self.expected.map_or(recent, |expected| expected.peak);
        (limits.physical - self.used.dedicated - online - limits.reservation).max(0.0)
    }
}
