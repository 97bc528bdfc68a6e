//! Scenarios with real Hadoop, which run in a guest: `cargo xtask test yarn`.
//!
//! Those of `legacy` get Hadoop 3.3.6 with TLS and Kerberos, on cgroup v1. The others get 3.5,
//! with the Fair Scheduler for those of `fair`.

mod capacity;
mod eviction;
mod fair;
mod faults;
mod legacy;
mod plans;
mod sharing;
mod spark;
mod unprepared;
