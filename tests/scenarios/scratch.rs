//! Scratch disks: large-disk eviction and the HighDisk taint.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use levee_tests::{Load, Node, TAINTED, Workload, mib, try_levee};
use nix::sys::signal::Signal;

/// A hundred mebibytes each, so that a size is a percentage.
fn disks(node: &Node) -> Result<[PathBuf; 2]> {
    let disk = |place| node.mount(place, "-t tmpfs -o size=100m none");
    Ok([disk("/run/a")?, disk("/run/b")?])
}

const DIRS: &str = "scratch = { dirs = ['/run/a', '/run/b'], scan_every = '1s' }\n";

fn fill(disk: &Path, percent: i64) -> Result<()> {
    let file =
        fs::File::options().create(true).write(true).truncate(false).open(disk.join("fill"))?;
    file.set_len(mib(percent) as u64)?;
    Ok(nix::fcntl::posix_fallocate(file, 0, mib(percent))?)
}

fn job(node: &Node, disk: &Path, name: &str, size: i64) -> Result<Workload> {
    fs::create_dir_all(disk.join(name).join("deep"))?;
    node.after(&format!("batch/{name}"), Load::Write(disk.join(name).join("deep/data"), mib(size)))
}

#[test]
fn evicts_the_job_that_fills_a_disk_and_no_other_unless_it_grows() -> Result<()> {
    let node = Node::new()?;
    let [a, b] = disks(&node)?;
    let vip = "[[host.offline]]\ncgroup = 'batch/vip'\nprotected = true";
    let node = node.guard(&format!("{DIRS}{vip}"))?;
    let (agent, elsewhere) = (node.agent()?, job(&node, &b, "elsewhere", 60)?);
    let (vip, middling) = (job(&node, &a, "vip", 40)?, job(&node, &a, "middling", 15)?);
    std::os::unix::fs::symlink(a.join("vip"), a.join("middling/link"))?;
    let hog = job(&node, &a, "hog", 25)?;
    agent.watch_for(2)?;
    agent.ensure_no_action()?;

    fill(&a, 8)?;

    hog.wait_until_asked_to_leave()?;
    agent.watch_for(4)?;
    assert_eq!(agent.victims()?, ["batch/hog"]);
    assert_eq!(agent.metric("levee_disk_heavy_job", &["batch/hog"])?, 1.0);
    middling.run(Load::Write(a.join("middling/more"), mib(5)))?;
    middling.wait_until_asked_to_leave()?;
    assert!(vip.is_running() && elsewhere.is_running() && a.join("hog/deep/data").exists());
    node.agent()?.ensure_replays("evict")
}

#[test]
fn a_taint_neither_flaps_nor_lifts_for_a_restart() -> Result<()> {
    let config = format!("{DIRS}taints.high_disk.clear_after = '0s'");
    let node = Node::new()?;
    let [a, _] = disks(&node)?;
    let node = node.guard(&config)?;
    assert!(try_levee("status")?.success);

    for percent in [91, 89, 91, 88] {
        fill(&a, percent)?;
        node.agent()?.watch_for(2)?;
    }
    node.agent()?.wait_for_taint("high-disk", true)?;
    node.agent()?.end(Signal::SIGKILL)?;
    let node = node.guard(&config)?;

    let agent = node.agent()?;
    assert_eq!(try_levee("status")?.code, Some(TAINTED));
    agent.watch_for(3)?;
    assert_eq!(agent.records(&["taint", "untaint"])?.len(), 1);
    assert_eq!(agent.metric("levee_capacity_bytes", &[])?, 0.0);
    fill(&a, 80)?;
    agent.wait_for_taint("high-disk", false)
}

#[test]
fn the_min_policy_taints_only_when_every_disk_is_full() -> Result<()> {
    let node = Node::new()?;
    let [a, b] = disks(&node)?;
    fill(&a, 95)?;
    let node = node.guard(&format!("{DIRS}taints.high_disk.policy = 'min'"))?;
    node.agent()?.watch_for(3)?;
    assert!(!node.agent()?.has_taint("high-disk")?);

    fill(&b, 95)?;

    node.agent()?.wait_for_taint("high-disk", true)
}
