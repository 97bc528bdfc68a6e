//! The alert rules and the dashboard, with Debian's Prometheus.

use std::fs;

use anyhow::{Context, Result, ensure};
use levee_tests::{Load, Node, http_get, mib, run, wait_until};
use serde_json::Value;

const RULES: &str = include_str!("../../../deploy/prometheus/levee.rules.yml");
const TESTS: &str = include_str!("../../../deploy/prometheus/levee.test.yml");
const DASHBOARD: &str = include_str!("../../../deploy/grafana/levee.json");
const ADDRESS: &str = "127.0.0.1:9090";
const CONFIGURATION: &str = "
global: {scrape_interval: 2s, evaluation_interval: 2s}
rule_files: [levee.rules.yml]
scrape_configs: [{job_name: levee, static_configs: [{targets: ['127.0.0.1:9631']}]}]
";

fn query(expression: &str) -> Result<Vec<Value>> {
    let encoded: String = form_urlencoded::byte_serialize(expression.as_bytes()).collect();
    let (code, body) = http_get(ADDRESS, &format!("/api/v1/query?query={encoded}"))?;
    ensure!(code == 200, "{expression} gave {code}: {body}");
    Ok(serde_json::from_value(serde_json::from_str::<Value>(&body)?["data"]["result"].take())?)
}

#[test]
fn promtool_passes_the_rules_tests() -> Result<()> {
    let _node = Node::new()?;
    fs::write("/tmp/levee.rules.yml", RULES)?;
    fs::write("/tmp/levee.test.yml", TESTS)?;

    assert!(run("promtool test rules /tmp/levee.test.yml")?.contains("SUCCESS"));
    Ok(())
}

#[test]
fn an_extreme_kill_fires_its_alert_and_every_panel_has_data() -> Result<()> {
    let node = Node::new()?;
    fs::write("/tmp/levee.rules.yml", RULES)?;
    fs::write("/tmp/prometheus.yml", CONFIGURATION)?;
    let flags = format!(
        "--web.listen-address={ADDRESS} --storage.tsdb.path=/scratch/tsdb --log.level=error"
    );
    let _prometheus = node.after(
        "prometheus",
        Load::exec(&format!("prometheus --config.file=/tmp/prometheus.yml {flags}")),
    )?;
    wait_until("Prometheus", || Ok(http_get(ADDRESS, "/-/ready").is_ok_and(|it| it.0 == 200)))?;
    let node = node
        .with_headroom(mib(400))?
        .guard("protect.min_priority = 0\nmemory.extreme_kill.danger = '8 MiB'")?;
    // A name that would break a page on which it was not escaped.
    let steady = node.after("batch/a\"b\\c", Load::resident(mib(10)))?;
    steady.run(Load::ReadDirect("/usr/bin/prometheus".into(), 10))?;
    wait_until("a scrape", || Ok(!query("levee_evictions_total == 0")?.is_empty()))?;
    let firing = || query("ALERTS{alertstate='firing'}");
    assert_eq!(firing()?, [] as [Value; 0]);

    node.start("batch/runaway", Load::growing())?.wait_until_evicted()?;

    wait_until("an alert", || {
        Ok(firing()?.iter().any(|it| it["metric"]["alertname"] == "LeveeExtremeKill"))
    })?;
    let sizes = query("levee_workload_memory_bytes{class='offline'}")?;
    assert!(sizes.iter().any(|it| it["metric"]["workload"] == *steady.name), "{sizes:?}");
    let dashboard: Value = serde_json::from_str(DASHBOARD)?;
    let panels = dashboard["panels"].as_array().context("no panels")?;
    let targets: Vec<_> =
        panels.iter().filter_map(|it| it["targets"].as_array()).flatten().collect();
    assert!(targets.len() >= panels.len());
    for target in targets {
        let expression = target["expr"].as_str().context("no query")?;
        let expression = expression.replace("$instance", ".*").replace("$__rate_interval", "1m");
        wait_until(&format!("data for {expression}"), || Ok(!query(&expression)?.is_empty()))?;
    }
    Ok(())
}
