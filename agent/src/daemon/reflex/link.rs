//! What passes between the reflex and the control loop: queues, with no lock.

use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::Result;
use crossbeam_queue::{ArrayQueue, SegQueue};
use levee_common::Alarm;
use levee_policies::decision::{Case, Eviction};
use levee_policies::eviction::Permits;
use levee_policies::memory::Outcome;
use levee_policies::memory::parking::Change;
use levee_policies::snapshot::{Pool, Workload};
use levee_policies::units::{Bytes, CgroupId, Name};
use nix::sys::eventfd::{EfdFlags, EventFd};
use rustc_hash::FxHashMap;

use super::UsageCache;
use crate::act::throttler::Exemptions;
use crate::model::config::Config;
use crate::model::roster::Roster;
use crate::model::status::{BackingOff, PoolStatus, Report};
use crate::observe::inspector::SharedMemories;
use crate::record::flight::Pass;

/// The most candidates that may be queued for the flight recorder. They take about a third of a megabyte.
const MAX_QUEUED_CANDIDATES: usize = 4096;
/// The most events that may wait for the control loop. Their queue takes memory only as it fills.
const MAX_QUEUED_EVENTS: usize = 4096;

/// The memory that admission has set aside for each job, by the path of its cgroup.
pub type Grants = FxHashMap<PathBuf, Bytes>;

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
    /// An eviction has begun. The reflex only registers a graceful one, and the control loop then
    /// asks the victim to exit.
    Evicted {
        eviction: Box<Eviction>,
        /// The time from the probe's alarm to the kill, if an alarm led to the eviction.
        reaction: Option<Duration>,
        /// Whether the victim's platform has a say in evictions, and so has been asked.
        asked: bool,
        failure: Option<std::io::Error>,
    },
    /// The platform has evicted a victim that Levee no longer has grounds to signal.
    LeftToPlatform(Box<Eviction>),
    /// The platform has refused an eviction.
    Refused {
        eviction: Box<Eviction>,
        reason: String,
    },
    OverBudget(Box<Eviction>),
    /// A memory rule has killed a victim that was still in its grace period.
    Hastened {
        eviction: Box<Eviction>,
        failure: Option<std::io::Error>,
    },
    /// A victim has been killed at the end of its grace period.
    Overdue {
        workload: Name,
        failure: Option<std::io::Error>,
    },
    /// A killed victim still has processes after its deadline.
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
    /// A run of a job has been frozen for a back-off.
    BackingOff(Box<BackingOff>),
    /// A job has been parked or resumed, or would have been. `pool` is the memory that it waits for.
    Parking {
        change: Box<Change>,
        pool: Option<Box<Pool>>,
        is_for_real: bool,
    },
    /// A victim has exited, and `left` bytes of its memory have not been freed.
    LeftBehind {
        workload: Workload,
        left: Bytes,
        /// Whether less memory was freed than the rule had expected.
        is_surprise: bool,
    },
    /// A process of this workload lacks the highest `oom_score_adj`.
    OomScore(CgroupId),
    KernelOom(Alarm),
    /// The page cache has begun to fill quickly.
    Surge,
}

pub struct Link {
    /// The newest roster. This queue and the four after it each keep only their newest value.
    pub(super) roster: ArrayQueue<Arc<Roster>>,
    pub(super) usage_cache: ArrayQueue<UsageCache>,
    pub(super) grants: ArrayQueue<Grants>,
    pub(super) report: ArrayQueue<Report>,
    pub(super) shared_memories: ArrayQueue<SharedMemories>,
    /// The control loop's requests. The queue is unbounded, because none may be lost. The agent
    /// exits if the reflex stops taking them.
    pub(super) requests: SegQueue<Request>,
    /// How the reflex tells the throttler of dying victims. It is set once the throttler has started.
    pub(crate) exemptions: OnceLock<Exemptions>,
    pub(super) stop: AtomicBool,
    pub(super) to_reflex: EventFd,
    events: SegQueue<Event>,
    /// The total number of candidates in `passes`, which are queued for the flight recorder.
    queued_candidates: AtomicUsize,
    passes: ArrayQueue<Box<(Pass, Outcome)>>,
    dropped_events: AtomicU64,
    /// Wakes the control loop. It is readable while there may be events.
    pub to_control: EventFd,
}

impl Link {
    pub(super) fn new() -> Result<Self> {
        let bell = || EventFd::from_flags(EfdFlags::EFD_CLOEXEC | EfdFlags::EFD_NONBLOCK);
        Ok(Self {
            roster: ArrayQueue::new(1),
            usage_cache: ArrayQueue::new(1),
            grants: ArrayQueue::new(1),
            report: ArrayQueue::new(1),
            shared_memories: ArrayQueue::new(1),
            requests: SegQueue::new(),
            exemptions: OnceLock::new(),
            stop: AtomicBool::new(false),
            to_reflex: bell()?,
            events: SegQueue::new(),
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

    pub(crate) fn send_grants(&self, grants: Grants) {
        self.grants.force_push(grants);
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

    /// Queues a pass for the flight recorder. Passes that decided nothing are dropped first, since
    /// a replay can do without them.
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

    /// Returns the latest report, or `None` if the reflex has made no pass since the last call.
    pub fn new_report(&self) -> Option<Report> {
        self.report.pop()
    }

    pub fn dropped_events(&self) -> u64 {
        self.dropped_events.load(Relaxed)
    }

    pub(super) fn emit(&self, event: Event) {
        if self.events.len() < MAX_QUEUED_EVENTS {
            self.events.push(event);
        } else {
            self.dropped_events.fetch_add(1, Relaxed);
        }
    }

    pub(super) fn has_events(&self) -> bool {
        !self.events.is_empty()
    }
}

pub(super) fn ring(bell: &EventFd) {
    // The write fails only if the eventfd is readable already.
    let _ = bell.write(1);
}
