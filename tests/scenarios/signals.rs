//! Each probe's counters against the kernel's own, under a known load.

use std::fs;

use anyhow::{Context, Result};
use levee_tests::{Load, Node, Workload, kernel, mib, run};

/// Levee's figure must lie within `tolerance` of the kernel's, which must be at least `least`, so
/// that two zeroes never agree.
#[track_caller]
fn assert_close(what: &str, levee: f64, kernel: f64, least: f64, tolerance: f64) {
    println!("{what}: Levee {levee}, the kernel {kernel}");
    assert!(kernel >= least, "{what}: the load produced too little to compare");
    assert!((levee / kernel - 1.0).abs() <= tolerance, "{what} is off by more than {tolerance}");
}

pub fn metric(node: &Node, name: &str, workload: &Workload, label: &[&str]) -> Result<f64> {
    let labels = [&[workload.name.as_str()], label].concat();
    node.agent()?.metric(&format!("levee_workload_{name}_total"), &labels)
}

/// Online workloads are counted once the agent has seen them.
pub fn known(node: &Node, path: &str) -> Result<Workload> {
    node.cgroup(path)?;
    node.agent()?.settle()?;
    node.idle(path)
}

pub fn growth(node: &Node) -> Result<()> {
    let job = node.after("batch/grower", Load::resident(mib(200)))?;
    node.agent()?.settle()?;
    let kernel = job.usage()? as f64;
    assert_close("bytes charged", metric(node, "charged_bytes", &job, &[])?, kernel, 2e8, 0.05);
    Ok(())
}

/// One thread that the kernel puts to sleep for growing past its `memory.high`.
pub fn thrash(node: &Node) -> Result<(Workload, f64)> {
    let service = known(node, "thrasher")?;
    // On one CPU, since PSI takes a weighted mean over those that the cgroup has run on.
    service.run(Load::Spin(1, 0))?;
    // Reading ends the period of that mean. It fails where PSI is off.
    let _ = service.figure("memory.pressure", "total=");
    service.forbid_swap();
    service.set("memory.high", service.usage()? + mib(30))?;
    service.run(Load::resident(mib(32)))?;
    node.agent()?.settle()?;
    let stalled = metric(node, "stalled_seconds", &service, &[])?;
    Ok((service, stalled))
}

pub fn stall(node: &Node) -> Result<()> {
    let (service, stalled) = thrash(node)?;
    let kernel = service.figure("memory.pressure", "total=")? as f64 / 1e6;
    assert_close("seconds stalled", stalled, kernel, 0.1, 0.1);
    Ok(())
}

/// Seconds run and seconds waited.
fn schedstat(workload: &Workload) -> Result<[f64; 2]> {
    let text = fs::read_to_string(format!("/proc/{}/schedstat", workload.pid()))?;
    let field = |index| {
        Ok::<_, anyhow::Error>(
            text.split(' ').nth(index).context("too short")?.parse::<f64>()? / 1e9,
        )
    };
    Ok([field(0)?, field(1)?])
}

/// A service shares one CPU first with another service, then with a batch job.
pub fn load(node: &Node, with_causes: bool) -> Result<()> {
    let (service, peer, job) =
        (known(node, "service")?, node.idle("peer")?, node.idle("batch/spinner")?);
    for rival in [&peer, &job] {
        rival.start(Load::Spin(1, 2000))?;
        service.run(Load::Spin(1, 2000))?;
        rival.outcome()?;
    }
    node.agent()?.settle()?;

    let ([_, waited], [job_ran, _]) = (schedstat(&service)?, schedstat(&job)?);
    assert_close(
        "seconds waited",
        metric(node, "waited_seconds", &service, &[])?,
        waited,
        1.0,
        0.15,
    );
    if with_causes {
        let behind = metric(node, "waited_behind_offline_seconds", &service, &[])?;
        assert_close("seconds behind offline work", behind, job_ran, 0.5, 0.2);
        // Kernel threads and the agent wait behind it too, for a little.
        assert_close(
            "seconds of wait caused",
            metric(node, "wait_caused_seconds", &job, &[])?,
            job_ran,
            0.5,
            0.35,
        );
    }
    Ok(())
}

