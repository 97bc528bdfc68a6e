//! The node's platforms, taken together.

use std::collections::BTreeSet;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use levee_policies::decision::Eviction;
use levee_policies::units::CgroupId;
use serde_json::Value;
use tracing::{info, warn};

use super::vital::{spare_vital, vital_cgroups, vital_within};
use super::{Descriptor, Outbox, PLATFORMS, Platform, PlatformEvent, Survey, host};
use crate::act::gate::Gate;
use crate::cgroup::Cgroup;
use crate::model::audit::Record;
use crate::model::config::Config;
use crate::model::roster::Member;
use crate::model::status::Status;
use crate::sys::state_dir::StateDir;

const RETRY_WITHDRAWAL: Duration = Duration::from_secs(60);

pub struct Platforms {
    /// The running platforms and their names, in the order of [`PLATFORMS`].
    pub(crate) running: Vec<(&'static str, Box<dyn Platform>)>,
    gate: Gate,
    outbox: Outbox,
}

impl Platforms {
    /// Starts the platforms that the configuration enables. They act only while `gate` is open.
    pub(crate) async fn start_with_gate(
        gate: Gate,
        config: &Config,
        dir: &StateDir,
        outbox: Outbox,
    ) -> Result<Self> {
        let mut running = Vec::new();
        for platform in &PLATFORMS {
            if (platform.is_enabled)(config) {
                running.push((platform.name, (platform.start)(config, dir, outbox.clone()).await?));
            } else if !gate.is_dry_run() {
                tokio::spawn(withdraw_in_time(platform, dir.clone()));
            }
        }
        Ok(Self { running, gate, outbox })
    }

    pub fn configure(&mut self, config: &Config) {
        self.running.iter_mut().for_each(|(_, platform)| platform.configure(config));
    }

    pub fn survey(&mut self, root: &Arc<Cgroup>) -> Survey {
        let mut all = Survey::default();
        for (index, (_, platform)) in self.running.iter_mut().enumerate().rev() {
            let mut one = platform.survey(root, &all.claimed);
            one.members.iter_mut().for_each(|member| member.platform = index);
            all.merge(one);
        }
        all.longest_parks =
            self.running.iter().map(|(_, platform)| platform.longest_park()).collect();
        let vital = vital_cgroups(root);
        spare_vital(&mut all, &vital);
        all.node_daemons = self.node_daemons(&all, &vital);
        all
    }

    /// Returns the host's online units and Levee's own workload, if another platform runs the
    /// services. An operator who names the services decides alone what matters.
    fn node_daemons(&self, survey: &Survey, vital: &[(PathBuf, &str)]) -> BTreeSet<CgroupId> {
        if survey.named_services.is_some()
            || !self.running.iter().any(|(_, platform)| platform.runs_the_services())
        {
            return BTreeSet::new();
        }
        let is_daemon = |member: &&Member| {
            self.running[member.platform].0 == host::DESCRIPTOR.name
                || vital_within(vital, &member.cgroup).is_some()
        };
        let online = survey.members.iter().filter(|member| member.workload.offline.is_none());
        online.filter(is_daemon).map(|member| member.workload.id).collect()
    }

    /// Asks the member's platform to agree to an eviction. The reply comes as a [`PlatformEvent`].
    pub fn ask(&mut self, member: &Member, eviction: &Eviction) {
        match self.gate.ensure_open() {
            Ok(()) => self.running[member.platform].1.ask(eviction),
            Err(error) => {
                let (workload, refusal) = (member.workload.id, Some(error.to_string()));
                let _ = self.outbox.news.send(PlatformEvent::Answer { workload, refusal });
            }
        }
    }

    /// Tells the member's platform that the member has been killed, or has the platform ask it to exit.
    pub fn evicted(&mut self, member: &Member, eviction: &Eviction) -> io::Result<()> {
        // A kill that has been made already is only reported.
        if !eviction.kills_at_once() {
            self.gate.ensure_open()?;
        }
        self.running[member.platform].1.evicted(member, eviction)
    }

    pub fn publish(&mut self, status: &Status, records: &[Record]) {
        if !self.gate.is_dry_run() {
            self.running.iter_mut().for_each(|(_, platform)| platform.publish(status, records));
        }
    }

    /// Returns the name of the member's platform, and the data that its selectors match the member against.
    pub(crate) fn selector_input(&self, member: &Member) -> Option<(String, Value)> {
        let (name, platform) = &self.running[member.platform];
        platform.selector_input(member.workload.id).map(|input| (name.to_string(), input))
    }

    /// Whether every change to the last survey will raise an event, so that it need not be repeated
    /// at each tick.
    pub(crate) fn report_every_change(&self) -> bool {
        self.running.iter().all(|(_, platform)| platform.reports_every_change())
    }

    pub fn is_paused(&self) -> bool {
        self.running.iter().any(|(_, platform)| platform.is_paused())
    }
}

/// Keeps trying to undo what an earlier agent changed through a platform that is no longer enabled.
pub(crate) async fn withdraw_in_time(platform: &'static Descriptor, dir: StateDir) {
    loop {
        match (platform.withdraw)(&dir).await {
            Ok(undone) => return undone.into_iter().for_each(|undone| info!("{undone}")),
            Err(error) => warn!("{error:#}"),
        }
        tokio::time::sleep(RETRY_WITHDRAWAL).await;
    }
}
