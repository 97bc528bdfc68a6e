//! Matching the kubelet's cgroups with the pods that are known.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use levee_policies::capacity::Resources;
use levee_policies::snapshot::Limit;
use levee_policies::units::{Bytes, CgroupId, Millicores, Name};

use super::known::Known;
use super::pod::Pod;
use super::{class, layout};
use crate::cgroup::Cgroup;
use crate::model::config::kubernetes::Settings;
use crate::model::config::kubernetes::selector::Qos;
use crate::model::roster::Member;
use crate::model::survey::{EvictionContract, Survey, Threshold};
use crate::platform::vital::vital_within;
use crate::platform::walk::CgroupWalk;

const KUBELET_DEFAULT: Bytes = Bytes::mib(100);
/// How much later than the kubelet the agent may hear of a pod.
const WATCH_LAG: Duration = Duration::from_secs(5);

#[derive(Default)]
pub struct Surveyor {
    tops: Vec<Arc<Cgroup>>,
    cgroups: CgroupWalk,
    /// The pod in each cgroup. A pod that is deleted by force keeps its class until its cgroup has
    /// gone too.
    pods: HashMap<CgroupId, Arc<Pod>>,
    /// The allocatable memory from which the kubelet's threshold was worked out, and that threshold.
    inferred: Option<(Bytes, Bytes)>,
    /// The cgroups of the pods that the API server has not told of.
    unknown: HashMap<CgroupId, UnknownPod>,
}

#[derive(Clone, Copy, PartialEq)]
enum UnknownPod {
    /// The pod's cgroup has no processes.
    Empty,
    /// The pod is running. If it is still unknown at this time, the watch on the API server has
    /// probably missed it.
    ExpectedBy(Instant),
    /// The pod has stayed unknown for too long, and [`Surveyor::has_newly_missed_a_pod`] has said so.
    Missed,
}

impl Surveyor {
    pub fn pod(&self, id: CgroupId) -> Option<&Arc<Pod>> {
        self.pods.get(&id)
    }

    pub fn pod_named(&self, title: &Name) -> Option<&Arc<Pod>> {
        // A new pod may reuse a name while the old pod's cgroup still exists.
        let named = self.pods.iter().filter(|(_, pod)| pod.title() == *title);
        named.max_by_key(|(id, _)| **id).map(|(_, pod)| pod)
    }

    /// Whether a pod has run for a while without being known. It says so once for each such pod,
    /// since a static pod without a mirror is never known.
    pub(super) fn has_newly_missed_a_pod(&mut self) -> bool {
        let now = Instant::now();
        let is_overdue =
            |pod: &UnknownPod| matches!(pod, UnknownPod::ExpectedBy(due) if *due <= now);
        let overdue = self.unknown.values_mut().filter(|pod| is_overdue(pod));
        overdue.map(|pod| *pod = UnknownPod::Missed).count() > 0
    }

    /// Whether the next survey can wait for an event. It cannot while the kubelet's cgroup is missing
    /// or an unknown pod is still expected, since neither wait ends with an event.
    pub(super) fn is_settled(&self) -> bool {
        !self.tops.is_empty() && self.unknown.values().all(|pod| *pod == UnknownPod::Missed)
    }

    /// Lists the pods as workloads. `vital` has the cgroups that must stay online, and what each contains.
    pub fn survey(
        &mut self,
        root: &Arc<Cgroup>,
        (known, settings): (&Known, &Settings),
        vital: &[(PathBuf, &str)],
    ) -> Survey {
        let mut survey = Survey::default();
        let by_uid: HashMap<_, _> =
            known.pods().map(|pod| (pod.static_uid.as_ref().unwrap_or(&pod.uid), pod)).collect();
        let mut earlier = std::mem::take(&mut self.pods);
        let unknown_before = std::mem::take(&mut self.unknown);
        for (uid, cgroup) in self.walk(root, &mut survey) {
            let pod = by_uid.get(&uid).map(|pod| Arc::clone(pod)).or(earlier.remove(&cgroup.id()));
            let Some(pod) = pod else {
                let state = match unknown_before.get(&cgroup.id()) {
                    _ if !cgroup.is_populated() => UnknownPod::Empty,
                    None | Some(UnknownPod::Empty) => {
                        UnknownPod::ExpectedBy(Instant::now() + WATCH_LAG)
                    }
                    Some(state) => *state,
                };
                self.unknown.insert(cgroup.id(), state);
                survey.members.push(Member::new(cgroup, None));
                continue;
            };
            survey.members.push(member(
                &pod,
                cgroup.clone(),
                settings,
                vital,
                &mut survey.warnings,
            ));
            self.pods.insert(cgroup.id(), pod);
        }
        let is_named =
            |pod: &Pod| settings.online.iter().any(|named| named.0.matches(pod, &pod.marks));
        let named = self.pods.iter().filter(|(_, pod)| is_named(pod)).map(|(id, _)| *id);
        survey.named_services = (!settings.online.is_empty()).then(|| named.collect());
        self.add_thresholds(root, known, settings, &mut survey);

        let capacity = &settings.capacity;
        survey.allocated = capacity.advertise.then(|| Resources {
            cpu_millicores: Millicores(known.requested(&capacity.cpu_resource.0)),
            memory_bytes: Bytes(known.requested(&capacity.memory_resource.0)),
        });
        survey.warnings.extend(known.is_paused().err());
        survey.not_ready = match (&known.pods, &self.tops[..]) {
            (None, _) => Some("the node's pods have yet to be listed".into()),
            (_, []) => Some("the kubelet's cgroup, kubepods, is not in sight".into()),
            _ => None,
        };
        survey
    }

