//! `levee status`

use std::cmp::Reverse;
use std::io::{self, Write};
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use comfy_table::{Table, presets};
use levee_policies::admission::{Summary, WaitingJob};
use levee_policies::capacity::{Model, Outlook};
use levee_policies::snapshot::{OfflinePolicy, Sample, Snapshot, Workload};
use levee_policies::units::{Bytes, Millicores};

use super::Location;
use crate::model::command::Command;
use crate::model::roster::short_names;
use crate::model::status::{InForce, NetworkStatus, ParkedJob, PoolStatus, Status};
use crate::serve::socket;

const TAINTED: u8 = 3;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Print JSON, with every figure
    #[arg(long)]
    json: bool,
    /// Also list the system's mounts, sockets and login prompts among the workloads
    #[arg(long)]
    all: bool,
}

pub fn run(Arguments { location, json, all }: Arguments, out: &mut impl Write) -> Result<ExitCode> {
    let status = socket::ask(&location.resolve(), &Command::Status)?;
    let code = if status.taints.is_empty() { ExitCode::SUCCESS } else { TAINTED.into() };
    let written = if json {
        writeln!(out, "{}", serde_json::to_string(&status)?)
    } else {
        write(status, all, out)
    };
    match written {
        // As in `levee status | head`, which must not hide a taint.
        Err(error) if error.kind() != io::ErrorKind::BrokenPipe => Err(error.into()),
        _ => Ok(code),
    }
}

fn write(status: Status, all: bool, out: &mut impl Write) -> io::Result<()> {
    let Status { version, pid, memory, totals, .. } = &status;
    writeln!(out, "Levee {version}, process {pid}: {}", status.state())?;
    if let Some(scope) = &status.scope {
        writeln!(out, "Scope:   {scope}, which is allowed {}", status.allowance)?;
    }
    memory.pools.iter().try_for_each(|pool| writeln!(out, "Memory:  {}", describe(pool)))?;
    memory
        .unreadable_pools
        .iter()
        .try_for_each(|name| writeln!(out, "Memory:  {name} cannot be read"))?;
    if let Some(Summary { room_bytes, promised_bytes, waiting }) = &status.admission {
        writeln!(
            out,
            "Room:    {room_bytes} for new jobs; admitted jobs have yet to take {promised_bytes}"
        )?;
        for WaitingJob { workload, need_bytes, priority, waited_seconds, .. } in waiting {
            writeln!(
                out,
                "Queued:  {workload} needs {need_bytes}, has priority {priority}, and has waited {waited_seconds:.0} s"
            )?;
        }
    }
    if let Some(it) = &status.capacity {
        writeln!(
            out,
            "Batch:   may be given {} in all ({}; {} model)",
            it.offered,
            it.grounds(),
            it.model
        )?;
    }
    if let Some(Outlook { cpu: Some(cpu), memory: Some(memory), .. }) = status.outlook {
        let (cores, bytes) = (Millicores::of_cores(cpu.peak), Bytes(memory.peak as u64));
        writeln!(out, "Ahead:   online work is expected to stay within {cores} and {bytes}")?;
    } else if status.capacity.as_ref().is_some_and(|it| it.model == Model::Forecast) {
        writeln!(out, "Ahead:   the forecast is still learning, so capacity goes by recent use")?;
    }
    for volume in &status.scratch {
        let inodes = status.scratch_inodes.iter().find(|it| it.device == volume.device);
        let inodes = inodes.map(|it| format!(", with {} of its inodes in use", it.used()));
        writeln!(
            out,
            "Scratch: {} is {} full{}",
            volume.name,
            volume.used(),
            inodes.unwrap_or_default()
        )?;
    }
    memory.backing_off.iter().try_for_each(|waiting| writeln!(out, "Waiting: {waiting}"))?;
    for ParkedJob { workload, reason, waited_seconds, needs_bytes } in &memory.parked {
        writeln!(
            out,
            "Parked:  {workload} has waited {waited_seconds:.0} s ({reason}), and needs about {needs_bytes}"
        )?;
    }
    for InForce { cgroup, limit } in &status.throttles {
        writeln!(out, "Limit:   {cgroup} has {limit}")?;
    }
    for line in status.network_allowance.iter().flat_map(NetworkStatus::lines) {
        writeln!(out, "Network: {line}")?;
    }
    let taints: Vec<_> = status
        .taints
        .iter()
        .map(|it| format!("{} since {} ({})", it.taint, it.since, it.cause))
        .collect();
    writeln!(
        out,
        "Taints:  {}",
        if taints.is_empty() { "none".into() } else { taints.join("; ") }
    )?;
    let probes: Vec<_> =
        status.probes.iter().map(|it| format!("{} ({})", it.probe, it.mechanism)).collect();
    writeln!(out, "Probes:  {}", probes.join(", "))?;
    writeln!(
        out,
        "Evicted: {} since the agent started; {} more only reported; {} killed but still running",
        totals.evictions.values().sum::<u64>(),
        totals.observed_evictions.values().sum::<u64>(),
        memory.stuck_victims,
    )?;
    let (holds, held) = (memory.holds_total, memory.held_processes);
    writeln!(out, "Held:    {holds} time(s) since the agent started; {held} process(es) now")?;
    status.warnings.iter().try_for_each(|warning| writeln!(out, "Warning: {warning}"))?;
    writeln!(out, "\n{}", workloads(&status.snapshot, all))
}

