//! The agent's memory, and its writes to the API server, on an idle node with 110 pods.

use anyhow::{Context, Result};
use levee_tests::cluster::{Cluster, items, offline};
use levee_tests::{Scorecard, as_mib};
use serde_json::json;

const PODS: usize = 110;
const AT_ONCE: usize = 10;
const IDLE_TICKS: u64 = 120;

fn main() -> Result<()> {
    let cluster = Cluster::new("bench")?;
    let mut levee = cluster.install(json!({}))?;
    // The agent's own pod is one of them.
    let names: Vec<_> = (1..PODS).map(|index| format!("pod-{index}")).collect();
    for batch in names.chunks(AT_ONCE) {
        for (index, name) in batch.iter().enumerate() {
            // As large as what `kubectl apply` leaves on a real pod.
            let pod = json!({"metadata": {"annotations": {"applied": "x".repeat(4000)}}});
            cluster.submit(name, if index % 2 == 0 { offline(pod) } else { pod })?;
        }
        batch.iter().try_for_each(|name| cluster.pod(name).map(drop))?;
        println!("{} is running", batch.last().context("no pods")?);
    }
    let resident = |pid: String| -> Result<f64> {
        let kib: i64 =
            cluster.shell(&format!("awk '/VmRSS/ {{print $2}}' /proc/{pid}/status"))?.parse()?;
        Ok(as_mib(kib << 10))
    };

    levee.watch_for(30)?;
    let before = cluster.agents_writes()?.len();
    levee.watch_for(IDLE_TICKS)?;
    let writes = cluster.agents_writes()?.split_off(before);
    writes.iter().for_each(|write| println!("{write}"));
    let status = levee.status()?;
    let is_pod = |name: &&str| name.starts_with("bench/") || name.starts_with("kube-system/");
    let listed = items(&status["workloads"])
        .iter()
        .filter_map(|it| it["name"].as_str())
        .filter(is_pod)
        .count();
    anyhow::ensure!(listed == PODS, "the agent lists {listed} pods");
    let grown = resident(levee.pid()?)?;

    levee.upgrade(json!({"podAnnotations": {"restarted": "yes"}}))?;
    levee.wait_until_ready()?;
    levee.watch_for(30)?;
    let restarted = resident(levee.pid()?)?;

    let mut card = Scorecard::default();
    card.at_most("Resident, having seen the pods arrive", grown, 32.0, "MiB");
    card.at_most("Resident, having started beside them", restarted, 32.0, "MiB");
    card.at_most(&format!("API writes in {IDLE_TICKS} idle seconds"), writes.len() as f64, 0.0, "");
    // The guest is thrown away, which is quicker than deleting the pods.
    std::mem::forget(cluster);
    card.finish("kubernetes")
}
