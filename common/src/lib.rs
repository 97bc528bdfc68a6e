//! What the probes and the agent share: map contents, and the kernel facts that the probes need.
//!
//! Amounts are bytes, times are nanoseconds of `CLOCK_MONOTONIC`, and cgroups go by their id in
//! the hierarchy that has the memory controller.
#![no_std]

mod facts;
mod maps;
mod network;
mod waits;

pub use facts::{Fact, Source};
pub use maps::*;
pub use network::*;
pub use waits::*;