    /// Each pod's cgroup, with the UID in its name.
    fn walk(&mut self, root: &Cgroup, survey: &mut Survey) -> Vec<(String, Arc<Cgroup>)> {
        self.tops.retain(|top| root.open(top.path()).is_ok_and(|now| now.id() == top.id()));
        if self.tops.is_empty() {
            self.tops = layout::find_tops(root).into_iter().map(Arc::new).collect();
        }
        survey.claimed = self.tops.iter().map(|top| top.path().into()).collect();

        let mut pods = Vec::new();
        let mut branches: Vec<_> = self.tops.iter().map(|top| (top.clone(), true)).collect();
        while let Some((branch, is_top)) = branches.pop() {
            for child in self.cgroups.children(&branch, usize::MAX) {
                let name = child.path().file_name().unwrap_or_default();
                match layout::pod_uid(name) {
                    Some(uid) => pods.push((uid, child)),
                    None if is_top && layout::is_qos_level(name) => branches.push((child, false)),
                    None => survey.members.push(Member::new(child, None)),
                }
            }
            survey.branches.push(branch);
        }
        survey.warnings.extend(self.cgroups.finish());
        pods
    }

    /// Adds the kubelet's eviction threshold, which it applies to both the node's memory and the
    /// pods' limit.
    fn add_thresholds(
        &mut self,
        root: &Arc<Cgroup>,
        known: &Known,
        settings: &Settings,
        survey: &mut Survey,
    ) {
        let Some(top) = self.tops.first() else { return };
        let limit = top.limit();
        // Allocatable memory is the pods' limit minus the threshold. A kubelet with new settings changes
        // the limit first, so the threshold is worked out again only when the allocatable memory changes.
        if self.inferred.map(|(from, _)| from) != known.allocatable_memory {
            self.inferred = limit.zip(known.allocatable_memory).map(|(limit, it)| (it, limit - it));
        }
        let mut inferred = self.inferred.map(|(_, level)| level);
        let absurd = inferred.take_if(|level| limit.is_some_and(|it| level.0 > it.0 / 3));
        if let Some(level) = absurd.filter(|_| settings.kubelet_threshold.is_none()) {
            survey.warnings.push(format!(
                "the kubelet's threshold seems to be {level}, and is taken for its default: set \
                 kubernetes.kubelet_threshold"
            ));
        }
        let level = settings.kubelet_threshold.or(inferred).unwrap_or(KUBELET_DEFAULT);
        let threshold =
            |name| Threshold { name: Name::new(name), reserve: level + settings.kubelet_margin };
        if level > Bytes::ZERO {
            survey.thresholds.push((root.clone(), threshold("kubelet:node")));
            survey.thresholds.extend(limit.map(|_| (top.clone(), threshold("kubelet:pods"))));
        }
    }
}

fn member(
    pod: &Pod,
    cgroup: Arc<Cgroup>,
    settings: &Settings,
    vital: &[(PathBuf, &str)],
    warnings: &mut Vec<String>,
) -> Member {
    let class = match (class::classify(pod, settings), vital_within(vital, &cgroup)) {
        (Ok(Some(_)), Some(who)) => Err(format!("it holds {who}")),
        (class, _) => class,
    };
    let warn = |why| warnings.push(format!("the pod {} stays online: {why}", pod.title()));
    let policy = class.map_err(warn).ok().flatten().map(Arc::new);
    // Writing the weight of an idle cgroup fails. The kubelet does so when it makes a pod's cgroup
    // and when it resizes the pod, and a BestEffort pod cannot be resized.
    let is_settled = pod.qos() == Some(Qos::BestEffort) && pod.started;
    let terms = policy.is_some().then(|| EvictionContract {
        patience: settings.eviction_deadline.0,
        parts: layout::containers,
        idle: if is_settled { Limit::Idle } else { Limit::LeastWeight },
        limits: class::limits(pod, &settings.capacity),
        scratch_dir: Some(Name::new(&pod.uid)),
    });
    let is_pinned = pod.whole_cores > 0 && layout::is_pinned(&cgroup);
    let dedicated = is_pinned.then(|| Millicores(pod.whole_cores.saturating_mul(1000)));
    let mut member =
        Member { terms: terms.map(Arc::new), dedicated, ..Member::new(cgroup, policy) };
    member.workload.name = pod.title();
    member
}
