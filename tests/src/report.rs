//! Summarising measurements, and printing them beside their targets.

use anyhow::{Result, ensure};
use comfy_table::{Row, Table, presets};
use serde::Serialize;
use serde_json::{Map, Value, json};

/// Begins a line that `xtask` saves as a file: then come its name, and its text as a JSON string.
const FILE_MARKER: &str = "LEVEE-FILE";

/// Every statistic of no samples is NaN, which meets no target.
#[derive(Clone, Default, Serialize)]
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

    /// The mean, and half the width of its 95% confidence interval. It needs five samples or more.
    pub fn mean_within(&self) -> (f64, f64) {
        // Student's t for the fewest samples of each range, which is on the safe side for more.
        let t = match self.0.len() {
            0..5 => f64::NAN,
            5..8 => 2.776,
            8..20 => 2.365,
            _ => 2.093,
        };
        let count = self.0.len() as f64;
        let mean = self.0.iter().sum::<f64>() / count;
        let variance = self.0.iter().map(|it| (it - mean).powi(2)).sum::<f64>() / (count - 1.0);
        (mean, t * (variance / count).sqrt())
    }
}

impl FromIterator<f64> for Samples {
    fn from_iter<I: IntoIterator<Item = f64>>(all: I) -> Self {
        let mut samples = Self::default();
        all.into_iter().for_each(|sample| samples.add(sample));
        samples
    }
}

/// Has `xtask` save a file under `target/bench`. A guest has no other way out.
pub fn publish(name: &str, text: &str) {
    println!("{FILE_MARKER} {name} {}", json!(text));
}

pub fn table(header: impl Into<Row>, rows: Vec<impl Into<Row>>) -> String {
    Table::new().load_style(presets::ASCII_MARKDOWN).set_header(header).add_rows(rows).to_string()
}

#[derive(Serialize)]
struct Score {
    measure: String,
    value: f64,
    unit: String,
    target: Option<String>,
    met: Option<bool>,
}

#[derive(Default)]
pub struct Scorecard {
    scores: Vec<Score>,
    details: Map<String, Value>,
}

impl Scorecard {
    pub fn at_most(&mut self, what: &str, value: f64, target: f64, unit: &str) {
        let goal = format!("at most {} {unit}", rounded(target));
        self.add(what, (value, unit), Some((goal, value <= target)));
    }

    pub fn at_least(&mut self, what: &str, value: f64, target: f64, unit: &str) {
        let goal = format!("at least {} {unit}", rounded(target));
        self.add(what, (value, unit), Some((goal, value >= target)));
    }

    /// A figure that has no target.
    pub fn note(&mut self, what: &str, value: f64, unit: &str) {
        self.add(what, (value, unit), None);
    }

    /// For the JSON alone.
    pub fn detail(&mut self, key: &str, value: impl Serialize) {
        self.details.insert(key.into(), json!(value));
    }

    fn add(&mut self, what: &str, (value, unit): (f64, &str), verdict: Option<(String, bool)>) {
        let (target, met) = verdict.unzip();
        self.scores.push(Score { measure: what.into(), value, unit: unit.into(), target, met });
    }

    /// Prints the table, publishes it as `name.json`, and fails if a target was missed.
    pub fn finish(mut self, name: &str) -> Result<()> {
        let row = |Score { measure, value, unit, target, met }: &Score| {
            let verdict = met.map_or("", |met| if met { "met" } else { "MISSED" });
            let value = format!("{} {unit}", rounded(*value));
            [measure.clone(), value, target.clone().unwrap_or_default(), verdict.into()]
        };
        println!(
            "\n{}",
            table(["Measure", "Result", "Target", ""], self.scores.iter().map(row).collect())
        );
        self.details.insert("scores".into(), json!(self.scores));
        publish(&format!("{name}.json"), &serde_json::to_string(&self.details)?);
        let missed = self.scores.iter().filter(|score| score.met == Some(false)).count();
        ensure!(missed == 0, "{missed} target(s) missed");
        Ok(())
    }
}

fn rounded(value: f64) -> f64 {
    (value * 100.0).round() / 100.0
}
