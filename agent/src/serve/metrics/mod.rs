//! The metrics, rendered from the latest status. A figure that is unknown has no series.

mod network;
mod page;
mod waits;

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use levee_policies::capacity::{Expected, Outlook, Resources, Verdict};
use levee_policies::decision::Rule;
use levee_policies::snapshot::{Limit, Sample, Transfers};
use levee_policies::taints::Taint;
use procfs::process::Process;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, text};
use prometheus_client::metrics::MetricType::{Counter, Gauge};
use prometheus_client::registry::Registry;

use self::page::{Labels, Page, Value, bytes, whole};
use crate::model::status::{Mechanism, PoolStatus, ProbeCost, Status, Worst};

pub use crate::model::config::metrics::Settings;

/// The most disks that have series for one workload. Those with the most bytes transferred are chosen.
const MAX_DISKS: usize = 8;

pub fn render(status: Arc<Status>) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("levee");
    registry.register_collector(Box::new(Metrics(status)));
    // A buffer that grew from nothing would leave its smaller copies in the heap.
    let mut page = String::with_capacity(crate::sys::LARGE_BLOCK);
    text::encode(&mut page, &registry).map(|()| page)
}

#[derive(Debug)]
struct Metrics(Arc<Status>);

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut page = Page(encoder);
        agent(&mut page, &self.0)?;
        cost(&mut page, &self.0)?;
        actions(&mut page, &self.0)?;
        throttles(&mut page, &self.0)?;
        node(&mut page, &self.0)?;
        capacity(&mut page, &self.0)?;
        self.0.outlook.iter().try_for_each(|it| outlook(&mut page, it))?;
        pools(&mut page, &self.0.memory.pools)?;
        census(&mut page, &self.0)?;
        let exported: Vec<_> =
            self.0.exported.iter().map(|it| &self.0.snapshot.workloads[*it]).collect();
        workloads(&mut page, &exported)?;
        waits::histograms(&mut page, &exported)?;
        network::link(&mut page, &self.0)?;
        network::workloads(&mut page, &exported)?;
        disks(&mut page, &exported)
    }
}

#[rustfmt::skip]
fn agent(page: &mut Page<'_>, status: &Status) -> fmt::Result {
    let version = vec![("version", status.version.clone())];
    page.family(Gauge, "build_info", "The agent's version.", [(version, whole(1))])?;
    page.single(Gauge, "ready", "1 once protection is armed.", whole(status.not_ready.is_none()))?;
    page.single(Gauge, "dry_run", "1 in a dry run.", whole(status.dry_run))?;
    page.single(Gauge, "paused", "1 during a pause.", whole(status.paused))?;
    page.single(Gauge, "config_ok", "0 if the last reload was refused.", whole(status.config_ok))?;
    page.single(Gauge, "warnings", "Warnings that `levee status` lists.", whole(status.warnings.len()))?;
    let probes = status.probes.iter().map(|state| {
        let labels = vec![("probe", state.probe.to_string()), ("mechanism", state.mechanism.to_string())];
        (labels, whole(state.mechanism != Mechanism::Files))
    });
    page.family(Gauge, "probe_up", "1 if the probe runs, 0 if files stand in for it.", probes)?;
    let lost = status.totals.lost.iter().map(|(kind, count)| (vec![("kind", kind.clone())], whole(*count)));
    page.family(Counter, "lost", "Alarms, counts, holds, events, records, recordings and notices that were dropped, and charges too deep to place.", lost)
}

#[rustfmt::skip]
fn cost(page: &mut Page<'_>, status: &Status) -> fmt::Result {
    let by_probe = |value: fn(&ProbeCost) -> Value| status.probe_costs.iter().map(move |it| (vec![("probe", it.probe.to_string())], value(it)));
    page.family(Counter, "probe_runs", "Times that the probe ran.", by_probe(|it| whole(it.runs)))?;
    page.family(Counter, "probe_run_seconds", "Time spent in the probe, estimated from one run in 61.", by_probe(|it| Value::Real(it.seconds)))?;
    if let Ok(stat) = Process::myself().and_then(|me| me.stat()) {
        let seconds = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
        page.single(Counter, "agent_cpu_seconds", "CPU time that the agent has used.", Value::Real(seconds))?;
        page.single(Gauge, "agent_resident_bytes", "The agent's resident memory.", whole(stat.rss * procfs::page_size()))?;
    }
    page.single(Counter, "reflex_passes", "Passes of the reflex, for an alarm or the timer.", whole(status.memory.passes_total))?;
    page.single(Counter, "reflex_latency_seconds", "Time from an alarm or the timer to the end of a pass, added up.", Value::Real(status.memory.latency_seconds_total))?;
    page.single(Counter, "ticks", "Rounds in which the control loop measured the node.", whole(status.totals.ticks))?;
    let Worst { latency_seconds, pass_seconds } = status.memory.worst;
    page.single(Gauge, "reflex_worst_latency_seconds", "The longest time from an alarm or the timer to the end of a pass.", Value::Real(latency_seconds))?;
    page.single(Gauge, "reflex_worst_pass_seconds", "The longest pass of the reflex.", Value::Real(pass_seconds))?;
    page.single(Counter, "reflex_wakeups", "Times that the probe woke the reflex.", whole(status.memory.wakeups_total))
}

