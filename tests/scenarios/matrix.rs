//! What each cell of the kernel matrix runs. They assert all that the cell's probes and cgroups
//! allow, and that the rest is reported. Each `FACT` is a column of the support table.

use std::collections::BTreeMap;
use std::time::Instant;

use anyhow::{Context, Result};
use levee_tests::kernel::{self, either};
use levee_tests::{FAR, Link, Load, Node, SLOW_DISK, Task, levee_json, mib, text, wait_until};
use nix::sys::resource::{UsageWho, getrusage};
use nix::sys::signal::Signal;
use procfs::KernelVersion;

use crate::cpu::{BATCH_AND_JOBS, BEYOND_IDLE};
use crate::line::MARGIN;
use crate::{network, pool, signals};

/// A probe that does not run must be named in a warning.
fn runs(node: &Node, probe: &str) -> Result<bool> {
    let agent = node.agent()?;
    let runs = agent.metric("levee_probe_up", &[probe])? == 1.0;
    let warnings = agent.status()?["warnings"].to_string();
    let is_named = warnings.contains(&format!("no {probe} probe")) || warnings.contains("no probe");
    assert_ne!(runs, is_named, "{probe}: {warnings}");
    Ok(runs)
}

fn describe(node: &Node) -> Result<()> {
    let mut probes = BTreeMap::<_, Vec<_>>::new();
    for probe in node.agent()?.status()?["probes"].as_array().context("no probes")? {
        probes.entry(text(&probe["mechanism"])).or_default().push(text(&probe["probe"]));
    }
    let probes = Vec::from_iter(probes.iter().map(|(by, all)| format!("{by}: {}", all.join(", "))));
    let examined = levee_json("doctor")?;
    let findings = examined["findings"].as_array().context("no findings")?;
    let lacking = findings.iter().filter(|it| it["ok"] == false);
    let lost = Vec::from_iter(lacking.map(|it| text(&it["consequence"])));
    println!("FACT release: {}", kernel::read("/proc/sys/kernel/osrelease")?);
    println!("FACT probes: {}", probes.join("; "));
    println!("FACT lost: {}", if lost.is_empty() { "nothing".into() } else { lost.join("; ") });
    Ok(())
}

/// Where the kernel keeps no count of its own, a reader at its limit stalls for part of its time.
fn stalls_are_plausible(node: &Node) -> Result<()> {
    let (reader, began) = (signals::known(node, "reader")?, Instant::now());
    reader.limit_memory(mib(30))?;
    reader.run(Load::Read(node.sparse_file(mib(200))?, 1))?;
    let elapsed = began.elapsed().as_secs_f64();
    node.agent()?.settle()?;
    let stalled = signals::metric(node, "stalled_seconds", &reader, &[])?;
    assert!((elapsed / 50.0..elapsed).contains(&stalled), "{stalled} s in {elapsed} s");
    Ok(())
}

#[test]
fn the_counters_match_the_kernels_and_what_is_missing_is_said() -> Result<()> {
    // At idle priority a batch job would cause no wait to measure.
    let node = Node::new()?.guard("cpu.mode = 'off'\ndisk.mode = 'off'")?;
    let is_absent = |signal: &str| -> Result<bool> {
        Ok(node.agent()?.try_metric(&format!("levee_workload_{signal}_total"), &[])?.is_none())
    };
    let has_psi = kernel::read(kernel::cgroup("batch/memory.pressure")).is_ok();
    describe(&node)?;

    signals::disk(&node, runs(&node, "disk")?)?;
    runs(&node, "oom")?;
    signals::oom(&node)?;
    match runs(&node, "memory")? {
        true => signals::growth(&node)?,
        false => assert!(is_absent("charged_bytes")?),
    }
    match (runs(&node, "stall")?, has_psi) {
        (_, true) => signals::stall(&node)?,
        (true, false) => stalls_are_plausible(&node)?,
        (false, false) => assert!(is_absent("stalled_seconds")?),
    }
    match runs(&node, "load")? {
        false if !has_psi => assert!(is_absent("waited_seconds")?),
        with_causes => signals::load(&node, with_causes)?,
    }
    Ok(())
}

#[test]
fn a_runaway_is_evicted_and_nothing_else() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?.guard("")?;
    let (service, bystander) =
        (node.after("service", Load::resident(mib(40)))?, node.bystanders(1, mib(20))?);
    let offender = node.after("batch/offender", Load::Detach(2))?;
    let headroom = node.headroom()?;

    offender.start(Load::growing())?;
    offender.wait_until_evicted()?;

    // Linux 5.10 has no `memory.peak`. On later kernels the agent frees a victim's memory for it,
    // and the process's own peak then leaves that memory out.
    let process_peak = getrusage(UsageWho::RUSAGE_CHILDREN)?.max_rss() << 10;
    let overshoot = offender.peak().unwrap_or(process_peak) - headroom;
    println!("It went {} MiB past the reserve", overshoot >> 20);
    assert_eq!((node.agent()?.victims()?, node.kernel_oom_kills()?), (vec![offender.name], 0));
    assert!(service.is_running() && bystander[0].is_running());
    if runs(&node, "memory")? {
        assert!(overshoot.abs() < MARGIN && node.agent()?.metric("levee_holds_total", &[])? > 0.0);
        println!("FACT memory: held, then evicted");
    } else {
        assert!(overshoot < 2 * MARGIN);
        println!("FACT memory: evicted by polling");
    }
    Ok(())
}

