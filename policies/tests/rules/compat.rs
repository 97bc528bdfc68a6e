//! Code that was written against the first release still compiles, and does what it did.
#![allow(deprecated, reason = "it tests the deprecated names")]

use std::sync::Arc;
use std::time::Duration;

use levee_policies::decision::{Eviction, Rule};
use levee_policies::ledger::{Admission, Fate, Ledger, Sighting};
use levee_policies::settings::Mode;
use levee_policies::units::{Bytes, Name};

use crate::fixtures::{at, id, job};

fn eviction(mode: Mode) -> Eviction {
    Eviction {
        victim: job("victim", 500),
        rule: Rule::Reserve,
        mode,
        grace: Duration::ZERO,
        case: Arc::default(),
    }
}

fn see(ledger: &mut Ledger, size: Option<u64>, seconds: f64) -> Vec<Fate> {
    let sighting = size.map_or(Sighting::Empty, |it| Sighting::Populated(Some(Bytes::mib(it))));
    let fates = ledger.step(|_| sighting, Duration::from_secs(10), at(seconds));
    fates.into_iter().map(|(_, fate)| fate).collect()
}

#[test]
fn counts_what_a_victim_still_holds_until_the_deadline() {
    let mut ledger = Ledger::default();
    assert_eq!(ledger.admit(&eviction(Mode::Enforce), at(0.0)), Some(Admission::New));
    assert_eq!(ledger.admit(&eviction(Mode::Enforce), at(0.0)), None);

    see(&mut ledger, Some(200), 1.0);
    assert_eq!(ledger.pending(|_| true).returning, Bytes::mib(500), "the fall has yet to settle");
    see(&mut ledger, Some(200), 2.0);
    assert_eq!(ledger.pending(|_| true).returning, Bytes::mib(200));

    assert_eq!(see(&mut ledger, Some(200), 10.0), [Fate::Stuck]);
    assert_eq!((ledger.pending(|_| true).returning, ledger.stuck()), (Bytes::ZERO, 1));
    assert_eq!(see(&mut ledger, None, 11.0), [Fate::Gone { may_strand: false }]);
}

#[test]
fn a_job_started_again_in_the_victims_cgroup_can_be_evicted_again() {
    let mut ledger = Ledger::default();
    ledger.admit(&eviction(Mode::Enforce), at(0.0));
    see(&mut ledger, Some(5), 0.1);
    see(&mut ledger, Some(60), 0.2);

    assert!(!ledger.excludes(id("victim"), Mode::Enforce));
}

#[test]
fn a_would_be_victim_stays_within_reach_of_rules_that_enforce() {
    let mut ledger = Ledger::default();
    assert_eq!(ledger.admit(&eviction(Mode::Observe), at(0.0)), Some(Admission::New));
    assert_eq!(ledger.admit(&eviction(Mode::Observe), at(1.0)), None);
    assert_eq!(ledger.admit(&eviction(Mode::Enforce), at(2.0)), Some(Admission::New));
}

#[test]
fn two_evictions_within_an_hour_are_often() {
    let (mut ledger, name) = (Ledger::default(), Name::new("victim"));
    for (seconds, often) in [(0.0, false), (60.0, true), (7200.0, false)] {
        ledger.admit(&eviction(Mode::Enforce), at(seconds));
        see(&mut ledger, None, seconds);
        assert_eq!(ledger.history.evicted_often(&name, at(seconds)), often);
    }
}

fn with_a_leaver() -> Ledger {
    let mut ledger = Ledger::default();
    ledger.admit(&Eviction { grace: Duration::from_secs(30), ..eviction(Mode::Enforce) }, at(0.0));
    ledger
}

#[test]
fn a_leaver_counts_for_nothing_and_is_killed_at_its_deadline_or_for_memory() {
    let mut ledger = with_a_leaver();
    assert_eq!(see(&mut ledger, Some(500), 29.0), []);
    assert_eq!(ledger.pending(|_| true).returning, Bytes::ZERO);
    assert_eq!(see(&mut ledger, Some(500), 30.0), [Fate::Overdue]);
    assert_eq!(ledger.pending(|_| true).returning, Bytes::mib(500));

    assert_eq!(with_a_leaver().admit(&eviction(Mode::Enforce), at(1.0)), Some(Admission::Hastened));
}

