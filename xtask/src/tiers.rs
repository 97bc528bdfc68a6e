//! `cargo xtask test`

use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::build::{self, Programs};
use crate::guest::{Boot, Guest, Job, System};
use crate::kubernetes;
use crate::setup::{self, Need};
use crate::shell::{Run, cargo, step};

const TIERS: [&str; 5] = ["unit", "guest", "policy", "kubernetes", "all"];

/// The rules that take seconds to act have a tier of their own, which keeps the default one short.
fn tier_of(scenario: &str) -> &'static str {
    match scenario.split("::").next() {
        Some("cache" | "capacity" | "cpu" | "disk" | "scratch") => "policy",
        _ => "guest",
    }
}

#[derive(Args)]
pub struct Arguments {
    /// `unit` (with lints), `guest`, `policy`, `kubernetes` or `all`. Any other word picks the scenarios
    /// whose names contain it [default: unit guest]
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
    for targets in [&["--all-targets"][..], &["--test", "scenarios", "--test", "kubernetes"]] {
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
    let (mut on_host, mut in_cluster) =
        (list_of(&programs, "scenarios")?, list_of(&programs, "kubernetes")?);
    for name in names {
        ensure!(
            on_host.iter().chain(&in_cluster).any(|scenario| scenario.contains(*name)),
            "{name:?} is no tier, and no scenario's name contains it: try --list"
        );
    }
    let is_named = |scenario: &str| names.iter().any(|name| scenario.contains(*name));
    on_host.retain(|it| has(tier_of(it)) || is_named(it));
    in_cluster.retain(|it| has("kubernetes") || is_named(it));
    // These test refusals at start-up and a dry run, which need no rule to act.
    on_host.retain(|scenario| !(unguarded && scenario.starts_with("refusals::")));
    in_cluster.retain(|scenario| !(unguarded && scenario.starts_with("dry_run::")));
    ensure!(on_host.len() + in_cluster.len() > 0, "there are no scenarios to run");
    if list {
        on_host.iter().chain(&in_cluster).for_each(|scenario| println!("{scenario}"));
        return Ok(());
    }
    let hosts = if on_host.is_empty() { Ok(()) } else { guest(&programs, &on_host, unguarded) };
    let cluster = if in_cluster.is_empty() {
        Ok(())
    } else {
        kubernetes::test(&programs, in_cluster, unguarded)
    };
    hosts.and(cluster)
}

fn guest(programs: &Programs, scenarios: &[String], unguarded: bool) -> Result<()> {
    let guest = Guest::prepare(System::HOST)?.with(programs)?;
    let mut wrong = Vec::new();
    for boot in Boot::ALL {
        let wanted = scenarios.iter().filter(|scenario| Boot::of(scenario) == boot);
        let jobs: Vec<_> = wanted.map(|scenario| Job::scenario(scenario, unguarded)).collect();
        wrong.extend(guest.run_all(boot, &jobs)?);
    }
    guest.sum_up("guest", scenarios.len(), &wrong)
}
