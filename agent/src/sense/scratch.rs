//! How full the scratch disks are, and which job uses how much of them.
//!
//! It has a thread of its own, since a disk may hang. A scan reads only the directories of running
//! offline jobs, and only on a disk past its warning level. It follows no link, stays on one
//! filesystem, and is bounded in entries, depth, pace and time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_policies::scratch::{Scan, Settings, Volume};
use levee_policies::settings::Mode;
use levee_policies::snapshot::Snapshot;
use levee_policies::units::{Bytes, Name};
use nix::sys::stat::{major, minor};
use nix::sys::statvfs::statvfs;
use walkdir::WalkDir;

use crate::roster::{Roster, short_names};

const MAX_DEPTH: usize = 32;
/// A scan rests after this many entries, for as long as they took.
const STRIDE: usize = 100;
const DEADLINE: Duration = Duration::from_secs(20);
/// A reading this old says nothing about the disks.
const STALE: Duration = Duration::from_secs(60);

/// The job that a directory of each name belongs to.
pub type Owners = HashMap<Name, Name>;

#[derive(Default)]
pub struct Reading {
    /// `None` for a directory that cannot be read.
    pub volumes: Vec<Option<Volume>>,
    pub scans: Vec<Scan>,
    pub warnings: Vec<String>,
}

pub struct Scanner {
    requests: SyncSender<(Settings, Owners)>,
    readings: Receiver<Reading>,
    latest: Option<(Reading, Instant)>,
    /// The scans that were returned last.
    returned: Vec<Scan>,
}

impl Scanner {
    pub fn start() -> Result<Self> {
        let (requests, backlog) = mpsc::sync_channel::<(Settings, Owners)>(0);
        let (results, readings) = mpsc::channel();
        thread::Builder::new().name("scratch".into()).spawn(move || {
            let mut scanned: Option<Instant> = None;
            for (settings, owners) in backlog {
                let is_due = scanned.is_none_or(|at| at.elapsed() >= settings.scan_every.0);
                let reading = read(&settings, Some(&owners).filter(|_| is_due));
                scanned = if reading.scans.is_empty() { scanned } else { Some(Instant::now()) };
                let _ = results.send(reading);
            }
        })?;
        Ok(Self { requests, readings, latest: None, returned: Vec::new() })
    }

    /// Returns the last reading, with each scan only once, and asks for the next.
    pub fn poll(&mut self, settings: &Settings, snapshot: &Snapshot, roster: &Roster) -> Reading {
        if settings.dirs.is_empty() {
            return Reading::default();
        }
        if let Ok(reading) = self.readings.try_recv() {
            self.latest = Some((reading, Instant::now()));
        }
        // It is refused while the thread is busy.
        let _ = self.requests.try_send((settings.clone(), owners(snapshot, roster)));
        let unknown = || Reading { volumes: vec![None], ..Reading::default() };
        let (reading, at) = self.latest.get_or_insert_with(|| (unknown(), Instant::now()));
        if at.elapsed() >= STALE {
            let warnings = vec!["a scratch directory does not answer".into()];
            return Reading { warnings, ..unknown() };
        }
        let (volumes, warnings) = (reading.volumes.clone(), reading.warnings.clone());
        if !reading.scans.is_empty() {
            self.returned = reading.scans.clone();
        }
        Reading { volumes, scans: std::mem::take(&mut reading.scans), warnings }
    }

    /// For a scan whose victim was refused, so that another can be chosen without a new one.
    pub fn returned(&self) -> &[Scan] {
        &self.returned
    }
}

/// A directory is named after a job, or after a workload's cgroup, with or without a unit's suffix,
/// unless its platform names it.
fn owners(snapshot: &Snapshot, roster: &Roster) -> Owners {
    let mut owners = Owners::new();
    for workload in snapshot.running_offline().map(|it| &it.workload) {
        if let Some(terms) = roster.member(workload.id).and_then(|it| it.terms.as_ref()) {
            owners.extend(terms.scratch_dir.clone().map(|dir| (dir, workload.job().clone())));
            continue;
        }
        let [own, bare] = short_names(&workload.name);
        let names = [own, bare, workload.job().as_str()];
        owners.extend(names.map(|name| (Name::new(name), workload.job().clone())));
    }
    owners
}

