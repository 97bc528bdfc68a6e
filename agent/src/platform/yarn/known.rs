//! What is known of this node and its applications, and its checkpoint.

use std::collections::BTreeMap;
use std::path::Path;
use std::time::SystemTime;

use anyhow::Result;
use serde::{Deserialize, Serialize};

use super::http::Access;
use super::replies::Size;
use super::resource_manager::Application;
use crate::sys::state_dir;

const FORMAT: u32 = 1;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Known {
    pub node: Option<Node>,
    /// The access settings with which the node was resized. They are set from before the first
    /// resize until the configured size is back.
    pub resized_through: Option<Access>,
    pub resized_at: Option<SystemTime>,
    /// The applications by id. The value is `None` for one that the ResourceManager does not know.
    pub applications: BTreeMap<String, Option<Application>>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Node {
    pub id: String,
    /// When the NodeManager was started, which tells one run of it from the next.
    pub started: u64,
    pub configured: Size,
}

impl Known {
    pub fn load(file: &Path) -> Result<Self> {
        Ok(state_dir::load(file, FORMAT)?.unwrap_or_default())
    }

    pub fn store(&self, file: &Path) -> Result<()> {
        state_dir::store(file, FORMAT, self)
    }
}
