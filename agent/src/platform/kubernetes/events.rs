//! An Event on the node, and on the pod if there is one, for each action.

use std::sync::Arc;

use kube::api::DynamicObject;
use kube::api::{ApiResource, GroupVersionKind, PostParams};
use kube::core::{Request, Resource};
use serde::de::IgnoredAny;
use serde_json::{Value, json};
use tokio::sync::mpsc;

use super::api::{Shared, call};
use super::pod::Pod;
use super::publisher::CONFLICT;
use crate::model::audit::Record;
use crate::platform::remote::Backoff;

const MAX_NOTE: usize = 1000;
/// The most bytes of an object's name that go into an Event's name, which leaves room for the record's id.
const MAX_NAME: usize = 200;

/// Builds the Events for an audit record: one for the node, and one for `pod` if there is one.
pub fn of(record: &Record, node: &str, pod: Option<&Pod>) -> Vec<Value> {
    let Record { id, action, summary, time, .. } = record;
    let capital = |word: &str| word[..1].to_ascii_uppercase() + &word[1..];
    let name: String = action.to_string().split('-').map(capital).collect();
    let event = |kind: &str, namespace: Option<&str>, object: &str, uid: &str| {
        let stem = object[..object.floor_char_boundary(MAX_NAME)].trim_end_matches(['.', '-']);
        json!({
            "metadata": {
                "name": format!("{stem}.{}-{id}", kind.to_ascii_lowercase()),
                "namespace": namespace.unwrap_or("default"),
                "annotations": {"levee.sh/action-id": id},
            },
            "regarding": {"apiVersion": "v1", "kind": kind, "namespace": namespace, "name": object, "uid": uid},
            "type": if action.is_routine() { "Normal" } else { "Warning" },
            "action": name,
            "reason": format!("Levee{name}"),
            "note": format!("[{id}] {}", &summary[..summary.floor_char_boundary(MAX_NOTE - id.len())]),
            // The API server requires six decimal places.
            "eventTime": time.replace('Z', "000Z"),
            "reportingController": "levee.sh/agent",
            "reportingInstance": &node[..node.floor_char_boundary(128)],
        })
    };
    let on_pod = pod.map(|pod| event("Pod", Some(&pod.namespace), &pod.name, &pod.uid));
    // The kubelet gives a node's name as its UID, and `kubectl describe` looks for that.
    on_pod.into_iter().chain([event("Node", None, node, node)]).collect()
}

/// Posts the Events in order, retrying each until an outage is over. An Event's name is fixed, so a
/// second attempt is harmless.
pub async fn post(shared: Arc<Shared>, mut events: mpsc::Receiver<Value>) {
    let kind = ApiResource::from_gvk(&GroupVersionKind::gvk("events.k8s.io", "v1", "Event"));
    while let Some(event) = events.recv().await {
        let path = DynamicObject::url_path(&kind, event["metadata"]["namespace"].as_str());
        let mut backoff = Backoff::default();
        while let Ok(request) =
            Request::new(&path).create(&PostParams::default(), event.to_string().into())
        {
            let failure = call(shared.client.request::<IgnoredAny>(request)).await.err();
            let failure = failure.filter(|failure| failure.code() != CONFLICT);
            if failure.as_ref().is_some_and(|it| matches!(it.code(), 0 | 401 | 429 | 500..)) {
                backoff.wait().await;
                continue;
            }
            failure.iter().for_each(|failure| tracing::warn!("an Event was refused: {failure}"));
            break;
        }
    }
}
