//! Keeping the Node object in the wanted state. It is written only when it differs.

use std::sync::Arc;
use std::time::Duration;

use kube::api::{self as kube_api, PatchParams};
use kube::{Api, Client, ResourceExt};
use tokio::sync::watch;
use tokio::time::{sleep, timeout};

use super::api::{self, Failure, Shared, call};
use super::node::{Patch, Wanted};
use super::objects::Node;
use crate::platform::remote::Backoff;

pub const CONFLICT: u16 = 409;
/// How long to wait for the watch to deliver the node's new version after a write or a conflict.
const CATCH_UP: Duration = Duration::from_secs(2);
/// How much later than the scheduler the kubelet may learn of a change.
const KUBELET_LAG: Duration = Duration::from_secs(1);
/// The most patches that an update needs: the node, its status, and the node again to drop a
/// resource from the annotation.
const MOST_STEPS: usize = 3;

pub async fn run(shared: Arc<Shared>, mut wanted: watch::Receiver<Option<Wanted>>) {
    let (mut node, mut backoff, mut lost) = (shared.node.subscribe(), Backoff::default(), false);
    loop {
        let mut look = || node.borrow_and_update().clone().zip(wanted.borrow_and_update().clone());
        let due = look().filter(|(node, wanted)| wanted.next_patch(node, "").is_some());
        let Some((old, goal)) = due else {
            shared.troubles.set("publisher", None);
            (backoff, lost) = Default::default();
            tokio::select! {
                _ = node.changed() => continue,
                Ok(()) = wanted.changed() => continue,
            }
        };
        if !std::mem::take(&mut lost) && !goal.is_overdrawn(&old) {
            let jitter = shared.settings.borrow().0.jitter.0;
            sleep(jitter.mul_f64(fastrand::f64())).await;
        }
        let Some((old, goal)) = look() else { continue };
        let first = goal.before_a_rise(&old);
        let (rises_next, goal) = (first.is_some(), first.unwrap_or(goal));
        match reconcile(&shared.client, &old, &goal).await {
            // Wait for the watch to show the write, so that writes which keep being undone do not
            // come ever faster.
            Ok(()) => {
                let caught_up = |it: &Option<Arc<Node>>| {
                    it.as_ref().is_none_or(|it| goal.next_patch(it, "").is_none())
                };
                let _ = timeout(CATCH_UP, node.wait_for(caught_up)).await;
                if rises_next {
                    sleep(KUBELET_LAG).await;
                }
            }
            Err(failure) if failure.code() == CONFLICT => {
                lost = timeout(CATCH_UP, node.changed()).await.is_ok();
            }
            Err(failure) => {
                let trouble = format!("cannot write the node's taints and capacity: {failure}");
                shared.troubles.set("publisher", Some(trouble));
                backoff.wait().await;
            }
        }
    }
}

/// Patches the node into the wanted state. Fails with [`CONFLICT`] if it has changed since `node` was read.
pub async fn reconcile(client: &Client, node: &Node, wanted: &Wanted) -> Result<(), Failure> {
    let (nodes, name, mut node) = (Api::<Node>::all(client.clone()), node.name_any(), node.clone());
    let params = PatchParams { field_manager: Some("levee".into()), ..PatchParams::default() };
    for _ in 0..MOST_STEPS {
        node = match wanted.next_patch(&node, &api::now()) {
            None => break,
            Some(Patch::Node(it)) => {
                call(nodes.patch(&name, &params, &kube_api::Patch::Merge(it))).await?
            }
            // Only this kind of patch merges conditions by their type.
            Some(Patch::Status(it)) => {
                call(nodes.patch_status(&name, &params, &kube_api::Patch::Strategic(it))).await?
            }
        };
    }
    Ok(())
}
