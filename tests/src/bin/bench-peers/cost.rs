//! What guarding costs while nothing goes wrong.

use std::collections::BTreeMap;
use std::io::Write;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use levee_tests::{
    Load, Node, RESERVE, Samples, Scorecard, Task, Workload, as_mib, kernel, mib, table,
};
use nix::sys::resource::{Resource, setrlimit};

use crate::guard::{self, BATCH, Guard};

const ROUNDS: usize = 3;
/// How long a guard is left to settle, and how long it is then timed. Each does its work every second.
const BRIEF: [Duration; 2] = [Duration::from_secs(1), Duration::from_secs(5)];
/// Levee on a calm node does not: it rests after three seconds, for ten or eleven at a time.
const LONG: [Duration; 2] = [Duration::from_secs(4), Duration::from_secs(22)];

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
    fn cpu_of(&self, pid: i32, awake: bool, [settling, window]: [Duration; 2]) -> Result<f64> {
        self.live(settling, awake)?;
        let (before, began) = (kernel::cpu_seconds(pid)?, Instant::now());
        self.live(window, awake)?;
        Ok((kernel::cpu_seconds(pid)? - before) / began.elapsed().as_secs_f64() * 60.0)
    }
}

#[derive(Default, serde::Serialize)]
struct Costs {
    asleep: Samples,
    awake: Samples,
    /// Awake, beside a job that takes and frees memory, so that Levee cannot rest.
    busy: Samples,
    resident_mib: Samples,
    scrape_ms: Samples,
}

impl Costs {
    fn add(&mut self, guard: Guard, crowd: &Crowd, job: &Workload) -> Result<()> {
        let running = guard.start(RESERVE)?;
        let cpu = |awake, times| crowd.cpu_of(running.pid, awake, times);
        let times = if guard == Guard::Levee { LONG } else { BRIEF };
        let (asleep, awake) = (cpu(false, times)?, cpu(true, times)?);
        job.run(Load::Repeat(Task::Fault(mib(4)), 1, 250))?;
        let busy = cpu(true, BRIEF)?;
        self.busy.add(busy);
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
        job.run(Load::Rest)?;
        let resident = as_mib(kernel::resident(running.pid)?);
        self.resident_mib.add(resident);
        println!(
            "  {guard}: {asleep:.2} s a minute asleep, {awake:.2} awake, {busy:.2} busy, {resident:.1} MiB"
        );
        Ok(())
    }
}

pub fn watching(card: &mut Scorecard) -> Result<()> {
    setrlimit(Resource::RLIMIT_NOFILE, 16384, 16384)?;
    let (node, mut crowd) = (Node::new()?.quiet(), Crowd::default());
    guard::create_slice()?;
    // As a service this program would wait behind the jobs that it wakes, which is contention.
    kernel::enter("", std::process::id())?;
    let (mut costs, job) = (BTreeMap::<_, Costs>::new(), node.idle(&format!("{BATCH}/busy"))?);
    for (count, guards) in [(200, &Guard::ALL[..4]), (2000, &[Guard::Levee])] {
        crowd.grow_to(&node, count)?;
        for guard in guards.repeat(ROUNDS) {
            costs.entry((count, guard)).or_default().add(guard, &crowd, &job)?;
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
            both(&it.busy),
            both(&it.resident_mib),
        ]
    };
    let header = ["Workloads", "Guard", "CPU s a minute, asleep", "Awake", "Busy", "Resident MiB"];
    println!("\nMedian / worst of {ROUNDS}\n\n{}", table(header, costs.iter().map(row).collect()));

    let [few, many, oomd] =
        [(200, Guard::Levee), (2000, Guard::Levee), (200, Guard::Oomd)].map(|it| &costs[&it]);
    let states = |it: &Costs| [&it.asleep, &it.awake, &it.busy].map(Samples::median);
    for (index, state) in ["asleep", "awake", "busy"].into_iter().enumerate() {
        let [few, many, oomd] = [few, many, oomd].map(|it| states(it)[index]);
        card.at_most(&format!("CPU for 200 {state}, against oomd's"), few / oomd, 0.25, "times");
        card.at_most(&format!("CPU for 2,000 {state}, against 200"), many / few, 10.0, "times");
    }
    card.note("A scrape of 200", few.scrape_ms.median(), "ms");
    card.at_most(
        "A scrape of 2,000, against that",
        many.scrape_ms.median() / few.scrape_ms.median(),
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
