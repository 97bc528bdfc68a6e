//! Running a recording through a configuration, and comparing the decisions with those recorded.
//!
//! The node cannot answer a replay: it did what the recorded decisions led to. A victim that only
//! the replay chooses counts as gone from then on, as in a dry run.

mod memory;

use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use levee_policies::decision::Eviction;
use levee_policies::interval::Interval;
use levee_policies::scratch;
use levee_policies::snapshot::{Snapshot, Workload};
use levee_policies::units::Moment;
use serde::Serialize;

use super::{Decision, Recording};
use crate::config::{Config, Origin, Text};
use crate::judge::Circumstances;
use crate::platform::host::Rules;

/// How a decision fares in the replay.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Change {
    Same,
    Earlier,
    Later,
    Dropped,
    Added,
}

#[derive(Debug, Serialize)]
pub struct Comparison {
    pub change: Change,
    /// Each from the incident's first record.
    pub recorded_seconds: Option<f64>,
    pub replayed_seconds: Option<f64>,
    /// As replayed, unless it was dropped.
    #[serde(flatten)]
    pub decision: Decision,
}

impl Comparison {
    pub fn differs(&self) -> bool {
        self.change != Change::Same
    }

    pub fn seconds(&self) -> f64 {
        self.replayed_seconds.or(self.recorded_seconds).unwrap_or_default()
    }

    pub fn describe(&self) -> String {
        let shift = (self.seconds() - self.recorded_seconds.unwrap_or_default()).abs();
        match self.change {
            Change::Same => "same".into(),
            Change::Earlier => format!("{shift:.3} s earlier"),
            Change::Later => format!("{shift:.3} s later"),
            Change::Dropped => "would not happen".into(),
            Change::Added => "would be new".into(),
        }
    }
}

type Decisions = Vec<(Moment, Decision)>;

/// Without `other`, the recording goes through its own configuration.
pub fn replay(recording: &Recording, other: Option<Text>) -> Result<Vec<Comparison>> {
    let configs = Configs::new(recording, other)?;
    let mut replayed = memory::replay(recording, &configs);
    replayed.extend(replay_ticks(recording, &configs));
    let passes = recording.passes().map(|pass| (pass.at, &pass.decisions));
    let ticks = recording.ticks().map(|(_, after, tick)| (after.at, &tick.judged.decisions));
    let recorded =
        passes.chain(ticks).flat_map(|(at, all)| all.iter().map(move |it| (at, it.clone())));
    Ok(compare(recording, recorded.collect(), replayed))
}

struct Configs {
    recorded: Config,
    other: Config,
    /// The host's selectors of each, if they differ.
    selectors: Option<(Rules, Rules)>,
}

impl Configs {
    /// The agent's flags override the other file too, except where that file makes a change.
    fn new(Recording { header, .. }: &Recording, other: Option<Text>) -> Result<Self> {
        let mut origin = header.origin.clone();
        if let Some(text) = other {
            let (old, new) = (origin.text.parse()?, text.parse()?);
            origin.memory_reserve.take_if(|_| {
                new.memory.reserve.is_some() && new.memory.reserve != old.memory.reserve
            });
            origin.text = text;
        }
        let in_effect = |origin: &Origin| {
            anyhow::Ok(
                Config { dry_run: header.dry_run, ..origin.config()? }.in_effect(header.paused),
            )
        };
        let (recorded, other) = (in_effect(&header.origin)?, in_effect(&origin)?);
        let selectors = (recorded.host != other.host)
            .then(|| (Rules::new(&recorded.host), Rules::new(&other.host)));
        Ok(Self { recorded, other, selectors })
    }

    /// Gives a host's workload the class and traits that the other configuration would.
    fn reclassify(&self, workload: &mut Workload) {
        let Some((old, new)) = &self.selectors else { return };
        let path = Path::new(workload.name.as_str());
        if old.covers(path) || workload.offline.is_none() {
            workload.offline = new.covers(path).then(|| new.describe(path));
        }
    }

    fn is_newly_offline(&self, workload: &Workload) -> bool {
        let path = Path::new(workload.name.as_str());
        self.selectors.as_ref().is_some_and(|(old, new)| new.covers(path) && !old.covers(path))
    }

    fn reclassified(&self, mut snapshot: Arc<Snapshot>) -> Arc<Snapshot> {
        if self.selectors.is_some() {
            let samples = &mut Arc::make_mut(&mut snapshot).workloads;
            samples.iter_mut().for_each(|sample| self.reclassify(&mut sample.workload));
        }
        snapshot
    }
}

fn replay_ticks(recording: &Recording, configs: &Configs) -> Decisions {
    let (mut rules, config) = (recording.start.rules.clone(), &configs.other);
    let (mut decisions, mut ghosts) = (Vec::new(), Vec::new());
    for (before, after, tick) in recording.ticks() {
        let (before, after) = (configs.reclassified(before), configs.reclassified(after));
        let Some(interval) = Interval::between(&before, &after) else { continue };
        let told = &tick.judged.circumstances;
        let leaving = [&told.leaving[..], &ghosts].concat();
        let circumstances = Circumstances { leaving, ..told.clone() };
        let mut ruling = rules.step(config, (&interval, &after), &circumstances);
        let docket = circumstances.docket(config, &after);
        for (state, scan) in &tick.judged.scans {
            ruling.evictions.extend(scratch::step(state, &config.scratch, scan, &docket));
        }
        for (state, scan) in &tick.judged.inode_scans {
            ruling.evictions.extend(scratch::step_inodes(state, &config.scratch, scan, &docket));
        }
        ruling.evictions.retain(|it| !ghosts.contains(&it.victim.workload.id));
        let new = ruling.evictions.iter().filter(|it| is_new(it, &tick.judged.decisions));
        ghosts.extend(new.map(|it| it.victim.workload.id));
        decisions.extend(Decision::of_ruling(&ruling).into_iter().map(|it| (after.at, it)));
    }
    decisions
}

fn is_new(eviction: &Eviction, recorded: &[Decision]) -> bool {
    let decision = Decision::of_eviction(eviction);
    !recorded.iter().any(|it| it.is_like(&decision))
}

/// Pairs each recorded decision with its like at the same moment, or failing that at another.
fn compare(
    recording: &Recording,
    mut recorded: Decisions,
    mut replayed: Decisions,
) -> Vec<Comparison> {
    let mut all = Vec::new();
    let mut note = |then: Option<Moment>, now: Option<Moment>, decision| {
        let change = match (then, now) {
            (_, None) => Change::Dropped,
            (None, _) => Change::Added,
            _ if now < then => Change::Earlier,
            _ if now > then => Change::Later,
            _ => Change::Same,
        };
        let [recorded_seconds, replayed_seconds] =
            [then, now].map(|it| it.map(|at| recording.seconds(at)));
        all.push(Comparison { change, recorded_seconds, replayed_seconds, decision });
    };
    for is_exact in [true, false] {
        recorded.retain(|(then, old)| {
            let fits =
                |(now, new): &(Moment, Decision)| new.is_like(old) && (now == then || !is_exact);
            let found = replayed.iter().position(fits).map(|index| replayed.remove(index));
            found.map(|(now, new)| note(Some(*then), Some(now), new)).is_none()
        });
    }
    recorded.into_iter().for_each(|(at, decision)| note(Some(at), None, decision));
    replayed.into_iter().for_each(|(at, decision)| note(None, Some(at), decision));
    all.sort_by(|a, b| a.seconds().total_cmp(&b.seconds()));
    all
}
