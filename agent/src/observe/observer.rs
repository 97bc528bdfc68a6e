//! All that the control loop measures, and what it keeps from one measurement to the next.

use std::sync::Arc;

use anyhow::Result;
use levee_policies::interval::Interval;
use levee_policies::memory::{growth, silence};
use levee_policies::scratch;
use levee_policies::snapshot::{Limit, Snapshot};
use levee_policies::units::{CgroupId, Moment};

use super::cpu_layout::LayoutReader;
use super::inspector::{self, Inspector};
use super::link::{LinkWatch, NetworkFiles};
use super::oom::{Kills, OomCounters};
use super::probes::{Probes, Totals};
use super::scratch::{Reading, Scanner};
use super::snapshot::{self, Sampler};
use super::speed::Speed;
use crate::cgroup::Cgroup;
use crate::model::config::Config;
use crate::model::roster::Roster;
use crate::model::status::{Probe, Report};
use crate::sys;

pub struct Observer {
    pub probes: Probes,
    pub sampler: Sampler,
    pub inspector: Inspector,
    /// The latest measurement of the node and its workloads.
    pub snapshot: Arc<Snapshot>,
    /// The latest reading of the scratch disks, without its scans.
    pub disks: Reading,
    pub growth: growth::History,
    pub silence: silence::State,
    pub speed: Speed,
    /// `None` without the `network` probe.
    pub(crate) link: Option<LinkWatch>,
    cpu_layout: LayoutReader,
    scanner: Scanner,
    oom_counters: OomCounters,
}

/// What goes into a snapshot beside the kernel's files.
pub struct SnapshotInput<'a> {
    pub config: &'a Config,
    pub roster: &'a Roster,
    /// The cgroup that stands for the node.
    pub root: &'a Cgroup,
    pub report: &'a Report,
    pub totals: Totals,
    pub totals_read_at: Moment,
    pub ends_idle_spell: bool,
    pub failed_limits: &'a [(CgroupId, Limit)],
}

pub struct Measurement {
    /// The snapshot that has just been replaced.
    pub previous: Arc<Snapshot>,
    /// The kernel's OOM kills since the previous snapshot, if no probe reports them.
    pub oom_kills: Option<Kills>,
}

impl Observer {
    pub fn start(mut probes: Probes, inspector: Inspector, config: &Config) -> Result<Self> {
        let watch_link =
            |map| LinkWatch::start(map, NetworkFiles::of_node(config), &config.network, sys::now());
        let link = probes.networks.take().map(watch_link).transpose()?;
        let (sampler, snapshot, disks, growth, silence, speed, oom_counters) = Default::default();
        let scanner = Scanner::start()?;
        Ok(Self {
            probes,
            sampler,
            inspector,
            snapshot,
            disks,
            growth,
            silence,
            speed,
            link,
            cpu_layout: LayoutReader::default(),
            scanner,
            oom_counters,
        })
    }

    /// Reads the probes' counters, which costs far less than a snapshot.
    pub fn read_totals(&mut self, roster: &Roster) -> Totals {
        self.probes.loaded.as_mut().map(|loaded| loaded.counters.read(roster)).unwrap_or_default()
    }

    pub fn take_snapshot(&mut self, input: SnapshotInput<'_>) -> Measurement {
        let SnapshotInput { config, roster, root, report, totals_read_at: now, .. } = input;
        // The interface's counts are read as soon after the probe's as possible.
        let network = self.link.as_ref().map(|link| link.read(input.totals.link));
        self.link.iter_mut().for_each(|link| link.refresh(&config.network, now));
        let has_pool = config.cpu.long_wait().is_some() && self.probes.runs(Probe::Load);
        let cpu_layout = has_pool
            .then(|| self.cpu_layout.read(roster, config.enable_controllers, now))
            .flatten();
        let vmstat = std::fs::read_to_string("/proc/vmstat").unwrap_or_default();
        let totals = (input.totals, input.totals_read_at);
        let snapshot = Arc::new(Snapshot {
            ends_rest: input.ends_idle_spell,
            memory_total_bytes: report.node().map(|node| node.total_bytes),
            failed_limits: input.failed_limits.to_vec(),
            cpu_layout,
            network,
            ..self.sampler.take(roster, &self.probes, totals, &vmstat, &self.snapshot)
        });
        let previous = std::mem::replace(&mut self.snapshot, snapshot);
        // The reflex goes by the previous snapshot until it is given the new one.
        self.probes.loaded.iter_mut().for_each(|it| it.counters.forget_allocators(previous.at));
        if let Some(pinned) = snapshot::pinned(roster, &vmstat) {
            self.growth.note(&self.snapshot, pinned);
        }
        let mut oom_kills = None;
        if !self.probes.runs(Probe::Oom) {
            // Cgroup v1 does not count which limit ran out, so a shortage must have been seen.
            let may_be_shared = report.is_short() || !root.is_legacy();
            let kills = self.oom_counters.look(&vmstat, root, roster);
            oom_kills = kills.map(|kills| Kills { shared: kills.shared && may_be_shared, ..kills });
        }
        Measurement { previous, oom_kills }
    }

    /// Checks that the probes still run, and how fast the CPU is.
    pub fn check_health(&mut self, interval: &Interval<'_>) {
        self.silence.step(interval);
        self.speed.refresh();
    }

    /// Asks the inspector's thread to look at whatever has changed.
    pub fn inspect(&self, roster: Arc<Roster>, report: &Report) {
        let (snapshot, is_memory_short) = (self.snapshot.clone(), report.is_short());
        self.inspector.request(inspector::Request { roster, snapshot, is_memory_short });
    }

    /// Brings [`Self::disks`] up to date, and returns the scans that are new. If there are none and
    /// `wants_last_scans`, it returns the last ones again.
    pub fn read_scratch_disks(
        &mut self,
        settings: &scratch::Settings,
        roster: &Roster,
        wants_last_scans: bool,
    ) -> (Vec<scratch::Scan>, Vec<scratch::InodeScan>) {
        self.disks = self.scanner.poll(settings, &self.snapshot, roster);
        if wants_last_scans && !self.disks.has_scans() {
            return (
                self.scanner.returned().to_vec(),
                self.scanner.returned_inode_scans().to_vec(),
            );
        }
        (std::mem::take(&mut self.disks.scans), std::mem::take(&mut self.disks.inode_scans))
    }
}
