use std::f64::consts::TAU;
use std::time::Duration;

use fastrand::Rng;
use jiff::Timestamp;
use levee_policies::capacity::trace::Series;
use levee_policies::capacity::{
    Capacity, Chance, Input, Model, Resources, Settings, State, Use, backtest, step,
    with_cpu_as_memory,
};
use levee_policies::units::{Bytes, Millicores, Name};

use crate::fixtures::at;

const DAY: usize = 288;

/// The use of a service that is busy from 9:00 to 18:00 on weekdays, in percent.
fn office(slot: usize) -> f64 {
    if (108..216).contains(&(slot % DAY)) && slot / DAY % 7 < 5 { 55.0 } else { 15.0 }
}

fn wave(slot: usize) -> f64 {
    30.0 + 15.0 * (slot as f64 / DAY as f64 * TAU).sin()
}

/// Returns the misses of the reclaimed and the forecast model, and how far the forecast's mean offer
/// is below the oracle's, over four weeks with noise.
fn score(shape: impl Fn(usize) -> Option<f64>) -> (f64, f64, f64) {
    let mut rng = Rng::with_seed(7);
    let peaks = (0..28 * DAY).map(|slot| Some(shape(slot)? + 3.0 * rng.f64())).collect();
    let series = Series { name: Name::new("cpu"), start: Timestamp::UNIX_EPOCH, peaks };
    let result = backtest::run(&series, 100.0, Duration::from_secs(1800)).unwrap();
    let [_, reclaimed, forecast] = &result.models[..] else { panic!() };
    (
        reclaimed.miss_percent,
        forecast.miss_percent,
        result.oracle_offer_percent - forecast.mean_offer_percent,
    )
}

#[test]
fn few_peaks_are_missed_and_little_is_given_up_whatever_happens_to_the_service() {
    let summer_time = |slot| Some(office(if slot > 16 * DAY { slot + 12 } else { slot }));
    let shifted = |slot| Some(wave(slot) * if slot > 10 * DAY { 1.8 } else { 1.0 });
    let with_gaps = |slot| (slot % 997 > 40 && slot / DAY != 12).then(|| office(slot));
    let shapes: [&dyn Fn(usize) -> Option<f64>; 5] =
        [&|slot| Some(office(slot)), &|slot| Some(wave(slot)), &summer_time, &shifted, &with_gaps];
    for (index, shape) in shapes.into_iter().enumerate() {
        let (_, misses, given_up) = score(shape);
        assert!(
            misses <= 2.0 && given_up <= 10.0,
            "shape {index}: {misses}% missed, {given_up} points"
        );
    }
}

#[test]
fn it_sees_coming_the_peaks_that_recent_use_does_not_show() {
    let (reclaimed, forecast, _) = score(|slot| Some(if slot % 48 < 8 { 50.0 } else { 10.0 }));
    assert!(reclaimed > 10.0 && forecast < 2.0, "{reclaimed} and {forecast}");
}

/// A node of 100 cores and 100 GB, measured each minute, whose CPU and memory follow `office`.
struct Node {
    settings: Settings,
    state: State,
    minute: usize,
    /// How far the wall clock is wrong, in seconds.
    clock_error: i64,
    offline: f64,
}

impl Node {
    fn new(model: Model) -> Self {
        let settings = Settings { model, ..Settings::default() };
        Self { settings, state: State::default(), minute: 0, clock_error: 0, offline: 0.0 }
    }

    /// Runs until this hour of this day, and returns the capacity then.
    fn until(&mut self, day: usize, hour: f64) -> Capacity {
        let minutes = self.minute..day * 1440 + (hour * 60.0) as usize;
        minutes
            .map(|_| self.step())
            .fold(None, |_, last| last)
            .unwrap_or_else(|| panic!("no capacity"))
    }

    fn step(&mut self) -> Option<Capacity> {
        let (online, offline) = (office(self.minute / 5), self.offline);
        self.minute += 1;
        let seconds = self.minute as i64 * 60;
        let input = Input {
            physical: Resources {
                cpu_millicores: Millicores(100_000),
                memory_bytes: Bytes(100_000_000_000),
            },
            architecture: "x86_64",
            reserve: Bytes(5_000_000_000),
            cpu: Use { node: online + offline / 4.0, offline: offline / 4.0, ..Use::default() },
            memory: Use {
                node: (online + offline) * 1e9,
                offline: offline * 1e9,
                ..Use::default()
            },
            seconds: 60.0,
            cpu_alarm: None,
            memory_alarm: None,
            tainted: false,
            time: Timestamp::from_second(seconds + self.clock_error).ok()?,
        };
        step(&mut self.state, &self.settings, &input, at(seconds as f64))
    }

