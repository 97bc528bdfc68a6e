//! Writing recordings on a thread of their own, and keeping their total within its bound.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::Receiver;

use anyhow::{Result, ensure};
use levee_policies::units::Bytes;
use serde::Serialize;
use tracing::warn;

use super::entry::{Entry, Header, Start};
use super::files::{self, FORMAT, MAX_SIZE};
use crate::sys::state_dir::{Versioned, create_private_dir, private_file};
use crate::sys::worker::Worker;

const BACKLOG: usize = 64;

/// The next lines of one recording.
pub struct Batch {
    pub id: String,
    pub beginning: Option<(Header, Arc<Start>)>,
    pub entries: Vec<Arc<Entry>>,
    /// The most disk space that all recordings together may use.
    pub max_size: Bytes,
}

/// Starts the writer thread. Its count of losses is the number of recordings that it could not
/// write in full.
pub fn start(dir: PathBuf) -> io::Result<Worker<Batch>> {
    Worker::start("recorder", BACKLOG, move |backlog: Receiver<Batch>, lost| {
        let mut broken = String::new();
        for batch in backlog {
            if batch.id != broken
                && let Err(error) = append(&dir, &batch)
            {
                warn!("the recording of {} ends early: {error:#}", batch.id);
                lost.fetch_add(1, Relaxed);
                broken = batch.id;
            }
        }
    })
}

/// Appends a batch to its recording. If that fails, no part of the batch stays in the file.
fn append(dir: &Path, batch: &Batch) -> Result<()> {
    create_private_dir(dir)?;
    let path = files::path(dir, &batch.id);
    let file = private_file().append(true).open(&path)?;
    let length = file.metadata()?.len();
    let written = write(BufWriter::new(&file), batch).map_err(Into::into);
    written.and_then(|()| prune(dir, &path, batch.max_size)).inspect_err(|_| {
        let _ = if length == 0 { fs::remove_file(&path) } else { file.set_len(length) };
    })
}

fn write(mut out: impl Write, Batch { beginning, entries, .. }: &Batch) -> io::Result<()> {
    fn line(out: &mut impl Write, value: &impl Serialize) -> io::Result<()> {
        serde_json::to_writer(&mut *out, value)?;
        out.write_all(b"\n")
    }
    if let Some((header, start)) = beginning {
        line(&mut out, &Versioned { format: FORMAT, content: header })?;
        line(&mut out, start)?;
    }
    entries.iter().try_for_each(|entry| line(&mut out, entry))?;
    out.flush()
}

/// Removes the oldest recordings until all fit.
fn prune(dir: &Path, current: &Path, max_size: Bytes) -> Result<()> {
    let size = |file: &Path| Bytes(fs::metadata(file).map_or(0, |it| it.len()));
    let (mut total, most) = (size(current), max_size.min(MAX_SIZE));
    ensure!(total <= most, "it would be larger than {most}");
    for file in files::list(dir)?.iter().rev().filter(|file| *file != current) {
        total = total + size(file);
        if total > max_size {
            fs::remove_file(file)?;
        }
    }
    Ok(())
}
