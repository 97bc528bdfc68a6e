//! Taking a snapshot: each signal from its probe if that runs, and otherwise from cgroup files.
//!
//! Reading cgroup files is most of what the agent costs, so the probes say which need reading. Of
//! a workload that has run little, and has neither allocated nor freed memory, only the CPU time has
//! changed, and the probes count that too.

use std::sync::Arc;
use std::time::Duration;

use levee_common::{Counters, UNPLACED};
use levee_policies::snapshot::{Cpu, Sample, Signals, Snapshot};
use levee_policies::units::{Bytes, CgroupId, Moment};
use nix::sys::resource::{Resource, getrlimit};
use rustc_hash::{FxBuildHasher, FxHashMap};

use super::activity::Activity;
use super::machine;
use super::stacks::Stacks;
use crate::cgroup::{KeptFiles, keyed};
use crate::model::roster::{Member, Roster};
use crate::model::scope::Scope;
use crate::model::status::Probe;
use crate::observe::probes::{Probes, Totals};

/// Each cgroup's totals are read once in this many ticks, since reclaim and other programs change it too.
const REFRESH_EVERY: u64 = 60;
/// All of its files are read once in this many, even if those totals are unchanged.
const READ_IN_FULL_EVERY: u64 = 5 * REFRESH_EVERY;
/// All cgroups are read in full once more pages than this have been locked, unlocked or swapped out.
const UNSEEN_PAGES: u64 = 1024;
/// A workload that an IO limit holds back still finishes some IO within this time.
const IO_PAUSE: Duration = Duration::from_secs(30);
/// Cgroup files are kept open only if that leaves this many file descriptors spare for taking action.
const SPARE_FILES: usize = 8192;

#[derive(Default)]
pub struct Sampler {
    ticks: u64,
    /// The node's locked pages, plus all that it had swapped out, when all workloads were last read.
    unseen: u64,
    traces: FxHashMap<CgroupId, Trace>,
    pub stacks: Arc<Stacks>,
    /// The names of the block devices that existed when `stacks` was read.
    devices: Vec<String>,
}

/// What is kept about a workload to tell whether its last sample is still valid.
struct Trace {
    /// The workload's index in the last snapshot.
    index: usize,
    counters: Counters,
    throttled_above: u64,
    /// How often the workload's ancestors have reached their memory limits, counting only those
    /// that hold no offline work.
    limit_hits_above: u64,
    /// What the workload did between the last two snapshots.
    activity: Activity,
    charged_total: Option<Bytes>,
    populated_at: Moment,
    /// When the workload last finished any IO, or may have.
    io_at: Moment,
    files: KeptFiles,
}

impl Trace {
    /// Returns how long the workload has run since its last sample, if nothing else in that can have
    /// changed. It is read once more after it was busy, since an exit takes a moment to show.
    fn run_since(&self, (old, then): (&Self, &Sample)) -> Option<Duration> {
        if old.activity == Activity::Busy || old.throttled_above != self.throttled_above {
            return None;
        }
        match self.activity {
            Activity::Still => Some(Duration::ZERO),
            Activity::Quiet(ran_for) => then.populated.then_some(ran_for),
            Activity::Busy => None,
        }
    }
}

