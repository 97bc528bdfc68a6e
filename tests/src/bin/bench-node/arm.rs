//! One run of one arm: set the node up, let the queue fill it, and measure one cycle of the service.

use std::fmt::{self, Display};
use std::process::{Command, Stdio};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Result, anyhow};
use levee_tests::{Agent, Node, kernel, mib, publish};
use procfs::{CurrentSI, KernelStats};
use serde::Serialize;

use crate::queue::{Admission, Queue, Sizes};
use crate::service::{CYCLE, PEAK, SWELL_AT, Service};

const DENSE: &str = include_str!("../../../../policies/presets/dense.toml");
/// By then the first jobs have finished, and no longer start and end together.
const WARM_UP: Duration = Duration::from_secs(90);
const POLL: Duration = Duration::from_millis(50);
const SAMPLE_EVERY: Duration = Duration::from_millis(500);
/// What the arms with a budget leave for the programs' own files.
const SLACK: i64 = mib(64);

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Arm {
    Alone,
    /// The queue takes all that the service leaves at its smallest.
    Unguarded,
    /// Idle CPU priority, and a `memory.max` of all that the service leaves at its peak. The queue
    /// fills that limit exactly. With even 2% more, the jobs thrash and the kernel kills some.
    Fixed,
    /// As unguarded, with idle CPU priority, and earlyoom at the dense preset's reserve.
    Earlyoom,
    Levee,
}

impl Display for Arm {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Alone => "Alone",
            Self::Unguarded => "Unguarded",
            Self::Fixed => "Fixed limit",
            Self::Earlyoom => "earlyoom",
            Self::Levee => "Levee",
        })
    }
}

#[derive(Default, Serialize)]
pub struct Run {
    pub finished: u32,
    pub lost: u32,
    /// The part of `lost` that came after the burst, while the service swelled.
    pub lost_in_swell: u32,
    pub lost_cpu_seconds: f64,
    pub batch_cores: f64,
    pub agent_cores: f64,
    pub kernel_oom_kills: i64,
    pub p99_ms: f64,
    pub levels: Vec<Level>,
}

/// The node's use at one time in the cycle, in percent.
#[derive(Clone, Copy, Serialize)]
pub struct Level {
    pub seconds: f64,
    pub memory: f64,
    pub cpu: f64,
}

impl Arm {
    /// Sets the arm's cgroup settings, and returns how its jobs are admitted.
    fn set_up(self, available: i64) -> Result<Admission> {
        kernel::write(kernel::cgroup("batch/cgroup.subtree_control"), "+memory")?;
        if matches!(self, Self::Fixed | Self::Earlyoom) {
            kernel::write(kernel::cgroup("batch/cpu.idle"), 1)?;
        }
        let spare = available - SLACK;
        Ok(match self {
            Self::Alone => Admission::Budget(0),
            Self::Unguarded | Self::Earlyoom => Admission::Budget(spare),
            Self::Fixed => {
                kernel::write(kernel::cgroup("batch/memory.max"), spare - PEAK)?;
                Admission::Budget(spare - PEAK)
            }
            Self::Levee => Admission::Levee,
        })
    }

