//! The control loop: discovery, the slower rules, taints, capacity, the audit log and the servers.

mod capacity;
mod commands;
mod discovery;
mod drain;
mod events;
mod evictions;
mod orders;
mod report;
mod rest;
mod start;
mod store;
mod supervisor;
mod taints;
mod throttles;
mod tick;

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::{growth, scratch, silence};
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tracing::info;

use self::capacity::Offer;
use self::discovery::Discovery;
use self::drain::Drain;
use self::events::{Noted, Tally};
use self::evictions::Evictions;
use self::rest::Rest;
use self::store::Store;
use self::taints::Taints;
use self::throttles::Throttles;
use crate::audit::Record;
use crate::config::{Config, Origin};
use crate::flight::Flight;
use crate::judge::Judge;
use crate::oom_priority::OomPriority;
use crate::platform::News;
use crate::probes::{KernelLog, Probes};
use crate::reflex::{Event, Reflex, Report};
use crate::roster::Member;
use crate::sense::inspector::{self, Inspector};
use crate::sense::machine::Attributes;
use crate::sense::oom::OomCounters;
use crate::sense::scratch::{Reading, Scanner};
use crate::sense::snapshot::Sampler;
use crate::sense::speed::Speed;
use crate::serve::Order;
use crate::serve::socket::Command;
use crate::status::Status;
use crate::sys;
use crate::throttler::Throttler;

pub use start::{run, vet};

const TICK: Duration = Duration::from_secs(1);
const SURGE_TICK: Duration = Duration::from_millis(150);
/// A storm of new cgroups gets at most one part in this many of the loop's time.
const SCAN_DUTY: u32 = 5;
const MAX_RECENT: usize = 20;

/// Where the configuration comes from.
pub struct Source {
    /// Called at each reload.
    pub read: Box<dyn Fn() -> Result<(Config, Origin)>>,
    /// Told when the file has changed.
    pub changed: Arc<Notify>,
}

struct Control {
    source: Source,
    origin: Origin,
    /// As it was read, and as a dry run or a pause leaves it.
    configured: Config,
    config: Config,
    reload_error: Option<String>,
    /// Why some of what an earlier agent had in force could not be undone.
    leftovers: Option<String>,
    paused_by_platform: bool,
    attributes: Attributes,

    probes: Probes,
    discovery: Discovery,
    sampler: Sampler,
    scanner: Scanner,
    inspector: Inspector,
    growth: growth::History,
    silence: silence::State,
    speed: Speed,
    oom_counters: OomCounters,
    snapshot: Arc<Snapshot>,
    disks: Reading,
    report: Report,
    silent_ticks: u32,
    /// The next tick should come early.
    surged: bool,
    rest: Rest,

    scratch: scratch::State,
    rules: Judge,
    offer: Offer,
    taints: Taints,
    drain: Drain,

    reflex: Reflex,
    throttler: Throttler,
    throttles: Throttles,
    oom_priority: OomPriority,
    evictions: Evictions,
    tally: Tally,
    store: Store,
    flight: Flight,
    /// The newest last.
    recent: VecDeque<Arc<Record>>,
}

