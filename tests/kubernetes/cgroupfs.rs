//! The other cgroup driver, with a kubelet that evicts at 600 MiB, far above Levee's reserve.

use anyhow::Result;
use levee_tests::cluster::{Cluster, offline, until};
use levee_tests::{Load, Task, mib};
use serde_json::json;

#[test]
fn finds_pods_under_this_driver_and_acts_before_the_kubelets_threshold() -> Result<()> {
    let cluster = Cluster::new("threshold")?;
    let levee = cluster.install(json!({}))?;
    let guaranteed = json!({"resources": {"limits": {"cpu": "500m", "memory": "850Mi"}}});
    cluster.submit("web", json!({"resources": {"limits": {"cpu": "1", "memory": "450Mi"}}}))?;
    let (job, web) = (cluster.start("job", offline(guaranteed))?, cluster.pod("web")?);
    assert!(job.cgroup()?.starts_with("/sys/fs/cgroup/kubepods/pod"));
    web.run(Load::bulk(mib(400)))?;
    let dedicated = |pod| anyhow::Ok(levee.workload(pod)?["cpu"]["dedicated_millicores"].clone());
    until("the service's own core", || Ok(dedicated(&web)? == 1000 && dedicated(&job)? == 0))?;

    // Slowly enough for the kubelet, which looks every ten seconds.
    job.start(Load::Creep(mib(20)))?;

    let record = levee.wait_for_record("evict", &job)?;
    let pool = &record["figures"]["pool"];
    assert_eq!(
        (&pool["name"], &pool["reserve_bytes"]),
        (&json!("kubelet:node"), &json!(mib(600 + 128)))
    );
    job.wait_until_gone()?;
    assert!(web.is_untouched()?);
    cluster.ensure_nobody_else_acted()?;
    cluster.ensure_no_shim_outlives_its_pod()
}

#[test]
fn cuts_a_jobs_active_cache_before_the_kubelet_counts_it_against_the_node() -> Result<()> {
    let cluster = Cluster::new("cached")?;
    let levee = cluster.install(json!({"config": {"cache": {"look_ahead": "0s"}}}))?;
    cluster.submit("bystander", offline(json!({})))?;
    let (job, bystander) = (cluster.start("job", offline(json!({})))?, cluster.pod("bystander")?);
    bystander.run(Load::resident(mib(50)))?;
    // With the classic lists, a second read makes a page active.
    cluster.shell("echo n >/sys/kernel/mm/lru_gen/enabled; truncate -s 1250M /scratch/hot")?;
    job.run(Load::Read("/scratch/hot".into(), 1))?;

    job.run(Load::Repeat(Task::Scan("/scratch/hot".into()), 1, 25))?;

    let record = levee.wait_for_record("throttle", &job)?;
    assert_eq!(record["figures"]["pool"]["name"], "kubelet:node");
    until("the cache to shrink", || Ok(job.read("memory.current")?.parse::<i64>()? < mib(200)))?;
    levee.watch_for(10)?;
    assert!(job.is_untouched()? && bystander.is_untouched()?);
    cluster.shell("echo y >/sys/kernel/mm/lru_gen/enabled; rm /scratch/hot")?;
    cluster.ensure_nobody_else_acted()
}
