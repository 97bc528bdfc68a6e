//! `cargo xtask demo`: Redis beside a runaway batch job, without Levee and then with it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow, ensure};
use levee_tests::{Load, Node, Samples, Workload, as_mib, levee, mib, run, table, wait_until};
use nix::sys::mman::{MlockAllFlags, mlockall};

const KEYS: u32 = 2000;
const REQUEST_GAP: Duration = Duration::from_millis(20);
const STRESS: &str = "stress-ng --quiet --no-oom-adjust --oomable";

struct Round {
    /// In milliseconds.
    latency: Samples,
    oom_kills: i64,
    overshoot: i64,
    survivors: Vec<(String, bool)>,
}

fn main() -> Result<()> {
    println!("Redis serves a client on a 2 GiB host with three batch jobs. One of them leaks.");
    println!("\nWithout Levee:");
    let without = round(&Node::new()?.quiet())?;
    println!("\nWith `levee run --offline batch --memory-reserve 300MiB`:");
    let node = Node::new()?.quiet().guard("")?;
    let with = round(&node)?;

    let row =
        |name: &str, cell: &dyn Fn(&Round) -> String| [name.into(), cell(&without), cell(&with)];
    let mut rows = vec![
        row("Client's p99 latency", &|it| format!("{:.1} ms", it.latency.quantile(0.99))),
        row("Client's worst latency", &|it| format!("{:.1} ms", it.latency.worst())),
        row("Kernel OOM kills", &|it| it.oom_kills.to_string()),
        row("Memory past the reserve", &|it| format!("{:.1} MiB", as_mib(it.overshoot.max(0)))),
    ];
    for (index, (name, _)) in with.survivors.iter().enumerate() {
        rows.push(row(name, &|it| {
            if it.survivors[index].1 { "survived" } else { "killed" }.into()
        }));
    }
    println!("\n{}", table(["", "Without Levee", "With Levee"], rows));
    node.agent()?.settle()?;
    println!("\nWhat Levee did, from `levee audit`:\n\n{}", levee("audit")?);
    ensure!(without.overshoot > 0, "the leaking job ended before it reached the reserve");
    ensure!(with.oom_kills == 0, "Levee did not prevent a kernel OOM kill");
    Ok(())
}

fn round(node: &Node) -> Result<Round> {
    println!("  starting Redis and two steady jobs");
    let redis = node.after(
        "redis",
        Load::exec("redis-server --logfile /dev/null --dir /tmp --enable-debug-command local"),
    )?;
    wait_until("Redis", || Ok(run("redis-cli ping").is_ok()))?;
    run(&format!("redis-cli debug populate {KEYS} key 100000"))?;
    let steady = |name: &str, size: i64| {
        let command = format!("{STRESS} --vm 1 --vm-bytes {size}m --vm-populate --vm-hang 0");
        let job = node.after(name, Load::exec(&command))?;
        let is_idle = || {
            let before = job.figure("cpu.stat", "usage_usec ")?;
            sleep(Duration::from_millis(300));
            Ok(job.peak()? >= mib(size) && job.figure("cpu.stat", "usage_usec ")? - before < 9000)
        };
        wait_until("a job to settle", is_idle).map(|()| job)
    };
    let (report, index) = (steady("batch/report", 100)?, steady("batch/index", 50)?);
    let (client, leak) = (node.after("client", Load::exec("redis-cli"))?, node.idle("batch/leak")?);
    client.ask("ping")?;
    // Only Redis and its client may stall, and not the clock that times them.
    mlockall(MlockAllFlags::MCL_CURRENT)?;

    println!("  letting the leaking job loose");
    let (done, headroom) = (AtomicBool::new(false), node.headroom()?);
    let latency = thread::scope(|scope| {
        let done = &done;
        let requests = scope.spawn(move || send_requests(&client, done));
        let ended = leak
            .run(Load::exec(&format!("{STRESS} --bigheap 1 --bigheap-growth 4194304")))
            .and_then(|_| leak.wait_until_exited());
        sleep(Duration::from_secs(2));
        done.store(true, Relaxed);
        ended.and(requests.join().map_err(|_| anyhow!("the client panicked"))?)
    })?;

    let survived = |it: &Workload| {
        let whole = it.is_running() && it.figure("memory.events", "oom_kill ")? == 0;
        Ok((it.name.clone(), whole))
    };
    Ok(Round {
        latency,
        oom_kills: node.kernel_oom_kills()?,
        overshoot: leak.peak()? - headroom,
        survivors: [&redis, &report, &index, &leak]
            .map(survived)
            .into_iter()
            .collect::<Result<_>>()?,
    })
}

/// Each request is timed from when it was due, so a stall counts against all that it delays.
fn send_requests(client: &Workload, done: &AtomicBool) -> Result<Samples> {
    let (mut latency, began) = (Samples::default(), Instant::now());
    for number in 0.. {
        let due = began + REQUEST_GAP * number;
        if done.load(Relaxed) && due > Instant::now() {
            break;
        }
        sleep(due.saturating_duration_since(Instant::now()));
        let reply = client.ask(&format!("getrange key:{} 0 4", number % KEYS))?;
        ensure!(reply == "value", "Redis answered {reply:?}");
        latency.add(due.elapsed().as_secs_f64() * 1e3);
    }
    Ok(latency)
}
