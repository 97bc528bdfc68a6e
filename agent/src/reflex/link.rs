//! What passes between the reflex and the control loop: queues, with no lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use crossbeam_queue::{ArrayQueue, SegQueue};
use levee_common::Alarm;
use levee_policies::decision::{Case, Eviction};
use levee_policies::drop_off::Outlook;
use levee_policies::memory::Outcome;
use levee_policies::snapshot::{Pool, Workload};
use levee_policies::units::{Bytes, CgroupId, Name};
use nix::sys::eventfd::{EfdFlags, EventFd};
use serde::{Deserialize, Serialize};

use super::pool::NODE;
use super::{BackingOff, Weights};
use crate::config::Config;
use crate::flight::Pass;
use crate::roster::Roster;
use crate::sense::inspector::SharedMemories;

/// About a third of a megabyte.
const MAX_QUEUED_CANDIDATES: usize = 4096;

pub enum Request {
    Evict(Vec<Eviction>),
    ReleaseHolds,
    Configure(Box<Config>),
    /// Do not kill these, which have been asked to leave.
    Reprieve(Vec<CgroupId>),
    /// A platform's answer to [`Event::Asking`].
    Answer {
        workload: CgroupId,
        refused: bool,
    },
}

pub enum Event {
    /// The victim's platform is to be asked. An urgent eviction waits only briefly for the answer.
    Asking(Box<Eviction>),
    /// A graceful one is only entered: the control loop asks the victim to leave.
    Evicted {
        eviction: Box<Eviction>,
        /// From the probe's alarm to the kill, where an alarm began it.
        reaction: Option<Duration>,
        /// The victim's platform has a say, and so has been asked.
        asked: bool,
        failure: Option<std::io::Error>,
    },
    /// A victim that was leaving has been killed by a memory rule.
    Hastened {
        eviction: Box<Eviction>,
        failure: Option<std::io::Error>,
    },
    /// One has been killed at the end of its grace.
    Overdue {
        workload: Name,
        failure: Option<std::io::Error>,
    },
    /// A victim has outlived its deadline.
    Stuck(Name),
    NoRelief(Box<Case>),
    /// A DropOff has begun or ended.
    DropOff(Box<PoolStatus>),
    Resumed {
        workload: CgroupId,
        after: Duration,
    },
    /// A process that had stopped itself because of a hold on `workload` has been resumed.
    Repaired {
        workload: CgroupId,
        pid: u32,
    },
    /// A run of a job has begun to wait.
    BackingOff(Box<BackingOff>),
    /// A victim has gone, and this much of its memory has not come back.
    LeftBehind {
        workload: Workload,
        left: Bytes,
        /// More was counted on than has come back.
        is_surprise: bool,
    },
    /// A process of this workload lacks the highest `oom_score_adj`.
    OomScore(CgroupId),
    KernelOom(Alarm),
    /// The page cache has begun to fill quickly.
    Surge,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct PoolStatus {
    #[serde(flatten)]
    pub pool: Pool,
    #[serde(flatten)]
    pub outlook: Outlook,
    /// The reserve is in use, and no eviction can restore it.
    pub unrelieved: bool,
    /// It is a platform's threshold or a limit of the host's, whose use says nothing of how full the node is.
    #[serde(skip)]
    pub is_threshold: bool,
    /// Such a pool with offline work's cache counted as used, if its reserve is reached that way.
    #[serde(skip)]
    pub crowded: Option<Pool>,
}

/// The reflex at its slowest since the agent started.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Worst {
    /// From the probe's alarm, or the end of the timer, until the pass was over.
    pub latency_seconds: f64,
    /// A pass alone. The rest of a latency is spent waiting to run.
    pub pass_seconds: f64,
}

