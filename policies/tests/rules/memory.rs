use levee_policies::decision::Rule;
use levee_policies::eviction::ledger::Pending;
use levee_policies::memory::Brake;
use levee_policies::settings::Mode;
use levee_policies::snapshot::{Candidate, OfflinePolicy};
use levee_policies::units::{Bytes, Headroom, Percent};

use crate::fixtures::{Line, job, job_with, node, protected, victims};

#[test]
fn grants_the_headroom_and_evicts_only_once_it_is_gone() {
    let mut line = Line::over([job("large", 900), job("small", 10)]);

    let above = line.step(301, 0.0);
    assert_eq!((above.credit.surplus(), above.evictions.len()), (Bytes::mib(1), 0));

    let reached = line.step(300, 1.0);
    assert_eq!(victims(&reached.evictions), ["large"]);
    assert_eq!((reached.evictions[0].rule, reached.credit), (Rule::Reserve, Headroom::ZERO));
}

#[test]
fn memory_on_its_way_back_spares_others_but_grants_no_credit() {
    let mut line = Line::over([job("bystander", 50)]);
    line.pending = Pending { returning: Bytes::mib(900), dying: 1, ..Pending::default() };

    let outcome = line.step(280, 0.0);

    assert!(outcome.evictions.is_empty() && !outcome.unrelieved);
    assert!(outcome.credit < Headroom::ZERO);
}

#[test]
fn a_steep_slope_evicts_only_where_waiting_is_unsafe() {
    let evicts = |brake, fall: u64| {
        let mut line = Line { brake, ..Line::over([job("grower", 900)]) };
        line.step(340 + fall, 0.0);
        line.step(340, 0.1).evictions.first().map(|eviction| eviction.rule)
    };
    let unholdable = |share| Brake::Hold { unholdable: Percent(share) };
    assert_eq!(evicts(unholdable(0.0), 400), None);
    assert_eq!(evicts(unholdable(100.0), 100), None);
    assert_eq!(evicts(unholdable(100.0), 400), Some(Rule::Slope));
    assert_eq!(evicts(Brake::None, 10), None);
    assert_eq!(evicts(Brake::None, 100), Some(Rule::Slope));
}

#[test]
fn extreme_kill_waits_for_the_danger_level_and_takes_only_the_largest() {
    let mut line =
        Line::over([job_with("large", 900, protected()), job_with("other", 200, protected())]);

    let early = line.step(299, 0.0);
    assert!(early.evictions.is_empty() && early.credit > Headroom::ZERO);

    let late = line.step(270, 1.0);
    assert_eq!(
        (victims(&late.evictions), late.evictions[0].rule),
        (vec!["large"], Rule::ExtremeKill)
    );
}

#[test]
fn extreme_kill_obeys_its_mode_and_never_kill() {
    let decide = |mode, policy| {
        let mut line = Line::over([job_with("large", 900, policy)]);
        line.settings.extreme_kill.mode = mode;
        let outcome = line.step(200, 0.0);
        (outcome.evictions.first().map(|eviction| eviction.mode), outcome.unrelieved)
    };
    assert_eq!(decide(Mode::Enforce, protected()), (Some(Mode::Enforce), false));
    assert_eq!(decide(Mode::Observe, protected()), (Some(Mode::Observe), true));
    assert_eq!(decide(Mode::Off, protected()), (None, true));
    assert_eq!(
        decide(Mode::Enforce, OfflinePolicy { never_kill: true, ..protected() }),
        (None, true)
    );
}

#[test]
fn with_no_relief_it_reports_once_lets_work_go_on_and_recovers() {
    let mut line = Line::over([job("a", 10), job("b", 10)]);

    let first = line.step(100, 0.0);
    assert!(first.evictions.is_empty() && first.report.is_some());
    assert!(first.unrelieved && first.credit > Headroom::ZERO);
    assert!(line.step(100, 5.0).report.is_none());

    let recovered = line.step(400, 6.0);
    assert_eq!((recovered.unrelieved, recovered.credit.surplus()), (false, Bytes::mib(100)));
}

#[test]
fn a_workload_that_overruns_its_hold_goes_although_memory_is_returning() {
    let mut line =
        Line::over([job("large", 500), Candidate { overrunning: true, ..job("it", 90) }]);
    line.pending = Pending { returning: Bytes::mib(900), dying: 1, ..Pending::default() };
    line.overrun_limit = Some(Bytes::mib(32));

    assert!(line.step(290, 0.0).evictions.is_empty());
    assert_eq!(victims(&line.step(260, 1.0).evictions), ["it"]);
}

#[test]
fn an_observing_rule_counts_its_would_be_victims_as_gone() {
    let mut line = Line::over([job("bystander", 200)]);
    line.pending = Pending { imagined: Bytes::mib(900), ..Pending::default() };

    line.settings.mode = Mode::Observe;
    assert!(line.step(200, 0.0).evictions.is_empty());
    line.settings.mode = Mode::Enforce;
    assert_eq!(victims(&line.step(200, 1.0).evictions), ["bystander"]);
}

#[test]
fn the_wait_for_a_platform_ends_once_headroom_has_fallen_by_the_danger_level() {
    let Line { mut state, settings, .. } = Line::over([]);
    for (available, is_asking, enough) in [
        (290, true, false),
        (261, true, false),
        (260, true, true),
        (100, false, false),
        (100, true, false),
        (900, false, false),
        (900, true, false),
        (271, true, false),
        (270, true, true),
    ] {
        assert_eq!(state.has_waited_enough(&settings, &node(available), is_asking), enough);
    }
}
