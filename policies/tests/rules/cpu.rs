use levee_policies::contention::cpu::{Settings, State, step};
use levee_policies::decision::Rule;
use levee_policies::eviction::Budget;
use levee_policies::settings::Mode;
use levee_policies::snapshot::Limit;
use levee_policies::throttle::{Notice, Outcome};
use levee_policies::units::{Millicores, Name};
use proptest::collection::vec;
use proptest::prelude::*;

use crate::fixtures::{at, id, priority, protected, seeded, victims};
use crate::properties::policy;
use crate::world::{World, add, limit};

/// Each job takes what its quota allows, and the service waits for `exposure` of that.
struct Contest {
    world: World,
    settings: Settings,
    state: State,
    last: Outcome,
    exposure: f64,
    at_own_quota: bool,
    quotas_work: bool,
}

impl Contest {
    fn new(world: World) -> Self {
        let (settings, state, last) = Default::default();
        Self { world, settings, state, last, exposure: 1.0, at_own_quota: false, quotas_work: true }
    }

    fn with_high_floor(world: World) -> Self {
        let settings = Settings { floor: Millicores(1000), ..Settings::default() };
        Self { settings, ..Self::new(world) }
    }

    fn quota(&self, job: &str) -> Option<f64> {
        match limit(&self.last, job)? {
            Limit::Cpu { quota_millicores } => Some(quota_millicores.cores()),
            other => panic!("{other}"),
        }
    }

    fn second(&mut self, wants: &[(&str, f64)]) -> &Outcome {
        self.world.tick();
        self.compete(wants)
    }

    /// The rest of a second that has begun.
    fn compete(&mut self, wants: &[(&str, f64)]) -> &Outcome {
        let throttled = u64::from(self.at_own_quota);
        self.world.get("service").cpu.iter_mut().for_each(|it| it.throttled_periods += throttled);
        for (job, wanted) in wants {
            let used = wanted.min(self.quota(job).filter(|_| self.quotas_work).unwrap_or(f64::MAX));
            let sample = self.world.get(job);
            sample.cpu.iter_mut().for_each(|cpu| cpu.used_seconds += used);
            add(&mut sample.signals.wait_caused_seconds, used * self.exposure);
            let service = &mut self.world.get("service").signals;
            add(&mut service.waited_seconds, used * self.exposure);
            add(&mut service.waited_behind_offline_seconds, used * self.exposure);
        }
        self.last =
            self.world.judge(|it, context| step(&mut self.state, &self.settings, it, context));
        &self.last
    }

    /// The victims of these many seconds, each of which is then leaving.
    fn run(&mut self, seconds: u32, wants: &[(&str, f64)]) -> Vec<String> {
        let mut all = Vec::new();
        for _ in 0..seconds {
            all.extend(victims(&self.second(wants).evictions).into_iter().map(String::from));
            self.world.leaving = all.iter().map(|name| id(name)).collect();
        }
        all
    }
}

#[test]
fn tolerates_short_peaks() {
    let mut contest = Contest::new(World::of(&["job"]));
    for wanted in [2.0, 2.0, 0.0, 2.0, 2.0, 0.0] {
        assert!(contest.second(&[("job", wanted)]).throttles.is_empty());
    }
}

#[test]
fn squeezes_the_cause_just_enough_holds_steady_and_lifts_when_the_wait_ends() {
    let (mut contest, wants) =
        (Contest::new(World::of(&["hog", "mouse"])), [("hog", 3.0), ("mouse", 0.05)]);
    contest.exposure = 0.1;
    contest.run(3, &wants);
    assert!(contest.last.harm && contest.quota("mouse").is_none());

    for _ in 0..120 {
        assert!(!contest.second(&wants).harm);
        assert!((0.25..0.5).contains(&contest.quota("hog").unwrap()));
    }

    contest.exposure = 0.0;
    assert!(contest.run(20, &wants).is_empty());
    assert_eq!(contest.quota("hog"), None);
}