/// The reflex's view after its latest pass.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Report {
    /// The node first. A pool that could not be read is left out, and named below.
    pub pools: Vec<PoolStatus>,
    pub unreadable_pools: Vec<Name>,
    pub held_processes: usize,
    pub stuck_victims: usize,
    pub holds_total: u64,
    pub wakeups_total: u64,
    #[serde(default)]
    pub worst: Worst,
    #[serde(default)]
    pub passes_total: u64,
    /// As [`Worst::latency_seconds`], added up over the passes.
    #[serde(default)]
    pub latency_seconds_total: f64,
    /// The runs that are kept frozen because their job keeps causing a shortage.
    #[serde(default)]
    pub backing_off: Vec<BackingOff>,
    #[serde(skip)]
    pub free: Bytes,
    /// All that have yet to go, and those of them that have been killed.
    #[serde(skip)]
    pub victims: Vec<CgroupId>,
    #[serde(skip)]
    pub dying: Vec<CgroupId>,
    #[serde(skip)]
    pub refused: Vec<CgroupId>,
}

impl Report {
    pub fn node(&self) -> Option<&Pool> {
        self.pools.first().map(|status| &status.pool).filter(|pool| pool.name.as_str() == NODE)
    }
}

pub struct Link {
    /// Only the newest of each of these matters.
    pub(super) roster: ArrayQueue<Arc<Roster>>,
    pub(super) weights: ArrayQueue<Weights>,
    pub(super) report: ArrayQueue<Report>,
    pub(super) shared_memories: ArrayQueue<SharedMemories>,
    /// None may be lost. The agent gives up on a reflex that has stopped taking them.
    pub(super) requests: SegQueue<Request>,
    pub(super) stop: AtomicBool,
    pub(super) to_reflex: EventFd,
    events: ArrayQueue<Event>,
    /// For the flight recorder, with the candidates that they have between them.
    queued_candidates: AtomicUsize,
    passes: ArrayQueue<Box<(Pass, Outcome)>>,
    dropped_events: AtomicU64,
    /// Readable while there may be events.
    pub to_control: EventFd,
}

impl Link {
    pub(super) fn new() -> Result<Self> {
        let bell = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            roster: ArrayQueue::new(1),
            weights: ArrayQueue::new(1),
            report: ArrayQueue::new(1),
            shared_memories: ArrayQueue::new(1),
            requests: SegQueue::new(),
            stop: AtomicBool::new(false),
            to_reflex: bell()?,
            events: ArrayQueue::new(4096),
            queued_candidates: AtomicUsize::new(0),
            passes: ArrayQueue::new(1024),
            dropped_events: AtomicU64::new(0),
            to_control: bell()?,
        })
    }

    pub fn send_roster(&self, roster: Arc<Roster>) {
        self.roster.force_push(roster);
        ring(&self.to_reflex);
    }

    pub fn send_weights(&self, weights: Weights) {
        self.weights.force_push(weights);
    }

    pub fn send_shared_memories(&self, found: SharedMemories) {
        self.shared_memories.force_push(found);
    }

    pub fn request(&self, request: Request) {
        self.requests.push(request);
        ring(&self.to_reflex);
    }

    pub fn next_event(&self) -> Option<Event> {
        self.events.pop()
    }

    pub fn next_pass(&self) -> Option<(Pass, Outcome)> {
        let (pass, outcome) = *self.passes.pop()?;
        self.queued_candidates.fetch_sub(pass.candidate_count(), Relaxed);
        Some((pass, outcome))
    }

    /// A replay can do without a pass that decided nothing, so those are the first to be left out.
    pub(super) fn record(&self, pass: Pass, outcome: &Outcome) {
        let (count, queued) = (pass.candidate_count(), &self.queued_candidates);
        let is_idle = outcome.evictions.is_empty() && outcome.report.is_none();
        if is_idle && queued.load(Relaxed) + count > MAX_QUEUED_CANDIDATES {
            return;
        }
        queued.fetch_add(count, Relaxed);
        if let Some(oldest) = self.passes.force_push(Box::new((pass, outcome.clone()))) {
            queued.fetch_sub(oldest.0.candidate_count(), Relaxed);
        }
    }

    /// `None` if the reflex has made no pass since the last call.
    pub fn new_report(&self) -> Option<Report> {
        self.report.pop()
    }

    pub fn dropped_events(&self) -> u64 {
        self.dropped_events.load(Relaxed)
    }

    pub(super) fn emit(&self, event: Event) {
        if self.events.push(event).is_err() {
            self.dropped_events.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }
}

pub(super) fn ring(bell: &EventFd) {
    // It fails only if it is ringing already.
    let _ = bell.write(1);
}
