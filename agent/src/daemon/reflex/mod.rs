//! The reflex: the thread that answers a memory shortage within milliseconds.
//!
//! It owns the credit, the holds, the parked jobs, the memory rules and the ledger of evictions. It never logs,
//! waits on a victim, or shares a lock with the control loop.

mod back_off;
mod candidates;
mod choice;
mod credit;
mod evictor;
mod idle_skip;
mod link;
mod parking;
mod pass;
mod pool;
mod reclaim;
mod release;
mod shortlist;
mod supervision;
mod usage_cache;

use std::os::fd::AsFd;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use anyhow::{Context, Result};
use aya::maps::{MapData, RingBuf};
use levee_common::{Alarm, NODE_LINE};
use levee_policies::units::{Bytes, CgroupId, Moment};
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::unistd::{Pid, gettid};

use self::evictor::Evictor;
use self::parking::ParkingState;
use self::pass::{Kernel, MemoryGuard};
use self::pool::PoolState;
use self::reclaim::ReclaimWatch;
use crate::act::freezer::Freezer;
use crate::act::gate::Gate;
use crate::act::holds::Holds;
use crate::act::reclaimer::Reclaimer;
use crate::model::config::Config;
use crate::model::roster::Roster;
use crate::model::status::Probe;
use crate::model::status::{Report, Worst};
use crate::observe::host::{HostSensor, this_machine};
use crate::observe::probes::Probes;
use crate::sys;

pub use link::{Event, Link, Request};
pub use usage_cache::UsageCache;

/// The most memory that the timer assumes can be taken in one second without the probe seeing it.
const FASTEST_GROWTH: Bytes = Bytes::mib(4096);
const LONGEST_SLEEP: Duration = Duration::from_millis(500);
/// The shortest timer interval while the probe runs. The timer then only has to catch memory that
/// is not charged. Without the probe it has to catch everything, and `SHORTEST_POLL` applies.
const SHORTEST_SLEEP: Duration = Duration::from_millis(125);
const SHORTEST_POLL: Duration = Duration::from_millis(10);
/// The timer interval while work is held or a killed victim has yet to exit.
const BUSY_SLEEP: Duration = Duration::from_millis(5);

pub struct Reflex {
    pub link: Arc<Link>,
    /// The kernel's id of the thread.
    pub thread_id: Pid,
    /// Whether the thread had real-time priority when it started.
    pub had_real_time: bool,
    thread: JoinHandle<bool>,
}

impl Reflex {
    /// Starts the thread, and returns once it has made its first grant.
    pub(crate) fn start_with_gate(
        gate: Gate,
        config: &Config,
        probes: &mut Probes,
        can_hold: bool,
        roster: Arc<Roster>,
    ) -> Result<Self> {
        let link = Arc::new(Link::new()?);
        let machine = this_machine();
        let mut evictor = Evictor::new(gate.clone(), link.clone(), machine)?;
        evictor.ledger.set_permits(config.rules().permits(false));
        let bell = link.clone();
        let reclaimer = Reclaimer::start(gate.clone(), move || link::ring(&bell.to_reflex))?;
        let mut guard = MemoryGuard {
            parking: ParkingState::new(reclaimer),
            settings: config.memory.clone(),
            protect: config.protect.clone(),
            link: link.clone(),
            machine,
            sensor: HostSensor::open()?.in_background_if_slow()?,
            protected: Default::default(),
            kernel: None,
            holds: Holds::default(),
            freezer: Freezer::new(gate.clone(), None),
            back_off: Default::default(),
            evictor,
            shared_memories: Default::default(),
            reclaim: ReclaimWatch::open()?,
            roster: Arc::default(),
            usage_cache: UsageCache::default(),
            uncounted_charges: Default::default(),
            surge: Default::default(),
            pools: vec![PoolState::new(None)],
            idle_skip: None,
        };
        let maps = probes.reflex_maps.take().zip(probes.allocators.take());
        let alarms = maps.map(|(maps, allocators)| {
            let kernel =
                Kernel { lines: maps.lines, counters: maps.counters, allocators, can_hold };
            guard.kernel = probes.runs(Probe::Memory).then_some(kernel);
            guard.holds = Holds::new(maps.holds, maps.stop_signals);
            guard.freezer = Freezer::new(gate, Some(maps.freeze_requests));
            maps.alarms
        });
        guard.set_roster(roster);

        let (started, has_started) = mpsc::sync_channel(1);
        let run = move || {
            let priority = sys::raise_thread_priority();
            let mut thread = Thread {
                guard,
                alarms,
                wakeups: 0,
                passes: 0,
                latency: 0.0,
                worst: Worst::default(),
            };
            thread.turn(sys::now());
            let _ = started.send((gettid(), priority));
            thread.run()
        };
        let thread = thread::Builder::new().name("reflex".into()).spawn(run)?;
        let (thread_id, priority) = has_started.recv().context("the reflex failed at once")?;
        let had_real_time = sys::is_real_time(thread_id);
        let weakness = match priority {
            Err(error) => Some(format!(
                "the reflex runs at ordinary priority, for want of CAP_SYS_NICE: {error}"
            )),
            Ok(()) => (!had_real_time).then(|| {
                "the reflex runs at nice -20, since its cgroup is allowed no real-time priority"
                    .into()
            }),
        };
        weakness.iter().for_each(|warning| tracing::warn!("{warning}"));
        probes.warnings.extend(weakness);
        Ok(Self { link, thread_id, had_real_time, thread })
    }

