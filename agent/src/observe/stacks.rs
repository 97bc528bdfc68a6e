//! Stacked block devices whose physical disks do not show who does the IO, or cannot be capped.
//!
//! The probe sees requests on physical disks. Under multipath those cannot be capped. Under LUKS
//! and RAID, writes reach them from a kernel thread, and belong to no workload. So the disks of
//! such a stack are shown to the rules as one, its writes are counted where they enter it, and a
//! cap goes on each device at which IO can enter it. Plain LVM needs none of this.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use levee_policies::snapshot::{Device, Disk, Transfers};

const BLOCK_DEVICES: &str = "/sys/block";

/// A group of physical disks that the rules treat as one. Devices are named by `MAJOR:MINOR`.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stack {
    pub disks: BTreeSet<String>,
    /// The devices above `disks` that hide which workload wrote, with each one's name and kind.
    pub writer_hiding_devices: BTreeMap<String, String>,
    /// The multipath devices above `disks`. `paths` holds the disks that are only paths to them.
    multipath_devices: BTreeSet<String>,
    paths: BTreeSet<String>,
}

impl Stack {
    /// Returns the device number under which the rules and the metrics know the stack.
    fn number(&self) -> Option<&String> {
        let only_disk = self
            .disks
            .first()
            .filter(|_| self.disks.len() == 1 && self.multipath_devices.is_empty());
        only_disk
            .or(self.multipath_devices.first().filter(|_| self.multipath_devices.len() == 1))
            .or(self.writer_hiding_devices.keys().next())
    }

    fn join(&mut self, other: Self) {
        self.disks.extend(other.disks);
        self.writer_hiding_devices.extend(other.writer_hiding_devices);
        self.multipath_devices.extend(other.multipath_devices);
        self.paths.extend(other.paths);
    }
}

#[derive(Clone, Debug, Default, PartialEq)]
pub struct Stacks(pub Vec<Stack>);

impl Stacks {
    pub fn of_this_host() -> Self {
        Self::read(Path::new(BLOCK_DEVICES))
    }

    /// Finds the stacks in `devices`, which is a directory laid out like `/sys/block`.
    pub fn read(devices: &Path) -> Self {
        let mut stacks = Self::default();
        let all: Vec<_> =
            fs::read_dir(devices).into_iter().flatten().flatten().map(|it| it.path()).collect();
        for mut stack in all.iter().filter_map(|device| stack_of(device, &all)) {
            for joined in
                Vec::from_iter(stacks.0.extract_if(.., |it| !it.disks.is_disjoint(&stack.disks)))
            {
                stack.join(joined);
            }
            stacks.0.push(stack);
        }
        stacks
    }

    fn with_disk(&self, disk: &str) -> Option<&Stack> {
        self.0
            .iter()
            .find(|stack| stack.disks.contains(disk) || stack.multipath_devices.contains(disk))
    }

    /// Adds each stack's totals to those of the physical `devices`.
    pub fn merge_devices(&self, devices: &mut BTreeMap<String, Device>) {
        for stack in &self.0 {
            let disks = stack.disks.iter().filter_map(|disk| devices.get(disk)).copied();
            let merged = disks.reduce(|a, b| Device {
                busy_seconds: a.busy_seconds.max(b.busy_seconds),
                transfers: a.transfers.plus(b.transfers),
            });
            devices.extend(stack.number().cloned().zip(merged));
        }
    }

    /// Turns the probe's totals for one workload into totals for each stack. `submitted` gives the
    /// workload's `io.stat`, and is called only where a stack hides the writer.
    pub fn merge_disks(
        &self,
        probed: Vec<Disk>,
        submitted: impl FnOnce() -> Option<Vec<Disk>>,
    ) -> Vec<Disk> {
        if self.0.is_empty() {
            return probed;
        }
        let mut merged = BTreeMap::<String, (Transfers, Transfers)>::new();
        for Disk { device, read, write } in probed {
            let stack = self.with_disk(&device);
            // A request to a multipath device is seen again on its path.
            if stack.is_none_or(|stack| !stack.multipath_devices.contains(&device)) {
                let number = stack.and_then(Stack::number).cloned().unwrap_or(device);
                let totals = merged.entry(number).or_insert((Transfers::NONE, Transfers::NONE));
                *totals = (totals.0.plus(read), totals.1.plus(write));
            }
        }
        let hiding: Vec<_> =
            self.0.iter().filter(|stack| !stack.writer_hiding_devices.is_empty()).collect();
        let submitted = (!hiding.is_empty()).then(submitted).flatten().unwrap_or_default();
        for (stack, number) in hiding.into_iter().filter_map(|it| Some((it, it.number()?))) {
            let entered =
                submitted.iter().filter(|it| stack.writer_hiding_devices.contains_key(&it.device));
            if let Some(entered) = entered.map(|it| it.write).max_by_key(|it| it.bytes) {
                let totals =
                    merged.entry(number.clone()).or_insert((Transfers::NONE, Transfers::NONE));
                // Some kernels and RAID levels do pass the writer on.
                totals.1 =
                    if entered.bytes > totals.1.bytes.times(2.0) { entered } else { totals.1 };
            }
        }
        merged.into_iter().map(|(device, (read, write))| Disk { device, read, write }).collect()
    }

