//! The rules' tests: tables of cases, and seeded properties.

mod drop_off;
mod fixtures;
mod ledger;
mod memory;
mod properties;
mod stall;
mod taints;
mod units;
mod victims;
