//! Who did what on each disk during one interval.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};

use crate::interval::Interval;
use crate::snapshot::{Direction, Sample, Transfers};
use crate::units::{CgroupId, Percent};

/// A rate of IO, in bytes and operations per second.
#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Flow {
    pub bytes: f64,
    pub operations: f64,
}

impl Flow {
    pub fn sum(flows: impl Iterator<Item = Self>) -> Self {
        flows.fold(Self::default(), |a, b| Self {
            bytes: a.bytes + b.bytes,
            operations: a.operations + b.operations,
        })
    }

    /// Returns this flow's share of `whole`, by bytes or by operations, whichever is more, since a
    /// disk can run out of either.
    pub fn share_of(self, whole: Self) -> f64 {
        let share = |part, whole| Percent::ratio(part, whole).0 / 100.0;
        share(self.bytes, whole.bytes).max(share(self.operations, whole.operations))
    }
}

/// One workload's reads, or its writes.
pub struct Stream<'a> {
    pub sample: &'a Sample,
    pub direction: Direction,
    pub flow: Flow,
    /// The mean latency of its requests, in seconds.
    pub latency: Option<f64>,
}

pub type StreamId = (CgroupId, Direction);

impl Stream<'_> {
    pub fn id(&self) -> StreamId {
        (self.sample.workload.id, self.direction)
    }
}

#[derive(Default)]
pub struct Traffic<'a> {
    /// The share of the time for which the disk had requests.
    pub busy: Percent,
    /// All of the disk's IO, including what belongs to no workload, such as a filesystem's journal.
    pub total: Flow,
    /// The streams of the online workloads that matter.
    pub online: Vec<Stream<'a>>,
    pub offline: Vec<Stream<'a>>,
}

impl<'a> Traffic<'a> {
    /// Returns the traffic of each readable disk on which some workload completed a request.
    pub fn by_disk(interval: &Interval<'a>) -> BTreeMap<&'a str, Self> {
        let mut disks = BTreeMap::<_, Self>::new();
        for pair in &interval.pairs {
            let (Some(before), Some(after)) =
                (&pair.before.signals.disks, &pair.after.signals.disks)
            else {
                continue;
            };
            for (disk, direction) in after.iter().flat_map(|it| Direction::ALL.map(|d| (it, d))) {
                let earlier = before.iter().find(|it| it.device == disk.device);
                let then = earlier.map_or(Transfers::NONE, |it| it.transfers(direction));
                let done = disk.transfers(direction).since(then);
                if done.operations == 0 {
                    continue;
                }
                let (sample, flow) = (pair.after, flow(done, interval.seconds));
                let stream = Stream { sample, direction, flow, latency: done.mean_latency() };
                let traffic = disks.entry(disk.device.as_str()).or_default();
                match sample.workload.offline {
                    None if interval.after.is_service(&sample.workload) => {
                        traffic.online.push(stream)
                    }
                    Some(_) if sample.populated => traffic.offline.push(stream),
                    _ => {}
                }
            }
        }
        disks.retain(|device, traffic| {
            let Some((busy, done)) = interval.device(device) else { return false };
            (traffic.busy, traffic.total) = (busy, flow(done, interval.seconds));
            true
        });
        disks
    }

    pub fn online_flow(&self) -> Flow {
        Flow::sum(self.online.iter().map(|stream| stream.flow))
    }

    pub fn online_writes(&self) -> f64 {
        let writes = self.online.iter().filter(|stream| stream.direction == Direction::Write);
        writes.map(|stream| stream.flow.operations).sum()
    }

    /// The share of the disk's work that came from the offline streams that `counts` picks.
    pub fn offline_share(&self, counts: impl Fn(&Stream<'_>) -> bool) -> f64 {
        let counted = self.offline.iter().filter(|stream| counts(stream));
        Flow::sum(counted.map(|stream| stream.flow)).share_of(self.total)
    }
}

fn flow(done: Transfers, seconds: f64) -> Flow {
    Flow { bytes: done.bytes.0 as f64 / seconds, operations: done.operations as f64 / seconds }
}
