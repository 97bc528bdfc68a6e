//! `cargo xtask bench native`: what the probes cost on this machine itself, in a dry run.
//!
//! It signals nothing but its own children, and changes no cgroup. Its arguments are the agent, and
//! an unpacked Debian that has Redis.

use std::io::{Read, Write, pipe};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::{self, sleep};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, anyhow, ensure};
use levee_tests::{Samples, Scorecard, as_mib, http_get, kernel, wait_until};
use nix::sched::{CpuSet, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::Value;

const SWITCH_PAIRS: usize = 60;
const REDIS_PAIRS: usize = 150;
/// A shared host only ever adds time, so of many short batches the quicker are the steadier measure.
const QUICKER: f64 = 0.1;

struct Process(Child);

impl Process {
    fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct Bench {
    agent: PathBuf,
    state: tempfile::TempDir,
    address: SocketAddr,
    start_ms: Samples,
}

impl Bench {
    fn start_agent(&mut self) -> Result<Process> {
        let mut command = Command::new(&self.agent);
        command.args([
            "run",
            "--dry-run",
            "--config",
            "/dev/null",
            "--listen",
            &self.address.to_string(),
        ]);
        let began = Instant::now();
        let mut agent = Process::start(command.arg("--state-dir").arg(self.state.path()))?;
        while !http_get(self.address, "/readyz").is_ok_and(|(code, _)| code == 200) {
            ensure!(agent.0.try_wait()?.is_none(), "the agent ended: try `levee doctor`");
            ensure!(began.elapsed().as_secs() < 60, "the agent did not get ready");
            sleep(Duration::from_millis(2));
        }
        self.start_ms.add(began.elapsed().as_secs_f64() * 1e3);
        Ok(agent)
    }

    /// Pairs of a figure without the agent and with it. Each comes first in turn, which cancels drift.
    fn pairs(
        &mut self,
        count: usize,
        measure: impl Fn() -> Result<f64>,
    ) -> Result<Vec<(f64, f64)>> {
        let mut side = |is_guarded: bool| {
            let _agent = is_guarded.then(|| self.start_agent()).transpose()?;
            // The kernel frees an agent's programs and maps after it has gone.
            sleep(Duration::from_millis(200));
            measure()
        };
        let pair = |index| match index % 2 {
            0 => Ok((side(false)?, side(true)?)),
            _ => side(true).and_then(|with| Ok((side(false)?, with))),
        };
        (0..count).map(pair).collect()
    }

    fn running_probes(&self) -> Result<Vec<String>> {
        let mut status = Command::new(&self.agent);
        status.args(["status", "--json", "--state-dir"]).arg(self.state.path());
        let status: Value = serde_json::from_slice(&status.output()?.stdout)?;
        let probes = status["probes"].as_array().into_iter().flatten();
        let running = probes.filter(|it| it["mechanism"] != "files");
        Ok(running.filter_map(|it| it["probe"].as_str().map(Into::into)).collect())
    }
}

fn main() -> Result<()> {
    let mut paths = std::env::args_os().skip(1).map(PathBuf::from);
    let (agent, debian) =
        paths.next().zip(paths.next()).context("usage: bench-native AGENT DEBIAN")?;
    let mut bench = Bench {
        agent,
        state: tempfile::tempdir()?,
        address: free_address()?,
        start_ms: Samples::default(),
    };
    let mut card = Scorecard::default();

    let agent = bench.start_agent()?;
    let (probes, pid) = (bench.running_probes()?, agent.0.id() as i32);
    println!("Linux {} runs these probes: {probes:?}", kernel::read("/proc/sys/kernel/osrelease")?);
    ensure!(
        probes.iter().any(|it| it == "load"),
        "without the load probe there is nothing to measure"
    );
    card.detail("probes", &probes);
    card.note("Resident memory", as_mib(kernel::resident(pid)?), "MiB");
    drop(agent);

    println!("Two threads that wake each other on one CPU");
    let switches = bench.pairs(SWITCH_PAIRS, || on_first_cpu(switch_nanoseconds))?;
    let (added, within) =
        Samples::from_iter(switches.iter().map(|(bare, with)| with - bare)).mean_within();
    card.at_most("Scheduler probe, for each switch", added, 150.0, "ns");
    card.note("  95% confidence: plus or minus", within, "ns");
    card.note(
        "  a switch without it",
        Samples::from_iter(switches.iter().map(|it| it.0)).median(),
        "ns",
    );

    println!("Redis on loopback, {REDIS_PAIRS} times with the agent and without");
    let (redis, directory) = (free_address()?, tempfile::tempdir()?);
    let mut server = redis_server(&debian);
    server.args([
        "--bind",
        "127.0.0.1",
        "--save",
        "",
        "--port",
        &redis.port().to_string(),
        "--dir",
    ]);
    let server = Process::start(server.arg(directory.path()))?;
    pin(server.0.id(), 1)?;
    wait_until("Redis", || Ok(TcpStream::connect(redis).is_ok()))?;
    let rates = bench.pairs(REDIS_PAIRS, || on_first_cpu(|| requests_per_second(redis)))?;
    let (lost, within) =
        Samples::from_iter(rates.iter().map(|(bare, with)| (1.0 - with / bare) * 100.0))
            .mean_within();
    card.at_most("Redis throughput lost", lost, 1.0, "%");
    card.note("  95% confidence: plus or minus", within, "%");
    card.note(
        "  without the agent",
        Samples::from_iter(rates.iter().map(|it| it.0)).median().round(),
        "requests/s",
    );

    card.at_most(
        &format!("Start to armed: median of {}", bench.start_ms.count()),
        bench.start_ms.median(),
        500.0,
        "ms",
    );
    card.note("  worst", bench.start_ms.worst(), "ms");
    card.finish("native")
}

fn free_address() -> Result<SocketAddr> {
    Ok(TcpListener::bind("127.0.0.1:0")?.local_addr()?)
}

/// With the unpacked system's own loader and libraries.
fn redis_server(debian: &Path) -> Command {
    let mut command = Command::new(debian.join("usr/lib64/ld-linux-x86-64.so.2"));
    command.arg("--library-path").arg(debian.join("usr/lib/x86_64-linux-gnu"));
    command.arg(debian.join("usr/bin/redis-server"));
    command
}

fn pin(thread: u32, cpu: usize) -> Result<()> {
    let mut cpus = CpuSet::new();
    cpus.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(thread as i32), &cpus)?)
}

