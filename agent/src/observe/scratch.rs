//! How full the scratch disks are, and which job uses how much of them.
//!
//! Scanning has its own thread, since a disk may hang. A scan reads only the directories and the open
//! files of running offline jobs, and only on a disk past its warning level. It follows no link, stays on one
//! filesystem, and is bounded in entries, depth, pace and time.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_policies::scratch::{InodeScan, Scan, Settings};
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Inodes, Snapshot, Volume};
use levee_policies::units::{Bytes, Name, Percent};
use nix::sys::stat::{major, minor};
use nix::sys::statvfs::statvfs;
use walkdir::WalkDir;

use super::holdings::{UnlinkedFile, unlinked_files};
use crate::cgroup::Cgroup;
use crate::model::roster::{Roster, short_names};

const MAX_DEPTH: usize = 32;
/// A scan sleeps after this many entries, for as long as they took to read.
const STRIDE: usize = 100;
const DEADLINE: Duration = Duration::from_secs(20);
/// A reading this old says nothing about the disks.
const STALE: Duration = Duration::from_secs(60);

/// Maps the name of a scratch directory to the job that it belongs to.
pub type Owners = HashMap<Name, Name>;

/// The running jobs.
struct Jobs {
    owners: Owners,
    /// Each workload's job and cgroup.
    cgroups: Vec<(Name, Arc<Cgroup>)>,
}

#[derive(Clone, Default)]
pub struct Reading {
    /// The scratch volumes, with a `None` for each directory that cannot be read.
    pub volumes: Vec<Option<Volume>>,
    pub inodes: Vec<Inodes>,
    pub scans: Vec<Scan>,
    pub inode_scans: Vec<InodeScan>,
    pub warnings: Vec<String>,
}

impl Reading {
    pub fn has_scans(&self) -> bool {
        !self.scans.is_empty() || !self.inode_scans.is_empty()
    }
}

pub struct Scanner {
    requests: SyncSender<(Settings, Jobs)>,
    readings: Receiver<Reading>,
    latest: Option<(Reading, Instant)>,
    /// The last reading that had scans.
    scanned: Reading,
}

impl Scanner {
    pub fn start() -> Result<Self> {
        let (requests, backlog) = mpsc::sync_channel::<(Settings, Jobs)>(0);
        let (results, readings) = mpsc::channel();
        thread::Builder::new().name("scratch".into()).spawn(move || {
            let mut scanned: Option<Instant> = None;
            for (settings, jobs) in backlog {
                let is_due = scanned.is_none_or(|at| at.elapsed() >= settings.scan_every.0);
                let reading = read_for(&settings, Some(&jobs).filter(|_| is_due));
                scanned = if reading.has_scans() { Some(Instant::now()) } else { scanned };
                let _ = results.send(reading);
            }
        })?;
        Ok(Self { requests, readings, latest: None, scanned: Reading::default() })
    }

    /// Returns the last reading, with each scan only once, and asks for the next.
    pub fn poll(&mut self, settings: &Settings, snapshot: &Snapshot, roster: &Roster) -> Reading {
        if settings.dirs.is_empty() {
            return Reading::default();
        }
        if let Ok(reading) = self.readings.try_recv() {
            self.latest = Some((reading, Instant::now()));
        }
        let cgroups = roster.offline().map(|it| (it.workload.job().clone(), it.cgroup.clone()));
        let jobs = Jobs { owners: owners(snapshot, roster), cgroups: cgroups.collect() };
        // The request is dropped while the thread is busy.
        let _ = self.requests.try_send((settings.clone(), jobs));
        let unknown = || Reading { volumes: vec![None], ..Reading::default() };
        let (reading, at) = self.latest.get_or_insert_with(|| (unknown(), Instant::now()));
        if at.elapsed() >= STALE {
            let warnings = vec!["a scratch directory does not answer".into()];
            return Reading { warnings, ..unknown() };
        }
        if reading.has_scans() {
            self.scanned = reading.clone();
        }
        let without_scans =
            Reading { scans: Vec::new(), inode_scans: Vec::new(), ..reading.clone() };
        std::mem::replace(reading, without_scans)
    }

    /// Returns the last scans again. If a victim's eviction was refused, another can be chosen from
    /// them without a new scan.
    pub fn returned(&self) -> &[Scan] {
        &self.scanned.scans
    }

    /// Returns the last inode scans again, so that another victim can be chosen after a refusal.
    pub fn returned_inode_scans(&self) -> &[InodeScan] {
        &self.scanned.inode_scans
    }
}

/// Works out which job owns each scratch directory. A directory is named after a job, or after a
/// workload's cgroup with or without a unit's suffix, unless the platform names it.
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

/// Reads how full the scratch disks are. It scans only if `owners` is given, and then only their
/// directories.
pub fn read(settings: &Settings, owners: Option<&Owners>) -> Reading {
    read_for(settings, owners.map(|it| Jobs { owners: it.clone(), cgroups: Vec::new() }).as_ref())
}

