//! Examining a host: what it has of all that Levee needs or can use. Nothing is changed.

use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, anyhow, ensure};
use levee_policies::settings::Mode;
use nix::sys::statvfs::statvfs;
use nix::unistd::{AccessFlags, access, gettid};
use procfs::KernelVersion;
use procfs::process::Process;

use super::host;
use crate::cgroup::Cgroup;
use crate::daemon::control;
use crate::model::command::Command;
use crate::model::config::Config;
use crate::model::finding::Finding;
use crate::model::status::{Probe, ProbeState};
use crate::observe::probes::{MissingHelper, Probes, SYMBOLS_FIX, SYMBOLS_LOSS};
use crate::platform::PLATFORMS;
use crate::serve::socket;
use crate::sys;
use crate::sys::privileges::{self, CAP_IPC_LOCK, CAP_SYS_NICE, CAP_SYS_PTRACE, CAP_SYS_RESOURCE};
use crate::sys::state_dir::StateDir;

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
        Ok(format!("a reserve of {reserve}, {}", enforcement(config)))
    });
    findings.push(Finding::required("configuration", vetted));
    findings.extend(cgroups(&root));
    findings.extend(process(config));
    findings.extend(probes(config, &root));
    findings.extend(host::examine(config, &root));
    for platform in PLATFORMS.iter().filter(|platform| (platform.is_enabled)(config)) {
        findings.extend((platform.examine)(config, &root).await);
    }
    findings
}

/// Says how far the rules may act. A running agent's flags and pause count as well as the file.
fn enforcement(config: &Config) -> String {
    let running = socket::ask(&StateDir::new(config.state_dir.as_deref()), &Command::Status).ok();
    let is_dry_run = running.as_ref().map_or(config.dry_run, |status| status.dry_run);
    match (config.dry_run, is_dry_run) {
        (true, true) => "in a dry run, which only reports".into(),
        (true, false) => "in a dry run once the running agent has been restarted".into(),
        (false, true) => "but the running agent is in a dry run, and only reports".into(),
        _ if running.is_some_and(|status| status.paused) => {
            "but the running agent is paused".into()
        }
        _ => format!("mode {}", config.memory.mode),
    }
}

fn present(is_present: bool) -> Result<String> {
    is_present.then(|| "present".into()).ok_or_else(|| anyhow!("absent"))
}

fn cgroups(root: &Cgroup) -> Vec<Finding> {
    let controllers = root.read("cgroup.controllers").unwrap_or_default();
    let has = |name, legacy_file| match root.is_legacy() {
        true => root.read(legacy_file).is_ok(),
        false => controllers.split_whitespace().any(|it| it == name),
    };
    // The root has neither file, and a new host may have no other cgroup that would.
    let is_at_least =
        |minor| KernelVersion::current().is_ok_and(|it| it >= KernelVersion::new(5, minor, 0));
    let children = root.children().unwrap_or_default().into_iter().flat_map(|it| root.open(it.1));
    let children = Vec::from_iter(children);
    let shown = |file: &str| children.iter().any(|it| it.handle_path().join(file).exists());
    let enable = "build it into the kernel, and enable it for the cgroup's parents";
    vec![
        Finding::optional(
            "cgroup v2",
            present(!root.is_legacy()),
            "neither page cache nor buffered writes are throttled",
            "boot with systemd.unified_cgroup_hierarchy=1",
        ),
        Finding::optional(
            "memory controller",
            present(has("memory", "memory.stat")),
            "a workload's memory is added up from its processes, and no workload can be held",
            enable,
        ),
        Finding::optional(
            "CPU controller",
            present(has("cpu", "cpu.max")),
            "offline work gets neither idle priority nor a quota",
            enable,
        ),
        Finding::optional(
            "IO controller",
            present(has("io", "io.max")),
            "offline work's disk IO is not throttled",
            enable,
        ),
        Finding::optional(
            "cgroup.kill",
            present(!root.is_legacy() && (is_at_least(14) || shown("cgroup.kill"))),
            "a kill goes process by process",
            "use cgroup v2 on Linux 5.14 or later",
        ),
        Finding::optional(
            "cgroup.freeze",
            present(!root.is_legacy()),
            "a hold is a SIGSTOP, which a job's parent sees, and a job that keeps coming back is not kept waiting",
            "boot with systemd.unified_cgroup_hierarchy=1",
        ),
        Finding::optional(
            "cpu.idle",
            present(is_at_least(15) || shown("cpu.idle")),
            "offline work gets the least weight instead of idle priority",
            "use Linux 5.15 or later",
        ),
        Finding::optional(
            "PSI",
            present(std::fs::read(Path::new("/proc/pressure/memory")).is_ok()),
            "stalls and waits are known only while their probes run",
            "boot with psi=1",
        ),
    ]
}

