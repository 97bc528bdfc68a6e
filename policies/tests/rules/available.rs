use levee_policies::memory::available::{Commit, Protection, ZfsCache, numa_reserve};
use levee_policies::units::Bytes;

/// A cgroup without children.
fn service(min: u64, private: u64, cache: u64) -> Protection {
    Protection {
        min: Bytes::mib(min),
        charged: Bytes::mib(private + cache),
        cache: Bytes::mib(cache),
        children: Vec::new(),
        covers_subtree: true,
    }
}

fn slice(min: u64, children: Vec<Protection>) -> Protection {
    Protection {
        min: Bytes::mib(min),
        charged: children.iter().map(|child| child.charged).sum(),
        cache: children.iter().map(|child| child.cache).sum(),
        children,
        covers_subtree: false,
    }
}

#[test]
fn memory_min_protects_the_cache_that_private_memory_leaves_room_for() {
    for (min, private, cache, protected) in
        [(1000, 100, 600, 600), (400, 100, 600, 300), (50, 100, 600, 0), (1000, 100, 0, 0)]
    {
        assert_eq!(service(min, private, cache).protected_cache(), Bytes::mib(protected));
    }
}

#[test]
fn children_share_no_more_protection_than_their_parent_has() {
    let children = || vec![service(400, 0, 400), service(400, 100, 300)];
    assert_eq!(slice(800, children()).protected_cache(), Bytes::mib(700));
    assert_eq!(slice(400, children()).protected_cache(), Bytes::mib(300));
    assert_eq!(slice(0, children()).protected_cache(), Bytes::ZERO);
}

#[test]
fn a_slices_protection_reaches_children_without_any_only_if_it_is_recursive() {
    let plain = slice(500, vec![service(0, 100, 600)]);
    assert_eq!(plain.protected_cache(), Bytes::ZERO);
    assert_eq!(Protection { covers_subtree: true, ..plain }.protected_cache(), Bytes::mib(400));
}

#[test]
fn zfs_gives_back_its_clean_blocks_down_to_its_least_size() {
    for (size, evictable, reclaimable) in [(1000, 700, 700), (1000, 990, 900), (80, 80, 0)] {
        let [size, min_size, evictable] = [size, 100, evictable].map(Bytes::mib);
        assert_eq!(ZfsCache { size, min_size, evictable }.reclaimable(), Bytes::mib(reclaimable));
    }
}

#[test]
fn commit_room_ends_at_zero() {
    let room = |used| Commit { limit: Bytes::mib(1000), committed: Bytes::mib(used) }.room();
    assert_eq!([room(900), room(1100)], [Bytes::mib(100), Bytes::ZERO]);
}

#[test]
fn numa_nodes_get_their_share_of_the_reserve() {
    assert_eq!(numa_reserve(Bytes::mib(300), Bytes::mib(4096), Bytes::mib(1024)), Bytes::mib(75));
}
