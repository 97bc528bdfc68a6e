//! The files that are freed when a workload's processes exit: unlinked files, and those in its
//! private mounts. They hold RAM on a tmpfs, and space on a disk.
//!
//! Looking at another process's files can wait for its locks or for a remote filesystem, so neither
//! the reflex nor the control loop calls this.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use levee_policies::memory::relief::SharedMemory;
use levee_policies::units::Bytes;
use nix::sys::statfs::{FsType, TMPFS_MAGIC, statfs};
use procfs::process::{MMapPath, MountInfo, Process};

use super::scratch::walk;
use crate::cgroup::Cgroup;

/// This limit, `MAX_ENTRIES` and `WALK_TIME` bound the time spent on one workload.
const MAX_PROCESSES: usize = 256;
const MAX_ENTRIES: usize = 65_536;
const WALK_TIME: Duration = Duration::from_millis(500);

/// The kubelet mounts a pod's `emptyDir` volumes here, and unmounts them once the pod has left.
const EMPTY_DIRS: &str = "volumes/kubernetes.io~empty-dir";

const RAMFS_MAGIC: FsType = FsType(0x8584_58f6);
/// The bit in a System V segment's mode that says it is removed once nothing is attached to it.
const SHM_DEST: u32 = 0o1000;

/// A file that is open or mapped, and in no directory.
#[derive(Clone, Copy, Debug)]
pub struct UnlinkedFile {
    pub device: u64,
    pub allocated: Bytes,
    length: Bytes,
    is_in_ram: bool,
    /// Whether the file backs a shared anonymous mapping or a System V segment, and so is committed
    /// in full.
    is_anonymous: bool,
}

fn processes(cgroup: &Cgroup) -> Vec<Process> {
    let pids = cgroup.pids().unwrap_or_default().into_iter().take(MAX_PROCESSES);
    pids.flat_map(Process::new).collect()
}

/// Lists the unlinked files that a cgroup's processes have open or mapped. A file is listed once,
/// however many processes have it.
pub fn unlinked_files(cgroup: &Cgroup) -> Vec<UnlinkedFile> {
    let mut found = HashMap::new();
    for (link, is_anonymous) in processes(cgroup).iter().flat_map(unlinked_by) {
        let Ok(file) = fs::metadata(&link) else { continue };
        if file.is_file() && file.nlink() == 0 {
            // A segment's inode number is its id, which another file may have too.
            found.entry((file.dev(), file.ino(), is_anonymous)).or_insert_with(|| UnlinkedFile {
                device: file.dev(),
                allocated: Bytes(file.blocks() * 512),
                length: Bytes(file.len()),
                is_in_ram: statfs(&link)
                    .is_ok_and(|it| [TMPFS_MAGIC, RAMFS_MAGIC].contains(&it.filesystem_type())),
                is_anonymous,
            });
        }
    }
    found.into_values().collect()
}

/// Returns a process's links in `/proc` that may lead to an unlinked file, each with whether it is
/// anonymous memory.
fn unlinked_by(process: &Process) -> Vec<(PathBuf, bool)> {
    let home = PathBuf::from(format!("/proc/{}", process.pid));
    let is_deleted = |path: &Path| path.as_os_str().as_encoded_bytes().ends_with(b" (deleted)");
    let open = fs::read_dir(home.join("fd")).into_iter().flatten().flatten().take(MAX_ENTRIES);
    let open =
        open.map(|it| it.path()).filter(|it| fs::read_link(it).is_ok_and(|to| is_deleted(&to)));
    let mapped = process.maps().into_iter().flatten().take(MAX_ENTRIES).filter_map(|map| {
        let is_anonymous = match &map.pathname {
            MMapPath::Path(path) if is_deleted(path) => path == Path::new("/dev/zero (deleted)"),
            MMapPath::Other(name) if name.starts_with("anon_shmem:") => true,
            MMapPath::Vsys(_) if segment_ends_with(process, map.inode) => true,
            _ => return None,
        };
        let (start, end) = map.address;
        Some((home.join(format!("map_files/{start:x}-{end:x}")), is_anonymous))
    });
    open.map(|link| (link, false)).chain(mapped).collect()
}

/// Whether a System V segment is freed when the process exits: it is marked for removal, or lies in
/// an IPC namespace that is not the host's.
fn segment_ends_with(process: &Process, id: u64) -> bool {
    let is_marked = |line: &str| {
        let mut columns = line.split_whitespace().skip(1);
        let (listed, mode) = (columns.next()?.parse::<u64>().ok()?, columns.next()?);
        (listed == id).then_some(u32::from_str_radix(mode, 8).ok()? & SHM_DEST != 0)
    };
    let own = || fs::read_to_string("/proc/sysvipc/shm").ok()?.lines().find_map(is_marked);
    let namespace = namespace(process.pid, "ipc");
    namespace != self::namespace(1, "ipc")
        || (namespace == self::namespace(std::process::id() as i32, "ipc") && own() == Some(true))
}

fn namespace(pid: i32, kind: &str) -> Option<u64> {
    fs::metadata(format!("/proc/{pid}/ns/{kind}")).ok().map(|it| it.ino())
}

/// Returns the size of the files on any tmpfs that only the workload has mounted, in a unit's
/// `PrivateTmp=`, or in a pod's memory-backed `emptyDir`.
fn in_private_mounts(cgroup: &Cgroup) -> Bytes {
    let mut namespaces = HashSet::from([namespace(1, "mnt")]);
    let (mut host_devices, mut seen, mut total) = (None, HashSet::new(), Bytes::ZERO);
    for process in processes(cgroup).iter().filter(|it| namespaces.insert(namespace(it.pid, "mnt")))
    {
        let read_host = || {
            let mounts = Process::new(1).ok()?.mountinfo().ok()?.into_iter();
            let lasting = mounts
                .filter(|it| it.mount_point.parent().is_none_or(|dir| !dir.ends_with(EMPTY_DIRS)));
            Some(lasting.map(|it| it.majmin).collect())
        };
        let Some(host): &Option<HashSet<_>> = host_devices.get_or_insert_with(read_host) else {
            break;
        };
        let mounts = process.mountinfo().into_iter().flatten().filter(|it| it.fs_type == "tmpfs");
        for MountInfo { majmin, root, mount_point, .. } in mounts {
            let place =
                PathBuf::from(format!("/proc/{}/root{}", process.pid, mount_point.display()));
            if !host.contains(&majmin) && seen.insert(majmin.clone()) {
                let used = |it: nix::sys::statfs::Statfs| {
                    (it.blocks() - it.blocks_free()) * it.block_size() as u64
                };
                total = total + Bytes(statfs(&place).map_or(0, used));
            } else if root.contains("/systemd-private-") && seen.insert(format!("{majmin}{root}")) {
                total = total + walk(&place, MAX_ENTRIES, Instant::now() + WALK_TIME).size;
            }
        }
    }
    total
}

/// Works out how much of a workload's shared memory would be freed if it were killed. `charged` is
/// the shared memory that its cgroup is charged for.
pub fn shared_memory(cgroup: &Cgroup, charged: Bytes) -> SharedMemory {
    let mut files = unlinked_files(cgroup);
    files.retain(|file| file.is_in_ram);
    let unlinked: Bytes = files.iter().map(|file| file.allocated).sum();
    SharedMemory {
        charged,
        returning: (unlinked + in_private_mounts(cgroup)).min(charged),
        committed: files
            .iter()
            .map(|it| if it.is_anonymous { it.length } else { it.allocated })
            .sum(),
    }
}
