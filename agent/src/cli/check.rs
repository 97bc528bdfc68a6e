//! `levee check`

use std::collections::BTreeMap;
use std::io::Write;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Result, bail};
use clap::Args;
use levee_policies::units::Name;
use serde_json::json;

use super::block_on;
use crate::cgroup::Cgroup;
use crate::model::config::{Config, DEFAULT_FILE};
use crate::platform::containers::Containers;
use crate::platform::host::Host;
use crate::platform::{PLATFORMS, Platform};

#[derive(Args)]
pub struct Arguments {
    /// The configuration file to check
    #[arg(default_value = DEFAULT_FILE)]
    file: PathBuf,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { file, json }: Arguments, out: &mut impl Write) -> Result<()> {
    let config = Config::read(&file)?.in_effect(false);
    let selectors: Vec<_> =
        PLATFORMS.iter().flat_map(|platform| (platform.describe)(&config)).collect();
    let reserve =
        config.memory.reserve.map_or("5% of memory, at least 256 MiB".into(), |it| it.to_string());

    // A file may be meant for another host, so only a refusal is an error.
    let (offline, warnings): (Vec<Name>, _) = match Cgroup::node(config.scope.as_deref()) {
        Ok(root) => {
            let root = Arc::new(root);
            let mut survey = block_on(async {
                Ok(Containers::start(&config, &root, Arc::default()).await.survey(&root, &[]))
            })?;
            survey.merge(Host::new(&config.host).survey(&root, &survey.claimed));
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
    let (rules, capacity) = (config.rules(), &config.capacity);
    let mut others: Vec<_> = rules.contention.modes().collect();
    others.extend([("scratch", rules.scratch.mode), ("capacity", capacity.mode)]);
    let plans: Vec<_> = capacity.plan.iter().map(ToString::to_string).collect();
    if json {
        let report = json!({
            "rules": BTreeMap::from_iter(others), "model": capacity.model, "plans": plans,
            "mode": mode, "reserve": reserve, "selectors": selectors, "offline": offline, "warnings": warnings,
        });
        return Ok(writeln!(out, "{report}")?);
    }
    writeln!(out, "The configuration is valid.\nMemory rule: {mode}\nReserve: {reserve}")?;
    let others =
        Vec::from_iter(others.iter().map(|(rule, mode)| format!("{rule} {mode}"))).join(", ");
    writeln!(out, "Other rules: {others}\nCapacity model: {}", capacity.model)?;
    plans.iter().try_for_each(|plan| writeln!(out, "Plan {plan}"))?;
    writeln!(out, "Offline: {}", selectors.join("; "))?;
    offline.iter().try_for_each(|name| writeln!(out, "  on this host now: {name}"))?;
    Ok(warnings.iter().try_for_each(|warning| writeln!(out, "warning: {warning}"))?)
}
