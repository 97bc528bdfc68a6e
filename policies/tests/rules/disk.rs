use levee_policies::contention::disk::{Settings, State, step};
use levee_policies::snapshot::{Device, Direction, Disk, Limit, Transfers};
use levee_policies::throttle::{Lift, Notice, Outcome};
use levee_policies::units::Bytes;

use crate::fixtures::{id, victims};
use crate::world::{World, add, limit};

const DEVICE: &str = "8:0";
const BLOCK: f64 = 65536.0;

/// A disk of `capacity` requests a second, on which latency soars once it is 95% used.
struct Bench {
    world: World,
    settings: Settings,
    state: State,
    last: Outcome,
    capacity: f64,
    /// What the service and the job ask for.
    service: f64,
    job: f64,
    direction: Direction,
    quiet_latency: f64,
    /// The service all but stops while the job is capped.
    shares_a_journal: bool,
    caps_work: bool,
    harmed_seconds: u32,
    lifts: Vec<Lift>,
}

impl Bench {
    /// After five seconds in which the service has had the disk to itself, unless `cold`.
    fn new(capacity: f64, service: f64, cold: bool) -> Self {
        let (settings, state, last, lifts) = Default::default();
        let mut bench = Self {
            world: World::of(&["job"]),
            settings,
            state,
            last,
            capacity,
            service,
            job: 0.0,
            direction: Direction::Read,
            quiet_latency: 0.001,
            shares_a_journal: false,
            caps_work: true,
            harmed_seconds: 0,
            lifts,
        };
        bench.run(if cold { 0 } else { 5 });
        Self { job: f64::MAX, ..bench }
    }

    fn cap(&self) -> Option<f64> {
        match limit(&self.last, "job")? {
            Limit::Disk { bytes_per_second, .. } => Some(bytes_per_second.0 as f64 / BLOCK),
            other => panic!("{other}"),
        }
    }

    /// Returns the victims.
    fn run(&mut self, seconds: u32) -> Vec<String> {
        let mut evicted = Vec::new();
        for _ in 0..seconds {
            self.world.tick();
            self.transfer();
            self.last =
                self.world.judge(|it, context| step(&mut self.state, &self.settings, it, context));
            assert!(limit(&self.last, "service").is_none());
            let lift =
                |it: &Notice| if let Notice::Lifted(_, why) = it { Some(*why) } else { None };
            self.lifts.extend(self.last.notices.iter().filter_map(lift));
            evicted.extend(victims(&self.last.evictions).into_iter().map(String::from));
        }
        evicted
    }

    fn transfer(&mut self) {
        let cap = self.cap().filter(|_| self.caps_work);
        let job = self.job.min(cap.unwrap_or(f64::MAX));
        let saturated = job + self.service > 0.95 * self.capacity;
        self.harmed_seconds += u32::from(saturated);
        let (service, latency) = match (saturated, self.shares_a_journal && self.cap().is_some()) {
            (true, _) => (self.service / 5.0, 0.1),
            (false, true) => (self.service / 50.0, self.quiet_latency),
            (false, false) => (self.service, self.quiet_latency),
        };
        let job = job.min(self.capacity - service);
        let count = |total: &mut Transfers, requests: f64| {
            total.operations += requests as u64;
            total.bytes = total.bytes + Bytes((requests * BLOCK) as u64);
            add(&mut total.latency_seconds, requests.floor() * latency);
        };
        for (name, requests) in [("job", job), ("service", service)] {
            let new = Disk { device: DEVICE.into(), read: Transfers::NONE, write: Transfers::NONE };
            let disks = self.world.get(name).signals.disks.get_or_insert_default();
            disks.resize(1, new);
            let Disk { read, write, .. } = &mut disks[0];
            count(if self.direction == Direction::Read { read } else { write }, requests);
        }
        let new = Device { busy_seconds: 0.0, transfers: Transfers::NONE };
        let device = self.world.now.devices.entry(DEVICE.into()).or_insert(new);
        device.busy_seconds += (job + service) / self.capacity;
        count(&mut device.transfers, job + service);
    }
}

#[test]
fn finds_most_of_the_spare_rate_on_any_disk_without_going_back_into_harm() {
    for (capacity, service) in [(120.0, 10.0), (500.0, 50.0), (500.0, 200.0), (400_000.0, 20_000.0)]
    {
        let mut bench = Bench::new(capacity, service, false);
        assert!(bench.run(240).is_empty());
        let kept = bench.cap().unwrap() / (capacity - service);
        assert!(
            kept > 0.6 && bench.harmed_seconds <= 8,
            "{capacity}: {kept}, {}",
            bench.harmed_seconds
        );
    }
}