impl Sampler {
    /// Takes a snapshot. `totals` are the probes' counters, which have just been read at the time
    /// `at`. `previous` is the last snapshot.
    pub fn take(
        &mut self,
        roster: &Roster,
        probes: &Probes,
        (mut totals, at): (Totals, Moment),
        vmstat: &str,
        previous: &Snapshot,
    ) -> Snapshot {
        let quotas: Vec<_> = roster
            .parents_with_quota
            .iter()
            .map(|it| (it.path(), it.throttled_periods()))
            .collect();
        let limits: Vec<_> =
            roster.online_limits.iter().map(|it| (it.path(), it.own_limit_hits())).collect();
        self.ticks += 1;
        let (mut devices, used) = machine::devices_and_names();
        if std::mem::replace(&mut self.devices, used) != self.devices
            || self.ticks.is_multiple_of(REFRESH_EVERY)
        {
            self.stacks = Arc::new(Stacks::of_this_host());
        }
        self.stacks.merge_devices(&mut devices);
        // Locking cached files and swapping both change a workload that neither runs nor charges.
        let counts = ["nr_unevictable", "pswpout", "zswpout"].map(|key| keyed(vmstat, key));
        let unseen: u64 = counts.into_iter().flatten().sum();
        let is_in_doubt = totals.is_incomplete || unseen.abs_diff(self.unseen) > UNSEEN_PAGES;
        if is_in_doubt {
            self.unseen = unseen;
        }
        let needed = (3 * roster.members.len() + SPARE_FILES) as u64;
        let keeps_files = getrlimit(Resource::RLIMIT_NOFILE).is_ok_and(|(most, _)| most >= needed);
        let mut earlier = std::mem::replace(
            &mut self.traces,
            FxHashMap::with_capacity_and_hasher(roster.members.len(), FxBuildHasher),
        );
        let running = probes.loaded.as_ref().map(|it| it.counters.running()).unwrap_or_default();
        let running_probes = Probe::ALL.map(|probe| probes.runs(probe));
        let runs = |probe: Probe| running_probes[probe as usize];
        let sample = |(index, member): (usize, &Member)| {
            let id = member.workload.id;
            let ancestors =
                quotas.iter().filter(|(path, _)| member.cgroup.path().starts_with(path));
            let counters = totals.counters.get(&id).copied().unwrap_or_default();
            let files = earlier.get_mut(&id).map(|it| std::mem::take(&mut it.files));
            let last =
                earlier.get(&id).and_then(|it| Some((it, previous.workloads.get(it.index)?)));
            // Cgroup ids are evenly spaced, so the index in the roster spreads the readings better.
            let is_turn = |every: u64| (self.ticks + index as u64).is_multiple_of(every);
            let is_due = is_turn(READ_IN_FULL_EVERY) || is_in_doubt;
            let activity = last.filter(|_| runs(Probe::Load)).map_or(Activity::Busy, |(old, _)| {
                // Without the memory controller, a workload's memory may be charged to nobody.
                let counts_memory = probes.counts_frees && old.charged_total.is_some();
                Activity::between(&old.counters, &counters, running.contains(&id), counts_memory)
            });
            let mut trace = Trace {
                index,
                counters,
                throttled_above: ancestors.map(|(_, periods)| periods).sum(),
                limit_hits_above: limits
                    .iter()
                    .filter(|(path, _)| member.cgroup.path().starts_with(path))
                    .map(|(_, hits)| hits)
                    .sum(),
                activity,
                charged_total: None,
                populated_at: last.map_or(at, |(trace, _)| trace.populated_at),
                io_at: at,
                files: files.unwrap_or_default(),
            };
            let mut signals = signals(member, &runs, counters, &mut totals);
            if runs(Probe::Disk) {
                signals.disks =
                    signals.disks.map(|it| self.stacks.merge_disks(it, || member.cgroup.disks()));
            }
            let trusted = last.filter(|_| !is_due);
            let unchanged = trusted.filter(|_| !is_turn(REFRESH_EVERY));
            let mut sample = match unchanged.and_then(|last| trace.run_since(last).zip(Some(last)))
            {
                Some((ran_for, (old, then))) => {
                    trace.charged_total = old.charged_total;
                    let cpu = then.cpu.map(|cpu| after_running(cpu, ran_for));
                    Sample { workload: member.workload.clone(), signals, cpu, ..*then }
                }
                None => measure(member, signals, &mut trace, trusted),
            };
            if let (Some(cpu), Some(then)) = (&mut sample.cpu, last.and_then(|(_, it)| it.cpu)) {
                // The probe's count of CPU time may have been a little ahead of the kernel's.
                cpu.used_seconds = cpu.used_seconds.max(then.used_seconds);
                trace.activity = activity.given_cpu_time(cpu.used_seconds - then.used_seconds);
            }
            if let Some((old, then)) = last
                && sample.signals.disks.is_some()
                && sample.signals.disks == then.signals.disks
            {
                trace.io_at = old.io_at;
            }
            if sample.populated {
                trace.populated_at = at;
            }
            if trace.activity != Activity::Busy || !keeps_files {
                trace.files = KeptFiles::default();
            }
            self.traces.insert(id, trace);
            sample
        };
        let workloads = roster.members.iter().enumerate().map(sample).collect();
        let in_scope = roster.scope.as_ref().map_or(0, Scope::reclaims);
        let does_io = |it: &&Member| {
            self.traces.get(&it.workload.id).is_some_and(|it| at.since(it.io_at) < IO_PAUSE)
        };
        Snapshot {
            at,
            node_reclaim: node_reclaim(vmstat).map(|count| count + in_scope),
            cpu: machine::cpu(roster, roster.members.iter().filter(does_io)),
            devices,
            workloads,
            named_services: roster.named_services.clone(),
            node_daemons: roster.node_daemons.clone(),
            ..Snapshot::default()
        }
    }

    /// Returns when the workload last had processes, or when it was first seen if it has had none.
    pub fn populated_at(&self, id: CgroupId) -> Option<Moment> {
        self.traces.get(&id).map(|trace| trace.populated_at)
    }
}

/// Returns a count that rises whenever the kernel reclaims for the node as a whole. It uses
/// `allocstall` because newer kernels count reclaim at a cgroup's limit in `pgscan_direct`.
pub fn node_reclaim(vmstat: &str) -> Option<u64> {
    Some(keyed(vmstat, "pgscan_kswapd")? + allocation_stalls(vmstat))
}

