//! One pass of the reflex: measure each pool, let the rules judge it, act, and grant credit again.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use aya::maps::{HashMap, MapData};
use levee_common::{Allocator, Counters, Line, MAX_LINES, NODE_LINE, WAKE_GAP};
use levee_policies::decision::{Case, Eviction, Figures, Rule};
use levee_policies::eviction::victims;
use levee_policies::memory::margins::Machine;
use levee_policies::memory::{Alerts, Brake, drop_off, surge};
use levee_policies::settings::{self, Mode, Protect};
use levee_policies::snapshot::{Candidate, Pool, Workload};
use levee_policies::units::{Bytes, CgroupId, Headroom, Moment, Percent};

use super::back_off::BackOffWatch;
use super::candidates::Shortage;
use super::credit::{self, Grant, Spent};
use super::evictor::{Departure, Evictor};
use super::idle_skip::{FAR, IdlePassSkip};
use super::link::{Event, Link};
use super::parking::ParkingState;
use super::pool::{Measurement, PoolState, Reading};
use super::reclaim::ReclaimWatch;
use super::usage_cache::{UncountedCharges, UsageCache};
use crate::act::freezer::Freezer;
use crate::act::holds::Holds;
use crate::act::victim::NodeState;
use crate::cgroup::ProtectedCache;
use crate::model::roster::{Member, Roster};
use crate::model::status::{PoolStatus, Report};
use crate::observe::host::HostSensor;
use crate::observe::inspector::SharedMemories;
use crate::observe::node::NodeMemory;
use crate::record::flight::{Pass, PoolKind};
use crate::sys::{self, MappedLines};

/// The memory probe's BPF maps, through which the reflex sets the lines and reads the counters.
pub struct Kernel {
    pub lines: MappedLines,
    pub counters: HashMap<MapData, u64, Counters>,
    pub allocators: HashMap<MapData, u64, Allocator>,
    /// Whether the probe may hold work. It is false if the agent could not resume a stopped process.
    pub can_hold: bool,
}

pub struct MemoryGuard {
    pub settings: settings::Memory,
    pub protect: Protect,
    pub link: Arc<Link>,
    pub machine: Machine,
    pub sensor: HostSensor,
    pub protected: ProtectedCache,
    pub kernel: Option<Kernel>,
    pub holds: Holds,
    pub freezer: Freezer,
    pub back_off: BackOffWatch,
    pub parking: ParkingState,
    pub evictor: Evictor,
    pub roster: Arc<Roster>,
    pub usage_cache: UsageCache,
    pub shared_memories: SharedMemories,
    pub uncounted_charges: UncountedCharges,
    pub surge: surge::State,
    pub reclaim: ReclaimWatch,
    pub pools: Vec<PoolState>,
    /// Set if the timer's next passes may be left out.
    pub idle_skip: Option<IdlePassSkip>,
}

/// What one pass knows about all pools.
pub struct Round {
    pub now: Moment,
    alarm: Option<Moment>,
    pub reading: Option<Reading>,
    departures: Vec<Departure>,
    /// Whether a job has just been frozen to stop it adding to the shared memory that it left behind.
    has_left_memory: bool,
    reclaim_fails: bool,
    /// The line of the pool that the parking rule runs for.
    parking_line: Option<u32>,
}

impl MemoryGuard {
    pub fn set_roster(&mut self, roster: Arc<Roster>) {
        // A threshold's level may have changed.
        let is_listed = |pool: &mut PoolState| {
            let Some(old) = &mut pool.limit else { return true };
            let new = roster.limits.iter().find(|new| new.line == old.line && new.is_same(old));
            new.map(|new| old.clone_from(new)).is_some()
        };
        let gone: Vec<_> = self.pools.extract_if(.., |pool| !is_listed(pool)).collect();
        gone.iter().filter_map(|pool| self.line(pool.line())).for_each(credit::withdraw);
        for limit in &roster.limits {
            if self.pools.iter().all(|pool| pool.line() != limit.line) {
                let pool = PoolState::new(Some(limit.clone()));
                self.line(limit.line)
                    .inspect(|line| credit::set_numa_nodes(line, pool.numa_nodes()));
                self.pools.push(pool);
            }
        }
        self.evictor.withdraw_the_unjustified(&roster);
        self.back_off.forget_members();
        self.roster = roster;
    }

