//! The chart of overshoot against allocation rate.

use anyhow::Result;
use levee_tests::Samples;
use plotters::prelude::*;

use crate::guard::Guard;

/// By [`Guard`]. They stay apart for readers who are colour-blind.
const COLOURS: [RGBColor; 5] = [
    RGBColor(0, 114, 178),
    RGBColor(0, 158, 115),
    RGBColor(230, 159, 0),
    RGBColor(204, 121, 167),
    RGBColor(110, 110, 110),
];

/// Each guard's overshoots in MiB, at each rate in MiB a second.
pub fn overshoot_by_rate(curves: &[(Guard, Vec<(f64, Samples)>)]) -> Result<String> {
    let points = || curves.iter().flat_map(|(_, points)| points);
    let fastest = points().map(|(rate, _)| *rate).fold(0.0, f64::max);
    let furthest = points().map(|(_, past)| past.worst()).fold(0.0, f64::max);
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (760, 420)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption("How far a runaway job gets past the line (emulated guest)", ("sans-serif", 22))
        .margin(12)
        .x_label_area_size(48)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..fastest * 1.35, -furthest * 0.04..furthest * 1.05)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 16))
        .x_label_formatter(&|it| format!("{it:.0}"))
        .y_label_formatter(&|it| format!("{it:.0}"))
        .x_desc("Allocation rate, MiB a second")
        .y_desc("MiB past the line: worst, and median as a ring")
        .draw()?;
    for ((guard, points), colour) in curves.iter().zip(COLOURS) {
        let mut worst: Vec<_> = points.iter().map(|(rate, past)| (*rate, past.worst())).collect();
        worst.sort_by(|a, b| a.0.total_cmp(&b.0));
        // It tends to lie under the line of no guard.
        let style = colour.filled().stroke_width(if *guard == Guard::SystemdOomd { 8 } else { 3 });
        chart
            .draw_series(LineSeries::new(worst, style).point_size(4))?
            .label(guard.to_string())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        let ring = |(rate, past): &(f64, Samples)| Circle::new((*rate, past.median()), 4, colour);
        chart.draw_series(points.iter().filter(|(_, past)| past.median() >= 0.0).map(ring))?;
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::MiddleRight).label_font(("sans-serif", 16));
    legend.background_style(WHITE).draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
