//! Measuring the node and its workloads, through the probes and the kernel's files.

mod activity;
pub(crate) mod cpu_layout;
pub mod holdings;
pub mod host;
pub(crate) mod identities;
pub(crate) mod inspector;
pub mod link;
pub mod machine;
pub mod meminfo;
pub mod node;
pub(crate) mod observer;
pub(crate) mod oom;
pub(crate) mod probes;
pub(crate) mod scope;
pub mod scratch;
pub(crate) mod snapshot;
pub(crate) mod speed;
pub mod stacks;
pub(crate) mod swap;
pub mod zfs;
mod zones;
