//! The rules that go by snapshots: stalls, CPU, disks and cache.
//!
//! Nothing here reads the node or acts on it, so the control loop and a replay run the same code.

use std::sync::Arc;

use levee_policies::decision::Eviction;
use levee_policies::eviction::Docket;
use levee_policies::interval::Interval;
use levee_policies::ledger::History;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::throttle::{Limit, Notice, Outcome, Throttle};
use levee_policies::units::CgroupId;
use levee_policies::{cache, cpu, disk, stall};
use serde::{Deserialize, Serialize};

use crate::config::Config;

/// A rule's state, with its latest outcome and the mode that both belong to.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Slot<State> {
    state: State,
    mode: Option<Mode>,
    #[serde(skip)]
    pub outcome: Outcome,
}

impl<State: Default> Slot<State> {
    /// What a rule has only observed is no basis for enforcing, so a new mode starts afresh.
    fn step(
        &mut self,
        mode: Mode,
        step: impl FnOnce(&mut State) -> Outcome,
    ) -> (Mode, &mut Outcome) {
        if self.mode.replace(mode) != Some(mode) {
            self.state = State::default();
        }
        self.outcome = step(&mut self.state);
        (mode, &mut self.outcome)
    }

    pub fn enforced(&self, mode: Mode) -> &[Throttle] {
        if self.enforces(mode) { &self.outcome.throttles } else { &[] }
    }

    fn for_newborns(&self, mode: Mode) -> &[Limit] {
        if self.enforces(mode) { &self.outcome.for_newborns } else { &[] }
    }

    fn enforces(&self, mode: Mode) -> bool {
        mode == Mode::Enforce && self.mode == Some(mode)
    }
}

/// What the rules are told beside the snapshots.
#[derive(Clone, Serialize, Deserialize)]
pub struct Circumstances {
    pub history: History,
    pub leaving: Vec<CgroupId>,
    pub refused: Vec<CgroupId>,
    /// Of the eviction budget.
    pub spent: usize,
    /// `None` while the node's memory cannot be read.
    pub memory: Option<cache::Memory>,
}

impl Circumstances {
    pub fn docket<'a>(&'a self, config: &'a Config, snapshot: &'a Snapshot) -> Docket<'a> {
        let Self { history, leaving, refused, spent, .. } = self;
        let (settings, protect) = (&config.eviction, &config.protect);
        let budget = settings.budget.saturating_sub(*spent);
        Docket { settings, protect, history, leaving, refused, budget, snapshot }
    }
}

#[derive(Default)]
pub struct Ruling {
    /// Each with the mode of its rule.
    pub notices: Vec<(Notice, Mode)>,
    pub evictions: Vec<Eviction>,
}

#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Judge {
    stall: stall::State,
    pub cpu: Slot<cpu::State>,
    pub disk: Slot<disk::State>,
    pub cache: Slot<cache::State>,
}

impl Judge {
    /// No rule has a throttle, whether enforced or observed.
    pub fn is_idle(&self) -> bool {
        let outcomes = [&self.cpu.outcome, &self.disk.outcome, &self.cache.outcome];
        outcomes.iter().all(|it| it.throttles.is_empty() && it.for_newborns.is_empty())
    }

    /// The limits that each offline workload gets from its birth until the rules have seen it.
    pub fn for_newborns(&self, config: &Config) -> Vec<&Limit> {
        let limits = [
            self.cpu.for_newborns(config.cpu.mode),
            self.disk.for_newborns(config.disk.mode),
            self.cache.for_newborns(config.cache.mode),
        ];
        limits.into_iter().flatten().collect()
    }

    /// `snapshot` is the end of `interval`.
    pub fn step(
        &mut self,
        config: &Config,
        (interval, snapshot): (&Interval<'_>, &Arc<Snapshot>),
        circumstances: &Circumstances,
    ) -> Ruling {
        let mut ruling = Ruling::default();
        let (memory, protect) = (&config.memory, &config.protect);
        ruling.evictions.extend(stall::step(&mut self.stall, memory, protect, snapshot));
        let Some(memory) = circumstances.memory.clone() else { return ruling };
        let docket = &circumstances.docket(config, snapshot);
        // Over so long an interval a short peak would look like lasting harm.
        let contention = (!snapshot.ends_rest).then(|| {
            let disk = |it: &mut _| disk::step(it, &config.disk, interval, docket);
            let cpu = |it: &mut _| cpu::step(it, &config.cpu, interval, docket);
            [self.cpu.step(config.cpu.mode, cpu), self.disk.step(config.disk.mode, disk)]
        });
        let cache = |it: &mut _| cache::step(it, &config.cache, interval, memory);
        let cache = self.cache.step(config.cache.mode, cache);
        for (mode, outcome) in contention.into_iter().flatten().chain([cache]) {
            ruling.notices.extend(outcome.notices.drain(..).map(|notice| (notice, mode)));
            ruling.evictions.append(&mut outcome.evictions);
        }
        ruling
    }
}
