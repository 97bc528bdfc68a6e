//! Everything that signals, freezes or limits a workload, and the journals by which it is undone.
//!
//! Each actuator asks the [`gate`] first, so a dry run or a pause blocks any action that a rule asks for.

pub(crate) mod actuators;
pub(crate) mod address;
pub(crate) mod entrance;
pub(crate) mod freezer;
pub(crate) mod gate;
pub(crate) mod holds;
pub mod journal;
mod oom_priority;
pub(crate) mod reaper;
pub(crate) mod reclaimer;
pub(crate) mod shaper;
mod stop_command;
pub(crate) mod throttler;
pub(crate) mod victim;