#[rustfmt::skip]
fn actions(page: &mut Page<'_>, Status { totals, memory, taints, eviction_budget, .. }: &Status) -> fmt::Result {
    let by_rule = |counts: &BTreeMap<Rule, u64>| {
        Rule::ALL.map(|rule| (vec![("rule", rule.to_string())], whole(counts.get(&rule).copied().unwrap_or(0))))
    };
    let evicted = totals.evictions.values().sum::<u64>();
    page.single(Counter, "evictions", "Workloads evicted, by any rule.", whole(evicted))?;
    page.single(Counter, "offline_workloads", "Offline workloads that have been seen running.", whole(totals.offline_workloads))?;
    let rate = evicted as f64 / totals.offline_workloads.max(1) as f64;
    page.single(Gauge, "eviction_ratio", "The share of offline workloads that were evicted.", Value::Real(rate))?;
    page.single(Gauge, "eviction_budget", "Evictions that the budget still allows.", whole(*eviction_budget))?;
    page.single(Counter, "refused_evictions", "Evictions that the budget did not allow.", whole(totals.refused_evictions))?;
    page.family(Counter, "rule_evictions", "Workloads evicted, by rule.", by_rule(&totals.evictions))?;
    page.family(Counter, "observed_evictions", "Workloads that would have been evicted.", by_rule(&totals.observed_evictions))?;
    page.single(Counter, "holds", "Times that a workload was frozen, or a process stopped, at a memory line.", whole(memory.holds_total))?;
    page.single(Gauge, "held_processes", "Processes that are held.", whole(memory.held_processes))?;
    page.single(Gauge, "backing_off_workloads", "Workloads that are kept frozen because their job keeps causing a shortage.", whole(memory.backing_off.len()))?;
    page.single(Counter, "parks", "Times that a job was parked.", whole(totals.parks))?;
    page.single(Gauge, "parked_workloads", "Workloads that are frozen until there is room for them.", whole(memory.parked.len()))?;
    page.single(Counter, "reclaimed_cache_bytes", "Page cache that was reclaimed from offline work to keep memory free.", bytes(memory.reclaimed_cache_bytes))?;
    page.single(Gauge, "stuck_victims", "Victims that have outlived their deadline.", whole(memory.stuck_victims))?;
    page.single(Counter, "drop_offs", "DropOffs that began.", whole(totals.drop_offs))?;
    page.single(Counter, "kernel_oom_kills", "Processes that the kernel's OOM killer killed.", whole(totals.kernel_oom_kills))?;
    page.single(Counter, "node_oom_kills", "Kernel OOM kills for which the node, or a shared limit, had run out.", whole(totals.node_oom_kills))?;
    page.single(Counter, "no_reliefs", "Times that a rule found that evicting does not help.", whole(totals.no_reliefs))?;
    let taints = Taint::ALL.map(|taint| {
        (vec![("taint", taint.to_string())], whole(taints.iter().any(|active| active.taint == taint)))
    });
    page.family(Gauge, "taint", "1 while the taint is set.", taints)
}

#[rustfmt::skip]
fn throttles(page: &mut Page<'_>, status @ Status { totals, throttles, snapshot, .. }: &Status) -> fmt::Result {
    let series = |kind: &str, value| (vec![("kind", kind.to_owned())], value);
    let count = |kind| match kind {
        "network" => network::limiting_directions(status),
        _ => throttles.iter().filter(|it| it.limit.kind() == kind).count(),
    };
    let in_force = Limit::KINDS.map(|kind| series(kind, whole(count(kind))));
    let pool = throttles.iter().find_map(|it| if let Limit::CpuPool { cpus } = &it.limit { Some(cpus.len() as f64) } else { None });
    if let Some(cpus) = pool.or(snapshot.cpu.map(|cpu| cpu.cores)) {
        page.single(Gauge, "offline_cpus", "The CPUs that offline work may run on: those of its pool, or all.", Value::Real(cpus))?;
    }
    page.family(Gauge, "active_throttles", "Limits that are in force.", in_force)?;
    let kinds = Limit::KINDS.into_iter().filter(|kind| !["idle", "memory"].contains(kind));
    let begun = kinds.map(|kind| series(kind, whole(totals.throttles.get(kind).copied().unwrap_or(0))));
    page.family(Counter, "throttles", "Throttles that began.", begun)
}

