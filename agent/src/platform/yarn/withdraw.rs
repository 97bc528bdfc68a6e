//! Restoring the node's configured size when no agent is running, or the YARN platform is turned off.

use anyhow::{Context, Result};

use super::http::{Failure, Http};
use super::known::{Known, Node};
use super::replies::Size;
use super::resource_manager::ResourceManager;
use super::{NAME, node_manager};
use crate::sys::state_dir::{self, StateDir};

/// The node states from which a NodeManager can come back only by being restarted.
const ENDED: [&str; 3] = ["SHUTDOWN", "DECOMMISSIONED", "REBOOTED"];

/// Undoes an earlier agent's resize and removes its checkpoint. Returns the restored size, if it resized.
pub async fn withdraw(dir: &StateDir) -> Result<Option<Size>> {
    let file = dir.platform_checkpoint(NAME);
    let Known { node, resized_through, .. } = Known::load(&file)?;
    let mut restored = None;
    if let Some((node, access)) = node.zip(resized_through) {
        let undone = async {
            Ok::<_, anyhow::Error>(undo(&ResourceManager::new(Http::new(access)?), &node).await?)
        };
        restored = undone.await.with_context(|| {
            format!(
                "{} is not back at {}: try again, or restart the NodeManager and remove {}",
                node.id,
                node.configured,
                file.display()
            )
        })?;
    }
    state_dir::remove(&file).map(|()| restored)
}

async fn undo(manager: &ResourceManager, node: &Node) -> Result<Option<Size>, Failure> {
    if node_manager::info(&manager.http).await.is_ok_and(|info| info.started != node.started) {
        return Ok(None);
    }
    match manager.node(&node.id).await {
        Err(Failure::Absent(_)) => Ok(None),
        Ok(now) if now.size == node.configured || ENDED.contains(&&*now.state) => Ok(None),
        now => {
            manager.resize(&node.id, &now?, node.configured).await.map(|()| Some(node.configured))
        }
    }
}
