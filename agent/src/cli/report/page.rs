//! A report as one HTML page with charts.

use anyhow::Result;
use jiff::Timestamp;
use levee_policies::units::Name;
use maud::html;

use super::summary::{Summary, share};
use crate::model::usage::{Delays, Period};
use crate::record::html::{COLOURS, Plot, Points, document};

/// Neighbouring periods are added up until a line has no more points than this.
const MAX_POINTS: usize = 300;

/// A line's name, and its value in a period.
type Line = (&'static str, fn(&Period) -> Option<f64>);

const CHARTS: [(&str, &[Line]); 4] = [
    (
        "Memory in use, % of the node",
        &[
            ("all work", |period| Some(share(period.memory.node, period.memory)?.0)),
            ("batch work", |period| Some(share(period.memory.batch, period.memory)?.0)),
        ],
    ),
    (
        "CPU in use, % of the node",
        &[
            ("all work", |period| Some(share(period.cpu.node, period.cpu)?.0)),
            ("batch work", |period| Some(share(period.cpu.batch, period.cpu)?.0)),
        ],
    ),
    (
        "Jobs a minute",
        &[
            ("finished", |period| per_minute(period, period.jobs_finished as f64)),
            ("evicted", |period| per_minute(period, period.done.evicted as f64)),
            ("parked", |period| per_minute(period, period.done.parked as f64)),
            ("would have been evicted", |period| {
                per_minute(period, period.observed.evicted as f64)
            }),
        ],
    ),
    (
        "Services' delays, seconds a minute",
        &[
            ("waiting for a CPU", |period| delay(period, |delays| delays.waited_seconds)),
            ("waiting behind batch work", |period| {
                delay(period, |delays| delays.waited_behind_batch_seconds)
            }),
            ("stalled on memory", |period| delay(period, |delays| delays.stalled_seconds)),
        ],
    ),
];

fn per_minute(period: &Period, total: f64) -> Option<f64> {
    (period.seconds > 0.0).then(|| total * 60.0 / period.seconds)
}

fn delay(period: &Period, kind: fn(&Delays) -> Option<f64>) -> Option<f64> {
    per_minute(period, period.services.values().filter_map(kind).reduce(|a, b| a + b)?)
}

pub fn render(summary: &Summary, periods: &[Period]) -> Result<String> {
    let groups = periods.chunks(periods.len().div_ceil(MAX_POINTS).max(1));
    let groups = Vec::from_iter(groups.filter_map(Period::sum));
    // Times on the axis are seconds from the start.
    let first = groups.first().map_or(0.0, |period| period.start as f64);
    let label = |seconds: &f64| match Timestamp::from_millisecond((first + seconds * 1e3) as i64) {
        Ok(time) => time.strftime("%m-%d %H:%M").to_string(),
        Err(_) => String::new(),
    };
    let points = |value: fn(&Period) -> Option<f64>| {
        let point = |period: &Period| Some(((period.end as f64 - first) / 1e3, value(period)?));
        // No real figure is near this bound, and drawing a chart of a larger one would never finish.
        Points::from_iter(
            groups.iter().filter_map(point).filter(|(at, value)| at.abs().max(value.abs()) < 1e12),
        )
    };
    let plot = |(title, lines): (&'static str, &[Line])| {
        let lines = lines
            .iter()
            .zip(COLOURS)
            .map(|((name, value), colour)| (Name::new(name), colour, points(*value)));
        let lines = Vec::from_iter(
            lines.filter(|(.., points)| points.iter().any(|(_, value)| *value > 0.0)),
        );
        (!lines.is_empty()).then_some(Plot { title, lines })
    };
    let plots = Vec::from_iter(CHARTS.into_iter().filter_map(plot));
    let charts = plots.iter().map(|plot| plot.figure(Plot::span(&plots), &[], &label));
    let charts: Vec<_> = charts.collect::<Result<_>>()?;
    let body = html! {
        h1 { "Levee report" }
        p.lead { (summary.heading()) }
        table { @for [name, value] in summary.rows() { tr { th { (name) } td { (value) } } } }
        h2 { "Services" }
        table {
            tr { @for title in Summary::SERVICE_COLUMNS { th { (title) } } }
            @for row in summary.service_rows() { tr { @for cell in row { td { (cell) } } } }
        }
        h2 { "Over time" }
        p.quiet { "Times are in UTC. A line that stays at zero is left out." }
        @for chart in charts { (chart) }
    };
    Ok(document("Levee report", body))
}
