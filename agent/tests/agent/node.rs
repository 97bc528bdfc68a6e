use levee::observe::meminfo::Meminfo;
use levee::observe::node::{NodeSensor, parse};
use levee::observe::zfs;
use levee_policies::units::Bytes;

/// One zone, of pages that are one byte long.
fn zoneinfo(free: u64, on_cpu_lists: u64, cache: u64, boost: u64) -> String {
    let (low, high) = (100 + boost, 150 + boost);
    format!(
        "Node 0, zone   Normal\n  per-node stats\n      nr_inactive_anon 700\n      \
         nr_active_file {cache}\n  pages free     {free}\n        boost    {boost}\n        \
         low      {low}\n        high     {high}\n        managed  10000\n        \
         protection: (0, 50, 0)\n  pagesets\n    cpu: 0\n              count: {on_cpu_lists}\n              \
         high:  9999\n"
    )
}

#[test]
fn where_free_pages_lie_makes_no_difference_to_what_is_available() {
    for text in [
        zoneinfo(5000, 0, 0, 0),
        zoneinfo(3000, 2000, 0, 0),
        zoneinfo(4880, 0, 120, 0),
        zoneinfo(5000, 0, 0, 400),
    ] {
        let node = parse(&text, 1).unwrap();
        assert_eq!(
            (node.total, node.available, node.pinned),
            (Bytes(10_000), Bytes(5000 - 50 - 150 - 100), Bytes(700))
        );
    }
}

#[test]
fn neither_cache_nor_the_per_cpu_lists_count_as_unused() {
    assert_eq!(parse(&zoneinfo(3000, 2000, 900, 0), 1).unwrap().unused, Bytes(3000 - 300));
}

#[test]
fn what_cannot_be_read_is_missing_rather_than_zero() {
    assert_eq!(parse("", 1), None);
    assert_eq!(parse(&zoneinfo(5000, 0, 0, 0).replace("5000", "many"), 1), None);
}

#[test]
fn this_machines_total_is_the_kernels_own() {
    let total = NodeSensor::open().unwrap().read(None).unwrap().total;
    let expected = nix::sys::sysinfo::sysinfo().unwrap().ram_total();
    assert!(total.0.abs_diff(expected) < expected / 100, "{total}");
}

#[test]
fn a_numa_nodes_meminfo_reads_like_the_hosts() {
    let host =
        "MemFree:   2048 kB\nActive(anon): 1024 kB\nInactive(file): 4096 kB\nHugePages_Total:  3\n";
    let node: String = host.lines().map(|line| format!("Node 1 {line}\n")).collect();

    let info = Meminfo::parse(host).unwrap();

    assert_eq!([info.free, info.pinned(), info.cache], [2, 1, 4].map(Bytes::mib));
    assert_eq!((info.huge_pages, Meminfo::parse(&node)), (3, Some(info)));
    assert_eq!(Meminfo::parse("Active(anon): 1024 kB\n"), None);
}

#[test]
fn zfs_cache_counts_only_if_all_of_its_figures_are_there() {
    let figures = [
        ("c_min", 100),
        ("compressed_size", 7),
        ("size", 1000),
        ("mru_evictable_data", 400),
        ("mru_evictable_metadata", 30),
        ("mfu_evictable_data", 200),
        ("mfu_evictable_metadata", 20),
    ];
    let lines = figures.map(|(name, size)| format!("{name:<31} 4    {size}\n"));

    assert_eq!(zfs::parse(&lines.concat()).unwrap().reclaimable(), Bytes(650));
    assert!(zfs::parse(&lines[1..].concat()).is_none());
}