    pub fn has_ended(&self) -> bool {
        self.thread.is_finished()
    }

    /// Stops the thread, which disarms the lines and resumes held work. Returns true only if all of
    /// that is known to have been done.
    pub fn stop(self, patience: Duration) -> bool {
        self.link.stop.store(true, Relaxed);
        link::ring(&self.link.to_reflex);
        let asked = sys::now();
        while !self.thread.is_finished() && sys::now().since(asked) < patience {
            thread::sleep(BUSY_SLEEP);
        }
        self.thread.is_finished() && self.thread.join().unwrap_or(false)
    }
}

struct Thread {
    guard: MemoryGuard,
    alarms: Option<RingBuf<MapData>>,
    wakeups: u64,
    passes: u64,
    /// The sum of the latencies of all passes, in seconds.
    latency: f64,
    worst: Worst,
}

impl Thread {
    fn run(mut self) -> bool {
        while !self.guard.link.stop.load(Relaxed) {
            let (due, was_called) = self.wait();
            if was_called || !self.guard.may_skip_pass() {
                self.turn(due);
            } else {
                self.guard.surge.skip_to(sys::now());
            }
        }
        self.disarm()
    }

    /// Handles the pending alarms and requests, runs a pass, and reports it. `due` is when the
    /// timer would have started the pass.
    fn turn(&mut self, due: Moment) {
        let (link, began) = (self.guard.link.clone(), sys::now());
        if let Some(roster) = link.roster.pop() {
            self.guard.set_roster(roster);
        }
        // Freeze before doing anything slow, since a growing workload keeps running until then.
        self.guard.freeze_what_is_asked();
        if let Some(found) = link.shared_memories.pop() {
            self.guard.shared_memories = found;
        }
        if let Some(usage_cache) = link.usage_cache.pop() {
            self.guard.usage_cache.replace_with(usage_cache);
        }
        if let Some(grants) = link.grants.pop() {
            self.guard.parking.grants = grants;
        }
        let alarm = self.take_alarms();
        while let Some(request) = link.requests.pop() {
            self.serve(request);
        }
        let report = self.guard.pass(alarm);
        let (called, done) = (alarm.unwrap_or(began).min(began).min(due), sys::now());
        let Worst { latency_seconds, pass_seconds } = &mut self.worst;
        *latency_seconds = latency_seconds.max(done.since(called).as_secs_f64());
        *pass_seconds = pass_seconds.max(done.since(began).as_secs_f64());
        self.passes += 1;
        self.latency += done.since(called).as_secs_f64();
        link.report.force_push(Report {
            wakeups_total: self.wakeups,
            passes_total: self.passes,
            latency_seconds_total: self.latency,
            worst: self.worst,
            ..report
        });
        if link.has_events() {
            link::ring(&link.to_control);
        }
    }

    /// Handles the probes' pending alarms, and returns the time of the earliest wake-up among them.
    fn take_alarms(&mut self) -> Option<Moment> {
        let mut earliest = None;
        while let Some(alarm) = self.alarms.as_mut()?.next().and_then(|it| sys::alarm_from(&it)) {
            match alarm.kind {
                Alarm::WAKE => {
                    self.wakeups += 1;
                    earliest.get_or_insert(Moment(alarm.time));
                }
                Alarm::LAST_RESORT => {
                    self.guard.finish_last_resort(CgroupId(alarm.workload), Bytes(alarm.detail))
                }
                Alarm::OOM_SCORE => self.guard.link.emit(Event::OomScore(CgroupId(alarm.workload))),
                _ => self.guard.link.emit(Event::KernelOom(alarm)),
            }
        }
        earliest
    }

