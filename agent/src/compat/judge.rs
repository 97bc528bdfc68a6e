//! The stall and contention rules on their own, as earlier releases offered them.

use std::ops::{Deref, DerefMut};
use std::sync::Arc;

use levee_policies::contention::{TickDecisions, TickRules, cache};
use levee_policies::engine::{Engine, Plan, ReflexSummary, TickInput};
use levee_policies::eviction::{EvictionContext, History};
use levee_policies::interval::Interval;
use levee_policies::scratch;
use levee_policies::snapshot::Snapshot;
use levee_policies::units::CgroupId;
use serde::{Deserialize, Serialize};

use crate::model::audit::Record;
use crate::model::config::{Config, Origin};
use crate::record::flight::{Decision, Recorder, TickRecord};

#[deprecated = "use `levee_policies::engine::ReflexSummary`"]
#[derive(Clone, Serialize, Deserialize)]
pub struct Circumstances {
    pub history: History,
    pub leaving: Vec<CgroupId>,
    pub refused: Vec<CgroupId>,
    pub spent: usize,
    pub memory: Option<cache::Memory>,
}

impl Circumstances {
    pub fn docket<'a>(&'a self, config: &'a Config, snapshot: &'a Snapshot) -> EvictionContext<'a> {
        let Self { history, leaving, refused, spent, .. } = self;
        let (settings, protect) = (&config.eviction, &config.protect);
        let budget = settings.budget.saturating_sub(*spent);
        EvictionContext { settings, protect, history, leaving, refused, budget, snapshot }
    }

    fn summary(&self) -> ReflexSummary {
        let Self { history, leaving, refused, spent, memory } = self.clone();
        ReflexSummary { history, leaving, refused, spent, memory }
    }
}

#[deprecated = "use `levee_policies::engine::Engine`"]
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Judge(TickRules);

impl Judge {
    /// `snapshot` is the end of `interval`.
    pub fn step(
        &mut self,
        config: &Config,
        (interval, snapshot): (&Interval<'_>, &Arc<Snapshot>),
        circumstances: &Circumstances,
    ) -> TickDecisions {
        let (mut engine, reflex) = (self.engine(), &circumstances.summary());
        let input =
            TickInput { interval, snapshot, reflex, node: None, scans: &[], inode_scans: &[] };
        let Plan { notices, evictions, .. } = engine.tick(&config.rules(), &input);
        self.0 = engine.rules;
        TickDecisions { notices, evictions }
    }

    fn engine(&self) -> Engine {
        Engine { rules: self.0.clone(), ..Engine::default() }
    }
}

impl Deref for Judge {
    type Target = TickRules;

    fn deref(&self) -> &TickRules {
        &self.0
    }
}

impl DerefMut for Judge {
    fn deref_mut(&mut self) -> &mut TickRules {
        &mut self.0
    }
}

#[deprecated = "only the agent itself has a use for it"]
#[derive(Serialize, Deserialize)]
pub struct Judged {
    pub circumstances: Circumstances,
    pub scans: Vec<(scratch::State, scratch::Scan)>,
    pub decisions: Vec<Decision>,
}

impl Decision {
    #[deprecated = "only the agent itself has a use for it"]
    pub fn of_ruling(TickDecisions { notices, evictions }: &TickDecisions) -> Vec<Self> {
        let notices = notices.iter().map(|(notice, mode)| Record::of_notice(notice, *mode).into());
        notices.chain(evictions.iter().map(Self::of_eviction)).collect()
    }
}

impl Recorder {
    #[deprecated = "only the agent itself has a use for it"]
    pub fn restart(
        &mut self,
        (origin, config, paused): (&Origin, &Config, bool),
        rules: &Judge,
        snapshot: &Arc<Snapshot>,
    ) {
        self.start_over(origin, config, paused, &rules.engine(), snapshot);
    }

    #[deprecated = "only the agent itself has a use for it"]
    pub fn add_tick(
        &mut self,
        interval: &Interval<'_>,
        Judged { circumstances, scans, decisions }: Judged,
    ) {
        let reflex = circumstances.summary();
        self.record_tick(
            interval,
            TickRecord { reflex, scans, decisions, ..TickRecord::default() },
        );
    }

    #[deprecated = "only the agent itself has a use for it"]
    pub fn rotate(&mut self, rules: &Judge, snapshot: &Arc<Snapshot>) {
        self.rotate_if_full(&rules.engine(), snapshot);
    }
}
