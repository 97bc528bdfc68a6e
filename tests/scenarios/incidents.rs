//! "Why was my job killed?": the log, `levee explain`, and the flight recorder.

use std::fs;

use anyhow::{Context, Result};
use levee_tests::{Load, Node, kernel, levee, levee_json, mib, text, wait_for, wait_until};
use serde_json::Value;

use crate::lifecycle::tight_node;

/// The decisions of the latest recording under `config`, as their change and their workload.
fn replay_with(config: &str) -> Result<Vec<String>> {
    fs::write("/tmp/other.toml", config)?;
    let report = levee_json("replay --config /tmp/other.toml")?;
    let decisions = report["decisions"].as_array().context("no decisions")?;
    let words = |it: &Value| ["change", "action", "workload"].map(|key| text(&it[key])).join(" ");
    Ok(decisions.iter().map(words).collect())
}

#[test]
fn an_eviction_has_one_id_in_the_log_its_explanation_and_its_recording() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?.guard_with(
        "",
        "",
        "--offline batch --log-format json",
    )?;
    let (agent, _bystanders) = (node.agent()?, node.bystanders(2, mib(20))?);
    node.start("batch/runaway", Load::Pace(mib(100)))?.wait_until_evicted()?;
    let id = text(&agent.wait_for_record("evict")?["id"]);

    let lines = || {
        agent.log()?.lines().map(|it| Ok(serde_json::from_str(it)?)).collect::<Result<Vec<Value>>>()
    };
    let line = wait_for("the log", || Ok(lines()?.into_iter().find(|it| it["id"] == *id)))?;
    assert!(line["message"].to_string().contains("evicted batch/runaway"), "{line}");
    agent.ensure_replays("evict")?;
    let account = levee(&format!("explain {id}"))?;
    println!("{account}");
    for part in [
        "Rule reserve",
        "pool available",
        "chosen: lowest",
        "not needed: a larger one",
        "levee replay",
    ] {
        assert!(account.contains(part), "{part}");
    }

    assert_eq!(replay_with("")?, ["same evict batch/runaway"]);
    let larger = format!("memory.reserve = '{}B'", node.reserve + mib(100));
    assert_eq!(replay_with(&larger)?, ["earlier evict batch/runaway"]);
    let valued = replay_with("[[host.offline]]\ncgroup = 'batch/runaway'\npriority = 1")?;
    assert!(valued.contains(&"dropped evict batch/runaway".into()), "{valued:?}");
    assert!(valued.iter().any(|it| it.starts_with("added evict batch/bystander")), "{valued:?}");
    Ok(())
}

#[test]
fn the_oldest_recordings_make_way() -> Result<()> {
    let node = tight_node()?.guard("recorder = { max_size = '256 KiB', after = '1s' }")?;
    let dir = "/var/lib/levee/recordings";
    fs::create_dir_all(dir)?;
    for old in ["1", "2"] {
        fs::write(format!("{dir}/{old}.jsonl"), vec![b' '; 128 << 10])?;
    }
    fs::write(format!("{dir}/notes"), "mine")?;

    node.start("batch/runaway", Load::growing())?.wait_until_evicted()?;

    node.agent()?.ensure_replays("evict")?;
    wait_until("the oldest to go", || Ok(!fs::exists(format!("{dir}/1.jsonl"))?))?;
    assert_eq!(kernel::read(format!("{dir}/notes"))?, "mine");
    Ok(())
}

#[test]
fn series_are_capped_to_the_largest_and_expire() -> Result<()> {
    let node = Node::new()?.guard("metrics = { max_workloads = 2, expire_after = '2s' }")?;
    let agent = node.agent()?;
    let jobs = [("small", 5), ("middle", 20), ("large", 40)]
        .map(|(name, size)| node.after(&format!("batch/{name}"), Load::resident(mib(size))));
    let jobs: Vec<_> = jobs.into_iter().collect::<Result<_>>()?;
    let wait_for_series = |wanted: [bool; 3]| {
        let has = |index: usize| {
            Ok(agent
                .try_metric("levee_workload_charged_bytes_total", &[&jobs[index].name])?
                .is_some())
        };
        wait_until(&format!("series for {wanted:?}"), || {
            Ok((0..3).map(has).collect::<Result<Vec<_>>>()? == wanted)
        })
    };
    wait_for_series([false, true, true])?;
    assert_eq!(agent.metric("levee_workloads", &["offline"])?, 3.0);

    jobs[1..].iter().try_for_each(|job| job.start(Load::Exit))?;

    wait_for_series([true, false, false])
}
