//! `cargo xtask test`

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::build;
use crate::guest::{Boot, Guest, Job};
use crate::setup::{self, Need};
use crate::shell::{Run, cargo, step};

const TIERS: [&str; 4] = ["unit", "guest", "policy", "all"];

/// The rules that take seconds to act have a tier of their own, which keeps the default one short.
fn tier_of(scenario: &str) -> &'static str {
    match scenario.split("::").next() {
        Some("cache" | "capacity" | "cpu" | "disk" | "scratch") => "policy",
        _ => "guest",
    }
}

#[derive(Args)]
pub struct Arguments {
    /// `unit` (with lints), `guest`, `policy` or `all`. Any other word picks the guest scenarios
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
        guest(&names, has, *list, *unguarded)?;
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
    cargo("clippy")
        .args(all)
        .args(["--all-targets", "--test", "scenarios", "--", "--deny", "warnings"])
        .run()?;
    step("Running the unit tests");
    cargo("test").args(all).run()
}

fn guest(names: &[&String], has: impl Fn(&str) -> bool, list: bool, unguarded: bool) -> Result<()> {
    setup::ensure(&[Need::Build, Need::Guests])?;
    let programs = build::everything()?;
    let binary = programs.get("scenarios").context("the scenarios were not built")?;
    let listing =
        std::process::Command::new(binary).args(["--list", "--format", "terse"]).read()?;
    let mut scenarios: Vec<_> =
        listing.lines().filter_map(|line| line.strip_suffix(": test")).collect();
    for name in names {
        ensure!(
            scenarios.iter().any(|scenario| scenario.contains(*name)),
            "{name:?} is no tier, and no scenario's name contains it: try --list"
        );
    }
    scenarios.retain(|it| has(tier_of(it)) || names.iter().any(|name| it.contains(*name)));
    // These test refusals at start-up, which have nothing to do with any rule.
    scenarios.retain(|scenario| !(unguarded && scenario.starts_with("refusals::")));
    ensure!(!scenarios.is_empty(), "there are no scenarios to run");
    if list {
        scenarios.iter().for_each(|scenario| println!("{scenario}"));
        return Ok(());
    }

    let guest = Guest::prepare()?.with(&programs)?;
    let mut wrong = Vec::new();
    for boot in Boot::ALL {
        let wanted = scenarios.iter().filter(|scenario| Boot::of(scenario) == boot);
        let jobs: Vec<_> = wanted.map(|scenario| Job::scenario(scenario, unguarded)).collect();
        wrong.extend(guest.run_all(boot, &jobs)?);
    }
    wrong.iter().for_each(|name| println!("FAILED {name}"));
    println!(
        "guest: {} passed, {} failed",
        scenarios.len().saturating_sub(wrong.len()),
        wrong.len()
    );
    ensure!(wrong.is_empty(), "the logs are in {}", guest.logs().display());
    Ok(())
}
