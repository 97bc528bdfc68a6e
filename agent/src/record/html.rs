//! Pages with charts, which need no script, no network and no other file.

use std::ops::Range;

use anyhow::Result;
use levee_policies::units::Name;
use maud::{DOCTYPE, Markup, PreEscaped, html};
use plotters::prelude::*;

/// The line colours, which colour-blind readers can tell apart. A chart has at most this many lines.
pub const COLOURS: [RGBColor; 6] = [
    RGBColor(0, 114, 178),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(204, 121, 167),
    RGBColor(86, 180, 233),
    RGBColor(90, 90, 90),
];

pub fn document(title: &str, body: Markup) -> String {
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head {
                meta charset="utf-8";
                meta name="viewport" content="width=device-width, initial-scale=1";
                meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'";
                title { (title) }
                style { (PreEscaped(include_str!("page.css"))) }
            }
            body { (body) }
        }
    };
    page.into_string()
}

pub type Points = Vec<(f64, f64)>;

pub struct Plot {
    pub title: &'static str,
    pub lines: Vec<(Name, RGBColor, Points)>,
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

    /// Draws the chart with its title and legend, and a vertical line at each of `marks`. `label`
    /// writes a time on the axis.
    pub fn figure(
        &self,
        span: Range<f64>,
        marks: &[f64],
        label: &dyn Fn(&f64) -> String,
    ) -> Result<Markup> {
        Ok(html! {
            figure {
                figcaption { (self.title) }
                (PreEscaped(self.svg(span, marks, label)?))
                ul.legend {
                    @for (name, RGBColor(red, green, blue), _) in &self.lines {
                        li { i style={ "background: rgb(" (red) "," (green) "," (blue) ")" } {} (name) }
                    }
                }
            }
        })
    }

    /// The SVG has no text other than numbers and times.
    fn svg(
        &self,
        span: Range<f64>,
        marks: &[f64],
        label: &dyn Fn(&f64) -> String,
    ) -> Result<String> {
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
        mesh.x_label_formatter(label).draw()?;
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
