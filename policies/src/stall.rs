//! Online work that stalls on memory while offline work grows.
//!
//! With swap, the kernel can keep plenty of memory "available" by pushing online pages out, so the
//! reserve is never reached. This rule watches the harm instead. It needs all of: an online
//! workload that stalls for a lasting share of its time, and not at a limit of its own; a node that
//! is reclaiming; and an offline workload that grew meanwhile. One of those that grew is evicted.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::decision::{Case, Eviction, Figures, Rule};
use crate::interval::Interval;
use crate::settings::{self, Mode, Protect};
use crate::snapshot::{Candidate, Sample, Snapshot};
use crate::units::{Bytes, Percent};
use crate::victims::{self, Need};

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State {
    previous: Option<Arc<Snapshot>>,
    /// The last snapshot before the present run of stalls, and the time of its stalled intervals.
    run: Option<(Arc<Snapshot>, Duration)>,
}

pub fn step(
    state: &mut State,
    settings: &settings::Memory,
    protect: &Protect,
    snapshot: &Arc<Snapshot>,
) -> Option<Eviction> {
    let previous = state.previous.replace(snapshot.clone())?;
    if snapshot.ends_rest {
        // How long a stall lasted within the rest is unknown, but growth there may be its cause.
        state.run.get_or_insert((previous, Duration::ZERO));
        return None;
    }
    let mode = settings.mode.min(settings.stall.mode);
    let worst = worst_stall(&previous, snapshot).filter(|(_, share)| *share > settings.stall.above);
    let Some((stalled, share)) = worst.filter(|_| mode != Mode::Off) else {
        // Swapping stalls in bursts, so a run ends only once its mean is below the threshold.
        state.run.take_if(|(before, _)| {
            worst_stall(before, snapshot).is_none_or(|(_, mean)| mean <= settings.stall.above)
        });
        return None;
    };
    let (before, lasted) = state.run.get_or_insert_with(|| (previous.clone(), Duration::ZERO));
    *lasted += snapshot.at.since(previous.at);
    if *lasted < settings.stall.lasting.0 || snapshot.node_reclaim? <= before.node_reclaim? {
        return None;
    }

    let growers = growers(before, snapshot, settings.stall.min_growth);
    let any = Need { deficit: Bytes(1), worthwhile: Bytes(1) };
    let chosen = victims::ordinary(&growers, protect, any);
    let victim = (*chosen.first()?).clone();
    state.run = None;
    let figures = Figures {
        stalled_workload: Some(stalled.workload.name.clone()),
        stalled_percent: Some(share),
        ..Figures::default()
    };
    let case = Case { figures, candidates: victims::explain(&growers, protect, &chosen) };
    Some(Eviction { victim, rule: Rule::Stall, mode, grace: Duration::ZERO, case: Arc::new(case) })
}

fn worst_stall<'a>(before: &'a Snapshot, after: &'a Snapshot) -> Option<(&'a Sample, Percent)> {
    Interval::between(before, after)?
        .online()
        .filter(|pair| !pair.hit_memory_limit())
        .filter_map(|pair| Some((pair.after, pair.rate(|it| it.signals.stalled_seconds)?)))
        .map(|(sample, stalled)| (sample, Percent::ratio(stalled, 1.0)))
        .max_by(|(_, a), (_, b)| a.0.total_cmp(&b.0))
}

/// The offline workloads whose memory and swap together rose by `least` or more.
fn growers(before: &Snapshot, after: &Snapshot, least: Bytes) -> Vec<Candidate> {
    let footprint = |it: &Sample| Some(it.memory?.total() + it.swap_bytes.unwrap_or_default());
    let earlier: HashMap<_, _> = before.workloads.iter().map(|it| (it.workload.id, it)).collect();
    let growth = |sample: &Sample| {
        let then =
            earlier.get(&sample.workload.id).map_or(Some(Bytes::ZERO), |it| footprint(it))?;
        Some(footprint(sample)? - then)
    };
    after
        .workloads
        .iter()
        .filter(|sample| sample.workload.offline.is_some() && growth(sample) >= Some(least))
        .map(|sample| Candidate { growing: true, ..Candidate::of(sample) })
        .collect()
}
