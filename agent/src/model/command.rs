//! What an operator can ask of the agent.

use levee_policies::taints::Taint;
use serde::{Deserialize, Serialize};

use super::scope::Allowance;

#[derive(Clone, Copy, PartialEq, Serialize, Deserialize)]
#[serde(tag = "command", rename_all = "kebab-case")]
pub enum Command {
    Status,
    Reset { all: bool },
    Taint { taint: Taint, clear: bool },
    Pause,
    Resume,
    Allow(Allowance),
}
