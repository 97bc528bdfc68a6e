//! The history of usage: a log with a line for each period, and a file with the current period.
//!
//! That file is on tmpfs, and is rewritten every few seconds. So a report is up to date, and a crash of
//! the agent loses little, although the disk is written only once in each period.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::Result;
use levee_policies::units::Bytes;

use super::rotating_log::{self, FORMAT, RotatingLog};
use crate::model::usage::Period;
use crate::sys::state_dir::{self, StateDir};
use crate::sys::worker::Worker;

const BACKLOG: usize = 16;

/// Writes the history on a thread of its own, so that a full or hung disk delays nothing else.
pub struct UsageLog(Worker<Period>);

impl UsageLog {
    pub fn start(dir: &StateDir) -> io::Result<Self> {
        let (log, current) = (log_in(dir), dir.current_usage());
        let write = move |updates: Receiver<Period>, failures: &AtomicU64| {
            let count =
                |outcome: Result<()>| failures.fetch_add(u64::from(outcome.is_err()), Relaxed);
            // An agent that crashed has left its last period here.
            let mut latest: Option<Period> = state_dir::load(&current, FORMAT).unwrap_or_default();
            for period in updates {
                if let Some(finished) = latest.take_if(|latest| latest.start != period.start) {
                    count(log.append(&finished));
                }
                count(state_dir::store_until_reboot(&current, FORMAT, latest.insert(period)));
            }
            if let Some(last) = latest {
                count(log.append(&last).and_then(|()| state_dir::remove(&current)));
            }
        };
        Worker::start("usage", BACKLOG, write).map(Self)
    }

    /// Stores the current period. One with another start than the last finishes that one.
    pub fn update(&self, period: Period) {
        self.0.send(period);
    }

    pub fn lost(&self) -> u64 {
        self.0.lost()
    }

    pub fn finish(self, patience: Duration) {
        self.0.finish(patience);
    }
}

fn log_in(dir: &StateDir) -> RotatingLog {
    RotatingLog { path: dir.usage_log(), rotate_at: Bytes::mib(16) }
}

/// Returns the paths of all files that the history may have, whether or not they exist.
pub fn files(dir: &StateDir) -> Vec<PathBuf> {
    log_in(dir).files().into_iter().chain([dir.current_usage()]).collect()
}

/// Reads every period, oldest first. `skip` is told of each that cannot be understood.
pub fn read(dir: &StateDir, skip: impl Fn(anyhow::Error)) -> Result<Vec<Period>> {
    // In this order, a period that finishes in between is read twice instead of never.
    let current = state_dir::load(&dir.current_usage(), FORMAT).transpose();
    let all = current.into_iter().chain(rotating_log::read::<Period>(&dir.usage_log())?);
    let periods = all.filter_map(|period| period.map_err(&skip).ok());
    Ok(BTreeMap::from_iter(periods.map(|period| (period.start, period))).into_values().collect())
}
