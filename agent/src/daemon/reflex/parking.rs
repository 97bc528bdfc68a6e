//! Carrying out the remedies that come before an eviction: parking jobs, paging them out, and
//! reclaiming their page cache.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use levee_common::NODE_LINE;
use levee_policies::memory::parking::{self, Change, Job, PagedOut, Parked, Parking};
use levee_policies::memory::spare_cache;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Pool;
use levee_policies::units::{Bytes, CgroupId, Moment};

use super::candidates::{Measured, OfflineWork};
use super::link::{Event, Grants};
use super::pass::MemoryGuard;
use super::pool::PoolState;
use super::shortlist::{Breadth, Unlisted};
use super::supervision::Processes;
use crate::act::reclaimer::{Done, Reclaimer, Task};
use crate::model::status::ParkedJob;
use crate::record::flight::PoolKind;

/// How often a parked workload's processes are inspected, which takes far longer than measuring it.
const INSPECT_EVERY: Duration = Duration::from_millis(250);

pub struct ParkingState {
    rule: Parking,
    /// Whether the jobs that the rule parks are really frozen.
    is_for_real: bool,
    /// The line of the pool that the rule last ran for.
    line: u32,
    pub grants: Grants,
    reclaimer: Reclaimer,
    /// For each parked workload: when it was last inspected, and the processes that its supervisor
    /// had started when it was frozen.
    inspections: BTreeMap<CgroupId, (Moment, BTreeSet<i32>)>,
    /// What the last page-out has moved, until the rule has been told.
    paged_out: Option<PagedOut>,
    next_cache_reclaim: Moment,
    pub reclaimed_cache: Bytes,
}

impl ParkingState {
    pub fn new(reclaimer: Reclaimer) -> Self {
        let (rule, grants, inspections, paged_out, next_cache_reclaim, reclaimed_cache) =
            Default::default();
        Self {
            rule,
            is_for_real: false,
            line: NODE_LINE,
            grants,
            reclaimer,
            inspections,
            paged_out,
            next_cache_reclaim,
            reclaimed_cache,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.rule.parked().is_empty()
    }

    pub fn take_reclaimers_result(&mut self, now: Moment) {
        match self.reclaimer.take_result() {
            Some(Done::Swap(paged_out)) => self.paged_out = Some(paged_out),
            Some(Done::Cache { freed, took }) => {
                let rest = spare_cache::rest_after(freed, took);
                self.next_cache_reclaim = Moment(now.0 + rest.as_nanos() as u64);
                self.reclaimed_cache = self.reclaimed_cache + freed;
            }
            None => {}
        }
    }

    fn is_called_for(&mut self, job: &Measured, now: Moment) -> bool {
        let inspection = self.inspections.get_mut(&job.member.workload.id);
        inspection.filter(|(at, _)| now.since(*at) >= INSPECT_EVERY).is_some_and(|(at, known)| {
            *at = now;
            Processes::of(&job.member).must_run(known)
        })
    }
}

impl MemoryGuard {
    /// Ends every wait if the rule has begun or ceased to enforce, or has no pool to run for. A job
    /// that was only said to be parked must not be frozen without a record.
    pub(super) fn end_stale_waits(&mut self, has_pool: bool, now: Moment) {
        let is_for_real = self.settings.mode.min(self.settings.parking.mode) == Mode::Enforce;
        if !has_pool || is_for_real != self.parking.is_for_real {
            self.resume_all_parked(now);
        }
        self.parking.is_for_real = is_for_real;
    }

    /// Returns the line of the pool that the parking rule is to run for: the one that had least
    /// headroom at the last pass. Sizes mean something else on NUMA nodes and under the commit limit.
    pub(super) fn line_for_parking(&self) -> Option<u32> {
        let pools = self
            .pools
            .iter()
            .filter(|pool| !matches!(pool.kind(), PoolKind::Numa | PoolKind::Commit));
        // A narrower pool may not have the parked jobs in it, and would take them for gone.
        let has_the_parked =
            |line| self.parking.is_idle() || [NODE_LINE, self.parking.line].contains(&line);
        let pools = pools.filter(|pool| has_the_parked(pool.line()));
        let readable = pools.filter_map(|pool| Some((pool.headroom?, pool.line())));
        // Until the first snapshot no job is known to be growing, and measuring them all is slow.
        let can_park = self.roster.can_freeze() && self.usage_cache.history.has_begun();
        readable.min().map(|(_, line)| line).filter(|_| can_park)
    }

