//! What guarding costs while nothing goes wrong.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use levee_tests::{
    Agent, Load, Node, RESERVE, Samples, Scorecard, Task, Workload, as_mib, kernel, mib, table,
};
use nix::sys::resource::{Resource, setrlimit};

use crate::guard::{self, BATCH, Guard};

const ROUNDS: usize = 3;
const WARM_UP: Duration = Duration::from_secs(3);
const WINDOW: Duration = Duration::from_secs(5);
const PAIRS: usize = 20;

/// Jobs of one small process each, which sleeps until it is written to.
#[derive(Default)]
struct Crowd(Vec<Child>);

impl Crowd {
    fn grow_to(&mut self, node: &Node, count: usize) -> Result<()> {
        println!("Starting {count} workloads");
        while self.0.len() < count {
            let name = format!("{BATCH}/job-{}", self.0.len());
            node.cgroup(&name)?;
            let mut cat = Command::new("busybox");
            self.0.push(cat.arg("cat").stdin(Stdio::piped()).stdout(Stdio::null()).spawn()?);
            kernel::enter(&name, self.0[self.0.len() - 1].id())?;
        }
        Ok(())
    }

    /// Lets time pass, in which each job runs twice a second if they are `awake`.
    fn live(&self, time: Duration, awake: bool) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < time {
            for mut input in self.0.iter().filter(|_| awake).filter_map(|it| it.stdin.as_ref()) {
                input.write_all(b".")?;
            }
            sleep(Duration::from_millis(500));
        }
        Ok(())
    }

    /// A process's CPU, in seconds a minute.
    fn cpu_of(&self, pid: i32, awake: bool) -> Result<f64> {
        self.live(WARM_UP, awake)?;
        let (before, began) = (kernel::cpu_seconds(pid)?, Instant::now());
        self.live(WINDOW, awake)?;
        Ok((kernel::cpu_seconds(pid)? - before) / began.elapsed().as_secs_f64() * 60.0)
    }
}

#[derive(Default, serde::Serialize)]
struct Costs {
    asleep: Samples,
    awake: Samples,
    resident_mib: Samples,
    scrape_ms: Samples,
}

impl Costs {
    fn add(&mut self, guard: Guard, crowd: &Crowd) -> Result<()> {
        let running = guard.start(RESERVE)?;
        let (asleep, awake) = (crowd.cpu_of(running.pid, false)?, crowd.cpu_of(running.pid, true)?);
        self.asleep.add(asleep);
        self.awake.add(awake);
        if let Some(agent) = &running.agent {
            for _ in 0..3 {
                // The page is made once for each tick.
                sleep(Duration::from_millis(1300));
                let began = Instant::now();
                agent.get("/metrics")?;
                self.scrape_ms.add(began.elapsed().as_secs_f64() * 1e3);
            }
        }
        let resident = as_mib(kernel::resident(running.pid)?);
        self.resident_mib.add(resident);
        println!("  {guard}: {asleep:.2} s a minute asleep, {awake:.2} awake, {resident:.1} MiB");
        Ok(())
    }
}

