//! Admission: starting a job only when there is room for it.
//!
//! The room is the headroom, less what admitted jobs have yet to take and what online work will
//! take before finishing jobs can make up for it. A waiting job asks again and again. It is admitted once the room
//! covers it and every job ahead of it, so small jobs cannot keep a large one out. Only a job that
//! would not fit even with all offline work gone lets the others pass.

mod sizes;

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::jobs::Turnover;
use crate::memory::slope::Slope;
use crate::snapshot::{Sample, Snapshot};
use crate::units::{Bytes, Headroom, Moment, Name};

pub use sizes::JobSizes;

/// The most jobs that have a place in the queue. Any more wait for a place.
pub const MAX_WAITERS: usize = 1024;
/// A waiter that has not asked for this long is stopped or hung, and holds up nobody.
const SILENCE: Duration = Duration::from_secs(5);
/// Online growth is measured over the first time, and taken to go on for the second.
const TREND_WINDOW: Duration = Duration::from_secs(3);
const TREND_HORIZON: Duration = Duration::from_secs(10);
/// What is set aside for a job whose size nobody knows, and for how long. By then it has usually
/// shown its size.
const GUESS: Bytes = Bytes::mib(256);
const GUESS_LASTS: Duration = Duration::from_secs(10);
/// After a restart, the jobs that were waiting have this long to take their places again.
const WARM_UP: Duration = Duration::from_secs(2);
/// After `levee wait` has returned, its job has this long to start.
const TIME_TO_START: Duration = Duration::from_secs(5);

/// A job that asks to start.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Request {
    /// The asking process, which identifies the request.
    pub pid: u32,
    /// Whether that process will become the job, as `levee exec` does, or only reports back.
    pub becomes_the_job: bool,
    /// The cgroup that the job will run in.
    pub cgroup: PathBuf,
    /// The name under which the job's size is remembered.
    pub job: Name,
    /// The memory that the job says it needs.
    pub memory: Option<Bytes>,
    /// The highest goes first.
    pub priority: i32,
    /// When the job first asked. It keeps its place by this when the agent restarts.
    pub since: Moment,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "answer", rename_all = "kebab-case")]
pub enum Answer {
    Start,
    /// `ahead` is the number of waiting jobs that go first.
    Wait {
        need: Bytes,
        room: Bytes,
        ahead: usize,
    },
    /// The agent has only just started, or cannot read the node's memory. The job should ask again.
    NotReady,
    /// The job needs more than the node's memory less its reserve, which is `most`.
    NeverFits {
        most: Bytes,
    },
}

/// The node's memory at this moment.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub headroom: Headroom,
    /// The node's memory less its reserve.
    pub most: Bytes,
    /// Whether there is a DropOff.
    pub is_short: bool,
}

/// The queue as the status shows it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Summary {
    /// The memory that is left for new jobs.
    pub room_bytes: Bytes,
    /// The memory that admitted jobs have yet to take.
    pub promised_bytes: Bytes,
    /// The waiting jobs, in their order.
    pub waiting: Vec<WaitingJob>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct WaitingJob {
    pub pid: u32,
    pub workload: Name,
    pub need_bytes: Bytes,
    pub priority: i32,
    pub waited_seconds: f64,
}

struct Waiter {
    request: Request,
    /// The size that the job has declared, or has had before.
    known_size: Option<Bytes>,
    asked_at: Moment,
}

/// Memory that is set aside for an admitted job.
struct Grant {
    request: Request,
    memory: Bytes,
    is_guess: bool,
    granted_at: Moment,
    /// What the job used at the last tick, and at most. `None` until it has been measured.
    used: Option<Bytes>,
    peak: Option<Bytes>,
}

pub struct Queue {
    /// The waiting jobs, in their order.
    waiters: Vec<Waiter>,
    grants: Vec<Grant>,
    /// The room that there would have been at the last tick with all offline work gone.
    greatest_room: Bytes,
    first_tick: Option<Moment>,
    online_trend: Slope,
    /// The memory that is kept for online work's growth.
    kept_for_online: Bytes,
}

impl Default for Queue {
    fn default() -> Self {
        let (waiters, grants, greatest_room, first_tick, kept_for_online) = Default::default();
        let online_trend = Slope::over(TREND_WINDOW);
        Self { waiters, grants, greatest_room, first_tick, online_trend, kept_for_online }
    }
}