#[test]
fn tries_higher_after_a_long_calm_and_lifts_a_cap_that_is_not_reached() {
    let mut bench = Bench::new(500.0, 50.0, false);
    bench.run(60);
    (bench.capacity, bench.job) = (5000.0, 1000.0);
    bench.run(420);
    assert_eq!((bench.cap(), &bench.lifts[..]), (None, &[Lift::NeedEnded][..]));
}

#[test]
fn lifts_once_online_work_has_left_the_disk() {
    let mut bench = Bench::new(500.0, 50.0, false);
    bench.run(20);
    bench.service = 0.0;
    bench.run(29);
    assert!(bench.cap().is_some());
    bench.run(1);
    assert_eq!(bench.cap(), None);
}

#[test]
fn slowness_that_offline_work_has_no_part_in_is_left_alone() {
    let mut bench = Bench::new(500.0, 50.0, false);
    (bench.service, bench.job) = (2000.0, 20.0);
    for _ in 0..30 {
        bench.run(1);
        assert_eq!(bench.cap(), None);
    }
}

#[test]
fn with_no_baseline_a_trial_tells_harm_from_a_disk_that_is_always_slow() {
    let mut harmed = Bench::new(500.0, 50.0, true);
    harmed.run(20);
    assert!(harmed.cap() > Some(300.0) && harmed.lifts.is_empty());

    let mut slow = Bench { quiet_latency: 0.1, ..Bench::new(500.0, 50.0, true) };
    slow.run(200);
    assert_eq!((slow.cap(), &slow.lifts[..]), (None, &[Lift::NoHelp][..]));
}

#[test]
fn a_cap_that_halves_online_writes_is_withdrawn_for_a_while() {
    let mut bench = Bench::new(500.0, 50.0, true);
    (bench.direction, bench.shares_a_journal, bench.job) = (Direction::Write, true, 0.0);
    bench.run(5);
    bench.job = f64::MAX;
    assert!(bench.run(280).is_empty());
    assert_eq!((bench.cap(), &bench.lifts[..]), (None, &[Lift::MadeItWorse][..]));
}

#[test]
fn evicts_only_when_the_floor_brings_no_relief() {
    let mut bench = Bench::new(500.0, 200.0, false);
    bench.settings.floor.0 = 90.0;
    assert!(bench.run(6).is_empty());
    assert_eq!(bench.run(5), ["job"]);
}

/// A recording could not hold an infinite figure.
#[test]
fn the_state_stays_finite_through_a_calm_day_after_a_cap() {
    let mut bench = Bench::new(500.0, 50.0, false);
    bench.run(20);
    assert!(bench.cap().is_some());

    bench.job = 0.0;
    bench.run(86_400);

    assert!(!format!("{:?}", bench.state).contains("inf"));
}

#[test]
fn a_cap_that_failed_or_has_no_effect_is_no_grounds_for_eviction() {
    let (device, direction) = (DEVICE.into(), Direction::Read);
    let any_cap = Limit::Disk { device, direction, bytes_per_second: Bytes(1) };
    for failed_limits in [vec![(id("job"), any_cap)], Vec::new()] {
        let mut bench = Bench { caps_work: false, ..Bench::new(500.0, 50.0, false) };
        bench.world.now.failed_limits = failed_limits;
        assert!(bench.run(300).is_empty() && bench.last.unrelieved);
    }
}

#[test]
fn the_next_job_of_a_queue_is_born_with_the_cap_until_the_need_ends() {
    let mut bench = Bench::new(500.0, 50.0, false);
    bench.run(30);
    assert_eq!(Some(&bench.last.for_newborns[0]), limit(&bench.last, "job"));

    bench.world.tick();
    bench.world.replace("job", "next");
    let outcome =
        bench.world.judge(|it, context| step(&mut bench.state, &bench.settings, it, context));
    assert_eq!(limit(&outcome, "next"), Some(&outcome.for_newborns[0]));

    bench.world.replace("next", "job");
    bench.job = 0.0;
    bench.run(60);
    assert!(bench.last.for_newborns.is_empty() && bench.cap().is_none());
}
