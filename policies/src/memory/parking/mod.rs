//! Parking: making jobs wait for memory, so that none need be evicted.
//!
//! It runs just before the memory rule, for the pool that has least headroom, and has three remedies:
//!
//! - A job that grows close to the reserve is frozen until others have finished.
//! - If online work grows and there is swap, a job is frozen and paged out.
//! - While jobs are finishing or being paged out, online work may dip into the reserve.
//!
//! Each has a limit. Past that, the memory rule evicts as it would have without this one.

mod growth;
mod paging;
mod trend;
mod waits;

use std::time::Duration;

use self::paging::Paging;
use self::trend::{Growers, RecentPeak};
use self::waits::Waits;
use super::SLACK;
use super::slope::Slope;
use crate::jobs::Turnover;
use crate::settings::{self, Mode, Protect};
use crate::snapshot::{OfflinePolicy, Pool, Workload};
use crate::units::{Bytes, CgroupId, Headroom, Moment, Name};

pub use paging::{PageOut, PagedOut};
pub use waits::{Change, Ending, Parked, Reason};

/// A growing job is parked this many leads ahead of the reserve. That leaves the running jobs and
/// the services a little to work with.
const MARGIN_IN_LEADS: f64 = 3.0;
/// The share of the reserve that online work may take before anything is evicted, and for how long
/// finishing jobs are waited for.
const DEEPEST_DIP: f64 = 2.0 / 3.0;
const LONGEST_DIP: Duration = Duration::from_secs(10);
/// How often parked jobs are looked at.
const LOOK_EVERY: Duration = Duration::from_millis(100);

/// A running offline workload that is not being evicted.
#[derive(Clone, Debug)]
pub struct Job {
    pub workload: Workload,
    /// The RAM that the job takes, apart from page cache, and how much more it would take without swap.
    pub size: Bytes,
    pub swapped: Bytes,
    /// How much the job has grown within the last ten or twenty seconds.
    pub recent_growth: Bytes,
    /// Whether the job is held at a memory line.
    pub is_held: bool,
    /// Whether the job has just charged memory.
    pub is_active: bool,
    /// Whether the job has taken no more than admission has set aside for it.
    pub is_within_grant: bool,
    /// The longest that the job may be frozen without its platform taking it for dead. It is zero
    /// for a job that must not be frozen.
    pub longest_wait: Duration,
    /// Whether the job is parked, and its supervisor needs it to run.
    pub is_called_for: bool,
}

impl Job {
    /// One job that stands for many which are not listed. It neither grows nor can be parked.
    pub fn for_the_rest(size: Bytes, protected: bool) -> Self {
        let policy = OfflinePolicy { priority: i32::MIN, protected, ..OfflinePolicy::default() };
        Self {
            workload: Workload {
                id: CgroupId(0),
                name: Name::new(""),
                offline: Some(policy.into()),
            },
            size,
            swapped: Bytes::ZERO,
            recent_growth: Bytes::ZERO,
            is_held: false,
            is_active: false,
            is_within_grant: false,
            longest_wait: Duration::ZERO,
            is_called_for: false,
        }
    }

    fn id(&self) -> CgroupId {
        self.workload.id
    }

    fn priority(&self) -> i32 {
        self.workload.offline.as_ref().map_or(0, |policy| policy.priority)
    }
}

#[derive(Clone, Copy)]
pub struct Input<'a> {
    pub settings: &'a settings::Memory,
    pub protect: &'a Protect,
    pub pool: &'a Pool,
    /// How far ahead of the line growing work is held, and the least growth that is not noise.
    pub lead: Bytes,
    pub least_growth: Bytes,
    /// How far past the line the probe lets a job go before it kills that job itself.
    pub overrun: Bytes,
    /// Whether a growing workload that is not parked is held at this pool's line.
    pub is_holding: bool,
    /// False for a platform's own threshold, past which the platform would evict.
    pub may_dip: bool,
    pub turnover: &'a Turnover,
    /// The memory that online work held at the last snapshot. It is given when only a shortlist of
    /// jobs is measured afresh, since the headroom then cannot show how much online work has grown.
    pub online_memory: Option<Bytes>,
    /// What the last page-out has moved, if it has ended since the last step.
    pub paged_out: Option<PagedOut>,
}

