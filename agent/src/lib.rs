//! The Levee agent.
//!
//! Data goes one way: the kernel and the [`platform`] are read by [`sense`] and [`probes`], the
//! `levee_policies` crate decides, the [`reflex`] and the [`throttler`] act, and [`control`]
//! records what happened.

pub mod audit;
pub mod cgroup;
pub mod checkpoint;
pub mod cli;
pub mod config;
pub mod control;
mod doctor;
pub mod flight;
pub mod journal;
pub mod judge;
mod oom_priority;
pub mod platform;
pub mod privileges;
pub mod probes;
pub mod reflex;
pub mod roster;
pub mod sense;
pub mod serve;
pub mod state_dir;
pub mod status;
pub mod sys;
pub mod throttler;
pub mod top;
mod worker;
