//! Evictions: whom to choose, how many are allowed, and what becomes of each.

mod budget;
mod context;
mod escalation;
mod history;
pub mod ledger;
mod permits;
pub mod victims;

use serde::Deserialize;

use crate::settings::parsed;
use crate::units::Span;

pub use crate::compat::in_eviction::*;
pub use budget::Budget;
pub use context::EvictionContext;
pub(crate) use context::{inherited_case, throttling_case};
pub use escalation::Escalation;
pub use history::History;
pub use permits::Permits;

/// The `[eviction]` table, which governs evictions outside a memory emergency.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The grace period between `SIGTERM` and `SIGKILL`.
    #[serde(deserialize_with = "parsed")]
    pub grace: Span,
    /// This many breaches within `window` lead to an eviction.
    pub breaches: usize,
    #[serde(deserialize_with = "parsed")]
    pub window: Span,
    /// The most evictions in any `budget_period`.
    pub budget: usize,
    #[serde(deserialize_with = "parsed")]
    pub budget_period: Span,
    #[serde(deserialize_with = "parsed")]
    pub relief_within: Span,
    /// Whether to evict all offline work when evictions have brought no relief.
    pub stop_all: bool,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            grace: Span::secs(30),
            breaches: 3,
            window: Span::secs(60),
            budget: 5,
            budget_period: Span::secs(600),
            relief_within: Span::secs(60),
            stop_all: false,
        }
    }
}