    pub fn run(self, sizes: Sizes, seed: u64) -> Result<Run> {
        let node = Node::new()?.quiet();
        let mut service = Service::start(&node)?;
        let admission = self.set_up(kernel::available()?)?;
        let config = format!("{DENSE}\n[[host.online]]\ncgroup = 'service'");
        let start_agent = || Agent::start(&mut Agent::command("", &config, "--offline batch")?);
        let agent = (self == Self::Levee).then(start_agent).transpose()?;
        let flags = ["-m", "2,2", "-s", "100,100", "-r", "0", "-p"];
        let start_earlyoom = || {
            Command::new("earlyoom").args(flags).stdout(Stdio::null()).stderr(Stdio::null()).spawn()
        };
        let earlyoom = (self == Self::Earlyoom).then(start_earlyoom).transpose()?;

        let mut queue = Queue::new(sizes, admission, seed);
        let began = Instant::now() + if self == Self::Alone { Duration::ZERO } else { WARM_UP };
        while Instant::now() < began {
            queue.step()?;
            sleep(POLL);
        }
        let agent_cpu_seconds =
            || agent.as_ref().map_or(Ok(0.0), |it| it.metric("levee_agent_cpu_seconds_total", &[]));
        let (kills_before, batch_before, agent_before) =
            (kernel::oom_kills()?, batch_cpu_seconds()?, agent_cpu_seconds()?);
        let cycle = thread::spawn(move || service.run_cycle(began, seed));
        let run = measure(&mut queue, began)?;
        let kernel_oom_kills = kernel::oom_kills()? - kills_before;
        let batch_cores = (batch_cpu_seconds()? - batch_before) / began.elapsed().as_secs_f64();
        let agent_cores = (agent_cpu_seconds()? - agent_before) / began.elapsed().as_secs_f64();
        queue.stop()?;
        let latencies = cycle.join().map_err(|_| anyhow!("the service's thread panicked"))??;
        if let Some(mut process) = earlyoom {
            process.kill()?;
            process.wait()?;
        }
        if let Some(agent) = agent {
            publish("node-levee.log", &agent.log()?);
        }
        Ok(Run {
            kernel_oom_kills,
            batch_cores,
            agent_cores,
            p99_ms: latencies.quantile(0.99),
            ..run
        })
    }
}

fn measure(queue: &mut Queue, began: Instant) -> Result<Run> {
    let total = (kernel::figure("/proc/meminfo", "MemTotal:")? << 10) as f64;
    let (mut run, mut sampled_at, mut ticks) = (Run::default(), began, cpu_ticks()?);
    while began.elapsed() < CYCLE {
        sleep(POLL);
        let seconds = began.elapsed().as_secs_f64();
        for job in queue.step()? {
            run.finished += u32::from(job.has_finished);
            if !job.has_finished {
                run.lost += 1;
                run.lost_in_swell += u32::from(seconds >= SWELL_AT);
                run.lost_cpu_seconds += job.cpu_seconds;
            }
        }
        if sampled_at.elapsed() >= SAMPLE_EVERY {
            let (idle_before, all_before) = std::mem::replace(&mut ticks, cpu_ticks()?);
            let cpu = 100.0 * (1.0 - (ticks.0 - idle_before) / (ticks.1 - all_before).max(1.0));
            let memory = 100.0 * (1.0 - kernel::available()?.max(0) as f64 / total);
            run.levels.push(Level { seconds, memory, cpu });
            sampled_at = Instant::now();
        }
    }
    Ok(run)
}

fn batch_cpu_seconds() -> Result<f64> {
    Ok(kernel::figure(kernel::cgroup("batch/cpu.stat"), "usage_usec ")? as f64 / 1e6)
}

/// The time for which the CPUs have been idle, and all their time.
fn cpu_ticks() -> Result<(f64, f64)> {
    let time = KernelStats::current()?.total;
    let idle = time.idle + time.iowait.unwrap_or(0);
    let busy =
        time.user + time.nice + time.system + time.irq.unwrap_or(0) + time.softirq.unwrap_or(0);
    Ok((idle as f64, (idle + busy) as f64))
}

impl Run {
    /// The mean of a level over the cycle. Samples come late on a node that stalls, so each counts
    /// for the time since the one before.
    pub fn mean(&self, level: fn(&Level) -> f64) -> f64 {
        let starts = [0.0].into_iter().chain(self.levels.iter().map(|sample| sample.seconds));
        let sum: f64 = self
            .levels
            .iter()
            .zip(starts)
            .map(|(sample, start)| level(sample) * (sample.seconds - start))
            .sum();
        sum / self.levels.last().map_or(f64::NAN, |last| last.seconds)
    }

    pub fn peak(&self, level: fn(&Level) -> f64) -> f64 {
        self.levels.iter().map(level).fold(f64::NAN, f64::max)
    }
}
