//! What the agent writes down: the audit log, the checkpoint, the history of usage, and recordings
//! of incidents.

pub(crate) mod account;
pub mod audit_log;
pub mod checkpoint;
pub mod flight;
pub(crate) mod html;
pub mod notify;
pub(crate) mod rotating_log;
pub(crate) mod store;
pub(crate) mod unit_journal;
pub(crate) mod usage_log;
