//! Installing, pausing, confining, upgrading and removing the agent.

use anyhow::Result;
use levee_tests::cluster::{Cluster, condition, offline, tool, until};
use serde_json::json;

#[test]
fn an_idle_node_makes_no_writes_and_an_annotation_pauses_it() -> Result<()> {
    let cluster = Cluster::new("idle")?;
    let levee = cluster.install(json!({}))?;
    let job = cluster.start("job", offline(json!({})))?;
    let is = |reason: &str, idle: &str| {
        until(reason, || {
            Ok(condition(&cluster.node()?, "LeveeGuarding")["reason"] == reason
                && job.read("cpu.idle")? == idle)
        })
    };
    is("Armed", "1")?;

    let writes = cluster.agents_writes()?;
    levee.watch_for(20)?;
    assert_eq!(cluster.agents_writes()?[writes.len()..], [""; 0]);

    cluster.kubectl("annotate node node levee.sh/paused=True")?;
    is("Paused", "0")?;
    assert!(levee.command("resume")?.contains("still holds"));
    let metrics_url = levee.metrics_url()?;
    assert!(cluster.shell(&format!("wget -qO- {metrics_url}"))?.contains("\nlevee_paused 1\n"));
    cluster.kubectl("annotate node node levee.sh/paused-")?;
    is("Armed", "1")
}

#[test]
fn the_admission_policy_confines_an_agent_to_its_own_node() -> Result<()> {
    let cluster = Cluster::new("confined")?;
    let levee = cluster.install(json!({"admissionPolicy": {"enabled": true}}))?;
    let other = json!({"apiVersion": "v1", "kind": "Node", "metadata": {"name": "other"}, "spec": {"unschedulable": true}});
    cluster.create(&other)?;
    cluster.submit("far", json!({"spec": {"nodeName": "other"}}))?;
    cluster.submit("near", json!({}))?;
    cluster.pod("near")?;
    let agent = levee.kubectl(
        "get pods --field-selector=spec.nodeName=node --output=jsonpath={..metadata.name}",
    )?;
    let token = levee.kubectl(&format!(
        "create token levee --bound-object-kind=Pod --bound-object-name={agent}"
    ))?;
    let as_agent = |words: &str| cluster.kubectl(&format!("--token={} {words}", token.trim()));
    let is_confined =
        |words: &str| as_agent(words).is_err_and(|it| it.to_string().contains("only its own node"));
    // kubectl would read the object first, which the agent may not.
    let delete =
        |pod: &str| format!("delete --raw=/api/v1/namespaces/confined/pods/{pod}?dryRun=All");

    until("the policy to hold", || Ok(is_confined(&delete("far"))))?;
    as_agent(&delete("near"))?;
    assert!(as_agent("get secrets").is_err_and(|it| it.to_string().contains("Forbidden")));
    levee.command("taint oom")?;
    until("the agent to taint its own node", || Ok(cluster.taints()?.len() == 1))?;

    cluster.kubectl("delete node other")?;
    cluster.kubectl("delete pod far --force --ignore-not-found")?;
    levee.kubectl("delete pods --field-selector=spec.nodeName=other --force").map(drop)
}

#[test]
fn an_upgrade_keeps_the_taints_and_an_uninstall_leaves_nothing() -> Result<()> {
    let cluster = Cluster::new("uninstall")?;
    let advertise =
        |name: &str| json!({"kubernetes": {"capacity": {"advertise": true, "cpu_resource": name}}});
    let mut levee = cluster.install(json!({"config": advertise("levee.sh/old-cpu")}))?;
    let job = cluster.start("job", offline(json!({})))?;
    let offers = |name: &str| anyhow::Ok(!cluster.node()?["status"]["capacity"][name].is_null());
    until("the offer", || offers("levee.sh/old-cpu"))?;
    levee.upgrade(
        json!({"config": advertise("levee.sh/new-cpu"), "podAnnotations": {"version": "next"}}),
    )?;
    levee.wait_until_ready()?;
    until(
        "the new name alone",
        || Ok(offers("levee.sh/new-cpu")? && !offers("levee.sh/old-cpu")?),
    )?;
    // A tainted node offers nothing, so an offer's removal needs an uninstall of its own.
    levee.uninstall()?;
    assert!(!offers("levee.sh/new-cpu")?);

    let mut levee = cluster.install(json!({}))?;
    cluster.kubectl("taint node node theirs=yes:PreferNoSchedule")?;
    levee.command("taint high-load")?;
    until("the taint", || Ok(cluster.taints()?.len() == 2 && job.read("cpu.idle")? == "1"))?;
    let (taints, old) = (cluster.taints()?, levee.pid()?);

    levee.upgrade(json!({"podAnnotations": {"version": "next"}}))?;
    levee.wait_until_ready()?;
    assert_ne!(levee.pid()?, old);
    levee.watch_for(3)?;
    assert_eq!((cluster.taints()?, job.read("cpu.idle")?), (taints, "1".into()));

    levee.uninstall()?;

    let node = cluster.node()?.to_string().to_lowercase();
    assert!(!node.contains("levee.sh") && !node.contains("\"type\":\"levee"), "{node}");
    assert_eq!(cluster.taints()?, ["theirs:PreferNoSchedule"]);
    let kinds = "daemonsets,jobs,pods,configmaps,serviceaccounts,roles,rolebindings,clusterroles,clusterrolebindings";
    until("its objects to go", || {
        Ok(!cluster
            .kubectl(&format!("get {kinds} --all-namespaces --output=name"))?
            .contains("levee"))
    })?;
    assert_eq!(
        cluster.shell("ls -d /run/levee* /var/lib/levee* 2>/dev/null; pidof levee; true")?,
        ""
    );
    assert!(job.read("cpu.idle")? == "0" && job.is_untouched()?);
    cluster.kubectl("taint node node theirs-").map(drop)
}

#[test]
fn the_plain_manifests_install_and_remove_it_too() -> Result<()> {
    let cluster = Cluster::new("plain")?;
    let kubectl = |words: &str| tool("kubectl", words, "");
    tool("helm", "uninstall levee --namespace=kube-system --ignore-not-found", "")?;
    let reason = || anyhow::Ok(condition(&cluster.node()?, "LeveeGuarding")["reason"].clone());
    assert!(reason()?.is_null());

    // Its images are the user's own, so it can only be validated.
    cluster.kubectl("apply --dry-run=server --validate=strict -f deploy/yarn/sidecar.yaml")?;
    kubectl("apply -f deploy/kubernetes/levee.yaml")?;
    until("the agent to guard the node", || Ok(reason()? == "Armed"))?;

    kubectl("delete -f deploy/kubernetes/levee.yaml")?;
    kubectl("apply -f deploy/kubernetes/cleanup.yaml")?;
    kubectl(
        "wait --namespace=kube-system --for=condition=complete job/levee-cleanup --timeout=180s",
    )?;
    kubectl("delete -f deploy/kubernetes/cleanup.yaml")?;
    assert!(reason()?.is_null());
    Ok(())
}