#[test]
fn a_reprieve_takes_the_deadline_back() {
    let mut ledger = with_a_leaver();
    ledger.reprieve(|_| true);
    assert_eq!(see(&mut ledger, Some(500), 99.0), []);
}

#[test]
fn a_victim_counts_as_dying_while_its_platform_is_asked_only_if_that_is_urgent() {
    let (mut ledger, urgent) = (Ledger::default(), eviction(Mode::Enforce));
    assert!(ledger.ask(&Eviction { rule: Rule::Cpu, ..urgent.clone() }, at(0.0)));
    assert_eq!(ledger.pending(|_| true).returning, Bytes::ZERO);
    assert!(!ledger.excludes(id("victim"), Mode::Enforce));

    assert!(ledger.ask(&urgent, at(0.0)) && !ledger.ask(&urgent, at(0.0)));
    assert_eq!(ledger.pending(|_| true).returning, Bytes::mib(500));
    assert!(ledger.is_doomed(id("victim")) && !ledger.was_killed(id("victim")));

    ledger.end_asking(id("victim"));
    ledger.note_refusal(id("victim"), at(1.0));
    assert_eq!((ledger.victims(), ledger.refused()), (vec![], vec![id("victim")]));
    see(&mut ledger, None, 31.0);
    assert_eq!(ledger.refused(), []);
}

#[expect(dead_code, unused_imports, reason = "it only has to compile")]
fn every_released_path() {
    {
        use levee_policies::cache::{Memory, Settings, State, step};
    }
    {
        use levee_policies::calm::{Levels, Pulse, State, step};
    }
    {
        use levee_policies::capacity::{
            Alarm, Bounds, ByArchitecture, Capacity, Input, Model, Plan, Resources, Settings,
            State, Use, Verdict, step,
        };
    }
    {
        use levee_policies::cpu::{Settings, State, step};
    }
    {
        use levee_policies::decision::{Case, Considered, Eviction, Figures, Rule, Verdict};
    }
    {
        use levee_policies::disk::{Settings, State, step};
    }
    {
        use levee_policies::drain::{Settings, Step, step};
    }
    {
        use levee_policies::drop_off::{Cause, Outlook, State, step};
    }
    {
        use levee_policies::eviction::{Budget, Docket, Escalation, Settings};
    }
    {
        use levee_policies::interval::{Interval, Pair};
    }
    {
        use levee_policies::ledger::{Admission, Fate, History, Ledger, Pending, Sighting};
    }
    {
        use levee_policies::memory::{Brake, Input, Outcome, SLACK, State, step};
    }
    {
        use levee_policies::scratch::{Scan, Settings, State, Volume, step};
    }
    {
        use levee_policies::settings::{
            Conflict, DropOff, ExtremeKill, Memory, Mode, Protect, ProtectedQueue, Stall, one_of,
            parsed, parsed_some,
        };
    }
    {
        use levee_policies::slope::Slope;
    }
    {
        use levee_policies::snapshot::{
            Cache, Candidate, Cpu, Device, Direction, Disk, NodeCpu, Pool, Sample, Signals,
            Snapshot, Traits, Transfers, Usage, Workload,
        };
    }
    {
        use levee_policies::stall::{State, step};
    }
    {
        use levee_policies::surge::{Reading, State, step};
    }
    {
        use levee_policies::taints::{Cause, Change, Latch, Reading, Settings, Streak, Taint};
    }
    {
        use levee_policies::taints::high_disk::{Policy, Settings, State};
    }
    {
        use levee_policies::taints::high_load::{Settings, State};
    }
    {
        use levee_policies::taints::low_resource::{Settings, State};
    }
    {
        use levee_policies::taints::oom::{Settings, read};
    }
    {
        use levee_policies::throttle::{Lift, Limit, Notice, Outcome, Part, Throttle};
    }
    {
        use levee_policies::units::{
            Amount, Bytes, CgroupId, Factor, Headroom, Millicores, Moment, Name, Percent, Quantity,
            Span,
        };
    }
    {
        use levee_policies::victims::{Need, explain, extreme, ordinary};
    }
}
