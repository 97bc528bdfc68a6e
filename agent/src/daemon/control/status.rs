//! Gathering the status.

use std::sync::Arc;

use levee_common::{Loss, MAX_DEPTH, MAX_WORKLOADS};
use levee_policies::settings::Mode;
use levee_policies::units::Name;

use super::Control;
use crate::model::status::{NetworkStatus, Status, Totals};
use crate::sys;

impl Control {
    pub(super) fn status(&self) -> Arc<Status> {
        let Self { configuration, observer, records, .. } = self;
        let config = &configuration.in_effect;
        let mut totals = records.tally.totals.clone();
        totals.lost.insert("event".into(), self.reflex.link.dropped_events());
        totals.lost.insert("record".into(), records.store.lost() + records.usage.log.lost());
        totals.lost.insert("recording".into(), records.recorder.lost());
        totals.lost.insert("notice".into(), records.notifier.lost());
        for (loss, kind) in Loss::ALL.into_iter().zip(["alarm", "counter", "hold", "depth"]) {
            let count =
                observer.probes.loaded.as_ref().and_then(|loaded| loaded.counters.lost(loss));
            totals.lost.extend(count.map(|count| (kind.into(), count)));
        }
        let not_ready = if config.memory.mode == Mode::Off {
            Some("memory.mode is \"off\"".to_owned())
        } else {
            self.report.pools.is_empty().then(|| "the node's memory cannot be read".to_owned())
        }
        .or_else(|| self.discovery.survey.not_ready.clone());
        let throttles = self.actuators.throttler.report();
        let unsaved =
            "the checkpoint cannot be written, so a restart would lose taints and a pause";
        let warnings = (observer.probes.warnings.iter().chain(&self.discovery.warnings))
            .chain(
                observer
                    .disks
                    .warnings
                    .iter()
                    .chain(&configuration.reload_error)
                    .chain(&records.undo_warning),
            )
            .cloned()
            .chain(configuration.restart_warning())
            .chain(records.notifier.warnings())
            .chain(throttles.warnings)
            .chain(observer.link.as_ref().and_then(|link| link.warning()))
            .chain(self.actuators.oom_priority.warning())
            .chain(self.weaknesses())
            .chain(losses(&totals))
            .chain(records.store.unreadable.clone())
            .chain(records.store.is_unsaved().then(|| unsaved.into()));
        let capacity = self.engine.capacity().cloned();
        Arc::new(Status {
            version: env!("CARGO_PKG_VERSION").into(),
            pid: std::process::id(),
            dry_run: config.dry_run,
            mode: config.memory.mode,
            paused: configuration.is_paused,
            not_ready,
            warnings: warnings.collect(),
            config_ok: configuration.reload_error.is_none(),
            taints: records.store.checkpoint.taints.clone(),
            memory: self.report.clone(),
            admission: self.admission_summary(),
            // A plain host has no scheduler to say what is allocated, so the offered capacity is
            // used instead.
            gain: capacity.as_ref().map(|capacity| {
                capacity.gain(self.discovery.survey.allocated.unwrap_or(capacity.offered))
            }),
            outlook: capacity.is_some().then(|| self.engine.capacity_state().outlook()),
            capacity,
            load_per_core: self.engine.load_per_core(),
            scratch: observer.disks.volumes.iter().flatten().cloned().collect(),
            scratch_inodes: observer.disks.inodes.clone(),
            disk_heavy_jobs: records.tally.disk_heavy.iter().map(|(job, _)| job.clone()).collect(),
            throttles: throttles.in_force,
            network_allowance: self.network_status(),
            eviction_budget: self.report.budget.left(&config.eviction, sys::now()),
            attributes: configuration.attributes.clone(),
            scope: self
                .discovery
                .roster
                .scope
                .as_ref()
                .map(|it| Name::new(&it.cgroup.full_path().to_string_lossy())),
            allowance: records.store.checkpoint.allowance,
            offline_roots: self.discovery.survey.entrances.clone(),
            probes: observer.probes.states.clone(),
            probe_costs: observer.probes.costs(),
            totals,
            reference_seconds: observer.speed.reference_seconds,
            recent: records.recent.iter().cloned().collect(),
            exported: config
                .metrics
                .choose(&observer.snapshot, |id| observer.sampler.populated_at(id)),
            snapshot: observer.snapshot.clone(),
        })
    }

    fn network_status(&self) -> Option<NetworkStatus> {
        let settings = &self.configuration.in_effect.network;
        let network =
            self.observer.snapshot.network.as_ref().filter(|_| settings.mode != Mode::Off)?;
        Some(NetworkStatus {
            mode: settings.mode,
            interface: network.interface.clone(),
            link_bits_per_second: settings.link_speed(network),
            traffic: self.engine.link_use(),
        })
    }

    /// Returns warnings about protection that has turned out to be weaker than it was at the start.
    fn weaknesses(&self) -> impl Iterator<Item = String> {
        let is_demoted = self.reflex.had_real_time && !sys::is_real_time(self.reflex.thread_id);
        let demoted = "the reflex has lost its real-time priority, which this kernel allows only without the cpu controller";
        let silent = "the memory probe is attached but never runs, so allocators cannot be held";
        [(is_demoted, demoted), (self.observer.silence.is_silent(), silent)]
            .into_iter()
            .filter(|(holds, _)| *holds)
            .map(|(_, text)| text.into())
    }
}

/// Returns a warning for each kind of lost data that an operator can do something about.
fn losses(totals: &Totals) -> impl Iterator<Item = String> {
    let warning = |(kind, _): (&String, _)| match kind.as_str() {
        "counter" => Some(format!(
            "some signals went uncounted: the probes follow {MAX_WORKLOADS} workloads"
        )),
        "depth" => Some(format!(
            "memory was taken {MAX_DEPTH} or more cgroups below its workload, where it cannot be held"
        )),
        "record" => Some("some records could not be written to the state directory".into()),
        _ => None,
    };
    totals.lost.iter().filter(|(_, count)| **count > 0).filter_map(warning)
}