pub fn watching(card: &mut Scorecard) -> Result<()> {
    setrlimit(Resource::RLIMIT_NOFILE, 16384, 16384)?;
    let (node, mut crowd) = (Node::new()?.quiet(), Crowd::default());
    guard::create_slice()?;
    let mut costs = BTreeMap::<_, Costs>::new();
    for (count, guards) in [(200, &Guard::ALL[..4]), (2000, &[Guard::Levee])] {
        crowd.grow_to(&node, count)?;
        for guard in guards.repeat(ROUNDS) {
            costs.entry((count, guard)).or_default().add(guard, &crowd)?;
        }
    }
    drop(crowd);

    let both = |it: &Samples| format!("{:.2} / {:.2}", it.median(), it.worst());
    let row = |((count, guard), it): (&(usize, Guard), &Costs)| {
        [
            count.to_string(),
            guard.to_string(),
            both(&it.asleep),
            both(&it.awake),
            both(&it.resident_mib),
        ]
    };
    let header =
        ["Workloads", "Guard", "CPU s a minute, asleep", "The same, awake", "Resident MiB"];
    println!("\nMedian / worst of {ROUNDS}\n\n{}", table(header, costs.iter().map(row).collect()));

    let [few, many, oomd] =
        [(200, Guard::Levee), (2000, Guard::Levee), (200, Guard::Oomd)].map(|it| &costs[&it]);
    let ratio = |a: &Samples, b: &Samples| a.median() / b.median();
    card.at_most(
        "CPU for 200 asleep, against oomd's",
        ratio(&few.asleep, &oomd.asleep),
        0.25,
        "times",
    );
    card.at_most(
        "CPU for 200 awake, against oomd's",
        ratio(&few.awake, &oomd.awake),
        0.25,
        "times",
    );
    card.at_most(
        "CPU for 2,000 asleep, against 200",
        ratio(&many.asleep, &few.asleep),
        10.0,
        "times",
    );
    card.at_most("CPU for 2,000 awake, against 200", ratio(&many.awake, &few.awake), 10.0, "times");
    card.note("A scrape of 200", few.scrape_ms.median(), "ms");
    card.at_most(
        "A scrape of 2,000, against that",
        ratio(&many.scrape_ms, &few.scrape_ms),
        10.0,
        "times",
    );
    card.at_most("Resident memory with 200", few.resident_mib.worst(), 16.0, "MiB");
    card.detail("results", Vec::from_iter(&costs));
    Ok(())
}

pub fn maps(card: &mut Scorecard) -> Result<()> {
    let node = Node::new()?.quiet().guard("")?;
    ensure!(kernel::read("/sys/devices/system/cpu/possible")? == "0-254", "too few CPUs");
    let what = "Kernel memory in maps, with 255 CPUs";
    card.at_most(what, as_mib(kernel::map_bytes(node.agent()?.pid())?), 8.0, "MiB");
    Ok(())
}

pub fn near_the_line(card: &mut Scorecard) -> Result<()> {
    let node = Node::new()?.quiet();
    let job = node.idle("batch/job")?;
    let start = || Agent::start(&mut node.command("", "", "--offline batch")?);

    println!("A loop of page faults, with the agent and without, {PAIRS} times");
    job.run(Load::Repeat(Task::Fault(mib(8)), 1, 0))?;
    let (mut slowdown, mut in_probe) = (Samples::default(), Samples::default());
    for _ in 0..PAIRS {
        let before = round_time(&job)?;
        let agent = start()?;
        let guarded = round_time(&job)?;
        let spent = || {
            agent.settle()?;
            anyhow::Ok((
                agent.metric("levee_probe_run_seconds_total", &["memory"])?,
                Instant::now(),
            ))
        };
        let ((first, began), (last, ended)) = (spent()?, spent()?);
        in_probe.add((last - first) / (ended - began).as_secs_f64() * 100.0);
        drop(agent);
        slowdown.add((2.0 * guarded / (before + round_time(&job)?) - 1.0) * 100.0);
    }
    let (mean, within) = slowdown.mean_within();
    card.at_most("Slow-down of a page-fault loop", mean, 2.0, "%");
    card.note("  95% confidence: plus or minus", within, "%");
    card.note("  its time in the probe, by the agent's count", in_probe.median(), "%");

    println!("The same loop 20 MiB from the line");
    job.run(Load::Rest)?;
    let agent = start()?;
    let _service = node.after("service", Load::GrowUntilAvailable(RESERVE + mib(20)))?;
    job.run(Load::Repeat(Task::Fault(mib(8)), 1, 0))?;
    let share = |_| Ok(Crowd::default().cpu_of(agent.pid(), false)? / 60.0 * 100.0);
    let shares: Samples = (0..ROUNDS).map(share).collect::<Result<_>>()?;
    card.at_most("Agent's CPU while work churns at the line", shares.median(), 3.0, "% of a core");
    card.note("  worst", shares.worst(), "% of a core");
    card.note("  churned", 8.0 / round_time(&job)? * 1e6, "MiB/s");
    agent.ensure_no_action().context("the churn was disturbed")
}

/// In microseconds. The host only ever adds time, so the quicker rounds are the steadier measure.
fn round_time(job: &Workload) -> Result<f64> {
    job.run(Load::Forget)?;
    sleep(Duration::from_secs(1));
    Ok(job.run(Load::Latency(0.05))? as f64)
}
