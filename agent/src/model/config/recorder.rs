//! The `[recorder]` table.

use levee_policies::settings::parsed;
use levee_policies::units::{Bytes, Span};
use serde::Deserialize;

#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Settings {
    /// The most disk space that all recordings together may use. Zero turns the recorder off.
    #[serde(deserialize_with = "parsed")]
    pub max_size: Bytes,
    #[serde(deserialize_with = "parsed")]
    pub before: Span,
    #[serde(deserialize_with = "parsed")]
    pub after: Span,
}

impl Default for Settings {
    fn default() -> Self {
        Self { max_size: Bytes::mib(64), before: Span::secs(30), after: Span::secs(15) }
    }
}
