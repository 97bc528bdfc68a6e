use std::sync::Arc;
use std::time::Duration;

use levee_policies::contention::cpu::{LongWaits, Settings, State, step};
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Core, CpuLayout, Histogram, Limit};
use levee_policies::throttle::{Lift, Notice, Outcome};
use levee_policies::units::CpuList;
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixtures::{at, id, seeded};
use crate::world::{World, add, limit};

/// A node with two threads in each core, numbered in pairs.
fn layout(cpus: u16, in_each_cache: u16, in_each_node: u16) -> CpuLayout {
    let core = |first: u16| Core {
        cpus: CpuList([first, first + 1].into()),
        cache: first - first % in_each_cache,
        numa_node: (first / in_each_node).into(),
    };
    CpuLayout { cores: (0..cpus).step_by(2).map(core).collect(), dedicated: Vec::new() }
}

struct Host {
    world: World,
    settings: Settings,
    state: State,
    last: Outcome,
}

impl Host {
    fn new(layout: CpuLayout) -> Self {
        let (mut world, (settings, state, last)) = (World::of(&["job"]), Default::default());
        world.now.cpu_layout = Some(Arc::new(layout));
        Self { world, settings, state, last }
    }

    /// A second in which the service uses these cores, in a hundred time slices each, of which `long` follow a long wait.
    fn second(&mut self, cores: f64, long: u64) -> Option<String> {
        self.world.tick();
        let service = self.world.get("service");
        service.cpu.iter_mut().for_each(|cpu| cpu.used_seconds += cores);
        let waits = Arc::make_mut(service.signals.waits.get_or_insert_default());
        for histogram in [&mut waits.all, &mut waits.behind_offline] {
            histogram.0[0] += (100.0 * cores) as u64;
            histogram.0[5] += long;
        }
        let job = self.world.get("job");
        job.cpu.iter_mut().for_each(|cpu| cpu.used_seconds += 1.0);
        add(&mut job.signals.wait_caused_seconds, long as f64 * 0.003);
        self.last = self
            .world
            .judge(|interval, context| step(&mut self.state, &self.settings, interval, context));
        self.pool()
    }

    fn seconds(&mut self, count: u32, cores: f64, long: u64) -> Option<String> {
        (0..count).fold(None, |_, _| self.second(cores, long))
    }

    fn report(&mut self, cpu: u16, allowed_cpus: usize, hit_cpu_limit: bool) -> Option<String> {
        let [service, blocker] =
            ["service", "job"].map(|name| self.world.get(name).workload.clone());
        let at = at(f64::from(self.world.second) + 0.5);
        let waits = LongWaits { service, blocker, cpu, allowed_cpus, hit_cpu_limit, at };
        self.state.on_long_waits(&self.settings, &waits, &mut self.last);
        self.pool()
    }

    fn pool(&self) -> Option<String> {
        match &self.last.shared[..] {
            [Limit::CpuPool { cpus }] => Some(cpus.to_string()),
            [] => None,
            other => panic!("{other:?}"),
        }
    }
}

fn cpus(list: &str) -> Option<String> {
    Some(list.into())
}

#[test]
fn a_busy_service_without_a_tail_takes_no_pool() {
    let mut host = Host::new(layout(32, 32, 32));
    assert_eq!(host.seconds(5, 10.0, 9), None, "under one in a hundred");
    assert_eq!(host.seconds(5, 0.1, 4), None, "too few to be more than chance");
    assert_eq!(host.report(0, 32, true), None, "the service's own quota");
}

#[test]
fn a_nodes_daemon_takes_no_pool_for_long_waits_or_for_cpus_of_its_own() {
    for (dedicated, long_waits) in [(vec![], 20), (vec![(id("service"), CpuList([0].into()))], 0)] {
        let mut host = Host::new(CpuLayout { dedicated, ..layout(4, 4, 4) });
        host.world.now.node_daemons = [id("service")].into();
        assert_eq!(host.seconds(5, 1.0, long_waits), None);

        host.world.now.node_daemons.clear();
        assert_eq!(host.second(1.0, long_waits), cpus("2-3"));
    }
}

#[test]
fn a_report_just_after_a_second_at_the_services_own_quota_takes_no_pool() {
    let mut host = Host::new(layout(4, 4, 4));
    host.second(1.0, 0);
    host.world.tick();
    host.world.get("service").cpu.iter_mut().for_each(|cpu| cpu.throttled_periods += 10);
    host.world.judge(|interval, context| step(&mut host.state, &host.settings, interval, context));
    assert_eq!(host.report(0, 4, false), None);

    host.second(1.0, 0);
    assert_eq!(host.report(0, 4, false), cpus("2-3"));
}

#[test]
fn the_pool_leaves_the_peak_and_the_buffer_and_follows_them_down_at_once_and_up_slowly() {
    let mut host = Host::new(layout(32, 32, 32));
    assert_eq!(host.second(4.0, 20), cpus("8-31"));
    assert!(matches!(&host.last.notices[..], [Notice::Throttled(it, case)]
        if it.workload.id == id("job") && case.figures.tail_wait_seconds == Some(0.002)));

    assert_eq!(host.second(16.0, 0), cpus("20-31"));
    assert_eq!(host.seconds(29, 4.0, 0), cpus("20-31"));
    assert_eq!(host.seconds(5, 4.0, 0), cpus("18-31"));
    assert_eq!(host.seconds(60, 4.0, 0), cpus("8-31"));
}