    /// Runs the parking rule and does what it says. Returns how far below the reserve the line may
    /// lie, and the offline workloads if the rule has had them measured.
    pub(super) fn park(
        &mut self,
        pool_state: &PoolState,
        pool: &Pool,
        is_holding: bool,
        now: Moment,
    ) -> (Bytes, Option<OfflineWork>) {
        let (settings, protect) = (self.settings.clone(), self.protect.clone());
        let turnover = self.usage_cache.turnover.clone();
        self.parking.line = pool_state.line();
        let input = parking::Input {
            settings: &settings,
            protect: &protect,
            pool,
            lead: self.machine.lead(pool.total_bytes),
            least_growth: self.machine.least_growth(),
            overrun: self.machine.overrun(pool.total_bytes, pool.reserve_bytes),
            is_holding,
            may_dip: pool_state.kind() != PoolKind::Threshold,
            turnover: &turnover,
            online_memory: self.usage_cache.online_memory(pool_state.path()),
            paged_out: self.parking.paged_out.take(),
        };
        let (mut rule, mut offline) = (std::mem::take(&mut self.parking.rule), None);
        let parked = Vec::from_iter(rule.parked().iter().map(|parked| parked.workload.id));
        let need = (pool.headroom() - input.lead).deficit();
        let measure = || {
            let breadth = Breadth::Shortlist { need, wanted: &parked };
            let OfflineWork { measured, unlisted, swap } =
                offline.insert(self.measure_offline(pool_state, breadth, now));
            // Pages in zram still take the host's RAM, although no cgroup is charged for that.
            let counts_zram = self.is_hosts_ram(pool_state.kind());
            let zram_of = |job: &Measured| {
                if counts_zram { swap.ram_behind(job.swapped) } else { Bytes::ZERO }
            };
            let rest = unlisted.iter().flat_map(|Unlisted { sum, .. }| {
                [Job::for_the_rest(sum.unprotected, false), Job::for_the_rest(sum.protected, true)]
            });
            let jobs =
                measured.iter().filter_map(|job| self.job_for_parking(job, zram_of(job), now));
            (jobs.chain(rest).collect(), swap.free)
        };
        let outcome = rule.step(input, measure, now);
        self.parking.rule = rule;

        let member = |id: CgroupId| {
            let mut members = offline.iter().flat_map(|work| &work.measured).map(|job| &job.member);
            members.find(|member| member.workload.id == id)
        };
        self.thaw_the_unparked();
        let parked = self.parking.rule.parked().iter().filter(|_| self.parking.is_for_real);
        let is_new = |id: &CgroupId| !self.parking.inspections.contains_key(id);
        let new = Vec::from_iter(
            parked.map(|parked| parked.workload.id).filter(is_new).filter_map(member),
        );
        // Freeze them all first, since one could reach the line while another is inspected.
        new.iter().for_each(|member| self.freezer.park(member));
        for member in new {
            self.parking
                .inspections
                .insert(member.workload.id, (now, Processes::of(member).spawned));
        }
        if let Some((step, member)) =
            outcome.page_out.and_then(|step| Some((step, member(step.workload)?)))
        {
            self.parking.reclaimer.offer(Task::Swap(member.cgroup.clone(), step));
        }
        self.report_parking(outcome.changes, Some(pool));
        (outcome.tolerance, offline)
    }

    fn job_for_parking(&mut self, job: &Measured, zram: Bytes, now: Moment) -> Option<Job> {
        let (member, size) = (&job.member, job.usage?.total());
        if self.freezer.is_backing_off(member.workload.id) {
            return None;
        }
        // Nothing is journalled in a dry run, where the rule only reports.
        let may_freeze = match self.settings.mode {
            Mode::Enforce => self.roster.may_hold(member),
            _ => member.workload.offline.as_ref().is_some_and(|policy| !policy.never_hold),
        };
        // A job that has lately been evicted for its own growth has had its wait.
        let may_freeze = may_freeze && self.back_off.rule.evictions(member.workload.job()) == 0;
        Some(Job {
            workload: member.workload.clone(),
            size: size + zram,
            swapped: job.swapped - zram,
            recent_growth: self.usage_cache.history.recent_growth(&job.reading()),
            is_held: job.is_held,
            is_active: job.reading().is_active,
            is_within_grant: self.parking.grants.get(member.cgroup.path()) >= Some(&size),
            longest_wait: if may_freeze {
                self.roster.longest_park(member)
            } else {
                Duration::ZERO
            },
            is_called_for: self.parking.is_called_for(job, now),
        })
    }

    fn thaw_the_unparked(&mut self) {
        let ParkingState { rule, inspections, .. } = &mut self.parking;
        inspections.retain(|id, _| rule.parked().iter().any(|job| job.workload.id == *id));
        self.freezer.unpark(|id| !inspections.contains_key(&id));
    }

    pub(super) fn resume_all_parked(&mut self, now: Moment) {
        let changes = self.parking.rule.resume_all(now);
        self.thaw_the_unparked();
        self.report_parking(changes, None);
    }

    fn report_parking(&self, changes: Vec<Change>, pool: Option<&Pool>) {
        for change in changes {
            let (change, pool) = (Box::new(change), pool.cloned().map(Box::new));
            self.link.emit(Event::Parking { change, pool, is_for_real: self.parking.is_for_real });
        }
    }

    /// The jobs that are really parked, as the status shows them.
    pub(super) fn parked_jobs(&self, now: Moment) -> Vec<ParkedJob> {
        let describe = |parked: &Parked| ParkedJob {
            workload: parked.workload.name.clone(),
            reason: parked.reason,
            waited_seconds: now.since(parked.since).as_secs_f64(),
            needs_bytes: parked.needs,
        };
        self.parking
            .rule
            .parked()
            .iter()
            .filter(|_| self.parking.is_for_real)
            .map(describe)
            .collect()
    }

    /// Has some of offline work's page cache reclaimed, if too little of the reserve is free.
    pub(super) fn keep_memory_free(&mut self, free: Bytes, reserve: Bytes, now: Moment) {
        let is_allowed = self.settings.reclaim_cache && self.settings.mode == Mode::Enforce;
        if let Some(wanted) = spare_cache::wanted(free, reserve)
            && is_allowed
            && now >= self.parking.next_cache_reclaim
        {
            self.parking.reclaimer.offer(Task::Cache(self.roster.clone(), wanted));
        }
    }
}
