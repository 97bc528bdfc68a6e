//! The example pod in which Levee guards a NodeManager's container. The pod, its start-up script and
//! the agent are the shipped ones. The NodeManager is a stand-in, for which the scenario starts a container.

use anyhow::{Context, Result};
use levee_tests::cluster::{Cluster, borrow_from_node, eventually, until};
use levee_tests::{Load, expect};
use serde_json::{Value, json};

#[test]
fn the_example_pod_finds_its_scope_and_evicts_a_runaway_within_the_pods_limit() -> Result<()> {
    let cluster = Cluster::new("sidecar")?;
    cluster.shell(
        "echo 'yarn:x:200:200::/:/bin/false' >>/etc/passwd; echo 'hadoop:x:200:' >>/etc/group; mkdir -p /opt/stand-in
         printf '#!/usr/bin/busybox sh\nexec sleep 1d\n' >/opt/stand-in/yarn; chmod 755 /opt/stand-in/yarn",
    )?;
    let objects = cluster
        .kubectl("create --dry-run=client --output=json --filename=deploy/yarn/sidecar.yaml")?;
    let objects = serde_json::Deserializer::from_str(&objects)
        .into_iter()
        .collect::<Result<Vec<Value>, _>>()?;
    let [config, mut pod] = objects.try_into().ok().context("the example has changed")?;
    let spec = &mut pod["spec"];
    spec["resources"]["limits"] = json!({"cpu": "1", "memory": "700Mi"});
    spec["terminationGracePeriodSeconds"] = 1.into();
    spec["containers"][0]["image"] = "localhost/load:test".into();
    spec["containers"][0]["env"] =
        json!([{"name": "PATH", "value": "/usr/bin:/opt/stand-in:/opt/busybox"}]);
    spec["containers"][1]["image"] =
        format!("localhost/levee:{}", env!("CARGO_PKG_VERSION")).into();
    if std::env::var_os(levee_tests::UNGUARDED).is_some() {
        spec["containers"][1]["args"][2] = "--dry-run".into();
    }
    borrow_from_node(&mut pod);

    [config, pod].iter().try_for_each(|object| cluster.create(object))?;

    let levee = |words: &str| {
        cluster.kubectl(&format!("exec nodemanager --container=levee -- levee {words} --json"))
    };
    let status = eventually("the agent to be ready", || {
        let status =
            levee("status").ok().map(|text| serde_json::from_str::<Value>(&text)).transpose()?;
        Ok(status.filter(|status| status["not_ready"].is_null()))
    })?;
    assert_eq!(status["memory"]["pools"][0]["total_bytes"], 700 << 20);
    let scope = status["scope"].as_str().context("no scope")?;
    let name = "container_1700000000000_0001_01_000002";
    cluster.shell(&format!(
        "cd /sys/fs/cgroup/{scope}/*/hadoop-yarn; mkdir {name}; echo 0 >/proc/self/oom_score_adj
         echo '{}' | sh -c 'echo $$ >{name}/cgroup.procs; exec /opt/levee/load --here' || true; sleep 1; rmdir {name}",
        serde_json::to_string(&Load::growing())?
    ))?;
    let events = cluster.shell(&format!("cat /sys/fs/cgroup/{scope}/memory.events"))?;
    expect!(events.contains("oom_kill 0"), "the kernel's OOM killer ran: {events}");
    until("the record", || Ok(levee("audit --evictions")?.contains(name)))
}
