//! `levee doctor`

mod examine;
mod host;

use std::io::Write;
use std::path::PathBuf;
use std::process::ExitCode;

use anyhow::Result;
use clap::Args;
use serde_json::json;

use super::block_on;
use crate::model::config::Config;
use crate::model::finding::Finding;

#[derive(Args)]
pub struct Arguments {
    /// The configuration [default: /etc/levee/levee.toml, if it exists]
    #[arg(long, value_name = "FILE")]
    config: Option<PathBuf>,
    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(Arguments { config, json }: Arguments, out: &mut impl Write) -> Result<ExitCode> {
    let config = Config::find(config.as_deref())?;
    let findings = block_on(async { Ok(examine::examine(&config).await) })?;
    let is_fit = findings.iter().all(|it| it.ok || !it.required);
    let code = if is_fit { ExitCode::SUCCESS } else { ExitCode::FAILURE };
    if json {
        writeln!(out, "{}", json!({"can_protect": is_fit, "findings": findings}))?;
        return Ok(code);
    }
    for Finding { name, required, ok, state, consequence, fix } in findings {
        let verdict = if ok {
            "ok"
        } else if required {
            "FAILED"
        } else {
            "lacking"
        };
        writeln!(out, "{verdict:8}{name}: {state}")?;
        if let Some((consequence, fix)) = consequence.zip(fix) {
            writeln!(out, "        So {consequence}.\n        Fix: {fix}.")?;
        }
    }
    writeln!(out, "\nThis node {} be protected.", if is_fit { "can" } else { "CANNOT" })?;
    Ok(code)
}