    fn serve(&mut self, request: Request) {
        let MemoryGuard { roster, evictor, settings, protect, .. } = &mut self.guard;
        match request {
            Request::Evict(evictions) => {
                for eviction in evictions {
                    if let Some(member) = roster.member(eviction.victim.workload.id) {
                        evictor.evict(eviction, member, None);
                    }
                }
            }
            Request::ReleaseHolds => drop(self.guard.release_everything()),
            Request::Configure(config) => (*settings, *protect) = (config.memory, config.protect),
            Request::Permit(permits) => {
                evictor.ledger.set_permits(*permits);
                evictor.withdraw_the_unjustified(roster);
            }
            Request::PlatformReply { workload, refusal } => {
                evictor.on_platform_reply(workload, refusal)
            }
            #[expect(deprecated, reason = "earlier releases offered this request")]
            Request::Answer { workload, refused } => {
                evictor.on_platform_reply(workload, refused.then(String::new))
            }
            #[expect(deprecated, reason = "earlier releases offered this request")]
            Request::Reprieve(ids) => evictor.ledger.reprieve(|id| ids.contains(&id)),
        }
    }

    /// Waits until the next pass is needed. Returns when the timer was due, and whether something else
    /// ended the wait. Meanwhile it checks the jobs that are backing off, which costs far less than a pass.
    fn wait(&mut self) -> (Moment, bool) {
        let due = Moment(sys::now().0 + self.sleep().as_nanos() as u64);
        while let Some(look) = self.guard.back_off.next_look().filter(|look| *look < due) {
            if self.is_woken_before(look) || self.guard.keep_jobs_waiting(&[], sys::now()) {
                return (due, true);
            }
        }
        (due, self.is_woken_before(due))
    }

    /// Waits until `deadline` for an alarm or a message, and returns whether the wait ended early.
    fn is_woken_before(&self, deadline: Moment) -> bool {
        let bell = &self.guard.link.to_reflex;
        let sources = [Some(bell.as_fd()), self.alarms.as_ref().map(AsFd::as_fd)];
        let mut sources: Vec<_> =
            sources.into_iter().flatten().map(|it| PollFd::new(it, PollFlags::POLLIN)).collect();
        let milliseconds = deadline.since(sys::now()).as_micros().div_ceil(1000);
        // An interruption only brings the next pass forward.
        let timeout = PollTimeout::try_from(milliseconds).unwrap_or(PollTimeout::ZERO);
        let was_called = poll(&mut sources, timeout) != Ok(0);
        if was_called {
            let _ = bell.read();
        }
        was_called
    }

    /// Returns the time until the next timer pass. It shrinks with the headroom, since some memory
    /// is taken without a charge.
    fn sleep(&self) -> Duration {
        let guard = &self.guard;
        if guard.held().next().is_some() || guard.evictor.ledger.pending(|_| true).dying > 0 {
            return BUSY_SLEEP;
        }
        // A probe can be attached and never run, if the kernel has inlined its function.
        let has_probe_run = guard.line(NODE_LINE).is_some_and(|line| line.spent.load(Relaxed) > 0);
        let shortest = if has_probe_run { SHORTEST_SLEEP } else { SHORTEST_POLL };
        let is_watchful = guard.guards_commit() || !guard.parking.is_idle();
        let longest = if is_watchful { SHORTEST_SLEEP } else { LONGEST_SLEEP };
        Duration::from_secs_f64(guard.credit().0 as f64 / FASTEST_GROWTH.0 as f64)
            .clamp(shortest, longest)
    }

    /// Disarms the lines and releases every hold. Returns whether nothing is held any more.
    fn disarm(mut self) -> bool {
        self.guard.kernel.iter().flat_map(|kernel| kernel.lines.all()).for_each(credit::withdraw);
        (0..50).any(|_| {
            // A probe that had passed its check when the lines were withdrawn can still add a hold,
            // and a wrapper process takes a moment to stop itself.
            thread::sleep(4 * BUSY_SLEEP);
            self.guard.release_everything()
        })
    }
}
