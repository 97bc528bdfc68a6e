//! The audit log: every action, with its grounds.

pub(crate) mod grounds;
mod records;

use std::fmt::{self, Display};
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::{SystemTime, UNIX_EPOCH};

use clap::ValueEnum;
use levee_policies::decision::{Considered, Figures};
use levee_policies::units::Name;
use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize, ValueEnum)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Evict,
    ExtremeKill,
    Hold,
    Stuck,
    NoRelief,
    DropOff,
    DropOffEnded,
    KernelOom,
    Taint,
    Untaint,
    Undo,
    /// The end of a graceful eviction that the victim did not heed in time.
    Kill,
    OverBudget,
    /// The victim's platform did not let it go.
    Refused,
    /// It had to go nonetheless.
    Override,
    /// Its platform could not be told in time that an eviction was no fault of the job.
    Blamed,
    Throttle,
    Unthrottle,
    Capacity,
    StopCommand,
    Pause,
    Resume,
    Reload,
    /// A process that had stopped itself because of a hold was resumed.
    Repair,
    /// A job that keeps causing a shortage is kept frozen for a while.
    BackOff,
    /// Some of a victim's memory did not come back.
    LeftBehind,
    /// A limit could not be set, or has no effect.
    NotThrottled,
}

impl Action {
    /// Whether it is worth a recording.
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
        use Action::{Capacity, DropOff, DropOffEnded, Hold, Resume, Untaint, Unthrottle};
        matches!(self, Hold | DropOff | DropOffEnded | Untaint | Unthrottle | Capacity | Resume)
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
    /// RFC 3339.
    pub time: String,
    pub action: Action,
    /// Decided, but by a dry run or an observing rule, so nothing was done.
    pub dry_run: bool,
    /// It may have ended protected work.
    pub risky: bool,
    pub rule: Option<String>,
    pub workload: Option<Name>,
    pub job: Option<Name>,
    pub summary: String,
    /// From the probe's wake-up to the kill.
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

    /// Says so if the action failed.
    pub fn with_failure(mut self, failure: Option<std::io::Error>) -> Self {
        if let Some(error) = failure {
            self.summary = format!("FAILED ({error}): {}", self.summary);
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
        for one @ Considered { name, priority, verdict, .. } in &self.candidates {
            writeln!(f, "    - {name}: priority {priority}, {}: {verdict}", grounds::part(one))?;
        }
        Ok(())
    }
}
