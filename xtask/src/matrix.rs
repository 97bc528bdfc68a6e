//! The kernel matrix: the same scenarios in each cell, and the support table that they report.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};

use crate::build::{self, Programs};
use crate::guest::{Boot, Cpus, Guest, Job, Kernel, System};
use crate::shell::workspace;

const PAGE: &str = "docs/kernels.md";
const HEAD: &str = "| Cell | Release | Probes | A runaway is | CPU | CPU pool | Disk | Network | What is lost |\n\
                    |---|---|---|---|---|---|---|---|---|\n";
/// The scenarios print each as `FACT column: text`.
const COLUMNS: [&str; 8] =
    ["release", "probes", "memory", "cpu", "pool", "disk", "network", "lost"];
pub const ARM: &str = "6.1 on arm64";

pub const CELLS: [Boot<'_>; 19] = [
    Boot::with("5.10", "").on(Kernel::V5_10),
    Boot::with("6.1", "").on(Kernel::V6_1),
    Boot::with("6.12", ""),
    Boot::with("6.18", "").on(Kernel::V6_18),
    Boot::with("7.x", "").on(Kernel::V7),
    Boot::with(ARM, "").on(Kernel::V6_1),
    Boot::LEGACY,
    Boot::with("hybrid cgroups on 5.10", "levee.cgroups=hybrid").on(Kernel::V5_10),
    Boot::PSI_OFF,
    Boot::with("swap", "levee.swap=1"),
    Boot::with("lockdown=integrity", "lockdown=integrity"),
    Boot::with("lockdown=confidentiality", "lockdown=confidentiality"),
    Boot { cpus: Cpus::Spread { cpus: 8, nodes: 2 }, ..Boot::with("2 NUMA nodes, 8 CPUs", "") },
    Boot::with("memory probe refused", "levee.without=page_counter_try_charge"),
    Boot::with("stall probe refused", "levee.without=psi_memstall_enter"),
    Boot::with("load probe refused", "levee.without=btf_trace_sched_switch"),
    Boot::with("disk probe refused", "levee.without=btf_trace_block_rq_complete"),
    Boot::with("oom probe refused", "levee.without=btf_trace_mark_victim"),
    Boot::with("BPF denied", "levee.without=bpf"),
];

pub struct Plan<'a> {
    pub cells: Vec<Boot<'a>>,
    /// Put the results in the manual, and do not compare them with it.
    pub record: bool,
}

impl<'a> Plan<'a> {
    /// The cells of these names, or with none all of them, unless there is a `kernel` to try.
    pub fn new(names: &[String], kernel: Option<&'a Path>, record: bool) -> Result<Self> {
        let known = || CELLS.map(|cell| format!("{:?}", cell.name)).join(", ");
        let find = |name: &String| {
            let cell = CELLS.into_iter().find(|cell| cell.name.eq_ignore_ascii_case(name));
            cell.with_context(|| format!("{name:?} is none of the cells: {}", known()))
        };
        let mut cells = names.iter().map(find).collect::<Result<Vec<_>>>()?;
        cells.extend(kernel.map(|file| Boot::with("your kernel", "").on(Kernel::File(file))));
        Ok(Self { cells: if cells.is_empty() { CELLS.into() } else { cells }, record })
    }

    pub fn test(&self, programs: &Programs, scenarios: &[String], unguarded: bool) -> Result<()> {
        let jobs: Vec<_> =
            scenarios.iter().map(|it| Job::scenario("scenarios", it, unguarded)).collect();
        let (mut table, mut wrong) = (HEAD.to_owned(), Vec::new());
        for cell in &self.cells {
            let mut faults = prepare(cell, programs)?.run_all(*cell, &jobs)?;
            if let Some(row) = row(cell, scenarios).filter(|_| faults.is_empty()) {
                faults.extend(self.file(cell, &row).err().map(|error| error.to_string()));
                table += &row;
            }
            wrong.extend(faults.iter().map(|fault| format!("{}: {fault}", cell.name)));
        }
        println!("\n{table}");
        Guest::sum_up("matrix", self.cells.len() * jobs.len(), &wrong)
    }

    fn file(&self, cell: &Boot<'_>, row: &str) -> Result<()> {
        let page = workspace().join(PAGE);
        let text = fs::read_to_string(&page)?;
        let (before, rest) = text.split_once(HEAD).context("the manual has no support table")?;
        let (rows, after) = rest.split_at(rest.find("\n\n").map_or(0, |end| end + 1));
        let old = |cell: &Boot<'_>| {
            rows.split_inclusive('\n').find(|it| it.starts_with(&format!("| {} |", cell.name)))
        };
        if self.record {
            let rows = CELLS.iter().filter_map(|it| if it == cell { Some(row) } else { old(it) });
            return Ok(fs::write(page, [before, HEAD, &String::from_iter(rows), after].concat())?);
        }
        // Debian's updates change the release.
        let findings = |row: &str| row.splitn(4, '|').last().map(str::to_owned);
        let agrees = !CELLS.contains(cell) || old(cell).and_then(findings) == findings(row);
        ensure!(agrees, "{PAGE} says otherwise: if the result is right, run again with --record");
        Ok(())
    }
}

fn prepare(cell: &Boot<'_>, programs: &Programs) -> Result<Guest> {
    if cell.name != ARM {
        return Guest::prepare(System::HOST)?.with(programs);
    }
    let guest = Guest::prepare(System::ARM)?;
    let programs = build::for_arm64(guest.tree())?;
    guest.with(&programs)
}

/// `None` unless every scenario has reported.
fn row(cell: &Boot<'_>, scenarios: &[String]) -> Option<String> {
    let output: String =
        scenarios.iter().flat_map(|it| fs::read_to_string(Guest::log(it))).collect();
    let fact = |column| output.split_once(&format!("FACT {column}: "))?.1.lines().next();
    let facts = COLUMNS.into_iter().map(fact).collect::<Option<Vec<_>>>()?;
    Some(format!("| {} | {} |\n", cell.name, facts.join(" | ")))
}
