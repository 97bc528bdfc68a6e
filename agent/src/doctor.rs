//! Examining a host: what it has of all that Levee needs or can use. Nothing is changed.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Result, anyhow, ensure};
use levee_policies::settings::Mode;
use levee_policies::units::Name;
use serde::Serialize;

use crate::cgroup::Cgroup;
use crate::config::Config;
use crate::platform::yarn;
use crate::probes::Probes;
use crate::{control, privileges};

#[derive(Serialize)]
pub struct Finding {
    pub name: Name,
    /// Without it the node cannot be protected.
    pub required: bool,
    pub ok: bool,
    pub state: Name,
    /// Of one that is optional and missing. The state of a required one says both.
    pub consequence: Option<&'static str>,
    pub fix: Option<&'static str>,
}

impl Finding {
    pub fn required(name: &str, state: Result<String>) -> Self {
        let (ok, state) =
            (state.is_ok(), state.unwrap_or_else(|error| format!("{error:#}")).into());
        Self { name: Name::new(name), required: true, ok, state, consequence: None, fix: None }
    }

    pub fn optional(
        name: &str,
        state: Result<String>,
        consequence: &'static str,
        fix: &'static str,
    ) -> Self {
        let (consequence, fix) = state.is_err().then_some((consequence, fix)).unzip();
        Self { required: false, consequence, fix, ..Self::required(name, state) }
    }
}

pub async fn examine(config: &Config) -> Vec<Finding> {
    let may_signal = privileges::require_for_enforcing().map(|()| "may signal".into());
    let mut findings = vec![Finding::required("privileges", may_signal)];
    let root = match Cgroup::node(config.scope.as_deref()) {
        Ok(root) => Arc::new(root),
        Err(error) => {
            findings.push(Finding::required("cgroups", Err(error)));
            return findings;
        }
    };
    let vetted = control::vet(config, &root).and_then(|reserve| {
        ensure!(config.memory.mode != Mode::Off, "memory.mode is \"off\"");
        Ok(format!("a reserve of {reserve}, mode {}", config.memory.mode))
    });
    findings.push(Finding::required("configuration", vetted));
    findings.extend(kernel(&root));
    findings.extend(probes(config, &root));
    if config.yarn.is_enabled() {
        let examined = yarn::examine::examine(&config.yarn, &root).await;
        findings
            .extend(examined.unwrap_or_else(|error| vec![Finding::required("YARN", Err(error))]));
    }
    findings
}

fn present(is_present: bool) -> Result<String> {
    is_present.then(|| "present".into()).ok_or_else(|| anyhow!("absent"))
}

fn kernel(root: &Cgroup) -> Vec<Finding> {
    let controllers = root.read("cgroup.controllers").unwrap_or_default();
    let has = |name| controllers.split_whitespace().any(|it| it == name);
    let legacy_has = |file| root.is_legacy() && root.read(file).is_ok();
    let enable = "build it into the kernel, and enable it for the cgroup's parents";
    vec![
        Finding::optional(
            "cgroup v2",
            present(!root.is_legacy()),
            "the disk and cache rules do not run, and a kill takes several steps",
            "boot with systemd.unified_cgroup_hierarchy=1",
        ),
        Finding::optional(
            "memory controller",
            present(has("memory") || legacy_has("memory.stat")),
            "workloads are weighed by their processes, and none is held",
            enable,
        ),
        Finding::optional(
            "CPU controller",
            present(has("cpu") || legacy_has("cpu.max")),
            "offline work gets neither idle priority nor a quota",
            enable,
        ),
        Finding::optional(
            "IO controller",
            present(has("io")),
            "offline work's disk IO is not throttled",
            enable,
        ),
        Finding::optional(
            "PSI",
            present(std::fs::read(Path::new("/proc/pressure/memory")).is_ok()),
            "stalls and waits are known only while their probes run",
            "boot with psi=1",
        ),
        Finding::optional(
            "host PID namespace",
            present(privileges::in_host_pid_namespace()),
            "allocators cannot be held",
            "run the agent in it; in a pod, set hostPID",
        ),
    ]
}

/// They are loaded unarmed, and detached again.
fn probes(config: &Config, root: &Cgroup) -> Vec<Finding> {
    let fix =
        "run as root on a kernel with BTF, BPF tracing and, for disks, cgroup v2; see [probes]";
    let finding = |it: &crate::probes::ProbeState| {
        let state =
            it.reason.clone().map_or(Ok(format!("by {}", it.mechanism)), |why| Err(anyhow!(why)));
        Finding::optional(&format!("{} probe", it.probe), state, it.probe.loss(), fix)
    };
    Probes::load(&config.probes, root, false).states.iter().map(finding).collect()
}