/// How often an allocation has had to wait for reclaim, in all zones.
pub fn allocation_stalls(vmstat: &str) -> u64 {
    let stalls = vmstat.lines().filter(|line| line.starts_with("allocstall"));
    stalls.filter_map(|line| line.rsplit(' ').next()?.parse::<u64>().ok()).sum()
}

/// The node's anonymous, shared and unevictable pages, and its unreclaimable slab.
pub fn pinned(roster: &Roster, vmstat: &str) -> Option<Bytes> {
    if let Some(scope) = &roster.scope {
        return scope.cgroup.charged_usage().map(|usage| usage.total());
    }
    let kinds = ["nr_active_anon", "nr_inactive_anon", "nr_unevictable", "nr_slab_unreclaimable"];
    let pages: u64 = kinds.into_iter().map(|kind| keyed(vmstat, kind)).sum::<Option<_>>()?;
    Some(Bytes(pages * procfs::page_size()))
}

/// Adds time that the probe has counted. The probe cannot tell how much of it was spent in the kernel,
/// so the workload's share so far is assumed.
fn after_running(cpu: Cpu, time: Duration) -> Cpu {
    let share = if cpu.used_seconds > 0.0 { cpu.kernel_seconds / cpu.used_seconds } else { 0.0 };
    Cpu {
        used_seconds: cpu.used_seconds + time.as_secs_f64(),
        kernel_seconds: cpu.kernel_seconds + time.as_secs_f64() * share,
        ..cpu
    }
}

fn measure(
    member: &Member,
    signals: Signals,
    trace: &mut Trace,
    last: Option<(&Trace, &Sample)>,
) -> Sample {
    let Member { workload, cgroup, .. } = member;
    let workload = workload.clone();
    trace.charged_total = trace.files.charged(cgroup);
    let is_steady = |(old, sample): &(&Trace, &Sample)| {
        let now = signals.charged_bytes.zip(trace.charged_total);
        now.is_some() && now == sample.signals.charged_bytes.zip(old.charged_total)
    };
    let steady = last.filter(is_steady).map(|(_, sample)| sample);
    let dedicated = || {
        steady
            .filter(|_| trace.activity == Activity::Busy)
            .and_then(|it| it.cpu)
            .map_or_else(|| cgroup.dedicated(), |it| it.dedicated_millicores)
    };
    let cpu = (trace.files.cpu(cgroup, trace.throttled_above))
        .map(|cpu| Cpu { dedicated_millicores: member.dedicated.unwrap_or_else(dedicated), ..cpu });
    if let Some(sample) = steady {
        // If a busy workload has exited, the next tick finds out.
        let has_run = last.is_some_and(|(old, _)| old.counters.ran_at != trace.counters.ran_at);
        let is_busy = has_run && trace.activity == Activity::Busy;
        let populated = (sample.populated && is_busy) || member.is_populated();
        return Sample { workload, populated, cpu, signals, ..*sample };
    }
    let (populated, (memory, cache)) = (member.is_populated(), cgroup.memory(trace.charged_total));
    let swap_bytes = cgroup.swap();
    let limit_hits = cgroup.limit_hits().map(|own| own + trace.limit_hits_above);
    Sample { workload, populated, memory, cache, cpu, swap_bytes, limit_hits, signals }
}

fn signals(
    member: &Member,
    runs: &impl Fn(Probe) -> bool,
    counters: Counters,
    totals: &mut Totals,
) -> Signals {
    let Member { workload, cgroup, .. } = member;
    let offline = workload.offline.is_some();
    let seconds = |probe, nanoseconds: u64| runs(probe).then_some(nanoseconds as f64 / 1e9);
    Signals {
        charged_bytes: runs(Probe::Memory).then_some(Bytes(counters.charged)),
        stalled_seconds: seconds(Probe::Stall, counters.stalled)
            .or_else(|| cgroup.pressure("memory.pressure")),
        stalled_threads: runs(Probe::Stall).then_some(counters.stalled_threads),
        waited_seconds: seconds(Probe::Load, counters.waited)
            .or_else(|| cgroup.pressure("cpu.pressure")),
        waited_behind_offline_seconds: seconds(Probe::Load, counters.waited_behind_offline)
            .filter(|_| !offline),
        wait_caused_seconds: seconds(Probe::Load, counters.wait_caused).filter(|_| offline),
        blocker: (counters.blocker != UNPLACED).then_some(CgroupId(counters.blocker)),
        oom_kills: (runs(Probe::Oom).then_some(counters.oom_kills))
            .or_else(|| cgroup.counter("memory.events", "oom_kill")),
        disks: (runs(Probe::Disk).then(|| totals.disks.remove(&workload.id).unwrap_or_default()))
            .or_else(|| cgroup.disks()),
        waits: totals.waits.remove(&workload.id).filter(|_| !offline),
        network_bytes: (runs(Probe::Network))
            .then(|| totals.network_bytes.remove(&workload.id).unwrap_or_default()),
    }
}