    /// The devices that a cap on `device` must be set on.
    pub fn entrances(&self, device: &str) -> Vec<String> {
        match self.0.iter().find(|stack| stack.number().is_some_and(|number| number == device)) {
            Some(it) => it
                .disks
                .difference(&it.paths)
                .chain(&it.multipath_devices)
                .chain(it.writer_hiding_devices.keys())
                .cloned()
                .collect(),
            None => vec![device.into()],
        }
    }
}

fn text(device: &Path, file: &str) -> Option<String> {
    fs::read_to_string(device.join(file)).ok().map(|text| text.trim().into())
}

fn name(device: &Path) -> String {
    device.file_name().unwrap_or_default().to_string_lossy().into()
}

/// Returns the stack below `device`, which is one of `all`. Returns `None` unless it is a multipath
/// device, or an encrypted or RAID device that hides the writer.
fn stack_of(device: &Path, all: &[PathBuf]) -> Option<Stack> {
    let (number, uuid) = (text(device, "dev")?, text(device, "dm/uuid").unwrap_or_default());
    let nvme_paths: BTreeSet<_> = all
        .iter()
        .filter(|it| nvme_head(&name(it)) == Some(name(device)))
        .filter_map(|it| hidden_number(it))
        .collect();
    // Of the device mapper's targets, only multipath queues requests.
    let is_mapped_multipath =
        device.join("dm").is_dir() && (device.join("mq").is_dir() || uuid.starts_with("mpath-"));
    if !nvme_paths.is_empty() || is_mapped_multipath {
        let paths = if is_mapped_multipath { disks_below(device) } else { nvme_paths };
        return Some(Stack {
            disks: paths.clone(),
            paths,
            multipath_devices: [number].into(),
            ..Stack::default()
        });
    }
    let is_lvm_raid =
        || slaves(device).any(|it| text(&it, "dm/name").is_some_and(|it| it.contains("_rimage_")));
    let kind = match text(device, "md/level") {
        Some(level) if !["raid0", "linear"].contains(&level.as_str()) => level,
        _ if uuid.starts_with("CRYPT-") => "encrypted".into(),
        _ if is_lvm_raid() => "LVM RAID".into(),
        _ => return None,
    };
    let writer_hiding_devices = [(number, format!("{} ({kind})", name(device)))].into();
    let mut disks = disks_below(device);
    // An NVMe multipath device within the stack is replaced by its paths.
    for head in all
        .iter()
        .filter(|it| text(it, "dev").is_some_and(|number| disks.contains(&number)))
        .collect::<Vec<_>>()
    {
        if let Some(stack) = stack_of(head, all) {
            disks = &(&disks - &stack.multipath_devices) | &stack.disks;
        }
    }
    Some(Stack { disks, writer_hiding_devices, ..Stack::default() })
}

/// Returns the multipath device of an NVMe path: `nvme0n2` for `nvme0c1n2`.
fn nvme_head(path: &str) -> Option<String> {
    let (subsystem, rest) = path.strip_prefix("nvme")?.split_once('c')?;
    Some(format!("nvme{subsystem}n{}", rest.split_once('n')?.1))
}

/// Returns a disk's `MAJOR:MINOR`. A hidden disk has no `dev` file, so its number comes from
/// `/proc/diskstats`.
fn hidden_number(device: &Path) -> Option<String> {
    let listed = || procfs::diskstats().ok()?.into_iter().find(|it| it.name == name(device));
    text(device, "dev").or_else(|| listed().map(|it| format!("{}:{}", it.major, it.minor)))
}

fn slaves(device: &Path) -> impl Iterator<Item = PathBuf> {
    fs::read_dir(device.join("slaves"))
        .into_iter()
        .flatten()
        .flatten()
        .flat_map(|it| it.path().canonicalize())
}

/// The whole disks at the bottom of a device.
fn disks_below(device: &Path) -> BTreeSet<String> {
    let whole =
        if device.join("partition").exists() { device.parent().unwrap_or(device) } else { device };
    let below: BTreeSet<_> = slaves(whole).flat_map(|slave| disks_below(&slave)).collect();
    if below.is_empty() { text(whole, "dev").into_iter().collect() } else { below }
}
