//! The control loop: a shell around the engine in `levee_policies`.
//!
//! About once a second it measures the node, has the engine decide, and applies the plan. In
//! between it passes on what the reflex, the platforms and the operator have to say.

mod admission;
mod commands;
mod configuration;
mod discovery;
mod events;
mod jobs;
mod limits;
mod records;
mod start;
mod status;
mod supervisor;
mod tally;
mod tick;
mod usage;

use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use levee_policies::engine::Engine;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{Signal, SignalKind, signal};
use tokio::sync::{Notify, mpsc, watch};
use tokio::time::{Instant, MissedTickBehavior, interval, sleep_until};
use tracing::info;

use self::admission::Admission;
use self::configuration::Configuration;
use self::discovery::Discovery;
use self::jobs::JobWatch;
use self::records::Records;
use self::tick::Pace;
use super::reflex::{Reflex, Request};
use crate::act::actuators::Actuators;
use crate::model::command::Command;
use crate::model::status::{Report, Status};
use crate::observe::observer::Observer;
use crate::observe::probes::KernelLog;
use crate::platform::PlatformEvent;
use crate::serve::users::NodeState;
use crate::serve::{CommandRequest, QuestionRequest};
use crate::sys;

pub use configuration::Source;
pub use start::{run, vet};

const TICK: Duration = Duration::from_secs(1);
/// When the page cache begins to fill quickly, the next tick comes this soon.
const SURGE_TICK: Duration = Duration::from_millis(150);
/// Limits scanning to one part in this many of the loop's time, however fast cgroups are created.
const SCAN_DUTY: u32 = 5;
/// The largest block that a tick allocates has about this many bytes for each workload. Such blocks are
/// kept in the heap, since mapping them afresh at each tick would cost a page fault for every page.
const TICK_BYTES_PER_WORKLOAD: usize = 512;

struct Control {
    configuration: Configuration,
    discovery: Discovery,
    observer: Observer,
    engine: Engine,
    jobs: JobWatch,
    admission: Admission,
    actuators: Actuators,
    records: Records,
    reflex: Reflex,
    /// The reflex's report of its latest pass.
    report: Report,
    pace: Pace,
    /// The configuration and the roster, for the server that answers ordinary users.
    node_state: watch::Sender<NodeState>,
}

/// The channels and signals that the loop waits on, besides its timer, the reflex and the cgroups.
struct Inbox {
    commands: mpsc::Receiver<CommandRequest>,
    questions: mpsc::Receiver<QuestionRequest>,
    platform_events: mpsc::UnboundedReceiver<PlatformEvent>,
    /// Notified when a platform or the inspector has learned something that a new survey would show.
    survey_is_stale: Arc<Notify>,
    hangup: Signal,
}

