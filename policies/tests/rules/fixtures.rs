//! Small builders. Sizes are mebibytes, and times are seconds.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::sync::Arc;

use levee_policies::decision::Eviction;
use levee_policies::eviction::ledger::Pending;
use levee_policies::memory::{self, Alerts, Brake, Evidence, Input, Outcome};
use levee_policies::settings::{Memory, Protect};
use levee_policies::snapshot::{Candidate, OfflinePolicy, Pool, Sample, Signals, Usage, Workload};
use levee_policies::units::{Bytes, CgroupId, Moment, Name, Percent};
use proptest::test_runner::{Config, RngSeed};

pub fn seeded() -> Config {
    let rng_seed = RngSeed::Fixed(0x1e7ee);
    Config { cases: 1000, rng_seed, failure_persistence: None, ..Config::default() }
}

pub fn at(seconds: f64) -> Moment {
    Moment(((100.0 + seconds) * 1e9).round() as u64)
}

pub fn id(name: &str) -> CgroupId {
    let mut hasher = DefaultHasher::new();
    name.hash(&mut hasher);
    CgroupId(hasher.finish())
}

pub fn workload(name: &str, policy: Option<OfflinePolicy>) -> Workload {
    Workload { id: id(name), name: Name::new(name), offline: policy.map(Arc::new) }
}

pub fn private(size: u64) -> Option<Usage> {
    Some(Usage { private_bytes: Bytes::mib(size), ..Usage::default() })
}

pub fn job(name: &str, size: u64) -> Candidate {
    job_with(name, size, OfflinePolicy::default())
}

pub fn job_with(name: &str, size: u64, policy: OfflinePolicy) -> Candidate {
    Candidate { usage: private(size), ..Candidate::unmeasured(workload(name, Some(policy))) }
}

pub fn priority(priority: i32) -> OfflinePolicy {
    OfflinePolicy { priority, ..OfflinePolicy::default() }
}

pub fn protected() -> OfflinePolicy {
    OfflinePolicy { protected: true, ..OfflinePolicy::default() }
}

pub fn sample(name: &str, policy: Option<OfflinePolicy>) -> Sample {
    Sample {
        workload: workload(name, policy),
        populated: true,
        memory: private(0),
        swap_bytes: None,
        limit_hits: Some(0),
        cache: Some(Default::default()),
        cpu: Some(Default::default()),
        signals: Signals {
            waited_seconds: Some(0.0),
            waited_behind_offline_seconds: Some(0.0),
            wait_caused_seconds: Some(0.0),
            disks: Some(Vec::new()),
            ..Signals::default()
        },
    }
}

/// A 2 GiB node with a 300 MiB reserve.
pub fn node(available: u64) -> Pool {
    Pool {
        name: Name::new("node"),
        total_bytes: Bytes::mib(2048),
        available_bytes: Bytes::mib(available),
        reserve_bytes: Bytes::mib(300),
    }
}

pub fn victims(evictions: &[Eviction]) -> Vec<&str> {
    evictions.iter().map(|eviction| eviction.victim.workload.name.as_str()).collect()
}

/// The memory rule with all that it is told, so that a test changes only what it is about.
pub struct Line {
    pub state: memory::State,
    pub settings: Memory,
    pub protect: Protect,
    pub pending: Pending,
    pub brake: Brake,
    pub overrun_limit: Option<Bytes>,
    pub stranded: bool,
    pub alerts: Alerts,
    pub evidence: Evidence,
    pub jobs: Vec<Candidate>,
}

impl Line {
    pub fn over(jobs: impl Into<Vec<Candidate>>) -> Self {
        Self {
            state: memory::State::default(),
            settings: Memory::default(),
            protect: Protect::default(),
            pending: Pending::default(),
            brake: Brake::Hold { unholdable: Percent(0.0) },
            overrun_limit: None,
            stranded: false,
            alerts: Alerts::default(),
            evidence: Evidence::default(),
            jobs: jobs.into(),
        }
    }

    pub fn step(&mut self, available: u64, seconds: f64) -> Outcome {
        let input = Input {
            settings: &self.settings,
            protect: &self.protect,
            pool: &node(available),
            pending: self.pending,
            brake: self.brake,
            overrun_limit: self.overrun_limit,
            stranded: self.stranded,
        };
        let investigate = || (self.jobs.clone(), self.evidence.clone());
        memory::step_with(&mut self.state, &input, self.alerts, investigate, at(seconds))
    }
}
