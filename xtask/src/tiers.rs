//! `cargo xtask test`

use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use clap::Args;

use crate::build::{self, Programs};
use crate::debian::{self, Arch};
use crate::guest::{Boot, Guest, Job, Kernel, System};
use crate::package::{Tree, VERSION};
use crate::setup::{self, Need};
use crate::shell::{Run, cargo, step, target_dir};
use crate::turns::{CARGO_INSTALL, Turn};
use crate::{imports, kubernetes, matrix, yarn};

const TIERS: [&str; 13] = [
    "unit",
    "guest",
    "host",
    "policy",
    "faults",
    "field",
    "operate",
    "containers",
    "matrix",
    "kubernetes",
    "yarn",
    "arm64",
    "soak",
];
/// The scenario that the `arm64` tier runs again, with the arm64 package.
const ON_ARM64: &str = "operate::install::the_package_installs_guards_upgrades_and_purges";
/// They test refusals, a dry run and packaging, which need no rule to act.
const NEED_NO_GUARD: &[&str] = &[
    "refusals::",
    "dry_run::",
    "lifecycle::the_plain_manifests",
    "eviction::only_root",
    "faults::strangers::a_user",
    "operate::alerts::promtool",
    "operate::install::an_unattended",
    "containers::builds::the_projects_dockerfile",
    "operating::doctor_warns_of_a_sched_ext",
    // These accept a missing probe, as some cells require. The support table says where.
    "matrix::the_counters",
    "matrix::a_flood",
    "matrix::a_pool",
    "matrix::an_upload",
];

