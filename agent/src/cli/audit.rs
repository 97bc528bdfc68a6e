//! `levee audit`

use std::collections::BTreeSet;
use std::io::Write;

use anyhow::{Result, ensure};
use clap::Args;
use jiff::Timestamp;
use jiff::civil::DateTime;
use jiff::tz::Offset;
use levee_policies::units::{Name, Span, WrittenTime};
use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};

use super::Location;
use crate::model::admission::{Question, Reply};
use crate::model::audit::{Action, Record};
use crate::model::roster::short_names;
use crate::record::audit_log;
use crate::serve::socket;
use crate::sys::state_dir::StateDir;

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Show only this job or workload: its full name, the last part of it, or a pattern with `*`
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
    /// Show only these actions, with commas between them
    #[arg(long, value_enum, value_delimiter = ',', ignore_case = true)]
    action: Vec<Action>,
    /// Show only evictions, of every kind
    #[arg(long, conflicts_with = "action")]
    evictions: bool,
    /// Start at this time: 10m for ten minutes ago, yesterday, or 2026-05-04 13:00 (UTC, unless a zone is given)
    #[arg(long, value_name = "TIME", value_parser = time)]
    since: Option<Timestamp>,
    /// End at this time, written as for --since
    #[arg(long, value_name = "TIME", value_parser = time)]
    until: Option<Timestamp>,
    /// Print one JSON object on each line
    #[arg(long)]
    json: bool,
}

pub fn run(
    Arguments { location, job, action, evictions, since, until, json }: Arguments,
    out: &mut impl Write,
) -> Result<()> {
    let mut records = read(&location.resolve())?;
    let is_empty = records.is_empty();
    if let Some(job) = job {
        keep_job(&mut records, &job);
    }
    records.retain(|record| {
        let time = record.time.parse::<Timestamp>().ok();
        (action.is_empty() || action.contains(&record.action))
            && (!evictions || record.action.is_eviction())
            && since.is_none_or(|since| time >= Some(since))
            && until.is_none_or(|until| time <= Some(until))
    });
    if records.is_empty() && !json {
        writeln!(
            out,
            "{}",
            if is_empty { "Nothing has been recorded." } else { "No record matches." }
        )?;
    }
    for record in &records {
        match json {
            true => writeln!(out, "{}", serde_json::to_string(&record)?)?,
            false => write!(out, "{record}")?,
        }
    }
    let count = records.iter().filter(|record| record.action.is_eviction()).count();
    if !json && action.is_empty() && (1..records.len()).contains(&count) {
        let all = records.len();
        // Standard output has only records, for the programs that read it.
        out.flush()?;
        eprintln!(
            "levee: evictions make up {count} of these {all} records. Add --evictions to see only those."
        );
    }
    Ok(())
}

pub fn ensure_exists(dir: &StateDir) -> Result<()> {
    ensure!(
        [&dir.durable, &dir.runtime].iter().any(|dir| dir.try_exists().unwrap_or(true)),
        "no agent has kept its files in {}: name its --state-dir",
        dir.durable.display()
    );
    ensure!(
        access(&dir.durable, AccessFlags::R_OK) != Err(Errno::EACCES),
        "only root may read {}. While the agent runs, `levee audit` and `levee explain` show you \
         your own jobs",
        dir.durable.display()
    );
    Ok(())
}

/// Reads the whole log. A line that cannot be understood is reported, and skipped. An ordinary user
/// gets the records of their own jobs, from the agent.
pub fn read(dir: &StateDir) -> Result<Vec<Record>> {
    if socket::is_ordinary_user(dir)
        && let Reply::Records(records) = socket::ask_question(dir, &Question::OwnRecords)?
    {
        return Ok(records);
    }
    ensure_exists(dir)?;
    let report =
        |line: Result<Record>| line.inspect_err(|it| eprintln!("levee: skipped {it:#}")).ok();
    Ok(audit_log::read(&dir.audit_log())?.into_iter().filter_map(report).collect())
}

/// Some records, such as holds, name a workload but not its job, which is taken from other records.
fn keep_job(records: &mut Vec<Record>, wanted: &str) {
    let pattern = glob::Pattern::new(wanted).ok();
    let fits = |text: &str| text == wanted || pattern.as_ref().is_some_and(|it| it.matches(text));
    let is_wanted = |name: &Name| fits(name.as_str()) || short_names(name).into_iter().any(fits);
    let own = records.iter().filter(|it| it.job.iter().chain(&it.workload).any(is_wanted));
    let workloads: BTreeSet<_> = own.filter_map(|it| it.workload.clone()).collect();
    records.retain(|it| it.workload.as_ref().is_some_and(|name| workloads.contains(name)));
}

pub fn time(text: &str) -> Result<Timestamp, String> {
    let text = text.trim();
    let ago =
        || Timestamp::now().checked_sub(text.trim_end_matches("ago").parse::<Span>().ok()?.0).ok();
    let today = Offset::UTC.to_datetime(Timestamp::now()).date();
    let day = match text.to_ascii_lowercase().as_str() {
        "now" => return Ok(Timestamp::now()),
        "today" => Some(today.into()),
        "yesterday" => today.yesterday().ok().map(DateTime::from),
        _ => text.parse().ok().or_else(|| Some(text.parse::<WrittenTime>().ok()?.start())),
    };
    let in_utc = || Offset::UTC.to_timestamp(day?).ok();
    let time = text.parse().ok().or_else(in_utc).or_else(ago);
    time.ok_or_else(|| {
        "write a time such as 2026-05-04T13:00Z, a date, `yesterday`, or an age such as 10m".into()
    })
}
