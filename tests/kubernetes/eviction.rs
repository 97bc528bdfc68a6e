//! Ending pods: in a memory emergency, past disruption budgets, and without the API server.

use std::process::Command;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use levee_tests::cluster::{Cluster, Levee, condition, eventually, offline, pod_template, until};
use levee_tests::{Load, mib};
use serde_json::json;

#[test]
fn a_runaway_job_is_evicted_without_blame_while_a_service_keeps_answering() -> Result<()> {
    let cluster = Cluster::new("runaway")?;
    let levee = cluster.install(json!({}))?;
    let ignore = json!({"action": "Ignore", "onPodConditions": [{"type": "DisruptionTarget"}]});
    let template = pod_template("job", &offline(json!({"spec": {"restartPolicy": "Never"}})));
    let spec =
        json!({"backoffLimit": 0, "podFailurePolicy": {"rules": [ignore]}, "template": template});
    cluster.create(&json!({"apiVersion": "batch/v1", "kind": "Job", "metadata": {"name": "job"}, "spec": spec}))?;
    cluster.submit("bystander", offline(json!({})))?;
    let (web, bystander, job) =
        (cluster.start("web", json!({}))?, cluster.pod("bystander")?, cluster.pod("job")?);
    web.run(Load::resident(mib(100)))?;
    bystander.run(Load::resident(mib(50)))?;

    job.start(Load::growing())?;
    let record = eventually("the eviction", || {
        let asked = Instant::now();
        web.run(Load::Churn(mib(1), 1))?;
        levee_tests::expect!(asked.elapsed() < Duration::from_secs(10), "the service stalled");
        levee.record_of("evict", &job)
    })?;

    job.wait_until_gone()?;
    println!("{record}");
    assert_ne!(cluster.pod("job")?.uid, job.uid);
    let status = &cluster.get("job job")?["status"];
    assert!(status["failed"].is_null() && status["active"] == 1, "{status}");
    assert!(web.is_untouched()? && bystander.is_untouched()?);
    cluster.ensure_nobody_else_acted()?;
    for (kind, name) in [("Pod", job.name.as_str()), ("Node", "node")] {
        let events = || cluster.events(kind, name, "LeveeEvict");
        let has_id = |it: &serde_json::Value| {
            it["metadata"]["annotations"]["levee.sh/action-id"] == record["id"]
        };
        until(&format!("an Event on the {kind}"), || Ok(events()?.iter().any(has_id)))?;
    }
    let id = record["id"].as_str().context("no id")?;
    until("the incident's page", || Ok(incident_page(&levee, id)?.contains("</svg>")))?;
    cluster.ensure_no_shim_outlives_its_pod()
}

/// Fetched as the manual says.
fn incident_page(levee: &Levee<'_>, id: &str) -> Result<String> {
    let selectors = "-l app.kubernetes.io/name=levee --field-selector spec.nodeName=node";
    let agent = levee.kubectl(&format!("get pod {selectors} -o name"))?;
    let words = format!("-n kube-system exec {agent} -- levee replay {id} --html /dev/stderr");
    Ok(String::from_utf8(Command::new("kubectl").args(words.split_whitespace()).output()?.stderr)?)
}

#[test]
fn a_pod_that_runs_away_from_birth_is_held_at_the_reserve_and_leaves_whatever_its_budget()
-> Result<()> {
    let cluster = Cluster::new("birth")?;
    let levee = cluster.install(json!({}))?;
    let bystander = cluster.start("bystander", offline(json!({})))?;
    bystander.run(Load::resident(mib(50)))?;
    let budget = json!({"minAvailable": 1, "selector": {"matchLabels": {"app": "job"}}});
    cluster.create(&json!({"apiVersion": "policy/v1", "kind": "PodDisruptionBudget", "metadata": {"name": "job"}, "spec": budget}))?;

    let args = [serde_json::to_string(&Load::growing())?];
    cluster.submit("job", offline(json!({"args": args, "spec": {"restartPolicy": "Always"}})))?;

    until("the pod to leave", || Ok(cluster.list("pods --selector=app=job")?.is_empty()))?;
    let records = levee.records("evict")?;
    let record = records.iter().find(|it| it["workload"] == "birth/job").context("no eviction")?;
    let figure = |name: &str| record["figures"]["pool"][name].as_i64().unwrap();
    assert!(figure("reserve_bytes") - figure("available_bytes") < mib(32), "{record}");
    assert!(bystander.is_untouched()?);
    cluster.ensure_nobody_else_acted()?;
    cluster.ensure_no_shim_outlives_its_pod()
}

