//! The memory rule with the probe's alerts, and with evidence of who caused a shortage.

use levee_policies::decision::Rule;
use levee_policies::memory::Alerts;
use levee_policies::snapshot::Candidate;
use levee_policies::units::{Bytes, Headroom};

use crate::fixtures::{Line, id, job, job_with, priority, protected, victims};

const LEAD: Alerts =
    Alerts { tolerance: Bytes::ZERO, lead: Bytes::mib(8), is_holding: false, reclaim_fails: false };

fn culprit(candidate: Candidate) -> Candidate {
    Candidate { culprit: true, ..candidate }
}

#[test]
fn the_line_is_reached_a_lead_early_only_while_a_grower_is_held() {
    let mut line = Line { alerts: LEAD, ..Line::over([job("job", 100)]) };
    assert!(line.step(305, 0.0).evictions.is_empty());

    line.alerts.is_holding = true;
    assert!(line.step(309, 1.0).evictions.is_empty());
    assert_eq!(victims(&line.step(305, 2.0).evictions), ["job"]);
}

#[test]
fn a_pool_that_rests_within_the_lead_takes_some_growth_before_a_freeze() {
    let credit = |size| Headroom::ZERO + Bytes::mib(size);
    assert_eq!([100, 6, 2].map(|it| LEAD.freeze_below(credit(it))), [8, 2, 0].map(Bytes::mib));
    assert_eq!(Alerts { is_holding: true, ..LEAD }.freeze_below(credit(6)), Bytes::mib(6));
}

#[test]
fn the_cause_goes_before_larger_jobs_of_its_priority() {
    let mut line = Line::over([job("steady", 130), culprit(job("leak", 60))]);
    assert_eq!(victims(&line.step(298, 0.0).evictions), ["leak"]);
}

#[test]
fn a_repeat_offender_goes_before_jobs_of_a_lower_priority() {
    let jobs = [job("steady", 130), culprit(job_with("leak", 60, priority(5)))];
    assert_eq!(victims(&Line::over(jobs.clone()).step(298, 0.0).evictions), ["steady"]);

    let mut line = Line::over(jobs);
    line.evidence.repeat_offenders = vec![id("leak")];
    assert_eq!(victims(&line.step(298, 0.0).evictions), ["leak"]);
}

#[test]
fn failing_reclaim_evicts_an_unprotected_grower_whatever_the_headroom() {
    let jobs = [job("steady", 500), job("grower", 100), job_with("vip", 200, protected())];
    let mut line = Line { alerts: Alerts { reclaim_fails: true, ..LEAD }, ..Line::over(jobs) };
    line.evidence.growers = vec![id("vip")];
    let outcome = line.step(900, 0.0);
    assert!(outcome.evictions.is_empty() && !outcome.unrelieved);

    line.evidence.growers.push(id("grower"));
    let evictions = line.step(900, 1.0).evictions;
    assert_eq!((victims(&evictions), evictions[0].rule), (vec!["grower"], Rule::Reclaim));

    line.pending.dying = 1;
    assert!(line.step(900, 2.0).evictions.is_empty());
}

/// The first of three 40 MiB jobs has been evicted, and its memory has been taken again.
fn after_one_eviction(uncharged_rise: u64) -> Line {
    let mut line = Line::over([job("first", 41), job("second", 40), job("taker", 2)]);
    line.evidence.unaccounted = Some(Bytes::mib(100));
    assert_eq!(victims(&line.step(298, 0.0).evictions), ["first"]);
    line.jobs.remove(0);
    line.evidence.unaccounted = Some(Bytes::mib(100 + uncharged_rise));
    line
}

#[test]
fn no_second_bystander_goes_for_memory_that_no_cgroup_is_charged_for() {
    let outcome = after_one_eviction(41).step(298, 5.0);
    assert!(outcome.evictions.is_empty() && outcome.report.is_some());

    assert_eq!(victims(&after_one_eviction(0).step(298, 5.0).evictions), ["second"]);
}

#[test]
fn one_suspect_is_tried_however_small_it_is() {
    let mut line = after_one_eviction(41);
    line.evidence.suspect = Some(id("taker"));
    let evictions = line.step(298, 5.0).evictions;
    assert_eq!((victims(&evictions), evictions[0].rule), (vec!["taker"], Rule::Suspect));

    line.jobs.pop();
    line.evidence.suspect = Some(id("second"));
    assert!(line.step(298, 10.0).evictions.is_empty());
}

#[test]
fn bystanders_do_go_once_uncharged_memory_has_taken_three_quarters_of_the_reserve() {
    assert!(after_one_eviction(241).step(98, 5.0).evictions.is_empty());
    assert_eq!(victims(&after_one_eviction(281).step(58, 5.0).evictions), ["second"]);
}

#[test]
fn the_kernels_drift_since_an_old_eviction_excuses_nobody() {
    let mut line = after_one_eviction(41);
    line.evidence.suspect = Some(id("taker"));
    assert_eq!(victims(&line.step(298, 600.0).evictions), ["second"]);
}
