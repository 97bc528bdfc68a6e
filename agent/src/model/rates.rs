//! Each workload's signals over one interval, as the live view and an incident's page show them.

use clap::ValueEnum;
use levee_policies::interval::{Interval, Pair};
use levee_policies::snapshot::{Sample, Transfers};
use levee_policies::units::{Bytes, Name};
use serde::Serialize;

#[derive(Clone, Copy, Debug, PartialEq, ValueEnum)]
pub enum Signal {
    Memory,
    Growth,
    Cpu,
    Stall,
    Wait,
    Blame,
    Disk,
    Latency,
    Oom,
    P99,
    Network,
}

impl Signal {
    /// Returns the title of the signal's column, and an explanation of it.
    pub fn words(self) -> (&'static str, &'static str) {
        match self {
            Self::Memory => ("MEM", "memory that cannot be reclaimed"),
            Self::Growth => ("GROW", "memory charged each second"),
            Self::Cpu => ("CPU", "cores in use"),
            Self::Stall => ("STALL", "time stalled on memory"),
            Self::Wait => ("WAIT", "time waiting for a CPU"),
            Self::Blame => ("BLAME", "wait behind offline work, suffered or caused"),
            Self::Disk => ("DISK", "bytes transferred each second"),
            Self::Latency => ("LAT", "time for each disk request"),
            Self::Oom => ("OOM", "kills by the kernel"),
            Self::P99 => ("P99", "the 99th percentile of waits for a CPU"),
            Self::Network => ("NET", "bytes sent and received each second"),
        }
    }

    /// Formats a value of this signal. Any likely value takes at most five characters.
    pub fn show(self, value: f64) -> String {
        let short = |it: f64| if it < 9.95 { format!("{it:.1}") } else { format!("{it:.0}") };
        match self {
            _ if value == 0.0 => "0".into(),
            Self::Memory | Self::Growth | Self::Disk | Self::Network => {
                let (mut value, mut units) = (value / 1024.0, "KMGT".chars().peekable());
                while value >= 999.5 && units.next_if(|unit| *unit != 'T').is_some() {
                    value /= 1024.0;
                }
                short(value) + &String::from_iter(units.next())
            }
            Self::Cpu => short(value),
            Self::Stall | Self::Wait | Self::Blame => short(value * 100.0) + "%",
            Self::Latency | Self::P99 if value < 1.0 => short(value * 1e3) + "ms",
            Self::Latency | Self::P99 => short(value) + "s",
            Self::Oom => value.to_string(),
        }
    }
}

/// One workload's rates over an interval. A share is seconds of thread time per second. A figure
/// that is unknown is `None`.
#[derive(Clone, Debug, Serialize)]
pub struct Rates {
    pub name: Name,
    pub offline: bool,
    pub memory_bytes: Option<Bytes>,
    pub charged_bytes_per_second: Option<f64>,
    pub cores: Option<f64>,
    pub stalled_share: Option<f64>,
    pub waited_share: Option<f64>,
    /// The wait behind offline work that an online workload suffered, or an offline one caused.
    pub blame_share: Option<f64>,
    /// The workload that this one mostly waited behind, if it waited behind any.
    pub blocker: Option<Name>,
    pub disk_bytes_per_second: Option<f64>,
    pub disk_latency_seconds: Option<f64>,
    pub oom_kills: Option<u64>,
    /// The 99th percentile of an online workload's waits for a CPU, rounded up to the end of its bucket.
    pub wait_p99_seconds: Option<f64>,
    pub wait_behind_offline_p99_seconds: Option<f64>,
    pub sent_bytes_per_second: Option<f64>,
    pub received_bytes_per_second: Option<f64>,
}

impl Rates {
    /// Returns the rates of every workload that has processes. A new workload's rates are still unknown.
    pub fn all(interval: &Interval<'_>) -> Vec<Self> {
        let mut pairs = interval.pairs.iter().peekable();
        let rates = |sample: &Sample| {
            let pair = pairs.next_if(|pair| pair.after.workload.id == sample.workload.id);
            sample.populated.then(|| Self::of(sample, pair, interval))
        };
        interval.after.workloads.iter().filter_map(rates).collect()
    }

    fn of(sample: &Sample, pair: Option<&Pair<'_>>, interval: &Interval<'_>) -> Self {
        let rate = |total: fn(&Sample) -> Option<f64>| pair?.rate(total);
        let blame_share =
            rate(|it| it.signals.waited_behind_offline_seconds.or(it.signals.wait_caused_seconds));
        let blocker = (sample.signals.blocker.filter(|_| blame_share > Some(0.0)))
            .and_then(|id| interval.after.workloads.iter().find(|it| it.workload.id == id));
        let requests = rate(|it| on_all_disks(it, |it| Some(it.operations as f64)));
        let waiting = rate(|it| on_all_disks(it, |it| it.latency_seconds));
        let waits = pair.and_then(Pair::waits);
        Self {
            name: sample.workload.name.clone(),
            offline: sample.workload.offline.is_some(),
            memory_bytes: sample.memory.map(|usage| usage.total()),
            charged_bytes_per_second: rate(|it| Some(it.signals.charged_bytes?.0 as f64)),
            cores: pair.and_then(Pair::cores_used),
            stalled_share: rate(|it| it.signals.stalled_seconds),
            waited_share: rate(|it| it.signals.waited_seconds),
            blame_share,
            blocker: blocker.map(|it| it.workload.name.clone()),
            disk_bytes_per_second: rate(|it| on_all_disks(it, |it| Some(it.bytes.0 as f64))),
            disk_latency_seconds: waiting.zip(requests.filter(|it| *it > 0.0)).map(|(a, b)| a / b),
            oom_kills: sample.signals.oom_kills,
            wait_p99_seconds: waits.as_ref().and_then(|it| Some(it.all.p99()?.as_secs_f64())),
            wait_behind_offline_p99_seconds: waits
                .and_then(|it| Some(it.behind_offline.p99()?.as_secs_f64())),
            sent_bytes_per_second: rate(|it| Some(it.signals.network_bytes?.egress.0 as f64)),
            received_bytes_per_second: rate(|it| Some(it.signals.network_bytes?.ingress.0 as f64)),
        }
    }

    pub fn get(&self, signal: Signal) -> Option<f64> {
        match signal {
            Signal::Memory => self.memory_bytes.map(|it| it.0 as f64),
            Signal::Growth => self.charged_bytes_per_second,
            Signal::Cpu => self.cores,
            Signal::Stall => self.stalled_share,
            Signal::Wait => self.waited_share,
            Signal::Blame => self.blame_share,
            Signal::Disk => self.disk_bytes_per_second,
            Signal::Latency => self.disk_latency_seconds,
            Signal::Oom => self.oom_kills.map(|it| it as f64),
            Signal::P99 => self.wait_p99_seconds,
            Signal::Network => Some(self.sent_bytes_per_second? + self.received_bytes_per_second?),
        }
    }
}

fn on_all_disks(sample: &Sample, figure: fn(Transfers) -> Option<f64>) -> Option<f64> {
    sample.signals.disks.as_ref()?.iter().flat_map(|disk| [disk.read, disk.write]).map(figure).sum()
}
