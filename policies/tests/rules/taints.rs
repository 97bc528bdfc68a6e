use levee_policies::capacity::Resources;
use levee_policies::taints::high_disk::{self, Policy};
use levee_policies::taints::{Cause, Change, Latch, Reading, high_load, low_resource, oom};
use levee_policies::units::{Bytes, Millicores, Span};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixtures::{at, node, seeded};
use crate::scratch::volume;
use crate::world::{World, add};

#[test]
fn the_oom_taint_clears_only_after_an_unbroken_calm() {
    let (mut latch, settings) = (Latch::default(), oom::Settings::default());
    let mut step = |cause, available: Option<u64>, seconds| {
        let pools = available.map(|it| [node(it)]);
        let reading = oom::read(&settings, cause, pools.as_ref().map(|it| &it[..]));
        latch.step(reading, settings.clear_after, at(seconds))
    };
    assert_eq!(step(Some(Cause::KernelOom), Some(1500), 0.0), Some(Change::Set(Cause::KernelOom)));
    assert_eq!(step(Some(Cause::NoRelief), Some(1500), 1.0), None);
    // High use, and a reading that is missing, each start the wait again.
    for (available, seconds) in [
        (Some(1500), 2.0),
        (Some(350), 50.0),
        (Some(1500), 70.0),
        (None, 120.0),
        (Some(1500), 140.0),
    ] {
        assert_eq!(step(None, available, seconds), None);
    }
    assert_eq!(step(None, Some(1500), 199.0), None);
    assert_eq!(step(None, Some(1500), 200.0), Some(Change::Cleared));
}

/// The readings of a node on which twenty threads wait for four busy cores.
fn load_readings(mut state: high_load::State, by_quota: bool) -> Vec<Reading> {
    let mut world = World::of(&["job"]);
    let second = |_| {
        world.tick();
        world.now.cpu.iter_mut().for_each(|cpu| cpu.busy_seconds += 4.0);
        add(&mut world.get("job").signals.waited_seconds, 20.0);
        world
            .get("job")
            .cpu
            .iter_mut()
            .for_each(|cpu| cpu.throttled_periods += u64::from(by_quota));
        world.judge(|interval, _| state.read(&high_load::Settings::default(), interval))
    };
    (0..600).map(second).collect()
}

#[test]
fn high_load_is_a_five_minute_average_without_what_a_quota_holds_back() {
    let high = Reading::Above(Cause::Load);
    let first = load_readings(Default::default(), false).iter().position(|it| *it == high);
    assert_eq!(first, Some(207), "half of a load of 6 is reached after 300 ln 2 seconds");
    assert!(load_readings(Default::default(), true).iter().all(|it| *it == Reading::Calm));
}

#[test]
fn high_load_does_not_lift_while_its_average_is_rebuilt() {
    let restored = high_load::State::tainted(&high_load::Settings::default());
    assert!(!load_readings(restored, false).contains(&Reading::Calm));
}

fn disk_reading(policy: Policy, used: &[Option<u64>]) -> Reading {
    let (mut world, settings) =
        (World::of(&[]), high_disk::Settings { policy, ..Default::default() });
    let volumes: Vec<_> = used.iter().map(|it| it.map(volume)).collect();
    world.tick();
    world.judge(|interval, _| high_disk::State::default().read(&settings, &volumes, interval))
}

#[test]
fn high_disk_goes_by_any_disk_or_by_all_and_an_unread_one_decides_nothing() {
    use Reading::{Between, Calm};
    let full = Reading::Above(Cause::DiskFull);
    for (used, by_max, by_min) in [
        ([Some(95), Some(95)], full, full),
        ([Some(95), Some(50)], full, Calm),
        ([Some(95), Some(88)], full, Between),
        ([Some(88), Some(50)], Between, Calm),
        ([Some(50), None], Between, Calm),
        ([Some(95), None], full, Between),
    ] {
        assert_eq!([Policy::Max, Policy::Min].map(|it| disk_reading(it, &used)), [by_max, by_min]);
    }
}

#[test]
fn low_resource_uses_the_published_levels_scaled_down_for_a_small_node() {
    let size =
        |cpu, mib| Resources { cpu_millicores: Millicores(cpu), memory_bytes: Bytes::mib(mib) };
    let (large, small, low) =
        (size(48_000, 262_144), size(2000, 2048), Reading::Above(Cause::LowCapacity));
    for (capacity, physical, expected) in [
        (size(900, 9000), large, low),
        (size(9000, 1900), large, low),
        (size(1200, 9000), large, Reading::Between),
        (size(1500, 3000), large, Reading::Calm),
        (size(900, 900), small, Reading::Calm),
    ] {
        let mut state = low_resource::State::default();
        let mut read = |time| state.read(&Default::default(), capacity, physical, at(time));
        assert_ne!(read(0.0), low);
        assert_eq!(read(30.0), expected);
    }
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_signal_that_hovers_around_the_threshold_makes_one_transition(used in vec(86..95_u64, 1..40)) {
        let mut latch = Latch::default();
        let mut step = |used| latch.step(disk_reading(Policy::Max, &[Some(used)]), Span::secs(0), at(0.0));
        let changes = used.iter().filter_map(|used| step(*used)).count();
        prop_assert_eq!(changes, usize::from(used.iter().any(|used| *used > 90)));
    }
}