fn read_for(settings: &Settings, jobs: Option<&Jobs>) -> Reading {
    let (mut reading, mut found) = (Reading::default(), BTreeMap::new());
    for dir in &settings.dirs {
        match Filesystem::of(dir) {
            Ok(it) => found.entry(it.device).or_insert((it, Vec::new())).1.push(dir),
            Err(error) => {
                reading
                    .warnings
                    .push(format!("cannot read the scratch directory {dir:?}: {error}"));
                reading.volumes.push(None);
            }
        }
    }
    let is_full = |used: Percent| settings.mode != Mode::Off && used >= settings.above;
    let needs_scan = |it: &Filesystem| is_full(it.volume.or_fuller(it.inodes.as_slice()).used());
    let full = found.values().filter(|(it, _)| needs_scan(it)).count();
    let jobs = jobs.filter(|_| full > 0);
    let unlinked = jobs.map(Jobs::unlinked_files).unwrap_or_default();
    for (filesystem, dirs) in found.into_values() {
        if let Some(jobs) = jobs.filter(|_| needs_scan(&filesystem)) {
            let mut uses =
                scan(&dirs, &jobs.owners, settings.max_entries / full, DEADLINE / full as u32);
            for (job, file) in unlinked.iter().filter(|(_, file)| file.device == filesystem.device)
            {
                uses.entry((*job).clone()).or_default().add(Use {
                    size: file.allocated,
                    inodes: 1,
                    is_cut_short: false,
                });
            }
            let Filesystem { volume, inodes, .. } = &filesystem;
            if is_full(volume.used()) {
                let jobs = uses.iter().map(|(job, it)| (job.clone(), it.size)).collect();
                reading.scans.push(Scan { volume: volume.clone(), jobs });
            }
            if let Some(inodes) = inodes.clone().filter(|it| is_full(it.used())) {
                let counts = uses.iter().map(|(job, it)| (job.clone(), it.inodes)).collect();
                uses.retain(|_, it| it.is_cut_short);
                let unfinished = Vec::from_iter(uses.into_keys());
                reading.inode_scans.push(InodeScan::new(
                    volume.clone(),
                    inodes,
                    counts,
                    &unfinished,
                ));
            }
        }
        reading.volumes.push(Some(filesystem.volume));
        reading.inodes.extend(filesystem.inodes);
    }
    reading
}

impl Jobs {
    fn unlinked_files(&self) -> Vec<(&Name, UnlinkedFile)> {
        let deadline = Instant::now() + DEADLINE;
        let in_time = self.cgroups.iter().take_while(|_| Instant::now() < deadline);
        in_time
            .flat_map(|(job, cgroup)| unlinked_files(cgroup).into_iter().map(move |it| (job, it)))
            .collect()
    }
}

struct Filesystem {
    device: u64,
    volume: Volume,
    /// The inode counts, or `None` on a filesystem that allocates inodes on demand.
    inodes: Option<Inodes>,
}

impl Filesystem {
    /// Reads the filesystem that holds `dir`. Used and total space are counted as `df` counts them.
    fn of(dir: &Path) -> std::io::Result<Self> {
        let (device, stats) = (fs::metadata(dir)?.dev(), statvfs(dir)?);
        let used_bytes =
            Bytes(stats.blocks().saturating_sub(stats.blocks_free()) * stats.fragment_size());
        let (name, number) =
            (Name::new(&dir.to_string_lossy()), format!("{}:{}", major(device), minor(device)));
        let inodes = (stats.files() > 0).then(|| Inodes {
            name: name.clone(),
            device: number.clone(),
            total: stats.files(),
            used: stats.files().saturating_sub(stats.files_free()),
        });
        let volume = Volume {
            name,
            disks: super::machine::disks_under(&number),
            device: number,
            total_bytes: used_bytes + Bytes(stats.blocks_available() * stats.fragment_size()),
            used_bytes,
        };
        Ok(Self { device, volume, inodes })
    }
}

/// The space and the inodes that a set of files uses.
#[derive(Clone, Copy, Default)]
pub(super) struct Use {
    pub size: Bytes,
    inodes: u64,
    /// Whether the scan stopped before it had seen all of the files.
    is_cut_short: bool,
}

impl Use {
    fn add(&mut self, more: Self) {
        self.size = self.size + more.size;
        self.inodes += more.inodes;
        self.is_cut_short |= more.is_cut_short;
    }
}

/// Adds up what each job uses in `dirs`. Each directory gets an equal share of `entries` and
/// `time`, so that a large one cannot hide the others.
fn scan(dirs: &[&PathBuf], owners: &Owners, entries: usize, time: Duration) -> BTreeMap<Name, Use> {
    let mut homes = Vec::new();
    let stays_below = |name: &Name| {
        Path::new(name.as_str()).components().all(|it| matches!(it, Component::Normal(_)))
    };
    for (name, job) in owners.iter().filter(|(name, _)| stays_below(name)) {
        let paths = dirs.iter().map(|dir| dir.join(name.as_str()));
        homes.extend(paths.filter(|it| it.symlink_metadata().is_ok()).map(|path| (job, path)));
    }
    let (parts, mut jobs) = (homes.len(), BTreeMap::<Name, Use>::new());
    for (job, home) in homes {
        let used = walk(&home, entries / parts, Instant::now() + time / parts as u32);
        jobs.entry(job.clone()).or_default().add(used);
    }
    jobs
}

pub(super) fn walk(home: &Path, entries: usize, deadline: Instant) -> Use {
    let walk = WalkDir::new(home).follow_root_links(false).same_file_system(true);
    let (mut linked, mut used, mut rested) = (HashSet::new(), Use::default(), Instant::now());
    for (index, entry) in walk.max_depth(MAX_DEPTH).into_iter().enumerate() {
        if index == entries || rested > deadline {
            return Use { is_cut_short: true, ..used };
        }
        if let Ok(file) = entry.and_then(|entry| entry.metadata())
            && (file.nlink() == 1 || linked.insert(file.ino()))
        {
            used.add(Use { size: Bytes(file.blocks() * 512), inodes: 1, is_cut_short: false });
        }
        if (index + 1) % STRIDE == 0 {
            thread::sleep(rested.elapsed());
            rested = Instant::now();
        }
    }
    used
}
