//! Large-disk eviction: ending the job that fills a scratch disk.
//!
//! Past the warning level, each job's directories on the disk are added up, in bytes, and the
//! largest job goes if it exceeds a threshold. Levee deletes nothing, so the disk may stay full
//! afterwards. Another job then goes only if it has grown since: one full disk must not end every
//! job on it in turn.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::decision::{Eviction, Figures, Rule};
use crate::eviction::Docket;
use crate::settings::{Mode, parsed};
use crate::throttle::Part;
use crate::units::{Amount, Bytes, Name, Percent, Span};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// Each holds one directory for each job.
    pub dirs: Vec<PathBuf>,
    /// The warning level.
    #[serde(deserialize_with = "parsed")]
    pub above: Percent,
    /// The least that a victim uses: a size, or a share of the disk.
    #[serde(deserialize_with = "parsed")]
    pub min_size: Amount,
    #[serde(deserialize_with = "parsed")]
    pub scan_every: Span,
    /// The most files and directories that one scan looks at.
    pub max_entries: usize,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            mode: Mode::Enforce,
            dirs: Vec::new(),
            above: Percent(85.0),
            min_size: Amount::Share(Percent(10.0)),
            scan_every: Span::secs(30),
            max_entries: 100_000,
        }
    }
}

/// A filesystem that holds scratch directories.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// The first of them.
    pub name: Name,
    /// `MAJOR:MINOR`
    pub device: String,
    /// The same for each physical disk that it lies on.
    pub disks: Vec<String>,
    /// Without what is reserved for root.
    pub total_bytes: Bytes,
    pub used_bytes: Bytes,
}

impl Volume {
    pub fn used(&self) -> Percent {
        Percent::ratio(self.used_bytes.0 as f64, self.total_bytes.0 as f64)
    }
}

/// What each running job uses of one volume. A scan that hit its bounds has counted too little.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub volume: Volume,
    pub jobs: BTreeMap<Name, Bytes>,
}

/// The scan behind the last eviction from each volume that is still too full.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State(BTreeMap<String, BTreeMap<Name, Bytes>>);

impl State {
    /// Call once the eviction that `scan` led to has been carried out.
    pub fn evicted(&mut self, scan: Scan) {
        self.0.insert(scan.volume.device, scan.jobs);
    }

    pub fn watch<'a>(&mut self, settings: &Settings, volumes: impl Iterator<Item = &'a Volume>) {
        let has_room = |it: &&Volume| it.used() < settings.above;
        volumes.filter(has_room).for_each(|volume| drop(self.0.remove(&volume.device)));
    }
}

/// One eviction for each workload of the job that has to go.
pub fn step(state: &State, settings: &Settings, scan: &Scan, docket: &Docket<'_>) -> Vec<Eviction> {
    let Scan { volume, jobs } = scan;
    if settings.mode == Mode::Off {
        return Vec::new();
    }
    let earlier = state.0.get(&volume.device);
    let parts: Vec<_> = (docket.stoppable())
        .filter_map(|it| Some(Part { sample: it, amount: jobs.get(it.workload.job())?.0 as f64 }))
        .collect();
    let leaving = parts.iter().filter(|part| docket.is_leaving(part.sample));
    let leaving: BTreeMap<_, _> =
        leaving.filter_map(|it| jobs.get_key_value(it.sample.workload.job())).collect();
    // A victim may yet remove its files.
    let used_bytes = volume.used_bytes - leaving.into_values().copied().sum();
    if (Volume { used_bytes, ..volume.clone() }).used() < settings.above {
        return Vec::new();
    }
    let has_grown = |job, size| earlier.and_then(|it| it.get(job)).is_none_or(|then| size > then);
    let largest = (parts.iter().filter(|part| docket.may_evict(part.sample)))
        .filter_map(|part| jobs.get_key_value(part.sample.workload.job()))
        .filter(|(job, size)| {
            **size > settings.min_size.of(volume.total_bytes) && has_grown(*job, *size)
        })
        .max_by_key(|(_, size)| **size);
    let Some((job, size)) = largest else { return Vec::new() };
    let figures =
        Figures { volume: Some(volume.clone()), scratch_bytes: Some(*size), ..Figures::default() };
    docket.evict(&parts, |it| it.workload.job() == job, (Rule::Scratch, settings.mode), figures)
}
