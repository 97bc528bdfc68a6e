//! The checkpoint: what must last through a restart.

use std::path::Path;

use anyhow::Result;
use levee_policies::taints::{Cause, Taint};
use serde::{Deserialize, Serialize};

use crate::state_dir;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Checkpoint {
    pub taints: Vec<ActiveTaint>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ActiveTaint {
    pub taint: Taint,
    pub cause: Cause,
    /// RFC 3339.
    pub since: String,
}

impl Checkpoint {
    pub fn load(file: &Path) -> Result<Self> {
        Ok(state_dir::load(file, FORMAT)?.unwrap_or_default())
    }

    pub fn store(&self, file: &Path) -> Result<()> {
        state_dir::store(file, FORMAT, self)
    }
}
