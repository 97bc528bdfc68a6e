//! The actuators that the control loop drives. The reflex has its own, for freezes and kills.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::Result;
use aya::maps::{Array, MapData};
use levee_common::Allowance;
use levee_policies::engine::{AttemptedThrottle, LimitResults, RuleSettings};
use levee_policies::snapshot::{Limit, NetworkAllowance};
use levee_policies::units::CgroupId;
use nix::unistd::Pid;
use rustc_hash::FxHashMap;
use tokio::sync::oneshot;
use tracing::warn;

use super::gate::Gate;
use super::oom_priority::OomPriority;
use super::shaper::Shaper;
use super::stop_command::StopCommand;
use super::throttler::{DesiredLimits, Throttler};
use crate::cgroup::Cgroup;
use crate::model::roster::{Member, Roster};
use crate::observe::stacks::Stacks;

pub struct Actuators {
    pub gate: Gate,
    pub throttler: Throttler,
    /// `None` without the `network` probe.
    shaper: Option<Shaper>,
    pub limit_results: LimitResults,
    pub oom_priority: OomPriority,
    pub stop_command: StopCommand,
    /// The reflex thread's id. Its real-time priority can make the kernel refuse the `cpu` controller.
    reflex_thread: Pid,
    /// The throttler's warnings that have been logged.
    logged_warnings: BTreeSet<String>,
}

/// The limits and controllers that [`Actuators::set_limits`] should put in force.
#[derive(Default)]
pub struct WantedLimits {
    pub limits: Vec<(CgroupId, Limit)>,
    pub network: Vec<NetworkAllowance>,
    /// The controllers to enable for the children of each cgroup, parents first.
    pub controllers: Vec<(Arc<Cgroup>, &'static str)>,
    pub stacks: Arc<Stacks>,
}

impl Actuators {
    pub fn start(
        gate: Gate,
        throttle_journal: PathBuf,
        reflex_thread: Pid,
        allowances: Option<Array<MapData, Allowance>>,
    ) -> Result<Self> {
        Ok(Self {
            shaper: allowances.map(|map| Shaper::start(gate.clone(), map)).transpose()?,
            throttler: Throttler::start_with_gate(gate.clone(), throttle_journal)?,
            limit_results: LimitResults::default(),
            oom_priority: OomPriority::start(gate.clone())?,
            stop_command: StopCommand::new(gate.clone()),
            gate,
            reflex_thread,
            logged_warnings: BTreeSet::new(),
        })
    }

    /// Makes `wanted` the only limits in force. The returned channel closes once they have been set.
    pub fn set_limits(&mut self, wanted: WantedLimits, roster: &Roster) -> oneshot::Receiver<()> {
        let WantedLimits { limits, network, controllers, stacks } = wanted;
        if let Some(shaper) = &self.shaper {
            shaper.order(network);
        }
        self.limit_results.keep_only(&limits);
        let roots = roster.roots.iter().map(|root| &root.cgroup);
        let offline = roots.chain(roster.offline().map(|member| &member.cgroup));
        let handles: FxHashMap<_, _> = offline.map(|cgroup| (cgroup.id(), cgroup)).collect();
        let with_handle = |(id, limit)| Some((Arc::clone(handles.get(&id)?), limit));
        let limits = limits.into_iter().filter_map(with_handle).collect();
        self.throttler.order(DesiredLimits {
            controllers,
            limits,
            stacks,
            reflex: Some(self.reflex_thread),
        })
    }

    /// Reads the throttler's latest report, and returns the new throttles that it has set or failed to set.
    pub fn take_attempted_throttles(&mut self) -> Vec<AttemptedThrottle> {
        let report = self.throttler.report();
        let warnings = BTreeSet::from_iter(report.warnings);
        warnings.difference(&self.logged_warnings).for_each(|warning| warn!("{warning}"));
        self.logged_warnings = warnings;
        self.limit_results.take_results(&report.results)
    }

    /// Makes the offline workloads that the journal covers the first choice of the kernel's OOM killer.
    pub fn set_oom_priority(&mut self, roster: &Roster, settings: &RuleSettings) {
        let is_covered = |member: &&Member| {
            settings.memory.oom_priority
                && member.workload.offline.as_ref().is_some_and(|policy| !policy.never_kill)
                && roster.journalled.contains(&roster.top_of(&member.cgroup))
        };
        self.oom_priority.cover(roster.offline().filter(is_covered));
    }
}
