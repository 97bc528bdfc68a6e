//! NVMe native multipath, whose requests run on a hidden disk that cannot be capped.

use anyhow::Result;
use levee_tests::{Node, Task, run, wait_until};

use super::stacks::caps_a_flood;

const DISK: &str = "/dev/nvme0n2";

#[test]
fn a_flood_is_capped_on_the_multipath_device() -> Result<()> {
    let node = Node::new()?;
    run("nvme attach-ns /dev/nvme0 --namespace-id=2 --controllers=0")?;
    run("nvme ns-rescan /dev/nvme0")?;
    wait_until("the disk", || Ok(std::fs::exists(DISK)?))?;
    assert!(std::fs::exists("/sys/block/nvme0c0n2")?, "the disk has no hidden path");

    caps_a_flood(node, Task::Seek(DISK.into()), Task::Seek(DISK.into())).map(drop)
}
