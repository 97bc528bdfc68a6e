//! The agent's own failures, and a node that lets it down: `cargo xtask test faults`.

pub mod chaos;
pub mod crashes;
pub mod limits;
mod machine;
mod storage;
mod strangers;
pub mod systemd;

use anyhow::Result;
use levee_tests::{Load, Node};

use crate::line::ends_at_the_reserve;

pub fn still_holds_the_line(node: &Node) -> Result<()> {
    ends_at_the_reserve(node, &node.idle("batch/offender")?, Load::growing())
}
