//! What passes between the reflex and the control loop: queues, with no lock.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use anyhow::Result;
use crossbeam_queue::{ArrayQueue, SegQueue};
use levee_common::Alarm;
use levee_policies::decision::{Case, Eviction};
use levee_policies::eviction::Permits;
use levee_policies::memory::Outcome;
use levee_policies::snapshot::Workload;
use levee_policies::units::{Bytes, CgroupId, Name};
use nix::sys::eventfd::{EfdFlags, EventFd};

use super::UsageCache;
use crate::model::config::Config;
use crate::model::roster::Roster;
use crate::model::status::{BackingOff, PoolStatus, Report};
use crate::observe::inspector::SharedMemories;
use crate::record::flight::Pass;

/// About a third of a megabyte.
const MAX_QUEUED_CANDIDATES: usize = 4096;

pub enum Request {
    Evict(Vec<Eviction>),
    ReleaseHolds,
    Configure(Box<Config>),
    /// Replaces the ledger's permits, and withdraws the evictions that they no longer allow.
    Permit(Box<Permits>),
    /// A platform's reply to [`Event::Asking`], with its reason if it refuses.
    PlatformReply {
        workload: CgroupId,
        refusal: Option<String>,
    },
    #[deprecated = "use `Permit`"]
    Reprieve(Vec<CgroupId>),
    #[deprecated = "use `PlatformReply`"]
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
    /// The platform has evicted a victim that Levee has no more grounds to signal.
    LeftToPlatform(Box<Eviction>),
    /// The platform did not let a victim go.
    Refused {
        eviction: Box<Eviction>,
        reason: String,
    },
    OverBudget(Box<Eviction>),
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

pub struct Link {
    /// Only the newest of each of these matters.
    pub(super) roster: ArrayQueue<Arc<Roster>>,
    pub(super) usage_cache: ArrayQueue<UsageCache>,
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
            usage_cache: ArrayQueue::new(1),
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

    pub fn send_usage_cache(&self, usage_cache: UsageCache) {
        self.usage_cache.force_push(usage_cache);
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
