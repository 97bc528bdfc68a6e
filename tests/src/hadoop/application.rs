//! Applications whose containers, the master's too, are workloads that a scenario commands.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;

use anyhow::{Context, Result};

use super::{LEAST, order};
use crate::{Load, patience, wait_for, wait_until};

/// Each container listens here, under its id.
pub const CONTAINER_SOCKETS: &str = "/run/containers";

pub struct Application {
    pub id: String,
    pub master: Container,
}

impl Application {
    pub fn submit(queue: &str, priority: i32) -> Result<Self> {
        let id: String = serde_json::from_value(order(&format!("submit {queue} {priority}"))?)?;
        let master = crate::set_up("a master", || {
            Ok(order(&format!("application {id}"))?["launched"].as_str().map(Into::into))
        })?;
        Ok(Self { id, master: Container::started(master)? })
    }

    pub fn ask(&self) -> Result<()> {
        self.ask_for(LEAST.0)
    }

    pub fn ask_for(&self, megabytes: i64) -> Result<()> {
        order(&format!("ask {} {megabytes}", self.id)).map(drop)
    }

    /// The ids of all that it has been given so far, other than its master.
    pub fn started(&self) -> Result<Vec<String>> {
        Ok(serde_json::from_value(order(&format!("heartbeat {}", self.id))?["started"].take())?)
    }

    /// Asks for one more container, and waits until it runs.
    pub fn task(&self) -> Result<Container> {
        let before = self.started()?.len();
        self.ask()?;
        Container::started(crate::set_up("a container", || {
            Ok(self.started()?.get(before).cloned())
        })?)
    }

    /// Waits until the master hears of its end, and returns the exit status and the diagnostics.
    pub fn end_of(&self, container: &Container) -> Result<(i64, String)> {
        wait_for(&format!("the end of {}", container.id), || {
            let end = &order(&format!("heartbeat {}", self.id))?["ended"][&container.id];
            Ok(end["status"].as_i64().zip(end["diagnostics"].as_str().map(Into::into)))
        })
    }
}

pub struct Container {
    pub id: String,
}

impl Container {
    fn started(id: String) -> Result<Self> {
        let container = Self { id };
        crate::set_up_until(&format!("{} to start", container.id), || Ok(container.is_running()))?;
        Ok(container)
    }

    /// Levee's name for it.
    pub fn name(&self) -> String {
        format!("hadoop-yarn/{}", self.id)
    }

    pub fn start(&self, load: Load) -> Result<UnixStream> {
        let mut stream = UnixStream::connect(Path::new(CONTAINER_SOCKETS).join(&self.id))?;
        stream.set_read_timeout(Some(patience()))?;
        stream.write_all(format!("{}\n", serde_json::to_string(&load)?).as_bytes())?;
        Ok(stream)
    }

    pub fn run(&self, load: Load) -> Result<i64> {
        let mut answer = String::new();
        BufReader::new(self.start(load)?).read_line(&mut answer)?;
        answer.trim().parse().with_context(|| format!("{} died", self.id))
    }

    /// It answers, so it is neither dead nor stopped.
    pub fn is_running(&self) -> bool {
        self.run(Load::Rounds).is_ok()
    }

    pub fn wait_until_dead(&self) -> Result<()> {
        wait_until(&format!("{} to die", self.id), || Ok(self.start(Load::Rounds).is_err()))
    }
}
