//! An offline reader that pushes online work's files out of the page cache.
//!
//! The harm is refaults, in bytes a second: reads of pages that were cached a short while ago. They
//! count if the online workload has lately lost pages to reclaim, and not at a limit of its own.
//! Each offline workload that holds much cache and is taking in more is then capped at what it
//! cannot give up plus an allowance, so that it recycles its own pages. Nothing is evicted.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::Deserialize;

use crate::decision::Figures;
use crate::eviction::throttling_case;
use crate::interval::{Interval, Pair};
use crate::settings::{Mode, parsed};
use crate::throttle::{Lift, Limit, Notice, Outcome, Part, Throttle, material};
use crate::units::{Amount, Bytes, CgroupId, Moment, Percent, Span};

/// How long after reclaim has taken its pages a workload's refaults are put down to that.
const LATELY: Duration = Duration::from_secs(60);
/// A cap moves in steps of this, so that it is not rewritten at every step.
const GRAIN: Bytes = Bytes::mib(4);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// What an online workload may refault in each second.
    #[serde(deserialize_with = "parsed")]
    pub above: Bytes,
    /// The cache that a capped workload keeps: a size, or a share of memory.
    #[serde(deserialize_with = "parsed")]
    pub allowance: Amount,
    /// A cap ends once its workload has stopped taking in cache for this long.
    #[serde(deserialize_with = "parsed")]
    pub lift_after: Span,
    /// It ends after this in any case, and comes back if the refaults do.
    #[serde(deserialize_with = "parsed")]
    pub expire_after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            above: Bytes::mib(1),
            allowance: Amount::Share(Percent(5.0)),
            lift_after: Span::secs(30),
            expire_after: Span::secs(1800),
        }
    }
}

#[derive(Debug)]
struct Cap {
    since: Moment,
    reading_at: Moment,
}

#[derive(Debug, Default)]
pub struct State {
    caps: BTreeMap<CgroupId, Cap>,
    /// When each online workload last lost pages to a shortage that was not its own.
    robbed_at: BTreeMap<CgroupId, Moment>,
}

pub fn step(
    state: &mut State,
    settings: &Settings,
    interval: &Interval<'_>,
    total_memory: Bytes,
) -> Outcome {
    let (mut outcome, now) = (Outcome::default(), interval.now());
    if settings.mode == Mode::Off {
        *state = State::default();
        return outcome;
    }
    let allowance = settings.allowance.of(total_memory);
    let is_reading = |pair: &Pair<'_>| intake(pair) >= Some(settings.above.0 as f64);
    let harm = state.worst_refaults(interval, settings.above);
    let parts: Vec<_> = (interval.offline().filter(|pair| is_reading(pair)))
        .filter_map(|pair| Some((pair.after, pair.after.cache?.cached_bytes)))
        .filter(|(_, cached)| *cached > allowance.times(1.5))
        .map(|(sample, cached)| Part { sample, amount: cached.0 as f64 })
        .collect();
    let least = material(parts.iter().map(|part| part.amount));

    let mut old_caps = std::mem::take(&mut state.caps);
    for pair in interval.offline() {
        let (workload, Some(usage)) = (&pair.after.workload, pair.after.memory) else { continue };
        let memory_bytes = Bytes((usage.total() + allowance).0.next_multiple_of(GRAIN.0));
        let throttle =
            Throttle { workload: workload.clone(), limit: Limit::Cache { memory_bytes } };
        let is_culprit =
            || parts.iter().any(|it| it.sample.workload.id == workload.id && it.amount >= least);
        let mut cap = match (old_caps.remove(&workload.id), &harm) {
            (Some(cap), _) => cap,
            (None, Some(figures)) if is_culprit() => {
                let case = throttling_case(&parts, least, figures);
                outcome.notices.push(Notice::Throttled(throttle.clone(), case));
                outcome.harm = true;
                Cap { since: now, reading_at: now }
            }
            (None, _) => continue,
        };
        if is_reading(pair) {
            cap.reading_at = now;
        }
        if now.since(cap.reading_at) >= settings.lift_after.0 {
            outcome.notices.push(Notice::Lifted(throttle, Lift::NeedEnded));
        } else if now.since(cap.since) >= settings.expire_after.0 {
            outcome.notices.push(Notice::Lifted(throttle, Lift::Expired));
        } else {
            state.caps.insert(workload.id, cap);
            outcome.throttles.push(throttle);
        }
    }
    outcome
}

/// What enters its cache in each second: growth, and the replacement of what was reclaimed.
fn intake(pair: &Pair<'_>) -> Option<f64> {
    pair.rate(|it| it.cache.map(|cache| (cache.cached_bytes + cache.reclaimed_bytes).0 as f64))
}

impl State {
    fn worst_refaults(&mut self, interval: &Interval<'_>, above: Bytes) -> Option<Figures> {
        let now = interval.now();
        self.robbed_at.retain(|_, at| now.since(*at) < LATELY);
        for pair in interval.online() {
            if pair.hit_memory_limit() {
                self.robbed_at.remove(&pair.after.workload.id);
            } else if pair.rate(|it| Some(it.cache?.reclaimed_bytes.0 as f64)) > Some(0.0) {
                self.robbed_at.insert(pair.after.workload.id, now);
            }
        }
        let refaults = |pair: &Pair<'_>| pair.rate(|it| Some(it.cache?.refaulted_bytes.0 as f64));
        let (rate, name) = (interval.online())
            .filter(|pair| self.robbed_at.contains_key(&pair.after.workload.id))
            .filter_map(|pair| Some((Bytes(refaults(pair)? as u64), &pair.after.workload.name)))
            .max()?;
        (rate > above).then(|| Figures {
            harmed_workload: Some(name.clone()),
            refaulted_bytes_per_second: Some(rate),
            ..Figures::default()
        })
    }
}
