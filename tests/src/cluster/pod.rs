//! Pods that run `load`.

use anyhow::{Context, Result};
use serde_json::{Value, json};

use super::{Cluster, condition, eventually, until};
use crate::Load;

pub const POD_PORT: u16 = 7000;

/// `base` with `changes` laid over it.
pub fn merged(mut base: Value, changes: &Value) -> Value {
    match (&mut base, changes) {
        (Value::Object(base), Value::Object(changes)) => {
            changes.iter().for_each(|(key, change)| {
                let old = base.remove(key).unwrap_or_default();
                base.insert(key.clone(), merged(old, change));
            })
        }
        _ => base = changes.clone(),
    }
    base
}

/// These changes, and the label.
pub fn offline(changes: Value) -> Value {
    merged(json!({"metadata": {"labels": {"levee.sh/class": "offline"}}}), &changes)
}

/// `changes` may have `resources` and `args`, which go to the container.
pub fn pod_template(name: &str, changes: &Value) -> Value {
    let container = json!({
        "name": "load", "image": "localhost/load:test", "command": ["/usr/bin/load", "pod"],
        "resources": changes["resources"], "args": changes["args"],
        "volumeMounts": [{"name": "scratch", "mountPath": "/scratch"}, {"name": "own", "mountPath": "/own"}],
    });
    let volumes = json!([{"name": "scratch", "hostPath": {"path": "/scratch"}}, {"name": "own", "emptyDir": {}}]);
    let spec = json!({"containers": [container], "volumes": volumes, "automountServiceAccountToken": false});
    let mut template =
        merged(json!({"metadata": {"labels": {"app": name}}, "spec": spec}), changes);
    template
        .as_object_mut()
        .into_iter()
        .for_each(|all| all.retain(|key, _| key != "resources" && key != "args"));
    template
}

/// Gives a pod's first container the node's own programs and libraries, with Java among them.
pub fn borrow_from_node(pod: &mut Value) {
    let places = [
        ("/opt", "/opt"),
        ("/usr/bin", "/usr/bin"),
        ("/usr/lib", "/lib"),
        ("/usr/lib64", "/lib64"),
        ("/etc/passwd", "/etc/passwd"),
        ("/etc/group", "/etc/group"),
    ];
    for (number, (path, place)) in places.into_iter().enumerate() {
        let (name, spec) = (format!("borrowed-{number}"), &mut pod["spec"]);
        let (volume, mount) = (
            json!({"name": name, "hostPath": {"path": path}}),
            json!({"name": name, "mountPath": place}),
        );
        spec["volumes"].as_array_mut().into_iter().for_each(|all| all.push(volume.clone()));
        spec["containers"][0]["volumeMounts"]
            .as_array_mut()
            .into_iter()
            .for_each(|all| all.push(mount.clone()));
    }
}