impl Input<'_> {
    fn mode(&self) -> Mode {
        self.settings.mode.min(self.settings.parking.mode)
    }

    fn margin(&self) -> Bytes {
        self.lead.times(MARGIN_IN_LEADS)
    }

    /// The probe's last resort follows the line down, and has to stay within the reserve.
    fn deepest_dip(&self) -> Bytes {
        self.pool.reserve_bytes.times(DEEPEST_DIP).min(self.pool.reserve_bytes - self.overrun)
    }

    /// Whether jobs have been finishing fast enough to make up for the present deficit in time.
    fn is_draining(&self, now: Moment) -> bool {
        let expected = self.turnover.rate(now).times(LONGEST_DIP.as_secs_f64());
        expected >= self.pool.headroom().deficit().max(self.margin())
    }
}

#[derive(Debug, Default)]
pub struct Outcome {
    pub changes: Vec<Change>,
    /// The next step of paging. It is to be ignored while an earlier one is under way.
    pub page_out: Option<PageOut>,
    /// How far below the reserve the memory rule should put its line.
    pub tolerance: Bytes,
}

/// The jobs as they have just been measured.
struct Look<'a> {
    input: Input<'a>,
    jobs: &'a [Job],
    free_swap: Bytes,
    now: Moment,
}

impl Look<'_> {
    fn room(&self) -> Bytes {
        self.input.pool.headroom().surplus()
    }

    /// A protected job is often one that others depend on, such as an application's master. So it
    /// is neither parked nor expected to finish first.
    fn is_ordinary(&self, job: &Job) -> bool {
        job.workload.offline.as_deref().is_some_and(|policy| !self.input.protect.covers(policy))
    }

    fn may_park(&self, job: &Job) -> bool {
        self.is_ordinary(job) && !job.longest_wait.is_zero()
    }

    /// The memory that would return if these jobs finished.
    fn memory_of<'a>(&self, jobs: impl IntoIterator<Item = &'a Job>) -> Bytes {
        jobs.into_iter().filter(|job| self.is_ordinary(job)).map(|job| job.size).sum()
    }
}

pub struct Parking {
    waits: Waits,
    growers: Growers,
    paging: Paging,
    headroom_peak: RecentPeak,
    headroom_slope: Slope,
    looked_at: Moment,
    highest_since_look: Headroom,
    /// Since when there has been no headroom.
    short_since: Option<Moment>,
    /// Whether the last look left a growing job running, and the memory of the running jobs then.
    has_free_grower: bool,
    running_memory: Bytes,
}

impl Default for Parking {
    fn default() -> Self {
        Self {
            waits: Waits::default(),
            growers: Growers::default(),
            paging: Paging::default(),
            headroom_peak: RecentPeak::default(),
            headroom_slope: Slope::over(Duration::from_secs(1)),
            looked_at: Moment::default(),
            highest_since_look: Headroom::ZERO,
            short_since: None,
            has_free_grower: false,
            running_memory: Bytes::ZERO,
        }
    }
}

impl Parking {
    /// The jobs that are parked, or would be if the rule were enforced.
    pub fn parked(&self) -> &[Parked] {
        &self.waits.parked
    }

    pub fn resume_all(&mut self, now: Moment) -> Vec<Change> {
        while let Some(first) = self.waits.parked.first() {
            self.waits.resume(first.workload.id, Ending::NotPermitted, now);
        }
        self.paging = Paging::default();
        std::mem::take(&mut self.waits.changes)
    }

