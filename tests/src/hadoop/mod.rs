//! The guest as a YARN node, in a cluster whose other daemons run outside it.

mod application;

use std::fs::{self, File};
use std::io::Write;
use std::net::TcpStream;
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use procfs::process::Process;
use serde_json::Value;

use crate::agent::LOG;
use crate::{Agent, PROGRAMS, ensure_guest, kernel, run, try_levee, wait_for, wait_until};

pub use application::{Application, CONTAINER_SOCKETS, Container};

/// The node's size in `yarn-site.xml`, and the scheduler's least allocation: MB and vcores.
pub const CONFIGURED: (i64, i64) = (1280, 2);
pub const LEAST: (i64, i64) = (256, 1);
pub const PREEMPTED: i64 = -102;
pub const MANAGERS: &str = "yarn.resource_managers = ['192.0.2.1:8088', '192.0.2.1:9088']\n";
/// For a node whose capacity rule is off, or moves in seconds. Emulation keeps the CPUs busy.
pub const STEADY: &str = "capacity.mode = 'off'\n";
pub const BRISK: &str = "capacity = { period = '1s', interval = '1s', change_ratio = '40%', \
    cpu.overcommit_below = '100%', cpu.drop_off_above = '100%', memory.floor = '512MiB' }\n";
const PACE: &str = "yarn.poll = '1s'\nyarn.patience = '10s'\n";
const BASE: &str = "memory.max_hold = '15s'\n\
    cpu.above = '100%'\ntaints.high_load.mode = 'off'\n";
const NEVER_LOW: &str = "taints.low_resource.mode = 'off'\n";

const NODE_MANAGER_LOG: &str = "/var/log/nodemanager.log";
/// Its process id, and the words that it was started with.
const RUNNING: &str = "/run/nodemanager";
const WITH_CGROUPS: &str = "Linux true";
const AS_SHIPPED: &str = "Default false";
/// A JVM takes this long at the worst.
pub const JVM_PATIENCE: Duration = Duration::from_secs(720);

/// Puts a line of words to the daemons.
pub fn order(words: &str) -> Result<Value> {
    let mut stream = TcpStream::connect("192.0.2.1:7002")?;
    stream.set_read_timeout(Some(JVM_PATIENCE))?;
    stream.write_all(format!("{words}\n").as_bytes())?;
    let reply: Value = serde_json::from_reader(stream).with_context(|| format!("`{words}`"))?;
    ensure!(reply.get("error").is_none(), "`{words}` failed: {reply}");
    Ok(reply)
}

/// Waits until `look` finds something that waits for a JVM to start.
pub fn wait_long<T>(what: &str, mut look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let began = Instant::now();
    loop {
        if let Some(found) = look()? {
            return Ok(found);
        }
        ensure!(began.elapsed() < JVM_PATIENCE, "gave up waiting for {what}");
        sleep(Duration::from_secs(1));
    }
}

/// A running NodeManager with no containers. It outlasts the scenario, as it is slow to start.
pub struct YarnNode {
    agent: Option<Agent>,
    oom_kills_before: i64,
    log_before: u64,
}

impl YarnNode {
    pub fn new() -> Result<Self> {
        Self::with_executor(WITH_CGROUPS)
    }

    /// With Hadoop's defaults, under which containers get no cgroups.
    pub fn as_shipped() -> Result<Self> {
        Self::with_executor(AS_SHIPPED)
    }

    fn with_executor(executor: &str) -> Result<Self> {
        ensure_guest()?;
        if !Path::new(CONTAINER_SOCKETS).exists() {
            ["net/core/failover", "drivers/net/net_failover", "drivers/net/virtio_net"]
                .into_iter()
                .try_for_each(kernel::load_module)?;
            run(&format!("{PROGRAMS}/node.sh prepare"))?;
        }
        let log_before = fs::metadata(NODE_MANAGER_LOG).map_or(0, |it| it.len());
        let node = Self { agent: None, oom_kills_before: kernel::oom_kills()?, log_before };
        order("activate 1")?;
        order("kill-all")?;
        let answers = |entry: fs::DirEntry| UnixStream::connect(entry.path()).is_ok();
        crate::set_up_until("the containers to end", || {
            Ok(!fs::read_dir(CONTAINER_SOCKETS)?.flatten().any(answers))
        })?;
        if !kernel::read(RUNNING).is_ok_and(|it| it.ends_with(executor)) {
            node.start_node_manager(executor)?;
        }
        crate::set_up_until("an empty node", || Ok(order("node")?["containers"] == 0))?;
        order(&format!("resize {} {} {}", CONFIGURED.0, CONFIGURED.1, i32::MAX))?;
        node.wait_for_size(CONFIGURED)?;
        Ok(node)
    }

