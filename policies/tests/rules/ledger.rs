use std::sync::Arc;
use std::time::Duration;

use levee_policies::decision::{Eviction, Rule};
use levee_policies::engine::RuleSettings;
use levee_policies::eviction::ledger::EvictionState::{Killed, Terminating, WouldEvict};
use levee_policies::eviction::ledger::{EvictionLedger, EvictionRequest, Sighting, Step};
use levee_policies::settings::{Enforcement, Mode};
use levee_policies::units::{Bytes, Name};

use crate::fixtures::{at, id, job, job_with, protected};

const PATIENCE: Duration = Duration::from_secs(1);

fn eviction(mode: Mode) -> Eviction {
    let (grace, case) = (Duration::ZERO, Arc::default());
    Eviction { victim: job("victim", 500), rule: Rule::Reserve, mode, grace, case }
}

fn graceful() -> Eviction {
    Eviction { rule: Rule::Cpu, grace: Duration::from_secs(30), ..eviction(Mode::Enforce) }
}

/// A ledger whose methods return the names of the steps that it calls for.
struct Ledger(EvictionLedger<()>);

fn names(steps: impl IntoIterator<Item = Step<()>>) -> Vec<String> {
    let name = |step| format!("{step:?}").chars().take_while(char::is_ascii_alphabetic).collect();
    steps.into_iter().map(name).collect()
}

const NOTHING: [&str; 0] = [];

impl Ledger {
    fn new() -> Self {
        let mut ledger = Self(EvictionLedger::default());
        ledger.set_enforcement(Enforcement::Full);
        ledger
    }

    fn set_enforcement(&mut self, enforcement: Enforcement) {
        self.0.set_permits(RuleSettings::default().restrained(enforcement).permits(false));
        self.0.withdraw_the_unjustified(|()| Some(Arc::default()));
    }

    fn request(&mut self, eviction: Eviction, seconds: f64) -> Vec<String> {
        let request =
            EvictionRequest { eviction, victim: (), platform_patience: None, alarm: None };
        names(self.0.request(request, at(seconds)))
    }

    fn request_of_platform(&mut self, eviction: Eviction) -> Vec<String> {
        let platform_patience = Some(PATIENCE);
        names(self.0.request(
            EvictionRequest { eviction, victim: (), platform_patience, alarm: None },
            at(0.0),
        ))
    }

    fn reply(&mut self, refusal: Option<&str>) -> Vec<String> {
        names(self.0.on_platform_reply(id("victim"), refusal.map(Into::into), at(0.5)))
    }

    /// `size` is `None` for an empty cgroup.
    fn see(&mut self, size: Option<u64>, seconds: f64) -> Vec<String> {
        let sighting = size.map_or(Sighting::Empty, |it| Sighting::Populated(Some(Bytes::mib(it))));
        names(self.0.follow(|_, (), _| sighting, Duration::from_secs(10), at(seconds)))
    }

    fn returning(&self) -> Bytes {
        self.0.pending(|_| true).returning
    }
}

#[test]
fn counts_what_a_victim_still_holds_until_the_deadline() {
    let mut ledger = Ledger::new();
    assert_eq!(ledger.request(eviction(Mode::Enforce), 0.0), ["Begin"]);
    assert_eq!(ledger.request(eviction(Mode::Enforce), 0.0), NOTHING);

    ledger.see(Some(200), 1.0);
    assert_eq!(ledger.returning(), Bytes::mib(500), "the fall has yet to settle");
    ledger.see(Some(200), 2.0);
    assert_eq!(ledger.returning(), Bytes::mib(200));

    assert_eq!(ledger.see(Some(200), 10.0), ["Stuck"]);
    assert_eq!((ledger.returning(), ledger.0.stuck()), (Bytes::ZERO, 1));
    assert_eq!(ledger.see(None, 11.0), ["Gone"]);
}

