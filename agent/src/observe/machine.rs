//! The node's CPUs and block devices.

use std::collections::BTreeMap;
use std::fs;

use levee_policies::snapshot::{Device, NodeCpu, Transfers};
use levee_policies::units::{Bytes, Name};
use procfs::{CpuInfo, Current, CurrentSI, DiskStat, KernelStats};

use crate::model::config::NodeSettings;
use crate::model::roster::{Member, Roster};
use crate::model::status::Attributes;

const SECTOR: u64 = 512;

/// Reads the node's CPU totals. `doing_io` are the workloads whose threads may be blocked by an IO limit.
pub fn cpu<'a>(roster: &Roster, doing_io: impl Iterator<Item = &'a Member>) -> Option<NodeCpu> {
    let KernelStats { total, cpu_time, procs_blocked, .. } = KernelStats::current().ok()?;
    let interrupts = total.irq.unwrap_or(0) + total.softirq.unwrap_or(0);
    let busy = total.user + total.nice + total.system + interrupts;
    let blocked = procs_blocked.filter(|count| *count > 0).map_or(0, |count| {
        let held_back: usize = doing_io.map(|it| it.cgroup.blocked_by_limit()).sum();
        count.saturating_sub(held_back as u32)
    });
    let busy_seconds = busy as f64 / procfs::ticks_per_second() as f64;
    let host = NodeCpu { cores: cpu_time.len() as f64, busy_seconds, blocked };
    roster.scope.as_ref().map_or(Some(host), |scope| scope.cpu(host))
}

/// Returns the totals of the block devices that have ever been used. Mapped devices are left out,
/// since IO that a limit holds back on the disk below makes them look saturated.
pub fn devices() -> BTreeMap<String, Device> {
    devices_and_names().0
}

/// Returns the totals that [`devices`] does, and the name of every block device.
pub fn devices_and_names() -> (BTreeMap<String, Device>, Vec<String>) {
    let device = |it: DiskStat| {
        let transfers = Transfers {
            bytes: Bytes((it.sectors_read + it.sectors_written) * SECTOR),
            operations: it.reads + it.writes,
            latency_seconds: Some((it.time_reading + it.time_writing) as f64 / 1e3),
        };
        let device = Device { busy_seconds: it.time_in_progress as f64 / 1e3, transfers };
        let is_mapped = it.name.starts_with("dm-") || it.name.starts_with("md");
        (transfers.operations > 0 && !is_mapped)
            .then(|| (format!("{}:{}", it.major, it.minor), device))
    };
    let all = procfs::diskstats().unwrap_or_default();
    let names = all.iter().map(|it| it.name.clone()).collect();
    (all.into_iter().filter_map(device).collect(), names)
}

/// Returns the disks at the bottom of a mapped device, or the device itself if it is not mapped.
pub fn disks_under(device: &str) -> Vec<String> {
    let below =
        fs::read_dir(format!("/sys/dev/block/{device}/slaves")).into_iter().flatten().flatten();
    let numbers = below.filter_map(|it| fs::read_to_string(it.path().join("dev")).ok());
    let disks: Vec<_> = numbers.flat_map(|number| disks_under(number.trim())).collect();
    if disks.is_empty() { vec![device.into()] } else { disks }
}

impl Attributes {
    pub fn of_this_node(settings: &NodeSettings) -> Self {
        Self {
            cpuarch: std::env::consts::ARCH.into(),
            cpumodel: CpuInfo::current().ok().and_then(|info| cpu_model(&info)),
            disktype: disk_type().map(Into::into),
            lifecycle: settings.lifecycle.clone(),
            cpuperf: settings.cpuperf.clone(),
        }
    }
}

/// Returns the CPU's model name. Arm has none, so the implementer and part numbers are used there.
fn cpu_model(info: &CpuInfo) -> Option<Name> {
    let field = |name| info.get_field(0, name);
    let numbers = || Some(format!("{}:{}", field("CPU implementer")?, field("CPU part")?));
    info.model_name(0).map(str::to_owned).or_else(numbers).map(Name::from)
}

fn disk_type() -> Option<&'static str> {
    let kind = |disk: fs::DirEntry| {
        let says = |file| Some(fs::read_to_string(disk.path().join(file)).ok()?.trim() == "1");
        // Loop, RAM and mapped devices have no `device`.
        (disk.path().join("device").exists() && !says("removable")?).then_some(())?;
        let is_nvme = disk.file_name().to_string_lossy().starts_with("nvme");
        Some(if is_nvme {
            "nvme"
        } else if says("queue/rotational")? {
            "hdd"
        } else {
            "ssd"
        })
    };
    let kinds = fs::read_dir("/sys/block").ok()?.flatten().filter_map(kind);
    kinds.reduce(|a, b| if a == b { a } else { "mixed" })
}
