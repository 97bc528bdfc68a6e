//! Measuring the node and its workloads.

pub mod holdings;
pub mod host;
pub mod inspector;
pub mod machine;
pub mod meminfo;
pub mod node;
pub mod numa;
pub mod oom;
pub mod scope;
pub mod scratch;
pub mod snapshot;
pub mod speed;
pub mod stacks;
pub mod swap;
pub mod zfs;
