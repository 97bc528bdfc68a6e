//! The charts of an incident's page.

use std::collections::BTreeMap;
use std::ops::Range;

use anyhow::Result;
use levee_policies::interval::Interval;
use levee_policies::units::{Bytes, Name};
use plotters::prelude::*;

use super::Recording;
use crate::model::rates::{Rates, Signal};

/// The line colours, which colour-blind readers can tell apart. A chart has at most this many lines.
const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];
const MIB: f64 = Bytes::mib(1).0 as f64;
/// The signals that are charted, each with its title and the divisor that converts it to the chart's unit.
const SIGNALS: [(Signal, &str, f64); 6] = [
    (Signal::Memory, "Memory that cannot be reclaimed, MiB", MIB),
    (Signal::Stall, "Stalled on memory, % of the time", 0.01),
    (Signal::Cpu, "CPU, cores", 1.0),
    (Signal::Blame, "Online wait behind offline work, suffered or caused, % of the time", 0.01),
    (Signal::Disk, "Disk IO, MiB a second", MIB),
    (Signal::Latency, "Disk latency, ms", 0.001),
];

type Points = Vec<(f64, f64)>;

pub struct Plot {
    pub title: &'static str,
    pub lines: Vec<(Name, RGBColor, Points)>,
}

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
    let named: Vec<_> = recording.records().filter_map(|(_, it)| it.workload.as_ref()).collect();
    let mut colours = BTreeMap::new();
    let plot = |(title, mut lines): (_, BTreeMap<Name, Points>)| {
        // No real figure is near this bound, and drawing a chart of a larger one would never finish.
        lines.values_mut().for_each(|points| points.retain(|(_, value)| value.abs() < 1e15));
        let peak = |points: &Points| points.iter().map(|it| it.1.abs()).fold(0.0, f64::max);
        let mut lines: Vec<_> =
            lines.into_iter().filter(|(_, points)| peak(points) > 0.0).collect();
        lines.sort_by(|a, b| {
            (named.contains(&&b.0).cmp(&named.contains(&&a.0)))
                .then(peak(&b.1).total_cmp(&peak(&a.1)))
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

impl Plot {
    fn points(&self) -> impl Iterator<Item = &(f64, f64)> {
        self.lines.iter().flat_map(|(.., points)| points)
    }

    /// Returns the range of seconds that covers all of `plots`.
    pub fn span(plots: &[Self]) -> Range<f64> {
        let times = || plots.iter().flat_map(Self::points).map(|it| it.0);
        times().fold(-1.0, f64::min)..times().fold(1.0, f64::max)
    }

    /// Draws the chart, with a vertical line at each of `marks`. The SVG has no text other than numbers.
    pub fn svg(&self, span: Range<f64>, marks: &[f64]) -> Result<String> {
        let values = || self.points().map(|it| it.1);
        let (least, most) = (values().fold(0.0, f64::min), values().fold(0.0, f64::max));
        let (bottom, top) = (least - (most - least) * 0.04, most + (most - least) * 0.08);
        let mut svg = String::new();
        let area = SVGBackend::with_string(&mut svg, (900, 220)).into_drawing_area();
        let mut chart = ChartBuilder::on(&area)
            .margin(8)
            .margin_right(24)
            .x_label_area_size(24)
            .y_label_area_size(64)
            .build_cartesian_2d(span, bottom..top)?;
        let mut mesh = chart.configure_mesh();
        mesh.max_light_lines(0).y_labels(6).label_style(("sans-serif", 16));
        mesh.x_label_formatter(&|it| format!("{it:+.1} s")).draw()?;
        let rule = |at: &f64| {
            PathElement::new([(*at, bottom), (*at, top)], RGBColor(213, 40, 0).stroke_width(2))
        };
        chart.draw_series(marks.iter().map(rule))?;
        for (_, colour, points) in &self.lines {
            let line = LineSeries::new(points.iter().copied(), colour.filled().stroke_width(2));
            chart.draw_series(line.point_size(if points.len() < 8 { 4 } else { 0 }))?;
        }
        area.present()?;
        drop((chart, area));
        Ok(svg)
    }
}
