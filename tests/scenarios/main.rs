//! Scenarios that run the real binary on a real kernel. Run them with `cargo xtask test all`.
//!
//! The guest has 2 GiB and two CPUs. Those in `systemd`, `containers` and `operate` boot with systemd, those in `psi_off`
//! with `psi=0`, and the rest with no service manager.

mod admission;
mod cache;
mod capacity;
mod containers;
mod control;
mod cpu;
mod crowd;
mod disk;
mod faults;
mod field;
mod incidents;
mod lifecycle;
mod line;
mod matrix;
mod network;
mod notify;
mod operate;
mod operating;
mod parking;
mod pool;
mod pressure;
mod psi_off;
mod refusals;
mod report;
mod resting;
mod scope;
mod scratch;
mod signals;
mod soak;
mod systemd;
mod users;
mod victims;