fn describe(PoolStatus { pool, outlook, unrelieved, .. }: &PoolStatus) -> String {
    let mut text = format!(
        "{} has {} of headroom: {} of {} is available, less a reserve of {}",
        pool.name,
        pool.headroom(),
        pool.available_bytes,
        pool.total_bytes,
        pool.reserve_bytes
    );
    text.extend(outlook.drop_off.map(|cause| format!("; memory is short (DropOff: {cause})")));
    text.extend(unrelieved.then_some("; no eviction can restore the reserve"));
    text
}

/// Makes the table of workloads: the offline ones first, and then by their memory.
fn workloads(snapshot: &Snapshot, all: bool) -> String {
    let is_listed = |sample: &&Sample| all || !is_plumbing(&sample.workload);
    let mut samples = Vec::from_iter(snapshot.workloads.iter().filter(is_listed));
    samples.sort_by_key(|it| {
        (it.workload.offline.is_none(), Reverse(it.memory.map(|usage| usage.total())))
    });
    let mut table = Table::new();
    table
        .load_style(presets::NOTHING)
        .set_header(["WORKLOAD", "CLASS", "MEMORY", "STALLED", "WAITED"]);
    let seconds = |time: Option<f64>| time.map_or("?".into(), |time| format!("{time:.2} s"));
    for Sample { workload, memory, signals, .. } in samples {
        let is_named = snapshot.named_services.is_some() && snapshot.is_service(workload);
        let online = if is_named { "online, a named service" } else { "online" };
        table.add_row([
            workload.name.to_string(),
            workload.offline.as_deref().map_or(online.into(), class),
            memory.map_or("?".into(), |usage| usage.total().to_string()),
            seconds(signals.stalled_seconds),
            seconds(signals.waited_seconds),
        ]);
    }
    table.trim_fmt()
}

/// Whether the workload is one of the online units that every systemd host has, and nobody looks for.
fn is_plumbing(workload: &Workload) -> bool {
    let [unit, _] = short_names(&workload.name);
    let has_suffix = [".mount", ".swap", ".socket"].iter().any(|suffix| unit.ends_with(suffix));
    let is_getty = unit.contains("getty@") || unit == "console-getty.service";
    workload.offline.is_none() && (has_suffix || is_getty)
}

fn class(policy: &OfflinePolicy) -> String {
    let marks = [
        (policy.protected, ", protected"),
        (policy.never_hold, ", never held"),
        (policy.never_kill, ", never killed"),
    ];
    let marks: String = marks.into_iter().filter_map(|(set, text)| set.then_some(text)).collect();
    format!("offline, priority {}{marks}", policy.priority)
}
