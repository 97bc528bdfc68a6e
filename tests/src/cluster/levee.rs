//! Levee as the chart installs it.

use std::env;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};

use super::{Cluster, Pod, eventually, items, merged, tool, until};
use crate::UNGUARDED;

pub const AGENT_ACCOUNT: &str = "system:serviceaccount:kube-system:levee";

pub struct Levee<'a> {
    cluster: &'a Cluster,
    /// The chart's.
    values: Value,
}

impl Cluster {
    /// Installs or upgrades the chart, with a new agent that has no taint.
    pub fn install(&self, values: Value) -> Result<Levee<'_>> {
        // Under emulation, starting pods is load enough to taint the node and to squeeze pods.
        let quiet = json!({"high_load": {"mode": "off"}, "low_resource": {"mode": "off"}});
        let base = json!({
            "config": {"taints": quiet, "cpu": {"above": "100%"}},
            "podAnnotations": {"scenario": self.namespace},
            "dryRun": env::var_os(UNGUARDED).is_some(),
        });
        let mut levee = Levee { cluster: self, values: base };
        levee.upgrade(values)?;
        levee.wait_until_ready()?;
        levee.command("reset --all")?;
        until("the node to have no taint", || Ok(self.taints()?.is_empty()))?;
        Ok(levee)
    }
}

impl Levee<'_> {
    /// Where the node can reach the agent's metrics.
    pub fn metrics_url(&self) -> Result<String> {
        let query = "get pods --selector=app.kubernetes.io/name=levee --output=jsonpath={..podIP}";
        Ok(format!("http://{}:9631/metrics", self.kubectl(query)?))
    }

    pub fn upgrade(&mut self, changes: Value) -> Result<()> {
        self.values = merged(self.values.take(), &changes);
        let words = "upgrade --install levee deploy/helm/levee --namespace=kube-system --values=-";
        tool("helm", words, &self.values.to_string()).map(drop)
    }

    pub fn wait_until_ready(&self) -> Result<()> {
        self.kubectl("rollout status daemonset/levee --timeout=180s").map(drop)
    }

    /// Changes the configuration, and waits until the running agent has read it.
    pub fn reconfigure(&mut self, config: Value) -> Result<()> {
        let (pid, earlier) = (self.pid()?, self.records("reload")?.len());
        self.upgrade(json!({"config": config}))?;
        // The kubelet would bring the ConfigMap up to date within a minute and a half by itself.
        self.kubectl(&format!(
            "annotate --overwrite pods --selector=app.kubernetes.io/name=levee reloads={earlier}"
        ))?;
        let record =
            eventually("the reload", || Ok(self.records("reload")?.get(earlier).cloned()))?;
        ensure!(record["summary"] == "the configuration was read again", "{record}");
        ensure!(self.pid()? == pid, "the agent was restarted");
        Ok(())
    }

    pub fn uninstall(self) -> Result<()> {
        tool("helm", "uninstall levee --namespace=kube-system", "").map(drop)
    }

    pub fn kubectl(&self, words: &str) -> Result<String> {
        tool("kubectl", &format!("--namespace=kube-system {words}"), "")
    }

    pub fn pid(&self) -> Result<String> {
        self.cluster.shell("cat /run/levee/lock")
    }

    /// Runs the agent's binary on the node, which works with the API server down too.
    pub fn command(&self, words: &str) -> Result<String> {
        self.cluster.shell(&format!(
            "/proc/$(cat /run/levee/lock)/exe {words} || [ $? = {} ]",
            crate::TAINTED
        ))
    }

    pub fn status(&self) -> Result<Value> {
        Ok(serde_json::from_str(&self.command("status --json")?)?)
    }

    /// Its entry in the status.
    pub fn workload(&self, pod: &Pod<'_>) -> Result<Value> {
        let title = pod.title();
        eventually(&format!("the agent to list {title}"), || {
            Ok(items(&self.status()?["workloads"]).iter().find(|it| it["name"] == title).cloned())
        })
    }

    pub fn is_offline(&self, pod: &Pod<'_>) -> Result<bool> {
        Ok(!self.workload(pod)?["offline"].is_null())
    }

    pub fn wait_for_warning(&self, about: &Pod<'_>, words: &str) -> Result<()> {
        let fits = |it: &Value| {
            it.as_str().is_some_and(|it| it.contains(&about.title()) && it.contains(words))
        };
        until(&format!("a warning with {words:?}"), || {
            Ok(items(&self.status()?["warnings"]).iter().any(fits))
        })
    }

    /// The audit log's records of this action, without a dry run's.
    pub fn records(&self, action: &str) -> Result<Vec<Value>> {
        let log = self.cluster.shell("cat /var/lib/levee/audit.jsonl 2>/dev/null; true")?;
        let records = log.lines().flat_map(serde_json::from_str::<Value>);
        Ok(records.filter(|it| it["action"] == action && it["dry_run"] == false).collect())
    }

    pub fn record_of(&self, action: &str, pod: &Pod<'_>) -> Result<Option<Value>> {
        // The CPU pool is for all offline pods, and a noisy guest can bring it at any time.
        let is_its =
            |record: &Value| record["workload"] == pod.title() && record["rule"] != "cpu-pool";
        Ok(self.records(action)?.into_iter().find(is_its))
    }

    pub fn wait_for_record(&self, action: &str, pod: &Pod<'_>) -> Result<Value> {
        eventually(&format!("a record of {action} for {}", pod.name), || {
            self.record_of(action, pod)
        })
    }

    /// Gives the agent this many ticks in which to do what it should not.
    pub fn watch_for(&self, ticks: u64) -> Result<()> {
        let count = || self.status()?["totals"]["ticks"].as_u64().context("no ticks");
        let end = count()? + ticks;
        std::thread::sleep(std::time::Duration::from_secs(ticks));
        until("the agent's ticks", || Ok(count()? >= end))
    }
}
