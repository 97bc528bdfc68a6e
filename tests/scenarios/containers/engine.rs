//! A running container engine, which has the image `base`: busybox and `load`.

use std::fs;
use std::process::Command;

use anyhow::{Context, Result};
use levee_tests::{Load, Outcome, PROGRAMS, Workload, kernel};

use super::{AS_ALICE, loading, shell, try_shell};

pub struct Engine {
    /// The words that run the engine's client.
    pub client: String,
    /// How Levee's names for its containers begin.
    pub prefix: &'static str,
    stop: String,
}

impl Engine {
    pub fn docker() -> Result<Self> {
        shell("systemctl start docker.socket docker")?;
        Self::new("docker".into(), "", "systemctl stop docker.socket docker containerd".into())
    }

    pub fn podman() -> Result<Self> {
        Self::new("podman".into(), "", String::new())
    }

    pub fn rootless_podman() -> Result<Self> {
        log_in()?;
        Self::new(format!("{AS_ALICE} podman"), "user@1000/", String::new())
    }

    pub fn rootless_docker() -> Result<Self> {
        log_in()?;
        shell(&format!(
            "{AS_ALICE} systemd-run --user --collect --unit docker -p Delegate=yes -p Type=notify -p NotifyAccess=all \
             -E PATH=/usr/sbin:/usr/bin /usr/share/docker.io/contrib/dockerd-rootless.sh \
             --iptables=false --ip6tables=false --bridge=none || {{ journalctl -n 20; exit 1; }}"
        ))?;
        let client = format!("{AS_ALICE} DOCKER_HOST=unix:///run/user/1000/docker.sock docker");
        Self::new(client, "user@1000/", format!("{AS_ALICE} systemctl --user stop docker"))
    }

    fn new(client: String, prefix: &'static str, stop: String) -> Result<Self> {
        shell(&format!("{client} image inspect base || {client} import /srv/base.tar base"))?;
        Ok(Self { client, prefix, stop })
    }

    pub fn call(&self, words: &str) -> Result<String> {
        shell(&format!("{} {words}", self.client))
    }

    pub fn try_call(&self, words: &str) -> Result<Outcome> {
        try_shell(&format!("{} {words}", self.client))
    }

    /// Starts a container that sleeps.
    pub fn sleeper(&self, name: &str, flags: &str) -> Result<()> {
        let image = if flags.ends_with(":v2") { "" } else { "base" };
        self.call(&format!("run -d --network none --name {name} {flags} {image} busybox sleep 1d"))
            .map(drop)
    }

    /// Runs a container that allocates from its first moment, without end.
    pub fn runaway(&self, name: &str, flags: &str) -> Result<Outcome> {
        let script = shlex::try_quote(&loading(Load::growing())?)?.into_owned();
        self.try_call(&format!(
            "run --network none --name {name} {flags} base busybox sh -c {script}"
        ))
    }

    /// Starts a container that takes orders. The workload's process is the engine's client.
    pub fn workload(&self, name: &str, flags: &str) -> Result<Workload> {
        let line = format!(
            "exec {} run -i --network none --name {name} {flags} base {PROGRAMS}/load --here",
            self.client
        );
        Workload::spawn_by(name, Command::new("bash").args(["-c", &line]))
    }

    pub fn inspect(&self, name: &str, field: &str) -> Result<String> {
        self.call(&format!("container inspect --format '{{{{{field}}}}}' {name}"))
    }

    /// Returns the path of a running container's scope unit.
    pub fn cgroup(&self, name: &str) -> Result<String> {
        let line = kernel::read(format!("/proc/{}/cgroup", self.inspect(name, ".State.Pid")?))?;
        Ok(line.strip_prefix("0::/").context("no cgroup")?.trim_end_matches("/container").into())
    }

    /// Builds an image with one step, which runs this shell command.
    pub fn build(&self, step: &str) -> Result<Outcome> {
        let run = serde_json::to_string(&["busybox", "sh", "-c", step])?;
        fs::write("/srv/base/Dockerfile", format!("FROM base\nRUN {run}\n"))?;
        self.try_call("build --network none --no-cache /srv/base")
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        let Self { client, stop, .. } = self;
        let _ = try_shell(&format!(
            "set +e; {client} kill $({client} ps -q); {client} rm -f $({client} ps -aq); {stop}"
        ));
    }
}

/// Starts alice's service manager.
fn log_in() -> Result<()> {
    shell("systemctl start systemd-logind; loginctl enable-linger alice; systemctl start user@1000")
        .map(drop)
}