#[test]
fn a_service_at_its_own_quota_is_not_relieved() {
    let mut contest = Contest::new(World::of(&["job"]));
    contest.at_own_quota = true;
    assert!((0..20).all(|_| contest.second(&[("job", 2.0)]).throttles.is_empty()));
}

#[test]
fn evicts_the_lowest_priority_only_after_three_breaches_at_the_floor() {
    let jobs = [("dear", priority(5)), ("cheap", priority(0)), ("idle", priority(-9))];
    let (mut contest, wants) =
        (Contest::with_high_floor(World::with(&jobs)), [("dear", 2.0), ("cheap", 0.9)]);
    assert!(contest.run(11, &wants).is_empty());
    assert_eq!(contest.run(1, &wants), ["cheap"]);
    assert!(!contest.last.evictions[0].grace.is_zero());
}

#[test]
fn a_quota_that_failed_or_has_no_effect_is_no_grounds_for_eviction() {
    let any_quota = Limit::Cpu { quota_millicores: Millicores(1) };
    for (failed_limits, reports) in [(vec![(id("job"), any_quota)], 0), (Vec::new(), 1)] {
        let mut contest =
            Contest { quotas_work: false, ..Contest::with_high_floor(World::of(&["job"])) };
        contest.world.now.failed_limits = failed_limits;
        let mut notices = Vec::new();
        for _ in 0..120 {
            assert!(contest.second(&[("job", 3.0)]).evictions.is_empty());
            notices.append(&mut contest.last.notices);
        }
        assert_eq!(notices.iter().filter(|it| matches!(it, Notice::NoEffect(..))).count(), reports);
        assert!(contest.last.unrelieved);
    }
}

#[test]
fn the_floor_rises_with_the_number_of_cores() {
    let mut contest = Contest::new(World::of(&["job"]));
    contest.world.now.cpu.iter_mut().for_each(|cpu| cpu.cores = 128.0);
    contest.run(10, &[("job", 100.0)]);
    assert_eq!(contest.quota("job"), Some(1.28));
}

#[test]
fn the_next_job_of_a_queue_is_born_with_the_quota_until_the_need_ends() {
    let mut contest = Contest { exposure: 0.1, ..Contest::new(World::of(&["first"])) };
    contest.run(5, &[("first", 3.0)]);
    let learned = contest.quota("first");
    assert_eq!(Some(&contest.last.for_newborns[0]), limit(&contest.last, "first"));

    contest.world.tick();
    contest.world.replace("first", "second");
    contest.compete(&[("second", 0.3)]);
    assert_eq!(contest.quota("second"), learned);
    let notices = &contest.second(&[("second", 3.0)]).notices;
    assert!(
        matches!(&notices[..], [Notice::Throttled(_, case)] if case.figures.inherited.is_some())
    );

    contest.run(60, &[]);
    assert!(contest.last.for_newborns.is_empty() && contest.last.throttles.is_empty());
}

#[test]
fn a_leaving_victims_share_of_the_wait_claims_nobody_else() {
    let mut contest = Contest::with_high_floor(World::of(&["first", "second"]));
    contest.exposure = 0.04;
    assert_eq!(contest.run(50, &[("first", 1.0), ("second", 0.9)]), ["first"]);
}

#[test]
fn a_job_evicted_often_gives_way_to_its_equals() {
    let mut contest = Contest::with_high_floor(World::of(&["again", "fresh"]));
    (0..2).for_each(|_| contest.world.history.note(&Name::new("again"), at(0.0)));
    assert_eq!(contest.run(12, &[("again", 1.0), ("fresh", 0.9)]), ["fresh"]);
}