    fn cores(&mut self, day: usize, hour: f64) -> f64 {
        self.until(day, hour).offered.cpu_millicores.cores().round()
    }
}

#[test]
fn it_offers_what_the_reclaimed_model_does_until_it_knows_enough() {
    let (mut forecast, mut reclaimed) = (Node::new(Model::Forecast), Node::new(Model::Reclaimed));
    for (day, hour) in [(0, 8.8), (0, 12.0), (1, 8.8), (1, 20.0)] {
        assert_eq!(forecast.until(day, hour).offered, reclaimed.until(day, hour).offered);
        assert_eq!(forecast.state.outlook().cpu, None);
    }
    assert_eq!((forecast.cores(3, 8.8), reclaimed.cores(3, 8.8)), (45.0, 80.0));
}

#[test]
fn the_offer_falls_before_a_weekdays_peak_and_not_at_the_weekend_and_survives_a_restart() {
    let mut node = Node::new(Model::Forecast);
    node.until(21, 3.0);
    let stored = serde_json::to_string(&node.state.history()).unwrap();
    assert!(stored.len() < 100_000, "{} bytes", stored.len());
    node.state = State::default();
    node.state.restore_history(serde_json::from_str(&stored).unwrap());
    node.minute += 30;

    assert_eq!(
        [node.cores(21, 8.0), node.cores(21, 8.7), node.cores(21, 19.0)],
        [85.0, 45.0, 85.0]
    );
    assert_eq!((node.until(22, 8.7).offered.memory_bytes.0 as f64 / 1e9).round(), 40.0);
    assert_eq!(node.cores(26, 8.7), 85.0);

    node.settings.horizon = "2h".parse().unwrap();
    assert_eq!([node.cores(28, 6.5), node.cores(28, 7.2)], [85.0, 45.0]);
}

#[test]
fn a_clock_that_is_wrong_for_a_while_costs_no_history_and_one_that_stays_wrong_is_believed() {
    let mut node = Node::new(Model::Forecast);
    node.until(9, 1.0);
    for (hour, error) in [(2.0, -86_400 * 3000), (4.0, 86_400 * 3000), (6.0, -900)] {
        node.clock_error = error;
        node.until(9, hour - 0.9);
        assert_eq!(node.state.outlook().cpu, None);
        node.clock_error = 0;
        node.until(9, hour + 1.0);
    }
    assert_eq!(node.cores(9, 8.7), 45.0);

    node.clock_error = -7 * 86_400 * 100;
    assert_eq!(node.cores(15, 8.7), 45.0);
}

#[test]
fn a_full_node_keeps_its_offer_and_reports_its_chance_of_reclaiming_and_its_stranded_cpu() {
    let mut node = Node::new(Model::Forecast);
    node.until(21, 1.0);
    node.offline = 78.0;

    assert_eq!(node.until(21, 8.0).offered.memory_bytes.0 / 1_000_000_000, 80);
    let outlook = node.state.outlook();
    assert_eq!(outlook.reclaim_chance(), Some(Chance::Low));
    // Of 65.5 idle cores, the 2 GB that are left would feed half of one.
    assert_eq!(outlook.stranded_millicores.cores().round(), 65.0);

    node.until(21, 8.7);
    assert_eq!(node.state.outlook().reclaim_chance(), Some(Chance::High));
    assert!(node.state.outlook().memory.unwrap().miss_ratio < Some(0.02));
}

#[test]
fn for_a_scheduler_that_ignores_cpu_less_cpu_means_less_memory() {
    let size = |cores: u64, gigabytes: u64| Resources {
        cpu_millicores: Millicores(cores * 1000),
        memory_bytes: Bytes(gigabytes * 1_000_000_000),
    };
    let capacity = Capacity { configured: size(40, 20), ..Node::new(Model::Ratio).until(0, 1.0) };
    let offered = |cores, gigabytes| with_cpu_as_memory(size(cores, gigabytes), &capacity);
    assert_eq!(
        [offered(40, 20), offered(10, 20), offered(0, 20)],
        [size(40, 20), size(10, 5), size(0, 0)]
    );
    assert_eq!([offered(40, 150), offered(200, 150)], [size(40, 40), size(200, 150)]);
}