#[test]
fn a_report_shrinks_the_pool_between_ticks_once_and_never_below_half() {
    let mut host = Host::new(layout(32, 32, 32));
    host.second(4.0, 0);
    assert_eq!(host.report(3, 32, false), cpus("8-31"));
    assert_eq!(host.report(9, 32, false), cpus("12-31"));
    assert_eq!(host.second(4.0, 20), cpus("12-31"), "the tick sees the same waits");

    assert_eq!(host.seconds(20, 4.0, 20), cpus("20-31"));
    assert!(!host.state.can_shrink_pool(&host.settings) && host.last.throttles.is_empty());
}

#[test]
fn harm_never_makes_the_pool_larger() {
    let mut host = Host::new(layout(64, 64, 64));
    host.settings.ease_every.0 = Duration::from_secs(100);
    assert_eq!(host.second(52.0, 100), cpus("60-63"));
    host.seconds(31, 10.0, 0);
    assert_eq!(host.second(10.0, 100), cpus("60-63"));
}

#[test]
fn it_is_lifted_once_the_service_is_idle_or_has_long_been_well() {
    for (seconds, cores, why) in [(5, 0.0, Lift::NeedEnded), (600, 1.0, Lift::Expired)] {
        let mut host = Host::new(layout(8, 8, 8));
        host.second(1.0, 20);
        assert!(host.seconds(seconds - 1, cores, 0).is_some());
        assert_eq!(host.second(cores, 0), None);
        assert!(matches!(host.last.notices[..], [Notice::Lifted(_, lift)] if lift == why));
    }
}

#[test]
fn it_keeps_away_from_where_the_service_runs_and_from_the_cpus_it_is_pinned_to() {
    let mut host = Host::new(layout(8, 8, 8));
    host.second(1.0, 0);
    assert_eq!(host.report(7, 8, false), cpus("0-5"));
    assert_eq!(host.report(0, 1, false), cpus("2-5"));
}

#[test]
fn it_gives_up_a_cache_domain_that_it_would_barely_share() {
    assert_eq!(Host::new(layout(32, 8, 32)).second(2.0, 20), cpus("8-31"));
    assert_eq!(Host::new(layout(32, 16, 32)).second(2.0, 20), cpus("6-31"));
}

#[test]
fn a_busy_dedicated_service_keeps_its_siblings_and_its_numa_node_without_any_harm() {
    for (in_each_node, expected) in [(8, "0-7"), (16, "0-9,12-15")] {
        let dedicated = vec![(id("service"), CpuList([10].into()))];
        let mut host = Host::new(CpuLayout { dedicated, ..layout(16, 8, in_each_node) });
        assert_eq!(host.second(0.0, 0), None);
        assert_eq!(host.second(0.5, 0), cpus(expected));
        assert_eq!(host.seconds(5, 0.0, 0), None);
    }
}

#[test]
fn at_one_core_long_waits_bring_a_quota_but_no_eviction() {
    let mut host = Host::new(layout(4, 4, 4));
    for _ in 0..200 {
        assert_eq!(host.second(1.0, 20), cpus("2-3"));
        assert!(host.last.evictions.is_empty());
    }
    assert!(limit(&host.last, "job").is_some());
}

#[test]
fn there_is_no_pool_if_it_is_off_or_the_host_cannot_have_one_and_no_quota_from_an_observed_one() {
    let mut host = Host::new(layout(4, 4, 4));
    host.settings.mode = Mode::Observe;
    assert!(host.seconds(10, 1.0, 20).is_some() && host.last.throttles.is_empty());
    host.settings.pool = false;
    assert_eq!(host.second(1.0, 20), None);
    (host.settings.pool, host.world.now.cpu_layout) = (true, None);
    assert_eq!((host.second(1.0, 20), host.report(0, 4, false)), (None, None));
}

#[test]
fn the_99th_percentile_is_the_end_of_its_bucket() {
    let p99 = |short, long| Histogram([short, 0, 0, 0, 0, long, 0, 0, 0, 0, 0]).p99();
    assert_eq!(
        [p99(0, 0), p99(99, 1), p99(98, 2)],
        [None, Some(Duration::from_micros(125)), Some(Duration::from_millis(4))]
    );
}

proptest! {
    #![proptest_config(seeded())]

    #[test]
    fn a_pool_is_always_some_whole_cores_but_never_all(seconds in vec((0.0..20.0, 0..60_u64, 0..32_u16), 1..40)) {
        let mut host = Host::new(layout(16, 4, 8));
        for (cores, long, cpu) in seconds {
            for pool in [host.second(cores, long), host.report(cpu, 1, cpu >= 16)].into_iter().flatten() {
                let CpuList(pool) = pool.parse().unwrap();
                prop_assert!((2..16).contains(&pool.len()) && pool.iter().all(|cpu| pool.contains(&(cpu ^ 1))));
            }
        }
    }
}
