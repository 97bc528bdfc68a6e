//! The node as it really is, which the agent sees only in part.

use std::collections::BTreeMap;
use std::time::Duration;

use levee_policies::decision::Eviction;
use levee_policies::engine::RuleSettings;
use levee_policies::snapshot::{
    Cpu, Limit, NodeCpu, Pool, Sample, Signals, Snapshot, Usage, Workload,
};
use levee_policies::taints::{Cause, Taint, TaintDecision};
use levee_policies::units::{Bytes, CgroupId, Headroom, Moment, Name};

pub const STEP: Duration = Duration::from_millis(250);
pub const TOTAL: Bytes = Bytes::mib(4096);
pub const RESERVE: Bytes = Bytes::mib(512);
const CORES: f64 = 4.0;
/// How much of a killed workload's memory comes back in each step.
const RETURN: Bytes = Bytes::mib(400);

/// How a workload's platform answers a request to evict it.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Platform {
    Agrees,
    Refuses,
    Hangs,
}

#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub enum CpuUse {
    #[default]
    Light,
    /// As offline work, it makes services wait, in proportion to its quota.
    Heavy,
    /// The same, but services wait for it at any quota, as they would for a lock that it holds.
    Blocking,
    /// It waits because of a quota of its own.
    AtOwnQuota,
}

/// What stays the same through a workload's life.
#[derive(Clone, Copy, Debug, Default)]
pub struct Nature {
    pub cpu: CpuUse,
    pub platform: Option<Platform>,
    pub ignores_sigterm: bool,
    /// One of its processes is in uninterruptible sleep.
    pub is_unkillable: bool,
    pub has_unreadable_memory: bool,
    pub refuses_limits: bool,
}

#[derive(Debug)]
pub struct Cgroup {
    pub workload: Workload,
    pub nature: Nature,
    pub size: Bytes,
    /// The size that it grows to, and how much it takes in each step.
    pub wanted_size: Bytes,
    pub growth: Bytes,
    pub has_ever_grown: bool,
    pub is_ending: bool,
    pub held_since: Option<Moment>,
    pub limits: Vec<Limit>,
    pub cpu: Cpu,
    pub waited_seconds: f64,
    pub waited_behind_offline_seconds: f64,
    pub wait_caused_seconds: f64,
}

impl Cgroup {
    pub fn new(workload: Workload, nature: Nature, size: Bytes) -> Self {
        Self {
            workload,
            nature,
            size,
            wanted_size: size,
            growth: Bytes::ZERO,
            has_ever_grown: false,
            is_ending: false,
            held_since: None,
            limits: Vec::new(),
            cpu: Cpu::default(),
            waited_seconds: 0.0,
            waited_behind_offline_seconds: 0.0,
            wait_caused_seconds: 0.0,
        }
    }

    pub fn is_offline(&self) -> bool {
        self.workload.offline.is_some()
    }

    pub fn may_be_held(&self) -> bool {
        self.workload.offline.as_ref().is_some_and(|policy| !policy.never_hold)
    }

    pub fn quota_cores(&self) -> Option<f64> {
        self.limits.iter().find_map(|limit| match limit {
            Limit::Cpu { quota_millicores } => Some(quota_millicores.cores()),
            _ => None,
        })
    }

    /// Its memory as the agent can read it.
    pub fn usage(&self) -> Option<Usage> {
        let usage = Usage { private_bytes: self.size, ..Usage::default() };
        (!self.nature.has_unreadable_memory).then_some(usage)
    }

    fn cores_used(&self) -> f64 {
        let wanted: f64 = if self.nature.cpu == CpuUse::Light { 0.1 } else { 2.0 };
        self.quota_cores().map_or(wanted, |quota| quota.min(wanted))
    }

    /// The share of its time for which it makes a service wait.
    fn wait_caused(&self) -> f64 {
        match self.nature.cpu {
            _ if !self.is_offline() || self.is_ending => 0.0,
            CpuUse::Heavy => 0.2 * self.cores_used(),
            CpuUse::Blocking => 0.4,
            CpuUse::Light | CpuUse::AtOwnQuota => 0.0,
        }
    }

    fn sample(&self) -> Sample {
        Sample {
            workload: self.workload.clone(),
            populated: true,
            memory: self.usage(),
            swap_bytes: None,
            cache: Some(Default::default()),
            cpu: Some(self.cpu),
            limit_hits: Some(0),
            signals: Signals {
                waited_seconds: Some(self.waited_seconds),
                waited_behind_offline_seconds: Some(self.waited_behind_offline_seconds),
                wait_caused_seconds: Some(self.wait_caused_seconds),
                ..Signals::default()
            },
        }
    }
}

/// Something that the agent has done, decided or reported.
#[derive(Debug)]
pub enum LogEntry {
    Start,
    Crash,
    /// The victims of one decision of the memory rule.
    Choice(Vec<Eviction>),
    Ask(CgroupId),
    Refusal(CgroupId),
    /// The audit record of an eviction that really begins.
    Evict(Eviction),
    OverBudget,
    Terminate(CgroupId),
    Kill(CgroupId),
    Stuck,
    Hold,
    /// The audit record of a new throttle.
    Throttle(CgroupId),
    FailedThrottle,
    Taint(TaintDecision),
}

