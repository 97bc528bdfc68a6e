//! The rules' tests: tables of cases, and seeded properties.

mod admission;
mod available;
mod backoff;
mod cache;
mod capacity;
mod compat;
mod cpu;
mod cpu_times;
mod disk;
mod drop_off;
mod engine;
mod fixtures;
#[cfg(test)]
mod forecast;
mod growth;
mod holds;
mod idle;
mod jobs;
mod least_work;
mod ledger;
mod margins;
mod memory;
mod network;
mod plans;
mod pool;
mod properties;
mod ranking;
mod reclaim;
mod relief;
mod scratch;
mod shortages;
mod silence;
mod spare_cache;
mod stall;
mod taints;
#[cfg(test)]
mod trace;
mod units;
mod victims;
mod world;
