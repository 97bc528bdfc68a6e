//! What Levee writes on a node, and the patches that get it there. Nothing else is touched.

use std::collections::{BTreeMap, BTreeSet};

use kube::ResourceExt;
use levee_policies::settings::Mode;
use levee_policies::taints::Taint;
use levee_policies::units::Name;
use serde_json::{Map, Value, json};

use super::known::Known;
use super::objects::{Amounts, Node};
use crate::model::config::kubernetes::{Effect, Settings};
use crate::model::status::{Status, label_value};

const ACCEPTS: &str = "levee.sh/accepts-offline";
const LABELS: [&str; 7] = [
    ACCEPTS,
    "levee.sh/reclaim-chance",
    "levee.sh/cpuarch",
    "levee.sh/cpumodel",
    "levee.sh/disktype",
    "levee.sh/lifecycle",
    "levee.sh/cpuperf",
];
const DISK_HEAVY: &str = "levee.sh/disk-heavy-jobs";
/// The annotation that lists the resources that Levee has added, so that it can remove them even
/// after their configured names have changed.
const RESOURCES: &str = "levee.sh/resources";
const GUARDING: &str = "LeveeGuarding";

/// The state that Levee wants the Node object to have. The default is that of a node on which Levee
/// has never run.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Wanted {
    pub taints: BTreeMap<Taint, Effect>,
    pub labels: BTreeMap<&'static str, String>,
    pub disk_heavy: Option<String>,
    pub conditions: BTreeMap<&'static str, Condition>,
    pub resources: BTreeMap<String, Offer>,
    /// Those of `resources` that are taken off the node for now. The scheduler reads a missing
    /// resource as none, so it places no pod that requests it. The kubelet skips a missing resource,
    /// so it rejects no pod, even after a restart. No amount could do both.
    pub withheld: BTreeSet<String>,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Condition {
    pub holds: bool,
    pub reason: &'static str,
    pub message: String,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Offer {
    /// The amount to advertise. It is `None` until it has been worked out, which leaves the node's
    /// value as it is.
    pub offered: Option<u64>,
    /// The amount that pods request. Levee never advertises less, since a kubelet that restarts
    /// rejects the running pods that no longer fit.
    pub requested: u64,
}

impl Offer {
    /// Whether the room that a finishing pod leaves must not go to another.
    fn is_used_up(self) -> bool {
        self.offered.is_some_and(|offered| offered == 0 || offered < self.requested)
    }
}

#[derive(Debug, PartialEq)]
pub enum Patch {
    Node(Value),
    Status(Value),
}

fn taint_key(taint: Taint) -> String {
    format!("levee.sh/{taint}")
}

impl Wanted {
    pub fn of(status: &Status, known: &Known, settings: &Settings) -> Self {
        let accepts = status.taints.is_empty().to_string();
        let chance = status.reclaim_chance();
        let values = [Some(&*accepts), chance.as_deref()]
            .into_iter()
            .chain(status.attributes.texts().map(|it| it.1));

        let tainted = Taint::ALL.map(|taint| {
            let active = status.taints.iter().find(|active| active.taint == taint);
            let (holds, message) = (active.is_some(), active.map(|it| it.cause.to_string()));
            let reason = if holds { "Tainted" } else { "Clear" };
            (taint.condition(), Condition { holds, reason, message: message.unwrap_or_default() })
        });
        let heavy: Vec<_> = status.disk_heavy_jobs.iter().map(Name::as_str).collect();

        let (names, offered) = (&settings.capacity, status.capacity.as_ref().map(|it| it.offered));
        let resources = [
            (&names.cpu_resource.0, offered.map(|it| it.cpu_millicores.0)),
            (&names.memory_resource.0, offered.map(|it| it.memory_bytes.0)),
        ]
        .map(|(name, offered)| (name.clone(), Offer { offered, requested: known.requested(name) }));
        Self {
            taints: status.taints.iter().map(|it| (it.taint, settings.taint_effect)).collect(),
            labels: (LABELS.into_iter().zip(values))
                .filter_map(|(key, value)| Some((key, label_value(value?))))
                .collect(),
            disk_heavy: (!heavy.is_empty()).then(|| heavy.join(",")),
            conditions: tainted.into_iter().chain([(GUARDING, guarding(status))]).collect(),
            withheld: resources
                .iter()
                .filter(|(_, offer)| {
                    names.advertise && (offer.is_used_up() || !status.taints.is_empty())
                })
                .map(|(name, _)| name.clone())
                .collect(),
            resources: resources.into_iter().filter(|_| names.advertise).collect(),
        }
    }

    /// Returns the state to pass through first, if any amount is to rise. A kubelet that still knew
    /// the old amount would reject the pods that the scheduler sends for the new one.
    pub fn before_a_rise(&self, node: &Node) -> Option<Self> {
        let rises = |(name, offer): &(&String, &Offer)| {
            let old = amount(&node.status.allocatable, name);
            !self.withheld.contains(*name) && old.is_some_and(|old| offer.offered > Some(old))
        };
        let mut first = self.clone();
        first.withheld.extend(self.resources.iter().filter(rises).map(|(name, _)| name.clone()));
        (first.withheld != self.withheld).then_some(first)
    }

    /// Returns the next patch that brings `node` towards this state. It applies only to that
    /// resource version, so that nobody else's taints are lost. `now` is in RFC 3339 format.
    pub fn next_patch(&self, node: &Node, now: &str) -> Option<Patch> {
        let version = node.resource_version();
        let (labels, annotations, taints) =
            (self.labels(node), self.annotations(node), self.taints(node));
        if !labels.is_empty() || !annotations.is_empty() || taints.is_some() {
            let metadata =
                json!({"resourceVersion": version, "labels": labels, "annotations": annotations});
            let spec = Map::from_iter(taints.map(|taints| ("taints".into(), taints.into())));
            return Some(Patch::Node(json!({"metadata": metadata, "spec": spec})));
        }
        let (capacity, conditions) = (self.amounts(node), self.conditions(node, now));
        let mut status = Map::new();
        if !capacity.is_empty() {
            // The kubelet would copy `capacity` to `allocatable` only at its next report.
            status.insert("allocatable".into(), capacity.clone().into());
            status.insert("capacity".into(), capacity.into());
        }
        status.extend((!conditions.is_empty()).then(|| ("conditions".into(), conditions.into())));
        let patch = json!({"metadata": {"resourceVersion": version}, "status": status});
        (!status.is_empty()).then_some(Patch::Status(patch))
    }

    /// Whether the node advertises less than its pods request, or a resource that should be
    /// withheld. Either must be corrected without delay.
    pub fn is_overdrawn(&self, node: &Node) -> bool {
        let short = |(name, offer): (&String, &Offer)| {
            let is_wrong = |amount| amount < offer.requested || self.withheld.contains(name);
            amount(&node.status.allocatable, name).is_some_and(is_wrong)
        };
        self.resources.iter().any(short)
    }

    fn labels(&self, node: &Node) -> Map<String, Value> {
        changes(node.labels(), LABELS.map(|key| (key, self.labels.get(key))))
    }

    /// Returns the changes to the annotations. A resource is listed before it is added to the node,
    /// and stays listed until it has been removed.
    fn annotations(&self, node: &Node) -> Map<String, Value> {
        let present = listed(node).filter(|name| node.status.capacity.contains_key(*name));
        let mut names: Vec<_> = present.chain(self.resources.keys().map(String::as_str)).collect();
        names.sort_unstable();
        names.dedup();
        let names = (!names.is_empty()).then(|| names.join(","));
        changes(
            node.annotations(),
            [(RESOURCES, names.as_ref()), (DISK_HEAVY, self.disk_heavy.as_ref())],
        )
    }

    /// Returns the node's whole new list of taints, or `None` if it need not change.
    fn taints(&self, node: &Node) -> Option<Vec<Value>> {
        let is_ours =
            |it: &Value| Taint::ALL.into_iter().any(|taint| it["key"] == taint_key(taint));
        let (ours, theirs): (Vec<_>, Vec<_>) = node.spec.taints.iter().cloned().partition(is_ours);
        let wanted: Vec<_> = (self.taints.iter())
            .map(|(taint, effect)| json!({"key": taint_key(*taint), "effect": effect.to_string()}))
            .collect();
        let has = |it: &Value| {
            ours.iter().any(|old| old["key"] == it["key"] && old["effect"] == it["effect"])
        };
        (ours.len() != wanted.len() || !wanted.iter().all(has)).then(|| [theirs, wanted].concat())
    }

    fn amounts(&self, node: &Node) -> Map<String, Value> {
        let (capacity, allocatable) = (&node.status.capacity, &node.status.allocatable);
        let is_wanted =
            |name: &str| self.resources.contains_key(name) && !self.withheld.contains(name);
        let is_present = |name: &str| capacity.contains_key(name) || allocatable.contains_key(name);
        let dropped = listed(node).filter(|name| is_present(name) && !is_wanted(name));
        let set = self.resources.iter().filter(|(name, _)| is_wanted(name)).filter_map(
            |(name, offer)| {
                let old = amount(capacity, name);
                let new = offer.offered.or(old)?.max(offer.requested);
                let differs = old != Some(new) || amount(allocatable, name) != Some(new);
                differs.then(|| (name.clone(), new.to_string().into()))
            },
        );
        dropped.map(|name| (name.into(), Value::Null)).chain(set).collect()
    }

    /// Returns the changes to the conditions. They get no regular heartbeat, so that an idle node
    /// makes no writes.
    fn conditions(&self, node: &Node, now: &str) -> Vec<Value> {
        let change = |kind: &str| {
            let old = node.status.conditions.iter().find(|it| it["type"] == kind);
            let Some(Condition { holds, reason, message }) = self.conditions.get(kind) else {
                return old.map(|_| json!({"type": kind, "$patch": "delete"}));
            };
            let (old, status) =
                (old.unwrap_or(&Value::Null), if *holds { "True" } else { "False" });
            let since = old["lastTransitionTime"].as_str().filter(|_| old["status"] == status);
            let is_same =
                old["reason"] == *reason && old["message"].as_str().unwrap_or("") == message;
            (since.is_none() || !is_same).then(|| {
                json!({
                    "type": kind, "status": status, "reason": reason, "message": message,
                    "lastHeartbeatTime": now, "lastTransitionTime": since.unwrap_or(now),
                })
            })
        };
        Taint::ALL.map(Taint::condition).into_iter().chain([GUARDING]).filter_map(change).collect()
    }
}

fn guarding(status: &Status) -> Condition {
    let (reason, message) = match &status.not_ready {
        Some(why) => ("NotReady", why.as_str()),
        None if status.paused => ("Paused", "an operator has paused the agent"),
        None if status.mode != Mode::Enforce => ("Observing", "the memory rule only observes"),
        None => ("Armed", "the memory rule enforces"),
    };
    Condition { holds: reason == "Armed", reason, message: message.into() }
}

fn amount(amounts: &Amounts, name: &str) -> Option<u64> {
    amounts.get(name)?.value()
}

/// Returns the resources that Levee's annotation lists. The kubelet's own resources are left out,
/// whatever the annotation says.
fn listed(node: &Node) -> impl Iterator<Item = &str> {
    let names = node.annotations().get(RESOURCES).into_iter().flat_map(|it| it.split(','));
    names.filter(|name| name.contains('/'))
}

/// Returns the differences as a JSON merge patch, in which null removes a key.
fn changes<'a>(
    present: &BTreeMap<String, String>,
    wanted: impl IntoIterator<Item = (&'a str, Option<&'a String>)>,
) -> Map<String, Value> {
    let changed = wanted.into_iter().filter(|(key, value)| present.get(*key) != *value);
    changed.map(|(key, value)| (key.into(), json!(value))).collect()
}
