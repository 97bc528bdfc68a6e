//! What pods hold, and what they can see of their limits.

use anyhow::{Context, Result};
use levee_tests::cluster::{Cluster, borrow_from_node, eventually, merged, offline, pod_template};
use levee_tests::{Load, expect, mib};
use serde_json::json;

#[test]
fn a_quiet_pod_with_a_memory_backed_volume_goes_and_its_smaller_neighbour_stays() -> Result<()> {
    let cluster = Cluster::new("volume")?;
    let config = json!({"memory": {"reserve": "500MiB", "victim_order": "largest"}});
    let levee = cluster.install(json!({"config": config}))?;
    let volumes = json!([{"name": "scratch", "emptyDir": {}}, {"name": "own", "emptyDir": {"medium": "Memory"}}]);
    cluster.submit("files", offline(json!({"spec": {"volumes": volumes}})))?;
    cluster.submit("small", offline(json!({})))?;
    let (web, files, small) =
        (cluster.start("web", json!({}))?, cluster.pod("files")?, cluster.pod("small")?);
    files.run(Load::Write("/own/data".into(), mib(500)))?;
    small.run(Load::resident(mib(90)))?;
    web.run(Load::GrowUntilAvailable(mib(560)))?;
    levee.watch_for(3)?;

    web.run(Load::resident(mib(130)))?;

    files.wait_until_gone()?;
    levee.watch_for(3)?;
    expect!(small.is_untouched()? && web.is_untouched()?, "another pod went too");
    assert!(
        levee.record_of("left-behind", &files)?.is_none()
            && levee.record_of("stuck", &files)?.is_none()
    );
    cluster.ensure_nobody_else_acted()?;
    levee.command("reset --all").map(drop)
}

#[test]
fn a_jvm_sizes_itself_for_its_batch_memory_with_the_manuals_resources() -> Result<()> {
    let cluster = Cluster::new("jvm")?;
    let capacity = json!({"memory": {"floor": "1GiB"}, "cpu": {"floor": "1 core"}});
    cluster.install(
        json!({"config": {"capacity": capacity, "kubernetes": {"capacity": {"advertise": true}}}}),
    )?;
    let resources = json!({
        "requests": {"cpu": "0", "memory": "0"},
        "limits": {"levee.sh/batch-cpu": "1000", "levee.sh/batch-memory": "1Gi", "cpu": "1", "memory": "1Gi"},
    });
    let mut pod = pod_template(
        "jvm",
        &offline(json!({"resources": resources, "spec": {"restartPolicy": "Never"}})),
    );
    pod["spec"]["containers"][0]["command"] =
        json!(["/opt/java/bin/java", "-XX:+PrintCommandLineFlags", "-version"]);
    borrow_from_node(&mut pod);

    cluster.create(&merged(
        pod,
        &json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "jvm"}}),
    ))?;

    let log = eventually("the JVM's flags", || {
        Ok(cluster.kubectl("logs jvm").ok().filter(|log| log.contains("MaxHeapSize")))
    })?;
    let heap = log
        .split_whitespace()
        .find_map(|flag| flag.strip_prefix("-XX:MaxHeapSize="))
        .context("no heap")?;
    // A quarter of its memory. For the node's memory it would be twice that.
    assert_eq!(heap.parse::<i64>()?, mib(256));
    Ok(())
}
