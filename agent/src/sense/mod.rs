//! Measuring the node and its workloads.

pub mod machine;
pub mod node;
pub mod oom;
pub mod scope;
pub mod scratch;
pub mod snapshot;
pub mod speed;
