//! The chart of each arm's memory use through one cycle of the service.

use anyhow::Result;
use plotters::prelude::*;

use crate::arm::{Arm, Run};
use crate::service::CYCLE;

/// The colours stay apart for readers who are colour-blind.
fn colour(arm: Arm) -> RGBColor {
    match arm {
        Arm::Alone => RGBColor(110, 110, 110),
        Arm::Unguarded => RGBColor(204, 121, 167),
        Arm::Fixed => RGBColor(230, 159, 0),
        Arm::Earlyoom => RGBColor(0, 158, 115),
        Arm::Levee => RGBColor(0, 114, 178),
    }
}

/// Draws each arm's first run.
pub fn memory_over_time(arms: &[(Arm, Vec<Run>)]) -> Result<String> {
    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, (820, 460)).into_drawing_area();
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(&area)
        .caption(
            "A queue of jobs beside a service that swells (emulated guest)",
            ("sans-serif", 22),
        )
        .margin(12)
        .x_label_area_size(48)
        .y_label_area_size(60)
        .build_cartesian_2d(0.0..CYCLE.as_secs_f64(), 0.0..102.0)?;
    chart
        .configure_mesh()
        .max_light_lines(0)
        .label_style(("sans-serif", 16))
        .x_label_formatter(&|seconds| format!("{seconds:.0}"))
        .y_label_formatter(&|percent| format!("{percent:.0}"))
        .x_desc("Seconds")
        .y_desc("Memory in use, % of the node")
        .draw()?;
    for (arm, run) in arms.iter().filter_map(|(arm, runs)| Some((arm, runs.first()?))) {
        let label = match arm {
            Arm::Alone => "The service alone".into(),
            _ => format!("{arm}: {} jobs finished, {} lost", run.finished, run.lost),
        };
        let style = colour(*arm).stroke_width(if *arm == Arm::Levee { 3 } else { 2 });
        let points = run.levels.iter().map(|level| (level.seconds, level.memory));
        chart
            .draw_series(LineSeries::new(points, style))?
            .label(label)
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    let mut legend = chart.configure_series_labels();
    legend.position(SeriesLabelPosition::Coordinate(12, 185)).label_font(("sans-serif", 16));
    legend.background_style(WHITE).draw()?;
    area.present()?;
    drop((chart, area));
    Ok(svg)
}
