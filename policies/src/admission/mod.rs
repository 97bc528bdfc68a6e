//! Admission: starting a job only when there is room for it.
//!
//! The room is the headroom, less what admitted jobs have yet to take and what online work will
//! take before finishing jobs can make up for it. A waiting job asks again and again. It is
//! admitted once the room covers it and every job ahead of it, so small jobs cannot keep a large
//! one out. A job lets the others pass only while it would not fit even if they stayed out.

mod sizes;

use std::cmp::Reverse;
use std::path::{Path, PathBuf};
use std::time::Duration;

use serde::{Deserialize, Serialize};

use crate::jobs::Jobs;
use crate::memory::slope::Slope;
use crate::snapshot::{Sample, Snapshot};
use crate::units::{Bytes, Headroom, Moment, Name};

pub use sizes::JobSizes;

/// The most jobs that have a place in the queue. Any more wait for a place.
pub const MAX_WAITERS: usize = 1024;
/// The most jobs of one ordinary user that have a place in the queue.
pub const MAX_WAITERS_OF_A_USER: usize = 64;
/// The most jobs that one ordinary user may have running.
pub const MAX_JOBS_OF_A_USER: usize = 256;
/// Memory that an ordinary user's job has declared, and not taken, is set aside for only this long.
const USERS_GRANT_LASTS: Duration = Duration::from_secs(60);
/// A waiter that has not asked for this long is stopped or hung, and holds up nobody.
const SILENCE: Duration = Duration::from_secs(5);
/// Online growth is measured over the first time, and taken to go on for the second.
const TREND_WINDOW: Duration = Duration::from_secs(3);
const TREND_HORIZON: Duration = Duration::from_secs(10);
/// What is set aside for a job whose size nobody knows, and for how long. By then it has usually
/// shown its size.
const GUESS: Bytes = Bytes::mib(256);
const GUESS_LASTS: Duration = Duration::from_secs(10);
/// Once a job has waited this long, the jobs that ran before it asked are not expected to end soon.
const LONG_WAIT: Duration = Duration::from_secs(300);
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
    /// The ordinary user who asks, or `None` for an operator. The agent fills it in.
    #[serde(skip)]
    pub user: Option<u32>,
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
    /// The job needs more than [`Memory::most`].
    NeverFits {
        most: Bytes,
    },
}

/// The node's memory at this moment.
#[derive(Clone, Copy, Debug)]
pub struct Memory {
    pub headroom: Headroom,
    /// The node's memory less its reserve, or the limit of the job's offline root if that is lower.
    pub most: Bytes,
    /// Whether there is a DropOff.
    pub is_short: bool,
}

impl Memory {
    /// The memory for a job below a cgroup that has this limit, and uses this much of it.
    pub fn within(self, limit: Bytes, used: Bytes) -> Self {
        let headroom = self.headroom.min(Headroom::ZERO + limit - used);
        Self { headroom, most: self.most.min(limit), ..self }
    }
}