fn process(config: &Config) -> Vec<Finding> {
    let capability = |name, number, consequence| {
        let state = present(privileges::has_capability(number));
        Finding::optional(name, state, consequence, "run as root, and do not drop it")
    };
    let durable = StateDir::new(config.state_dir.as_deref()).durable;
    vec![
        Finding::optional(
            "host PID namespace",
            present(privileges::in_host_pid_namespace()),
            "allocators cannot be held",
            "run the agent in it; in a pod, set hostPID",
        ),
        capability("CAP_IPC_LOCK", CAP_IPC_LOCK, "a shortage can page the agent out"),
        capability("CAP_SYS_NICE", CAP_SYS_NICE, "the reflex waits its turn for a CPU"),
        capability("CAP_SYS_RESOURCE", CAP_SYS_RESOURCE, "the OOM killer may choose the agent"),
        capability(
            "CAP_SYS_PTRACE",
            CAP_SYS_PTRACE,
            "other users' unlinked files and NUMA policies are not seen, nor their processes under hidepid",
        ),
        Finding::optional(
            "real-time priority",
            present(may_be_real_time()),
            "the reflex runs at nice -20 at best, and freezes may come late",
            "keep CAP_SYS_NICE; on a kernel with CONFIG_RT_GROUP_SCHED, boot with rt_group_sched=0",
        ),
        Finding::optional(
            "state directory",
            could_write_in(&durable),
            "actions go unrecorded, and a restart forgets taints and a pause",
            "make room there, or choose another with state_dir",
        ),
    ]
}

/// Tries real-time priority on a thread of its own, which ends at once.
fn may_be_real_time() -> bool {
    std::thread::spawn(|| sys::set_real_time(gettid(), true).is_ok()).join().unwrap_or(false)
}

/// A directory that does not exist yet is judged by its nearest ancestor.
fn could_write_in(dir: &Path) -> Result<String> {
    let nearest = dir.ancestors().find(|it| it.exists()).unwrap_or(Path::new("."));
    access(nearest, AccessFlags::W_OK).with_context(|| nearest.display().to_string())?;
    ensure!(statvfs(nearest)?.blocks_free() > 0, "{} is full", nearest.display());
    Ok(format!("{} can be written", dir.display()))
}

/// Loads the probes without letting them act, and detaches them again.
fn probes(config: &Config, root: &Cgroup) -> Vec<Finding> {
    let fix = "run as root on a kernel that has BTF and allows BPF tracing; see [probes]";
    let finding = |it: &ProbeState| {
        let state =
            it.reason.clone().map_or(Ok(format!("by {}", it.mechanism)), |why| Err(anyhow!(why)));
        Finding::optional(&format!("{} probe", it.probe), state, it.probe.loss(), fix)
    };
    let probes = Probes::load(&config.probes, root, false);
    let symbols = probes.runs(Probe::Memory).then(|| {
        Finding::optional(
            "kernel symbols",
            present(!probes.lacks_symbols),
            SYMBOLS_LOSS,
            SYMBOLS_FIX,
        )
    });
    let helper = |it: &MissingHelper| {
        Finding::optional(it.tracepoint, Err(anyhow!("{}", it.reason)), it.loss, fix)
    };
    let helpers = probes.missing_helpers.iter().map(helper);
    let fires = memory_probe_fires(&probes, root).map(|fires| {
        let state =
            fires.then(|| "it sees charges".into()).context("it is attached, but sees no charge");
        Finding::optional(
            "memory probe's hook",
            state,
            Probe::Memory.loss(),
            "use a kernel that has not inlined page_counter_try_charge",
        )
    });
    probes.states.iter().map(finding).chain(symbols).chain(helpers).chain(fires).collect()
}

/// `None` if that cannot be tried: the kernel charges nothing to a process in the root cgroup.
fn memory_probe_fires(probes: &Probes, root: &Cgroup) -> Option<bool> {
    let home = root.home_of(&Process::myself().ok()?).filter(|_| probes.runs(Probe::Memory))?;
    root.open(home.iter().next()?).ok()?.charged()?;
    std::hint::black_box(vec![1_u8; 4 << 20]);
    Some(probes.loaded.as_ref()?.counters.cost(Probe::Memory)?.runs > 0)
}
