//! Summarising measurements, and printing them beside their targets.

use anyhow::{Result, ensure};
use comfy_table::{Table, presets};

/// Every statistic of no samples is NaN, which meets no target.
#[derive(Default)]
pub struct Samples(Vec<f64>);

impl Samples {
    pub fn add(&mut self, sample: f64) {
        self.0.insert(self.0.partition_point(|it| *it < sample), sample);
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    /// By nearest rank.
    pub fn quantile(&self, share: f64) -> f64 {
        let rank = (share * self.0.len() as f64).ceil() as usize;
        self.0.get(rank.saturating_sub(1)).copied().unwrap_or(f64::NAN)
    }

    pub fn median(&self) -> f64 {
        self.quantile(0.5)
    }

    pub fn worst(&self) -> f64 {
        self.quantile(1.0)
    }
}

pub fn table<const N: usize>(header: [&str; N], rows: Vec<[String; N]>) -> String {
    Table::new().load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows).to_string()
}

#[derive(Default)]
pub struct Scorecard {
    rows: Vec<[String; 4]>,
    missed: usize,
}

impl Scorecard {
    pub fn at_most(&mut self, what: &str, value: f64, target: f64, unit: &str) {
        self.judge(what, value, unit, format!("at most {target} {unit}"), value <= target);
    }

    pub fn at_least(&mut self, what: &str, value: f64, target: f64, unit: &str) {
        self.judge(what, value, unit, format!("at least {target} {unit}"), value >= target);
    }

    /// A figure that has no target.
    pub fn note(&mut self, what: &str, value: f64, unit: &str) {
        let value = format!("{} {unit}", (value * 100.0).round() / 100.0);
        self.rows.push([what.into(), value, String::new(), String::new()]);
    }

    fn judge(&mut self, what: &str, value: f64, unit: &str, target: String, met: bool) {
        self.note(what, value, unit);
        if let Some([.., goal, verdict]) = self.rows.last_mut() {
            (*goal, *verdict) = (target, if met { "met" } else { "MISSED" }.into());
        }
        self.missed += usize::from(!met);
    }

    /// Prints the table, and fails if a target was missed.
    pub fn finish(self) -> Result<()> {
        println!("\n{}", table(["Measure", "Result", "Target", ""], self.rows));
        ensure!(self.missed == 0, "{} target(s) missed", self.missed);
        Ok(())
    }
}
