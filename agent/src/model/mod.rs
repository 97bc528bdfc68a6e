//! The data that the rest of the agent passes around.

pub(crate) mod admission;
pub mod audit;
pub(crate) mod command;
pub mod config;
pub(crate) mod finding;
pub mod owner;
pub mod rates;
pub mod roster;
pub(crate) mod scope;
pub mod status;
pub mod survey;
pub(crate) mod usage;
