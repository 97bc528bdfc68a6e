//! A service's p99 beside batch work that wants every CPU, and what each setting of `cpu.tail` costs that work.

use std::fmt::{self, Display};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_tests::{Load, Node, Samples, Scorecard, Task, Workload, kernel, table, wait_until};

const ROUNDS: usize = 5;
const WARM_UP: Duration = Duration::from_secs(3);
/// The host stalls a guest for tens of milliseconds now and then, which would decide the p99 of a
/// whole run. So a run's percentile is the median of those of several windows.
const WINDOWS: usize = 5;
const WINDOW: Duration = Duration::from_millis(1500);
/// With the cost of waking, the service uses 0.6 cores. At Poisson times its own queue would be most
/// of its p99, and would hide a delay of a few milliseconds.
const REQUESTS: Load = Load::EvenRequests(Task::Burn(2900), 200);
const SYSTEM_CALLS: &str =
    "stress-ng --cpu 2 --mmap 1 --mmap-bytes 32M --fork 1 --dentry 1 --temp-path /scratch -q";

#[derive(Clone, Copy, Debug, PartialEq)]
enum Batch {
    None,
    Spinners,
    SystemCalls,
    /// Spinners in the cgroups of a Burstable pod, beside a Guaranteed service, with the kubelet's weights.
    BurstablePod,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Guard {
    CpuIdle,
    Levee,
    /// Levee with this `cpu.tail`.
    Tail(&'static str),
}

#[derive(Clone, Copy)]
struct Arm(Batch, Guard);

const ARMS: [Arm; 9] = [
    Arm(Batch::None, Guard::CpuIdle),
    Arm(Batch::Spinners, Guard::CpuIdle),
    Arm(Batch::Spinners, Guard::Levee),
    Arm(Batch::BurstablePod, Guard::CpuIdle),
    Arm(Batch::BurstablePod, Guard::Levee),
    Arm(Batch::SystemCalls, Guard::CpuIdle),
    Arm(Batch::SystemCalls, Guard::Levee),
    Arm(Batch::SystemCalls, Guard::Tail("8ms")),
    Arm(Batch::SystemCalls, Guard::Tail("250us")),
];

impl Display for Arm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self(Batch::None, _) => f.write_str("Alone"),
            Self(batch, Guard::CpuIdle) => write!(f, "{batch:?}, cpu.idle"),
            Self(batch, Guard::Levee) => write!(f, "{batch:?}, Levee"),
            Self(batch, Guard::Tail(tail)) => write!(f, "{batch:?}, Levee with a tail of {tail}"),
        }
    }
}

#[derive(Clone, Copy, Debug)]
struct Figures {
    p90_ms: f64,
    p99_ms: f64,
    service_cores: f64,
    batch_cores: f64,
}

impl Arm {
    /// Returns the node, with the idle service and the running job.
    fn set_up(self) -> Result<(Node, Workload, Workload)> {
        let (Self(batch, guard), mut node) = (self, Node::new()?.quiet());
        let (service, job) = match batch {
            Batch::BurstablePod => ("kubepods/service", "kubepods/burstable/job"),
            _ => ("service", "batch/job"),
        };
        let (service, job) = (node.idle(service)?, node.idle(job)?);
        let idle = if batch == Batch::BurstablePod { &job.name } else { "batch" };
        if batch == Batch::BurstablePod {
            // Each pod has asked for one CPU.
            for path in [&service.name, "kubepods/burstable", &job.name] {
                kernel::write(kernel::file(path, "cpu.weight"), 39)?;
            }
        }
        let offline =
            "host.offline = [{ children_of = 'batch' }, { cgroup = 'kubepods/burstable/*' }]";
        match guard {
            Guard::CpuIdle => kernel::write(kernel::file(idle, "cpu.idle"), 1)?,
            Guard::Levee => node = node.guard_with("", offline, "")?,
            Guard::Tail(tail) => {
                node = node.guard_with("", &format!("cpu.tail = '{tail}'\n{offline}"), "")?
            }
        }
        job.run(match batch {
            Batch::None => Load::Free,
            Batch::Spinners | Batch::BurstablePod => Load::spinners(4),
            Batch::SystemCalls => Load::exec(SYSTEM_CALLS),
        })?;
        Ok((node, service, job))
    }

