//! The inputs from which a configuration's rules were built, so that a replay can build them again.

use anyhow::{Result, anyhow};
use levee_policies::units::Amount;
use serde::{Deserialize, Serialize};

use super::{Config, Text};

/// The configuration file, and the command-line flags that override its rules.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Origin {
    #[serde(flatten)]
    pub text: Text,
    pub offline: Vec<String>,
    pub memory_reserve: Option<Amount>,
}

impl Origin {
    pub fn config(&self) -> Result<Config> {
        let mut config = self.text.parse()?;
        config.memory.reserve = self.memory_reserve.or(config.memory.reserve);
        let flags =
            self.offline.iter().map(|it| it.parse().map_err(|why| anyhow!("--offline: {why}")));
        config.host.flags = flags.collect::<Result<_>>()?;
        Ok(config)
    }
}
