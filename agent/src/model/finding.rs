//! One line of what `levee doctor` reports.

use anyhow::Result;
use levee_policies::units::Name;
use serde::Serialize;

#[derive(Serialize)]
pub struct Finding {
    pub name: Name,
    /// Without it the node cannot be protected.
    pub required: bool,
    pub ok: bool,
    pub state: Name,
    /// Of one that is optional and missing. The state of a required one says both.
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
