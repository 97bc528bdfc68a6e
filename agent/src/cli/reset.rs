//! `levee reset`

use std::io::Write;

use anyhow::Result;
use clap::Args;

use super::Location;
use crate::audit::{Action, AuditLog, Record};
use crate::cgroup::Cgroup;
use crate::journal;
use crate::serve::socket::{self, Command};
use crate::state_dir::{self, Lock};

#[derive(Args)]
pub struct Arguments {
    #[command(flatten)]
    location: Location,
    /// Clear the taints too
    #[arg(long)]
    all: bool,
}

pub fn run(Arguments { location, all }: Arguments, out: &mut impl Write) -> Result<()> {
    let dir = location.resolve();
    let taints = if all { " The taints are cleared." } else { "" };
    let Lock::Ours(_lock) = dir.try_lock()? else {
        socket::ask(&dir, &Command::Reset { all })?;
        return Ok(writeln!(out, "The running agent has released its holds.{taints}")?);
    };

    let resumed =
        if dir.journal().exists() { journal::undo(&dir.journal(), &Cgroup::root()?)? } else { 0 };
    let mut records = Vec::from_iter((resumed > 0).then(|| Record::of_undo(resumed)));
    if all && dir.checkpoint().exists() {
        state_dir::remove(&dir.checkpoint())?;
        records.push(Record::new(
            Action::Untaint,
            "all taints cleared: an operator ran `levee reset --all`".into(),
        ));
    }
    let log = AuditLog::new(dir.audit_log());
    if let Err(error) = records.iter().try_for_each(|record| log.append(record)) {
        eprintln!("levee: the reset is done but not recorded: {error:#}");
    }
    Ok(writeln!(out, "Resumed {resumed} process(es).{taints}")?)
}