impl Control {
    /// Runs until a signal asks the agent to stop, or the reflex fails.
    async fn serve(
        &mut self,
        status: &watch::Sender<Arc<Status>>,
        mut orders: mpsc::Receiver<Order>,
        (mut news, changed): (mpsc::UnboundedReceiver<News>, Arc<Notify>),
        mut hangup: Signal,
    ) -> Result<()> {
        let events = sys::watch(&self.reflex.link.to_control)?;
        let cgroups = sys::watch(&*self.discovery.changes)?;
        if let Some(log) = self.probes.log.take() {
            tokio::spawn(relay_kernel_log(sys::watch(&log)?, log));
        }
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut next_scan, edited) = (Instant::now(), self.source.changed.clone());
        let (finished, mut obeyed) = mpsc::unbounded_channel();

        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    let began = Instant::now();
                    if !self.tick(false)? {
                        continue;
                    }
                    // Ticks that ran end to end would leave the servers and platforms no time.
                    if began.elapsed() > TICK / 2 {
                        ticks.reset_after(began.elapsed());
                    }
                }
                ready = events.readable() => {
                    ready?.clear_ready();
                    let _ = self.reflex.link.to_control.read();
                    self.take_events();
                }
                ready = async { sleep_until(next_scan).await; cgroups.readable().await } => {
                    ready?.clear_ready();
                    if self.discovery.has_births() {
                        next_scan = self.timed_scan();
                    }
                    self.stir();
                    continue;
                }
                _ = async { sleep_until(next_scan).await; changed.notified().await } => {
                    next_scan = self.timed_scan();
                    self.heed_platforms();
                }
                Some(news) = news.recv() => match news {
                    News::Answer { workload, refusal } => self.hear(workload, refusal),
                    News::Record(record) => self.store.audit(*record),
                },
                _ = self.throttler.next_report(), if self.throttles.awaits_report() => self.read_throttlers_report(),
                _ = edited.notified() => self.reload(),
                Some(order) = orders.recv() => match order.command {
                    Command::Status => {
                        // This thread runs the reader too, once the status below has been sent.
                        let _ = order.done.send(());
                        if self.rest.skipped == 0 {
                            continue;
                        }
                        self.tick(true)?;
                        ticks.reset();
                    }
                    _ => self.obey(order, &finished),
                },
                // This thread runs the reader too, once the status below has been sent.
                Some(done) = obeyed.recv() => drop(done.send(())),
                _ = hangup.recv() => self.reload(),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
            // Two ticks close together measure the surge alone.
            if std::mem::take(&mut self.surged) {
                if sys::now().since(self.snapshot.at) >= SURGE_TICK {
                    self.tick(true)?;
                }
                ticks.reset_after(SURGE_TICK);
            }
            let records = self.take_records();
            let latest = self.status();
            self.discovery.platforms.publish(&latest, &records);
            status.send_replace(latest);
        }
        info!("stopping");
        Ok(())
    }

    /// Those that are new, which the status and the flight recorder get too.
    fn take_records(&mut self) -> Vec<Record> {
        let records = self.store.recent.take();
        let brief = |it: &Record| Arc::new(Record { candidates: Vec::new(), ..it.clone() });
        self.recent.extend(records.iter().map(brief));
        self.recent.drain(..self.recent.len().saturating_sub(MAX_RECENT));
        self.flight.add_records(&records);
        records
    }

    /// After a change that no replay could follow.
    fn restart_flight(&mut self) {
        self.stir();
        self.take_passes();
        self.flight.restart(
            (&self.origin, &self.config, self.is_paused()),
            &self.rules,
            &self.snapshot,
        );
    }

    fn take_passes(&mut self) {
        while let Some((pass, outcome)) = self.reflex.link.next_pass() {
            self.flight.add_pass(pass, &outcome);
        }
    }

    /// Returns when the next may begin.
    fn timed_scan(&mut self) -> Instant {
        let began = Instant::now();
        self.scan();
        if !self.rules.for_newborns(&self.config).is_empty() {
            self.order_throttles();
        }
        began + began.elapsed() * SCAN_DUTY
    }

    fn scan(&mut self) {
        let marks = self.probes.loaded.as_mut().map(|loaded| &mut loaded.marks);
        self.discovery.numa_bindings = self.inspector.bindings();
        self.discovery.scan(self.store.checkpoint.allowance, marks);
        self.reflex.link.send_roster(self.discovery.roster.clone());
        self.cover_with_oom_priority();
    }

    fn take_events(&mut self) {
        self.take_passes();
        if let Some(report) = self.reflex.link.new_report() {
            let deaths = report.dying != self.report.dying;
            (self.report, self.silent_ticks) = (report, 0);
            if deaths {
                self.order_throttles();
            }
        }
        while let Some(mut event) = self.reflex.link.next_event() {
            self.stir();
            match &mut event {
                Event::Asking(eviction) => self.ask_platform(eviction),
                Event::Evicted { eviction, asked, failure, .. }
                    if eviction.mode == Mode::Enforce =>
                {
                    *failure = self.follow_up(eviction, *asked).err().or(failure.take());
                }
                Event::OomScore(workload) => self.oom_priority.check(vec![*workload]),
                Event::DropOff(_) => self.inspect(),
                Event::Surge => self.surged = self.config.cache.mode != Mode::Off,
                _ => {}
            }
            let roster = &self.discovery.roster;
            if let Some(noted) = self.tally.note(event, roster, self.config.memory.mode) {
                self.file(noted);
            }
        }
    }

    fn file(&mut self, (record, cause): Noted) {
        // What a rule only pretended to do must not lead to a real taint.
        let cause =
            cause.filter(|_| !record.dry_run || self.config.taints.oom.mode != Mode::Enforce);
        self.store.audit(record);
        if cause.is_some() {
            self.taints.step_oom(&self.config.taints, cause, &self.report, &mut self.store);
        }
    }

    /// Has the inspector look at whatever has changed.
    fn inspect(&self) {
        let is_memory_short = self.report.pools.iter().any(|it| it.outlook.drop_off.is_some());
        let (roster, snapshot) = (self.discovery.roster.clone(), self.snapshot.clone());
        self.inspector.request(inspector::Request { roster, snapshot, is_memory_short });
    }

    fn cover_with_oom_priority(&mut self) {
        let (roster, memory) = (&self.discovery.roster, &self.config.memory);
        let is_covered = |member: &&Member| {
            memory.oom_priority
                && member.workload.offline.as_ref().is_some_and(|traits| !traits.never_kill)
                && roster.journalled.contains(&roster.top_of(&member.cgroup))
        };
        self.oom_priority.cover(roster.offline().filter(is_covered));
    }
}

async fn relay_kernel_log(lines: AsyncFd<OwnedFd>, mut log: KernelLog) {
    while let Ok(mut ready) = lines.readable().await {
        ready.clear_ready();
        log.flush();
    }
}
