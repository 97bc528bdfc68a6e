//! A victim is worth what its end gives back: each row of the manual's table.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use levee_tests::{Holding, Load, Node, Workload, kernel, mib, run, wait_until};

use super::squeeze;

const SIZE: i64 = mib(60);

/// A holder of `loads` sits beside a job a third of its size while a service takes the headroom.
/// Returns whether it was the holder that went, having checked that the reserve came back.
fn is_chosen(node: &Node, row: &str, loads: &[Load]) -> Result<bool> {
    println!("{row}");
    let (holder, other) = (
        node.idle(&format!("batch/{row}"))?,
        node.after(&format!("batch/beside-{row}"), Load::resident(SIZE / 3))?,
    );
    loads.iter().try_for_each(|load| holder.run(load.clone()).map(drop))?;
    let (earlier, service) = (node.agent()?.victims()?.len(), node.idle("service")?);

    squeeze(node, &service)?;

    wait_until("the reserve to come back", || Ok(node.headroom()? > 0))?;
    let victims = node.agent()?.victims()?.split_off(earlier);
    assert_eq!(victims.len(), 1, "{victims:?}");
    for workload in [&holder, &other, &service].into_iter().filter(|it| it.name != victims[0]) {
        workload.start(Load::Exit)?;
        workload.wait_until_exited()?;
    }
    Ok(victims[0] == holder.name)
}

fn hold(how: Holding) -> Vec<Load> {
    vec![Load::Hold(how, SIZE)]
}

fn node() -> Result<Node> {
    Node::new()?.with_headroom(mib(150))?.guard("")
}

#[test]
fn the_kernels_own_memory_and_locked_files_return() -> Result<()> {
    let node = node()?;
    let locked = vec![Load::Map(node.sparse_file(SIZE)?), Load::Lock];
    for (row, loads) in [
        ("page-tables", hold(Holding::PageTables)),
        ("pipe", hold(Holding::Pipe)),
        ("socket", hold(Holding::Socket)),
        ("locked-file", locked),
    ] {
        assert!(is_chosen(&node, row, &loads)?, "{row}");
    }
    Ok(())
}

#[test]
fn shared_memory_without_a_name_returns() -> Result<()> {
    let node = node()?;
    for (row, how) in [
        ("unlinked-open", Holding::UnlinkedOpen("/tmp".into())),
        ("unlinked-mapped", Holding::UnlinkedMapped("/tmp".into())),
        ("memfd", Holding::Memfd),
        ("shared-anonymous", Holding::SharedAnonymous),
        ("removed-segment", Holding::Segment(true)),
        ("private-tmpfs", Holding::PrivateTmpfs),
    ] {
        assert!(is_chosen(&node, row, &hold(how))?, "{row}");
    }
    assert!(node.agent()?.records(&["left-behind"])?.is_empty());
    Ok(())
}

#[test]
fn named_shared_memory_cache_and_huge_pages_do_not_return() -> Result<()> {
    let node = Node::new()?;
    let ramfs = node.mount("/run/ramfs", "-t ramfs ramfs")?.join("file");
    node.sysctl("vm.nr_hugepages", SIZE / mib(2))?;
    let remount =
        |options| format!("mount -o remount,{options} --options-mode ignore /sys/fs/cgroup");
    node.change(&remount("memory_hugetlb_accounting"), &remount("rw"))?;
    node.at_end("ipcrm --all");
    let node = node.with_headroom(mib(350))?.guard("")?;
    for (row, loads) in [
        ("cache", vec![Load::Read(node.sparse_file(SIZE)?, 1)]),
        ("huge-pages", hold(Holding::HugePages)),
        ("tmpfs-file", vec![Load::Write("/tmp/closed".into(), SIZE)]),
        (
            "mapped-tmpfs-file",
            vec![Load::Write("/tmp/mapped".into(), SIZE), Load::Map("/tmp/mapped".into())],
        ),
        ("ramfs-file", vec![Load::Write(ramfs, SIZE)]),
        ("segment", hold(Holding::Segment(false))),
    ] {
        assert!(!is_chosen(&node, row, &loads)?, "{row}");
    }
    Ok(())
}

#[test]
fn protected_cache_returns_and_swap_on_a_disk_does_not() -> Result<()> {
    let node = Node::new()?;
    run("fallocate --length 256M /scratch/swap")?;
    node.swap_to("/scratch/swap")?;
    // Paging a job out would otherwise make any eviction unnecessary.
    let node = node.with_headroom(mib(150))?.guard("memory.parking.mode = 'off'")?;
    kernel::write(node.cgroup("batch/swapped")?.join("memory.max"), mib(10))?;
    assert!(!is_chosen(&node, "swapped", &[Load::resident(SIZE)])?);

    for cgroup in ["batch", "batch/protected"] {
        kernel::write(node.cgroup(cgroup)?.join("memory.min"), SIZE)?;
    }
    let holder = node.after("batch/protected", Load::Read(node.sparse_file(SIZE)?, 1))?;
    let _other = node.after("batch/other", Load::resident(SIZE / 3))?;
    node.agent()?.watch_for(3)?;
    node.after("service", Load::resident(node.headroom()? - SIZE + mib(10)))?;
    holder.wait_until_evicted()?;
    assert_eq!(node.agent()?.victims()?[1], "batch/protected");
    Ok(())
}

#[test]
fn a_job_that_swaps_into_zram_is_worth_the_ram_that_takes() -> Result<()> {
    let node = Node::new()?;
    node.swap_to_zram()?;
    let node = node.with_headroom(mib(450))?.guard("")?;
    let (idler, swapper) =
        (node.after("batch/idler", Load::bulk(mib(200)))?, node.idle("batch/swapper")?);
    swapper.set("memory.max", mib(100))?;

    swapper.start(Load::Noise(mib(1500)))?;

    swapper.wait_until_evicted()?;
    node.agent()?.watch_for(2)?;
    assert_eq!(node.agent()?.victims()?, ["batch/swapper"]);
    assert!(idler.is_running());
    Ok(())
}

