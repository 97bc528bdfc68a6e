use levee_policies::memory::relief::{Holdings, SharedMemory, Swap, Trust, left_behind};
use levee_policies::snapshot::Usage;
use levee_policies::units::Bytes;

use crate::fixtures::at;

fn usage(private: u64, shared: u64, mapped: u64) -> Usage {
    let [private_bytes, shared_bytes, shared_mapped_bytes] =
        [private, shared, mapped].map(Bytes::mib);
    Usage { private_bytes, shared_bytes, shared_mapped_bytes }
}

/// Of 100 MiB of shared memory, this much had no name.
fn seen(returning: u64) -> Holdings {
    let [charged, returning] = [100, returning].map(Bytes::mib);
    let shared = SharedMemory { charged, returning, ..SharedMemory::default() };
    Holdings { shared: Some(shared), ..Holdings::default() }
}

#[test]
fn shared_memory_returns_if_it_has_no_name_whether_or_not_it_is_mapped() {
    let correct = |usage, holdings| Trust::default().correct(usage, holdings, at(0.0));
    assert_eq!(correct(usage(10, 100, 0), seen(100)), usage(110, 0, 0));
    assert_eq!(correct(usage(10, 100, 100), seen(0)), usage(10, 100, 0));
    assert_eq!(correct(usage(10, 200, 0), seen(50)), usage(110, 100, 0));
    assert_eq!(correct(usage(10, 100, 60), Holdings::default()), usage(10, 100, 60));
}

#[test]
fn zram_and_protected_cache_return_although_they_are_not_private() {
    let swap = Swap { free: Bytes::ZERO, used: Bytes::mib(400), zram: Bytes::mib(200) };
    let zram = swap.ram_behind(Bytes::mib(100));
    let holdings = Holdings { zram, protected_cache: Bytes::mib(30), shared: None };
    assert_eq!(Trust::default().correct(usage(10, 0, 0), holdings, at(0.0)), usage(90, 0, 0));
    assert_eq!(Swap { zram: Bytes::ZERO, ..swap }.ram_behind(Bytes::mib(100)), Bytes::ZERO);
}

#[test]
fn no_shared_memory_is_counted_on_for_a_minute_after_some_has_failed_to_return() {
    let (mut trust, noise) = (Trust::default(), Bytes::mib(8));
    assert!(!trust.check(usage(10, 100, 0), Bytes::mib(100), noise, at(0.0)));
    assert!(trust.check(usage(110, 0, 0), Bytes::mib(100), noise, at(0.0)));

    assert_eq!(trust.correct(usage(10, 100, 0), seen(100), at(59.0)), usage(10, 100, 0));
    assert_eq!(trust.correct(usage(10, 100, 0), seen(100), at(60.0)), usage(110, 0, 0));
}

#[test]
fn what_the_hosts_shared_memory_has_not_lost_was_left_behind() {
    let left = |now| left_behind(Bytes::mib(100), Bytes::mib(300), Bytes::mib(now));
    assert_eq!([left(200), left(270), left(350)], [0, 70, 100].map(Bytes::mib));
}
