//! The agent's memory, CPU time and writes to the API server, on a node with 110 pods.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use levee_tests::cluster::{Cluster, Levee, items, offline};
use levee_tests::{Load, Scorecard, Task, as_mib, mib, oomd, probe_seconds};
use serde_json::json;

const PODS: usize = 110;
/// On a nearly full emulated node, ten pods that start together can all miss their deadline.
const AT_ONCE: usize = 5;
const SETTLING: Duration = Duration::from_secs(30);
const IDLE: Duration = Duration::from_secs(120);
const SCRAPES: usize = 4;
const SCRAPE_EVERY: Duration = Duration::from_secs(15);

fn main() -> Result<()> {
    let cluster = Cluster::new("bench")?;
    let mut levee = cluster.install(json!({}))?;
    // Offline pods delay the online pods that start beside them, and under the resulting quota an
    // emulated pod may not start in time.
    levee.command("pause")?;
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
    levee.command("resume")?;
    let resident = |pid: String| -> Result<f64> {
        let kib: i64 =
            cluster.shell(&format!("awk '/VmRSS/ {{print $2}}' /proc/{pid}/status"))?.parse()?;
        Ok(as_mib(kib << 10))
    };

    sleep(SETTLING);
    let before = cluster.agents_writes()?.len();
    sleep(IDLE);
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
    sleep(SETTLING);
    let restarted = resident(levee.pid()?)?;

    let mut card = Scorecard::default();
    card.at_most("Resident, having seen the pods arrive", grown, 32.0, "MiB");
    card.at_most("Resident, having started beside them", restarted, 32.0, "MiB");
    card.at_most(&format!("API writes in an idle {IDLE:?}"), writes.len() as f64, 0.0, "");
    compare_with_oomd(&cluster, &levee, &mut card)?;
    // The guest is thrown away, which is quicker than deleting the pods.
    std::mem::forget(cluster);
    card.finish("kubernetes")
}

/// Times both guards for the same minute, while one pod takes and frees memory.
fn compare_with_oomd(cluster: &Cluster, levee: &Levee<'_>, card: &mut Scorecard) -> Result<()> {
    // The line is above all of the node's memory, so that oomd only watches.
    let rules = oomd::rules("kubepods.slice", "kubepods.slice/*/*", mib(65_536));
    cluster.shell(&format!("echo '{rules}' >{}", oomd::RULES_FILE))?;
    cluster.shell(&format!("systemd-run --unit=peer --service-type=exec {}", oomd::command()))?;
    let pids = [levee.pid()?, cluster.shell("systemctl show --value -p MainPID peer")?];
    let cpu_seconds = |pid: &str| -> Result<f64> {
        Ok(cluster
            .shell(&format!("awk '{{print ($14 + $15) / 100}}' /proc/{pid}/stat"))?
            .parse()?)
    };
    cluster.pod("pod-1")?.run(Load::Repeat(Task::Fault(mib(4)), 1, 250))?;
    let metrics_url = levee.metrics_url()?;
    levee.watch_for(5)?;

    let (probes_before, began) = (probe_seconds(&levee.status()?), Instant::now());
    let before = [cpu_seconds(&pids[0])?, cpu_seconds(&pids[1])?];
    for _ in 0..SCRAPES {
        cluster.shell(&format!("wget -qO/dev/null {metrics_url}"))?;
        sleep(SCRAPE_EVERY);
    }
    let used = [cpu_seconds(&pids[0])? - before[0], cpu_seconds(&pids[1])? - before[1]];
    let probes = probe_seconds(&levee.status()?) - probes_before;
    let minutes = began.elapsed().as_secs_f64() / 60.0;
    let [agent, peer, probes] = [used[0], used[1], probes].map(|seconds| seconds / minutes);
    card.note("The agent's CPU time", agent, "s a minute");
    card.note("  its probes'", probes, "s a minute");
    card.note("  oomd's", peer, "s a minute");
    card.at_most("The agent and its probes, against oomd", (agent + probes) / peer, 0.25, "times");
    Ok(())
}
