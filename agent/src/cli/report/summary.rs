//! A period's totals in the units and the words that a report uses.

use jiff::Timestamp;
use levee_policies::units::{Name, Percent};
use serde::Serialize;

use crate::model::audit::grounds::duration;
use crate::model::usage::{Actions, Delays, Period, Use};

const HOUR: f64 = 3600.0;
/// The most services that a table lists. The JSON has them all.
const MAX_LISTED: usize = 20;

#[derive(Serialize)]
pub struct Summary {
    /// The start and the end of what was found, in RFC 3339. They are `None` if nothing was.
    since: Option<String>,
    until: Option<String>,
    measured_seconds: f64,
    observing_seconds: f64,
    batch_cpu_hours: f64,
    batch_memory_gib_hours: f64,
    mean_cpu_percent: Option<Percent>,
    mean_memory_percent: Option<Percent>,
    jobs_finished: u64,
    jobs_parked: u64,
    parked_seconds: f64,
    jobs_evicted: u64,
    lost_cpu_seconds: f64,
    /// What a dry run, or a rule that observes, would have done.
    would_have: Actions,
    kernel_oom_kills: u64,
    pub services: Vec<Service>,
}

#[derive(Serialize)]
pub struct Service {
    name: Name,
    #[serde(flatten)]
    delays: Delays,
}

/// Returns `part` as a share of the resource's capacity, or `None` if that was not measured.
pub fn share(part: f64, resource: Use) -> Option<Percent> {
    (resource.capacity > 0.0).then(|| Percent::ratio(part, resource.capacity))
}

impl Summary {
    pub const SERVICE_COLUMNS: [&str; 4] =
        ["Service", "Waited for a CPU", "Behind batch work", "Stalled on memory"];

    pub fn of(total: Option<Period>) -> Self {
        let text =
            |milliseconds| Some(format!("{:.0}", Timestamp::from_millisecond(milliseconds).ok()?));
        let (since, until) =
            total.as_ref().map(|total| (text(total.start), text(total.end))).unwrap_or_default();
        let total = total.unwrap_or_default();
        let services = total.services_by_delay().into_iter();
        Self {
            since,
            until,
            measured_seconds: total.seconds,
            observing_seconds: total.observing_seconds,
            batch_cpu_hours: total.cpu.batch / HOUR,
            batch_memory_gib_hours: total.memory.batch / HOUR,
            mean_cpu_percent: share(total.cpu.node, total.cpu),
            mean_memory_percent: share(total.memory.node, total.memory),
            jobs_finished: total.jobs_finished,
            jobs_parked: total.done.parked,
            parked_seconds: total.done.parked_seconds,
            jobs_evicted: total.done.evicted,
            lost_cpu_seconds: total.done.lost_cpu_seconds,
            would_have: total.observed,
            kernel_oom_kills: total.kernel_oom_kills,
            services: services.map(|(name, delays)| Service { name, delays }).collect(),
        }
    }

    pub fn heading(&self) -> String {
        let Some((since, until)) = self.since.as_ref().zip(self.until.as_ref()) else {
            return "Nothing was measured in that time.".into();
        };
        let mut text =
            format!("From {since} to {until}, Levee ran for {}.", duration(self.measured_seconds));
        if self.observing_seconds > 0.0 {
            text += &format!(" For {} of that it only observed.", duration(self.observing_seconds));
        }
        text
    }

    pub fn rows(&self) -> Vec<[String; 2]> {
        let percent =
            |share: Option<Percent>| share.map_or("unknown".into(), |share| share.to_string());
        let ended = self.jobs_finished as f64 + self.jobs_evicted as f64;
        let evicted_share = Percent::ratio(self.jobs_evicted as f64, ended).0;
        let mut rows = vec![
            ("Batch CPU", format!("{:.3} core-hours", self.batch_cpu_hours)),
            ("Batch memory", format!("{:.3} GiB-hours", self.batch_memory_gib_hours)),
            ("Mean use of the node's CPU", percent(self.mean_cpu_percent)),
            ("Mean use of the node's memory", percent(self.mean_memory_percent)),
            ("Jobs finished", self.jobs_finished.to_string()),
            (
                "Jobs parked",
                format!(
                    "{} time(s), for {} in all",
                    self.jobs_parked,
                    duration(self.parked_seconds)
                ),
            ),
            (
                "Jobs evicted",
                format!("{}, or {evicted_share:.2}% of those that ended", self.jobs_evicted),
            ),
            ("Work lost", format!("{} of CPU time", duration(self.lost_cpu_seconds))),
        ];
        if self.observing_seconds > 0.0 || self.would_have != Actions::default() {
            let Actions { parked, evicted, lost_cpu_seconds, .. } = self.would_have;
            rows.push(("Would have been parked", format!("{parked} time(s)")));
            rows.push((
                "Would have been evicted",
                format!("{evicted}, losing {} of CPU time", duration(lost_cpu_seconds)),
            ));
        }
        rows.push(("Kernel OOM kills", self.kernel_oom_kills.to_string()));
        rows.into_iter().map(|(name, value)| [name.into(), value]).collect()
    }

    pub fn service_rows(&self) -> impl Iterator<Item = [String; 4]> {
        self.services.iter().take(MAX_LISTED).map(|Service { name, delays }| {
            let time = |seconds: Option<f64>| seconds.map_or("unknown".into(), duration);
            let Delays { waited_seconds, waited_behind_batch_seconds, stalled_seconds } = *delays;
            [
                name.to_string(),
                time(waited_seconds),
                time(waited_behind_batch_seconds),
                time(stalled_seconds),
            ]
        })
    }
}
