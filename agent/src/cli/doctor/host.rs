//! How this host is set up, where that changes what Levee can guard. What a host does not have
//! gets no finding.

use std::fs;
use std::path::Path;

use anyhow::{Result, anyhow};
use levee_common::MAX_NUMA_NODES;
use levee_policies::settings::Mode;
use levee_policies::units::{Amount, Bytes, Name};

use crate::cgroup::numa::NumaNodes;
use crate::cgroup::{Cgroup, ProtectedCache, cpuset};
use crate::model::config::Config;
use crate::model::finding::Finding;
use crate::model::status::NetworkStatus;
use crate::observe::host::has_strict_overcommit;
use crate::observe::link::NetworkFiles;
use crate::observe::meminfo::Meminfo;
use crate::observe::stacks::Stacks;
use crate::observe::zfs;

const SCHED_EXT: &str = "/sys/kernel/sched_ext";

pub fn examine(config: &Config, root: &Cgroup) -> Vec<Finding> {
    let mut findings = memory(config, root);
    findings.extend(disks());
    findings.extend(cpus(config, root));
    findings.extend(network(config));
    findings
}

fn guarded(name: &str, state: String) -> Finding {
    Finding::optional(name, Ok(state), "", "")
}

fn lacking(state: impl Into<String>) -> Result<String> {
    Err(anyhow!(state.into()))
}

fn memory(config: &Config, root: &Cgroup) -> Vec<Finding> {
    let mut findings = Vec::new();
    if !config.memory.oom_priority {
        let consequence =
            "the kernel's OOM killer picks the largest process, which may be a service";
        findings.push(Finding::optional(
            "OOM priority",
            lacking("turned off"),
            consequence,
            "remove memory.oom_priority = false",
        ));
    }
    let protected = ProtectedCache::default().refresh(root, true);
    if protected > Bytes::ZERO {
        findings.push(guarded(
            "memory.min",
            format!("{protected} of cache is protected, and not counted as available"),
        ));
    }
    let info = Meminfo::parse(&fs::read_to_string("/proc/meminfo").unwrap_or_default())
        .unwrap_or_default();
    if info.hugetlb > Bytes::ZERO {
        let state = lacking(format!("{} is set aside, and not counted as memory", info.hugetlb));
        let consequence = "offline work can take the huge pages that a service has yet to map";
        findings.push(Finding::optional(
            "hugepage pool",
            state,
            consequence,
            "set hugetlb.SIZE.max on the offline slice",
        ));
    }
    if has_strict_overcommit() {
        let state =
            lacking(format!("strict, with {} of room, which is polled", info.commit.room()));
        let consequence = "a service's mapping can be refused in the moment between a job's mapping and its eviction";
        findings.push(Finding::optional(
            "overcommit",
            state,
            consequence,
            "give batch units a LimitAS=, or set vm.overcommit_memory=0",
        ));
    }
    if let Some(nodes) = NumaNodes::of_this_host() {
        findings.push(match root.is_scoped() {
            true => Finding::optional("NUMA", lacking(format!("nodes {nodes}")), "a service that is bound to some of them has no reserve there", "guard the host, and not a scope"),
            false => guarded("NUMA", format!(
                "of nodes {nodes}, those that a service is bound to get a reserve of their own; beside a binding to more than {MAX_NUMA_NODES}, file readers may be held briefly"
            )),
        });
    }
    findings
}

fn cpus(config: &Config, root: &Cgroup) -> Vec<Finding> {
    let mut findings = Vec::from_iter(sched_ext_scheduler().map(|name| {
        Finding::optional(
            "CPU scheduler",
            lacking(format!("the sched_ext scheduler {name} is running")),
            "idle priority and CPU quotas may be ignored, and waits for a CPU may be measured wrongly",
            "stop that scheduler, or have it rank offline work and set cpu.mode = \"off\"",
        )
    }));
    if config.cpu.long_wait().is_some() {
        let (consequence, fix) = (
            "offline work gets no CPU pool, unless its cgroups already have the cpuset controller",
            "use cgroup v2 with that controller on Linux 6.2 or later, and leave enable_controllers on",
        );
        let state = match root.effective_cpus() {
            _ if root.is_legacy() => lacking("cgroup v1"),
            Err(_) => lacking("the cpuset controller is absent"),
            Ok(_) if !cpuset::is_safe_to_enable() => {
                lacking("enabling cpuset would reset the affinity of online tasks")
            }
            Ok(_) if !config.enable_controllers => lacking("enable_controllers is off"),
            Ok(cpus) => Ok(format!("chosen from CPUs {cpus}")),
        };
        let consequence =
            if root.is_legacy() { "offline work gets no CPU pool" } else { consequence };
        findings.push(Finding::optional("CPU pool", state, consequence, fix));
    }
    findings
}

/// Returns the name of the sched_ext scheduler that is running, if any is.
fn sched_ext_scheduler() -> Option<Name> {
    let dir = Path::new(SCHED_EXT);
    fs::read_to_string(dir.join("state")).ok().filter(|state| state.trim() != "disabled")?;
    let name = fs::read_to_string(dir.join("root/ops")).unwrap_or("with no name".into());
    Some(Name::new(name.trim()))
}

fn network(config: &Config) -> Option<Finding> {
    let settings = Some(&config.network).filter(|settings| settings.mode != Mode::Off)?;
    let link = NetworkFiles::of_node(config).find_link(settings);
    let interface = link.interface.as_deref();
    let state = match (settings.link.or(link.speed), &settings.interface) {
        (_, Some(name)) if interface.is_none() => {
            lacking(format!("there is no interface {name:?}"))
        }
        (Some(speed), _) => {
            Ok(format!("{}, at {speed}", Name::new(interface.unwrap_or("no interface"))))
        }
        (None, _) => lacking(NetworkStatus::why_no_speed(Some(interface?))),
    };
    let consequence = match settings.allowance {
        Some(Amount::Size(_)) => {
            "offline work keeps its fixed allowance however much online work sends"
        }
        _ => "traffic is only counted, and not limited",
    };
    Some(Finding::optional(
        "network link",
        state,
        consequence,
        "set network.link, and check network.interface",
    ))
}

fn disks() -> Vec<Finding> {
    let mut findings = Vec::new();
    for hider in
        Stacks::of_this_host().0.iter().flat_map(|stack| stack.writer_hiding_devices.values())
    {
        findings.push(Finding::optional(
            "disk stack",
            lacking(format!("{hider} can hide the writer from the disks below it")),
            "offline writes are capped on that device when online reads suffer, but slow online writes may go unnoticed",
            "give batch work a disk of its own, or a fixed IOWriteBandwidthMax=",
        ));
    }
    if let Some(cache) = zfs::cache() {
        findings.push(guarded(
            "ZFS cache",
            format!("{} of it is counted as available", cache.reclaimable()),
        ));
        findings.push(Finding::optional(
            "disk stack",
            lacking("ZFS hides both the reader and the writer"),
            "neither IO nor cache on ZFS is throttled",
            "give batch work a disk of its own",
        ));
    }
    findings
}
