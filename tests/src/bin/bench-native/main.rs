//! `cargo xtask bench native`: what the probes cost on this machine itself, in a dry run.
//!
//! It signals nothing but its own children, and changes no cgroup. Its arguments are the agent, and
//! an unpacked Debian that has Redis.

mod timing;

use std::net::{SocketAddr, TcpListener, TcpStream};
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use levee_tests::{Samples, Scorecard, as_mib, http_get, kernel, wait_until};
use serde_json::Value;

use self::timing::Timing;

const SWITCH_PAIRS: usize = 60;
const REDIS_PAIRS: usize = 150;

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

    /// The share by which the agent lengthens a step in each pair of runs, and the seconds of a
    /// step without it. Each side comes first in turn, which cancels drift.
    fn slowdowns(
        &mut self,
        count: usize,
        measure: impl Fn() -> Result<Timing>,
    ) -> Result<(Samples, f64)> {
        let mut side = |is_guarded: bool| {
            let _agent = is_guarded.then(|| self.start_agent()).transpose()?;
            // The kernel frees an agent's programs and maps after it has gone.
            sleep(Duration::from_millis(200));
            measure()
        };
        let (mut shares, mut seconds) = (Samples::default(), Samples::default());
        for index in 0..count {
            let (first, second) = (side(index % 2 == 1)?, side(index % 2 == 0)?);
            let (bare, with) = if index % 2 == 0 { (first, second) } else { (second, first) };
            shares.add(with.against_control / bare.against_control - 1.0);
            seconds.add(bare.seconds);
        }
        Ok((shares, seconds.median()))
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
    let (shares, seconds) = bench.slowdowns(SWITCH_PAIRS, timing::switch)?;
    let ((share, within), nanoseconds) = (shares.mean_within(), seconds * 1e9);
    card.at_most("Scheduler probe, for each switch", share * nanoseconds, 150.0, "ns");
    card.note("  95% confidence: plus or minus", within * nanoseconds, "ns");
    card.note("  a switch without it", nanoseconds, "ns");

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
    timing::pin(server.0.id())?;
    wait_until("Redis", || Ok(TcpStream::connect(redis).is_ok()))?;
    let (shares, seconds) = bench.slowdowns(REDIS_PAIRS, || timing::request(redis))?;
    let (share, within) = shares.mean_within();
    card.at_most("Redis throughput lost", share / (1.0 + share) * 100.0, 1.0, "%");
    card.note("  95% confidence: plus or minus", within * 100.0, "%");
    card.note("  without the agent", seconds.recip().round(), "requests/s");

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
