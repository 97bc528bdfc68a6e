//! The guards, each set as well as it can be to act at one line.

use std::fmt::{self, Display};
use std::fs::{self, File};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Result, ensure};
use levee_tests::{Agent, kernel, oomd, run, wait_until};
use serde::Serialize;

/// The parent of all batch work.
pub const BATCH: &str = "batch.slice";
const LOG: &str = "/run/peer.log";
/// The least pressure and the shortest time that systemd-oomd accepts.
const MANAGED: &str = "[Slice]\nMemoryAccounting=yes\nManagedOOMMemoryPressure=kill\n\
                       ManagedOOMMemoryPressureLimit=0.01%\nManagedOOMMemoryPressureDurationSec=1s\n";

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Guard {
    Levee,
    Earlyoom,
    Oomd,
    SystemdOomd,
    #[serde(rename = "no guard")]
    None,
}

impl Display for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.serialize(f)
    }
}

/// A guard at work, until it is dropped.
pub struct Running {
    pub configuration: String,
    pub pid: i32,
    pub agent: Option<Agent>,
    child: Option<Child>,
    is_unit: bool,
}

/// Makes [`BATCH`] a slice that systemd-oomd watches whenever it runs.
pub fn create_slice() -> Result<()> {
    fs::write(format!("/etc/systemd/system/{BATCH}"), MANAGED)?;
    run(&format!("systemctl start {BATCH}")).map(drop)
}

impl Guard {
    pub const ALL: [Self; 5] =
        [Self::Levee, Self::Earlyoom, Self::Oomd, Self::SystemdOomd, Self::None];
    pub const PEERS: [Self; 3] = [Self::Earlyoom, Self::Oomd, Self::SystemdOomd];

    /// Whether it can be told at which level of memory to act.
    pub fn has_line(self) -> bool {
        matches!(self, Self::Levee | Self::Earlyoom | Self::Oomd)
    }

    /// Each measures memory in its own way, so the line is turned into its terms as memory is now.
    pub fn start(self, reserve: i64) -> Result<Running> {
        let headroom = kernel::available()? - reserve;
        let mut running = Running {
            configuration: "none".into(),
            pid: 0,
            agent: None,
            child: None,
            is_unit: false,
        };
        match self {
            Self::Levee => {
                let flags = format!("--offline {BATCH} --memory-reserve {reserve}B");
                let agent = Agent::start(&mut Agent::command("", "", &flags)?)?;
                running.configuration = format!("levee run {flags}");
                (running.pid, running.agent) = (agent.pid(), Some(agent));
            }
            Self::Earlyoom => {
                let kib = |key| kernel::figure("/proc/meminfo", key).map(|it| it as f64);
                // It compares shares of these two. A size, with `-M`, would give it a lower line.
                let (available, anonymous) = (kib("MemAvailable:")?, kib("AnonPages:")?);
                let line = (available - headroom as f64 / 1024.0) / (available + anonymous) * 100.0;
                // It knows nothing below zero.
                let line = line.max(0.001);
                // SIGKILL at the line itself, whatever the swap, at raised priority.
                running.spawn(
                    &format!("earlyoom -m {line:.3},{line:.3} -s 100,100 -r 0 -p"),
                    "SIGKILL when",
                )?;
            }
            Self::Oomd => {
                let line =
                    kernel::figure(kernel::cgroup(BATCH).join("memory.current"), "")? + headroom;
                let rules = oomd::rules(BATCH, &format!("{BATCH}/*"), line);
                fs::write(oomd::RULES_FILE, rules.to_string())?;
                running.spawn(&oomd::command(), "Running oomd")?;
                running.configuration += &format!(", which holds {rules}");
            }
            Self::SystemdOomd => {
                run("systemctl reset-failed")?;
                run("systemctl start systemd-oomd")?;
                running.is_unit = true;
                wait_until("systemd-oomd to watch", || Ok(run("oomctl")?.contains(BATCH)))?;
                running.pid =
                    run("systemctl show --value -p MainPID systemd-oomd")?.trim().parse()?;
                running.configuration = format!("{BATCH} has {}", MANAGED.replace('\n', " "));
            }
            Self::None => {}
        }
        Ok(running)
    }
}

impl Running {
    /// `greeting` is in its log once it is at work.
    fn spawn(&mut self, command: &str, greeting: &str) -> Result<()> {
        let words: Vec<_> = command.split(' ').collect();
        let mut process = Command::new(words[0]);
        process.args(&words[1..]).stdout(Stdio::null()).stderr(File::create(LOG)?);
        let child = self.child.insert(process.spawn()?);
        (self.configuration, self.pid) = (command.into(), child.id() as i32);
        wait_until(words[0], || {
            let log = kernel::read(LOG)?;
            ensure!(child.try_wait()?.is_none(), "it ended: {log}");
            Ok(log.contains(greeting))
        })?;
        sleep(Duration::from_millis(300));
        Ok(())
    }
}

impl Drop for Running {
    fn drop(&mut self) {
        if let Some(child) = &mut self.child {
            let _ = child.kill().and_then(|()| child.wait());
        }
        if self.is_unit {
            let _ = run("systemctl stop systemd-oomd.socket systemd-oomd");
        }
        // The next agent starts with no taint.
        if self.agent.take().is_some() {
            let _ = fs::remove_dir_all("/var/lib/levee");
        }
    }
}