/// A verifier may remove code that it wrongly takes for dead, so this is tried on each kernel.
#[test]
fn the_probe_alone_stops_a_runaway_at_the_line() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(150))?.guard("")?;
    let (offender, has_probe) = (node.idle("batch/offender")?, runs(&node, "memory")?);
    node.agent()?.signal(Signal::SIGSTOP)?;

    offender.start(Load::resident(node.headroom()? + 2 * MARGIN))?;

    if has_probe {
        wait_until("the probe's stop", || Ok(offender.is_stopped()))?;
        assert!(node.headroom()?.abs() < MARGIN);
    }
    node.agent()?.signal(Signal::SIGCONT)?;
    offender.wait_until_evicted()
}

#[test]
fn spinners_yield_to_a_service() -> Result<()> {
    // Priority ranks a job only among its siblings, so below `jobs` only a quota helps.
    let node = Node::new()?.guard_with("", BATCH_AND_JOBS, "")?;
    let (service, job) = (node.pinned_spinner("service")?, node.pinned_spinner("batch/job")?);
    wait_until("the job to yield", || Ok(job.cores()? < 0.1))?;
    assert!(service.cores()? > 0.5);
    let is_idle = kernel::read(kernel::file("batch", "cpu.idle")).is_ok_and(|it| it == "1");
    let priority = if is_idle { "idle priority" } else { "least weight" };

    let nested = node.pinned_spinner("jobs/spinner")?;
    if runs(&node, "load")? {
        wait_until("a quota", || Ok(nested.has_quota()? && nested.cores()? < 0.2))?;
        println!("FACT cpu: {priority}, quota");
    } else {
        println!("FACT cpu: {priority}");
    }

    node.agent()?.end(Signal::SIGTERM)?;
    let weight = kernel::read(kernel::file("batch", either("cpu.weight", "cpu.shares")))?;
    assert_eq!((&*weight, nested.has_quota()?), (either("100", "1024"), false));
    Ok(())
}

#[test]
fn a_flood_of_reads_is_throttled() -> Result<()> {
    let node = Node::guarded()?;
    let (agent, service) = (node.agent()?, node.disk_service(SLOW_DISK)?);
    agent.watch_for(3)?;

    let flood = node.after("batch/flood", Load::Repeat(Task::Seek(SLOW_DISK.into()), 64, 0))?;

    if !runs(&node, "disk")? {
        agent.watch_for(3)?;
        println!("FACT disk: not throttled");
        return agent.ensure_no_action();
    }
    let cap = || flood.get(either("io.max", "blkio.throttle.read_bps_device"));
    wait_until("a cap", || Ok(!cap()?.is_empty()))?;
    crate::disk::wait_until_well(&service)?;
    assert_eq!(agent.throttled()?, ["batch/flood"]);
    agent.end(Signal::SIGTERM)?;
    assert_eq!(cap()?, "");
    println!("FACT disk: throttled");
    Ok(())
}

#[test]
fn a_pool_is_taken_only_where_online_affinity_stays_as_it_is() -> Result<()> {
    let node = Node::new()?;
    let (service, job) = (node.after("service", Load::Spin(1, 0))?, node.idle("jobs/spinners")?);
    let all = pool::affinity(&job)?;
    let node = node.guard_with("", &format!("{}{BEYOND_IDLE}", pool::SENSITIVE), "")?;
    let cpus = std::thread::available_parallelism()?.get() as u32;
    pool::outweigh_services()?;
    job.run(Load::spinners(2 * cpus))?;

    service.run(pool::requests())?;

    let is_new_enough = KernelVersion::current()? >= KernelVersion::new(6, 2, 0);
    if is_new_enough && !kernel::is_legacy() && runs(&node, "load")? {
        wait_until("a pool", || Ok(pool::affinity(&job)? != all))?;
        println!("FACT pool: yes");
    } else {
        node.agent()?.watch_for(3)?;
        assert_eq!(pool::affinity(&job)?, all);
        println!("FACT pool: no");
    }
    node.agent()?.end(Signal::SIGTERM)?;
    assert_eq!([pool::affinity(&service)?, pool::affinity(&job)?], ["1".into(), all]);
    Ok(())
}

#[test]
fn an_upload_keeps_to_its_allowance() -> Result<()> {
    let node = Node::new()?;
    let link = Link::new(&node)?;
    let node = node.guard(network::FIXED)?;

    let job = node.after("batch/upload", Load::Repeat(Task::Upload(FAR), 2, 0))?;

    if runs(&node, "network")? {
        network::wait_until_limited(&link.far)?;
        println!("FACT network: limited");
    } else {
        node.agent()?.ensure_no_action()?;
        println!("FACT network: not limited");
    }
    assert!(job.is_running());
    Ok(())
}
