//! Measuring the node and its workloads.

pub mod node;
pub mod oom;
pub mod snapshot;
