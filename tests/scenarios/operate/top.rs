//! `levee top` in tmux, at 80 by 24.

use std::process::Command;

use anyhow::{Context, Result, ensure};
use levee_tests::{Load, Node, Outcome, PROGRAMS, mib, text, wait_for};
use nix::sys::signal::Signal;

fn tmux(words: &[&str]) -> Result<String> {
    let mut tmux = Command::new("tmux");
    let Outcome { success, output, errors, .. } =
        Outcome::of(tmux.env("LANG", "C.UTF-8").env("SHELL", "/bin/sh").args(words))?;
    ensure!(success, "tmux failed: {errors}");
    Ok(output)
}

fn wait_for_screen(what: &str, shows: impl Fn(&str) -> bool) -> Result<String> {
    let screen = || tmux(&["capture-pane", "-p"]);
    let found = wait_for(what, || Ok(Some(screen()?).filter(|it| shows(it))));
    found.with_context(|| screen().unwrap_or_default())
}

fn first_row(screen: &str) -> &str {
    screen.lines().skip_while(|line| !line.starts_with("WORKLOAD")).nth(1).unwrap_or("")
}

#[test]
fn shows_who_waits_behind_whom_sorts_and_outlasts_the_agent() -> Result<()> {
    let node = Node::new()?.with_headroom(mib(400))?.guard("cpu.mode = 'observe'")?;
    let _large = node.after("batch/large", Load::resident(mib(100)))?;
    node.at_end("tmux kill-server");
    let command = format!("{PROGRAMS}/levee top; echo ended with $?; read line");
    tmux(&["new-session", "-d", "-x", "80", "-y", "24", &command])?;
    wait_for_screen("the largest first", |it| first_row(it).starts_with("batch/large"))?;

    let busy = [
        node.after("service", Load::spinners(1))?,
        node.after("batch/spinner", Load::spinners(6))?,
    ];
    busy[0].run(Load::spinners(1))?;
    wait_for_screen("the wait", |it| it.contains("service waits behind batch/spinner"))?;
    tmux(&["send-keys", "Right", "Right", "Right", "Right"])?;
    let by_wait =
        |it: &str| it.contains("by time waiting") && first_row(it).starts_with("batch/spinner");
    println!("{}", wait_for_screen("the order by wait", by_wait)?);
    busy.iter().try_for_each(|it| it.run(Load::Rest).map(drop))?;

    node.start("batch/runaway", Load::growing())?.wait_until_evicted()?;
    let id = text(&node.agent()?.wait_for_record("evict")?["id"]);
    let screen = wait_for_screen("the eviction", |it| {
        it.contains(&format!("{id} evict evicted batch/runaway"))
    })?;
    println!("{screen}");
    assert!(["Headroom", "Capacity", "Taints", "q quit"].iter().all(|it| screen.contains(it)));

    node.agent()?.end(Signal::SIGTERM)?;
    wait_for_screen("the agent's end", |it| it.contains("STALE: no agent is running"))?;
    tmux(&["send-keys", "q"])?;
    wait_for_screen("the terminal as it was", |it| it.trim() == "ended with 0").map(drop)
}