/// In a thread of its own, so that the agents that this one starts may use any CPU.
fn on_first_cpu(measure: impl FnOnce() -> Result<f64> + Send) -> Result<f64> {
    let done = thread::scope(|scope| scope.spawn(|| pin(0, 0).and_then(|()| measure())).join());
    done.map_err(|_| anyhow!("a thread panicked"))?
}

/// The seconds that one `step` takes.
fn time_of(batches: u32, steps: u32, mut step: impl FnMut() -> Result<()>) -> Result<f64> {
    let batch = |_| {
        let began = Instant::now();
        (0..steps).try_for_each(|_| step())?;
        Ok(began.elapsed().as_secs_f64() / f64::from(steps))
    };
    Ok((0..batches).map(batch).collect::<Result<Samples>>()?.quantile(QUICKER))
}

/// Fifty connections, with one request in flight on each.
fn requests_per_second(redis: SocketAddr) -> Result<f64> {
    const REQUEST: &[u8] = b"*2\r\n$3\r\nGET\r\n$3\r\nkey\r\n";
    const REPLY: &[u8] = b"$-1\r\n";
    let mut clients: Vec<_> =
        (0..50).map(|_| TcpStream::connect(redis)).collect::<Result<_, _>>()?;
    clients.iter_mut().try_for_each(|client| client.write_all(REQUEST))?;
    let (count, mut reply) = (clients.len() as f64, [0; REPLY.len()]);
    let round = || {
        clients.iter_mut().try_for_each(|client| {
            client.read_exact(&mut reply)?;
            ensure!(reply == REPLY, "Redis answered {reply:?}");
            Ok(client.write_all(REQUEST)?)
        })
    };
    Ok(count / time_of(100, 5, round)?)
}

/// Round trips through two pipes, each of which is two switches.
fn switch_nanoseconds() -> Result<f64> {
    let ((mut question, mut ask), (mut answer, mut reply)) = (pipe()?, pipe()?);
    thread::spawn(move || {
        while question.read_exact(&mut [0]).and_then(|()| reply.write_all(&[0])).is_ok() {}
    });
    let trip = || Ok(ask.write_all(&[0]).and_then(|()| answer.read_exact(&mut [0]))?);
    Ok(time_of(200, 200, trip)? / 2.0 * 1e9)
}
