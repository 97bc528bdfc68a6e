//! Floods through LVM, md RAID, LUKS and dm-multipath, each on the slow disk.

use std::fs;

use anyhow::Result;
use levee_tests::{Load, Node, SLOW_DISK, Task, kernel, levee, run, wait_until};

use crate::disk::wait_until_well;

/// Floods a device with `task`, beside a service that does `online` about forty times a second.
/// QEMU queues reads and writes apart, so plain writes delay no read.
pub fn caps_a_flood(node: Node, online: Task, task: Task) -> Result<Node> {
    let node = node.guard("")?;
    let service = node.after("service", Load::Repeat(online, 1, 20))?;
    node.agent()?.watch_for(3)?;

    let flood = node.after("batch/flood", Load::Repeat(task, 32, 0))?;

    node.agent()?.wait_for_record("throttle")?;
    wait_until_well(&service)?;
    let rounds = flood.run(Load::Rounds)?;
    wait_until("the flood to go on", || Ok(flood.run(Load::Rounds)? > rounds + 50))?;
    assert!(
        node.agent()?.victims()?.is_empty()
            && node.agent()?.records(&["not-throttled"])?.is_empty()
    );
    Ok(node)
}

fn hides_the_writer() -> Result<bool> {
    Ok(levee("doctor")?.contains("can hide the writer"))
}

fn load_modules(paths: &str) -> Result<()> {
    paths.split_whitespace().try_for_each(kernel::load_module)
}

#[test]
fn writes_through_lvm_are_capped() -> Result<()> {
    let node = Node::new()?;
    load_modules("drivers/md/dm-mod")?;
    let partitions = node.slow_partitions(2)?.join(" ");
    fs::create_dir_all("/etc/lvm")?;
    fs::write(
        "/etc/lvm/lvm.conf",
        "activation { udev_sync = 0 udev_rules = 0 }\ndevices { obtain_device_list_from_udev = 0 }",
    )?;
    run(&format!("lvm vgcreate --yes group {partitions}"))?;
    node.change(
        "lvm lvcreate --yes --stripes 2 --size 1G --name data group",
        "lvm vgremove --yes --force group",
    )?;

    let writes = Task::Scribble("/dev/group/data".into());
    let _node = caps_a_flood(node, writes.clone(), writes)?;

    assert!(!hides_the_writer()?);
    Ok(())
}

#[test]
fn writes_through_luks_are_capped() -> Result<()> {
    let node = Node::new()?;
    load_modules("drivers/md/dm-mod drivers/md/dm-crypt crypto/xts crypto/ecb")?;
    let partition = &node.slow_partitions(1)?[0];
    fs::write("/tmp/key", "only for a throwaway guest")?;
    let cryptsetup = "env DM_DISABLE_UDEV=1 cryptsetup --batch-mode --key-file /tmp/key";
    run(&format!(
        "{cryptsetup} luksFormat --type luks1 --pbkdf-force-iterations 1000 {partition}"
    ))?;
    node.change(
        &format!("{cryptsetup} open {partition} secret"),
        "dmsetup --noudevsync remove secret",
    )?;

    let writes = Task::Scribble("/dev/mapper/secret".into());
    let _node = caps_a_flood(node, writes.clone(), writes)?;

    assert!(hides_the_writer()?);
    Ok(())
}

#[test]
fn writes_through_raid_5_are_capped() -> Result<()> {
    let node = Node::new()?;
    load_modules(
        "drivers/md/md-mod crypto/crc32c_generic lib/libcrc32c crypto/xor lib/raid6/raid6_pq crypto/async_tx/async_tx \
         crypto/async_tx/async_xor crypto/async_tx/async_memcpy crypto/async_tx/async_pq \
         crypto/async_tx/async_raid6_recov drivers/md/raid456",
    )?;
    let partitions = node.slow_partitions(3)?.join(" ");
    let create = "env MDADM_NO_UDEV=1 mdadm --create /dev/md0 --run --level=5 --raid-devices=3 --assume-clean --bitmap=none";
    node.change(&format!("{create} {partitions}"), "mdadm --stop /dev/md0")?;

    let _node =
        caps_a_flood(node, Task::Seek("/dev/md0".into()), Task::Scribble("/dev/md0".into()))?;

    assert!(hides_the_writer()?);
    Ok(())
}

#[test]
fn reads_through_dm_multipath_are_capped() -> Result<()> {
    let node = Node::new()?;
    load_modules(
        "drivers/md/dm-mod drivers/scsi/scsi_common drivers/scsi/scsi_mod drivers/md/dm-multipath drivers/md/dm-round-robin",
    )?;
    fs::write(
        "/tmp/table",
        format!("0 2097152 multipath 0 0 1 1 round-robin 0 1 1 {SLOW_DISK} 1"),
    )?;
    node.change(
        "dmsetup --noudevsync create paths /tmp/table",
        "dmsetup --noudevsync remove paths",
    )?;

    let reads = Task::Seek("/dev/dm-0".into());
    caps_a_flood(node, reads.clone(), reads).map(drop)
}
