//! Keeping one node of the cluster large enough for any container while a plan is in force.
//!
//! YARN fails a request that is larger than its largest node, and a plan shrinks every node at once.
//! A node gives way only to one with a lower id, so the first large node stays large without any
//! agreement between the agents.

use std::time::{Duration, Instant};

use super::http::Failure;
use super::known::Node;
use super::replies::Size;
use super::resource_manager::ResourceManager;

/// How long an answer holds. Another node takes over within this time if the anchor goes away.
const RECHECK: Duration = Duration::from_secs(60);

#[derive(Default)]
pub struct Anchoring {
    /// The node that this one relies on, which spares it listing all nodes again.
    anchor: Option<String>,
    /// The least size that a plan may give this node, and when that was found.
    floor: Option<(Size, Instant)>,
}

impl Anchoring {
    /// Returns the least size that a plan may give the node. If that cannot be found out, it is the
    /// node's configured size, and the failure is returned too.
    pub async fn floor(
        &mut self,
        manager: &ResourceManager,
        own: &Node,
        unplanned: Size,
        named: Option<&str>,
    ) -> (Size, Option<Failure>) {
        if let Some((floor, _)) = self.floor.filter(|(_, at)| at.elapsed() < RECHECK) {
            return (floor, None);
        }
        match self.find(manager, own, unplanned, named).await {
            Ok(floor) => (self.floor.insert((floor, Instant::now())).0, None),
            Err(failure) => (self.floor.map_or(own.configured, |(floor, _)| floor), Some(failure)),
        }
    }

    async fn find(
        &mut self,
        manager: &ResourceManager,
        own: &Node,
        unplanned: Size,
        named: Option<&str>,
    ) -> Result<Size, Failure> {
        let largest = manager.maximum_allocation().await?.at_most(own.configured);
        if named == Some(&own.id) {
            return Ok(largest);
        }
        // This node gives way to any that holds as much as it would itself without the plan.
        let enough = largest.at_most(unplanned);
        if let Some(id) = named.or(self.anchor.as_deref()) {
            match manager.node(id).await {
                Ok(node) if node.state == "RUNNING" && enough.at_most(node.size) == enough => {
                    return Ok(Size::default());
                }
                Ok(_) | Err(Failure::Absent(_)) => {}
                Err(failure) => return Err(failure),
            }
        }
        self.anchor = choose(&own.id, enough, manager.running_nodes().await?);
        Ok(if self.anchor.is_some() { Size::default() } else { largest })
    }
}

/// Returns the node that `own` may rely on to hold a container of the `largest` size.
pub fn choose(own: &str, largest: Size, nodes: Vec<(String, Size)>) -> Option<String> {
    let large = nodes.into_iter().filter(|(_, size)| largest.at_most(*size) == largest);
    large.map(|(id, _)| id).min().filter(|id| id.as_str() < own)
}
