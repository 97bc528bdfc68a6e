//! Whether a pod is offline, and how it is then treated. Any doubt leaves it online.

use std::collections::BTreeMap;

use levee_policies::snapshot::{Limit, OfflinePolicy};
use levee_policies::units::{Bytes, Millicores};

use super::pod::{Marks, Pod};
use crate::model::config::kubernetes::selector::{Entry, Marker, Selector};
use crate::model::config::kubernetes::{Capacity, Settings};

/// The priority of `system-cluster-critical`, the lower of the two critical priority classes.
const CRITICAL: i32 = 2_000_000_000;

/// Returns an offline pod's policy, or `None` for an online pod. The error says why a pod that
/// looks offline stays online.
pub fn classify(pod: &Pod, settings: &Settings) -> Result<Option<OfflinePolicy>, String> {
    if !is_marked(pod, &pod.marks, settings)? {
        let Capacity { advertise, cpu_resource, memory_resource, .. } = &settings.capacity;
        let mut ours = [cpu_resource, memory_resource].into_iter().filter(|_| *advertise);
        return match ours.find(|name| pod.requests.contains_key(&name.0)) {
            Some(name) => Err(format!("it requests {} but is not marked as offline", name.0)),
            None => Ok(None),
        };
    }
    if let Some(objection) = objection(pod, settings) {
        return Err(objection.into());
    }
    let mut entries = settings.treat.iter().chain(&settings.offline);
    let entry = entries.find(|it| it.matches(pod, &pod.marks)).map(|it| &it.0);
    Ok(Some(OfflinePolicy {
        priority: entry.and_then(|it| it.priority).unwrap_or(pod.priority),
        queue: Some(pod.namespace.clone()),
        job: pod.owner.as_ref().map(|(_, name)| format!("{}/{name}", pod.namespace).into()),
        protected: entry.is_some_and(|it| it.protected),
        never_hold: entry.is_some_and(|it| it.never_hold),
        never_kill: entry.is_some_and(|it| it.never_kill),
    }))
}

/// Whether the pod is marked as offline. Levee's own label decides, if the pod has it.
fn is_marked(pod: &Pod, marks: &Marks, settings: &Settings) -> Result<bool, String> {
    if let Some(offline) = Marker::LEVEE.read(marks)? {
        return Ok(offline);
    }
    let said =
        settings.markers().map(|marker| marker.read(marks)).collect::<Result<Vec<_>, _>>()?;
    let selected = || settings.offline.iter().any(|selector| selector.matches(pod, marks));
    Ok(!said.contains(&Some(false)) && (said.contains(&Some(true)) || selected()))
}

fn objection(pod: &Pod, settings: &Settings) -> Option<&'static str> {
    let Settings { allow, namespaces, .. } = settings;
    let owned_by = |kind: &str| pod.owner.as_ref().is_some_and(|(it, _)| it == kind);
    let objections = [
        (pod.static_uid.is_some(), "it is a static pod"),
        (pod.priority >= CRITICAL, "it is critical to the node or the cluster"),
        (
            !namespaces.is_empty() && !namespaces.contains(&pod.namespace),
            "kubernetes.namespaces does not list its namespace",
        ),
        (
            owned_by("DaemonSet") && !allow.daemon_sets,
            "a DaemonSet owns it, and kubernetes.allow.daemon_sets is not set",
        ),
        (
            owned_by("StatefulSet") && !allow.stateful_sets,
            "a StatefulSet owns it, and kubernetes.allow.stateful_sets is not set",
        ),
        (
            !allow.relabelled
                && pod
                    .first_marks
                    .as_ref()
                    .is_some_and(|it| is_marked(pod, it, settings) != Ok(true)),
            "it was marked only once it ran, and kubernetes.allow.relabelled is not set",
        ),
    ];
    objections.into_iter().find_map(|(holds, why)| holds.then_some(why))
}

/// Returns the limits that enforce the pod's batch resources. The kubelet sets no limit for a
/// resource that it does not know.
pub fn limits(pod: &Pod, capacity: &Capacity) -> Vec<Limit> {
    let only = |ours: &str, native: &str| {
        let applies = capacity.advertise && capacity.write_limits && !pod.native.contains(native);
        pod.limits.get(ours).copied().filter(|amount| applies && *amount > 0)
    };
    // The scheduler admits no more than a node has. The bound keeps the arithmetic safe regardless.
    let cpu = only(&capacity.cpu_resource.0, "cpu").map(|it| Millicores(it.min(u32::MAX.into())));
    let memory = only(&capacity.memory_resource.0, "memory").map(|it| Bytes(it.min(1 << 60)));
    let cpu = cpu.map(|quota_millicores| Limit::Cpu { quota_millicores });
    cpu.into_iter().chain(memory.map(|memory_bytes| Limit::Memory { memory_bytes })).collect()
}

impl Selector {
    pub fn matches(&self, pod: &Pod, marks: &Marks) -> bool {
        let Entry { labels, annotations, namespaces, priority_classes, qos_classes, .. } = &self.0;
        let has = |wanted: &BTreeMap<String, String>, all: &BTreeMap<String, String>| {
            wanted.iter().all(|(key, value)| all.get(key) == Some(value))
        };
        let lists = |names: &[String], name| names.is_empty() || names.contains(name);
        has(labels, &marks.labels)
            && has(annotations, &marks.annotations)
            && lists(namespaces, &pod.namespace)
            && lists(priority_classes, &pod.priority_class)
            && (qos_classes.is_empty() || qos_classes.iter().any(|it| Some(it.0) == pod.qos()))
    }
}
