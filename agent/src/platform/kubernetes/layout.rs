//! Where the kubelet puts pods in the cgroup tree, under either cgroup driver.

use std::collections::VecDeque;
use std::ffi::OsStr;
use std::path::PathBuf;

use levee_policies::units::Bytes;

use crate::cgroup::Cgroup;

/// Deep enough for kind, whose kubelet is within a container of the host.
const MAX_DEPTH: usize = 5;
const MAX_VISITED: usize = 512;
/// A sandbox that holds more than a pause process does is running the pod's own code.
const LARGEST_SANDBOX: Bytes = Bytes::mib(8);

/// The last word of a name: `pod123` for both that and `kubepods-burstable-pod123.slice`.
fn own_name(name: &OsStr) -> &str {
    let name = name.to_str().unwrap_or_default();
    name.strip_suffix(".slice").and_then(|it| it.rsplit('-').next()).unwrap_or(name)
}

/// The cgroups that hold all of a kubelet's pods. Only the shallowest count, since a pod or a
/// service can name a cgroup of its own as it likes.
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

/// Guaranteed pods have no such level above them.
pub fn is_qos_level(name: &OsStr) -> bool {
    ["burstable", "besteffort"].contains(&own_name(name))
}

pub fn pod_uid(name: &OsStr) -> Option<String> {
    Some(own_name(name).strip_prefix("pod")?.replace('_', "-"))
}

/// A pod's containers. The runtime needs the sandbox, which it makes first, and CRI-O's monitors
/// to tear the pod down in order.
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

/// The kubelet's static CPU policy gives every container a cpuset, and its default policy none.
pub fn is_pinned(pod: &Cgroup) -> bool {
    let children = pod.children().unwrap_or_default().into_iter();
    let mut sets = children.filter_map(|(_, name)| pod.open(name).ok()?.read("cpuset.cpus").ok());
    sets.any(|cpus| !cpus.trim().is_empty())
}
