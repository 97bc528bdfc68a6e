//! Parking, the CPU pool and the network allowance, for pods.

use std::time::Instant;

use anyhow::Result;
use levee_tests::cluster::{Cluster, offline, until};
use levee_tests::{Load, NOWHERE, Task, expect, mib};
use serde_json::json;

#[test]
fn a_growing_pod_is_parked_until_an_older_one_makes_room() -> Result<()> {
    let cluster = Cluster::new("parking")?;
    let config = json!({"kubernetes": {"max_park": "60s"}, "memory": {"reserve": "500MiB"}});
    let levee = cluster.install(json!({"config": config}))?;
    let old = cluster.start("old", offline(json!({})))?;
    let newcomer = cluster.start("newcomer", offline(json!({})))?;
    old.run(Load::GrowUntilAvailable(mib(600)))?;
    levee.watch_for(4)?;

    newcomer.start(Load::resident(mib(200)))?;

    levee.wait_for_record("park", &newcomer)?;
    old.run(Load::Free)?;
    levee.wait_for_record("unpark", &newcomer)?;
    assert!(newcomer.is_untouched()? && old.is_untouched()?);
    cluster.ensure_nobody_else_acted()
}

#[test]
fn long_waits_count_for_an_online_pod_but_for_the_nodes_daemons_only_if_they_are_named()
-> Result<()> {
    let cluster = Cluster::new("daemons")?;
    let cpu = json!({"tail": "250us", "lasting": "1h", "ease_every": "2s"});
    let mut levee = cluster.install(json!({"config": {"cpu": cpu}}))?;
    let earlier_throttles = levee.records("throttle")?.len();
    let job = cluster.start("job", offline(json!({"resources": {"requests": {"cpu": "1"}}})))?;
    let has_pool = || anyhow::Ok(job.read("cpuset.cpus.effective")? != "0-1");

    job.run(Load::spinners(4))?;
    levee.watch_for(10)?;
    let throttles = levee.records("throttle")?.split_off(earlier_throttles);
    assert!(throttles.is_empty(), "{throttles:?}");

    let web = cluster.start("web", json!({}))?;
    web.run(Load::Requests(Task::Burn(1000), 200))?;
    until("a pool for the pod", has_pool)?;
    web.run(Load::Rest)?;
    until("every CPU", || Ok(!has_pool()?))?;

    levee.reconfigure(json!({"host": {"online": [{"unit": "node-*.service"}]}}))?;
    until("a pool for the kubelet", has_pool)
}

#[test]
fn offline_pods_get_a_pool_of_cpus_and_an_allowance_and_a_service_gets_neither() -> Result<()> {
    let cluster = Cluster::new("sharing")?;
    let config = json!({
        "cpu": {"tail": "250us", "lasting": "1h", "ease_every": "2s"}, "network": {"allowance": "2 Mbit/s"},
        "kubernetes": {"online": [{"labels": {"app": "web"}}]},
    });
    let levee = cluster.install(json!({"config": config}))?;
    cluster.submit("job", offline(json!({"resources": {"requests": {"cpu": "500m"}}})))?;
    let (web, job) = (cluster.start("web", json!({}))?, cluster.pod("job")?);
    job.run(Load::spinners(4))?;

    web.run(Load::Requests(Task::Burn(1000), 200))?;

    until("a pool", || Ok(job.read("cpuset.cpus.effective")? != "0-1"))?;
    assert_eq!(web.read("cpuset.cpus.effective")?, "0-1");
    web.run(Load::Rest)?;
    job.run(Load::Rest)?;
    until("every CPU", || Ok(job.read("cpuset.cpus.effective")? == "0-1"))?;

    let sent = || {
        anyhow::Ok(cluster.shell("cat /sys/class/net/eth0/statistics/tx_bytes")?.parse::<f64>()?)
    };
    for (pod, rates) in [(&job, 1.0..3.0), (&web, 4.0..f64::MAX)] {
        pod.run(Load::Repeat(Task::Datagrams(NOWHERE), 1, 2))?;
        std::thread::sleep(std::time::Duration::from_secs(3));
        let (before, began) = (sent()?, Instant::now());
        std::thread::sleep(std::time::Duration::from_secs(6));
        let megabits = (sent()? - before) * 8e-6 / began.elapsed().as_secs_f64();
        pod.run(Load::Rest)?;
        expect!(rates.contains(&megabits), "{} sent {megabits:.1} Mbit/s", pod.name);
    }
    assert!(levee.record_of("evict", &job)?.is_none());
    Ok(())
}
