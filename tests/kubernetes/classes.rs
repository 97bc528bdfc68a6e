//! Which pods are offline, and what that does to their CPU.

use anyhow::Result;
use levee_tests::Load;
use levee_tests::cluster::{Cluster, merged, offline, pod_template, until};
use serde_json::json;

#[test]
fn pods_that_only_look_offline_stay_online_unless_the_operator_allows_it() -> Result<()> {
    let cluster = Cluster::new("classes")?;
    let mut levee = cluster.install(json!({"config": {"kubernetes": {"markers": ["volcano"]}}}))?;
    let head = json!({"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "static", "namespace": "classes"}});
    let manifest = "/etc/kubernetes/manifests/static.json";
    cluster.shell(&format!(
        "echo '{}' >{manifest}",
        merged(pod_template("static", &offline(json!({}))), &head)
    ))?;
    cluster.deploy("DaemonSet", "daemon", offline(json!({})))?;
    cluster.deploy("StatefulSet", "stateful", offline(json!({})))?;
    cluster.submit(
        "critical",
        offline(json!({"spec": {"priorityClassName": "system-node-critical"}})),
    )?;
    cluster.submit("typo", json!({"metadata": {"labels": {"levee.sh/class": "ofline"}}}))?;
    cluster
        .submit("volcano", json!({"metadata": {"annotations": {"volcano.sh/qos-level": "BE"}}}))?;
    let late = cluster.start("late", json!({}))?;
    cluster.kubectl("label pod late levee.sh/class=offline")?;

    let never = [("static", "a static pod"), ("critical", "is critical"), ("typo", "\"ofline\"")];
    let unless_allowed =
        [("daemon", "a DaemonSet"), ("stateful", "a StatefulSet"), ("late", "once it ran")];
    for (app, why) in never.into_iter().chain(unless_allowed) {
        let pod = cluster.pod(app)?;
        levee.wait_for_warning(&pod, why)?;
        assert!(!levee.is_offline(&pod)?, "{app}");
    }
    let volcano = cluster.pod("volcano")?;
    until("idle priority", || Ok(volcano.read("cpu.idle")? == "1"))?;
    assert_eq!(late.read("cpu.idle")?, "0");

    let allow = json!({"daemon_sets": true, "stateful_sets": true, "relabelled": true});
    levee.reconfigure(json!({"kubernetes": {"allow": allow}}))?;
    levee.watch_for(1)?;
    for ((app, _), allowed) in
        never.map(|it| (it, false)).into_iter().chain(unless_allowed.map(|it| (it, true)))
    {
        assert_eq!(levee.is_offline(&cluster.pod(app)?)?, allowed, "{app}");
    }
    cluster.shell(&format!("rm {manifest}")).map(drop)
}

#[test]
fn relieves_a_best_effort_service_of_a_burstable_job_that_the_kubelet_can_still_resize()
-> Result<()> {
    let cluster = Cluster::new("cpu")?;
    let levee =
        cluster.install(json!({"config": {"cpu": {"above": "5%"}, "eviction": {"budget": 0}}}))?;
    cluster.submit("web", json!({}))?;
    let burstable = json!({"resources": {"requests": {"cpu": "1"}}});
    let (job, web) = (cluster.start("job", offline(burstable))?, cluster.pod("web")?);
    let errors = || {
        cluster.shell(
            "grep -ci 'cpu.weight\\|cpu.idle' /var/log/kubelet.log /var/log/containerd.log; true",
        )
    };
    let errors_before = errors()?;

    job.run(Load::spinners(4))?;
    web.run(Load::spinners(2))?;

    levee.wait_for_record("throttle", &job)?;
    let used = |pod: &levee_tests::cluster::Pod<'_>| -> Result<f64> {
        Ok(levee_tests::kernel::sum(&pod.read("cpu.stat")?, "usage_usec ").unwrap_or(0) as f64)
    };
    // Unguarded, the job's weight gives it nearly forty times as much.
    until("the service to get most of the CPU", || {
        let before = (used(&web)?, used(&job)?);
        levee.watch_for(2)?;
        Ok(used(&web)? - before.0 > 3.0 * (used(&job)? - before.1))
    })?;
    web.run(Load::Rest)?;
    job.run(Load::Rest)?;

    let resize = json!({"spec": {"containers": [{"name": "load", "resources": {"requests": {"cpu": "1200m"}}}]}});
    cluster.kubectl(&format!("patch pod job --subresource=resize --patch={resize}"))?;
    until("the kubelet to resize the job", || {
        let status = &cluster.get("pod job")?["status"];
        Ok(status["containerStatuses"][0]["resources"]["requests"]["cpu"] == "1200m")
    })?;
    until("the least weight again", || Ok(job.read("cpu.weight")? == "1"))?;
    assert_eq!(errors()?, errors_before);
    assert!(job.is_untouched()? && web.is_untouched()?);
    Ok(())
}
