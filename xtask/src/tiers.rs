//! `cargo xtask test`

use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::build::{self, Programs};
use crate::guest::{Boot, Guest, Job, System};
use crate::setup::{self, Need};
use crate::shell::{Run, cargo, step};
use crate::{kubernetes, yarn};

const TIERS: [&str; 6] = ["unit", "guest", "policy", "kubernetes", "yarn", "all"];
/// They test refusals, a dry run and packaging, which need no rule to act.
const NEED_NO_GUARD: [&str; 4] =
    ["refusals::", "dry_run::", "lifecycle::the_plain_manifests", "eviction::only_root"];

/// The rules that take seconds to act have a tier of their own, which keeps the default one short.
fn tier_of(scenario: &str) -> &'static str {
    match scenario.split("::").next() {
        Some("cache" | "capacity" | "cpu" | "disk" | "scope" | "scratch") => "policy",
        _ => "guest",
    }
}

#[derive(Args)]
pub struct Arguments {
    /// `unit` (with lints), `guest`, `policy`, `kubernetes`, `yarn` or `all`. Any other word
    /// picks the scenarios whose names contain it [default: unit guest]
    #[arg(value_name = "TIER|SCENARIO")]
    words: Vec<String>,
    /// List the guest scenarios instead of running them
    #[arg(long)]
    list: bool,
    /// Run the guest scenarios with the rules and the probes off. Each that tests them
    /// must then fail, and is reported if it does not
    #[arg(long)]
    unguarded: bool,
}

pub fn run(Arguments { words, list, unguarded }: &Arguments) -> Result<()> {
    let default = ["unit".into(), "guest".into()];
    let words: &[String] = if words.is_empty() { &default } else { words };
    let has = |tier: &str| words.iter().any(|word| word == tier || word == "all");
    let names: Vec<_> = words.iter().filter(|word| !TIERS.contains(&word.as_str())).collect();
    if has("unit") && !list && !unguarded {
        unit()?;
    }
    if words.iter().any(|word| word != "unit") {
        scenarios(&names, has, *list, *unguarded)?;
    }
    Ok(())
}

fn unit() -> Result<()> {
    setup::ensure(&[Need::Build, Need::Lints])?;
    step("Checking the formatting");
    cargo("fmt").args(["--all", "--check"]).run()?;
    step("Linting the probes");
    build::cargo_for_probes("clippy").args(["--", "--deny", "warnings"]).run()?;
    step("Linting everything else");
    // In release mode, as is all that follows, so that build scripts and macros compile once.
    let all = ["--release", "--locked", "--workspace"];
    // `--all-targets` leaves out the tests that do not run by default.
    for targets in
        [&["--all-targets"][..], &["--test", "scenarios", "--test", "kubernetes", "--test", "yarn"]]
    {
        cargo("clippy").args(all).args(targets).args(["--", "--deny", "warnings"]).run()?;
    }
    step("Running the unit tests");
    cargo("test").args(all).run()
}

/// The tests of one of the programs, by name.
fn list_of(programs: &Programs, name: &str) -> Result<Vec<String>> {
    let binary = programs.get(name).with_context(|| format!("{name} was not built"))?;
    let listing = Command::new(binary).args(["--list", "--format", "terse"]).read()?;
    Ok(listing.lines().filter_map(|line| line.strip_suffix(": test")).map(Into::into).collect())
}

fn scenarios(
    names: &[&String],
    has: impl Fn(&str) -> bool,
    list: bool,
    unguarded: bool,
) -> Result<()> {
    setup::ensure(&[Need::Build, Need::Guests])?;
    let programs = build::everything()?;
    let [on_host, in_cluster, with_hadoop] =
        ["scenarios", "kubernetes", "yarn"].map(|it| list_of(&programs, it));
    let mut sets = [on_host?, in_cluster?, with_hadoop?];
    for name in names {
        ensure!(
            sets.iter().flatten().any(|scenario| scenario.contains(*name)),
            "{name:?} is no tier, and no scenario's name contains it: try --list"
        );
    }
    for (set, tier) in sets.iter_mut().zip([None, Some("kubernetes"), Some("yarn")]) {
        set.retain(|it| {
            has(tier.unwrap_or(tier_of(it))) || names.iter().any(|name| it.contains(*name))
        });
        set.retain(|it| !(unguarded && NEED_NO_GUARD.iter().any(|start| it.starts_with(start))));
    }
    ensure!(sets.iter().any(|set| !set.is_empty()), "there are no scenarios to run");
    if list {
        sets.iter().flatten().for_each(|scenario| println!("{scenario}"));
        return Ok(());
    }
    // A failure in one does not keep the others from running.
    let runs =
        sets.iter().zip([guest, kubernetes::test, yarn::test]).filter(|(set, _)| !set.is_empty());
    let outcomes: Vec<_> = runs.map(|(set, run)| run(&programs, set, unguarded)).collect();
    outcomes.into_iter().collect()
}

fn guest(programs: &Programs, scenarios: &[String], unguarded: bool) -> Result<()> {
    let guest = Guest::prepare(System::HOST)?.with(programs)?;
    let mut wrong = Vec::new();
    for boot in Boot::ALL {
        let wanted = scenarios.iter().filter(|scenario| Boot::of(scenario) == boot);
        let jobs: Vec<_> =
            wanted.map(|scenario| Job::scenario("scenarios", scenario, unguarded)).collect();
        wrong.extend(guest.run_all(boot, &jobs)?);
    }
    guest.sum_up("guest", scenarios.len(), &wrong)
}