impl Queue {
    /// Call at each tick. `workload_in` finds the offline workload that a cgroup belongs to. The
    /// peaks of the jobs that have finished go into `sizes`.
    pub fn observe<'a>(
        &mut self,
        snapshot: &Snapshot,
        headroom: Headroom,
        turnover: &Turnover,
        workload_in: impl Fn(&Path) -> Option<&'a Sample>,
        is_running: impl Fn(u32) -> bool,
        sizes: &mut JobSizes,
    ) {
        let now = snapshot.at;
        let used = |sample: &Sample| sample.memory.map(|usage| usage.total());
        let without_offline = headroom + snapshot.running_offline().filter_map(used).sum();
        self.greatest_room = without_offline.surplus();
        self.first_tick.get_or_insert(now);
        let online = snapshot.workloads.iter().filter(|sample| sample.workload.offline.is_none());
        let growth = self.online_trend.step(Headroom::ZERO - online.filter_map(used).sum(), now);
        // Where jobs often finish, starting fewer new ones makes room as fast as they give it back.
        let unaided = turnover.longest_gap(now).mul_f64(1.5).min(TREND_HORIZON);
        self.kept_for_online = growth.times(unaided.as_secs_f64())
            + (growth - turnover.rate(now)).times((TREND_HORIZON - unaided).as_secs_f64());
        self.waiters.retain(|waiter| {
            now.since(waiter.asked_at) < SILENCE && is_running(waiter.request.pid)
        });
        self.grants.retain_mut(|grant| {
            let (request, age) = (&grant.request, now.since(grant.granted_at));
            let workload = workload_in(&request.cgroup).filter(|sample| sample.populated);
            grant.used = workload.and_then(used);
            grant.peak = grant.peak.max(grant.used);
            if grant.is_guess && age >= GUESS_LASTS {
                grant.memory = Bytes::ZERO;
            }
            let is_starting =
                if request.becomes_the_job { is_running(request.pid) } else { age < TIME_TO_START };
            let goes_on = workload.is_some() || is_starting;
            if let Some(peak) = grant.peak.filter(|_| !goes_on) {
                sizes.note_peak(&request.job, peak);
            }
            goes_on
        });
    }

    /// Measures the jobs that have only just been admitted and have yet to reach their size.
    pub fn remeasure(&mut self, usage_of: impl Fn(&Path) -> Option<Bytes>, now: Moment) {
        let is_growing = |grant: &&mut Grant| {
            now.since(grant.granted_at) < GUESS_LASTS && grant.used < Some(grant.memory.times(0.9))
        };
        for grant in self.grants.iter_mut().filter(is_growing) {
            grant.used = usage_of(&grant.request.cgroup).or(grant.used);
        }
    }

    /// Answers a job, and either sets its memory aside or keeps its place. While the node
    /// `is_closed`, as by a taint, nothing starts.
    pub fn ask(
        &mut self,
        request: Request,
        memory: Memory,
        is_closed: bool,
        sizes: &JobSizes,
        now: Moment,
    ) -> Answer {
        if request.memory > Some(memory.most) {
            return Answer::NeverFits { most: memory.most };
        }
        // A workload that asks again, as a queue's runner does, has finished its earlier job.
        self.grants.retain(|grant| {
            request.becomes_the_job
                || grant.peak.is_none()
                || grant.request.cgroup != request.cgroup
        });
        self.withdraw(request.pid);
        let known_size = request.memory.or_else(|| sizes.expected(&request.job));
        let waiter = Waiter { request, known_size, asked_at: now };
        let rank = |request: &Request| (Reverse(request.priority), request.since, request.pid);
        let place =
            self.waiters.partition_point(|other| rank(&other.request) < rank(&waiter.request));

        let (need, room) = (self.need(&waiter), self.room(memory));
        let needs_ahead = self.waiters[..place].iter().map(|other| self.need(other));
        let kept_for_others: Bytes = needs_ahead.filter(|need| *need <= self.greatest_room).sum();
        let is_guess = known_size.is_none();
        let fits = room > Bytes::ZERO && kept_for_others + need <= room;
        let is_ready = self.first_tick.is_some_and(|first| now.since(first) >= WARM_UP);
        if fits && is_ready && !is_closed && !(is_guess && memory.is_short) {
            let request = waiter.request;
            // `levee exec` makes a new cgroup, so an earlier job of that name has just ended.
            self.grants
                .retain(|grant| !request.becomes_the_job || grant.request.cgroup != request.cgroup);
            self.grants.push(Grant {
                request,
                memory: need,
                is_guess,
                granted_at: now,
                used: None,
                peak: None,
            });
            return Answer::Start;
        }
        self.waiters.insert(place, waiter);
        self.waiters.truncate(MAX_WAITERS);
        if is_ready { Answer::Wait { need, room, ahead: place } } else { Answer::NotReady }
    }

    /// Gives up the place of a job that will not ask again.
    pub fn withdraw(&mut self, pid: u32) {
        self.waiters.retain(|waiter| waiter.request.pid != pid);
    }

    /// The cgroup of each admitted job whose size is known, and that size.
    pub fn grants(&self) -> impl Iterator<Item = (&Path, Bytes)> {
        let known = self.grants.iter().filter(|grant| !grant.is_guess);
        known.map(|grant| (grant.request.cgroup.as_path(), grant.memory))
    }

    /// Whether no job waits, and no admitted job is running.
    pub fn is_idle(&self) -> bool {
        self.waiters.is_empty() && self.grants.is_empty()
    }

    pub fn summary(&self, memory: Memory, now: Moment) -> Summary {
        let describe = |waiter: &Waiter| WaitingJob {
            pid: waiter.request.pid,
            workload: Name::new(&waiter.request.cgroup.to_string_lossy()),
            need_bytes: self.need(waiter),
            priority: waiter.request.priority,
            waited_seconds: now.since(waiter.request.since).as_secs_f64(),
        };
        let waiting = self.waiters.iter().map(describe).collect();
        Summary { room_bytes: self.room(memory), promised_bytes: self.promised(), waiting }
    }

    /// Only a declared size can keep a job out of an empty node. A remembered one may be that of a
    /// run which leaked.
    fn need(&self, waiter: &Waiter) -> Bytes {
        let greatest = self.greatest_room;
        match (waiter.request.memory, waiter.known_size) {
            (Some(declared), _) => declared,
            (None, Some(remembered)) => remembered.min(greatest.times(0.9)),
            (None, None) => GUESS.min(greatest.times(0.5)),
        }
    }

    fn promised(&self) -> Bytes {
        self.grants.iter().map(|grant| grant.memory - grant.used.unwrap_or_default()).sum()
    }

    fn room(&self, memory: Memory) -> Bytes {
        (memory.headroom - self.promised() - self.kept_for_online).surplus()
    }
}
