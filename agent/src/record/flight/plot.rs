//! The charts of an incident's page.

use std::collections::BTreeMap;

use levee_policies::interval::Interval;
use levee_policies::units::{Bytes, Name};
use plotters::style::RGBColor;

use super::Recording;
use crate::model::rates::{Rates, Signal};
use crate::record::html::{COLOURS, Plot, Points};

const MIB: f64 = Bytes::mib(1).0 as f64;
/// The signals that are charted, each with its title and the divisor that converts it to the chart's unit.
const SIGNALS: [(Signal, &str, f64); 8] = [
    (Signal::Memory, "Memory that cannot be reclaimed, MiB", MIB),
    (Signal::Stall, "Stalled on memory, % of the time", 0.01),
    (Signal::Cpu, "CPU, cores", 1.0),
    (Signal::Blame, "Online wait behind offline work, suffered or caused, % of the time", 0.01),
    (Signal::P99, "The 99th percentile of waits for a CPU, ms", 0.001),
    (Signal::Network, "Sent and received, Mbit/s", 1e6 / 8.0),
    (Signal::Disk, "Disk IO, MiB a second", MIB),
    (Signal::Latency, "Disk latency, ms", 0.001),
];

/// Returns the charts of a recording, leaving out those that have nothing to show.
pub fn plots(recording: &Recording) -> Vec<Plot> {
    let mut headroom = BTreeMap::<_, Points>::new();
    let mut signals = SIGNALS.map(|_| BTreeMap::<_, Points>::new());
    for pass in recording.passes() {
        let point = (recording.seconds(pass.at), pass.pool.headroom().0 as f64 / MIB);
        headroom.entry(pass.pool.name.clone()).or_default().push(point);
        // A runaway job may start and be killed between two ticks, so plot the candidates too.
        for candidate in pass.candidates.iter().flatten() {
            let point = candidate.usage.map(|it| (point.0, it.total().0 as f64 / MIB));
            signals[0].entry(candidate.workload.name.clone()).or_default().extend(point);
        }
    }
    for (before, after, _) in recording.ticks() {
        for rates in Interval::between(&before, &after).iter().flat_map(Rates::all) {
            for ((signal, _, unit), lines) in SIGNALS.iter().zip(&mut signals) {
                let point = rates.get(*signal).map(|it| (recording.seconds(after.at), it / unit));
                lines.entry(rates.name.clone()).or_default().extend(point);
            }
        }
    }
    // A chart has room for few lines. Whoever grew comes first, and then those that were acted on.
    let records = || recording.records().map(|(_, record)| record);
    let growers =
        Vec::from_iter(records().filter_map(|record| Some(&record.figures.grower.as_ref()?.name)));
    let named = Vec::from_iter(records().filter_map(|record| record.workload.as_ref()));
    let interest = |name: &Name| (growers.contains(&name), named.contains(&name));
    let mut colours = BTreeMap::new();
    let plot = |(title, mut lines): (_, BTreeMap<Name, Points>)| {
        // No real figure is near this bound, and drawing a chart of a larger one would never finish.
        lines.values_mut().for_each(|points| points.retain(|(_, value)| value.abs() < 1e15));
        let peak = |points: &Points| points.iter().map(|it| it.1.abs()).fold(0.0, f64::max);
        let mut lines: Vec<_> =
            lines.into_iter().filter(|(_, points)| peak(points) > 0.0).collect();
        lines.sort_by(|a, b| {
            interest(&b.0).cmp(&interest(&a.0)).then(peak(&b.1).total_cmp(&peak(&a.1)))
        });
        lines.truncate(COLOURS.len());
        lines.iter_mut().for_each(|(_, points)| points.sort_by(|a, b| a.0.total_cmp(&b.0)));
        (!lines.is_empty()).then(|| Plot { title, lines: paint(lines, &mut colours) })
    };
    let others = SIGNALS.map(|(_, title, _)| title).into_iter().zip(signals);
    [("Headroom: available memory less the reserve, MiB", headroom)]
        .into_iter()
        .chain(others)
        .filter_map(plot)
        .collect()
}

/// Gives each line a colour. A workload keeps the colour that it had in an `earlier` chart, unless
/// that is taken in this one.
fn paint(
    mut lines: Vec<(Name, Points)>,
    earlier: &mut BTreeMap<Name, RGBColor>,
) -> Vec<(Name, RGBColor, Points)> {
    lines.sort_by_key(|(name, _)| !earlier.contains_key(name));
    let mut free = COLOURS.to_vec();
    let colour = |(name, points): (Name, Points)| {
        let own = free.iter().position(|it| earlier.get(&name) == Some(it));
        let colour = free.remove(own.unwrap_or(0));
        earlier.entry(name.clone()).or_insert(colour);
        (name, colour, points)
    };
    lines.into_iter().map(colour).collect()
}
