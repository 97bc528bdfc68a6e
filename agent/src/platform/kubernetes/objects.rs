//! Pods and nodes as the API server sends them, cut down to what Levee reads. The full types would
//! add megabytes of code, all of it locked in memory.

use std::collections::BTreeMap;

use k8s_openapi::{ClusterResourceScope, Metadata, NamespaceResourceScope, Resource};
use kube::api::ObjectMeta;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

pub type Pod = Object<PodSpec, PodStatus>;
pub type Node = Object<NodeSpec, NodeStatus>;
pub type Amounts = BTreeMap<String, Quantity>;

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Object<Spec, Status> {
    #[serde(deserialize_with = "without_managed_fields")]
    pub metadata: ObjectMeta,
    pub spec: Spec,
    pub status: Status,
}

fn without_managed_fields<'de, D: Deserializer<'de>>(from: D) -> Result<ObjectMeta, D::Error> {
    Ok(ObjectMeta { managed_fields: None, ..ObjectMeta::deserialize(from)? })
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodSpec {
    pub priority: i32,
    pub priority_class_name: String,
    pub termination_grace_period_seconds: Option<u64>,
    pub containers: Vec<Container>,
    pub init_containers: Vec<Container>,
    /// The resources of the pod as a whole, and what its runtime needs on top of its containers.
    pub resources: Requirements,
    pub overhead: Amounts,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Container {
    pub resources: Requirements,
    /// `Always` makes an init container a sidecar.
    pub restart_policy: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct Requirements {
    pub requests: Amounts,
    pub limits: Amounts,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct PodStatus {
    pub phase: String,
    pub qos_class: String,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeSpec {
    /// The taints as raw JSON, since those of other controllers must be written back unchanged.
    pub taints: Vec<Value>,
}

#[derive(Clone, Debug, Default, Deserialize)]
#[serde(default)]
pub struct NodeStatus {
    pub capacity: Amounts,
    pub allocatable: Amounts,
    pub conditions: Vec<Value>,
}

#[derive(Clone, Debug, Deserialize)]
pub struct Quantity(String);

impl Quantity {
    /// Returns the quantity if it is a whole number with no suffix.
    pub fn plain(&self) -> Option<u64> {
        self.0.parse().ok()
    }

    /// Returns the quantity in whole units, rounded up.
    pub fn value(&self) -> Option<u64> {
        let scaled = |base: f64, suffixes: [&str; 6]| {
            suffixes.into_iter().zip(1..).find_map(|(suffix, power)| {
                Some(self.0.strip_suffix(suffix)?.parse::<f64>().ok()? * base.powi(power))
            })
        };
        let value = (self.0.parse::<f64>().ok())
            .or_else(|| scaled(1024.0, ["Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]))
            .or_else(|| scaled(1000.0, ["k", "M", "G", "T", "P", "E"]))
            .or_else(|| Some(self.0.strip_suffix('m')?.parse::<f64>().ok()? / 1000.0));
        value.map(|value| value.ceil() as u64)
    }
}

impl Resource for Pod {
    const API_VERSION: &'static str = "v1";
    const GROUP: &'static str = "";
    const KIND: &'static str = "Pod";
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = "pods";
    type Scope = NamespaceResourceScope;
}

impl Resource for Node {
    const API_VERSION: &'static str = "v1";
    const GROUP: &'static str = "";
    const KIND: &'static str = "Node";
    const VERSION: &'static str = "v1";
    const URL_PATH_SEGMENT: &'static str = "nodes";
    type Scope = ClusterResourceScope;
}

impl<Spec, Status> Metadata for Object<Spec, Status>
where
    Self: Resource,
{
    type Ty = ObjectMeta;

    fn metadata(&self) -> &ObjectMeta {
        &self.metadata
    }

    fn metadata_mut(&mut self) -> &mut ObjectMeta {
        &mut self.metadata
    }
}

impl kube::api::Evict for Pod {}
