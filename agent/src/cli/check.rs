//! `levee check`

use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use clap::Args;
use levee_policies::units::Name;
use serde_json::json;

use crate::cgroup::Cgroup;
use crate::config::Config;
use crate::platform::Platform;
use crate::platform::host::{Host, Rules};

#[derive(Args)]
pub struct Arguments {
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { file, json }: Arguments, out: &mut impl Write) -> Result<()> {
    let mut config = Config::read(&file)?;
    if config.dry_run {
        config.make_dry();
    }
    let rules = Rules::new(&config.host, &[]);
    let selectors: Vec<_> = rules.declared().iter().map(ToString::to_string).collect();
    let reserve =
        config.memory.reserve.map_or("5% of memory, at least 256 MiB".into(), |it| it.to_string());

    // A file may be meant for another host, so only a refusal is an error.
    let (offline, warnings): (Vec<Name>, _) = match Cgroup::root() {
        Ok(root) => {
            let survey = Host::new(rules).survey(&Arc::new(root));
            if let Some(refusal) = survey.refusals.first() {
                bail!("{}: {refusal}", file.display());
            }
            let workloads = survey.members.into_iter().map(|member| member.workload);
            (
                workloads.filter(|it| it.offline.is_some()).map(|it| it.name).collect(),
                survey.warnings,
            )
        }
        Err(error) => (Vec::new(), vec![format!("{error:#}")]),
    };

    let mode = config.memory.mode;
    if json {
        let report = json!({
            "mode": mode, "reserve": reserve, "selectors": selectors, "offline": offline, "warnings": warnings,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "The configuration is valid.\nMemory rule: {mode}\nReserve: {reserve}")?;
    writeln!(out, "Offline: {}", selectors.join("; "))?;
    offline.iter().try_for_each(|name| writeln!(out, "  on this host now: {name}"))?;
    Ok(warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))?)
}
