//! The checkpoint: what must last through a restart.

use std::path::Path;

use anyhow::Result;
use levee_policies::admission::JobSizes;
use levee_policies::capacity::{Resources, UsageHistory};
use levee_policies::engine::StoredTaints;
use levee_policies::taints::{Cause, Taint, TaintChange, TaintDecision};
use serde::{Deserialize, Serialize};

use crate::model::audit::{Action, Record};
use crate::model::command::Command;
use crate::model::scope::Allowance;
use crate::model::status::ActiveTaint;
use crate::sys::{self, state_dir};

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub taints: Vec<ActiveTaint>,
    #[serde(default)]
    pub paused: bool,
    /// The capacity that the node has earned, before plans and taints are applied.
    #[serde(default)]
    pub capacity: Option<Resources>,
    /// Whether the stop command has run for the current `need-to-stop` taint.
    #[serde(default)]
    pub stop_command_ran: bool,
    #[serde(default)]
    pub allowance: Allowance,
    /// How much memory the jobs that went through admission have needed.
    #[serde(default)]
    pub job_sizes: JobSizes,
    /// What the forecast model has learned.
    #[serde(default)]
    pub usage_history: UsageHistory,
}

impl Checkpoint {
    pub fn load(file: &Path) -> Result<Self> {
        Ok(state_dir::load(file, FORMAT)?.unwrap_or_default())
    }

    pub fn store(&self, file: &Path) -> Result<()> {
        state_dir::store(file, FORMAT, self)
    }

    pub fn taint(&self, taint: Taint) -> Option<&ActiveTaint> {
        self.taints.iter().find(|active| active.taint == taint)
    }

    pub fn set(&mut self, taint: Taint, cause: Cause) -> Record {
        let record = Record::of_taint(taint, Action::Taint, &cause.to_string(), false);
        self.taints.retain(|active| active.taint != taint);
        self.taints.push(ActiveTaint { taint, cause, since: record.time.clone() });
        record
    }

    pub fn clear(&mut self, taint: Taint, why: &str) -> Option<Record> {
        self.taint(taint)?;
        self.taints.retain(|active| active.taint != taint);
        self.stop_command_ran &= taint != Taint::NeedToStop;
        Some(Record::of_taint(taint, Action::Untaint, why, false))
    }

    /// Returns the stored taints, in the form from which the engine resumes.
    pub(crate) fn stored_taints(&self) -> StoredTaints {
        let age =
            |active: &ActiveTaint| humantime::parse_rfc3339(&active.since).ok()?.elapsed().ok();
        StoredTaints {
            taints: self.taints.iter().map(|active| (active.taint, active.cause)).collect(),
            drain_age: self.taint(Taint::NeedToStop).and_then(age).unwrap_or_default(),
            has_run_stop_command: self.stop_command_ran,
            read_at: sys::now(),
        }
    }

    /// Makes the change that a rule has decided on, and returns its record.
    pub(crate) fn apply_decision(&mut self, decision: &TaintDecision) -> Option<Record> {
        match decision.change {
            _ if decision.is_observed => Some(Record::of_taint_decision(decision)),
            TaintChange::Set(cause) => Some(self.set(decision.taint, cause)),
            TaintChange::Clear(reason) => self.clear(decision.taint, &reason.to_string()),
        }
    }

    /// Makes an operator's change, and returns a record of each thing that it altered.
    pub fn apply_command(&mut self, command: Command) -> Vec<Record> {
        let operator = Cause::Operator;
        match command {
            Command::Status | Command::Reset { all: false } => Vec::new(),
            Command::Reset { all: true } => {
                (self.capacity, self.allowance, self.job_sizes, self.usage_history) =
                    Default::default();
                let clear = |taint| self.clear(taint, "an operator ran `levee reset --all`");
                Taint::ALL.into_iter().filter_map(clear).collect()
            }
            Command::Taint { taint, clear: true } => {
                Vec::from_iter(self.clear(taint, &operator.to_string()))
            }
            Command::Taint { taint, clear: false } => {
                let is_new = self.taint(taint).is_none_or(|active| active.cause != operator);
                Vec::from_iter(is_new.then(|| self.set(taint, operator)))
            }
            Command::Allow(allowance) => {
                let changed = std::mem::replace(&mut self.allowance, allowance) != allowance;
                let summary = format!("the host allows the scope {allowance}");
                Vec::from_iter(changed.then(|| Record::new(Action::Capacity, summary)))
            }
            Command::Pause | Command::Resume => {
                let paused = command == Command::Pause;
                let changed = std::mem::replace(&mut self.paused, paused) != paused;
                Vec::from_iter(changed.then(|| Record::of_pause(paused)))
            }
        }
    }
}