pub fn disk(node: &Node, with_latency: bool) -> Result<()> {
    let writer = node.after("batch/writer", Load::Write("/scratch/data".into(), mib(64)))?;
    // Kernel threads do the writing, long after the writer's calls have returned.
    run("busybox sync")?;
    let reader = node.idle("batch/reader")?;
    let device = kernel::read("/sys/block/vda/dev")?;
    if kernel::is_legacy() {
        // Linux 6.1 counts only where there is a limit.
        reader.set("blkio.throttle.read_bps_device", format!("{device} {}", mib(1 << 20)))?;
    }
    let began = std::time::Instant::now();
    reader.run(Load::ReadDirect("/scratch/data".into(), 1000))?;
    let elapsed = began.elapsed().as_secs_f64();
    node.agent()?.settle()?;

    for (name, workload, direction, key, least) in [
        ("disk_bytes", &writer, "write", "wbytes=", 6e7),
        ("disk_bytes", &reader, "read", "rbytes=", 6e7),
        ("disk_operations", &reader, "read", "rios=", 1e3),
    ] {
        // Cgroup v1 does not say whose pages are being written back.
        if direction == "read" || !kernel::is_legacy() {
            let counted = metric(node, name, workload, &[direction, &device])?;
            assert_close(key, counted, workload.figure_of_disk("vda", key)? as f64, least, 0.02);
        }
    }
    if with_latency {
        let latency = metric(node, "disk_latency_seconds", &reader, &["read"])?;
        assert!(
            (elapsed / 20.0..elapsed).contains(&latency),
            "{latency} s of latency in {elapsed} s"
        );
    }
    Ok(())
}

pub fn oom(node: &Node) -> Result<()> {
    let job = node.idle("batch/limited")?;
    job.limit_memory(mib(32))?;
    for _ in 0..3 {
        node.start("batch/limited", Load::growing())?.wait_until_exited()?;
    }
    node.agent()?.settle()?;
    let kernel = job.oom_kills()? as f64;
    assert_close("OOM kills", metric(node, "oom_kills", &job, &[])?, kernel, 3.0, 0.0);
    Ok(())
}

/// An agent in which only `probe` runs, by `mechanism`.
fn only(probe: &str, mechanism: &str) -> Result<Node> {
    let choice = if mechanism == "kprobe" { "kprobe" } else { "auto" };
    let setting =
        |name| format!("probes.{name} = '{}'\n", if name == probe { choice } else { "off" });
    let probes = ["memory", "stall", "load", "disk", "oom", "network"].map(setting).concat();
    // At idle priority a batch job would cause no wait to measure.
    let node = Node::new()?.guard(&format!("cpu.mode = 'off'\n{probes}"))?;
    assert_eq!(node.agent()?.metric("levee_probe_up", &[probe, mechanism])?, 1.0);
    assert_eq!(node.agent()?.metric("levee_probe_up", &[])?, 1.0);
    Ok(node)
}

#[test]
fn growth_matches_memory_current() -> Result<()> {
    growth(&only("memory", "fentry")?)
}

#[test]
fn stalls_match_memory_pressure() -> Result<()> {
    stall(&only("stall", "fentry")?)
}

#[test]
fn waits_match_schedstat() -> Result<()> {
    load(&only("load", "tracepoint")?, true)
}

#[test]
fn disk_io_matches_io_stat() -> Result<()> {
    disk(&only("disk", "tracepoint")?, true)
}

#[test]
fn oom_kills_match_memory_events() -> Result<()> {
    oom(&only("oom", "fentry")?)
}

#[test]
fn kprobes_stand_in_for_fentry() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?;
    let node = node.guard("probes = { memory = 'kprobe', stall = 'kprobe', oom = 'kprobe' }")?;
    assert_eq!(node.agent()?.metric("levee_probe_up", &["kprobe"])?, 3.0);
    growth(&node)?;
    stall(&node)?;
    crate::line::ends_at_the_reserve(&node, &node.idle("batch/offender")?, Load::growing())?;
    oom(&node)?;
    assert!(node.agent()?.metric("levee_holds_total", &[])? >= 1.0);
    Ok(())
}

#[test]
fn cgroup_files_stand_in_for_probes() -> Result<()> {
    let node = only("memory", "fentry")?;
    stall(&node)?;
    load(&node, false)?;
    disk(&node, false)?;
    oom(&node)?;
    // What files cannot tell is absent, not zero.
    for unknown in ["wait_caused_seconds", "disk_latency_seconds"] {
        assert_eq!(
            node.agent()?.try_metric(&format!("levee_workload_{unknown}_total"), &[])?,
            None
        );
    }
    Ok(())
}

#[test]
fn cache_that_a_quiet_workload_locks_counts_within_a_few_ticks() -> Result<()> {
    let node = Node::guarded()?;
    let (agent, job) =
        (node.agent()?, node.after("batch/job", Load::Map(node.sparse_file(mib(64))?))?);
    let size = || {
        agent
            .watch_for(3)
            .and_then(|()| agent.metric("levee_workload_memory_bytes", &["batch/job"]))
    };
    assert!(size()? < mib(8) as f64);

    job.run(Load::Lock)?;

    assert!(size()? > mib(56) as f64);
    Ok(())
}