#[test]
fn gives_up_after_a_minute_without_relief_until_the_harm_ends() {
    let mut contest =
        Contest::with_high_floor(World::with(&[("vip", protected()), ("late", priority(0))]));
    let reports = (0..90).filter(|_| {
        contest.second(&[("vip", 2.0)]).notices.iter().any(|it| matches!(it, Notice::NoRelief(..)))
    });
    assert_eq!(reports.count(), 1);
    assert!(contest.run(60, &[("vip", 2.0), ("late", 2.0)]).is_empty() && contest.last.unrelieved);

    contest.world.eviction.stop_all = true;
    assert_eq!(contest.run(10, &[("vip", 2.0)]), ["vip", "late"]);
    contest.run(11, &[]);
    assert!(!contest.last.unrelieved);
}

#[test]
fn a_spent_budget_never_leads_to_stopping_all() {
    let mut contest = Contest::with_high_floor(World::of(&["job"]));
    (contest.world.eviction.budget, contest.world.eviction.stop_all) = (0, true);
    for _ in 0..200 {
        assert!(contest.second(&[("job", 2.0)]).evictions.iter().all(|it| it.rule == Rule::Cpu));
    }
}

#[test]
fn a_floor_of_zero_is_still_lifted() {
    let mut contest = Contest::new(World::of(&["job"]));
    (contest.settings.floor, contest.settings.above.0) = (Millicores(0), 0.0);
    contest.run(6, &[("job", 2.0)]);
    contest.exposure = 0.0;
    contest.run(60, &[("job", 2.0)]);
    assert_eq!(contest.quota("job"), None);
}

#[test]
fn the_budget_rations_evictions_but_not_a_drain() {
    let mut contest = Contest::with_high_floor(World::of(&["job"]));
    contest.run(12, &[("job", 2.0)]);
    let (mut eviction, settings) = (contest.last.evictions.remove(0), &contest.world.eviction);
    let mut budget = Budget::default();
    let admitted = [0.0, 1.0, 2.0, 3.0, 4.0, 5.0, 599.0, 600.0, 600.5]
        .map(|time| budget.admit(settings, &eviction, at(time)));
    assert_eq!(admitted, [true, true, true, true, true, false, false, true, false]);
    eviction.rule = Rule::NeedToStop;
    assert!(budget.admit(settings, &eviction, at(600.5)));
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 200, ..seeded() })]

    #[test]
    fn no_decision_names_online_work_breaks_a_protection_or_passes_the_floor(
        policy in [policy(), policy(), policy()],
        phases in vec(([0.0..2.0, 0.0..2.0, 0.0..2.0], 1..20), 1..8),
        mode in prop::sample::select(vec![Mode::Off, Mode::Observe, Mode::Enforce]),
    ) {
        let [a, b, c] = policy;
        let mut contest = Contest::new(World::with(&[("a", a), ("b", b), ("c", c)]));
        contest.settings.mode = mode;
        for [a, b, c] in phases.into_iter().flat_map(|(wants, seconds)| (0..seconds).map(move |_| wants)) {
            let outcome = contest.second(&[("a", a), ("b", b), ("c", c)]);
            prop_assert!(limit(outcome, "service").is_none());
            prop_assert!(mode != Mode::Off || outcome.throttles.is_empty());
            for eviction in &outcome.evictions {
                let policy = eviction.victim.workload.offline.as_ref().expect("the victim is online");
                prop_assert!(mode == Mode::Enforce && !policy.protected && !policy.never_kill);
            }
            prop_assert!(["a", "b", "c"].iter().filter_map(|it| contest.quota(it)).all(|it| it >= 0.05));
        }
    }
}

#[test]
fn once_services_are_named_only_their_waits_lead_to_a_quota() {
    for (named, is_throttled) in [("service", true), ("another", false)] {
        let mut contest = Contest::new(World::of(&["job"]));
        contest.world.now.named_services = Some([id(named)].into());
        (0..10).for_each(|_| _ = contest.second(&[("job", 2.0)]));
        assert_eq!(contest.quota("job").is_some(), is_throttled, "{named}");
    }
}
