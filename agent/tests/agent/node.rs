use levee::sense::node::{NodeSensor, parse};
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
