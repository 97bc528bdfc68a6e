//! Among equal priorities, the eviction that throws least work away.

use levee_policies::jobs::Work;
use levee_policies::settings::VictimOrder;
use levee_policies::snapshot::Candidate;
use levee_policies::units::Bytes;

use crate::fixtures::{Line, id, job, job_with, priority, victims};

/// An hour-old job of 630 MiB, beside these that are five seconds old.
fn veteran_and(newcomers: &[Candidate]) -> Line {
    let mut line = Line::over([&[job("veteran", 630)], newcomers].concat());
    for job in &line.jobs {
        let seconds = if job.workload.id == id("veteran") { 3600.0 } else { 5.0 };
        line.evidence
            .work
            .insert(job.workload.id, Work { cpu_seconds: seconds, age_seconds: seconds });
    }
    line
}

fn blame_the_veteran(mut line: Line, growth: u64) -> Line {
    line.jobs[0].culprit = true;
    line.evidence.culprits_growth.insert(id("veteran"), Bytes::mib(growth));
    line
}

#[test]
fn newcomers_go_before_an_old_job_unless_the_operator_asks_for_the_largest() {
    let newcomers = [job("small", 20), job("large", 100)];
    assert_eq!(victims(&veteran_and(&newcomers).step(290, 0.0).evictions), ["large"]);
    assert_eq!(victims(&veteran_and(&newcomers).step(190, 0.0).evictions), ["large", "small"]);
    // The newcomers cannot cover this, and the old job needs no help.
    assert_eq!(victims(&veteran_and(&newcomers).step(100, 0.0).evictions), ["veteran"]);

    let mut line = veteran_and(&newcomers);
    line.settings.victim_order = VictimOrder::Largest;
    assert_eq!(victims(&line.step(290, 0.0).evictions), ["veteran"]);
}

#[test]
fn priority_still_comes_first() {
    let mut line = veteran_and(&[job_with("urgent", 100, priority(1))]);
    assert_eq!(victims(&line.step(290, 0.0).evictions), ["veteran"]);
    assert_eq!(victims(&blame_the_veteran(line, 20).step(290, 1.0).evictions), ["veteran"]);
}

#[test]
fn an_old_job_that_grows_a_little_outlasts_a_newcomer_once_and_a_runaway_never_does() {
    let mut line = blame_the_veteran(veteran_and(&[job("newcomer", 100)]), 20);
    assert_eq!(victims(&line.step(299, 0.0).evictions), ["newcomer"]);
    assert_eq!(victims(&line.step(299, 60.0).evictions), ["veteran"]);

    let mut line = blame_the_veteran(veteran_and(&[job("newcomer", 100)]), 400);
    assert_eq!(victims(&line.step(299, 0.0).evictions), ["veteran"]);
}
