//! The metrics, rendered from the latest status. A figure that is unknown has no series.

use std::collections::BTreeMap;
use std::fmt;
use std::sync::Arc;

use levee_policies::decision::Rule;
use levee_policies::snapshot::{Sample, Transfers};
use levee_policies::taints::Taint;
use levee_policies::units::Bytes;
use prometheus_client::collector::Collector;
use prometheus_client::encoding::{DescriptorEncoder, MetricEncoder, NoLabelSet, text};
use prometheus_client::metrics::MetricType::{self, Counter, Gauge};
use prometheus_client::registry::Registry;

use crate::probes::Mechanism;
use crate::reflex::PoolStatus;
use crate::status::Status;

type Labels = Vec<(&'static str, String)>;

pub fn render(status: Arc<Status>) -> Result<String, fmt::Error> {
    let mut registry = Registry::with_prefix("levee");
    registry.register_collector(Box::new(Metrics(status)));
    let mut page = String::new();
    text::encode(&mut page, &registry).map(|()| page)
}

#[derive(Debug)]
struct Metrics(Arc<Status>);

impl Collector for Metrics {
    fn encode(&self, encoder: DescriptorEncoder<'_>) -> fmt::Result {
        let mut page = Page(encoder);
        agent(&mut page, &self.0)?;
        actions(&mut page, &self.0)?;
        pools(&mut page, &self.0.memory.pools)?;
        workloads(&mut page, &self.0.workloads)?;
        disks(&mut page, &self.0.workloads)
    }
}

/// A value. Whole numbers are written without a decimal point.
#[derive(Clone, Copy)]
enum Value {
    Whole(i64),
    Real(f64),
}

impl Value {
    fn encode(self, kind: MetricType, mut to: MetricEncoder<'_>) -> fmt::Result {
        match (kind, self) {
            (Counter, Self::Whole(it)) => {
                to.encode_counter::<NoLabelSet, _, u64>(&it.unsigned_abs(), None)
            }
            (Counter, Self::Real(it)) => to.encode_counter::<NoLabelSet, _, u64>(&it, None),
            (_, Self::Whole(it)) => to.encode_gauge(&it),
            (_, Self::Real(it)) => to.encode_gauge(&it),
        }
    }
}

fn whole(count: impl TryInto<i64>) -> Value {
    Value::Whole(count.try_into().unwrap_or(i64::MAX))
}

fn bytes(amount: Bytes) -> Value {
    whole(amount.0)
}

struct Page<'a>(DescriptorEncoder<'a>);

impl Page<'_> {
    fn family(
        &mut self,
        kind: MetricType,
        name: &str,
        help: &str,
        series: impl IntoIterator<Item = (Labels, Value)>,
    ) -> fmt::Result {
        let mut family = self.0.encode_descriptor(name, help, None, kind)?;
        for (labels, value) in series {
            value.encode(kind, family.encode_family(&labels)?)?;
        }
        Ok(())
    }

    fn single(&mut self, kind: MetricType, name: &str, help: &str, value: Value) -> fmt::Result {
        value.encode(kind, self.0.encode_descriptor(name, help, None, kind)?)
    }
}

#[rustfmt::skip]
fn agent(page: &mut Page<'_>, status: &Status) -> fmt::Result {
    let version = vec![("version", status.version.clone())];
    page.family(Gauge, "build_info", "The agent's version.", [(version, whole(1))])?;
    page.single(Gauge, "ready", "1 once protection is armed.", whole(status.not_ready.is_none()))?;
    page.single(Gauge, "dry_run", "1 in a dry run.", whole(status.dry_run))?;
    page.single(Gauge, "warnings", "Warnings that `levee status` lists.", whole(status.warnings.len()))?;
    let probes = status.probes.iter().map(|state| {
        let labels = vec![("probe", state.probe.to_string()), ("mechanism", state.mechanism.to_string())];
        (labels, whole(state.mechanism != Mechanism::Files))
    });
    page.family(Gauge, "probe_up", "1 if the probe runs, 0 if files stand in for it.", probes)?;
    let lost = status.totals.lost.iter().map(|(kind, count)| (vec![("kind", kind.clone())], whole(*count)));
    page.family(Counter, "lost", "Alarms, counts, holds, events and records that were dropped.", lost)?;
    page.single(Counter, "ticks", "Rounds of the control loop.", whole(status.totals.ticks))?;
    page.single(Counter, "reflex_wakeups", "Times that the probe woke the reflex.", whole(status.memory.wakeups_total))
}

