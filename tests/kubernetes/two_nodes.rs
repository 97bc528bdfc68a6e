//! Two nodes with a backlog of work. Both kubelets run in the one guest, and only the first has an agent.

use anyhow::Result;
use levee_tests::cluster::{Cluster, condition, offline, pod_template, until};
use levee_tests::{Load, expect};
use serde_json::{Value, json};

const CPU: &str = "levee.sh/batch-cpu";

#[test]
fn work_leaves_a_tainted_node_for_the_other_and_no_job_is_charged_a_failure() -> Result<()> {
    let cluster = Cluster::new("two-nodes")?;
    // Each node has room for two pods.
    let config = json!({
        "capacity": {"cpu": {"floor": "600m", "ceiling": 0.3}}, "cpu": {"mode": "off"},
        "kubernetes": {"capacity": {"advertise": true, "write_limits": false}},
        "taints": {"need_to_stop": {"drain": "1s"}},
    });
    let levee = cluster
        .install(json!({"config": config, "nodeSelector": {"kubernetes.io/hostname": "node"}}))?;
    cluster.shell("/opt/levee/second-node.sh")?;
    let ignore = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
    let changes =
        json!({"spec": {"restartPolicy": "Never"}, "resources": {"limits": {CPU: "300"}}});
    let mut template = pod_template("job", &offline(changes));
    // It exits with an error when it is asked to leave, so that an evicted pod is not counted as done.
    template["spec"]["containers"][0]["command"][1] = "job".into();
    let spec = json!({
        "completions": 4, "parallelism": 4, "backoffLimit": 0,
        "podFailurePolicy": {"rules": [ignore]}, "template": template,
    });
    cluster.create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": spec}))?;
    let running_on =
        |node: &str| cluster.running(&format!("--field-selector=spec.nodeName={node}"));
    let placed_on_first =
        || anyhow::Ok(cluster.list("pods --field-selector=spec.nodeName=node")?.len());
    until("the first node to be full", || Ok(running_on("node")?.len() == 2))?;

    levee.command("taint high-load")?;
    until("the taint", || Ok(cluster.node()?["status"]["allocatable"][CPU].is_null()))?;
    running_on("node")?[0].start(Load::Exit)?;
    until("a pod to finish", || Ok(cluster.get("job job")?["status"]["succeeded"] == 1))?;
    levee.watch_for(3)?;
    expect!(placed_on_first()? == 2, "the tainted node was refilled");

    let is_ready = |node: Value| condition(&node, "Ready")["status"] == "True";
    until("the second node", || Ok(cluster.get("node second").is_ok_and(is_ready)))?;
    let room = json!({"status": {"capacity": {CPU: "600"}}});
    cluster.kubectl(&format!("patch node second --subresource=status --patch={room}"))?;
    levee.command("taint need-to-stop")?;
    until("the first node to be drained", || Ok(running_on("node")?.is_empty()))?;
    until("the job to finish on the second node", || {
        running_on("second")?.iter().try_for_each(|pod| pod.start(Load::Exit))?;
        Ok(cluster.get("job job")?["status"]["succeeded"] == 4)
    })?;

    let status = &cluster.get("job job")?["status"];
    assert!(status["failed"].is_null(), "{status}");
    // The node's audit log has earlier scenarios' records too.
    let mut evictions = levee.records("evict")?;
    evictions.retain(|it| it["workload"].as_str().is_some_and(|it| it.starts_with("two-nodes/")));
    assert_eq!(evictions.len(), 1, "{evictions:?}");
    assert_eq!(cluster.list("pods --field-selector=spec.nodeName=second")?.len(), 3);
    cluster.kubectl("delete job job --cascade=foreground")?;
    cluster.shell("systemctl stop second-kubelet second-containerd")?;
    cluster.kubectl("delete node second")?;
    levee.command("reset --all").map(drop)
}