#[test]
fn tries_another_victim_and_overrides_a_budget_only_when_none_is_left() -> Result<()> {
    let cluster = Cluster::new("budget")?;
    let levee = cluster.install(json!({}))?;
    cluster.submit("guarded", offline(json!({"metadata": {"finalizers": ["levee.sh/test"]}})))?;
    cluster.submit("free", offline(json!({})))?;
    let (web, guarded, free) =
        (cluster.start("web", json!({}))?, cluster.pod("guarded")?, cluster.pod("free")?);
    cluster.forbid_eviction("guarded")?;
    guarded.run(Load::bulk(mib(400)))?;
    free.run(Load::bulk(mib(200)))?;
    let headroom = || -> Result<i64> {
        let pool = &levee.status()?["memory"]["pools"][0];
        Ok(pool["available_bytes"].as_i64().unwrap_or(0)
            - pool["reserve_bytes"].as_i64().unwrap_or(0))
    };
    // In small steps, since a fall during the wait for the API server ends that wait.
    let grow_until = |action: &str, pod| {
        until(&format!("a record of {action}"), || {
            web.run(Load::resident((headroom()? - mib(20)).max(mib(8))))?;
            Ok(levee.record_of(action, pod)?.is_some())
        })
    };

    grow_until("evict", &free)?;
    free.wait_until_gone()?;
    assert!(
        levee.wait_for_record("refused", &guarded)?["summary"]
            .to_string()
            .contains("disruption budget")
    );
    assert!(guarded.is_untouched()?);

    grow_until("evict", &guarded)?;
    assert_eq!(levee.wait_for_record("override", &guarded)?["risky"], true);
    let pod = cluster.get("pod guarded")?;
    assert_eq!(condition(&pod, "DisruptionTarget")["status"], "True");
    cluster
        .kubectl(r#"patch pod guarded --type=merge --patch={"metadata":{"finalizers":null}}"#)?;
    guarded.wait_until_gone()?;
    assert!(web.is_untouched()?);
    cluster.ensure_nobody_else_acted()
}

#[test]
fn a_drain_waits_for_a_budget() -> Result<()> {
    let cluster = Cluster::new("drain")?;
    let levee =
        cluster.install(json!({"config": {"taints": {"need_to_stop": {"drain": "0s"}}}}))?;
    cluster.submit("free", offline(json!({})))?;
    let (guarded, free) = (cluster.start("guarded", offline(json!({})))?, cluster.pod("free")?);
    cluster.forbid_eviction("guarded")?;

    levee.kubectl("exec daemonset/levee -- levee taint need-to-stop")?;

    free.wait_until_gone()?;
    levee.wait_for_record("refused", &guarded)?;
    assert!(guarded.is_untouched()? && levee.record_of("evict", &guarded)?.is_none());
    cluster.kubectl("delete pdb guarded")?;
    guarded.wait_until_gone()?;
    for pod in [&free, &guarded] {
        assert_eq!(levee.wait_for_record("evict", pod)?["rule"], "need-to-stop");
        assert!(levee.record_of("kill", pod)?.is_none(), "it should have left by itself");
    }
    Ok(())
}

#[test]
fn the_next_largest_job_leaves_a_full_disk_when_the_largest_may_not() -> Result<()> {
    let cluster = Cluster::new("scratch")?;
    let rule = json!({"above": "1%", "min_size": "10 MiB", "scan_every": "1h"});
    let mut levee = cluster.install(json!({}))?;
    cluster.submit("guarded", offline(json!({})))?;
    let (free, guarded) = (cluster.start("free", offline(json!({})))?, cluster.pod("guarded")?);
    cluster.forbid_eviction("guarded")?;
    guarded.run(Load::Write("/own/file".into(), mib(40)))?;
    free.run(Load::Write("/own/file".into(), mib(20)))?;

    levee.reconfigure(json!({"scratch": rule}))?;

    free.wait_until_gone()?;
    levee.wait_for_record("refused", &guarded)?;
    let listed = || {
        anyhow::Ok(cluster.node()?["metadata"]["annotations"]["levee.sh/disk-heavy-jobs"].clone())
    };
    until("the job to be named on the node", || Ok(listed()? == free.title()))?;
    assert!(guarded.is_untouched()?);
    Ok(())
}

#[test]
fn guards_through_a_restart_while_the_api_server_hangs_and_the_pod_leaves_later() -> Result<()> {
    let cluster = Cluster::new("outage")?;
    let levee = cluster.install(json!({}))?;
    cluster.submit("web", json!({}))?;
    let (job, web) = (
        cluster.start("job", offline(json!({"spec": {"restartPolicy": "Always"}})))?,
        cluster.pod("web")?,
    );
    until("the checkpoint", || {
        Ok(cluster.shell("cat /var/lib/levee/kubernetes.json; true")?.contains(&job.uid))
    })?;
    let (before, agent) = (job.processes()?, levee.pid()?);

    let outage = cluster.stop_api_server()?;
    cluster.shell(&format!("kill -9 {agent}"))?;
    until("a new agent", || Ok(levee.pid()? != agent && levee.status().is_ok()))?;
    assert!(levee.is_offline(&job)? && levee.status()?["not_ready"].is_null());
    job.start(Load::growing())?;
    let record = levee.wait_for_record("evict", &job)?;
    until("the container to end, and not the sandbox", || {
        Ok(job.processes()?.iter().filter(|pid| before.contains(pid)).eq(before.iter().min()))
    })?;
    web.run(Load::Churn(mib(1), 1))?;
    drop(outage);

    job.wait_until_gone()?;
    until("the Event", || Ok(!cluster.events("Pod", "job", "LeveeEvict")?.is_empty()))?;
    println!("{record}");
    assert!(web.is_untouched()?);
    cluster.ensure_nobody_else_acted()?;
    cluster.ensure_no_shim_outlives_its_pod()
}
