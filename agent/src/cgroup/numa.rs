//! The NUMA nodes that a process may take its memory from.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::Read;

use crate::cgroup::number_list;

/// The numbers of some NUMA nodes, in order.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NumaNodes(pub Vec<u32>);

impl NumaNodes {
    /// Returns the host's NUMA nodes that have memory, or `None` unless there are at least two.
    pub fn of_this_host() -> Option<Self> {
        let list = fs::read_to_string("/sys/devices/system/node/has_memory").ok()?;
        number_list(&list).filter(|nodes| nodes.len() > 1).map(Self)
    }

    /// Returns the subset of these nodes that a process is bound to, by its cpuset or its memory
    /// policy. Returns `None` if it may use them all.
    pub fn binding_of(&self, pid: i32) -> Option<Self> {
        let status = fs::read_to_string(format!("/proc/{pid}/status")).ok()?;
        let cpuset = status.lines().find_map(|line| line.strip_prefix("Mems_allowed_list:"));
        let mut nodes = self.0.clone();
        for allowed in [cpuset.and_then(number_list), bind_policy(pid)].into_iter().flatten() {
            nodes.retain(|node| allowed.contains(node));
        }
        (!nodes.is_empty() && nodes != self.0).then_some(Self(nodes))
    }
}

/// Returns the nodes of a process's `bind` memory policy. The kernel counts the pages of each
/// mapping that `numa_maps` lists, so only the start of the first line is read. That mapping is the
/// program's own, and shows the process's policy, as in `bind:0-1`.
fn bind_policy(pid: i32) -> Option<Vec<u32>> {
    let mut start = [0; 48];
    let length = File::open(format!("/proc/{pid}/numa_maps")).ok()?.read(&mut start).ok()?;
    let policy = str::from_utf8(&start[..length]).ok()?.split_whitespace().nth(1)?;
    number_list(policy.strip_prefix("bind")?.split_once(':')?.1)
}

impl Display for NumaNodes {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&Vec::from_iter(self.0.iter().map(u32::to_string)).join(","))
    }
}
