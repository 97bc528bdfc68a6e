//! An offline reader that pushes online work's files out of the page cache.
//!
//! A cap holds a workload to what it cannot give up plus some room for cache, so that it recycles
//! its own pages. Nothing is evicted. There are three grounds:
//!
//! - Refaults: an online workload reads again what reclaim has lately taken from it, and not at a
//!   limit of its own. Readers are cut to an allowance.
//! - Precaution: a reader is about to use up free memory while online work holds cache. By the first
//!   refault most of a hot set is gone, so the reader is kept to the cache that it has. That costs a
//!   stream nothing. One that rereads its files gets more room, until online work refaults.
//! - Crowding: the cache brings a platform close to evicting by itself. Any large one is cut.

use std::collections::BTreeMap;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::{ContentionInput, ContentionRule, Resource, RuleInfo, WakeLevels};
use crate::decision::Figures;
use crate::eviction::{inherited_case, throttling_case};
use crate::interval::{Interval, Pair};
use crate::settings::{Mode, parsed};
use crate::snapshot::{Limit, Pool};
use crate::throttle::{Lift, Notice, Outcome, Part, Throttle, material};
use crate::units::{Amount, Bytes, CgroupId, Moment, Percent, Span};

/// A workload's refaults are blamed on reclaim for this long after reclaim has taken its pages.
const LATELY: Duration = Duration::from_secs(60);
/// A cap is rounded up to a multiple of this, so that it is not rewritten at every tick.
const GRAIN: Bytes = Bytes::mib(4);
/// A cache of up to this many allowances is not worth capping.
const SMALL: f64 = 1.5;
/// The extra room that a capped workload gains in each second in which it rereads its files, as a
/// share of the allowance.
const EASE: f64 = 0.1;
/// A job that has not begun to fill the cache by this age loses the cap that it started with.
const PROBATION: Duration = Duration::from_secs(3);

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// What an online workload may refault in each second.
    #[serde(deserialize_with = "parsed")]
    pub above: Bytes,
    /// A reader that would use up free memory within this time is capped as a precaution.
    #[serde(deserialize_with = "parsed")]
    pub look_ahead: Span,
    /// The cache that a capped workload keeps: a size, or a share of memory.
    #[serde(deserialize_with = "parsed")]
    pub allowance: Amount,
    /// A cap ends once its workload has stopped taking in cache for this long.
    #[serde(deserialize_with = "parsed")]
    pub lift_after: Span,
    /// A cap ends after this time in any case, and is set again if its cause returns.
    #[serde(deserialize_with = "parsed")]
    pub expire_after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            above: Bytes::mib(1),
            look_ahead: Span::secs(2),
            allowance: Amount::Share(Percent(5.0)),
            lift_after: Span::secs(30),
            expire_after: Span::secs(1800),
        }
    }
}

/// The node's memory, as the cache rule sees it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Memory {
    pub total: Bytes,
    /// The memory that can be taken before the kernel begins to reclaim.
    pub free: Bytes,
    /// A platform's own pool, which counts active cache as used. It is `None` unless that pool's
    /// reserve is reached.
    pub crowded: Option<Pool>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
struct Cap {
    since: Moment,
    reading_at: Moment,
    /// The room for cache that a precautionary cap leaves. `None` once refaults have cut it to the
    /// allowance.
    room: Option<Bytes>,
    /// Whether the workload got the cap when it started, and the cap has not yet been reported.
    #[serde(default)]
    is_provisional: bool,
}

/// The reason for which new jobs are capped from their start.
#[derive(Clone, Debug, Serialize, Deserialize)]
struct Learned {
    grounds: Figures,
    is_precaution: bool,
    since: Moment,
    /// When a capped workload last took in cache.
    reading_at: Moment,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    caps: BTreeMap<CgroupId, Cap>,
    /// When each online workload last lost pages to reclaim that its own limit did not cause.
    #[serde(rename = "robbed_at")]
    reclaimed_from_at: BTreeMap<CgroupId, Moment>,
    #[serde(default)]
    learned: Option<Learned>,
}

