//! A thread that looks into processes, for what their cgroups' counters do not say: which of an
//! offline workload's shared memory would return, and which NUMA nodes a service is bound to.

use std::collections::BTreeSet;
use std::io;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use levee_policies::memory::relief::SharedMemory;
use levee_policies::snapshot::{Sample, Snapshot};
use levee_policies::units::{Bytes, CgroupId, Moment};
use rustc_hash::FxHashMap;
use tokio::sync::{Notify, watch};

use super::holdings;
use crate::cgroup::Cgroup;
use crate::cgroup::numa::NumaNodes;
use crate::model::roster::Roster;
use crate::model::survey::HostLimit;
use crate::sys;
use crate::sys::worker::Worker;

/// Less shared memory than this, or a smaller change in it, is not worth a look.
const LEAST_SHARED: Bytes = Bytes::mib(1);
/// How often to inspect a workload anyway, since a file can be unlinked, or a process bound to NUMA
/// nodes, with no change in any counter.
const LOOK_AGAIN: Duration = Duration::from_secs(10);
/// A service whose memory has changed by this much may have new processes.
const LEAST_SERVICE_CHANGE: Bytes = Bytes::mib(8);
/// The most processes of one service whose NUMA binding is read.
const MAX_BOUND_PROCESSES: usize = 16;

pub type SharedMemories = FxHashMap<CgroupId, SharedMemory>;

pub struct Request {
    pub roster: Arc<Roster>,
    pub snapshot: Arc<Snapshot>,
    /// Whether memory is short. Victims may then soon be chosen, so earlier findings are not reused.
    pub is_memory_short: bool,
}

pub struct Inspector {
    worker: Worker<Request>,
    bindings: watch::Receiver<BTreeSet<NumaNodes>>,
    has_numa: bool,
}

impl Inspector {
    /// `publish` gets each new view of shared memory, and `changed` is told of new bindings.
    pub fn start(
        publish: impl Fn(SharedMemories) + Send + 'static,
        changed: Arc<Notify>,
    ) -> io::Result<Self> {
        let (new_bindings, bindings) = watch::channel(BTreeSet::new());
        let numa = NumaNodes::of_this_host();
        let has_numa = numa.is_some();
        let worker = Worker::start("inspector", 1, move |requests: Receiver<Request>, _| {
            let (mut shared, mut bound) = (Findings::default(), Findings::default());
            for request in requests {
                if look_at_shared_memory(&mut shared, &request) {
                    publish(shared.0.iter().map(|(id, it)| (*id, it.found)).collect());
                }
                if numa.as_ref().is_some_and(|all| look_at_bindings(&mut bound, all, &request)) {
                    let all = bound.0.values().flat_map(|it| &it.found).cloned().collect();
                    if new_bindings.send_replace(all) != *new_bindings.borrow() {
                        changed.notify_one();
                    }
                }
            }
        })?;
        Ok(Self { worker, bindings, has_numa })
    }

    /// Asks the thread for an inspection. The request is dropped if the thread is still busy, or if it
    /// has nothing to inspect and no findings to forget.
    pub fn request(&self, request: Request) {
        let size_of = shared_memory_worth_a_look(&request.roster);
        let has_work =
            self.has_numa || request.snapshot.running_offline().any(|it| size_of(it).is_some());
        self.worker.offer_unless_idle(request, has_work);
    }

    /// Each set of NUMA nodes that some online process is bound to.
    pub fn bindings(&self) -> BTreeSet<NumaNodes> {
        self.bindings.borrow().clone()
    }
}

struct Finding<T> {
    found: T,
    at: Moment,
    /// The workload's size when it was inspected. A change in it calls for another inspection.
    size: Bytes,
}

struct Findings<T>(FxHashMap<CgroupId, Finding<T>>);

impl<T> Default for Findings<T> {
    fn default() -> Self {
        Self(FxHashMap::default())
    }
}

impl<T> Findings<T> {
    /// Keeps a finding for each running workload for which `size_of` returns a size. A finding is renewed
    /// if `is_stale` says so, given its age and the change in size. Returns whether any has changed.
    fn update(
        &mut self,
        request: &Request,
        size_of: impl Fn(&Sample) -> Option<Bytes>,
        is_stale: impl Fn(Duration, Bytes) -> bool,
        look: impl Fn(&Cgroup, Bytes) -> T,
    ) -> bool {
        let (mut earlier, mut has_changed) = (std::mem::take(&mut self.0), false);
        for sample in request.snapshot.workloads.iter().filter(|sample| sample.populated) {
            let (id, Some(size)) = (sample.workload.id, size_of(sample)) else { continue };
            let is_fresh = |it: &Finding<T>| {
                !is_stale(sys::now().since(it.at), Bytes(it.size.0.abs_diff(size.0)))
            };
            let finding = earlier.remove(&id).filter(is_fresh).or_else(|| {
                has_changed = true;
                Some(Finding {
                    found: look(&request.roster.member(id)?.cgroup, size),
                    at: sys::now(),
                    size,
                })
            });
            self.0.extend(finding.map(|finding| (id, finding)));
        }
        has_changed || !earlier.is_empty()
    }
}

/// Returns a function that gives an offline workload's shared memory, if there is enough to inspect.
fn shared_memory_worth_a_look(roster: &Roster) -> impl Fn(&Sample) -> Option<Bytes> + use<> {
    // A mapping is committed before any of it is charged.
    let guards_commit = roster.limits.iter().any(|it| it.host_limit == Some(HostLimit::Commit));
    let least = if guards_commit { Bytes::ZERO } else { LEAST_SHARED };
    move |sample| {
        sample.workload.offline.as_ref()?;
        Some(sample.memory?.shared_bytes).filter(|shared| *shared >= least)
    }
}

fn look_at_shared_memory(findings: &mut Findings<SharedMemory>, request: &Request) -> bool {
    let size_of = shared_memory_worth_a_look(&request.roster);
    let is_stale =
        |age, change| request.is_memory_short || age >= LOOK_AGAIN || change >= LEAST_SHARED;
    findings.update(request, size_of, is_stale, holdings::shared_memory)
}

fn look_at_bindings(
    findings: &mut Findings<Vec<NumaNodes>>,
    all: &NumaNodes,
    request: &Request,
) -> bool {
    let size_of =
        |it: &Sample| it.memory.filter(|_| it.workload.offline.is_none()).map(|it| it.total());
    let is_stale = |age, change| age >= LOOK_AGAIN || change >= LEAST_SERVICE_CHANGE;
    let look = |cgroup: &Cgroup, _| {
        let pids = cgroup.pids().unwrap_or_default().into_iter().take(MAX_BOUND_PROCESSES);
        pids.filter_map(|pid| all.binding_of(pid)).collect()
    };
    findings.update(request, size_of, is_stale, look)
}
