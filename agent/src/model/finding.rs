//! One line of what `levee doctor` reports.

use anyhow::Result;
use levee_policies::units::Name;
use serde::Serialize;

#[derive(Serialize)]
pub struct Finding {
    pub name: Name,
    /// Whether the node cannot be protected unless this check passes.
    pub required: bool,
    pub ok: bool,
    pub state: Name,
    /// What is lost, if this is an optional check that has failed. A required check has the
    /// consequence and the fix in `state`.
    pub consequence: Option<&'static str>,
    pub fix: Option<&'static str>,
}

impl Finding {
    pub fn required(name: &str, state: Result<String>) -> Self {
        let (ok, state) =
            (state.is_ok(), state.unwrap_or_else(|error| format!("{error:#}")).into());
        Self { name: Name::new(name), required: true, ok, state, consequence: None, fix: None }
    }

    pub fn optional(
        name: &str,
        state: Result<String>,
        consequence: &'static str,
        fix: &'static str,
    ) -> Self {
        let (consequence, fix) = state.is_err().then_some((consequence, fix)).unzip();
        Self { required: false, consequence, fix, ..Self::required(name, state) }
    }
}
