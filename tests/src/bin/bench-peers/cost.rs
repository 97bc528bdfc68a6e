//! What guarding costs while nothing goes wrong.

use std::collections::BTreeMap;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use levee_tests::{
    Crowd, Load, Node, RESERVE, Samples, Scorecard, Task, Workload, as_mib, kernel, mib, table,
};

use crate::guard::{self, BATCH, Guard, Running};

const ROUNDS: usize = 3;
const SETTLING: Duration = Duration::from_secs(4);
/// How long the guards are timed, and how often Levee's metrics are scraped meanwhile.
const WINDOW: Duration = Duration::from_secs(30);
const SCRAPE_EVERY: Duration = Duration::from_secs(15);

#[derive(Default, serde::Serialize)]
struct Costs {
    /// CPU seconds a minute, the probes' included, while no job runs.
    idle: Samples,
    /// The same while each job runs twice a second, and one takes and frees memory.
    busy: Samples,
    /// The probes' part of `busy`.
    probes: Samples,
    resident_mib: Samples,
    maps_mib: Samples,
    scrape_ms: Samples,
}

/// Guards that run side by side, so that all are timed for the same seconds of the same load.
struct Trial<'a> {
    crowd: &'a Crowd,
    guards: Vec<(Running, &'a mut Costs)>,
}

impl Trial<'_> {
    fn run(&mut self, churner: &Workload) -> Result<()> {
        for is_busy in [false, true] {
            if is_busy {
                churner.run(Load::Repeat(Task::Fault(mib(4)), 1, 250))?;
            }
            self.live(SETTLING, is_busy)?;
            self.time(is_busy)?;
        }
        churner.run(Load::Rest)?;
        for (guard, costs) in &mut self.guards {
            costs.resident_mib.add(as_mib(kernel::resident(guard.pid)?));
            costs.maps_mib.add(as_mib(kernel::map_bytes(guard.pid)?));
        }
        Ok(())
    }

    fn time(&mut self, is_busy: bool) -> Result<()> {
        let (probes_before, began) = (self.each(probe_seconds)?, Instant::now());
        let before = self.each(|guard| kernel::cpu_seconds(guard.pid))?;
        while began.elapsed() < WINDOW {
            self.live(SCRAPE_EVERY / 2, is_busy)?;
            self.scrape()?;
            self.live(SCRAPE_EVERY / 2, is_busy)?;
        }
        let after = self.each(|guard| kernel::cpu_seconds(guard.pid))?;
        let (minutes, probes_after) =
            (began.elapsed().as_secs_f64() / 60.0, self.each(probe_seconds)?);
        for (index, (_, costs)) in self.guards.iter_mut().enumerate() {
            let probes = (probes_after[index] - probes_before[index]) / minutes;
            let all = (after[index] - before[index]) / minutes + probes;
            if is_busy {
                costs.busy.add(all);
                costs.probes.add(probes);
            } else {
                costs.idle.add(all);
            }
        }
        Ok(())
    }

    fn each(&self, figure: impl Fn(&Running) -> Result<f64>) -> Result<Vec<f64>> {
        self.guards.iter().map(|(guard, _)| figure(guard)).collect()
    }

    fn scrape(&mut self) -> Result<()> {
        for (guard, costs) in &mut self.guards {
            let Some(agent) = &guard.agent else { continue };
            let began = Instant::now();
            agent.get("/metrics")?;
            costs.scrape_ms.add(began.elapsed().as_secs_f64() * 1e3);
        }
        Ok(())
    }

    fn live(&self, time: Duration, is_busy: bool) -> Result<()> {
        let began = Instant::now();
        while began.elapsed() < time {
            if is_busy {
                self.crowd.wake()?;
            }
            sleep(Duration::from_millis(500));
        }
        Ok(())
    }
}

fn probe_seconds(guard: &Running) -> Result<f64> {
    let Some(agent) = &guard.agent else { return Ok(0.0) };
    Ok(levee_tests::probe_seconds(&agent.status()?))
}

pub fn watching(card: &mut Scorecard) -> Result<()> {
    let (node, mut crowd) = (Node::new()?.quiet(), Crowd::default());
    guard::create_slice()?;
    // As a service this program would wait behind the jobs that it wakes, which is contention.
    kernel::enter("", std::process::id())?;
    let (mut costs, churner) = (BTreeMap::new(), node.idle(&format!("{BATCH}/busy"))?);
    for (count, guards, rounds) in [(200, &Guard::ALL[..4], ROUNDS), (2000, &[Guard::Levee], 1)] {
        println!("Starting {count} workloads");
        crowd.grow_to(&node, BATCH, count)?;
        let mut all = Vec::from_iter(guards.iter().map(|_| Costs::default()));
        for _ in 0..rounds {
            let running: Vec<_> =
                guards.iter().map(|it| it.start(RESERVE)).collect::<Result<_>>()?;
            Trial { crowd: &crowd, guards: running.into_iter().zip(&mut all).collect() }
                .run(&churner)?;
        }
        costs.extend(guards.iter().map(|guard| (count, *guard)).zip(all));
    }
    drop(crowd);

    let both = |it: &Samples| format!("{:.2} / {:.2}", it.median(), it.worst());
    let row = |((count, guard), it): (&(usize, Guard), &Costs)| {
        let figures = [&it.idle, &it.busy, &it.probes, &it.resident_mib, &it.maps_mib].map(both);
        Vec::from_iter([count.to_string(), guard.to_string()].into_iter().chain(figures))
    };
    let header = [
        "Workloads",
        "Guard",
        "CPU s a minute, idle",
        "Busy",
        "Of that, probes",
        "Resident MiB",
        "Maps, MiB",
    ];
    println!("\nMedian / worst\n\n{}", table(header, costs.iter().map(row).collect()));

    let [few, many, oomd] =
        [(200, Guard::Levee), (2000, Guard::Levee), (200, Guard::Oomd)].map(|it| &costs[&it]);
    let states = |it: &Costs| [&it.idle, &it.busy].map(Samples::median);
    for (index, state) in ["idle", "busy"].into_iter().enumerate() {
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
    card.at_most("Resident memory with 200", few.resident_mib.worst(), 10.0, "MiB");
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
