//! NVMe native multipath, whose requests run on a hidden disk that cannot be capped.

use anyhow::Result;
use levee_tests::{Node, Task};

use super::stacks::caps_a_flood;

const DISK: &str = "/dev/nvme0n2";

#[test]
fn a_flood_is_capped_on_the_multipath_device() -> Result<()> {
    assert!(std::fs::exists("/sys/block/nvme0c0n2")?, "the disk has no hidden path");
    caps_a_flood(Node::new()?, Task::Seek(DISK.into()), Task::Seek(DISK.into())).map(drop)
}
