//! Which scenarios CI runs: those that prove the promises, and a share of the rest.
//!
//! All scenarios together take far more than an hour. So the rest are dealt into [`TURNS`] hands,
//! and the commit's id picks one. The same commit always gets the same hand.

use std::fmt::{self, Display};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::guest::Boot;
use crate::java::SPARK_SCENARIOS;
use crate::matrix;
use crate::shell::{Run, workspace};

const TURNS: usize = 6;

/// The scenarios that run at every commit, by the start of their names. The comments are the
/// promises of docs/security.md. The default tier runs in full as well.
const ALWAYS: &[&str] = &[
    // Online work is never signalled, throttled or evicted.
    "operating::never_touches_online_work",
    "lifecycle::leaves_alone_a_process_that_reuses_a_held_pid",
    "network::online_work_loopback",
    // No hold or throttle outlives its reason.
    "faults::crashes::nothing_outlives_a_kill",
    "parking::nothing_stays_parked",
    "field::recovery::a_freeze_is_undone",
    // Protection needs nothing remote or slow.
    "faults::storage::a_hung_state_disk",
    "eviction::guards_through_a_restart_while_the_api_server_hangs",
    // Pressure alone justifies nothing.
    "cpu::threads_that_their_own_quota_holds_back",
    "disk::leaves_a_flood_on_another_disk_alone",
    // It does the least harm that works.
    "victims::evicts_in_order_only_as_many",
    "parking::six_jobs",
    "field::holds::a_wrapper_that_stopped_itself",
    // What cannot be measured is reported, and never taken as zero.
    "victims::an_unreadable_workload",
    "operating::without_btf",
    // Every action explains itself.
    "incidents::an_eviction_has_one_id",
    // An operator can always stop it.
    "control::a_pause_undoes_throttles",
    "operating::a_dry_run_reports",
    // Each platform evicts a runaway.
    "systemd::guards_offline_slice_by_default",
    "eviction::a_runaway_job_is_evicted",
    "eviction::a_runaway_is_preempted",
];

/// This scenario builds the agent again, so it takes no turn. Nor do the arm64 cell, and Spark.
pub const CARGO_INSTALL: &str = "operate::install::cargo_install";

/// A scenario's tier and its name.
type Scenario = (&'static str, String);

#[derive(Clone, Copy)]
pub struct Turn(usize);

impl Display for Turn {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "turn {} of {TURNS}", self.0 + 1)
    }
}

impl Turn {
    /// Source code that is not in a git repository always gets the first turn.
    pub fn of_this_commit() -> Self {
        let id = Command::new("git").args(["rev-parse", "HEAD"]).current_dir(workspace()).read();
        let number = id.ok().and_then(|id| usize::from_str_radix(id.get(..7)?, 16).ok());
        Self(number.unwrap_or_default() % TURNS)
    }

    /// Each cell of the matrix runs all the matrix's scenarios, so it is the cells that take turns.
    pub fn cells(self) -> Vec<Boot<'static>> {
        let cells = matrix::CELLS.into_iter().filter(|cell| cell.name != matrix::ARM);
        cells.skip(self.0).step_by(TURNS).collect()
    }

    /// Fails if a scenario of [`ALWAYS`] is not among `all`, so that a renaming cannot drop it.
    pub fn scenarios(self, all: Vec<Scenario>) -> Result<Vec<Scenario>> {
        for start in ALWAYS {
            let exists = all.iter().any(|(_, name)| name.starts_with(start));
            ensure!(exists, "CI always runs {start}, but there is no such scenario");
        }
        let is_always = |(tier, name): &Scenario| {
            ["guest", "matrix", "soak"].contains(tier)
                || ALWAYS.iter().any(|start| name.starts_with(start))
        };
        let (mut chosen, mut rest): (Vec<_>, Vec<_>) = all.into_iter().partition(is_always);
        rest.retain(|(_, name)| {
            !name.starts_with(CARGO_INSTALL) && !name.starts_with(SPARK_SCENARIOS)
        });
        chosen.extend(rest.into_iter().skip(self.0).step_by(TURNS));
        chosen.sort();
        Ok(chosen)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn named(names: impl Iterator<Item = String>) -> Vec<Scenario> {
        names.map(|name| ("host", name)).collect()
    }

    #[test]
    fn every_turn_has_the_promises_and_every_other_scenario_has_one_turn() {
        let always = named(ALWAYS.iter().map(|start| start.to_string()));
        let others = named((0..50).map(|number| format!("other::{number}")));
        let all = [always.clone(), others.clone()].concat();
        let turns =
            Vec::from_iter((0..TURNS).map(|turn| Turn(turn).scenarios(all.clone()).unwrap()));
        let runs = |scenario| turns.iter().filter(|turn| turn.contains(scenario)).count();
        assert!(always.iter().all(|scenario| runs(scenario) == TURNS));
        assert!(others.iter().all(|scenario| runs(scenario) == 1));
        let cells: usize = (0..TURNS).map(|turn| Turn(turn).cells().len()).sum();
        assert_eq!(cells, matrix::CELLS.len() - 1);
    }

    #[test]
    fn a_promises_scenario_that_has_gone_is_an_error() {
        let all_but_one = named(ALWAYS[1..].iter().map(|start| start.to_string()));
        let error = Turn(0).scenarios(all_but_one).unwrap_err();
        assert!(error.to_string().contains(ALWAYS[0]));
    }
}