    /// Guards every pool once, and returns the report. `alarm` is when the probe asked for this
    /// pass, if it did.
    pub fn pass(&mut self, alarm: Option<Moment>) -> Report {
        let (now, stops_made) = (sys::now(), self.stops_made());
        self.holds.refresh();
        for hold in self.holds.take_unreported() {
            let overrun = self.line(NODE_LINE).map_or(0, |line| line.overrun.load(Relaxed));
            self.finish_last_resort(CgroupId(hold.workload), Bytes(overrun));
        }
        let uncounted = self.line(NODE_LINE).map_or(0, |line| line.uncounted.load(Relaxed));
        self.uncounted_charges.note(uncounted, now);
        self.evictor.end_waits(None);
        // Victims are read before the node. Memory that they free in between then counts twice,
        // which delays an eviction by one pass. The other order would cause a needless eviction.
        let departures = self.evictor.follow(self.settings.return_deadline.0, now);
        for Departure { member, .. } in &departures {
            self.usage_cache.note_departure(member.workload.id);
            self.sensor.note_departure(now);
        }
        self.keep_jobs_waiting(&departures, now);
        let spent: [_; MAX_LINES as usize] = std::array::from_fn(|index| {
            self.line(index as u32).map(|line| Spent::before_measuring(line, now))
        });
        let reading = self.read_node(false);
        let failed_at = self.line(NODE_LINE).map_or(0, |it| it.reclaim_failed_at.load(Relaxed));
        // NUMA nodes that are at their reserve explain a reclaim failure, and their own pool deals with it.
        let is_confined =
            self.pools.iter().any(|it| it.kind() == PoolKind::Numa && it.dropping_off);
        let is_failing = |it: Reading| self.reclaim.is_failing(&it.host, Moment(failed_at), now);
        let reclaim_fails = reading.is_some_and(is_failing) && !is_confined;
        let parking_line = self.line_for_parking();
        self.parking.take_reclaimers_result(now);
        self.end_stale_waits(parking_line.is_some(), now);
        let mut round = Round {
            parking_line,
            now,
            alarm,
            reading,
            departures,
            has_left_memory: std::mem::take(&mut self.back_off.has_left_memory),
            reclaim_fails,
        };

        let mut report = Report::default();
        let mut pools = std::mem::take(&mut self.pools);
        for pool in &mut pools {
            self.freeze_what_is_asked();
            match self.guard_pool(pool, spent[pool.line() as usize], &mut round) {
                Some(status) => report.pools.push(status),
                None => {
                    (pool.credit, pool.headroom) = (None, None);
                    self.line(pool.line()).into_iter().for_each(credit::withdraw);
                    report.unreadable_pools.push(pool.name.clone());
                }
            }
        }
        self.pools = pools;
        self.evictor.exempt_the_dying();
        self.release_due_holds(stops_made);
        let node = round.reading.map(|reading| reading.node);
        if let Some(NodeMemory { pinned, free, total, .. }) = node {
            self.keep_memory_free(free, self.settings.node_reserve(total), now);
            let charged = Bytes(spent[NODE_LINE as usize].unwrap_or_default().holdable);
            if surge::step(&mut self.surge, surge::Reading { charged, pinned, free }, now) {
                self.link.emit(Event::Surge);
            }
            (report.free, report.pinned) = (free, pinned);
        }
        self.idle_skip = node.zip(spent[NODE_LINE as usize]).and_then(|(node, spent)| {
            let is_covered =
                matches!(&report.pools[..], [only] if node.unused > only.pool.reserve_bytes + Bytes(WAKE_GAP));
            IdlePassSkip::of(now, spent.all, self.credit(), is_covered).filter(|_| !self.guards_commit())
        });

        report.held_processes = self.holds.count().max(self.freezer.held_processes());
        report.holds_total = self.holds.total() + self.freezer.holds_total();
        (report.backing_off, report.parked) = (self.back_off.waiting(), self.parked_jobs(now));
        report.reclaimed_cache_bytes = self.parking.reclaimed_cache;
        let ledger = &self.evictor.ledger;
        report.victims = ledger.victims();
        (report.refused, report.stuck_victims) = (ledger.refused(), ledger.stuck());
        (report.history, report.budget) = (ledger.history.clone(), ledger.budget().clone());
        report
    }

