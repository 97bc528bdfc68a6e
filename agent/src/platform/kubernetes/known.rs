//! What is known of this node and its pods, and its checkpoint.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::Arc;

use anyhow::Result;
use kube::ResourceExt;
use levee_policies::units::Bytes;
use serde::{Deserialize, Serialize};

use super::objects::{self, Node};
use super::pod::Pod;
use crate::sys::state_dir;

const FORMAT: u32 = 1;
const PAUSE: &str = "levee.sh/paused";

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Known {
    /// The node's pods by UID, or `None` until this agent or an earlier one has listed them.
    pub pods: Option<BTreeMap<String, Arc<Pod>>>,
    pub allocatable_memory: Option<Bytes>,
    /// The value of the node's `levee.sh/paused` annotation.
    pub pause: Option<String>,
}

impl Known {
    pub fn load(file: &Path) -> Result<Self> {
        Ok(state_dir::load(file, FORMAT)?.unwrap_or_default())
    }

    pub fn store(&self, file: &Path) -> Result<()> {
        state_dir::store(file, FORMAT, self)
    }

    pub fn pods(&self) -> impl Iterator<Item = &Arc<Pod>> {
        self.pods.iter().flat_map(BTreeMap::values)
    }

    /// Combines a pod from the API server with what was known of it before, and returns it with its UID.
    pub fn merge(&self, pod: objects::Pod) -> (String, Arc<Pod>) {
        let mut pod = Pod::new(pod);
        if let Some(old) = self.pods.as_ref().and_then(|pods| pods.get(&pod.uid)) {
            pod = pod.after(old);
        }
        (pod.uid.clone(), Arc::new(pod))
    }

    /// Stores a pod from the API server, and returns whether anything has changed.
    pub fn update(&mut self, pod: objects::Pod) -> bool {
        let (uid, pod) = self.merge(pod);
        self.pods.get_or_insert_default().insert(uid, pod.clone()) != Some(pod)
    }

    pub fn amend(&mut self, uid: &str, change: impl FnOnce(&mut Pod)) {
        if let Some(pod) = self.pods.as_mut().and_then(|pods| pods.get_mut(uid)) {
            change(Arc::make_mut(pod));
        }
    }

    /// Stores the node's allocatable memory and pause annotation, and returns whether either has changed.
    pub fn note_node(&mut self, node: &Node) -> bool {
        // The kubelet takes huge pages off what is allocatable, but not off the pods' limit.
        let counts = |name: &str| name == "memory" || name.starts_with("hugepages-");
        let amounts = node.status.allocatable.iter().filter(|(name, _)| counts(name));
        let allocatable = amounts.filter_map(|(_, it)| it.value()).reduce(u64::saturating_add);
        let new = (allocatable.map(Bytes), node.annotations().get(PAUSE).cloned());
        let is_news = new != (self.allocatable_memory, self.pause.take());
        (self.allocatable_memory, self.pause) = new;
        is_news
    }

    /// Whether the node's annotation pauses the agent. The error describes an invalid value.
    pub fn is_paused(&self) -> Result<bool, String> {
        let value = self.pause.as_deref().unwrap_or("false");
        value.trim().to_ascii_lowercase().parse().map_err(|_| {
            format!("the node is not paused: its {PAUSE} is {value:?}, not \"true\" or \"false\"")
        })
    }

    /// Returns the total of `resource` requested by the pods that the kubelet would admit again
    /// after a restart.
    pub fn requested(&self, resource: &str) -> u64 {
        let running = self.pods().filter(|pod| !pod.finished);
        running.filter_map(|pod| pod.requests.get(resource).copied()).fold(0, u64::saturating_add)
    }
}
