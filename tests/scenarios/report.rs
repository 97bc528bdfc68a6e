//! Showing the gain and the cost: `levee report`, and explanations that name who grew.

use anyhow::Result;
use levee_tests::{
    Load, Node, expect, kernel, levee, levee_json, mib, text, try_levee, wait_until,
};
use nix::sys::signal::Signal;

use crate::admission::{exec, exit_code, holding, node_with_headroom};

#[test]
fn a_report_counts_jobs_through_a_crash_a_restart_and_a_dry_run() -> Result<()> {
    let node = node_with_headroom(200)?;
    let wait_for_count = |key: &str, count: u64| {
        wait_until(&format!("{count} {key}"), || {
            Ok(levee_json("report")?.pointer(key) == Some(&count.into()))
        })
    };
    exit_code(&mut exec(&node, "first", "", &holding(100, 3))?)?;
    let runaway = node.after("batch/runaway", Load::Spin(0, 2000))?;
    runaway.start(Load::growing())?;
    runaway.wait_until_evicted()?;
    wait_for_count("/jobs_evicted", 1)?;
    node.agent()?.end(Signal::SIGKILL)?;

    let node = node.guard("")?;
    exit_code(&mut exec(&node, "second", "", "sleep 2")?)?;
    wait_for_count("/jobs_finished", 2)?;
    let node = node.guard_with("", "", "--offline batch --dry-run")?;
    let _spared = node.after("batch/spared", Load::resident(mib(300)))?;
    wait_for_count("/would_have/evicted", 1)?;
    node.agent()?.end(Signal::SIGTERM)?;

    let report = levee_json("report --since 1h")?;
    println!("{}", levee("report --html /tmp/report.html")?);
    let figure = |key: &str| report[key].as_f64().unwrap_or(f64::NAN);
    assert_eq!((figure("jobs_finished"), figure("jobs_evicted")), (2.0, 1.0));
    assert!(
        figure("lost_cpu_seconds") > 1.0 && figure("batch_cpu_hours") * 3600.0 > 1.0,
        "{report}"
    );
    assert!(
        figure("batch_memory_gib_hours") > 0.0 && figure("observing_seconds") > 0.0,
        "{report}"
    );
    assert!(kernel::read("/tmp/report.html")?.contains("<svg"));
    Ok(())
}

#[test]
fn a_services_growth_costs_the_newcomer_and_the_explanation_leads_with_that_service() -> Result<()>
{
    let node = Node::new()?;
    let veteran = node.after("batch/veteran", Load::resident(mib(300)))?;
    veteran.run(Load::Spin(0, 12_000))?;
    // More workloads than a chart has lines, all larger than the service is at first.
    let others = (0..6).map(|number| node.after(&format!("other-{number}"), Load::bulk(mib(130))));
    let (_others, service) = (others.collect::<Result<Vec<_>>>()?, node.idle("service")?);
    let newcomer = node.after("batch/newcomer", Load::resident(mib(150)))?;
    let node = node.with_headroom(mib(60))?.guard("recorder.after = '1s'")?;
    node.agent()?.watch_for(3)?;

    service.run(Load::resident(mib(110)))?;

    newcomer.wait_until_evicted()?;
    assert!(veteran.is_running());
    let id = text(&node.agent()?.wait_for_record("evict")?["id"]);
    let account = levee(&format!("explain {id}"))?;
    println!("{account}");
    expect!(
        account.lines().nth(1).is_some_and(|line| line.trim().starts_with("service grew by")),
        "{account}"
    );
    assert!(account.contains("load --in batch/newcomer` of user root, which was"));
    assert!(account.contains("another loses less work"));
    node.agent()?.ensure_replays("evict")?;
    wait_until("the service to lead the memory chart", || {
        levee(&format!("replay {id} --html /tmp/incident.html"))?;
        let page = kernel::read("/tmp/incident.html")?;
        let legend = page
            .split("Memory that cannot be reclaimed")
            .nth(1)
            .and_then(|chart| chart.split("</li>").next());
        Ok(legend.is_some_and(|first| first.ends_with(">service")))
    })?;

    assert!(try_levee("audit")?.errors.contains("evictions make up 1 of these"));
    assert_eq!(levee("audit --evictions --json")?.lines().count(), 1);
    Ok(())
}
