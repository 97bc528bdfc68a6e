//! The running agent: the reflex thread, and the control loop.

pub mod control;
pub mod reflex;
