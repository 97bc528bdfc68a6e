//! What Levee stores about a pod. The pod's class is worked out from this, so that a checkpoint
//! stays valid under another configuration.

use std::collections::{BTreeMap, BTreeSet};
use std::time::SystemTime;

use levee_policies::units::Name;
use serde::{Deserialize, Serialize};

use super::objects::{self, Amounts, Container, PodSpec};
use crate::model::config::kubernetes::selector::{Marker, Qos};

pub use crate::model::config::kubernetes::selector::Marks;

/// The most labels, and the most annotations, that are kept for a pod. This and `MAX_VALUE` bound
/// the memory that a pod can make the agent use. No marker in real use reaches either.
const MAX_MARKS: usize = 128;
const MAX_VALUE: usize = 256;
/// The annotation on a static pod's mirror pod that has the UID by which the kubelet knows the pod.
const MIRROR: &str = "kubernetes.io/config.mirror";
const DEFAULT_GRACE_SECONDS: u64 = 30;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Pod {
    pub uid: String,
    pub namespace: String,
    pub name: String,
    /// The UID in the name of a static pod's cgroup, which differs from `uid`.
    pub static_uid: Option<String>,
    pub marks: Marks,
    /// The labels and annotations with which the pod started, if they have changed since.
    pub first_marks: Option<Marks>,
    /// The kind and the name of the pod's controller.
    pub owner: Option<(String, String)>,
    pub priority: i32,
    pub priority_class: String,
    pub qos_class: String,
    pub grace_seconds: u64,
    /// The pod's request for each extended resource (one with a domain), as the scheduler counts it.
    pub requests: BTreeMap<String, u64>,
    /// The pod's limit for each extended resource for which every container has a limit.
    pub limits: BTreeMap<String, u64>,
    /// The built-in resources, such as `cpu` and `memory`, that the pod, its runtime or any container requests.
    pub native: BTreeSet<String>,
    /// The number of cores that the kubelet's static CPU policy would reserve for the pod.
    pub whole_cores: u64,
    pub started: bool,
    pub finished: bool,
    /// Whether the API server has accepted the pod's deletion.
    pub terminating: bool,
    /// When the pod's containers were killed in a memory emergency. Such a pod must then be deleted.
    pub killed_at: Option<SystemTime>,
}

impl Pod {
    pub fn new(objects::Pod { metadata, spec, status }: objects::Pod) -> Self {
        let bounded = |table: Option<BTreeMap<String, String>>| {
            let pairs = table.into_iter().flatten().enumerate();
            let pairs =
                pairs.filter(|(index, (key, _))| *index < MAX_MARKS || Marker::has_key(key));
            // A long value is cut, so that a malformed marker is still seen.
            pairs.map(|(_, (key, value))| (key, value.chars().take(MAX_VALUE).collect())).collect()
        };
        let containers = || spec.containers.iter().chain(&spec.init_containers);
        let requested = containers().flat_map(|it| it.resources.requests.keys());
        let requested = requested.chain(spec.resources.requests.keys()).chain(spec.overhead.keys());
        let (extended, native): (BTreeSet<_>, _) = requested.partition(|name| name.contains('/'));
        let totals = |of: fn(&Container) -> &Amounts| {
            extended.iter().map(|name| ((*name).clone(), total(&spec, name, of))).collect()
        };
        let mut limits: BTreeMap<String, u64> = totals(|it| &it.resources.limits);
        limits.retain(|name, _| containers().all(|it| it.resources.limits.contains_key(name)));
        let cores =
            spec.containers.iter().filter_map(|it| it.resources.requests.get("cpu")?.plain());
        let whole_cores =
            cores.filter(|_| status.qos_class == "Guaranteed").fold(0, u64::saturating_add);
        let owner =
            metadata.owner_references.into_iter().flatten().find(|it| it.controller == Some(true));
        Self {
            uid: metadata.uid.unwrap_or_default(),
            namespace: metadata.namespace.unwrap_or_default(),
            name: metadata.name.unwrap_or_default(),
            static_uid: metadata.annotations.as_ref().and_then(|it| it.get(MIRROR).cloned()),
            marks: Marks {
                labels: bounded(metadata.labels),
                annotations: bounded(metadata.annotations),
            },
            first_marks: None,
            owner: owner.map(|owner| (owner.kind, owner.name)),
            priority: spec.priority,
            priority_class: spec.priority_class_name.clone(),
            qos_class: status.qos_class,
            grace_seconds: spec.termination_grace_period_seconds.unwrap_or(DEFAULT_GRACE_SECONDS),
            requests: totals(|it| &it.resources.requests),
            limits,
            native: native.into_iter().cloned().collect(),
            whole_cores,
            started: !["", "Pending"].contains(&status.phase.as_str()),
            finished: ["Succeeded", "Failed"].contains(&status.phase.as_str()),
            terminating: metadata.deletion_timestamp.is_some(),
            killed_at: None,
        }
    }

    /// Carries over the facts that only `old`, an earlier version of the same pod, can provide.
    pub fn after(self, old: &Self) -> Self {
        let first = old.first_marks.as_ref().unwrap_or(&old.marks);
        Self {
            first_marks: (old.started && *first != self.marks).then(|| first.clone()),
            terminating: self.terminating || old.terminating,
            killed_at: old.killed_at,
            // A StatefulSet that is deleted may leave its pods behind.
            owner: self.owner.or_else(|| old.owner.clone()),
            ..self
        }
    }

    /// Returns the pod's name as `NAMESPACE/NAME`.
    pub fn title(&self) -> Name {
        format!("{}/{}", self.namespace, self.name).into()
    }

    pub fn qos(&self) -> Option<Qos> {
        self.qos_class.parse().ok()
    }
}

/// Returns the most of a resource that the pod needs at once. That is the sum for its containers
/// and sidecars, or for one init container and the sidecars that started before it.
fn total(spec: &PodSpec, resource: &str, of: fn(&Container) -> &Amounts) -> u64 {
    let amount = |it: &Container| of(it).get(resource).and_then(|it| it.value()).unwrap_or(0);
    let (mut sidecars, mut peak) = (0_u64, 0);
    for container in &spec.init_containers {
        let now = sidecars.saturating_add(amount(container));
        peak = peak.max(now);
        sidecars = if container.restart_policy == "Always" { now } else { sidecars };
    }
    peak.max(spec.containers.iter().map(amount).fold(sidecars, u64::saturating_add))
}
