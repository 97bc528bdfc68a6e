//! Writing recordings on a thread of their own, and keeping their total within its bound.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::{self, Receiver, SyncSender};
use std::thread;
use std::time::Duration;

use anyhow::{Result, ensure};
use levee_policies::units::Bytes;
use serde::Serialize;
use tracing::warn;

use super::entry::{Entry, Header, Start};
use super::files::{self, FORMAT, MAX_SIZE};
use crate::state_dir::{Versioned, create_private_dir, private_file};

const BACKLOG: usize = 64;

/// The next lines of one recording.
pub struct Batch {
    pub id: String,
    pub beginning: Option<(Header, Arc<Start>)>,
    pub entries: Vec<Arc<Entry>>,
    /// Of all recordings together.
    pub max_size: Bytes,
}

pub struct Writer {
    batches: SyncSender<Batch>,
    /// Disconnects when the thread has finished.
    finished: Receiver<()>,
    lost: Arc<AtomicU64>,
}

impl Writer {
    pub fn start(dir: PathBuf) -> Result<Self> {
        let (batches, backlog) = mpsc::sync_channel::<Batch>(BACKLOG);
        let ((running, finished), lost) = (mpsc::channel(), Arc::<AtomicU64>::default());
        let failures = lost.clone();
        thread::Builder::new().name("recorder".into()).spawn(move || {
            let (_running, mut broken) = (running, String::new());
            for batch in backlog {
                if batch.id != broken
                    && let Err(error) = append(&dir, &batch)
                {
                    warn!("the recording of {} ends early: {error:#}", batch.id);
                    failures.fetch_add(1, Relaxed);
                    broken = batch.id;
                }
            }
        })?;
        Ok(Self { batches, finished, lost })
    }

    /// Returns whether there was room for it.
    pub fn send(&self, batch: Batch) -> bool {
        let sent = self.batches.try_send(batch).is_ok();
        self.lost.fetch_add(u64::from(!sent), Relaxed);
        sent
    }

    pub fn lost(&self) -> u64 {
        self.lost.load(Relaxed)
    }

    /// Waits for the backlog to be written, but not for a hung disk.
    pub fn finish(self, patience: Duration) {
        drop(self.batches);
        let _ = self.finished.recv_timeout(patience);
    }
}

/// All of the batch or none of it.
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
