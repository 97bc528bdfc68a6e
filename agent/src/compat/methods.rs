//! The methods that earlier releases offered under another name or with other arguments.

use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use levee_policies::capacity::Capacity;
use levee_policies::decision::Eviction;
use levee_policies::engine::OfferChange;
use levee_policies::engine::idle::ActivityTotals;
use levee_policies::eviction;
use levee_policies::memory::growth::{self, History};
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Snapshot, Usage};
use levee_policies::units::{Bytes, CgroupId, Moment};

use crate::act::gate::Gate;
use crate::act::throttler::Throttler;
use crate::daemon::reflex::{Link, Reflex, UsageCache};
use crate::model::audit::Record;
use crate::model::command::Command;
use crate::model::config::Config;
use crate::model::roster::{Member, Roster};
use crate::observe::probes::{Probes, Totals};
use crate::platform::{Outbox, Platforms};
use crate::record::checkpoint::Checkpoint;
use crate::sys::state_dir::StateDir;

impl Record {
    #[deprecated = "use `with_failure`"]
    pub fn unless(self, failure: Option<io::Error>) -> Self {
        self.with_failure(failure)
    }

    #[deprecated = "use `of_over_budget`"]
    pub fn of_refusal(eviction: &Eviction, settings: &eviction::Settings) -> Self {
        Self::of_over_budget(eviction, settings)
    }

    #[deprecated = "use `of_platform_refusal`"]
    pub fn of_veto(eviction: &Eviction, why: &str) -> Self {
        Self::of_platform_refusal(eviction, why)
    }

    #[deprecated = "only the agent itself has a use for it"]
    pub fn of_capacity(old: &Capacity, new: &Capacity, is_tainted: bool, mode: Mode) -> Self {
        Self::of_offer(&OfferChange { old: old.clone(), new: new.clone(), is_tainted, mode })
    }
}

impl Checkpoint {
    #[deprecated = "use `apply_command`"]
    pub fn obey(&mut self, command: Command) -> Vec<Record> {
        self.apply_command(command)
    }
}

impl Totals {
    #[deprecated = "use `activity`"]
    pub fn pulse(&self, roster: &Roster) -> ActivityTotals {
        self.activity(roster)
    }
}

impl Platforms {
    #[deprecated = "the agent treats a plain host like any other node"]
    pub fn is_host_alone(&self) -> bool {
        self.running.len() == 1
    }

    #[deprecated = "only the agent itself has a use for it"]
    pub async fn start(config: &Config, dir: &StateDir, outbox: Outbox) -> Result<Self> {
        Self::start_with_gate(Gate::new(config.dry_run), config, dir, outbox).await
    }
}

impl Throttler {
    #[deprecated = "only the agent itself has a use for it"]
    pub fn start(journal: PathBuf) -> Result<Self> {
        Self::start_with_gate(Gate::new(false), journal)
    }
}

impl Reflex {
    #[deprecated = "only the agent itself has a use for it"]
    pub fn start(
        config: &Config,
        probes: &mut Probes,
        can_hold: bool,
        roster: Arc<Roster>,
    ) -> Result<Self> {
        Self::start_with_gate(Gate::new(config.dry_run), config, probes, can_hold, roster)
    }
}

impl Link {
    #[deprecated = "use `send_usage_cache`"]
    pub fn send_weights(&self, usage_cache: UsageCache) {
        self.send_usage_cache(usage_cache);
    }
}

impl UsageCache {
    /// With a history of these two snapshots alone.
    #[deprecated = "use `new`"]
    pub fn of(previous: &Snapshot, snapshot: &Snapshot) -> Self {
        let mut history = History::default();
        for snapshot in [previous, snapshot].into_iter().filter(|it| it.at > Moment::default()) {
            history.note(
                snapshot,
                snapshot.workloads.iter().filter_map(|it| Some(it.memory?.total())).sum(),
            );
        }
        Self::new(snapshot, history)
    }

    #[deprecated = "use `cached_size`"]
    pub fn recall(&self, id: CgroupId, charged: Bytes) -> Option<Option<Usage>> {
        self.cached_size(id, charged).map(|size| size.map(|(usage, _)| usage))
    }

    /// Whether the workload has lately grown by 8 MiB or more.
    #[deprecated = "use `history`"]
    pub fn has_surged(&self, id: CgroupId, now: Usage) -> bool {
        let size = growth::Size { footprint: now.total(), shared: now.shared_bytes };
        self.history.is_growing(&growth::Reading { id, size, is_active: true }, Bytes::mib(8))
    }
}

impl Roster {
    /// Returns the offline workloads, including those created below a root since the roster was made.
    pub fn offline_now(&self) -> Vec<Member> {
        self.offline_and_new(|_| true)
    }
}