    fn measure(self) -> Result<Figures> {
        let (_node, service, job) = self.set_up()?;
        service.run(REQUESTS)?;
        sleep(WARM_UP);
        let used = || {
            Ok::<_, anyhow::Error>([
                service.figure("cpu.stat", "usage_usec ")?,
                job.figure("cpu.stat", "usage_usec ")?,
            ])
        };
        let (before, began) = (used()?, Instant::now());
        let (mut p90, mut p99) = (Samples::default(), Samples::default());
        for _ in 0..WINDOWS {
            service.run(Load::Forget)?;
            sleep(WINDOW);
            p90.add(service.run(Load::Latency(0.9))? as f64 / 1e3);
            p99.add(service.run(Load::Latency(0.99))? as f64 / 1e3);
        }
        let (after, elapsed) = (used()?, began.elapsed().as_micros() as f64);
        let [service_cores, batch_cores] =
            [0, 1].map(|index| (after[index] - before[index]) as f64 / elapsed);
        Ok(Figures { p90_ms: p90.median(), p99_ms: p99.median(), service_cores, batch_cores })
    }
}

pub fn run(card: &mut Scorecard) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        let measure = |arm: &Arm| arm.measure().inspect(|figures| println!("{arm}: {figures:.2?}"));
        rounds.push(ARMS.iter().map(measure).collect::<Result<Vec<_>>>()?);
    }
    let mut rows = Vec::new();
    for (index, arm) in ARMS.iter().enumerate() {
        // Each figure is compared with the run alone of its own round.
        let mean = |figure: fn(Figures, Figures) -> f64| {
            Samples::from_iter(rounds.iter().map(|round| figure(round[index], round[0])))
                .mean_within()
        };
        let (p90, _) = mean(|own, _| own.p90_ms);
        let (p99, _) = mean(|own, _| own.p99_ms);
        let (ratio, within) = mean(|own, alone| own.p99_ms / alone.p99_ms);
        let (used, _) = mean(|own, _| 50.0 * (own.service_cores + own.batch_cores));
        let (kept, _) = mean(|own, alone| 100.0 * own.batch_cores / (2.0 - alone.service_cores));
        rows.push([
            arm.to_string(),
            format!("{p90:.1}"),
            format!("{p99:.1}"),
            format!("{ratio:.2} ± {within:.2}"),
            format!("{used:.0}"),
            format!("{kept:.0}"),
        ]);
        if arm.1 == Guard::Levee {
            card.at_most(
                &format!("{arm}: p99 against alone (± {within:.2})"),
                ratio,
                1.05,
                "times",
            );
            card.at_least(&format!("{arm}: CPU in use"), used, 80.0, "%");
            card.at_least(&format!("{arm}: spare CPU kept"), kept, 70.0, "%");
        }
    }
    let header = [
        &format!("Mean of {ROUNDS}"),
        "Service p90, ms",
        "p99, ms",
        "Against alone",
        "CPU in use, %",
        "Spare CPU kept, %",
    ];
    println!("\n{}", table(header, rows));
    let reactions = (0..2 * ROUNDS).map(|_| reaction_ms()).collect::<Result<Samples>>()?;
    card.at_most(
        "From a service's first request to a pool, median",
        reactions.median(),
        100.0,
        "ms",
    );
    card.note("From a service's first request to a pool, worst", reactions.worst(), "ms");
    Ok(())
}

/// Times the pool from the start of a service that is harmed at once. That includes the long waits
/// that it takes to tell harm from chance.
fn reaction_ms() -> Result<f64> {
    let (node, service, job) = Arm(Batch::BurstablePod, Guard::Tail("1ms")).set_up()?;
    node.agent()?.watch_for(2)?;
    wait_until("the cpuset controller", || Ok(job.get("cpuset.cpus").is_ok()))?;
    let began = Instant::now();
    for _ in 0..4 {
        service.run(Load::Requests(Task::Burn(500), 200))?;
    }
    while job.get("cpuset.cpus")?.is_empty() && began.elapsed() < WARM_UP {
        sleep(Duration::from_millis(5));
    }
    Ok(began.elapsed().as_secs_f64() * 1e3)
}
