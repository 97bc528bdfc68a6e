//! Taints, conditions and capacity, and what the real scheduler makes of them.

use std::thread;

use anyhow::Result;
use levee_tests::cluster::{Cluster, condition, offline, until};
use levee_tests::mib;
use serde_json::{Value, json};

#[test]
fn a_taint_keeps_out_offline_pods_and_not_a_growing_service() -> Result<()> {
    let cluster = Cluster::new("taint")?;
    let mut levee = cluster.install(json!({"config": {"node": {"lifecycle": "Spot (2 h)"}}}))?;
    cluster.deploy("Deployment", "web", json!({}))?;

    levee.command("taint high-disk")?;
    until("the taint", || Ok(cluster.taints()? == ["levee.sh/high-disk:PreferNoSchedule"]))?;
    until(
        "the condition",
        || Ok(condition(&cluster.node()?, "LeveeHighDisk")["status"] == "True"),
    )?;
    let labels = &cluster.node()?["metadata"]["labels"];
    assert_eq!(
        (&labels["levee.sh/cpuarch"], &labels["levee.sh/lifecycle"]),
        (&json!("x86_64"), &json!("Spot-2-h"))
    );

    let needs_the_label =
        || offline(json!({"spec": {"nodeSelector": {"levee.sh/accepts-offline": "true"}}}));
    cluster.submit("job", needs_the_label())?;
    cluster.kubectl("scale deployment web --replicas=2")?;
    until("the service to grow", || {
        Ok(cluster.get("deployment web")?["status"]["readyReplicas"] == 2)
    })?;
    assert!(cluster.wait_until_unschedulable("job")?.contains("selector"));

    levee.reconfigure(json!({"kubernetes": {"taint_effect": "NoSchedule"}}))?;
    until("the harder taint", || Ok(cluster.taints()? == ["levee.sh/high-disk:NoSchedule"]))?;
    levee.command("taint high-disk --clear")?;
    // The kubelet may learn of the label after the scheduler, and would then reject this pod.
    until("the job to be placed", || Ok(cluster.get("pod job")?["spec"]["nodeName"] == "node"))?;
    assert!(cluster.start("later", needs_the_label())?.is_untouched()?);
    Ok(())
}

#[test]
fn another_controllers_taints_survive_simultaneous_edits() -> Result<()> {
    const EDITS: usize = 40;
    let cluster = Cluster::new("edits")?;
    let levee = cluster.install(json!({"config": {"kubernetes": {"jitter": "0s"}}}))?;
    cluster.kubectl("taint node node theirs/first:PreferNoSchedule")?;
    let conflicts =
        || anyhow::Ok(cluster.agents_writes()?.iter().filter(|it| it.ends_with(" 409")).count());
    let (earlier, mut made) = (conflicts()?, 0);

    until("a write of the agent's to lose a race", || {
        thread::scope(|scope| {
            let theirs = scope.spawn(|| {
                (made..made + EDITS).try_for_each(|index| {
                    let taint =
                        json!({"key": format!("theirs/{index}"), "effect": "PreferNoSchedule"});
                    let patch = json!([{"op": "add", "path": "/spec/taints/-", "value": taint}]);
                    cluster
                        .kubectl(&format!("patch node node --type=json --patch={patch}"))
                        .map(drop)
                })
            });
            while !theirs.is_finished() {
                levee.command("taint oom --clear")?;
                levee.command("taint oom")?;
            }
            theirs.join().unwrap()
        })?;
        made += EDITS;
        Ok(conflicts()? > earlier)
    })?;

    until("the agent's taint", || {
        Ok(cluster.taints()?.contains(&"levee.sh/oom:PreferNoSchedule".into()))
    })?;
    assert_eq!(cluster.taints()?.iter().filter(|it| it.starts_with("theirs/")).count(), made + 1);
    cluster.kubectl(r#"patch node node --patch={"spec":{"taints":null}}"#)?;
    until("the agent to put its own back", || {
        Ok(cluster.taints()? == ["levee.sh/oom:PreferNoSchedule"])
    })
}

#[test]
fn capacity_steers_the_scheduler_and_a_tainted_node_neither_refills_nor_loses_pods() -> Result<()> {
    let cluster = Cluster::new("capacity")?;
    let quick =
        json!({"period": "1s", "interval": "1s", "window": "5s", "cpu": {"floor": "1 core"}});
    let levee = cluster.install(
        json!({"config": {"capacity": quick, "kubernetes": {"capacity": {"advertise": true}}}}),
    )?;
    let asks = |cpu: &str, memory: &str| -> Value {
        offline(
            json!({"resources": {"limits": {"levee.sh/batch-cpu": cpu, "levee.sh/batch-memory": memory}}}),
        )
    };

    cluster.submit("huge", asks("100", "8Gi"))?;
    cluster.deploy("Deployment", "ending", asks("200", "128Mi"))?;
    cluster.deploy("Deployment", "job", asks("200", "128Mi"))?;
    let (job, ending) = (cluster.pod("job")?, cluster.pod("ending")?);
    assert!(
        cluster.wait_until_unschedulable("huge")?.contains("Insufficient levee.sh/batch-memory")
    );
    until("its limits", || {
        Ok(job.read("cpu.max")? == "20000 100000"
            && job.read("memory.max")? == mib(128).to_string())
    })?;

    levee.command("taint high-load")?;
    let offers_nothing =
        || Ok(!cluster.node()?["status"]["allocatable"].to_string().contains("levee.sh"));
    until("the resources to be withheld", offers_nothing)?;
    cluster.deploy("Deployment", "next", asks("200", "128Mi"))?;
    cluster.kubectl("scale deployment next --replicas=3")?;
    assert!(cluster.wait_until_unschedulable("next")?.contains("Insufficient"));

    cluster.kubectl("scale deployment ending --replicas=0")?;
    ending.wait_until_gone()?;

    cluster.shell("systemctl restart node-kubelet")?;
    // The kubelet takes this on only after it has admitted the pods that it had.
    cluster.start("witness", json!({}))?;
    assert!(offers_nothing()? && job.is_untouched()?);
    let waiting = cluster.list("pods --selector=app=next")?;
    assert!(waiting.len() == 3 && waiting.iter().all(|pod| pod["spec"]["nodeName"].is_null()));
    cluster.kubectl("scale deployment next --replicas=1")?;

    levee.command("taint high-load --clear")?;
    cluster.pod("next").map(drop)
}
