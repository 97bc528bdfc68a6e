//! Seeded random workloads, with the promises checked throughout.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use fastrand::Rng;
use levee_tests::{Load, Node, Pages, Task, Witness, Workload, as_mib, mib, wait_until};
use nix::sys::signal::Signal;

use super::crashes::every_line_of_the_audit_log_is_whole;

const CROWD: usize = 40;
/// The probe's last resort, and what the service takes in one step.
const WORST_DEFICIT: i64 = mib(32 + 60 + 32);
/// Ten times `memory.max_hold`.
const LONGEST_STOP: Duration = Duration::from_secs(20);

fn any_load(node: &Node, random: &mut Rng) -> Result<Load> {
    let size = mib(random.i64(1..150));
    Ok(match random.u32(..9) {
        0 => Load::growing(),
        1 => Load::Grow(mib(4096), Pages::Huge),
        2 => Load::Grow(4 * size, Pages::Populated),
        3 => Load::Creep(size / 10),
        4 => Load::Churn(size, 5),
        5 => Load::Read(node.sparse_file_named(&format!("file-{size}"), size)?, 2),
        6 => Load::Repeat(Task::Compute, 1, 20),
        7 => Load::Detach(3),
        _ => Load::resident(size / 4),
    })
}

fn report_latency(node: &Node, when: &str) -> Result<()> {
    node.agent()?.settle()?;
    let worst = |what| node.agent()?.metric(&format!("levee_reflex_worst_{what}_seconds"), &[]);
    let (latency, pass) = (worst("latency")?, worst("pass")?);
    println!("The reflex at its worst {when}: {latency:.3} s late, and {pass:.3} s in one pass");
    assert!(latency >= pass && pass > 0.0);
    Ok(())
}

pub fn soak(length: Duration) -> Result<()> {
    let node = Node::new()?.with_headroom(mib(500))?.guard("memory.max_hold = '2s'")?;
    let (service, mut random) = (node.idle("service")?, Rng::with_seed(0x1e7ee));
    let (witness, mut names) = (Witness::of(&service)?, (0..).map(|n| format!("batch/job-{n}")));
    let mut start = || node.idle(&names.next().unwrap_or_default());

    let mut jobs = (0..CROWD).map(|_| start()).collect::<Result<Vec<_>>>()?;
    report_latency(&node, "while forty jobs started")?;
    jobs.iter().try_for_each(|job| job.start(Load::growing()))?;
    wait_until("half of them to go", || {
        Ok(jobs.iter().filter(|it| it.is_dead()).count() >= CROWD / 2)
    })?;
    report_latency(&node, "while they all grew")?;

    let (began, mut least) = (Instant::now(), i64::MAX);
    let mut stopped = BTreeMap::new();
    while began.elapsed() < length {
        match random.u32(..10) {
            0 => drop(service.run(Load::Free)?),
            1 if service.usage()? < mib(300) => drop(service.run(Load::resident(mib(60)))?),
            2 if !jobs.is_empty() => jobs[random.usize(..jobs.len())].set("cgroup.kill", 1)?,
            _ if jobs.len() < CROWD => {
                // It may be evicted at any moment.
                let load = any_load(&node, &mut random)?;
                jobs.extend(start().and_then(|job| job.start(load).map(|()| job)));
            }
            _ => {}
        }
        sleep(Duration::from_millis(random.u64(..300)));

        jobs.retain(|job| !job.is_dead());
        least = least.min(node.headroom()?);
        assert!(least > -WORST_DEFICIT, "{} MiB past the reserve", -as_mib(least));
        witness.ensure_untouched()?;
        // One that has been resumed has run, even if it is held again.
        let progress =
            |job: &Workload| Some((job.pid(), job.figure("cpu.stat", "usage_usec ").ok()?));
        let since = |key| (key, stopped.get(&key).copied().unwrap_or_else(Instant::now));
        stopped =
            jobs.iter().filter(|it| it.is_stopped()).filter_map(progress).map(since).collect();
        assert!(stopped.values().all(|since| since.elapsed() < LONGEST_STOP));
    }
    report_latency(&node, "in the end")?;
    node.agent()?.ensure_replays("evict")?;

    assert!(node.agent()?.end(Signal::SIGTERM)?.success());
    for job in &jobs {
        assert!(!job.is_stopped());
        job.set("cgroup.kill", 1)?;
    }
    jobs.iter().try_for_each(Workload::ensure_unthrottled)?;
    let mut evictions = every_line_of_the_audit_log_is_whole()?;
    evictions.retain(|it| it["action"] == "evict" || it["action"] == "extreme-kill");
    println!("{} evictions; the least headroom was {:.0} MiB", evictions.len(), as_mib(least));
    for it in &evictions {
        let is_offline = it["workload"].as_str().is_some_and(|name| name.starts_with("batch/"));
        let is_explained = it["rule"].is_string() && it["figures"].is_object();
        assert!(is_offline && is_explained && it["candidates"][0]["verdict"] == "chosen", "{it}");
    }
    assert!(evictions.len() >= CROWD / 2 && node.kernel_oom_kills()? == 0);
    witness.finish()
}

#[test]
fn the_promises_hold_through_a_short_soak() -> Result<()> {
    soak(Duration::from_secs(30))
}
