//! One node on which every guard meets the same runaways.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::io::{Read, Seek, Write};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_tests::{Load, Node, Pages, Task, Workload, as_mib, kernel, mib, wait_until};
use serde::Serialize;

use crate::guard::{self, BATCH};

const BYSTANDERS: usize = 5;
/// The files that the service keeps reading.
const HOT: i64 = mib(16);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Runaway {
    /// In MiB a second.
    Paced(i64),
    Small,
    Huge,
    Populated,
    PerCpu,
}

impl Runaway {
    pub const AT_FULL_SPEED: [Self; 4] = [Self::Small, Self::Huge, Self::Populated, Self::PerCpu];

    fn loads(self) -> Vec<Load> {
        match self {
            Self::Paced(rate) => vec![Load::Pace(mib(rate))],
            Self::Small => vec![Load::growing()],
            Self::Huge => vec![Load::Grow(mib(4096), Pages::Huge)],
            Self::Populated => vec![Load::Grow(mib(4096), Pages::Populated)],
            Self::PerCpu => vec![Load::growing(); 2],
        }
    }
}

impl Display for Runaway {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Paced(rate) => write!(f, "paced at {rate} MiB/s"),
            Self::Small => f.write_str("4 KiB pages"),
            Self::Huge => f.write_str("huge pages"),
            Self::Populated => f.write_str("MAP_POPULATE"),
            Self::PerCpu => f.write_str("one per CPU"),
        }
    }
}

#[derive(Clone, Copy, Serialize)]
pub struct Run {
    pub overshoot_mib: f64,
    /// Over the first half of the headroom, before any guard or reclaim slows it.
    pub mib_per_second: f64,
    /// All that the service spent in memory stalls.
    pub stall_ms: f64,
    pub kernel_kills: i64,
    pub bystanders_lost: usize,
}

pub struct Arena {
    service: Workload,
    ballast: Workload,
    bystanders: Vec<Workload>,
    random: fastrand::Rng,
    runs: u32,
    node: Node,
}

impl Arena {
    pub fn new() -> Result<Self> {
        let node = Node::new()?.quiet();
        guard::create_slice()?;
        // `MemAvailable` leaves out the per-CPU free lists, so long ones would mislead earlyoom.
        kernel::write("/proc/sys/vm/percpu_pagelist_high_fraction", 1_000_000)?;
        let (service, ballast) = (node.idle("service")?, node.idle("ballast")?);
        // As a kubelet would have it. The kernel and earlyoom then choose among the jobs alone.
        for online in [&service, &ballast] {
            kernel::write(format!("/proc/{}/oom_score_adj", online.pid()), -1000)?;
        }
        service.run(Load::Repeat(Task::Scan(node.sparse_file(HOT)?), 1, 20))?;
        let random = fastrand::Rng::with_seed(1);
        let mut arena = Self { service, ballast, bystanders: Vec::new(), random, runs: 0, node };
        arena.refill().map(|()| arena)
    }

    /// Has online work take all but this much.
    pub fn leave(&mut self, available: i64) -> Result<()> {
        self.ballast.run(Load::Free)?;
        self.ballast.run(Load::GrowUntilAvailable(available)).map(drop)
    }

    fn refill(&mut self) -> Result<()> {
        self.bystanders.retain(Workload::is_running);
        while self.bystanders.len() < BYSTANDERS {
            self.runs += 1;
            let name = format!("{BATCH}/bystander-{}", self.runs);
            self.bystanders.push(self.node.after(&name, Load::resident(mib(10)))?);
        }
        Ok(())
    }

    /// Lets the runaway loose, and waits until something has ended it.
    pub fn run(&mut self, runaway: Runaway, reserve: i64) -> Result<Run> {
        self.runs += 1;
        let loads = runaway.loads();
        let idle = |index| self.node.idle(&format!("{BATCH}/runaway-{}-{index}", self.runs));
        let jobs: Vec<_> = (0..loads.len()).map(idle).collect::<Result<_>>()?;
        // So that it meets a guard that polls at any point of its cycle.
        sleep(Duration::from_millis(self.random.u64(400..1400)));

        let (usage, stalled) = (kernel::cgroup(BATCH).join("memory.current"), self.stalled()?);
        let (before, headroom) = (kernel::figure(&usage, "")?, kernel::available()? - reserve);
        // A write starts a new peak for this descriptor.
        let mut peak = File::options().read(true).write(true).open(usage.with_extension("peak"))?;
        peak.write_all(b"reset")?;
        let (kills, began, mut rate) = (kernel::oom_kills()?, Instant::now(), 0.0);
        jobs.iter().zip(loads).try_for_each(|(job, load)| job.start(load))?;
        while !jobs.iter().any(Workload::is_dead) {
            sleep(Duration::from_millis(20));
            let grown = kernel::figure(&usage, "")? - before;
            rate = f64::max(rate, as_mib(grown) / began.elapsed().as_secs_f64());
            if grown > headroom / 2 {
                break;
            }
        }
        jobs.iter().try_for_each(Workload::wait_until_exited)?;

        let mut most = String::new();
        peak.rewind().and_then(|()| peak.read_to_string(&mut most))?;
        for job in &jobs {
            wait_until("its cgroup to empty", || {
                Ok(fs::remove_dir(kernel::cgroup(&job.name)).is_ok())
            })?;
        }
        // What was pushed out stalls the service as it is read again.
        sleep(Duration::from_millis(400));
        let run = Run {
            overshoot_mib: as_mib(most.trim().parse::<i64>()? - before - headroom),
            mib_per_second: rate,
            stall_ms: (self.stalled()? - stalled) as f64 / 1e3,
            kernel_kills: kernel::oom_kills()? - kills,
            bystanders_lost: self.bystanders.iter().filter(|it| !it.is_running()).count(),
        };
        anyhow::ensure!(
            self.service.is_running() && self.ballast.is_running(),
            "online work was ended"
        );
        self.refill().map(|()| run)
    }

    /// In microseconds.
    fn stalled(&self) -> Result<i64> {
        self.service.figure("memory.pressure", "total=")
    }
}
