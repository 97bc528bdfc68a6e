use levee_policies::capacity::{
    Alarm, Capacity, Input, Model, Resources, Settings, State, Use, Verdict, step,
};
use levee_policies::units::{Bytes, Millicores, Percent};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixtures::{at, seeded};

const GB: u64 = 1_000_000_000;

fn size(cores: u64, gb: u64) -> Resources {
    Resources { cpu_millicores: Millicores(cores * 1000), memory_bytes: Bytes(gb * GB) }
}

struct Node {
    settings: Settings,
    state: State,
    input: Input<'static>,
    second: u32,
}

impl Node {
    fn new(model: Model, physical: Resources) -> Self {
        let input = Input {
            physical,
            architecture: "x86_64",
            reserve: Bytes(5 * GB),
            cpu: Use::default(),
            memory: Use::default(),
            seconds: 1.0,
            cpu_alarm: None,
            memory_alarm: None,
            tainted: false,
            time: jiff::Timestamp::UNIX_EPOCH,
        };
        Self {
            settings: Settings { model, ..Settings::default() },
            state: State::default(),
            input,
            second: 0,
        }
    }

    /// A hundred cores, at the ceiling of two hundred.
    fn grown() -> Self {
        let mut node = Self::new(Model::Ratio, size(100, 100));
        node.run(600);
        node
    }

    fn using(&mut self, node: f64, offline: f64) -> &mut Self {
        self.input.cpu = Use { node, offline, ..Use::default() };
        self
    }

    fn run(&mut self, seconds: u32) -> Capacity {
        let second = |_| {
            self.second += 1;
            step(&mut self.state, &self.settings, &self.input, at(self.second.into()))
        };
        (0..seconds).map(second).fold(None, |_, last| last).unwrap_or_else(|| panic!("no capacity"))
    }

    fn cores(&mut self, seconds: u32) -> f64 {
        self.run(seconds).offered.cpu_millicores.cores()
    }
}

#[test]
fn an_idle_node_grows_to_the_published_ceiling() {
    for (physical, ceiling) in [
        (size(48, 256), size(96, 384)),
        (size(96, 256), size(192, 384)),
        (size(96, 384), size(192, 576)),
    ] {
        assert_eq!(Node::new(Model::Ratio, physical).run(3600).offered, ceiling);
    }
}

#[test]
fn the_verdict_goes_by_use_offline_share_and_architecture() {
    for (architecture, node, offline, expected) in [
        ("x86_64", 69.0, 69.0, Verdict::OverCommit),
        ("x86_64", 70.0, 40.0, Verdict::DropOff),
        ("x86_64", 95.0, 10.0, Verdict::Keep),
        ("aarch64", 89.0, 80.0, Verdict::OverCommit),
        ("aarch64", 90.0, 80.0, Verdict::DropOff),
    ] {
        let mut host = Node::new(Model::Ratio, size(100, 100));
        host.input.architecture = architecture;
        let capacity = host.using(node, offline).run(21);
        assert_eq!(
            (capacity.cpu_verdict, capacity.memory_verdict),
            (expected, Verdict::OverCommit)
        );
    }
    let mut settings = Settings::default();
    (settings.cpu.overcommit_below, settings.cpu_by_arch.aarch64) =
        (Some(Percent(50.0)), Some(Percent(60.0)));
    assert_eq!(["x86_64", "aarch64"].map(|it| settings.cpu_threshold(it).0), [50.0, 60.0]);
}

#[test]
fn an_increase_waits_for_the_interval_and_a_decrease_does_not() {
    let mut node = Node::new(Model::Ratio, size(100, 100));
    assert_eq!(
        [node.cores(60), node.cores(1), node.cores(59), node.cores(1)],
        [100.0, 110.0, 110.0, 121.0]
    );
    assert_eq!(node.using(90.0, 60.0).cores(10), 108.9);
    assert_eq!(node.cores(600), 100.0, "the floor");
}

#[test]
fn harm_lowers_capacity_at_once_and_below_the_floor_and_it_recovers() {
    let mut node = Node::grown();
    node.input.cpu_alarm = Some(Alarm::Harm);
    assert_eq!([node.cores(1), node.cores(1)], [180.0, 180.0]);
    assert!(node.cores(600) < 1.0);
    assert_eq!(node.run(1).offered.memory_bytes, Bytes(150 * GB));
    node.input.cpu_alarm = None;
    assert_eq!(node.using(90.0, 0.0).cores(900), 100.0, "Keep goes back to the floor");
    node.using(0.0, 0.0);
    assert_eq!(node.cores(1500), 200.0);
}

#[test]
fn a_taint_offers_nothing_and_loses_nothing() {
    let mut node = Node::grown();
    node.input.tainted = true;
    assert_eq!(node.run(300).offered, size(0, 0));
    node.input.tainted = false;
    assert_eq!(node.cores(1), 200.0);
}

#[test]
fn the_reclaimed_model_leaves_dedicated_cores_recent_peaks_and_a_reservation() {
    let mut node = Node::new(Model::Reclaimed, size(100, 100));
    let with_online = |online: f64| Use {
        node: online + 12.0,
        offline: 10.0,
        dedicated: 8.0,
        dedicated_used: 2.0,
    };
    node.input.cpu = with_online(20.0);
    assert_eq!(node.run(601).offered, size(100 - 8 - 20 - 5, 95));
    for (online, seconds, expected, why) in [
        (21.0, 600, 67.0, "within the dead band"),
        (50.0, 20, 67.0, "a peak above the percentile"),
        (50.0, 30, 37.0, "a longer one"),
        (20.0, 500, 37.0, "still in the window"),
        (20.0, 100, 67.0, "forgotten"),
    ] {
        node.input.cpu = with_online(online);
        assert_eq!(node.cores(seconds), expected, "{why}");
    }
}

#[test]
fn gain_is_the_overcommitted_share_of_offline_use_and_never_negative() {
    let capacity = Node::grown().using(60.0, 40.0).run(20);
    assert_eq!(capacity.gain(size(160, 100)), size(15, 0));
    assert_eq!([capacity.gain(size(50, 50)), capacity.gain(size(0, 0))], [size(0, 0); 2]);
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, ..seeded() })]

    #[test]
    fn without_harm_capacity_keeps_within_its_bounds_and_rises_only_on_overcommit(
        phases in vec((0.0..100.0, 0.0..1.0, any::<bool>(), 1..100_u32), 1..20),
    ) {
        let (mut node, mut before) = (Node::new(Model::Ratio, size(100, 100)), 100.0);
        for (used, share, warning, seconds) in phases {
            node.using(used, used * share).input.cpu_alarm = warning.then_some(Alarm::Warning);
            for _ in 0..seconds {
                let capacity = node.run(1);
                let cores = capacity.offered.cpu_millicores.cores();
                prop_assert!((100.0..=200.0).contains(&cores));
                prop_assert!(cores <= before || capacity.cpu_verdict == Verdict::OverCommit);
                before = cores;
            }
        }
    }
}

#[test]
fn a_service_that_loads_its_data_as_the_agent_starts_lowers_capacity_only_meanwhile() {
    let mut node = Node::new(Model::Reclaimed, size(100, 100));
    assert_eq!(node.using(100.0, 0.0).cores(15), 0.0);
    assert_eq!(node.using(10.0, 0.0).cores(20), 85.0);
    assert_eq!((0..60).map(|_| node.cores(10)).reduce(f64::min), Some(85.0));
}
