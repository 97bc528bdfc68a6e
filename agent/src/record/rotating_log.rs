//! A log of JSON lines, in files that are rotated by size.

use std::fs::{self, File};
use std::io::{self, BufReader, ErrorKind, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow};
use levee_policies::units::Bytes;
use serde::Serialize;
use serde::de::DeserializeOwned;

use crate::sys::state_dir::{Versioned, create_private_dir, json_lines, private_file};

pub const FORMAT: u32 = 1;
/// The number of rotated files that are kept besides the current one.
const OLDER_FILES: usize = 3;
const MAX_ERRORS: usize = 10;

pub struct RotatingLog {
    pub path: PathBuf,
    pub rotate_at: Bytes,
}

impl RotatingLog {
    /// Returns the paths of all files that the log may have, whether or not they exist.
    pub fn files(&self) -> Vec<PathBuf> {
        (0..=OLDER_FILES).map(|age| aged(&self.path, age)).collect()
    }

    pub fn append(&self, record: &impl Serialize) -> Result<()> {
        self.try_append(record).with_context(|| format!("writing {}", self.path.display()))
    }

    fn try_append(&self, record: &impl Serialize) -> io::Result<()> {
        self.path.parent().map_or(Ok(()), create_private_dir)?;
        if fs::metadata(&self.path).is_ok_and(|file| file.len() >= self.rotate_at.0) {
            self.rotate()?;
        }
        let mut file = private_file().read(true).append(true).open(&self.path)?;
        let length = file.metadata()?.len();
        let mut last = *b"\n";
        if length > 0 {
            file.read_exact_at(&mut last, length - 1)?;
        }
        // If a power cut left the last line unfinished, start a new line so that this record stays
        // readable.
        let mut line = if last == *b"\n" { Vec::new() } else { b"\n".to_vec() };
        serde_json::to_writer(&mut line, &Versioned { format: FORMAT, content: record })?;
        line.push(b'\n');
        // A full disk may accept only part of the line, which is then removed again.
        file.write_all(&line).inspect_err(|_| drop(file.set_len(length)))
    }

    fn rotate(&self) -> io::Result<()> {
        for age in (0..OLDER_FILES).rev() {
            match fs::rename(aged(&self.path, age), aged(&self.path, age + 1)) {
                Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
                _ => {}
            }
        }
        Ok(())
    }
}

/// Reads every record, oldest first. A line that cannot be parsed gives an error, and does not
/// affect the others. After the first few errors in a file, one error summarises the rest.
pub fn read<T: DeserializeOwned>(path: &Path) -> Result<Vec<Result<T>>> {
    let mut records = Vec::new();
    read_each(path, |record| records.push(record)).map(|()| records)
}

/// Passes on each record in turn, as [`read`] would return it.
pub fn read_each<T: DeserializeOwned>(path: &Path, mut take: impl FnMut(Result<T>)) -> Result<()> {
    for path in (0..=OLDER_FILES).rev().map(|age| aged(path, age)) {
        let failed = || format!("reading {}", path.display());
        let file = match File::open(&path) {
            Err(error) if error.kind() == ErrorKind::NotFound => continue,
            file => file.with_context(failed)?,
        };
        let mut damaged = 0;
        for line in json_lines(BufReader::new(file)) {
            let (number, line) = line.with_context(failed)?;
            let record = Versioned::parse(&line, FORMAT);
            damaged += usize::from(record.is_err());
            if record.is_ok() || damaged <= MAX_ERRORS {
                take(record.with_context(|| format!("{}:{number}", path.display())));
            }
        }
        if damaged > MAX_ERRORS {
            take(Err(anyhow!("{} more lines of {}", damaged - MAX_ERRORS, path.display())));
        }
    }
    Ok(())
}

fn aged(path: &Path, age: usize) -> PathBuf {
    if age == 0 { path.to_owned() } else { path.with_added_extension(age.to_string()) }
}