    pub fn restart_node_manager(&self) -> Result<()> {
        self.start_node_manager(WITH_CGROUPS)
    }

    fn start_node_manager(&self, executor: &str) -> Result<()> {
        if let Ok(pid) = self.node_manager() {
            kill(pid, Signal::SIGKILL)?;
            let is_gone = || {
                Process::new(pid.as_raw())
                    .and_then(|it| it.stat())
                    .ok()
                    .is_none_or(|it| it.state == 'Z' && it.num_threads == 1)
            };
            crate::set_up_until("the NodeManager to end", || Ok(is_gone()))?;
        }
        let log = File::options().create(true).append(true).open(NODE_MANAGER_LOG)?;
        let (began, from) = (Instant::now(), log.metadata()?.len() as usize);
        let mut command = Command::new(format!("{PROGRAMS}/node.sh"));
        command.arg("run").args(executor.split(' ')).process_group(0);
        let mut process = command.stdout(log.try_clone()?).stderr(log).spawn()?;
        kernel::write(RUNNING, format!("{} {executor}", process.id()))?;
        wait_long("the NodeManager to register", || {
            ensure!(process.try_wait()?.is_none(), "the NodeManager has ended");
            Ok(fs::read_to_string(NODE_MANAGER_LOG)?[from..]
                .contains("Registered with ResourceManager")
                .then_some(()))
        })?;
        println!("The NodeManager started in {:.0?}", began.elapsed());
        Ok(())
    }

    pub fn node_manager(&self) -> Result<Pid> {
        Ok(Pid::from_raw(kernel::figure(RUNNING, "")? as i32))
    }

    /// Starts the agent, with this much headroom and these lines of configuration.
    pub fn guard(&mut self, headroom: i64, config: &str) -> Result<()> {
        self.agent = None;
        let flags =
            format!("--memory-reserve {}B", (kernel::available()? - headroom).max(crate::RESERVE));
        let pace = if config.contains("yarn.") { PACE } else { "" };
        let never_low = if config.contains("low_resource") { "" } else { NEVER_LOW };
        let config = [BASE, never_low, pace, config].concat();
        self.agent = Some(Agent::start(&mut Agent::command("", &config, &flags)?)?);
        Ok(())
    }

    pub fn agent(&self) -> Result<&Agent> {
        self.agent.as_ref().context("no agent has been started")
    }

    /// As the scheduler has it.
    pub fn size(&self) -> Result<Option<(i64, i64)>> {
        let node = order("node")?;
        Ok(node["memory"].as_i64().zip(node["vcores"].as_i64()))
    }

    pub fn wait_for_size(&self, size: (i64, i64)) -> Result<()> {
        wait_until(&format!("a size of {size:?}"), || Ok(self.size()? == Some(size)))
    }

    /// The published ceilings: 1.5 times memory and twice the cores.
    pub fn ceiling(&self) -> Result<(i64, i64)> {
        Ok(((kernel::figure("/proc/meminfo", "MemTotal:")? * 3 / 2) >> 10, 4))
    }

    /// Waits until the agent knows the container's queue, and returns its traits.
    pub fn traits(&self, container: &Container) -> Result<Value> {
        wait_for("the agent to know a container", || {
            let status = self.agent()?.status()?;
            let mut workloads = status["workloads"].as_array().into_iter().flatten();
            let traits =
                workloads.find(|it| it["name"] == container.name()).map(|it| it["offline"].clone());
            Ok(traits.filter(|it| it["queue"].is_string()))
        })
    }

    pub fn wait_for_warning(&self, text: &str) -> Result<()> {
        self.agent()?.wait_for_warning(text)
    }

    pub fn kernel_oom_kills(&self) -> Result<i64> {
        Ok(kernel::oom_kills()? - self.oom_kills_before)
    }
}

impl Drop for YarnNode {
    fn drop(&mut self) {
        self.agent = None;
        let _ = self.node_manager().map(|pid| kill(pid, Signal::SIGCONT));
        let log = fs::read(NODE_MANAGER_LOG).unwrap_or_default();
        let log = String::from_utf8_lossy(&log[self.log_before as usize..]);
        log.lines()
            .rev()
            .take(120)
            .collect::<Vec<_>>()
            .iter()
            .rev()
            .for_each(|line| println!("nm: {line:.240}"));
        for file in [LOG, "/var/lib/levee/yarn.json"] {
            println!("{}", fs::read_to_string(file).unwrap_or_default());
        }
        let _ =
            (try_levee("reset"), run(&format!("busybox rm -rf {LOG} /run/levee /var/lib/levee")));
    }
}
