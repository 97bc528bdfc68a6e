//! The rules' tests: tables of cases, and seeded properties.

mod cache;
mod calm;
mod capacity;
mod cpu;
mod disk;
mod drop_off;
mod fixtures;
mod ledger;
mod memory;
mod plans;
mod properties;
mod scratch;
mod stall;
mod taints;
mod units;
mod victims;
mod world;
