//! The plain manifests that the chart gives.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};

use super::Tools;
use crate::shell::{Run, workspace};

const GENERATED: &str =
    "# Made from deploy/helm/levee by `cargo xtask manifests`. Do not edit it.\n";
/// Each file, and the flags of `helm template` that give it.
const MANIFESTS: [(&str, &str); 2] = [
    ("deploy/kubernetes/levee.yaml", "--no-hooks"),
    ("deploy/kubernetes/cleanup.yaml", "--show-only=templates/cleanup.yaml"),
];

pub fn write() -> Result<()> {
    let tools = Tools::find()?;
    MANIFESTS
        .iter()
        .try_for_each(|(file, flag)| Ok(fs::write(workspace().join(file), render(&tools, flag)?)?))
}

/// Also lints the chart.
pub fn check(tools: &Tools) -> Result<()> {
    helm(tools).args(["lint", "--quiet", "--strict", "deploy/helm/levee"]).run()?;
    for (file, flag) in MANIFESTS {
        let is_current = fs::read_to_string(workspace().join(file))? == render(tools, flag)?;
        ensure!(is_current, "{file} differs from the chart: run `cargo xtask manifests`");
    }
    Ok(())
}

fn helm(tools: &Tools) -> Command {
    let mut helm = tools.command("helm");
    helm.current_dir(workspace());
    helm
}

/// Without blank lines, in which Helm's versions differ.
fn render(tools: &Tools, flag: &str) -> Result<String> {
    let words = ["template", "levee", "deploy/helm/levee", "--namespace=kube-system", flag];
    let text = helm(tools).args(words).read()?;
    let lines = text.lines().filter(|line| !line.trim().is_empty());
    Ok([GENERATED].into_iter().chain(lines.flat_map(|line| [line, "\n"])).collect())
}
