//! Stacked block devices, on trees that are laid out as `/sys/block` is.

use std::fs;
use std::os::unix::fs::symlink;

use anyhow::Result;
use levee::observe::stacks::Stacks;
use levee_policies::snapshot::{Disk, Transfers};
use levee_policies::units::Bytes;

/// Its name, its number, one more file with its contents, and the devices below it.
type Device<'a> = (&'a str, &'a str, (&'a str, &'a str), &'a [&'a str]);

const SDA: Device<'_> = ("sda", "8:0", ("size", "1"), &[]);
const SDB: Device<'_> = ("sdb", "8:16", ("size", "1"), &[]);
const SDA1: Device<'_> = ("sda/sda1", "8:1", ("partition", "1"), &[]);

fn read(devices: &[Device<'_>]) -> Result<Stacks> {
    let tree = tempfile::tempdir()?;
    for (name, number, (file, contents), below) in devices {
        let dir = tree.path().join(name);
        fs::create_dir_all(dir.join("slaves"))?;
        fs::create_dir_all(dir.join(file).parent().unwrap_or(&dir))?;
        fs::write(dir.join("dev"), format!("{number}\n"))?;
        fs::write(dir.join(file), format!("{contents}\n"))?;
        for (index, slave) in below.iter().enumerate() {
            symlink(tree.path().join(slave), dir.join(format!("slaves/{index}")))?;
        }
    }
    Ok(Stacks::read(tree.path()))
}

fn written(device: &str, mebibytes: u64) -> Disk {
    let write = Transfers { bytes: Bytes::mib(mebibytes), ..Transfers::NONE };
    Disk { device: device.into(), read: Transfers::NONE, write }
}

#[test]
fn plain_lvm_and_striping_are_capped_on_their_disks() -> Result<()> {
    let lvm = ("dm-0", "254:0", ("dm/uuid", "LVM-x"), &["sda"][..]);
    let striped = ("md0", "9:0", ("md/level", "raid0"), &["sda", "sdb"][..]);
    assert_eq!(read(&[SDA, SDB, lvm, striped])?, Stacks::default());
    Ok(())
}

#[test]
fn writes_through_luks_are_counted_and_capped_where_they_enter() -> Result<()> {
    let luks = ("dm-0", "254:0", ("dm/uuid", "CRYPT-LUKS2-x"), &["sda/sda1"][..]);
    let stacks = read(&[SDA, SDA1, luks])?;

    assert_eq!(stacks.entrances("8:0"), ["8:0", "254:0"]);
    let merged = stacks.merge_disks(Vec::new(), || Some(vec![written("254:0", 50)]));
    assert_eq!(merged, [written("8:0", 50)]);
    Ok(())
}

#[test]
fn multipath_is_capped_on_its_head_and_its_paths_count_once() -> Result<()> {
    let mapped = ("dm-0", "254:0", ("dm/uuid", "mpath-x"), &["sda", "sdb"][..]);
    let stacks = read(&[SDA, SDB, mapped])?;
    assert_eq!(stacks.entrances("254:0"), ["254:0"]);
    let probed = vec![written("254:0", 30), written("8:0", 10), written("8:16", 20)];
    assert_eq!(stacks.merge_disks(probed, || None), [written("254:0", 30)]);

    let [head, path] =
        [("nvme0n1", "259:1"), ("nvme0c0n1", "259:0")].map(|it| (it.0, it.1, SDA.2, SDA.3));
    assert_eq!(read(&[head, path])?.entrances("259:1"), ["259:1"]);
    Ok(())
}

#[test]
fn luks_on_raid_is_one_stack_with_both_hiding_the_writer() -> Result<()> {
    let raid = ("md0", "9:0", ("md/level", "raid5"), &["sda", "sdb"][..]);
    let luks = ("dm-0", "254:0", ("dm/uuid", "CRYPT-LUKS2-x"), &["md0"][..]);
    let Stacks(stacks) = read(&[SDA, SDB, raid, luks])?;

    assert_eq!(stacks.len(), 1);
    assert_eq!(
        Vec::from_iter(stacks[0].writer_hiding_devices.values()),
        ["dm-0 (encrypted)", "md0 (raid5)"]
    );
    Ok(())
}
