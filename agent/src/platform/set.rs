//! The node's platforms, taken together.

use std::io;
use std::sync::Arc;

use anyhow::Result;
use levee_policies::decision::Eviction;

use super::host::Host;
use super::kubernetes::Kubernetes;
use super::yarn::{self, Yarn};
use super::{Outbox, Platform, Survey};
use crate::audit::Record;
use crate::cgroup::Cgroup;
use crate::config::Config;
use crate::roster::Member;
use crate::state_dir::StateDir;
use crate::status::Status;

/// The host is the first. It has whatever the others leave.
pub struct Platforms(Vec<Box<dyn Platform>>);

impl Platforms {
    pub async fn start(config: &Config, dir: &StateDir, outbox: Outbox) -> Result<Self> {
        let mut platforms: Vec<Box<dyn Platform>> = vec![Box::new(Host::new(&config.host))];
        if config.kubernetes.enabled {
            platforms.push(Box::new(Kubernetes::start(config, dir, outbox.clone()).await?));
        }
        if config.yarn.is_enabled() {
            platforms.push(Box::new(Yarn::start(config, dir, outbox)?));
        } else if !config.dry_run {
            tokio::spawn(yarn::withdraw_in_time(dir.clone()));
        }
        Ok(Self(platforms))
    }

    pub fn configure(&mut self, config: &Config) {
        self.0.iter_mut().for_each(|platform| platform.configure(config));
    }

    pub fn survey(&mut self, root: &Arc<Cgroup>) -> Survey {
        let mut all = Survey::default();
        for (index, platform) in self.0.iter_mut().enumerate().rev() {
            let one = platform.survey(root, &all.claimed);
            all.members.extend(one.members.into_iter().map(|it| Member { platform: index, ..it }));
            all.roots.extend(one.roots);
            all.branches.extend(one.branches);
            all.claimed.extend(one.claimed);
            all.thresholds.extend(one.thresholds);
            all.entrances.extend(one.entrances);
            all.refusals.extend(one.refusals);
            all.warnings.extend(one.warnings);
            all.scratch_dirs.extend(one.scratch_dirs);
            all.configured = all.configured.or(one.configured);
            all.allocated = all.allocated.or(one.allocated);
            all.not_ready = all.not_ready.or(one.not_ready);
        }
        all
    }

    pub fn ask(&mut self, member: &Member, eviction: &Eviction) {
        self.0[member.platform].ask(eviction);
    }

    pub fn evicted(&mut self, member: &Member, eviction: &Eviction) -> io::Result<()> {
        self.0[member.platform].evicted(member, eviction)
    }

    pub fn publish(&mut self, status: &Status, records: &[Record]) {
        self.0.iter_mut().for_each(|platform| platform.publish(status, records));
    }

    /// Other platforms' workloads change with time and with news from afar.
    pub fn is_host_alone(&self) -> bool {
        self.0.len() == 1
    }

    pub fn is_paused(&self) -> bool {
        self.0.iter().any(|platform| platform.is_paused())
    }
}
