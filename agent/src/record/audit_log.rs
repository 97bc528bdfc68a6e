//! The audit log's files.

use std::path::{Path, PathBuf};

use anyhow::Result;
use levee_policies::units::Bytes;

use super::rotating_log::{self, RotatingLog};
use crate::model::audit::Record;

pub struct AuditLog(RotatingLog);

impl AuditLog {
    pub fn new(path: PathBuf) -> Self {
        Self(RotatingLog { path, rotate_at: Bytes::mib(8) })
    }

    pub fn rotating_at(self, rotate_at: Bytes) -> Self {
        Self(RotatingLog { rotate_at, ..self.0 })
    }

    /// Returns the paths of all files that the log may have, whether or not they exist.
    pub fn files(&self) -> Vec<PathBuf> {
        self.0.files()
    }

    pub fn append(&self, record: &Record) -> Result<()> {
        self.0.append(record)
    }
}

/// Reads every record, oldest first. A line that cannot be parsed gives an error, and does not
/// affect the others.
pub fn read(path: &Path) -> Result<Vec<Result<Record>>> {
    rotating_log::read(path)
}