fn tier_of(program: &'static str, scenario: &str) -> &'static str {
    match scenario.split("::").next() {
        _ if program != "scenarios" => program,
        // The default tier is small: on a slow machine, a cold build takes most of its 20 minutes.
        Some("line" | "refusals") => "guest",
        Some("cache" | "capacity" | "cpu" | "disk" | "scope" | "scratch") => "policy",
        Some("crowd" | "network" | "pool") => "policy",
        Some("admission" | "control" | "incidents" | "parking" | "report" | "resting") => "policy",
        module => TIERS.into_iter().find(|tier| Some(*tier) == module).unwrap_or("host"),
    }
}

#[derive(Args)]
pub struct Arguments {
    /// `unit` (with lints), `guest`, `host`, `policy`, `faults`, `field`, `operate`, `containers`,
    /// `matrix`, `kubernetes`, `yarn`, `arm64`, `all` of those, or `soak`. Any other word picks the scenarios whose
    /// names contain it [default: unit guest]
    #[arg(value_name = "TIER|SCENARIO")]
    words: Vec<String>,
    /// List the guest scenarios instead of running them
    #[arg(long)]
    list: bool,
    /// Run the guest scenarios with the rules and the probes off. Each that tests them
    /// must then fail, and is reported if it does not
    #[arg(long)]
    unguarded: bool,
    /// Run the guest scenarios with this binary as the agent, such as an earlier release's
    #[arg(long, value_name = "FILE")]
    agent: Option<PathBuf>,
    /// Run only the scenarios that prove the promises, and those whose turn it is at this commit
    #[arg(long)]
    brief: bool,
    /// In the matrix, only this cell of docs/kernels.md; may be repeated
    #[arg(long, value_name = "NAME")]
    cell: Vec<String>,
    /// In the matrix, only this x86-64 kernel, such as /boot/vmlinuz-RELEASE
    #[arg(long, value_name = "FILE")]
    kernel: Option<PathBuf>,
    /// Write the matrix's results into docs/kernels.md
    #[arg(long, conflicts_with_all = ["kernel", "unguarded"])]
    record: bool,
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let Arguments { words, list, unguarded, cell, kernel, record, .. } = arguments;
    let is_for_matrix = !cell.is_empty() || kernel.is_some() || *record;
    let default: &[&str] = if is_for_matrix { &["matrix"] } else { &["unit", "guest"] };
    let default = Vec::from_iter(default.iter().copied().map(String::from));
    let words = if words.is_empty() { &default } else { words };
    if words.iter().any(|word| word == "unit" || word == "all") && !list && !unguarded {
        unit()?;
    }
    if words.iter().any(|word| word == "soak") && !list && !unguarded {
        step("Simulating 10,000 crashes");
        let simulation = [build::QUICK, "--locked", "--workspace", "--test", "simulation"];
        setup::ensure(&[Need::Build])?;
        cargo("test").args(simulation).args(["--", "--ignored", "--nocapture"]).run()?;
    }
    if words.iter().any(|word| word != "unit") {
        scenarios(words, arguments)?;
    }
    Ok(())
}

fn unit() -> Result<()> {
    setup::ensure(&[Need::Build, Need::Lints])?;
    step("Checking the formatting");
    cargo("fmt").args(["--all", "--check"]).run()?;
    step("Checking that modules import one way");
    imports::check()?;
    step("Linting the probes");
    build::cargo_for_probes("clippy").args(["--", "--deny", "warnings"]).run()?;
    step("Linting everything else");
    let all = [build::QUICK, "--locked", "--workspace"];
    for targets in [&["--all-targets"][..], &build::GUEST_TESTS] {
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

fn scenarios(words: &[String], arguments: &Arguments) -> Result<()> {
    let Arguments { list, unguarded, brief, cell, kernel, record, .. } = arguments;
    let turn = brief.then(Turn::of_this_commit);
    let mut plan = matrix::Plan::new(cell, kernel.as_deref(), *record)?;
    if let Some(turn) = turn.filter(|_| cell.is_empty() && kernel.is_none()) {
        plan.cells = turn.cells();
    }
    setup::ensure(&[Need::Build, Need::Guests])?;
    let mut programs = build::everything()?;
    programs.extend(arguments.agent.clone().map(|agent| ("levee".into(), agent)));
    let mut all = Vec::new();
    for program in ["scenarios", "kubernetes", "yarn"] {
        all.extend(list_of(&programs, program)?.into_iter().map(|it| (tier_of(program, &it), it)));
    }
    if words.iter().any(|word| word == "arm64" || word == "all") && !brief {
        all.push(("arm64", ON_ARM64.into()));
    }
    let picks = |word: &String, (tier, name): &(&str, String)| match word.as_str() {
        "all" => *tier != "soak",
        word if TIERS.contains(&word) => word == *tier,
        word => name.contains(word),
    };
    for word in words.iter().filter(|word| *word != "unit") {
        ensure!(
            all.iter().any(|scenario| picks(word, scenario)),
            "{word:?} is no tier, and no scenario's name contains it: try --list"
        );
    }
    let is_in = |starts: &[&str], name: &str| starts.iter().any(|start| name.starts_with(start));
    if let Some(turn) = turn {
        step(&format!("Taking {turn}"));
        all = turn.scenarios(all)?;
    }
    all.retain(|it| words.iter().any(|word| picks(word, it)));
    all.retain(|(_, name)| !(*unguarded && is_in(NEED_NO_GUARD, name)));
    ensure!(!all.is_empty(), "there are no scenarios to run");
    if *list {
        all.iter().for_each(|(_, name)| println!("{name}"));
        return Ok(());
    }
    let run = |tier: &str| {
        let own = all.iter().filter(|(its, _)| *its == tier);
        let set: Vec<_> = own.map(|(_, name)| name.clone()).collect();
        match tier {
            _ if set.is_empty() => Ok(()),
            "matrix" => plan.test(&programs, &set, *unguarded),
            "kubernetes" => kubernetes::test(&programs, &set, *unguarded),
            "yarn" => yarn::test(&programs, &set, *unguarded),
            "operate" => on_a_host(
                (tier, System::OPERATED),
                &with_packages(&programs, &set)?,
                &set,
                *unguarded,
            ),
            "arm64" => on_arm64(&programs, *unguarded),
            "containers" => {
                let mut programs = with_packages(&programs, &set)?;
                if set.iter().any(|name| name.contains("dockerfile")) {
                    programs.insert("debian.tar".into(), debian::base_image()?);
                }
                on_a_host((tier, System::CONTAINERS), &programs, &set, *unguarded)
            }
            "field" => on_a_host((tier, System::FIELD), &programs, &set, *unguarded),
            _ => on_a_host((tier, System::HOST), &programs, &set, *unguarded),
        }
    };
    // A failure in one does not keep the others from running.
    TIERS.map(run).into_iter().collect()
}

/// Builds what a user would install: the packages, a later version of each, and the tarball.
fn packages(programs: &Programs, agent: &Path, arch: Arch) -> Result<Programs> {
    setup::ensure(&[Need::Packages])?;
    let (tree, dir) = (Tree::lay_out(programs, agent, arch)?, target_dir().join("package"));
    let mut all = Programs::from([("levee.tar.gz".into(), tree.tarball()?)]);
    for (name, version) in [("levee", VERSION), ("later", &format!("{VERSION}+1"))] {
        all.insert(format!("{name}.deb"), tree.deb(version, &dir)?);
        all.insert(format!("{name}.rpm"), tree.rpm(version, &dir)?);
    }
    Ok(all)
}

fn on_arm64(native: &Programs, unguarded: bool) -> Result<()> {
    let mut programs = build::for_arm64(Guest::prepare(System::ARM)?.tree())?;
    programs.extend(packages(native, &programs["levee"], Arch::Arm64)?);
    let guest = Guest::prepare(System::ARM_OPERATED)?.with(&programs)?;
    let job = Job::scenario("scenarios", ON_ARM64, unguarded).slower(2);
    Guest::sum_up("arm64", 1, &guest.run_all(Boot::SYSTEMD.on(Kernel::V6_1), &[job])?)
}

fn with_packages(programs: &Programs, scenarios: &[String]) -> Result<Programs> {
    let mut all = programs.clone();
    all.extend(packages(programs, &programs["levee"], Arch::Amd64)?);
    if scenarios.iter().any(|name| name.starts_with(CARGO_INSTALL)) {
        all.insert("installed".into(), build::installed()?);
    }
    Ok(all)
}

fn on_a_host(
    (tier, system): (&str, System),
    programs: &Programs,
    scenarios: &[String],
    unguarded: bool,
) -> Result<()> {
    let guest = Guest::prepare(system)?.with(programs)?;
    let (mut wrong, slowness) = (Vec::new(), if tier == "soak" { 10 } else { 1 });
    for boot in [
        Boot::BARE,
        Boot::PSI_OFF,
        Boot::SYSTEMD,
        Boot::NUMA,
        Boot::SMT,
        Boot::MULTIPATH,
        Boot::LEGACY,
    ] {
        let wanted = scenarios.iter().filter(|scenario| Boot::of(scenario) == boot);
        let job = |name: &String| Job::scenario("scenarios", name, unguarded).slower(slowness);
        wrong.extend(guest.run_all(boot, &wanted.map(job).collect::<Vec<_>>())?);
    }
    Guest::sum_up(tier, scenarios.len(), &wrong)
}
