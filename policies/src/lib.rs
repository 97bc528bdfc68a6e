//! Every decision that Levee makes, with its settings.
//!
//! Nothing here does IO or reads a clock. The agent passes in measurements and the time, and
//! carries out what comes back. There are five entry points:
//!
//! - [`memory::parking::Parking`] makes jobs wait for memory, so that none need be evicted.
//! - [`memory::step_with`] answers a memory shortage. The agent's reflex thread calls both.
//! - [`eviction::ledger::EvictionLedger`] follows each eviction from its choice to its end.
//! - [`admission::Queue`] decides when a new job may start.
//! - [`engine::Engine`] runs all the slower rules, about once a second.
//!
//! A module imports only from those that are listed above it.

pub mod units;

pub mod snapshot;

pub mod interval;

pub mod jobs;

pub mod settings;

pub mod decision;

pub mod throttle;

pub mod eviction;

pub mod memory;

pub mod admission;

pub mod contention;

pub mod scratch;

pub mod capacity;

pub mod taints;

pub mod engine;

mod compat;

pub use compat::top_level::*;
