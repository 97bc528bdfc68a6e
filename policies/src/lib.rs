//! Every decision that Levee makes, with its settings.
//!
//! Nothing here does IO or reads a clock. Each rule keeps its own state and has one caller, which
//! passes it measurements and the time, and carries out what it returns.

pub mod available;
pub mod backoff;
pub mod cache;
pub mod calm;
pub mod capacity;
pub mod cpu;
pub mod decision;
pub mod disk;
pub mod drain;
pub mod drop_off;
pub mod eviction;
pub mod growth;
pub mod holds;
pub mod interval;
pub mod ledger;
pub mod margins;
pub mod memory;
pub mod reclaim;
pub mod relief;
pub mod scratch;
pub mod settings;
pub mod silence;
pub mod slope;
pub mod snapshot;
pub mod stall;
pub mod surge;
pub mod taints;
pub mod throttle;
pub mod units;
pub mod victims;
