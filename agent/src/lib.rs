//! The Levee agent: everything that touches the host. The decisions are in `levee_policies`.
//!
//! Data goes one way. [`observe`] and [`platform`] read the node, the rules decide, [`act`] carries
//! out what they decide, and [`record`] keeps an account of it. `daemon` has the two loops that
//! drive this: the reflex thread for memory, and the control loop for everything slower.
//!
//! A module imports only from those that are listed above it.

pub mod sys;

pub mod cgroup;

pub mod model;

pub mod observe;

pub mod act;

pub mod platform;

pub mod record;

pub mod serve;

mod daemon;

pub mod cli;

mod compat;

pub use compat::top_level::*;