    fn read_node(&mut self, must_be_exact: bool) -> Option<Reading> {
        let is_calm = !must_be_exact && self.credit() >= FAR;
        let host =
            if is_calm { self.sensor.read_calmly() } else { self.sensor.read(must_be_exact) }?;
        let node = self.roster.scope.as_ref().map_or(Some(host.node), |it| it.memory(host.node))?;
        let (available, reserve) = (node.available, self.settings.node_reserve(node.total));
        self.evictor.node = NodeState { shared: host.info.shared, available, reserve };
        let root = self.roster.root.as_ref();
        let protected = root.map(|root| self.protected.refresh(root, must_be_exact));
        Some(Reading { host, node, protected: protected.unwrap_or_default() })
    }

    /// Returns the smallest credit of any pool.
    pub fn credit(&self) -> Bytes {
        self.pools.iter().filter_map(|pool| pool.credit).min().unwrap_or_default().surplus()
    }

    /// Whether the commit limit is among the guarded pools. The probe cannot watch that pool, since
    /// one system call can commit any amount without a charge.
    pub fn guards_commit(&self) -> bool {
        self.pools.iter().any(|pool| pool.kind() == PoolKind::Commit)
    }

    /// Whether a pass can be skipped, because it would find nothing changed since the last one.
    pub fn may_skip_pass(&self) -> bool {
        let known = self.idle_skip.as_ref().zip(self.line(NODE_LINE));
        known.is_some_and(|(still, line)| still.lasts(line.spent.load(Relaxed), sys::now()))
            && self.holds.count() == 0
            && self.freezer.is_idle()
            && self.parking.is_idle()
            && self.evictor.ledger.victims().is_empty()
    }

