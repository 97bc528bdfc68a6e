//! How full a filesystem is.

use serde::{Deserialize, Serialize};

use crate::units::{Bytes, Name, Percent};

/// A filesystem that holds scratch directories.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Volume {
    /// The path of the first scratch directory on the filesystem.
    pub name: Name,
    /// The filesystem's device number, as `MAJOR:MINOR`.
    pub device: String,
    /// The `MAJOR:MINOR` of each physical disk that the filesystem lies on.
    pub disks: Vec<String>,
    /// The filesystem's size, excluding what is reserved for root.
    pub total_bytes: Bytes,
    pub used_bytes: Bytes,
}

impl Volume {
    pub fn used(&self) -> Percent {
        Percent::ratio(self.used_bytes.0 as f64, self.total_bytes.0 as f64)
    }

    /// Returns the volume with `used_bytes` raised to match its inodes, if those are fuller. No
    /// file can be created once either has run out.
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
    /// The name of the [`Volume`] that the inodes belong to. `device` is that volume's too.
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