#[rustfmt::skip]
fn node(page: &mut Page<'_>, status: &Status) -> fmt::Result {
    let labels = Vec::from(status.attributes.texts().map(|(key, it)| (key, it.unwrap_or_default().to_owned())));
    page.family(Gauge, "node_info", "The node's attributes.", [(labels, whole(1))])?;
    if let Some(seconds) = status.reference_seconds {
        page.single(Gauge, "cpu_reference_seconds", "The CPU time that a fixed piece of arithmetic takes here.", Value::Real(seconds))?;
    }
    page.single(Gauge, "load_per_core", "Average load, without what limits hold back.", Value::Real(status.load_per_core))?;
    let used = status.scratch.iter().map(|it| (vec![("dir", it.name.to_string())], Value::Real(it.used().0 / 100.0)));
    page.family(Gauge, "scratch_used_ratio", "How full each scratch disk is.", used)?;
    let inodes = status.scratch_inodes.iter().map(|it| (vec![("dir", it.name.to_string())], Value::Real(it.used().0 / 100.0)));
    page.family(Gauge, "scratch_inodes_used_ratio", "The share of each scratch disk's inodes that is in use.", inodes)?;
    let heavy = status.disk_heavy_jobs.iter().map(|job| (vec![("name", job.to_string())], whole(1)));
    page.family(Gauge, "disk_heavy_job", "The latest jobs that were evicted for filling a scratch disk.", heavy)
}

#[rustfmt::skip]
fn capacity(page: &mut Page<'_>, status: &Status) -> fmt::Result {
    let (Some(capacity), Some(gain)) = (&status.capacity, status.gain) else { return Ok(()) };
    let mut both = |name: &str, help, amounts: Resources| {
        page.single(Gauge, &format!("{name}_cores"), help, Value::Real(amounts.cpu_millicores.cores()))?;
        page.single(Gauge, &format!("{name}_bytes"), help, bytes(amounts.memory_bytes))
    };
    both("capacity", "What the node offers for offline work.", capacity.offered)?;
    both("capacity_earned", "What the node would offer without plans and taints.", capacity.earned)?;
    both("offline_use", "What offline work uses.", capacity.offline_use)?;
    both("gain", "The part of offline work's use that is owed to overcommit.", gain)?;
    let verdicts = [("cpu", capacity.cpu_verdict), ("memory", capacity.memory_verdict)].into_iter().flat_map(|(resource, latest)| {
        Verdict::ALL.map(|it| (vec![("resource", resource.into()), ("verdict", it.to_string())], whole(it == latest)))
    });
    page.family(Gauge, "capacity_verdict", "1 for each resource's latest verdict.", verdicts)?;
    page.single(Gauge, "capacity_plans", "Plans that are in force.", whole(capacity.plans.len()))
}

#[rustfmt::skip]
fn outlook(page: &mut Page<'_>, Outlook { cpu, memory, stranded_millicores }: &Outlook) -> fmt::Result {
    page.single(Gauge, "stranded_cores", "Idle CPU that more offline work could not use, for lack of memory.", Value::Real(stranded_millicores.cores()))?;
    for (name, expected) in [("forecast_cores", cpu), ("forecast_bytes", memory)] {
        expected.iter().try_for_each(|it| page.single(Gauge, name, "The forecast of online work's peak within the horizon.", Value::Real(it.peak)))?;
    }
    let mut by_resource = |name, help, value: fn(Expected) -> Option<f64>| {
        let series = [("cpu", *cpu), ("memory", *memory)].into_iter().filter_map(|(resource, it)| Some((vec![("resource", resource.into())], Value::Real(value(it?)?))));
        page.family(Gauge, name, help, series)
    };
    by_resource("forecast_miss_ratio", "The share of the last days' forecasts that online use exceeded.", |it| it.miss_ratio)?;
    by_resource("reclaim_chance_ratio", "The chance that online work will need some of what offline work uses, within the horizon.", |it| Some(it.reclaim_chance))
}