    /// Runs the rules for one pool, acts, and grants its credit. Returns `None` if the pool cannot be read.
    fn guard_pool(
        &mut self,
        pool_state: &mut PoolState,
        spent: Option<Spent>,
        round: &mut Round,
    ) -> Option<PoolStatus> {
        let (kind, path, line) =
            (pool_state.kind(), pool_state.path().to_owned(), pool_state.line());
        let mut measurement =
            pool_state.measure(round.reading.as_ref(), &mut self.sensor, &self.settings)?;
        let can_hold = self.kernel.as_ref().is_some_and(|kernel| kernel.can_hold);
        let can_freeze = can_hold && kind != PoolKind::Commit && self.roster.can_freeze();
        let lead =
            if can_freeze { self.machine.lead(measurement.pool.total_bytes) } else { Bytes::ZERO };
        let mut alerts = Alerts {
            lead,
            is_holding: self.is_holding_a_grower_at(line),
            reclaim_fails: round.reclaim_fails && self.is_whole_host(kind),
            tolerance: Bytes::ZERO,
        };
        let pending = self.evictor.pending_within(&path, line);
        if pool_state.memory.is_near_line(&measurement.pool, pending, alerts)
            && round.reading.is_some_and(|it| !it.host.is_exact)
        {
            round.reading = self.read_node(true);
            measurement =
                pool_state.measure(round.reading.as_ref(), &mut self.sensor, &self.settings)?;
        }
        let crowded = self.discount_offline_cache(pool_state, &mut measurement, alerts);
        let (pool, mut offline) = (measurement.pool.clone(), None);
        // Memory that is on its way back from a victim needs no job to wait for it.
        if round.parking_line == Some(line) {
            let expected =
                Pool { available_bytes: pool.available_bytes + pending.returning, ..pool.clone() };
            (alerts.tolerance, offline) =
                self.park(pool_state, &expected, alerts.is_holding, round.now);
            if alerts.is_holding && !self.parking.is_idle() {
                alerts.is_holding = self.is_holding_a_grower_at(line);
            }
        }
        (pool_state.advance, pool_state.headroom) = (alerts.advance(), Some(pool.headroom()));

        // A platform's working set jumps as cache becomes active, and the committed total jumps
        // with each mapping, so their growth rates predict nothing.
        let unholdable = match kind {
            PoolKind::Threshold | PoolKind::Commit => Some(Percent(0.0)),
            _ => spent.filter(|_| can_hold).map(|spent| pool_state.spending.unholdable(spent)),
        };
        let overrun = self.machine.overrun(pool.total_bytes, pool.reserve_bytes);
        let overrunning = self.holds.overrunning(line, overrun.times(0.25));
        let overrunning: Vec<_> =
            overrunning.filter(|id| !self.evictor.ledger.was_killed(*id)).collect();
        let has_left_memory =
            |it: &Departure| it.has_left_memory && it.member.cgroup.path().starts_with(&path);
        let pass = Pass {
            at: round.now,
            kind,
            pool: pool.clone(),
            pending,
            brake: unholdable.map_or(Brake::None, |unholdable| Brake::Hold { unholdable }),
            overrun_limit: (!overrunning.is_empty()).then_some(overrun),
            stranded: round.has_left_memory || round.departures.iter().any(has_left_memory),
            alerts,
            state: pool_state.memory.clone(),
            candidates: None,
            evidence: Default::default(),
            decisions: Vec::new(),
        };
        let shortage =
            Shortage { pool_state, measurement: &measurement, round, overrunning: &overrunning };
        let (state, outcome, measured) = self.run_memory_rule(&shortage, pass, offline);
        pool_state.memory = state;
        let is_ram = !matches!(kind, PoolKind::Numa | PoolKind::Commit);
        for eviction in outcome.evictions {
            let (id, relief) = (eviction.victim.workload.id, eviction.victim.relief());
            let member = measured.iter().map(|it| &it.member).find(|it| it.workload.id == id);
            let Some(member) = member else { continue };
            self.evictor.evict(eviction, member, round.alarm);
            if let Some(relief) = relief.filter(|_| !is_ram) {
                self.evictor.ledger.note_pool_relief(id, line, relief);
            }
        }
        let is_asking = self.evictor.is_awaiting_platform_within(&path);
        // Stop waiting for the platform before the probe would kill as a last resort.
        let is_out_of_hand =
            !overrunning.is_empty() && pool.headroom().deficit() >= overrun.times(0.5);
        if pool_state.memory.has_waited_enough(&self.settings, &pool, is_asking) || is_out_of_hand {
            self.evictor.end_waits(Some(&path));
        }
        if let Some(case) = outcome.report {
            self.link.emit(Event::NoRelief(Box::new(case)));
        }
        pool_state.credit = Some(outcome.credit);
        match self.line(line).zip(spent) {
            Some((line, spent)) if self.settings.mode != Mode::Off => {
                let (credit, pinned) = (outcome.credit, measurement.pinned);
                let machine = self.machine;
                credit::grant(line, spent, Grant { credit, pinned, alerts, overrun, machine });
            }
            line => line.into_iter().for_each(|(line, _)| credit::withdraw(line)),
        }

        let outlook = self.look_ahead(pool_state, &pool, alerts, round.now);
        let is_threshold = !matches!(kind, PoolKind::Node | PoolKind::Limit);
        let status =
            PoolStatus { pool, outlook, unrelieved: outcome.unrelieved, is_threshold, crowded };
        if pool_state.dropping_off != status.outlook.drop_off.is_some() {
            pool_state.dropping_off ^= true;
            self.link.emit(Event::DropOff(Box::new(status.clone())));
        }
        Some(status)
    }

