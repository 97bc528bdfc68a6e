//! The real `levee` binary, seen only as an operator sees it.

use std::cell::RefCell;
use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{Read, Write};
use std::net::{TcpStream, ToSocketAddrs};
use std::process::{Child, Command, ExitStatus, Stdio};

use anyhow::{Context, Result, bail, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use crate::{PROGRAMS, UNGUARDED, patience, text, wait_for, wait_until};

pub(crate) const LOG: &str = "/run/agent.log";
const CPU_POOL: &str = "cpu-pool";
const CONFIG: &str = "/run/agent.toml";
const RULES: &str = "memory cpu disk cache network scratch capacity taints.oom taints.high_load \
                     taints.high_disk taints.low_resource taints.need_to_stop";
pub const PROBES_OFF: &str = "probes = { memory = 'off', stall = 'off', load = 'off', disk = 'off', oom = 'off', network = 'off' }";
/// What `levee status` exits with while the node is tainted.
pub const TAINTED: i32 = 3;

/// `config`, unless this run is to show that a scenario fails without the guard.
pub fn unless_unguarded(config: &str) -> String {
    let all_off: String = RULES.split(' ').map(|rule| format!("{rule}.mode = 'off'\n")).collect();
    if std::env::var_os(UNGUARDED).is_some() { all_off + PROBES_OFF } else { config.into() }
}

fn write_config(config: &str) -> Result<()> {
    Ok(fs::write(CONFIG, unless_unguarded(config))?)
}

/// How a command that is expected to end did.
pub struct Outcome {
    pub success: bool,
    pub code: Option<i32>,
    pub output: String,
    pub errors: String,
}

impl Outcome {
    pub fn of(command: &mut Command) -> Result<Self> {
        let done = command.output()?;
        let (output, errors) = (String::from_utf8(done.stdout)?, String::from_utf8(done.stderr)?);
        Ok(Self { success: done.status.success(), code: done.status.code(), output, errors })
    }
}

/// Runs `levee` with these words, and returns what it printed.
pub fn levee(words: &str) -> Result<String> {
    let Outcome { success, code, output, errors } = try_levee(words)?;
    ensure!(success || code == Some(TAINTED), "`levee {words}` failed: {errors}");
    Ok(output)
}

pub fn levee_json(words: &str) -> Result<Value> {
    Ok(serde_json::from_str(&levee(&format!("{words} --json"))?)?)
}

pub fn try_levee(words: &str) -> Result<Outcome> {
    Outcome::of(Command::new(format!("{PROGRAMS}/levee")).args(words.split_whitespace()))
}

/// The status code and the body.
pub fn http_get(address: impl ToSocketAddrs, path: &str) -> Result<(u16, String)> {
    let mut stream = TcpStream::connect(address)?;
    stream.set_read_timeout(Some(patience()))?;
    stream.write_all(format!("GET {path} HTTP/1.0\r\n\r\n").as_bytes())?;
    let mut reply = String::new();
    stream.read_to_string(&mut reply)?;
    let (head, body) = reply.split_once("\r\n\r\n").context("not HTTP")?;
    Ok((head.split(' ').nth(1).context("no status")?.parse()?, body.into()))
}

pub struct Agent {
    process: RefCell<Child>,
}

impl Agent {
    /// `levee run` with this configuration and these flags, behind the words of `wrapper`.
    pub fn command(wrapper: &str, config: &str, flags: &str) -> Result<Command> {
        write_config(config)?;
        let line = format!("{wrapper} {PROGRAMS}/levee run --config {CONFIG} {flags}");
        let mut words = line.split_whitespace();
        let mut command = Command::new(words.next().context("no program")?);
        command.args(words);
        Ok(command)
    }

    /// Starts it, and waits until it is ready.
    pub fn start(command: &mut Command) -> Result<Self> {
        Self::spawn(command)?.when_ready()
    }

    pub fn spawn(command: &mut Command) -> Result<Self> {
        Self::spawn_logging_to(command, File::options().create(true).append(true).open(LOG)?)
    }

    pub fn spawn_logging_to(command: &mut Command, log: impl Into<Stdio>) -> Result<Self> {
        Ok(Self { process: command.stderr(log).spawn()?.into() })
    }

    pub fn when_ready(self) -> Result<Self> {
        crate::set_up_until("the agent to be ready", || {
            if let Some(status) = self.process.borrow_mut().try_wait()? {
                let log = std::fs::read_to_string(LOG).unwrap_or_default();
                bail!("it ended with {status}: {}", log.lines().last().unwrap_or_default());
            }
            let unguarded = std::env::var_os(UNGUARDED).is_some();
            Ok(self.get("/readyz").is_ok_and(|(code, _)| code == 200 || unguarded))
        })?;
        Ok(self)
    }

    pub fn pid(&self) -> i32 {
        self.process.borrow().id() as i32
    }

    pub fn signal(&self, signal: Signal) -> Result<()> {
        Ok(kill(Pid::from_raw(self.pid()), signal)?)
    }

    /// Sends the signal, and waits for the end.
    pub fn end(&self, signal: Signal) -> Result<ExitStatus> {
        self.signal(signal)?;
        // It may be stopped.
        self.signal(Signal::SIGCONT)?;
        crate::set_up("the agent to end", || Ok(self.process.borrow_mut().try_wait()?))
    }

    pub fn get(&self, path: &str) -> Result<(u16, String)> {
        http_get("127.0.0.1:9631", path)
    }

    /// The sum of the series of this name whose labels include each of `labels`.
    pub fn try_metric(&self, name: &str, labels: &[&str]) -> Result<Option<f64>> {
        let (_, page) = self.get("/metrics")?;
        let value = |line: &str| {
            let (series, value) = line.rsplit_once(' ')?;
            let (own_name, own_labels) = series.split_once('{').unwrap_or((series, ""));
            let wanted = own_name == name
                && labels.iter().all(|it| own_labels.contains(&format!("\"{it}\"")));
            value.parse::<f64>().ok().filter(|_| wanted)
        };
        Ok(page.lines().filter_map(value).reduce(|a, b| a + b))
    }

    /// Fails if there is no such series, so that a comparison is never made with nothing.
    pub fn metric(&self, name: &str, labels: &[&str]) -> Result<f64> {
        self.try_metric(name, labels)?.with_context(|| format!("no series {name} {labels:?}"))
    }

    /// Waits until the status reflects all that has happened so far.
    pub fn settle(&self) -> Result<()> {
        self.watch_for(1)
    }

    pub fn is_tainted(&self) -> Result<bool> {
        self.has_taint("oom")
    }

    pub fn has_taint(&self, taint: &str) -> Result<bool> {
        Ok(self.metric("levee_taint", &[taint])? == 1.0)
    }

    pub fn wait_for_taint(&self, taint: &str, set: bool) -> Result<()> {
        wait_until(&format!("{taint} to be {set}"), || Ok(self.has_taint(taint)? == set))
    }

    /// Gives the rules this many ticks in which to do what they should not.
    pub fn watch_for(&self, ticks: u32) -> Result<()> {
        let count = || self.metric("levee_ticks_total", &[]);
        let end = count()? + f64::from(ticks);
        crate::set_up_until("the agent's ticks", || Ok(count()? >= end))
    }

    /// Returns the audit log's summary of it.
    pub fn reload(&self, config: &str) -> Result<String> {
        let earlier = self.records(&["reload"])?.len();
        write_config(config)?;
        self.signal(Signal::SIGHUP)?;
        let summary = |record: &Value| record["summary"].as_str().map(Into::into);
        crate::set_up("the reload", || {
            Ok(self.records(&["reload"])?.get(earlier).and_then(summary))
        })
    }

    /// Every workload that has been throttled, once each.
    pub fn throttled(&self) -> Result<Vec<String>> {
        let records = self.records(&["throttle"])?;
        let real = records.iter().filter(|record| record["dry_run"] == false);
        let names: BTreeSet<_> = real.filter_map(|record| record["workload"].as_str()).collect();
        Ok(names.into_iter().map(Into::into).collect())
    }

    pub fn status(&self) -> Result<Value> {
        levee_json("status")
    }

    pub fn wait_for_warning(&self, text: &str) -> Result<()> {
        let is_there = || Ok(self.status()?["warnings"].to_string().contains(text));
        wait_until(&format!("a warning of {text:?}"), is_there)
    }

    pub fn log(&self) -> Result<String> {
        Ok(fs::read_to_string(LOG)?)
    }

    /// The audit log's records of these actions. Those of the CPU pool are left out, since a noisy
    /// guest can give any service long waits, whatever the scenario is about.
    pub fn records(&self, actions: &[&str]) -> Result<Vec<Value>> {
        Ok(self.all_records(actions)?.into_iter().filter(|it| it["rule"] != CPU_POOL).collect())
    }

    pub fn pool_records(&self, action: &str) -> Result<Vec<Value>> {
        Ok(self.all_records(&[action])?.into_iter().filter(|it| it["rule"] == CPU_POOL).collect())
    }

    pub fn wait_for_pool_record(&self, action: &str) -> Result<Value> {
        wait_for(&format!("the pool's record of {action}"), || Ok(self.pool_records(action)?.pop()))
    }

    fn all_records(&self, actions: &[&str]) -> Result<Vec<Value>> {
        let mut records: Vec<Value> =
            levee("audit --json")?.lines().map(serde_json::from_str).collect::<Result<_, _>>()?;
        records.retain(|record| actions.iter().any(|action| record["action"] == *action));
        Ok(records)
    }

    pub fn wait_for_record(&self, action: &str) -> Result<Value> {
        wait_for(&format!("a record of {action}"), || Ok(self.records(&[action])?.pop()))
    }

    /// Every workload that has been ended, in order, once the metrics and the audit log agree.
    pub fn victims(&self) -> Result<Vec<String>> {
        self.settle()?;
        crate::set_up("the audit log to match levee_evictions_total", || {
            let mut records = self.records(&["evict", "extreme-kill"])?;
            records.retain(|record| record["dry_run"] == false);
            let names: Vec<_> =
                records.iter().filter_map(|it| Some(it["workload"].as_str()?.to_owned())).collect();
            Ok((names.len() as f64 == self.metric("levee_evictions_total", &[])?).then_some(names))
        })
    }

    /// Fails unless there are recordings, and replaying each gives just the decisions that it holds,
    /// of which one has this action.
    pub fn ensure_replays(&self, action: &str) -> Result<()> {
        wait_until(&format!("a recording with a decision to {action}"), || {
            let mut found = false;
            for line in levee("replay --list --json")?.lines() {
                let id = text(&serde_json::from_str::<Value>(line)?["id"]);
                let report = levee_json(&format!("replay {id}"))?;
                crate::expect!(report["differing"] == 0, "the replay differs: {report}");
                let lists = ["decisions", "node_decisions"].map(|key| report[key].as_array());
                let mut decisions = lists.into_iter().flatten().flatten();
                found |= decisions.any(|it| it["action"] == action);
            }
            Ok(found)
        })
    }

    /// Fails if anything has been held, throttled or evicted.
    pub fn ensure_no_action(&self) -> Result<()> {
        let (victims, holds) = (self.victims()?, self.metric("levee_holds_total", &[])?);
        crate::expect!(
            victims.is_empty() && holds == 0.0,
            "{holds} holds, and evicted {victims:?}"
        );
        let throttled = self.throttled()?;
        crate::expect!(throttled.is_empty(), "throttled {throttled:?}");
        Ok(())
    }
}

impl Drop for Agent {
    fn drop(&mut self) {
        if matches!(self.process.get_mut().try_wait(), Ok(None)) {
            let _ = self.end(Signal::SIGTERM);
        }
    }
}

/// The time that the probes have taken by their own count, from the agent's status.
pub fn probe_seconds(status: &Value) -> f64 {
    let costs = status["probe_costs"].as_array().into_iter().flatten();
    costs.filter_map(|cost| cost["seconds"].as_f64()).sum()
}
