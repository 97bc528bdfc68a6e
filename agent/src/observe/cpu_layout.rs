//! Reading how the node's CPUs are arranged, and which of them services have to themselves.

use std::fs;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use levee_policies::snapshot::{Core, CpuLayout};
use levee_policies::units::{CpuList, Moment};

use crate::cgroup::{Cgroup, cpuset};
use crate::model::roster::{Member, Roster};

const SYSTEM: &str = "/sys/devices/system";
const REFRESH: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct LayoutReader {
    /// The CPUs that could be used when `cores` was read. The topology is read again only if they change.
    usable: CpuList,
    cores: Vec<Core>,
    latest: Option<Arc<CpuLayout>>,
    /// When `latest` was read, and how many online workloads there were.
    read_at: Option<(Moment, usize)>,
}

impl LayoutReader {
    /// Returns the layout, or `None` if offline work cannot be confined without harm to online work.
    pub fn read(
        &mut self,
        roster: &Roster,
        may_enable: bool,
        now: Moment,
    ) -> Option<Arc<CpuLayout>> {
        let online =
            roster.members.iter().filter(|member| member.workload.offline.is_none()).count();
        if self.read_at.is_none_or(|(at, count)| now.since(at) >= REFRESH || count != online) {
            self.read_at = Some((now, online));
            let layout = self.layout(roster);
            if layout.as_ref() != self.latest.as_deref() {
                self.latest = layout.map(Arc::new);
            }
        }
        let has_controller =
            || roster.wholly_offline().iter().any(|group| group.effective_cpus().is_ok());
        self.latest
            .clone()
            .filter(|_| (may_enable && cpuset::is_safe_to_enable()) || has_controller())
    }

    fn layout(&mut self, roster: &Roster) -> Option<CpuLayout> {
        let root = roster.root.as_ref().filter(|root| !root.is_legacy())?;
        let own = root.effective_cpus().ok()?;
        // The root's own CPUs leave out those of partitions, whose siblings the pool must know.
        let online = if root.is_scoped() { own } else { list("cpu/online")? };
        let usable = online.without(&list("cpu/isolated").unwrap_or_default());
        if usable != self.usable {
            (self.cores, self.usable) = (cores(&usable), usable);
        }
        let online = roster.members.iter().filter(|member| member.workload.offline.is_none());
        let dedicated =
            online.filter_map(|it| Some((it.workload.id, dedicated_cpus(it, self.usable.len())?)));
        Some(CpuLayout { cores: self.cores.clone(), dedicated: dedicated.collect() })
    }
}

/// Returns the CPUs of a service that has a partition, or that is confined to at most half of the
/// node, or of a pod that the kubelet has given whole cores.
fn dedicated_cpus(service: &Member, node_cpus: usize) -> Option<CpuList> {
    let is_few = |cpus: &CpuList| (1..=node_cpus / 2).contains(&cpus.len());
    if let Some(cores) = service.dedicated {
        // A pod's sandbox, and any container without whole cores, has the CPUs that all pods share.
        let sets = Vec::from_iter(
            service.cgroup.open_children().map(|it: Cgroup| it.own_cpus().unwrap_or_default()),
        );
        let own = CpuList::union(sets.iter().filter(|cpus| cpus.len() as f64 <= cores.cores()));
        return Some(own).filter(|cpus| !cpus.is_empty());
    }
    Some(service.cgroup.own_cpus().unwrap_or_default())
        .filter(|cpus| is_few(cpus) || (!cpus.is_empty() && service.cgroup.dedicated().0 > 0))
}

fn list(file: impl AsRef<Path>) -> Option<CpuList> {
    fs::read_to_string(Path::new(SYSTEM).join(file)).ok()?.parse().ok()
}

fn cores(usable: &CpuList) -> Vec<Core> {
    let nodes = list("node/online").unwrap_or_default().0.into_iter();
    let nodes = Vec::from_iter(
        nodes.filter_map(|node| Some((node, list(format!("node/node{node}/cpulist"))?))),
    );
    let core = |cpu: &u16| {
        let siblings = list(format!("cpu/cpu{cpu}/topology/thread_siblings_list"));
        let cpus = siblings.map_or(CpuList([*cpu].into()), |siblings| siblings.within(usable));
        (cpus.0.first() == Some(cpu)).then_some(())?;
        let caches = (0..)
            .map_while(|index| list(format!("cpu/cpu{cpu}/cache/index{index}/shared_cpu_list")));
        let cache = caches.last().and_then(|sharers| sharers.0.first().copied()).unwrap_or(0);
        let node = nodes.iter().find(|(_, cpus)| cpus.0.contains(cpu));
        Some(Core { cpus, cache, numa_node: node.map_or(0, |(node, _)| (*node).into()) })
    };
    usable.0.iter().filter_map(core).collect()
}