    fn is_whole_host(&self, kind: PoolKind) -> bool {
        kind == PoolKind::Node && self.roster.scope.is_none()
    }

    /// Counts offline work's active page cache as available in a platform's threshold pool. An
    /// eviction would not give that cache back, so the cache rule deals with it instead. Returns
    /// the pool as it was measured, if it had reached its reserve with that cache counted as used.
    fn discount_offline_cache(
        &self,
        pool_state: &mut PoolState,
        Measurement { pool, .. }: &mut Measurement,
        alerts: Alerts,
    ) -> Option<Pool> {
        let is_crowded = pool_state.kind() == PoolKind::Threshold
            && pool.headroom() - alerts.lead <= Headroom::ZERO;
        if !std::mem::replace(&mut pool_state.crowded, is_crowded) && is_crowded {
            self.link.emit(Event::Surge);
        }
        let crowded = is_crowded.then(|| pool.clone())?;
        let cache = self.roster.offline().filter_map(|member| member.cgroup.active_files());
        pool.available_bytes = pool.available_bytes + cache.sum();
        Some(crowded)
    }

    /// Runs the DropOff rule for a pool. Only the node and cgroup limits show how much room there
    /// is for more work, so any other pool is in a DropOff only when it reaches its reserve.
    fn look_ahead(
        &self,
        pool_state: &mut PoolState,
        pool: &Pool,
        alerts: Alerts,
        now: Moment,
    ) -> drop_off::Outlook {
        let at_line = Pool { reserve_bytes: pool.reserve_bytes + alerts.advance(), ..pool.clone() };
        let outlook =
            drop_off::step(&mut pool_state.drop_off, &self.settings.drop_off, &at_line, now);
        let counts = |cause: &drop_off::Cause| {
            matches!(pool_state.kind(), PoolKind::Node | PoolKind::Limit)
                || *cause == drop_off::Cause::Reserve
        };
        let drop_off = outlook.drop_off.filter(counts).filter(|_| self.settings.mode != Mode::Off);
        drop_off::Outlook { drop_off, ..outlook }
    }

    /// Evicts the rest of a workload in which the probe has killed one process, since a workload is
    /// killed as a unit.
    pub fn finish_last_resort(&mut self, id: CgroupId, deficit: Bytes) {
        let member = match self.roster.member(id) {
            Some(_) => self.roster.find_offline(id),
            None => self.roster.new_offline(|cgroup| cgroup.id() == id).pop(),
        };
        let victim = match &member {
            Some(Member { workload, cgroup, .. }) => Candidate {
                usage: cgroup.usage(),
                growing: true,
                ..Candidate::unmeasured(workload.clone())
            },
            None => Candidate::unmeasured(Workload {
                id,
                name: format!("cgroup {}", id.0).into(),
                offline: Some(Arc::default()),
            }),
        };
        let case = Case {
            figures: Figures { needed_bytes: Some(deficit), ..Figures::default() },
            candidates: victims::explain(std::slice::from_ref(&victim), &self.protect, &[&victim]),
        };
        let eviction = Eviction {
            victim,
            rule: Rule::LastResort,
            mode: Mode::Enforce,
            grace: Duration::ZERO,
            case: Arc::new(case),
        };
        match member {
            Some(member) => self.evictor.evict(eviction, &member, None),
            None => self.evictor.report_vanished(eviction),
        }
    }

    pub fn line(&self, index: u32) -> Option<&Line> {
        self.kernel.as_ref()?.lines.all().get(index as usize)
    }
}