#[test]
fn an_idle_job_with_a_large_unlinked_file_goes_before_small_ones() -> Result<()> {
    let node = Node::guarded()?;
    let holder =
        node.after("batch/holder", Load::Hold(Holding::UnlinkedOpen("/tmp".into()), mib(700)))?;
    let small = node.bystanders(3, mib(40))?;

    let service = node.after("service", Load::bulk(node.headroom()? + mib(400)))?;

    assert_eq!(node.agent()?.victims()?, ["batch/holder"]);
    // The service may get all that it needs while the holder is still freeing the rest.
    holder.wait_until_exited()?;
    assert!(holder.is_dead() && service.is_running() && small.iter().all(Workload::is_running));
    Ok(())
}

#[test]
fn memory_that_was_counted_on_and_stays_is_reported() -> Result<()> {
    let node = node()?;
    node.sysctl("kernel.msgmnb", 2 * SIZE)?;
    node.at_end("ipcrm --all");
    let holder = node.after("batch/holder", Load::Hold(Holding::MessageQueue, SIZE))?;
    let (other, service) =
        (node.after("batch/other", Load::resident(SIZE / 3))?, node.idle("service")?);

    squeeze(&node, &service)?;

    let record = node.agent()?.wait_for_record("left-behind")?;
    assert!(record["figures"]["left_bytes"].as_i64() > Some(SIZE / 2), "{record}");
    assert_eq!(node.agent()?.victims()?, ["batch/holder"]);
    assert!(holder.is_dead() && other.is_running());
    Ok(())
}

#[test]
fn a_job_that_takes_uncharged_memory_is_found_after_one_bystander_at_most() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(300))?.guard("")?;
    let bystanders = node.bystanders(5, mib(40))?;
    node.agent()?.watch_for(2)?;

    node.start("batch/taker", Load::Leak(Holding::PacketRing, 10))?.wait_until_evicted()?;

    assert_eq!(node.agent()?.wait_for_record("evict")?["rule"], "suspect");
    assert!(bystanders.iter().filter(|it| it.is_running()).count() >= 4);
    node.agent()?.ensure_replays("evict")
}

#[test]
fn bystanders_are_not_fed_one_by_one_to_memory_that_nobody_is_charged_for() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(250))?.guard("")?;
    let (bystanders, driver) = (node.bystanders(5, mib(40))?, node.idle("driver")?);
    node.agent()?.watch_for(2)?;

    for _ in 0..(node.headroom()? + mib(170)) / mib(10) {
        driver.run(Load::Hold(Holding::PacketRing, mib(10)))?;
        std::thread::sleep(std::time::Duration::from_millis(200));
    }

    assert_eq!(bystanders.iter().filter(|it| it.is_dead()).count(), 1);
    let report = node.agent()?.wait_for_record("no-relief")?;
    assert!(
        report["summary"].to_string().contains("without being charged to any cgroup"),
        "{report}"
    );
    node.agent()?.wait_for_taint("oom", true)
}

/// An ext4 of 100 MiB with 2,000 inodes.
fn scratch_node() -> Result<(Node, PathBuf)> {
    let node = Node::new()?;
    run(&format!(
        "mke2fs -q -F -t ext4 -m 0 -N 2000 -O ^has_journal -E nodiscard {} 100M",
        levee_tests::SLOW_DISK
    ))?;
    let disk = node.mount("/run/disk", levee_tests::SLOW_DISK)?;
    Ok((node.guard("scratch = { dirs = ['/run/disk'], scan_every = '1s' }")?, disk))
}

fn visible_job(node: &Node, disk: &Path) -> Result<Workload> {
    fs::create_dir(disk.join("visible"))?;
    node.after("batch/visible", Load::Write(disk.join("visible/data"), mib(20)))
}

#[test]
fn an_unlinked_file_on_a_scratch_disk_counts_against_its_job() -> Result<()> {
    let (node, disk) = scratch_node()?;
    let visible = visible_job(&node, &disk)?;

    for (name, how) in
        [("open", Holding::UnlinkedOpen(disk.clone())), ("mapped", Holding::UnlinkedMapped(disk))]
    {
        node.start(&format!("batch/{name}"), Load::Hold(how, mib(70)))?
            .wait_until_asked_to_leave()?;
        node.agent()?.watch_for(3)?;
    }

    assert_eq!(node.agent()?.victims()?, ["batch/open", "batch/mapped"]);
    assert!(visible.is_running());
    Ok(())
}

#[test]
fn a_job_that_uses_every_inode_goes_and_the_node_is_tainted() -> Result<()> {
    let (node, disk) = scratch_node()?;
    let visible = visible_job(&node, &disk)?;
    fs::create_dir(disk.join("litterer"))?;
    let litterer = node.idle("batch/litterer")?;
    node.agent()?.signal(nix::sys::signal::Signal::SIGSTOP)?;
    let made =
        (0..).take_while(|number| fs::write(disk.join(format!("litterer/{number}")), "").is_ok());
    assert!(made.count() > 1900);
    node.agent()?.signal(nix::sys::signal::Signal::SIGCONT)?;

    litterer.wait_until_asked_to_leave()?;

    node.agent()?.wait_for_taint("high-disk", true)?;
    assert!(node.agent()?.wait_for_record("evict")?["summary"].to_string().contains("inodes"));
    assert!(visible.is_running() && levee_tests::levee("status")?.contains("100% of its inodes"));
    node.agent()?.ensure_replays("evict")
}