impl LogEntry {
    pub fn kind(&self) -> String {
        String::from(match self {
            Self::Start => "start",
            Self::Crash => "crash",
            Self::Choice(_) => "choice",
            Self::Ask(_) => "ask",
            Self::Refusal(_) => "refusal",
            Self::Evict(eviction) => return format!("evict for {}", eviction.rule),
            Self::OverBudget => "over budget",
            Self::Terminate(_) => "terminate",
            Self::Kill(_) => "kill",
            Self::Stuck => "stuck",
            Self::Hold => "hold",
            Self::Throttle(_) => "throttle",
            Self::FailedThrottle => "failed throttle",
            Self::Taint(_) => "taint",
        })
    }
}

/// What the agent keeps on disk.
#[derive(Default)]
pub struct Checkpoint {
    pub is_paused: bool,
    pub taints: BTreeMap<Taint, Cause>,
    pub draining_since: Moment,
}

#[derive(Default)]
pub struct Node {
    pub now: Moment,
    pub cgroups: BTreeMap<CgroupId, Cgroup>,
    pub last_id: u64,
    pub settings: RuleSettings,
    pub checkpoint: Checkpoint,
    /// What may be charged before the probe holds offline work. `None` while it is not armed.
    pub credit: Option<Headroom>,
    /// When offline work last made a service wait.
    pub harmed_at: Moment,
    /// What has happened in this step.
    pub log: Vec<LogEntry>,
    pub busy_seconds: f64,
}

impl Node {
    pub fn used(&self) -> Bytes {
        self.cgroups.values().map(|cgroup| cgroup.size).sum()
    }

    pub fn pool(&self) -> Pool {
        let (name, available_bytes) = (Name::new("node"), TOTAL - self.used());
        Pool { name, total_bytes: TOTAL, available_bytes, reserve_bytes: RESERVE }
    }

    pub fn offline(&self) -> impl Iterator<Item = &Cgroup> {
        self.cgroups.values().filter(|cgroup| cgroup.is_offline())
    }

    pub fn snapshot(&self) -> Snapshot {
        Snapshot {
            at: self.now,
            cpu: Some(NodeCpu { cores: CORES, busy_seconds: self.busy_seconds, blocked: 0 }),
            workloads: self.cgroups.values().map(Cgroup::sample).collect(),
            memory_total_bytes: Some(TOTAL),
            ..Snapshot::default()
        }
    }

    /// Lets one step of time pass.
    pub fn advance(&mut self) {
        self.now.0 += STEP.as_nanos() as u64;
        self.use_memory();
        self.use_cpu();
        self.cgroups.retain(|_, cgroup| !cgroup.is_ending || cgroup.size > Bytes::ZERO);
    }

    fn use_memory(&mut self) {
        let mut free = TOTAL - self.used();
        for cgroup in self.cgroups.values_mut() {
            if cgroup.is_ending {
                let kept = if cgroup.nature.is_unkillable { Bytes::mib(8) } else { Bytes::ZERO };
                cgroup.size = (cgroup.size - RETURN).max(kept.min(cgroup.size));
                continue;
            }
            if cgroup.held_since.is_some() {
                continue;
            }
            let mut taken = (cgroup.wanted_size - cgroup.size).min(cgroup.growth).min(free);
            if let Some(credit) =
                self.credit.filter(|it| cgroup.may_be_held() && taken > it.surplus())
            {
                (taken, cgroup.held_since) = (credit.surplus(), Some(self.now));
                self.log.push(LogEntry::Hold);
            }
            cgroup.has_ever_grown |= taken > Bytes::ZERO;
            cgroup.size = (cgroup.size + taken).min(cgroup.wanted_size);
            (free, self.credit) = (free - taken, self.credit.map(|credit| credit - taken));
        }
    }

    fn use_cpu(&mut self) {
        let seconds = STEP.as_secs_f64();
        let wait: f64 = self.cgroups.values().map(Cgroup::wait_caused).sum();
        for cgroup in self.cgroups.values_mut() {
            cgroup.cpu.used_seconds += cgroup.cores_used() * seconds;
            self.busy_seconds += cgroup.cores_used() * seconds / 2.0;
            cgroup.wait_caused_seconds += cgroup.wait_caused() * seconds;
            if cgroup.nature.cpu == CpuUse::AtOwnQuota {
                // The probe counts this wait as behind offline work, which runs meanwhile.
                cgroup.cpu.throttled_periods += 1;
                cgroup.waited_seconds += seconds;
                cgroup.waited_behind_offline_seconds += seconds;
            } else if !cgroup.is_offline() && wait > 0.0 {
                cgroup.waited_seconds += wait * seconds;
                cgroup.waited_behind_offline_seconds += wait * seconds;
                self.harmed_at = self.now;
            }
        }
    }

    pub fn terminate(&mut self, id: CgroupId) {
        if let Some(cgroup) = self.cgroups.get_mut(&id) {
            cgroup.is_ending |= !cgroup.nature.ignores_sigterm;
            self.log.push(LogEntry::Terminate(id));
        }
    }

    pub fn kill(&mut self, id: CgroupId) {
        if let Some(cgroup) = self.cgroups.get_mut(&id) {
            (cgroup.is_ending, cgroup.held_since) = (true, None);
            self.log.push(LogEntry::Kill(id));
        }
    }

    /// Undoes what the journal lists, as a starting agent does.
    pub fn undo_everything(&mut self) {
        self.credit = None;
        for cgroup in self.cgroups.values_mut() {
            (cgroup.held_since, cgroup.limits) = (None, Vec::new());
        }
    }
}