#[rustfmt::skip]
fn pools(page: &mut Page<'_>, pools: &[PoolStatus]) -> fmt::Result {
    let mut gauge = |name, help, value: fn(&PoolStatus) -> Option<Value>| {
        let series = pools.iter().filter_map(|it| Some((vec![("pool", it.pool.name.to_string())], value(it)?)));
        page.family(Gauge, name, help, series)
    };
    gauge("memory_total_bytes", "The pool's size.", |it| Some(bytes(it.pool.total_bytes)))?;
    gauge("memory_available_bytes", "Free and reclaimable memory.", |it| Some(bytes(it.pool.available_bytes)))?;
    gauge("memory_reserve_bytes", "Memory that offline work may not take.", |it| Some(bytes(it.pool.reserve_bytes)))?;
    gauge("memory_headroom_bytes", "Available memory less the reserve.", |it| Some(whole(it.pool.headroom().0)))?;
    gauge("memory_time_left_seconds", "Until the reserve, while headroom falls.", |it| it.outlook.seconds_left.map(Value::Real))?;
    gauge("memory_drop_off", "1 during a DropOff.", |it| Some(whole(it.outlook.drop_off.is_some())))?;
    gauge("memory_unrelieved", "1 while no eviction can restore the reserve.", |it| Some(whole(it.unrelieved)))
}

#[rustfmt::skip]
fn census(page: &mut Page<'_>, Status { snapshot, exported, .. }: &Status) -> fmt::Result {
    let workloads = &snapshot.workloads;
    let count = |offline| whole(workloads.iter().filter(|it| it.populated && it.workload.offline.is_some() == offline).count());
    let counts = [("offline", true), ("online", false)].map(|(class, offline)| (vec![("class", class.into())], count(offline)));
    page.family(Gauge, "workloads", "Workloads that have processes.", counts)?;
    page.single(Gauge, "unexported_workloads", "Workloads that have no series, for the cap or since theirs expired.", whole(workloads.len() - exported.len()))
}

fn identity(Sample { workload, .. }: &Sample) -> Labels {
    let class = if workload.offline.is_some() { "offline" } else { "online" };
    vec![("workload", workload.name.to_string()), ("class", class.into())]
}

#[rustfmt::skip]
fn workloads(page: &mut Page<'_>, samples: &[&Sample]) -> fmt::Result {
    let mut family = |kind, name, help, value: fn(&Sample) -> Option<Value>| {
        page.family(kind, name, help, samples.iter().filter_map(|it| Some((identity(it), value(it)?))))
    };
    family(Gauge, "workload_memory_bytes", "Memory that cannot be reclaimed.", |it| Some(bytes(it.memory?.total())))?;
    family(Counter, "workload_charged_bytes", "Memory charged, cache included.", |it| it.signals.charged_bytes.map(bytes))?;
    family(Counter, "workload_refaulted_bytes", "File pages read again soon after being reclaimed.", |it| Some(bytes(it.cache?.refaulted_bytes)))?;
    family(Counter, "workload_cpu_seconds", "CPU time used.", |it| Some(Value::Real(it.cpu?.used_seconds)))?;
    family(Counter, "workload_stalled_seconds", "Thread time in memory stalls.", |it| it.signals.stalled_seconds.map(Value::Real))?;
    family(Counter, "workload_waited_seconds", "Thread time on a run queue.", |it| it.signals.waited_seconds.map(Value::Real))?;
    family(Counter, "workload_waited_behind_offline_seconds", "Time that the workload waited for a CPU behind offline work.", |it| it.signals.waited_behind_offline_seconds.map(Value::Real))?;
    family(Counter, "workload_wait_caused_seconds", "Time that online work waited behind it.", |it| it.signals.wait_caused_seconds.map(Value::Real))?;
    family(Counter, "workload_oom_kills", "The workload's processes that the kernel killed.", |it| it.signals.oom_kills.map(whole))
}

#[rustfmt::skip]
fn disks(page: &mut Page<'_>, samples: &[&Sample]) -> fmt::Result {
    let mut rows = Vec::new();
    for sample in samples {
        let mut disks: Vec<_> = sample.signals.disks.iter().flatten().collect();
        disks.sort_by_key(|disk| Reverse(disk.read.bytes + disk.write.bytes));
        for disk in disks.into_iter().take(MAX_DISKS) {
            for (direction, transfers) in [("read", disk.read), ("write", disk.write)] {
                let mut labels = identity(sample);
                labels.extend([("device", disk.device.clone()), ("direction", direction.into())]);
                rows.push((labels, transfers));
            }
        }
    }
    let mut counter = |name, help, value: fn(&Transfers) -> Option<Value>| {
        page.family(Counter, name, help, rows.iter().filter_map(|(labels, it)| Some((labels.clone(), value(it)?))))
    };
    counter("workload_disk_bytes", "Bytes transferred.", |it| Some(bytes(it.bytes)))?;
    counter("workload_disk_operations", "Requests completed.", |it| Some(whole(it.operations)))?;
    counter("workload_disk_latency_seconds", "The requests' latencies, added up.", |it| it.latency_seconds.map(Value::Real))
}