#[rustfmt::skip]
fn actions(page: &mut Page<'_>, Status { totals, memory, taints, .. }: &Status) -> fmt::Result {
    let by_rule = |counts: &BTreeMap<Rule, u64>| {
        Rule::ALL.map(|rule| (vec![("rule", rule.to_string())], whole(counts.get(&rule).copied().unwrap_or(0))))
    };
    page.single(Counter, "evictions", "Workloads ended, by any rule.", whole(totals.evictions.values().sum::<u64>()))?;
    page.family(Counter, "rule_evictions", "Workloads ended, by rule.", by_rule(&totals.evictions))?;
    page.family(Counter, "observed_evictions", "Workloads that would have been ended.", by_rule(&totals.observed_evictions))?;
    page.single(Counter, "holds", "Times that a process was held.", whole(memory.holds_total))?;
    page.single(Gauge, "held_processes", "Processes that are held.", whole(memory.held_processes))?;
    page.single(Gauge, "stuck_victims", "Victims that have outlived their deadline.", whole(memory.stuck_victims))?;
    page.single(Counter, "drop_offs", "DropOffs that began.", whole(totals.drop_offs))?;
    page.single(Counter, "kernel_oom_kills", "Processes that the kernel's OOM killer ended.", whole(totals.kernel_oom_kills))?;
    let taints = Taint::ALL.map(|taint| {
        (vec![("taint", taint.to_string())], whole(taints.iter().any(|active| active.taint == taint)))
    });
    page.family(Gauge, "taint", "1 while the taint is set.", taints)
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

fn identity(Sample { workload, .. }: &Sample) -> Labels {
    let class = if workload.offline.is_some() { "offline" } else { "online" };
    vec![("workload", workload.name.to_string()), ("class", class.into())]
}

#[rustfmt::skip]
fn workloads(page: &mut Page<'_>, samples: &[Sample]) -> fmt::Result {
    let mut family = |kind, name, help, value: fn(&Sample) -> Option<Value>| {
        page.family(kind, name, help, samples.iter().filter_map(|it| Some((identity(it), value(it)?))))
    };
    family(Gauge, "workload_memory_bytes", "Memory that cannot be reclaimed.", |it| Some(bytes(it.memory?.total())))?;
    family(Counter, "workload_charged_bytes", "Memory charged, cache included.", |it| it.signals.charged_bytes.map(bytes))?;
    family(Counter, "workload_stalled_seconds", "Thread time in memory stalls.", |it| it.signals.stalled_seconds.map(Value::Real))?;
    family(Counter, "workload_waited_seconds", "Thread time on a run queue.", |it| it.signals.waited_seconds.map(Value::Real))?;
    family(Counter, "workload_waited_behind_offline_seconds", "The part of that behind offline work.", |it| it.signals.waited_behind_offline_seconds.map(Value::Real))?;
    family(Counter, "workload_wait_caused_seconds", "Time that online work waited behind it.", |it| it.signals.wait_caused_seconds.map(Value::Real))?;
    family(Counter, "workload_oom_kills", "Its processes that the kernel killed.", |it| it.signals.oom_kills.map(whole))
}

#[rustfmt::skip]
fn disks(page: &mut Page<'_>, samples: &[Sample]) -> fmt::Result {
    let mut rows = Vec::new();
    for sample in samples {
        for disk in sample.signals.disks.iter().flatten() {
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
