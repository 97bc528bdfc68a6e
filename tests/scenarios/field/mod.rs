//! Hosts as people set them up, and real programs on them. This guest has more of Debian than the
//! others. Those in `systemd` boot with it, those in `numa` have two NUMA nodes, those in
//! `multipath` an NVMe disk with native multipath, and those in `legacy` cgroup v1.

mod available;
mod defences;
mod effects;
mod holds;
mod legacy;
mod multipath;
mod numa;
mod programs;
mod queues;
mod recovery;
mod stacks;
mod stalls;
mod systemd;
mod worth;

use anyhow::Result;
use levee_tests::{Load, Node, Workload, mib};

/// Offline work in `batch/cheap` goes before any other.
const CHEAP: &str = "[[host.offline]]\ncgroup = 'batch/cheap*'\npriority = -1\n";

/// Has a service take all the headroom and a little more, once the agent has seen the jobs as they are.
fn squeeze(node: &Node, service: &Workload) -> Result<()> {
    node.agent()?.watch_for(3)?;
    service.run(Load::resident(node.headroom()? + mib(6))).map(drop)
}
