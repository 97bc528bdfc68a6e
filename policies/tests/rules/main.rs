//! The rules' tests: tables of cases, and seeded properties.

mod available;
mod backoff;
mod cache;
mod calm;
mod capacity;
mod cpu;
mod disk;
mod drop_off;
mod fixtures;
mod growth;
mod holds;
mod ledger;
mod margins;
mod memory;
mod plans;
mod properties;
mod reclaim;
mod relief;
mod scratch;
mod shortages;
mod silence;
mod stall;
mod taints;
mod units;
mod victims;
mod world;
