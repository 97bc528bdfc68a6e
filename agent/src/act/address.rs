//! How a journal names a cgroup, so that a later process finds the same one or none.

use std::ffi::OsStr;
use std::fmt::{self, Display};
use std::io;
use std::os::unix::ffi::OsStrExt;

use anyhow::{Context, Result};
use levee_policies::units::{CgroupId, Name};
use serde::{Deserialize, Serialize};

use crate::cgroup::{Cgroup, is_gone};

/// A cgroup's id and path, by which a later process can find it again.
#[derive(Clone, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Address {
    pub(super) id: CgroupId,
    /// The full path. It is stored as bytes, since a cgroup's name need not be UTF-8.
    path: Vec<u8>,
}

impl Address {
    pub fn of(cgroup: &Cgroup) -> Self {
        Self { id: cgroup.id(), path: cgroup.full_path().as_os_str().as_bytes().into() }
    }

    /// Opens the cgroup. Returns `None` if it has been removed, even if its name has been reused by
    /// another cgroup, which may be online.
    pub fn find(&self, root: &Cgroup) -> io::Result<Option<Cgroup>> {
        match root.open(OsStr::from_bytes(&self.path)) {
            Err(error) if is_gone(&error) => Ok(None),
            cgroup => Ok(Some(cgroup?).filter(|cgroup| cgroup.id() == self.id)),
        }
    }
}

impl Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        Name::new(&String::from_utf8_lossy(&self.path)).fmt(f)
    }
}

pub fn boot_id() -> Result<String> {
    Ok(procfs::sys::kernel::random::boot_id().context("reading the boot id")?.trim().to_owned())
}