impl Cluster {
    /// It need not be scheduled.
    pub fn submit(&self, name: &str, changes: Value) -> Result<()> {
        let head = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}});
        self.create(&merged(pod_template(name, &changes), &head))
    }

    pub fn start(&self, name: &str, changes: Value) -> Result<Pod<'_>> {
        self.submit(name, changes).and_then(|()| self.pod(name))
    }

    /// A Deployment, DaemonSet or StatefulSet of one pod.
    pub fn deploy(&self, kind: &str, name: &str, changes: Value) -> Result<()> {
        let spec = json!({"selector": {"matchLabels": {"app": name}}, "template": pod_template(name, &changes)});
        self.create(&json!({"apiVersion": "apps/v1", "kind": kind, "metadata": {"name": name}, "spec": spec}))
    }

    /// Waits until a pod of this app is running.
    pub fn pod(&self, app: &str) -> Result<Pod<'_>> {
        eventually(&format!("a pod of {app} to run"), || {
            Ok(self.running(&format!("--selector=app={app}"))?.into_iter().next())
        })
    }

    /// The running pods that these flags of kubectl select.
    pub fn running(&self, selector: &str) -> Result<Vec<Pod<'_>>> {
        let runs = |it: &&Value| {
            condition(it, "Ready")["status"] == "True"
                && it["metadata"]["deletionTimestamp"].is_null()
        };
        let pod = |it: &Value| {
            let (name, uid) =
                (it["metadata"]["name"].as_str()?.into(), it["metadata"]["uid"].as_str()?.into());
            Some(Pod { cluster: self, name, uid, address: it["status"]["podIP"].as_str()?.into() })
        };
        Ok(self.list(&format!("pods {selector}"))?.iter().filter(runs).filter_map(pod).collect())
    }

    /// Waits until the scheduler has found no room for a pod of this app, and returns why.
    pub fn wait_until_unschedulable(&self, app: &str) -> Result<String> {
        eventually(&format!("{app} to be turned away"), || {
            let pod = self.list(&format!("pods --selector=app={app}"))?.pop().unwrap_or_default();
            crate::expect!(pod["spec"]["nodeName"].is_null(), "it was scheduled");
            Ok(condition(&pod, "PodScheduled")["message"].as_str().map(Into::into))
        })
    }

    /// A disruption budget that lets none of this app's one pod go.
    pub fn forbid_eviction(&self, app: &str) -> Result<()> {
        self.kubectl(&format!("create pdb {app} --selector=app={app} --min-available=1"))?;
        until("the budget to count its pod", || {
            Ok(self.get(&format!("pdb {app}"))?["status"]["currentHealthy"] == 1)
        })
    }
}

pub struct Pod<'a> {
    cluster: &'a Cluster,
    pub name: String,
    pub uid: String,
    address: String,
}

impl Pod<'_> {
    /// Levee's name for it.
    pub fn title(&self) -> String {
        format!("{}/{}", self.cluster.namespace, self.name)
    }

    fn order(&self, load: &Load) -> Result<String> {
        Ok(format!("echo '{}' | nc {} {POD_PORT}", serde_json::to_string(load)?, self.address))
    }

    pub fn run(&self, load: Load) -> Result<i64> {
        let answer = self.cluster.shell(&self.order(&load)?)?;
        answer.parse().with_context(|| format!("{} died during {load:?}", self.name))
    }

    pub fn start(&self, load: Load) -> Result<()> {
        self.cluster.shell(&format!("({}) >/dev/null 2>&1 &", self.order(&load)?)).map(drop)
    }

    pub fn object(&self) -> Result<Option<Value>> {
        Ok(self.cluster.list(&format!("pods --field-selector=metadata.name={}", self.name))?.pop())
    }

    /// It answers, has never been restarted, and is not being deleted.
    pub fn is_untouched(&self) -> Result<bool> {
        let Some(pod) = self.object()? else { return Ok(false) };
        Ok(pod["status"]["containerStatuses"][0]["restartCount"] == 0
            && pod["metadata"]["deletionTimestamp"].is_null()
            && pod["status"]["phase"] == "Running"
            && self.run(Load::Rounds).is_ok())
    }

    /// Its cgroup's directory. Empty once that has gone.
    pub fn cgroup(&self) -> Result<String> {
        let name = format!("*pod{}*", self.uid.replace('-', "?"));
        self.cluster.shell(&format!("ls -d /sys/fs/cgroup/kubepods*/{name} /sys/fs/cgroup/kubepods*/*/{name} 2>/dev/null; true"))
    }

    pub fn read(&self, file: &str) -> Result<String> {
        self.cluster.shell(&format!("cat {}/{file}", self.cgroup()?))
    }

    /// The ids of its processes, the sandbox's among them.
    pub fn processes(&self) -> Result<Vec<u32>> {
        Ok(self.read("*/cgroup.procs")?.lines().flat_map(str::parse).collect())
    }

    pub fn wait_until_gone(&self) -> Result<()> {
        until(&format!("{} to leave", self.name), || {
            Ok(self.object()?.is_none() && self.cgroup()?.is_empty())
        })
    }
}