/// What keeps jobs waiting, apart from memory.
#[derive(Clone, Copy, Debug, Default)]
pub struct Conditions {
    pub is_tainted: bool,
    /// How many more threads could run before the load is high. `None` if that is no concern.
    pub spare_threads: Option<usize>,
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
    need: Bytes,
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

impl Grant {
    fn note_peak(&self, sizes: &mut JobSizes) {
        if let Some(peak) = self.peak {
            sizes.note_peak(&self.request.job, peak);
        }
    }
}

pub struct Queue {
    /// The waiting jobs, in their order.
    waiters: Vec<Waiter>,
    grants: Vec<Grant>,
    /// The room that there would have been at the last tick with all offline work gone.
    greatest_room: Bytes,
    /// The running jobs, oldest first: each one's age, and the memory of it and all older ones.
    memory_by_age: Vec<(Duration, Bytes)>,
    first_tick: Option<Moment>,
    online_trend: Slope,
    /// The memory that is kept for online work's growth.
    kept_for_online: Bytes,
}

impl Default for Queue {
    fn default() -> Self {
        Self {
            waiters: Vec::new(),
            grants: Vec::new(),
            greatest_room: Bytes::ZERO,
            memory_by_age: Vec::new(),
            first_tick: None,
            online_trend: Slope::over(TREND_WINDOW),
            kept_for_online: Bytes::ZERO,
        }
    }
}

impl Queue {
    /// Call at each tick. `workload_in` finds the offline workload that a cgroup belongs to. The
    /// peaks of the jobs that have finished go into `sizes`.
    pub fn observe<'a>(
        &mut self,
        snapshot: &Snapshot,
        headroom: Headroom,
        runs: &Jobs,
        workload_in: impl Fn(&Path) -> Option<&'a Sample>,
        is_running: impl Fn(u32) -> bool,
        sizes: &mut JobSizes,
    ) {
        let (now, turnover) = (snapshot.at, &runs.turnover);
        let used = |sample: &Sample| sample.memory.map(|usage| usage.total());
        let without_offline = headroom + snapshot.running_offline().filter_map(used).sum();
        self.greatest_room = without_offline.surplus();
        self.memory_by_age.clear();
        if !self.waiters.is_empty() {
            let age = |id| Duration::from_secs_f64(runs.work_of(id, None, now).age_seconds);
            let jobs = snapshot.running_offline();
            self.memory_by_age
                .extend(jobs.filter_map(|job| Some((age(job.workload.id), used(job)?))));
            self.memory_by_age.sort_by_key(|(age, _)| Reverse(*age));
            let mut total = Bytes::ZERO;
            for (_, size) in &mut self.memory_by_age {
                total = total + *size;
                *size = total;
            }
        }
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
            } else if request.user.is_some() && age >= USERS_GRANT_LASTS {
                grant.memory = grant.memory.min(grant.peak.unwrap_or_default());
            }
            let is_starting =
                if request.becomes_the_job { is_running(request.pid) } else { age < TIME_TO_START };
            let goes_on = workload.is_some() || is_starting;
            if !goes_on {
                grant.note_peak(sizes);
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

    /// Answers a job, and either sets its memory aside or keeps its place.
    pub fn ask(
        &mut self,
        mut request: Request,
        memory: Memory,
        conditions: Conditions,
        sizes: &mut JobSizes,
        now: Moment,
    ) -> Answer {
        if request.memory > Some(memory.most) {
            return Answer::NeverFits { most: memory.most };
        }
        // The last job in this cgroup may have ended since the last tick. A workload that asks
        // again, as a queue's runner does, has certainly finished its earlier job.
        let is_earlier = |grant: &Grant| grant.request.cgroup == request.cgroup;
        if !request.becomes_the_job {
            self.end_grants(|grant| is_earlier(grant) && grant.peak.is_some(), sizes);
        }
        if request.user.is_some() {
            // A user could claim to have waited for any length of time.
            let place = self.waiters.iter().find(|waiter| waiter.request.pid == request.pid);
            request.since = place.map_or(now, |waiter| waiter.request.since);
        }
        self.withdraw(request.pid);
        let is_same_user = |other: &&Request| request.user.is_some() && other.user == request.user;
        let own_waiters = self.waiters.iter().map(|it| &it.request).filter(is_same_user).count();
        let own_jobs = self.grants.iter().map(|it| &it.request).filter(is_same_user).count();
        if own_waiters >= MAX_WAITERS_OF_A_USER || own_jobs >= MAX_JOBS_OF_A_USER {
            let (need, room) = (request.memory.unwrap_or_default(), self.room(memory));
            return Answer::Wait { need, room, ahead: own_waiters + own_jobs };
        }
        let latest_peak = self.grants.iter().find(|grant| is_earlier(grant)).and_then(|it| it.peak);
        let remembered = sizes.expected(&request.job).max(latest_peak);
        let need = self.need(&request, remembered, memory);
        let is_guess = request.memory.or(remembered).is_none();
        let is_kept_out = conditions.is_tainted || (request.memory.is_none() && memory.is_short);
        let waiter = Waiter { request, need, asked_at: now };
        let rank = |request: &Request| (Reverse(request.priority), request.since, request.pid);
        let place =
            self.waiters.partition_point(|other| rank(&other.request) < rank(&waiter.request));

        let room = self.room(memory);
        let ahead = self.waiters[..place].iter().filter(|other| self.can_get_room(other, now));
        let kept_for_others: Bytes = ahead.clone().map(|other| other.need).sum();
        // Jobs that start on busy CPUs only slow each other. One may always run, whoever makes the load.
        let has_cpu = self.grants.is_empty()
            || conditions.spare_threads.is_none_or(|spare| ahead.count() < spare);
        let fits = room > Bytes::ZERO && kept_for_others + need <= room;
        let is_ready = self.first_tick.is_some_and(|first| now.since(first) >= WARM_UP);
        if fits && has_cpu && is_ready && !is_kept_out {
            let request = waiter.request;
            // `levee exec` makes a new cgroup, so an earlier job of that name has just ended.
            if request.becomes_the_job {
                self.end_grants(|grant| grant.request.cgroup == request.cgroup, sizes);
            }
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
            need_bytes: waiter.need,
            priority: waiter.request.priority,
            waited_seconds: now.since(waiter.request.since).as_secs_f64(),
        };
        let waiting = self.waiters.iter().map(describe).collect();
        Summary { room_bytes: self.room(memory), promised_bytes: self.promised(), waiting }
    }

    /// Only a declared size can keep a job out of an empty node. A remembered one may be that of a
    /// run which leaked.
    fn need(&self, request: &Request, remembered: Option<Bytes>, memory: Memory) -> Bytes {
        let greatest = self.greatest_room.min(memory.most);
        match (request.memory, remembered) {
            (Some(declared), _) => declared,
            (None, Some(remembered)) => remembered.min(greatest.times(0.9)),
            (None, None) => GUESS.min(greatest.times(0.5)),
        }
    }

    /// Whether keeping the jobs behind this one waiting would get it its room.
    fn can_get_room(&self, waiter: &Waiter, now: Moment) -> bool {
        let waited = now.since(waiter.request.since);
        let older = self.memory_by_age.partition_point(|(age, _)| *age > waited);
        let lasting = self.memory_by_age[..older].last().filter(|_| waited >= LONG_WAIT);
        waiter.need <= self.greatest_room - lasting.map_or(Bytes::ZERO, |(_, size)| *size)
    }

    fn end_grants(&mut self, has_ended: impl Fn(&Grant) -> bool, sizes: &mut JobSizes) {
        self.grants.extract_if(.., |grant| has_ended(grant)).for_each(|it| it.note_peak(sizes));
    }

    fn promised(&self) -> Bytes {
        self.grants.iter().map(|grant| grant.memory - grant.used.unwrap_or_default()).sum()
    }

    fn room(&self, memory: Memory) -> Bytes {
        (memory.headroom - self.promised() - self.kept_for_online).surplus()
    }
}
