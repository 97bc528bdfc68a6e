//! The Kubernetes platform, on objects as the API server sends them and trees of plain directories.

mod classes;
mod layouts;
mod node;

use levee::model::config::kubernetes::Settings;
use levee::platform::kubernetes::known::Known;
use levee::platform::kubernetes::objects;
use serde_json::{Value, json};

const UID: &str = "0a1b2c3d-1111-2222-3333-444455556666";

fn settings(config: &str) -> Settings {
    crate::read_config(config).unwrap().kubernetes
}

/// A running pod, `team/job`, with each of these paths set.
fn pod(changes: &[(&str, Value)]) -> objects::Pod {
    let mut pod = json!({
        "metadata": {"name": "job", "namespace": "team", "uid": UID},
        "spec": {"containers": [{}]},
        "status": {"phase": "Running", "qosClass": "Burstable"},
    });
    for (path, value) in changes {
        *path.split('/').fold(&mut pod, |at, key| &mut at[key]) = value.clone();
    }
    serde_json::from_value(pod).unwrap()
}

fn marked() -> (&'static str, Value) {
    ("metadata/labels", json!({"levee.sh/class": "offline"}))
}

/// Having seen these, in order.
fn knowing(pods: impl IntoIterator<Item = objects::Pod>) -> Known {
    let mut known = Known::default();
    for pod in pods {
        known.update(pod);
    }
    known
}
