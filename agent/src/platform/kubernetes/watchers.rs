//! Following this node and its pods.

use std::collections::BTreeMap;
use std::fmt::Debug;
use std::sync::Arc;
use std::time::{Duration, Instant};

use futures_util::StreamExt;
use kube::runtime::watcher::{self, Event};
use kube::{Api, Resource};
use serde::de::DeserializeOwned;
use tokio::sync::Notify;
use tokio::time::sleep;

use super::api::{DEADLINE, Shared, WATCH_SECONDS};
use super::objects::{Node, Pod};
use crate::platform::remote::Backoff;

/// The name of the task that watches pods. While it reports trouble, the pods come from the checkpoint.
pub const PODS: &str = "pods";
const NODE: &str = "node";
/// A watch that has lasted this long counts as healthy, and resets the retry delay.
const STEADY: Duration = Duration::from_secs(60);

pub async fn pods(shared: Arc<Shared>) {
    let (api, selector) =
        (Api::<Pod>::all(shared.client.clone()), format!("spec.nodeName={}", shared.node_name));
    let mut listed = BTreeMap::new();
    let take = |event: Event<Pod>| {
        let is_news = shared.known.send_if_modified(|known| match event {
            Event::Init => {
                listed.clear();
                false
            }
            Event::InitApply(pod) => {
                listed.extend([known.merge(pod)]);
                false
            }
            Event::InitDone => {
                shared.troubles.set(PODS, None);
                known.pods = Some(std::mem::take(&mut listed));
                true
            }
            Event::Apply(pod) => known.update(pod),
            Event::Delete(pod) => known
                .pods
                .as_mut()
                .zip(pod.metadata.uid)
                .is_some_and(|(all, uid)| all.remove(&uid).is_some()),
        });
        if is_news {
            shared.outbox.changed.notify_one();
        }
    };
    follow(&shared, (PODS, api, selector), &shared.has_missed_a_pod, take).await;
}

pub async fn node(shared: Arc<Shared>) {
    let (api, selector) =
        (Api::<Node>::all(shared.client.clone()), format!("metadata.name={}", shared.node_name));
    let missing = format!("the cluster has no node {:?}: check NODE_NAME", shared.node_name);
    let take = |event: Event<Node>| {
        match event {
            Event::Init | Event::Delete(_) => drop(shared.node.send_replace(None)),
            Event::Apply(node) | Event::InitApply(node) => {
                if shared.known.send_if_modified(|known| known.note_node(&node)) {
                    shared.outbox.changed.notify_one();
                }
                shared.node.send_replace(Some(Arc::new(node)));
                shared.troubles.set(NODE, None);
            }
            Event::InitDone if shared.node.borrow().is_none() => {
                shared.troubles.set(NODE, Some(missing.clone()));
            }
            Event::InitDone => {}
        };
    };
    follow(&shared, (NODE, api, selector), &Notify::new(), take).await;
}

/// Watches objects for ever. After any failure, or when `is_stale` is notified, it lists them
/// again. The end of that list shows that the trouble is over.
async fn follow<K>(
    shared: &Shared,
    (task, api, selector): (&'static str, Api<K>, String),
    is_stale: &Notify,
    mut take: impl FnMut(Event<K>),
) where
    K: Resource + Clone + DeserializeOwned + Debug + Send + 'static,
{
    // A list with a limit makes the API server go through all of the cluster's pods, and before
    // Kubernetes 1.31 a consistent one makes it read them all from etcd.
    let config = watcher::Config::default().fields(&selector).any_semantic().timeout(WATCH_SECONDS);
    let config = watcher::Config { page_size: None, ..config };
    let mut backoff = Backoff::default();
    loop {
        let (mut events, began) =
            (watcher::watcher(api.clone(), config.clone()).boxed(), Instant::now());
        let mut is_listing = true;
        let why = loop {
            tokio::select! {
                event = events.next() => match event {
                    Some(Ok(event)) => {
                        is_listing &= !matches!(event, Event::InitDone);
                        take(event);
                    }
                    Some(Err(error)) => break error.to_string(),
                    None => break "the watch has ended".into(),
                },
                _ = sleep(DEADLINE), if is_listing => break format!("no answer in {DEADLINE:?}"),
                _ = is_stale.notified(), if !is_listing => break "a pod runs that was not reported".into(),
            }
        };
        let trouble = format!("cannot follow the {task}, and go by what was last known: {why}");
        shared.troubles.set(task, Some(trouble));
        drop(events);
        if began.elapsed() >= STEADY {
            backoff = Backoff::default();
        }
        backoff.wait().await;
    }
}