/// Scans only if it is given `owners`.
pub fn read(settings: &Settings, owners: Option<&Owners>) -> Reading {
    let (mut reading, mut found) = (Reading::default(), BTreeMap::new());
    for dir in &settings.dirs {
        match volume(dir) {
            Ok(it) => found.entry(it.device.clone()).or_insert((it, Vec::new())).1.push(dir),
            Err(error) => {
                reading
                    .warnings
                    .push(format!("cannot read the scratch directory {dir:?}: {error}"));
                reading.volumes.push(None);
            }
        }
    }
    let is_full = |volume: &Volume| settings.mode != Mode::Off && volume.used() >= settings.above;
    let full = found.values().filter(|(volume, _)| is_full(volume)).count();
    for (volume, dirs) in found.into_values() {
        if let Some(owners) = owners.filter(|_| is_full(&volume)) {
            let jobs = scan(&dirs, owners, settings.max_entries / full, DEADLINE / full as u32);
            reading.scans.push(Scan { volume: volume.clone(), jobs });
        }
        reading.volumes.push(Some(volume));
    }
    reading
}

/// Used and total as `df` has them.
fn volume(dir: &Path) -> std::io::Result<Volume> {
    let (device, stats) = (fs::metadata(dir)?.dev(), statvfs(dir)?);
    let used_bytes =
        Bytes(stats.blocks().saturating_sub(stats.blocks_free()) * stats.fragment_size());
    let device = format!("{}:{}", major(device), minor(device));
    Ok(Volume {
        name: Name::new(&dir.to_string_lossy()),
        disks: super::machine::disks_under(&device),
        device,
        total_bytes: used_bytes + Bytes(stats.blocks_available() * stats.fragment_size()),
        used_bytes,
    })
}

/// Each directory gets an equal part of the bounds, so that one cannot hide the others.
fn scan(
    dirs: &[&PathBuf],
    owners: &Owners,
    entries: usize,
    time: Duration,
) -> BTreeMap<Name, Bytes> {
    let mut homes = Vec::new();
    let stays_below = |name: &Name| {
        Path::new(name.as_str()).components().all(|it| matches!(it, Component::Normal(_)))
    };
    for (name, job) in owners.iter().filter(|(name, _)| stays_below(name)) {
        let paths = dirs.iter().map(|dir| dir.join(name.as_str()));
        homes.extend(paths.filter(|it| it.symlink_metadata().is_ok()).map(|path| (job, path)));
    }
    let (parts, mut jobs) = (homes.len(), BTreeMap::new());
    for (job, home) in homes {
        let size = size(&home, entries / parts, Instant::now() + time / parts as u32);
        jobs.entry(job.clone()).and_modify(|sum| *sum = *sum + size).or_insert(size);
    }
    jobs
}

fn size(home: &Path, entries: usize, deadline: Instant) -> Bytes {
    let walk = WalkDir::new(home).follow_root_links(false).same_file_system(true);
    let (mut linked, mut blocks, mut rested) = (HashSet::new(), 0, Instant::now());
    for (index, entry) in walk.max_depth(MAX_DEPTH).into_iter().take(entries).enumerate() {
        if let Ok(file) = entry.and_then(|entry| entry.metadata())
            && (file.nlink() == 1 || linked.insert(file.ino()))
        {
            blocks += file.blocks();
        }
        if (index + 1) % STRIDE == 0 {
            thread::sleep(rested.elapsed());
            rested = Instant::now();
            if rested > deadline {
                break;
            }
        }
    }
    Bytes(blocks * 512)
}