#[test]
fn a_job_started_again_in_the_victims_cgroup_can_be_evicted_again() {
    let mut ledger = Ledger::new();
    ledger.request(eviction(Mode::Enforce), 0.0);
    ledger.see(Some(5), 0.1);
    ledger.see(Some(60), 0.2);
    assert_eq!(ledger.request(eviction(Mode::Enforce), 0.3), ["Begin"]);
}

#[test]
fn a_would_be_victim_is_reported_once_and_stays_within_reach_of_rules_that_enforce() {
    let mut ledger = Ledger::new();
    assert_eq!(ledger.request(eviction(Mode::Observe), 0.0), ["Begin"]);
    assert_eq!(ledger.request(eviction(Mode::Observe), 1.0), NOTHING);
    assert_eq!(ledger.0.state(id("victim")), Some(WouldEvict));
    assert_eq!(ledger.request(eviction(Mode::Enforce), 2.0), ["Begin"]);
    assert_eq!(ledger.0.state(id("victim")), Some(Killed));
}

#[test]
fn two_evictions_within_an_hour_are_often() {
    let (mut ledger, name) = (Ledger::new(), Name::new("victim"));
    for (seconds, often) in [(0.0, false), (60.0, true), (7200.0, false)] {
        ledger.request(eviction(Mode::Enforce), seconds);
        ledger.see(None, seconds);
        assert_eq!(ledger.0.history.evicted_often(&name, at(seconds)), often);
    }
}

#[test]
fn a_terminating_victim_counts_for_nothing_and_is_killed_at_its_deadline_or_for_memory() {
    let mut ledger = Ledger::new();
    ledger.request(graceful(), 0.0);
    assert_eq!(ledger.see(Some(500), 29.0), NOTHING);
    assert_eq!(
        (ledger.0.state(id("victim")), ledger.returning()),
        (Some(Terminating), Bytes::ZERO)
    );
    assert_eq!(ledger.see(Some(500), 30.0), ["KillAtDeadline"]);
    assert_eq!(ledger.returning(), Bytes::mib(500));

    let mut ledger = Ledger::new();
    ledger.request(graceful(), 0.0);
    assert_eq!(ledger.request(eviction(Mode::Enforce), 1.0), ["Hasten"]);
}

#[test]
fn a_pause_or_a_change_to_online_stops_every_further_signal() {
    let pause: fn(&mut Ledger) = |ledger| ledger.set_enforcement(Enforcement::Paused);
    let make_online: fn(&mut Ledger) = |ledger| ledger.0.withdraw_the_unjustified(|()| None);
    for step_in in [pause, make_online] {
        let mut terminating = Ledger::new();
        terminating.request(graceful(), 0.0);
        step_in(&mut terminating);
        assert_eq!(terminating.see(Some(500), 99.0), NOTHING);

        let mut dying = Ledger::new();
        dying.request(eviction(Mode::Enforce), 0.0);
        dying.0.note_kill(id("victim"), false);
        assert_eq!(dying.see(Some(500), 1.0), ["KillAgain"]);
        step_in(&mut dying);
        assert_eq!(dying.see(Some(500), 2.0), NOTHING);

        let mut waiting = Ledger::new();
        waiting.request_of_platform(eviction(Mode::Enforce));
        step_in(&mut waiting);
        assert_eq!(waiting.reply(None), ["LeftToPlatform"]);
    }
}

#[test]
fn it_refuses_what_the_operator_does_not_allow_whatever_a_rule_asks() {
    let mut online = eviction(Mode::Enforce);
    online.victim.workload.offline = None;
    let shielded =
        Eviction { victim: job_with("victim", 500, protected()), ..eviction(Mode::Enforce) };
    for (enforcement, eviction) in [
        (Enforcement::Paused, eviction(Mode::Enforce)),
        (Enforcement::DryRun, eviction(Mode::Enforce)),
        (Enforcement::Full, online),
        (Enforcement::Full, shielded),
        (Enforcement::Full, Eviction { rule: Rule::NeedToStop, ..graceful() }),
    ] {
        let mut ledger = Ledger::new();
        ledger.set_enforcement(enforcement);
        assert_eq!(ledger.request(eviction.clone(), 0.0), NOTHING, "{enforcement:?} {eviction:?}");
    }
}

