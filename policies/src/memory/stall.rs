//! Online work that stalls on memory while offline work grows.
//!
//! With swap, the kernel can keep plenty of memory "available" by pushing online pages out, so the
//! reserve is never reached. This rule watches the harm instead. It needs all of: an online
//! workload that stalls for a lasting share of its time, and not at a limit of its own; a node that
//! is reclaiming; and an offline workload that grew meanwhile. One of those that grew is evicted.
//!
//! A database that is larger than memory always stalls, and some job has always grown. So growth
//! must be material for the node's size, and more of it is needed after each eviction that has not
//! ended the stalls.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::decision::{Case, Eviction, Figures, Rule};
use crate::eviction::victims::{self, Need};
use crate::interval::{Interval, Pair};
use crate::settings::{self, Mode, Protect};
use crate::snapshot::{Candidate, Sample, Snapshot};
use crate::units::{Bytes, Moment, Percent};

/// The threads that stall must each do so for this share of the threshold. Many threads that each
/// lose a moment add up to a large time, but delay no request.
const PER_THREAD: f64 = 0.1;
/// Each eviction that the stalls outlast multiplies the growth that the next one needs by this.
const GROWTH_FACTOR_AFTER_A_MISS: f64 = 4.0;
/// A break in the stalls of this length shows that evictions have helped.
const RELIEF: Duration = Duration::from_secs(30);

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    previous: Option<Arc<Snapshot>>,
    /// The last snapshot before the present run of stalls, and the time of its stalled intervals.
    run: Option<(Arc<Snapshot>, Duration)>,
    /// The number of evictions since the last relief. `stalled_at` is when online work last stalled.
    #[serde(default)]
    evictions: u8,
    #[serde(default)]
    stalled_at: Moment,
}

pub fn step(
    state: &mut State,
    settings: &settings::Memory,
    protect: &Protect,
    snapshot: &Arc<Snapshot>,
) -> Option<Eviction> {
    let previous = state.previous.replace(snapshot.clone())?;
    if snapshot.ends_rest {
        // How long a stall lasted within the idle spell is unknown, but growth in that time may be
        // its cause.
        state.run.get_or_insert((previous, Duration::ZERO));
        return None;
    }
    let mode = settings.mode.min(settings.stall.mode);
    let worst = worst_stall(&previous, snapshot, settings.stall.above);
    let Some((stalled, share)) = worst.filter(|_| mode != Mode::Off) else {
        // Swapping stalls in bursts, so a run ends only once its mean is below the threshold.
        state
            .run
            .take_if(|(before, _)| worst_stall(before, snapshot, settings.stall.above).is_none());
        return None;
    };
    if snapshot.at.since(std::mem::replace(&mut state.stalled_at, snapshot.at)) >= RELIEF {
        state.evictions = 0;
    }
    let (before, lasted) = state.run.get_or_insert_with(|| (previous.clone(), Duration::ZERO));
    *lasted = lasted.saturating_add(snapshot.at.since(previous.at));
    if *lasted < settings.stall.lasting.0 || snapshot.node_reclaim? <= before.node_reclaim? {
        return None;
    }

    let (growers, growth) = growers(before, snapshot, settings.stall.min_growth);
    let material =
        settings.stall.min_total_growth.of(snapshot.memory_total_bytes.unwrap_or_default());
    if growth
        < material
            .max(settings.stall.min_growth)
            .times(GROWTH_FACTOR_AFTER_A_MISS.powi(state.evictions.into()))
    {
        return None;
    }
    let any = Need { deficit: Bytes(1), worthwhile: Bytes(1) };
    let chosen = victims::ordinary(&growers, protect, any);
    let victim = (*chosen.first()?).clone();
    (state.run, state.evictions) = (None, state.evictions.saturating_add(1));
    let figures = Figures {
        stalled_workload: Some(stalled.workload.name.clone()),
        stalled_percent: Some(share),
        ..Figures::default()
    };
    let case = Case { figures, candidates: victims::explain(&growers, protect, &chosen) };
    Some(Eviction { victim, rule: Rule::Stall, mode, grace: Duration::ZERO, case: Arc::new(case) })
}

/// The online workload that has stalled most, if any has for more than `above` of its time.
fn worst_stall<'a>(
    before: &'a Snapshot,
    after: &'a Snapshot,
    above: Percent,
) -> Option<(&'a Sample, Percent)> {
    Interval::between(before, after)?
        .services()
        .filter(|pair| !pair.hit_memory_limit())
        .filter_map(|pair| Some((pair.after, stalled_share(pair, above)?)))
        .max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0))
}

/// Returns a workload's time in stalls, as a share of all the time that its threads asked for, or
/// of one core if that is more. Returns `None` unless the share exceeds `above`.
fn stalled_share(pair: &Pair<'_>, above: Percent) -> Option<Percent> {
    let stalled = pair.rate(|it| it.signals.stalled_seconds)?;
    let running = [pair.cores_used(), pair.rate(|it| it.signals.waited_seconds)];
    // Without the probe the figure is PSI's, which is not a sum over threads.
    let Some(threads) = pair.rate(|it| Some(it.signals.stalled_threads? as f64)) else {
        return Some(Percent::ratio(stalled, 1.0)).filter(|share| *share > above);
    };
    let demand = (running.into_iter().flatten().sum::<f64>() + stalled).min(threads.max(1.0));
    let share = Percent::ratio(stalled, demand.max(1.0));
    (share > above && Percent::ratio(stalled, threads.max(1.0)).0 > above.0 * PER_THREAD)
        .then_some(share)
}

/// The offline workloads whose memory and swap together rose by `least` or more, and their growth.
fn growers(before: &Snapshot, after: &Snapshot, least: Bytes) -> (Vec<Candidate>, Bytes) {
    let footprint = |it: &Sample| Some(it.memory?.total() + it.swap_bytes.unwrap_or_default());
    let earlier: HashMap<_, _> = before.workloads.iter().map(|it| (it.workload.id, it)).collect();
    let grown = |sample: &Sample| {
        let then =
            earlier.get(&sample.workload.id).map_or(Some(Bytes::ZERO), |it| footprint(it))?;
        let growth = Some(footprint(sample)? - then).filter(|growth| *growth >= least)?;
        Some((Candidate { growing: true, ..Candidate::of(sample) }, growth))
    };
    let offline = after.workloads.iter().filter(|sample| sample.workload.offline.is_some());
    let (growers, growths): (Vec<_>, Vec<_>) = offline.filter_map(grown).unzip();
    (growers, growths.into_iter().sum())
}
