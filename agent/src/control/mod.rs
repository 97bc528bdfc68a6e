//! The control loop: discovery, the slow rules, taints, the audit log and the servers.

mod discovery;
mod events;
mod start;
mod store;
mod taints;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, bail};
use levee_common::Loss;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::stall;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};
use tokio::sync::{mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tracing::{info, warn};

use self::discovery::Discovery;
use self::events::{Noted, Recorder};
use self::store::Store;
use self::taints::Taints;
use crate::config::Config;
use crate::probes::{KernelLog, Probe, Probes};
use crate::reflex::{Reflex, Report, Request, Weights};
use crate::sense::{self, oom::OomCounters};
use crate::serve::socket::Reset;
use crate::status::Status;
use crate::sys;

pub use start::run;

const TICK: Duration = Duration::from_secs(1);
/// A storm of new cgroups gets at most one part in this many of the loop's time.
const SCAN_DUTY: u32 = 5;
/// Ticks without a pass of the reflex after which the agent gives up. Counted rather than timed,
/// so that a pause of the whole process is not mistaken for it.
const MAX_SILENT_TICKS: u32 = 15;

struct Control {
    config: Config,
    probes: Probes,
    discovery: Discovery,
    reflex: Reflex,
    store: Store,
    taints: Taints,
    recorder: Recorder,
    stall: stall::State,
    oom_counters: OomCounters,
    snapshot: Arc<Snapshot>,
    report: Report,
    silent_ticks: u32,
}

impl Control {
    /// Runs until a signal asks the agent to stop, or the reflex fails.
    async fn serve(
        &mut self,
        status: &watch::Sender<Arc<Status>>,
        mut resets: mpsc::Receiver<Reset>,
    ) -> Result<()> {
        let events = sys::watch(&self.reflex.link.to_control)?;
        let births = sys::watch(&*self.discovery.births)?;
        if let Some(log) = self.probes.log.take() {
            tokio::spawn(relay_kernel_log(sys::watch(&log)?, log));
        }
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut hangup = signal(SignalKind::hangup())?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let mut next_scan = Instant::now();

        loop {
            tokio::select! {
                _ = ticks.tick() => self.tick()?,
                ready = events.readable() => {
                    ready?.clear_ready();
                    let _ = self.reflex.link.to_control.read();
                    self.take_events();
                }
                ready = async { sleep_until(next_scan).await; births.readable().await } => {
                    ready?.clear_ready();
                    while self.discovery.births.read_events().is_ok() {}
                    let began = Instant::now();
                    self.scan();
                    next_scan = began + began.elapsed() * SCAN_DUTY;
                    continue;
                }
                Some(reset) = resets.recv() => {
                    self.reflex.link.request(Request::ReleaseHolds);
                    if reset.all {
                        self.taints.clear(&self.store);
                    }
                    status.send_replace(self.status());
                    let _ = reset.done.send(());
                }
                _ = hangup.recv() => warn!("SIGHUP is ignored: restart the agent to change its configuration"),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
            status.send_replace(self.status());
        }
        info!("stopping");
        Ok(())
    }

    fn scan(&mut self) {
        self.discovery.scan(self.probes.loaded.as_mut().map(|loaded| &mut loaded.marks));
        self.reflex.link.send_roster(self.discovery.roster.clone());
    }

    fn tick(&mut self) -> Result<()> {
        self.silent_ticks += 1;
        self.recorder.totals.ticks += 1;
        self.take_events();
        if self.silent_ticks > MAX_SILENT_TICKS || self.reflex.has_ended() {
            bail!("the reflex has stopped working, so the node is not protected");
        }
        self.scan();

        let vmstat = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let Discovery { root, roster, .. } = &self.discovery;
        self.snapshot = Arc::new(sense::snapshot::take(roster, &mut self.probes, &vmstat));
        self.reflex.link.send_weights(Weights::of(&self.snapshot));
        let Config { memory, protect, .. } = &self.config;
        if let Some(eviction) = stall::step(&mut self.stall, memory, protect, &self.snapshot) {
            self.reflex.link.request(Request::Evict(Box::new(eviction)));
        }
        if !self.probes.runs(Probe::Oom)
            && let Some(kills) = self.oom_counters.look(&vmstat, root, roster)
        {
            let noted = self.recorder.note_kills(kills);
            self.file(noted);
        }
        self.taints.step(None, &self.report, &self.store);
        Ok(())
    }

    fn take_events(&mut self) {
        if let Some(report) = self.reflex.link.new_report() {
            (self.report, self.silent_ticks) = (report, 0);
        }
        while let Some(event) = self.reflex.link.next_event() {
            if let Some(noted) =
                self.recorder.note(event, &self.discovery.roster, self.config.memory.mode)
            {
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
            self.taints.step(cause, &self.report, &self.store);
        }
    }

    fn status(&self) -> Arc<Status> {
        let mut totals = self.recorder.totals.clone();
        totals.lost.insert("event".into(), self.reflex.link.dropped_events());
        totals.lost.insert("record".into(), self.store.lost());
        for (loss, kind) in Loss::ALL.into_iter().zip(["alarm", "counter", "hold"]) {
            let count = self.probes.loaded.as_ref().and_then(|loaded| loaded.counters.lost(loss));
            totals.lost.extend(count.map(|count| (kind.into(), count)));
        }
        let not_ready = if self.config.memory.mode == Mode::Off {
            Some("memory.mode is \"off\"".to_owned())
        } else {
            self.report.pools.is_empty().then(|| "the node's memory cannot be read".to_owned())
        };
        Arc::new(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            dry_run: self.config.dry_run,
            mode: self.config.memory.mode,
            not_ready,
            warnings: self
                .probes
                .warnings
                .iter()
                .chain(&self.discovery.warnings)
                .cloned()
                .collect(),
            taints: self.taints.active().to_vec(),
            memory: self.report.clone(),
            probes: self.probes.states.clone(),
            totals,
            workloads: self.snapshot.workloads.clone(),
        })
    }
}

async fn relay_kernel_log(lines: AsyncFd<OwnedFd>, mut log: KernelLog) {
    while let Ok(mut ready) = lines.readable().await {
        ready.clear_ready();
        log.flush();
    }
}
