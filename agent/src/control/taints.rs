//! Running the taint rule, and keeping its result through restarts.

use std::path::Path;

use levee_policies::settings::{Mode, OomTaint};
use levee_policies::taints::{Cause, Change, Oom, Taint};
use tracing::warn;

use super::store::Store;
use crate::audit::{Action, Record};
use crate::checkpoint::{ActiveTaint, Checkpoint};
use crate::reflex::Report;
use crate::sys;

pub struct Taints {
    settings: OomTaint,
    oom: Oom,
    /// In force. An observing rule adds nothing here.
    checkpoint: Checkpoint,
}

impl Taints {
    pub fn restore(settings: OomTaint, file: &Path) -> Self {
        let checkpoint = match settings.mode {
            Mode::Observe => Checkpoint::default(),
            Mode::Off | Mode::Enforce => Checkpoint::load(file).unwrap_or_else(|error| {
                let aside = file.with_added_extension("unreadable");
                let kept = std::fs::rename(file, &aside).map_or(file, |()| &aside);
                warn!("{error:#}. Starting without taints; the file is kept as {}", kept.display());
                Checkpoint::default()
            }),
        };
        let oom = Oom::restored(checkpoint.taints.iter().any(|active| active.taint == Taint::Oom));
        Self { settings, oom, checkpoint }
    }

    pub fn active(&self) -> &[ActiveTaint] {
        &self.checkpoint.taints
    }

    pub fn step(&mut self, cause: Option<Cause>, report: &Report, store: &Store) {
        let cause =
            cause.or(report.pools.iter().any(|it| it.unrelieved).then_some(Cause::NoRelief));
        let pools: Vec<_> = report.pools.iter().map(|status| status.pool.clone()).collect();
        let pools = report.unreadable_pools.is_empty().then_some(&pools[..]);
        match self.oom.step(&self.settings, cause, pools, sys::now()) {
            Some(Change::Set(cause)) => self.change(Some(cause), &cause.to_string(), store),
            Some(Change::Cleared) if self.settings.mode == Mode::Off => {
                self.change(None, "its rule is off", store);
            }
            Some(Change::Cleared) => {
                let why = format!("memory use has stayed below {}", self.settings.clear_below);
                self.change(None, &why, store);
            }
            None => {}
        }
    }

    /// The rule sets it again if its cause lasts.
    pub fn clear(&mut self, store: &Store) {
        if !self.checkpoint.taints.is_empty() {
            self.oom = Oom::default();
            self.change(None, "an operator ran `levee reset --all`", store);
        }
    }

    fn change(&mut self, set_by: Option<Cause>, why: &str, store: &Store) {
        let (taint, dry_run) = (Taint::Oom, self.settings.mode == Mode::Observe);
        let (action, verb) =
            if set_by.is_some() { (Action::Taint, "set") } else { (Action::Untaint, "cleared") };
        let mood = if dry_run { "would be " } else { "" };
        let summary = format!("the {taint} taint {mood}{verb}: {why}");
        let record =
            Record { dry_run, rule: Some(taint.to_string()), ..Record::new(action, summary) };
        if !dry_run {
            self.checkpoint.taints.retain(|active| active.taint != taint);
            self.checkpoint.taints.extend(set_by.map(|cause| ActiveTaint {
                taint,
                cause,
                since: record.time.clone(),
            }));
            store.checkpoint(self.checkpoint.clone());
        }
        store.audit(record);
    }
}
