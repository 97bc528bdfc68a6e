//! Where the kubelet puts pods in the cgroup tree, under either cgroup driver.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::path::PathBuf;

use levee_policies::units::Bytes;

use crate::cgroup::Cgroup;

/// How deep to search for the kubelet's cgroup. It is enough for kind, whose kubelet runs in a container.
const MAX_DEPTH: usize = 5;
const MAX_VISITED: usize = 512;
/// The most memory that a pause process uses. A sandbox that uses more is running the pod's own code.
const LARGEST_SANDBOX: Bytes = Bytes::mib(8);

/// Returns a cgroup's name without systemd's prefix and suffix. Both `pod123` and
/// `kubepods-burstable-pod123.slice` give `pod123`.
fn own_name(name: &OsStr) -> &str {
    let name = name.to_str().unwrap_or_default();
    name.strip_suffix(".slice").and_then(|it| it.rsplit('-').next()).unwrap_or(name)
}

/// Finds the `kubepods` cgroups, which contain all of a kubelet's pods. Only the shallowest count,
/// since a pod or a service can give its own cgroups any name.
pub fn find_tops(root: &Cgroup) -> Vec<Cgroup> {
    let (mut tops, mut queue) = (Vec::<Cgroup>::new(), VecDeque::from([PathBuf::from(".")]));
    for _ in 0..MAX_VISITED {
        let Some(path) = queue.pop_front() else { break };
        let depth = path.iter().count();
        if depth > tops.first().map_or(MAX_DEPTH, |top| top.path().iter().count()) {
            break;
        }
        for (_, name) in root.open(&path).and_then(|it| it.children()).unwrap_or_default() {
            let child = path.join(&name);
            match own_name(&name) {
                "kubepods" => tops.extend(root.open(child.strip_prefix(".").unwrap_or(&child))),
                _ => queue.push_back(child),
            }
        }
    }
    tops
}

/// Whether this is the cgroup of a QoS class. Guaranteed pods have no such cgroup above them.
pub fn is_qos_level(name: &OsStr) -> bool {
    ["burstable", "besteffort"].contains(&own_name(name))
}

pub fn pod_uid(name: &OsStr) -> Option<String> {
    Some(own_name(name).strip_prefix("pod")?.replace('_', "-"))
}

/// Returns the cgroups of a pod's containers. It leaves out the sandbox, which is created first,
/// and CRI-O's monitors, because the runtime needs them to tear the pod down cleanly.
pub fn containers(pod: &Cgroup) -> Option<Vec<Cgroup>> {
    let mut children = pod.children().ok().filter(|_| !pod.has_own_processes())?;
    children.retain(|(_, name)| !name.as_encoded_bytes().starts_with(b"crio-conmon-"));
    children.sort();
    let is_sandbox = |it: &Cgroup| {
        it.pids().is_ok_and(|pids| pids.len() <= 1)
            && it.usage().is_some_and(|usage| usage.total() <= LARGEST_SANDBOX)
    };
    let open = children.into_iter().map(|(_, name)| pod.open(name)).enumerate();
    let kept = open.filter_map(|(age, it)| it.ok().filter(|it| age > 0 || !is_sandbox(it)));
    Some(kept.collect())
}

/// Whether the pod's containers have cpusets. The kubelet's static CPU policy gives every container
/// one, and its default policy gives none.
pub fn is_pinned(pod: &Cgroup) -> bool {
    let children = pod.children().unwrap_or_default().into_iter();
    let mut sets = children.filter_map(|(_, name)| pod.open(name).ok()?.read("cpuset.cpus").ok());
    sets.any(|cpus| !cpus.trim().is_empty())
}
