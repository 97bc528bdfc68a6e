//! Replaying the passes of the memory rule.
//!
//! Workloads are measured at each tick, and in a pass only if the rule asked for candidates. Between two
//! measurements, a workload is taken to have the larger of the two sizes. That way a runaway job is not
//! missed, and other workloads are not evicted in place of one that has been killed since.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use levee_policies::memory;
use levee_policies::snapshot::{Candidate, Sample, Snapshot};
use levee_policies::units::{Bytes, CgroupId, Moment};

use super::{Configs, Decisions, is_new};
use crate::record::flight::{Decision, Pass, PoolKind, Recording};

pub(super) fn replay(recording: &Recording, configs: &Configs) -> Decisions {
    let Configs { recorded, other, .. } = configs;
    let sightings = Sightings::of(recording, configs);
    let mut has_diverged = recorded.memory != other.memory;
    let (mut decisions, mut states) = (Vec::new(), BTreeMap::new());
    // `victims` are all that the replay has chosen. `replay_only_victims` are those among them that really kept running.
    let (mut victims, mut replay_only_victims) = (BTreeSet::new(), BTreeSet::new());
    let mut node_size = Bytes::ZERO;
    for original in recording.passes() {
        let state = states.entry(&original.pool.name).or_insert_with(|| original.state.clone());
        // Using the recorded state also bridges any passes that the recorder missed.
        if !has_diverged {
            state.clone_from(&original.state);
        }
        let mut pass = Pass { candidates: None, ..original.clone() };
        let (pool, total) = (&mut pass.pool, original.pool.total_bytes);
        if pass.kind == PoolKind::Node {
            node_size = total;
        }
        pool.reserve_bytes = match pass.kind {
            PoolKind::Node => {
                pool.reserve_bytes + other.memory.node_reserve(total)
                    - recorded.memory.node_reserve(total)
            }
            PoolKind::Limit | PoolKind::Commit => other.memory.shared_reserve(total),
            PoolKind::Numa => {
                let [old, new] =
                    [recorded, other].map(|it| it.memory.node_reserve(node_size).0 as f64);
                pool.reserve_bytes.times(new / old.max(1.0))
            }
            PoolKind::Threshold => pool.reserve_bytes,
        };
        let is_within = |it: &Candidate| {
            let limit = original
                .pool
                .name
                .as_str()
                .strip_prefix('/')
                .filter(|_| original.kind == PoolKind::Limit);
            limit.is_none_or(|limit| Path::new(it.workload.name.as_str()).starts_with(limit))
        };
        let around = || sightings.around(original.at).filter(is_within);
        if !replay_only_victims.is_empty() {
            let freed = around()
                .filter(|it| replay_only_victims.contains(&it.workload.id))
                .filter_map(|it| it.relief());
            pool.available_bytes = pool.available_bytes + freed.sum::<Bytes>();
        }

        let living = || around().filter(|it| !victims.contains(&it.workload.id));
        let candidates = || match original.candidates.clone() {
            Some(mut all) => {
                all.retain(|it| !replay_only_victims.contains(&it.workload.id));
                all.iter_mut().for_each(|it| configs.classes.apply(&mut it.workload));
                all.extend(living().filter(|it| configs.classes.is_newly_offline(&it.workload)));
                all
            }
            None => living().collect(),
        };
        let (input, evidence) = (pass.input(&other.memory, &other.protect), pass.evidence.clone());
        let outcome =
            memory::step_with(state, &input, pass.alerts, || (candidates(), evidence), pass.at);
        for eviction in &outcome.evictions {
            let id = eviction.victim.workload.id;
            victims.insert(id);
            replay_only_victims.extend(is_new(eviction, &original.decisions).then_some(id));
        }
        let new = Decision::of_outcome(&outcome, other.memory.mode);
        has_diverged |= !replay_only_victims.is_empty() || new.len() != original.decisions.len();
        decisions.extend(new.into_iter().map(|it| (pass.at, it)));
    }
    decisions
}

/// The offline workloads at each moment at which they were measured.
struct Sightings {
    ticks: BTreeMap<Moment, Vec<Candidate>>,
    passes: BTreeMap<Moment, Vec<Candidate>>,
}

impl Sightings {
    fn of(recording: &Recording, configs: &Configs) -> Self {
        let candidate = |it: &Sample| Candidate { growing: true, ..Candidate::of(it) };
        let of_snapshot = |it: &Snapshot| (it.at, it.running_offline().map(candidate).collect());
        let snapshots =
            [recording.start.snapshot.clone()].into_iter().chain(recording.ticks().map(|it| it.1));
        let ticks =
            snapshots.map(|it| of_snapshot(&configs.classes.apply_to_snapshot(it))).collect();
        let mut passes = BTreeMap::new();
        for pass in recording.passes() {
            let Some(mut candidates) = pass.candidates.clone() else { continue };
            candidates.iter_mut().for_each(|it| configs.classes.apply(&mut it.workload));
            passes.insert(pass.at, candidates);
        }
        Self { ticks, passes }
    }

    fn around(&self, at: Moment) -> impl Iterator<Item = Candidate> {
        let (before, after) = (self.ticks.range(..at).next_back(), self.ticks.range(at..).next());
        let until = after.map_or(Moment(u64::MAX), |(then, _)| *then);
        let weighed = self.passes.range(at..=until).next();
        let mut larger = BTreeMap::<CgroupId, &Candidate>::new();
        for candidate in [before, weighed, after].into_iter().flatten().flat_map(|(_, all)| all) {
            let kept = larger.entry(candidate.workload.id).or_insert(candidate);
            if candidate.relief() > kept.relief() {
                *kept = candidate;
            }
        }
        larger.into_values().cloned()
    }
}
