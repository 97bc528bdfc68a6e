//! What the agent writes down: the audit log, the checkpoint, and recordings of incidents.

pub(crate) mod account;
pub mod audit_log;
pub mod checkpoint;
pub mod flight;
pub(crate) mod store;