impl Control {
    /// Runs until a signal asks the agent to stop, or the reflex fails.
    async fn serve(&mut self, status: &watch::Sender<Arc<Status>>, inbox: Inbox) -> Result<()> {
        let Inbox { mut commands, mut questions, mut platform_events, survey_is_stale, mut hangup } =
            inbox;
        let reflex_events = sys::watch(&self.reflex.link.to_control)?;
        let cgroups = sys::watch(&*self.discovery.changes)?;
        let long_waits = self.observer.probes.tail_watcher.as_ref().map(sys::watch).transpose()?;
        if let Some(log) = self.observer.probes.log.take() {
            tokio::spawn(relay_kernel_log(sys::watch(&log)?, log));
        }
        let mut terminate = signal(SignalKind::terminate())?;
        let mut interrupt = signal(SignalKind::interrupt())?;
        let mut ticks = interval(TICK);
        ticks.set_missed_tick_behavior(MissedTickBehavior::Delay);
        let (mut next_scan, edited) = (Instant::now(), self.configuration.source.changed.clone());
        let (finish_command, mut finished_commands) = mpsc::unbounded_channel();

        // A command's sender is told before the status at the end of the loop is published. That is
        // safe, because the sender's task runs on this thread, and only once the loop waits again.
        loop {
            tokio::select! {
                _ = ticks.tick() => {
                    let began = Instant::now();
                    if !self.tick(false)? {
                        continue;
                    }
                    // Back-to-back ticks would leave no time for the servers and the platforms.
                    if began.elapsed() > TICK / 2 {
                        ticks.reset_after(began.elapsed());
                    }
                }
                ready = reflex_events.readable() => {
                    ready?.clear_ready();
                    let _ = self.reflex.link.to_control.read();
                    self.take_reflex_events();
                }
                Some(ready) = async { Some(long_waits.as_ref()?.readable().await) } => {
                    ready?.clear_ready();
                    self.answer_long_waits();
                    if self.records.store.unpublished.is_empty() {
                        continue;
                    }
                }
                ready = async { sleep_until(next_scan).await; cgroups.readable().await } => {
                    ready?.clear_ready();
                    if self.discovery.has_new_cgroups() {
                        next_scan = self.timed_scan();
                    }
                    self.pace.mark_active();
                    continue;
                }
                _ = async { sleep_until(next_scan).await; survey_is_stale.notified().await } => {
                    next_scan = self.timed_scan();
                    self.sync_platform_pause();
                    self.pace.mark_active();
                }
                Some(event) = platform_events.recv() => match event {
                    PlatformEvent::Answer { workload, refusal } => {
                        self.reflex.link.request(Request::PlatformReply { workload, refusal });
                    }
                    PlatformEvent::Record(record) => self.records.store.audit(*record),
                },
                _ = self.actuators.throttler.next_report(), if self.actuators.limit_results.is_awaiting() => {
                    self.audit_attempted_throttles();
                }
                _ = edited.notified() => self.reload(),
                Some(request) = commands.recv() => match request.command {
                    Command::Status => {
                        let _ = request.done.send(());
                        if !self.pace.has_skipped_ticks() {
                            continue;
                        }
                        self.tick(true)?;
                        ticks.reset();
                    }
                    _ => self.handle_command(request, &finish_command),
                },
                Some(QuestionRequest { question, reply }) = questions.recv() => {
                    let _ = reply.send(self.reply_to(question));
                    // Waiting jobs ask often, so the status is left to the next tick.
                    if self.records.store.unpublished.is_empty() {
                        continue;
                    }
                }
                Some(done) = finished_commands.recv() => drop(done.send(())),
                _ = hangup.recv() => self.reload(),
                _ = terminate.recv() => break,
                _ = interrupt.recv() => break,
            }
            // One tick now and one soon after show the surge's own rate, not a second's average.
            if std::mem::take(&mut self.pace.is_cache_surging) {
                if sys::now().since(self.observer.snapshot.at) >= SURGE_TICK {
                    self.tick(true)?;
                }
                ticks.reset_after(SURGE_TICK);
            }
            let records = self.records.take_new(&self.configuration.in_effect.notify);
            let latest = self.status();
            self.discovery.platforms.publish(&latest, &records);
            status.send_replace(latest);
        }
        info!("stopping");
        Ok(())
    }

    /// Scans the cgroups, and returns when the next scan may begin.
    fn timed_scan(&mut self) -> Instant {
        let began = Instant::now();
        self.scan();
        if self.engine.limits_newborns(&self.configuration.rules) {
            self.set_limits();
        }
        began + began.elapsed() * SCAN_DUTY
    }

    /// Makes a new roster, and gives it to the probes and the reflex.
    fn scan(&mut self) {
        let marks = self.observer.probes.loaded.as_mut().map(|loaded| &mut loaded.marks);
        self.discovery.numa_bindings = self.observer.inspector.bindings();
        self.discovery.scan(self.records.store.checkpoint.allowance, marks);
        let (config, roster) =
            (self.configuration.in_effect.clone(), self.discovery.roster.clone());
        sys::map_blocks_separately_from(roster.members.len() * TICK_BYTES_PER_WORKLOAD);
        self.reflex.link.send_roster(roster.clone());
        self.node_state.send_replace(NodeState { config, roster });
        self.actuators.set_oom_priority(&self.discovery.roster, &self.configuration.rules);
    }
}

async fn relay_kernel_log(lines: AsyncFd<OwnedFd>, mut log: KernelLog) {
    while let Ok(mut ready) = lines.readable().await {
        ready.clear_ready();
        log.flush();
    }
}
