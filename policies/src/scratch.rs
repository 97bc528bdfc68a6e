//! Large-disk eviction: evicting the job that fills a scratch disk.
//!
//! Past the warning level, each job's directories and unlinked files on the disk are added up, and
//! the largest job is evicted if it exceeds a threshold. Bytes and inodes are judged separately, by
//! the same rule. Levee deletes nothing, so the disk may stay full afterwards. Another job is then
//! evicted only if it has grown since: one full disk must not evict every job on it in turn.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::{Deserialize, Serialize};

use crate::decision::{Eviction, Figures, Rule};
use crate::eviction::EvictionContext;
use crate::settings::{Mode, parsed};
use crate::throttle::Part;
use crate::units::{Amount, Bytes, Name, Percent, Span};

pub use crate::snapshot::{Inodes, Volume};

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    #[serde(deserialize_with = "parsed")]
    pub mode: Mode,
    /// The scratch directories. Each holds one subdirectory for each job.
    pub dirs: Vec<PathBuf>,
    /// The warning level: how full a disk must be before it is scanned and a job is evicted.
    #[serde(deserialize_with = "parsed")]
    pub above: Percent,
    /// The least that a job must use to be evicted: a size, or a share of the disk.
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

/// What each running job uses of one volume. A scan that hit its bounds has counted too little.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Scan {
    pub volume: Volume,
    pub jobs: BTreeMap<Name, Bytes>,
}

/// How many inodes each running job has on one volume.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct InodeScan {
    pub volume: Volume,
    pub inodes: Inodes,
    pub jobs: BTreeMap<Name, u64>,
}

impl InodeScan {
    /// Builds the result of a scan from its counts. A job in `unfinished` has more files than a
    /// scan may look at, so those jobs are assumed to share equally the inodes that were not seen.
    pub fn new(
        volume: Volume,
        inodes: Inodes,
        mut jobs: BTreeMap<Name, u64>,
        unfinished: &[Name],
    ) -> Self {
        let unseen = inodes.used.saturating_sub(jobs.values().sum());
        for job in unfinished {
            *jobs.entry(job.clone()).or_default() += unseen / unfinished.len() as u64;
        }
        Self { volume, inodes, jobs }
    }

    /// Converts the scan to bytes, with each inode standing for an equal part of the volume.
    pub fn in_bytes(&self) -> Scan {
        let size =
            |count: &u64| self.volume.total_bytes.times(*count as f64 / self.inodes.total as f64);
        let volume = Volume {
            device: inode_key(&self.inodes),
            used_bytes: size(&self.inodes.used),
            ..self.volume.clone()
        };
        Scan {
            volume,
            jobs: self.jobs.iter().map(|(job, count)| (job.clone(), size(count))).collect(),
        }
    }
}

/// Returns the key that keeps a volume's inodes apart from its bytes in [`State`].
fn inode_key(inodes: &Inodes) -> String {
    format!("{} inodes", inodes.device)
}

/// The scan behind the last eviction from each volume that is still too full.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct State(BTreeMap<String, BTreeMap<Name, Bytes>>);

impl State {
    /// Remembers a scan. Call it once the eviction that the scan led to has been carried out.
    pub fn evicted(&mut self, scan: Scan) {
        self.0.insert(scan.volume.device, scan.jobs);
    }

    pub fn watch<'a>(&mut self, settings: &Settings, volumes: impl Iterator<Item = &'a Volume>) {
        let has_room = |it: &&Volume| it.used() < settings.above;
        volumes.filter(has_room).for_each(|volume| drop(self.0.remove(&volume.device)));
    }

    pub fn watch_inodes(&mut self, settings: &Settings, inodes: &[Inodes]) {
        let has_room = inodes.iter().filter(|it| it.used() < settings.above);
        has_room.for_each(|it| drop(self.0.remove(&inode_key(it))));
    }
}

/// Chooses the job to evict from a volume that is running out of inodes, as [`step`] does for space.
pub fn step_inodes(
    state: &State,
    settings: &Settings,
    scan: &InodeScan,
    context: &EvictionContext<'_>,
) -> Vec<Eviction> {
    let figures = |job: &Name, _| Figures {
        inodes: Some(scan.inodes.clone()),
        scratch_inodes: scan.jobs.get(job).copied(),
        ..Figures::default()
    };
    evict_largest(state, settings, &scan.in_bytes(), figures, context)
}

/// Chooses the job to evict from a volume that is too full, and returns an eviction for each of its
/// workloads.
pub fn step(
    state: &State,
    settings: &Settings,
    scan: &Scan,
    context: &EvictionContext<'_>,
) -> Vec<Eviction> {
    let figures = |_: &Name, size| Figures {
        volume: Some(scan.volume.clone()),
        scratch_bytes: Some(size),
        ..Figures::default()
    };
    evict_largest(state, settings, scan, figures, context)
}

fn evict_largest(
    state: &State,
    settings: &Settings,
    Scan { volume, jobs }: &Scan,
    figures: impl Fn(&Name, Bytes) -> Figures,
    context: &EvictionContext<'_>,
) -> Vec<Eviction> {
    if settings.mode == Mode::Off {
        return Vec::new();
    }
    let earlier = state.0.get(&volume.device);
    let parts: Vec<_> = (context.stoppable())
        .filter_map(|it| Some(Part { sample: it, amount: jobs.get(it.workload.job())?.0 as f64 }))
        .collect();
    let leaving = parts.iter().filter(|part| context.is_leaving(part.sample));
    let leaving: BTreeMap<_, _> =
        leaving.filter_map(|it| jobs.get_key_value(it.sample.workload.job())).collect();
    // A victim may yet remove its files.
    let used_bytes = volume.used_bytes - leaving.into_values().copied().sum();
    if (Volume { used_bytes, ..volume.clone() }).used() < settings.above {
        return Vec::new();
    }
    let has_grown = |job, size| earlier.and_then(|it| it.get(job)).is_none_or(|then| size > then);
    let largest = (parts.iter().filter(|part| context.may_evict(part.sample)))
        .filter_map(|part| jobs.get_key_value(part.sample.workload.job()))
        .filter(|(job, size)| {
            **size > settings.min_size.of(volume.total_bytes) && has_grown(*job, *size)
        })
        .max_by_key(|(_, size)| **size);
    let Some((job, size)) = largest else { return Vec::new() };
    let figures = figures(job, *size);
    context.evict(&parts, |it| it.workload.job() == job, (Rule::Scratch, settings.mode), figures)
}