    /// Runs the rule. `measure` returns the pool's jobs and the free swap. It is called only when
    /// there may be something to decide, since it may read every workload.
    pub fn step(
        &mut self,
        input: Input<'_>,
        measure: impl FnOnce() -> (Vec<Job>, Bytes),
        now: Moment,
    ) -> Outcome {
        if input.mode() == Mode::Off {
            return Outcome { changes: self.resume_all(now), ..Outcome::default() };
        }
        let headroom = input.pool.headroom();
        let falling = self.headroom_slope.step(headroom, now);
        let was_short = self.short_since.is_some();
        self.short_since = (headroom <= Headroom::ZERO).then(|| self.short_since.unwrap_or(now));
        let mut page_out = None;
        if self.should_look(&input, now) || (self.short_since.is_some() && !was_short) {
            (self.looked_at, self.highest_since_look) = (now, headroom);
            let (jobs, free_swap) = measure();
            let look = Look { input, jobs: &jobs, free_swap, now };
            self.growers.note(&jobs, input.least_growth, now);
            self.waits.expire(&input.settings.parking, now);
            self.end_waits(&look);
            self.follow_paging(&look);
            self.park_growers(&look);
            self.resume_next_grower(&look);
            let has_free_grower =
                self.running(&look).any(|job| self.growers.grew_at(job) == Some(now));
            self.has_free_grower = has_free_grower;
            page_out = self.page_out(&look, falling);
            self.running_memory = look.memory_of(self.running(&look));
        }
        let changes = std::mem::take(&mut self.waits.changes);
        Outcome { changes, page_out, tolerance: self.tolerance(&input, falling, now) }
    }

    fn should_look(&mut self, input: &Input<'_>, now: Moment) -> bool {
        let headroom = input.pool.headroom();
        let recent_fall = self.headroom_peak.fall_to(headroom, now);
        self.highest_since_look = self.highest_since_look.max(headroom);
        let has_fallen = headroom + input.lead.times(0.5) <= self.highest_since_look;
        // Looks begin early, since it takes two of them to tell who is growing.
        let is_near = headroom.surplus() < recent_fall.max(input.margin()).times(2.0);
        let is_time = now.since(self.looked_at) >= LOOK_EVERY;
        input.is_holding
            || input.paged_out.is_some()
            || (is_near && has_fallen)
            || (is_time && !self.waits.parked.is_empty())
    }

    fn running<'a>(&self, look: &Look<'a>) -> impl Iterator<Item = &'a Job> {
        look.jobs.iter().filter(|job| self.waits.get(job.id()).is_none())
    }

    /// Resumes the jobs that cannot stay parked, however short memory is.
    fn end_waits(&mut self, look: &Look<'_>) {
        let Look { input, now, .. } = *look;
        for index in (0..self.waits.parked.len()).rev() {
            let parked = &mut self.waits.parked[index];
            let (id, reason) = (parked.workload.id, parked.reason);
            let Some(job) = look.jobs.iter().find(|job| job.id() == id) else {
                self.waits.resume(id, Ending::Gone, now);
                continue;
            };
            let frozen_size = *parked.frozen_size.get_or_insert(job.size);
            if reason == Reason::PagedOut {
                parked.needs = parked.growth + (frozen_size - job.size);
            }
            let endings = [
                (!look.may_park(job), Ending::NotPermitted),
                (job.is_called_for, Ending::CalledFor),
                (job.size >= frozen_size + input.lead, Ending::DidNotStop),
                (!self.waits.has_time(job, reason, &input.settings.parking, now), Ending::TimeIsUp),
            ];
            if let Some((_, ending)) = endings.into_iter().find(|(holds, _)| *holds) {
                self.waits.resume(id, ending, now);
            }
        }
    }

    /// While online work dips into the reserve, the line follows it down. If it stayed at the
    /// reserve, the jobs that are to finish would be held at their next allocation.
    fn tolerance(&self, input: &Input<'_>, falling: Bytes, now: Moment) -> Bytes {
        let Some(short_since) = self.short_since else { return Bytes::ZERO };
        let is_draining = input.is_draining(now)
            && now.since(short_since) < LONGEST_DIP
            && self.running_memory > input.pool.headroom().deficit();
        let may_dip = input.may_dip
            && input.mode() == input.settings.mode
            && !self.has_free_grower
            && (is_draining || self.paging.keeps_up(falling, input.lead, now));
        let deficit = input.pool.headroom().deficit();
        if may_dip && deficit < input.deepest_dip() {
            (deficit + SLACK + input.lead).min(input.deepest_dip())
        } else {
            Bytes::ZERO
        }
    }
}