#[test]
fn a_platform_is_waited_for_until_its_deadline_and_then_only_an_emergency_goes_ahead() {
    for (eviction, returning, at_deadline) in
        [(eviction(Mode::Enforce), 500, &["Begin"][..]), (graceful(), 0, &[])]
    {
        let mut ledger = Ledger::new();
        assert_eq!(ledger.request_of_platform(eviction), ["AskPlatform"]);
        assert_eq!(ledger.returning(), Bytes::mib(returning));
        assert_eq!(names(ledger.0.end_waits(|()| false, at(0.9))), NOTHING);
        assert_eq!(names(ledger.0.end_waits(|()| false, at(60.0))), at_deadline);
        assert_eq!(ledger.reply(None), NOTHING, "a late reply changes nothing");
    }
}

#[test]
fn a_victim_that_ends_while_its_platform_is_asked_is_still_evicted() {
    let mut ledger = Ledger::new();
    ledger.request_of_platform(eviction(Mode::Enforce));
    assert_eq!(ledger.see(None, 0.3), NOTHING);
    assert_eq!(ledger.reply(None), ["Begin"]);
}

#[test]
fn after_a_wait_for_the_platform_only_what_will_come_back_is_counted_on() {
    let mut ledger = Ledger::new();
    ledger.request_of_platform(eviction(Mode::Enforce));
    // Its whole usage includes 400 MiB of files on a tmpfs.
    ledger.see(Some(900), 0.3);
    ledger.reply(None);
    assert_eq!(ledger.returning(), Bytes::mib(500));
}

#[test]
fn a_workload_whose_kill_a_pause_has_prevented_can_be_evicted_later() {
    let mut ledger = Ledger::new();
    ledger.request(eviction(Mode::Enforce), 0.0);
    ledger.0.note_kill_prevented(id("victim"));
    assert_eq!(ledger.see(Some(500), 60.0), NOTHING);
    assert_eq!(ledger.request(eviction(Mode::Enforce), 61.0), ["Begin"]);
}

#[test]
fn evictions_that_were_only_observed_are_not_held_against_a_job() {
    let mut ledger = Ledger::new();
    for seconds in [0.0, 60.0] {
        ledger.request(eviction(Mode::Observe), seconds);
        ledger.see(None, seconds);
    }
    assert!(!ledger.0.history.evicted_often(&Name::new("victim"), at(61.0)));
}

#[test]
fn a_refusal_is_remembered_for_a_while_and_costs_no_budget() {
    let (mut ledger, settings) = (Ledger::new(), RuleSettings::default().eviction);
    ledger.request_of_platform(graceful());
    assert_eq!(ledger.reply(Some("a disruption budget")), ["Refused"]);
    assert_eq!((ledger.0.victims(), ledger.0.refused()), (vec![], vec![id("victim")]));
    assert_eq!(ledger.0.budget().left(&settings, at(1.0)), settings.budget);
    ledger.see(None, 31.0);
    assert_eq!(ledger.0.refused(), []);
}

#[test]
fn only_a_memory_emergency_that_no_other_victim_can_answer_insists() {
    for (rule, culprit, refused, insists) in [
        (Rule::Reserve, false, false, false),
        (Rule::Reserve, true, false, true),
        (Rule::Reserve, false, true, true),
        (Rule::ExtremeKill, false, false, true),
        (Rule::Cpu, true, true, false),
        (Rule::NeedToStop, false, true, false),
    ] {
        let mut eviction = Eviction { rule, ..eviction(Mode::Enforce) };
        (eviction.victim.culprit, eviction.victim.refused) = (culprit, refused);
        assert_eq!(eviction.insists(), insists, "{rule} {culprit} {refused}");
    }
}
