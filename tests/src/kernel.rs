//! The kernel's own figures, read without any of the agent's code.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub const LEGACY_HIERARCHIES: [&str; 3] = ["memory", "cpu,cpuacct", "blkio"];

pub fn cgroup(path: &str) -> PathBuf {
    Path::new("/sys/fs/cgroup").join(path)
}

/// Whether the controllers are those of cgroup v1.
pub fn is_legacy() -> bool {
    cgroup("memory").exists()
}

/// A file by its name in v2, and in v1.
pub fn either<'a>(unified: &'a str, legacy: &'a str) -> &'a str {
    if is_legacy() { legacy } else { unified }
}

/// A cgroup's directory in each hierarchy.
pub fn homes(path: &str) -> Vec<PathBuf> {
    let hierarchies: &[&str] = if is_legacy() { &LEGACY_HIERARCHIES } else { &[""] };
    hierarchies.iter().map(|top| cgroup(top).join(path)).collect()
}

/// One of its files, in whichever hierarchy has that.
pub fn file(path: &str, name: &str) -> PathBuf {
    let mut files = homes(path).into_iter().map(|home| home.join(name));
    files.find(|file| file.exists()).unwrap_or_else(|| cgroup(path).join(name))
}

/// Moves a process into a cgroup.
pub fn enter(path: &str, pid: u32) -> Result<()> {
    homes(path).iter().try_for_each(|home| write(home.join("cgroup.procs"), pid))
}

pub fn is_frozen(path: &str) -> bool {
    read(cgroup(path).join("cgroup.freeze")).is_ok_and(|it| it == "1")
}

/// The processes directly in a cgroup.
pub fn pids(path: &str) -> Result<Vec<i32>> {
    Ok(read(file(path, "cgroup.procs"))?.lines().map(str::parse).collect::<Result<_, _>>()?)
}

pub fn is_stopped(pid: i32) -> bool {
    procfs::process::Process::new(pid).and_then(|it| it.stat()).is_ok_and(|it| it.state == 'T')
}

/// The value of `name=value` on the kernel's command line.
pub fn argument(name: &str) -> Option<String> {
    let value = |it: &String| Some(it.strip_prefix(name)?.strip_prefix('=')?.to_owned());
    procfs::cmdline().ok()?.iter().find_map(value)
}

pub fn read(file: impl AsRef<Path>) -> Result<String> {
    let file = file.as_ref();
    let text = fs::read_to_string(file).with_context(|| format!("reading {}", file.display()))?;
    Ok(text.trim().into())
}

pub fn write(file: impl AsRef<Path>, value: impl ToString) -> Result<()> {
    let file = file.as_ref();
    fs::write(file, value.to_string()).with_context(|| format!("writing {}", file.display()))
}

/// The numbers that follow `key` in `text`, added up.
pub fn sum(text: &str, key: &str) -> Option<i64> {
    let after = |line: &str| {
        line.trim_start().strip_prefix(key)?.split_whitespace().next()?.parse::<i64>().ok()
    };
    text.lines().filter_map(after).reduce(|a, b| a + b)
}

/// The number after `key` in a file.
pub fn figure(file: impl AsRef<Path>, key: &str) -> Result<i64> {
    let file = file.as_ref();
    let text = read(file)?;
    let (_, after) =
        text.split_once(key).with_context(|| format!("no {key:?} in {}", file.display()))?;
    Ok(after.split_whitespace().next().context("no figure")?.parse()?)
}

/// `MemAvailable`, with the per-CPU free lists added and the whole low watermark taken off the
/// page cache.
pub fn available() -> Result<i64> {
    let (meminfo, zones) =
        (fs::read_to_string("/proc/meminfo")?, fs::read_to_string("/proc/zoneinfo")?);
    let kib = |key| Ok::<_, anyhow::Error>(sum(&meminfo, key).context("reading meminfo")? << 10);
    let pages = |key| sum(&zones, key).unwrap_or(0) * procfs::page_size() as i64;
    let cache = kib("Active(file):")? + kib("Inactive(file):")?;
    let (boosted_low, boost) = (pages("low "), pages("boost "));
    Ok(kib("MemAvailable:")? + pages("count:") + boosted_low.min(cache / 2) - (boosted_low - boost))
}

/// The CPU time that all of a process's threads have used.
pub fn cpu_seconds(pid: i32) -> Result<f64> {
    let clock = nix::time::clock_getcpuclockid(nix::unistd::Pid::from_raw(pid))?;
    Ok(std::time::Duration::from(clock.now()?).as_secs_f64())
}

/// The directory in `/proc` of one of a process's threads.
pub fn thread_named(pid: i32, name: &str) -> Result<PathBuf> {
    let mut threads = fs::read_dir(format!("/proc/{pid}/task"))?.flatten().map(|it| it.path());
    let is_named = |thread: &PathBuf| read(thread.join("comm")).is_ok_and(|it| it == name);
    threads.find(is_named).with_context(|| format!("no thread is named {name}"))
}

pub fn resident(pid: i32) -> Result<i64> {
    Ok(figure(format!("/proc/{pid}/status"), "VmRSS:")? << 10)
}

/// The kernel's memory in the BPF maps that a process has open.
pub fn map_bytes(pid: i32) -> Result<i64> {
    let infos = fs::read_dir(format!("/proc/{pid}/fdinfo"))?.flatten();
    let size = |info: String| sum(&info, "map_id:").zip(sum(&info, "memlock:"));
    let maps: BTreeMap<_, _> = infos.filter_map(|it| size(read(it.path()).ok()?)).collect();
    Ok(maps.values().sum())
}

pub fn oom_kills() -> Result<i64> {
    figure("/proc/vmstat", "oom_kill ")
}

/// By its path among the kernel's modules. The guest has no index of them.
/// One that this kernel has built in has no file.
pub fn load_module(path: &str) -> Result<()> {
    let name = path.rsplit('/').next().unwrap_or(path).replace('-', "_");
    if Path::new("/sys/module").join(name).join("initstate").exists() {
        return Ok(());
    }
    let release = read("/proc/sys/kernel/osrelease")?;
    let files =
        ["ko", "ko.xz"].map(|kind| format!("/usr/lib/modules/{release}/kernel/{path}.{kind}"));
    let mut present = files.iter().filter(|file| Path::new(file).exists());
    present.try_for_each(|file| crate::run(&format!("insmod {file}")).map(drop))
}
