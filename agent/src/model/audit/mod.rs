//! The audit log: every action, with its grounds.

pub(crate) mod grounds;
mod parking;
mod records;

use std::fmt::{self, Display};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use clap::ValueEnum;
use levee_policies::decision::{Considered, Figures, Grower};
use levee_policies::units::Name;
use serde::{Deserialize, Serialize};

/// The summary of an action that failed begins with this.
const FAILED: &str = "FAILED";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    /// An offline workload was evicted.
    Evict,
    /// A workload, perhaps a protected one, was killed because nothing gentler would help.
    ExtremeKill,
    /// A workload was stopped briefly at the memory reserve, and then resumed.
    Hold,
    /// A killed workload still has processes.
    Stuck,
    /// A shortage goes on, and evicting would not end it.
    NoRelief,
    /// Memory has become short, so the node offers less to batch work.
    DropOff,
    /// Memory is no longer short.
    DropOffEnded,
    /// The kernel's OOM killer killed a process.
    KernelOom,
    /// A taint was set, which keeps new offline work away.
    Taint,
    /// A taint was cleared.
    Untaint,
    /// Holds and throttles that an earlier agent had left were undone.
    Undo,
    /// A workload that had been asked to leave was killed.
    Kill,
    /// An eviction was skipped because the eviction budget was used up.
    OverBudget,
    /// Kubernetes or YARN refused an eviction.
    Refused,
    /// A workload was removed in a memory emergency, although its platform had refused.
    Override,
    /// The platform could not be told in time that an eviction was no fault of the job.
    Blamed,
    /// A workload's CPU, disk IO or page cache was limited, or the CPUs or network of all offline work.
    Throttle,
    /// A limit was lifted.
    Unthrottle,
    /// The CPU or memory that the node offers to batch work has changed.
    Capacity,
    /// The operator's stop command was started after a drain, or has finished.
    StopCommand,
    /// An operator paused Levee.
    Pause,
    /// An operator ended the pause.
    Resume,
    /// The configuration was read again.
    Reload,
    /// A process that had stopped itself because of a hold was resumed.
    Repair,
    /// A job that keeps causing a shortage is kept frozen for a while.
    BackOff,
    /// Some of a victim's memory did not come back.
    LeftBehind,
    /// A limit could not be set, or has no effect.
    NotThrottled,
    /// A job was frozen until there is room for it.
    Park,
    /// A parked job was resumed.
    Unpark,
    /// Some of offline work's page cache was reclaimed, to keep memory free.
    ReclaimCache,
}

impl Action {
    /// Whether the action begins a recording.
    pub fn is_incident(self) -> bool {
        use Action::{
            Evict, ExtremeKill, KernelOom, NoRelief, NotThrottled, OverBudget, Refused, Stuck,
            Throttle,
        };
        matches!(
            self,
            Evict
                | ExtremeKill
                | KernelOom
                | NoRelief
                | NotThrottled
                | OverBudget
                | Refused
                | Stuck
                | Throttle
        )
    }

    /// Whether it is logged as information, and not as a warning.
    pub fn is_routine(self) -> bool {
        use Action::{
            Capacity, DropOff, DropOffEnded, Hold, Park, ReclaimCache, Resume, Unpark, Untaint,
            Unthrottle,
        };
        matches!(self, Hold | Park | Unpark | ReclaimCache | DropOff | DropOffEnded)
            || matches!(self, Untaint | Unthrottle | Capacity | Resume)
    }

    /// Whether the action begins the end of a workload.
    pub fn is_eviction(self) -> bool {
        matches!(self, Self::Evict | Self::ExtremeKill)
    }
}

impl Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Record {
    pub id: String,
    /// When it happened, in RFC 3339.
    pub time: String,
    pub action: Action,
    /// The action was decided in a dry run or by an observing rule, so nothing was done.
    pub dry_run: bool,
    /// The action may have killed protected work.
    pub risky: bool,
    pub rule: Option<String>,
    pub workload: Option<Name>,
    pub job: Option<Name>,
    pub summary: String,
    /// The time from the probe's alarm to the kill.
    pub reaction_seconds: Option<f64>,
    pub figures: Figures,
    pub candidates: Vec<Considered>,
}

impl Record {
    pub fn new(action: Action, summary: String) -> Self {
        let now = SystemTime::now();
        Self {
            id: next_id(now),
            time: humantime::format_rfc3339_millis(now).to_string(),
            action,
            dry_run: false,
            risky: false,
            rule: None,
            workload: None,
            job: None,
            summary,
            reaction_seconds: None,
            figures: Figures::default(),
            candidates: Vec::new(),
        }
    }

    /// Puts the workload whose growth led to the action at the start of the summary.
    pub(crate) fn lead_with(&mut self, grower: Grower) {
        let (name, time) = (&grower.name, grounds::duration(grower.within_seconds));
        self.summary = format!(
            "{name} grew by {} within {time}, so Levee {}",
            grower.grown_bytes, self.summary
        );
        self.figures.grower = Some(grower);
    }

    /// Returns what to tell the job's owner, if this is the record of an eviction that took place.
    pub(crate) fn notice_to_owner(&self) -> Option<Name> {
        let Self { id, summary, .. } = self;
        let took_place = self.action.is_eviction() && !self.dry_run && !summary.starts_with(FAILED);
        let text =
            || format!("Levee ended this job: {summary}. For more, run `levee explain {id}`");
        took_place.then(|| text().into())
    }

    /// Says so if the action failed.
    pub fn with_failure(mut self, failure: Option<std::io::Error>) -> Self {
        if let Some(error) = failure {
            self.summary = format!("{FAILED} ({error}): {}", self.summary);
        }
        self
    }
}

/// What a dead agent had left in force.
#[derive(Clone, Copy, Default, PartialEq)]
pub struct Undone {
    pub processes: usize,
    pub throttles: usize,
}

/// The time in microseconds, made to rise even when the clock does not.
fn next_id(now: SystemTime) -> String {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_max(now.duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as u64, Relaxed);
    format!("{:x}", LAST.fetch_add(1, Relaxed))
}

impl Display for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pretend = if self.dry_run { " (dry run)" } else { "" };
        let [time, id, summary] = [&self.time, &self.id, &self.summary].map(|text| Name::new(text));
        writeln!(f, "{time}  {id}  {}{pretend}\n    {summary}", self.action)?;
        if let Some(job) = &self.figures.job {
            writeln!(f, "    The job: {}", grounds::job(job))?;
        }
        for one @ Considered { name, priority, verdict, .. } in &self.candidates {
            writeln!(f, "    - {name}: priority {priority}, {}: {verdict}", grounds::part(one))?;
        }
        Ok(())
    }
}
