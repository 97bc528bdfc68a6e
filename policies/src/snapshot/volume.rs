//! How full a filesystem is.

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Name, Percent};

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

    /// As full as its inodes are, if they are fuller. No file can be made once either has run out.
    pub fn or_fuller(&self, inodes: &[Inodes]) -> Self {
        let own = inodes.iter().filter(|it| it.device == self.device);
        let used_bytes =
            own.map(|it| it.used().of(self.total_bytes)).fold(self.used_bytes, Bytes::max);
        Self { used_bytes, ..self.clone() }
    }
}

/// The inodes of a filesystem that has a fixed number.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Inodes {
    /// As those of its [`Volume`].
    pub name: Name,
    pub device: String,
    pub total: u64,
    pub used: u64,
}

impl Inodes {
    pub fn used(&self) -> Percent {
        Percent::ratio(self.used as f64, self.total as f64)
    }
}