impl ContentionRule for State {
    type Settings = Settings;
    const INFO: RuleInfo = RuleInfo {
        name: "cache",
        resource: Resource::Memory,
        controller: None,
        judges_idle_spells: true,
    };

    fn step(&mut self, settings: &Settings, input: &ContentionInput<'_>) -> Outcome {
        step(self, settings, input.interval, input.memory.clone())
    }

    fn lower_wake_levels(settings: &Settings, levels: &mut WakeLevels) {
        levels.intake = levels.intake.min(settings.above);
    }

    fn describe_harm(harmed: &str, figures: &Figures) -> Option<String> {
        if let Some(rate) = figures.refaulted_bytes_per_second {
            Some(format!("{harmed} had to read {rate} a second again, as its cache was pushed out"))
        } else if let Some(pool) = &figures.pool {
            Some(format!("its cache counts as used where {pool}"))
        } else {
            let (cached, free) = figures.cached_bytes.zip(figures.free_bytes)?;
            Some(format!(
                "it was about to use up the last {free} of free memory, and {harmed} has {cached} cached"
            ))
        }
    }
}

pub fn step(
    state: &mut State,
    settings: &Settings,
    interval: &Interval<'_>,
    memory: Memory,
) -> Outcome {
    let (mut outcome, now) = (Outcome::default(), interval.now());
    if settings.mode == Mode::Off {
        *state = State::default();
        return outcome;
    }
    let allowance = settings.allowance.of(memory.total);
    let is_reading = |pair: &Pair<'_>| intake(pair) >= settings.above;
    let soon = |pair: &Pair<'_>| intake(pair).times(settings.look_ahead.0.as_secs_f64());
    let readers = || interval.offline().filter(|pair| is_reading(pair));
    let crowded = memory.crowded.map(|pool| Figures { pool: Some(pool), ..Figures::default() });
    let suspects = interval.offline().filter(|pair| crowded.is_some() || is_reading(pair));
    let suspects: Vec<_> = suspects.collect();
    // Refaults during an idle spell may have ended before any reader began.
    let refaulting = state.worst_refaults(interval, settings.above);
    let harm = refaulting.filter(|_| !interval.after.ends_rest).or(crowded);
    let uncapped = readers().filter(|pair| !state.caps.contains_key(&pair.after.workload.id));
    let threat = threat(interval, uncapped.map(soon).sum(), memory.free, allowance);

    let size =
        |pair: &Pair<'_>| if harm.is_some() { cached(pair) } else { cached(pair) + soon(pair) };
    let parts: Vec<_> = (suspects.into_iter().filter(|pair| size(pair) > allowance.times(SMALL)))
        .map(|pair| Part { sample: pair.after, amount: size(pair).0 as f64 })
        .collect();
    let least = material(parts.iter().map(|part| part.amount));

    let mut old_caps = std::mem::take(&mut state.caps);
    for pair in interval.offline() {
        let (workload, Some(usage)) = (&pair.after.workload, pair.after.memory) else { continue };
        let is_culprit =
            parts.iter().any(|it| it.sample.workload.id == workload.id && it.amount >= least);
        let new = |room| Cap { since: now, reading_at: now, room, is_provisional: false };
        let inherited = state.learned.as_ref().filter(|_| pair.is_newborn()).map(|learned| Cap {
            is_provisional: true,
            ..new(learned.is_precaution.then_some(allowance))
        });
        let (mut cap, grounds) = match old_caps.remove(&workload.id).or(inherited) {
            Some(cap) if cap.room.is_none() || harm.is_none() || !is_culprit => (cap, None),
            _ if is_culprit && harm.is_some() => (new(None), harm.as_ref()),
            _ if is_culprit && threat.is_some() => (new(Some(cached(pair))), threat.as_ref()),
            _ => continue,
        };
        if is_reading(pair) {
            cap.reading_at = now;
        }
        if refaults(pair) > settings.above && harm.is_none() {
            cap.room =
                cap.room.map(|it| it.max(allowance) + allowance.times(EASE * interval.seconds));
        }
        let room = cap.room.unwrap_or_default().max(allowance).min(memory.total);
        let memory_bytes = in_grains(usage.total() + room);
        let throttle =
            Throttle { workload: workload.clone(), limit: Limit::Cache { memory_bytes } };
        if let Some(figures) = grounds {
            let case = throttling_case(&parts, least, figures);
            outcome.notices.push(Notice::Throttled(throttle.clone(), case));
            outcome.harm |= harm.is_some();
            let (grounds, is_precaution) = (figures.clone(), harm.is_none());
            state.learned = Some(Learned { grounds, is_precaution, since: now, reading_at: now });
        }
        if cap.is_provisional {
            let is_filling = is_reading(pair) && cached(pair) >= allowance.times(0.5);
            // A cap would slow a job that allocates, for nothing.
            let is_needless =
                now.since(cap.since) >= PROBATION || usage.total() >= allowance.times(0.5);
            match &state.learned {
                Some(learned) if is_filling => {
                    cap.is_provisional = false;
                    outcome.notices.push(Notice::Throttled(
                        throttle.clone(),
                        inherited_case(&learned.grounds),
                    ));
                }
                Some(_) if !is_needless => {}
                _ => continue,
            }
        }
        if let Some(learned) = state.learned.as_mut().filter(|_| !cap.is_provisional) {
            learned.reading_at = learned.reading_at.max(cap.reading_at);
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
    state.learned.take_if(|it| {
        now.since(it.reading_at) >= settings.lift_after.0
            || now.since(it.since) >= settings.expire_after.0
    });
    let memory_bytes = in_grains(allowance.min(memory.total));
    outcome.for_newborns.extend(state.learned.iter().map(|_| Limit::Cache { memory_bytes }));
    outcome
}

fn in_grains(size: Bytes) -> Bytes {
    size.0.checked_next_multiple_of(GRAIN.0).map_or(size, Bytes)
}

fn cached(pair: &Pair<'_>) -> Bytes {
    pair.after.cache.map_or(Bytes::ZERO, |cache| cache.cached_bytes)
}

/// Returns the bytes that enter a workload's cache each second: its growth, plus the replacement of
/// what was reclaimed.
fn intake(pair: &Pair<'_>) -> Bytes {
    let rate = pair.rate(|it| it.cache.map(|it| (it.cached_bytes + it.reclaimed_bytes).0 as f64));
    Bytes(rate.unwrap_or(0.0) as u64)
}

fn refaults(pair: &Pair<'_>) -> Bytes {
    Bytes(pair.rate(|it| Some(it.cache?.refaulted_bytes.0 as f64)).unwrap_or(0.0) as u64)
}

/// Returns the grounds for a precautionary cap, if readers are about to use up free memory while
/// online work holds cache. `wanted` is what the readers will take in next.
fn threat(
    interval: &Interval<'_>,
    wanted: Bytes,
    free: Bytes,
    allowance: Bytes,
) -> Option<Figures> {
    let at_stake: Bytes = interval.services().map(cached).sum();
    let largest = interval.services().max_by_key(|pair| cached(pair))?;
    (wanted > free && at_stake > allowance).then(|| Figures {
        harmed_workload: Some(largest.after.workload.name.clone()),
        cached_bytes: Some(cached(largest)),
        free_bytes: Some(free),
        ..Figures::default()
    })
}

impl State {
    fn worst_refaults(&mut self, interval: &Interval<'_>, above: Bytes) -> Option<Figures> {
        let now = interval.now();
        self.reclaimed_from_at.retain(|_, at| now.since(*at) < LATELY);
        for pair in interval.services() {
            if pair.hit_memory_limit() {
                self.reclaimed_from_at.remove(&pair.after.workload.id);
            } else if pair.rate(|it| Some(it.cache?.reclaimed_bytes.0 as f64)) > Some(0.0) {
                self.reclaimed_from_at.insert(pair.after.workload.id, now);
            }
        }
        let (rate, name) = (interval.services())
            .filter(|pair| self.reclaimed_from_at.contains_key(&pair.after.workload.id))
            .map(|pair| (refaults(pair), &pair.after.workload.name))
            .max()?;
        (rate > above).then(|| Figures {
            harmed_workload: Some(name.clone()),
            refaulted_bytes_per_second: Some(rate),
            ..Figures::default()
        })
    }
}
