//! Finding and reading recordings. Each is JSON lines, named after the record that began it.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Read};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use levee_policies::snapshot::Snapshot;
use levee_policies::units::{Bytes, Moment};

use super::entry::{Entry, Header, Pass, Start, Tick};
use crate::model::audit::Record;
use crate::sys::state_dir::{Versioned, json_lines};

pub const FORMAT: u32 = 1;
/// The largest size of one recording.
pub const MAX_SIZE: Bytes = Bytes::mib(64);
const EXTENSION: &str = "jsonl";

pub fn path(dir: &Path, id: &str) -> PathBuf {
    dir.join(id).with_extension(EXTENSION)
}

/// Parses the id in a recording's file name. An id is a timestamp in hexadecimal.
fn number(file: &Path) -> Option<u64> {
    let stem = file.file_stem().filter(|_| file.extension().is_some_and(|it| it == EXTENSION))?;
    u64::from_str_radix(stem.to_str()?, 16).ok()
}

/// Returns the paths of the recordings in `dir`, oldest first.
pub fn list(dir: &Path) -> Result<Vec<PathBuf>> {
    let entries = match fs::read_dir(dir) {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        entries => entries.with_context(|| format!("reading {}", dir.display()))?,
    };
    let mut files: Vec<_> =
        entries.flatten().map(|it| it.path()).filter(|it| number(it).is_some()).collect();
    files.sort_by_key(|file| number(file));
    Ok(files)
}

/// Finds the recording that contains an audit record. That is the last recording to have begun by
/// the time of the record, or else the next one.
pub fn find(dir: &Path, id: &str) -> Result<Option<PathBuf>> {
    let (files, wanted) = (list(dir)?, u64::from_str_radix(id, 16).ok());
    let next = files.partition_point(|file| number(file) <= wanted);
    let holds = |file: &PathBuf| {
        Recording::read(file).is_ok_and(|it| it.records().any(|(_, it)| it.id == id))
    };
    Ok(files.into_iter().take(next + 1).skip(next.saturating_sub(1)).find(holds))
}

pub struct Recording {
    pub header: Header,
    pub(super) start: Start,
    entries: Vec<Entry>,
    pub damage: Option<Damage>,
}

/// The lines of a recording that could not be understood, and have been left out.
#[derive(Clone, Copy, Debug)]
pub struct Damage {
    pub first_line: usize,
    pub lines: usize,
}

impl Recording {
    /// Reads a recording. Only its first line must be intact. An unfinished last line does not
    /// count as damage, since it may still be being written.
    pub fn read(file: &Path) -> Result<Self> {
        let failed = || format!("cannot read {} as a recording", file.display());
        let opened = File::open(file).with_context(failed)?;
        ensure!(
            opened.metadata()?.len() <= MAX_SIZE.0,
            "{}: it is larger than {MAX_SIZE}",
            failed()
        );
        Self::parse(json_lines(BufReader::new(opened.take(MAX_SIZE.0)))).with_context(failed)
    }

    fn parse(lines: impl Iterator<Item = io::Result<(usize, Vec<u8>)>>) -> Result<Self> {
        let mut lines = lines.peekable();
        let (number, first) = lines.next().context("it is empty")??;
        let header = Versioned::parse(&first, FORMAT).with_context(|| format!("line {number}"))?;
        let (mut entries, mut damage) = (Vec::new(), None);
        let mut skip =
            |first_line| damage.get_or_insert(Damage { first_line, lines: 0 }).lines += 1;
        let (number, second) = lines.next().context("it has one line")??;
        let start = serde_json::from_slice::<Start>(&second).inspect_err(|_| skip(number));
        while let Some(line) = lines.next() {
            let (number, text) = line?;
            match serde_json::from_slice(&text) {
                Ok(entry) => entries.push(entry),
                Err(error) if error.is_eof() && lines.peek().is_none() => {}
                Err(_) => skip(number),
            }
        }
        Ok(Self { header, start: start.unwrap_or_default(), entries, damage })
    }

    /// Returns the seconds from the incident's first record to `at`.
    pub fn seconds(&self, at: Moment) -> f64 {
        (at.0 as f64 - self.header.at.0 as f64) / 1e9
    }

    pub fn records(&self) -> impl Iterator<Item = (Moment, &Record)> {
        self.entries.iter().filter_map(|entry| match entry {
            Entry::Record(at, record) => Some((*at, &**record)),
            _ => None,
        })
    }

    /// The record that began the incident.
    pub fn cause(&self) -> Option<&Record> {
        self.records().map(|(_, record)| record).find(|record| record.id == self.header.id)
    }

    pub(super) fn passes(&self) -> impl Iterator<Item = &Pass> {
        self.entries.iter().filter_map(|entry| match entry {
            Entry::Pass(pass) => Some(&**pass),
            _ => None,
        })
    }

    /// Returns each tick, with the snapshots from before and after it.
    pub(super) fn ticks(&self) -> impl Iterator<Item = (Arc<Snapshot>, Arc<Snapshot>, &Tick)> {
        let mut latest = self.start.snapshot.clone();
        self.entries.iter().filter_map(move |entry| {
            let Entry::Tick(tick) = entry else { return None };
            let after = Arc::new(tick.snapshot(&latest));
            Some((std::mem::replace(&mut latest, after.clone()), after, &**tick))
        })
    }
}
