//! What the agent refuses to start with. Each refusal names the cause and changes nothing.

use std::fs;
use std::process::Command;

use anyhow::Result;
use levee_tests::{Agent, Node, Outcome, PROGRAMS, kernel};

fn refused(wrapper: &str, config: &str, flags: &str, cause: &str) -> Result<()> {
    // An agent that starts after all must not hang the scenario.
    let wrapper = format!("busybox timeout 60 {wrapper}");
    let Outcome { success, errors, .. } =
        Outcome::of(&mut Agent::command(&wrapper, config, flags)?)?;
    assert!(!success && errors.contains(cause), "{errors}");
    Ok(())
}

fn nothing_was_created() -> Result<()> {
    assert!(!fs::exists("/run/levee")? && !fs::exists("/var/lib/levee")?);
    Ok(())
}

#[test]
fn a_misspelt_key() -> Result<()> {
    let _node = Node::new()?;
    refused(
        "",
        "[memory]\nreserv = '1 GiB'",
        "",
        "/run/agent.toml:2: memory.reserv: unknown field",
    )?;
    nothing_was_created()
}

#[test]
fn a_user_who_is_not_root() -> Result<()> {
    let node = Node::new()?;
    let nobody = "setpriv --reuid=65534 --regid=65534 --clear-groups";
    refused(nobody, "", "", "run it as root")?;
    nothing_was_created()?;

    let _node = node.guard("")?;
    for command in ["pause", "reset"] {
        let mut levee = Command::new("setpriv");
        levee.args(nobody.split(' ').skip(1)).args([&format!("{PROGRAMS}/levee"), command]);
        let Outcome { success, errors, .. } = Outcome::of(&mut levee)?;
        assert!(!success && errors.contains("root"), "{errors}");
    }
    Ok(())
}

#[test]
fn a_second_agent() -> Result<()> {
    let node = Node::guarded()?;
    let first = format!("another Levee agent (process {})", node.agent()?.pid());

    refused("", "", "--listen 127.0.0.1:9632", &first)?;
    refused("", "", "--listen 127.0.0.1:9632 --state-dir /run/levee/second", &first)?;

    assert_eq!(node.agent()?.status()?["pid"], node.agent()?.pid());
    Ok(())
}

#[test]
fn an_offline_root_that_holds_what_must_live() -> Result<()> {
    let node = Node::new()?;
    refused("", "", "--offline /", "cannot be offline")?;
    refused("", "", "--offline system.slice", "cannot be offline")?;

    let (inside, outside) =
        (node.cgroup("batch/job")?.join("cgroup.procs"), kernel::cgroup("cgroup.procs"));
    for (pid, who) in [(1, "PID 1"), (std::process::id(), "Levee itself")] {
        kernel::write(&inside, pid)?;
        let outcome = refused("", "", "--offline batch", &format!("batch holds {who}"));
        kernel::write(&outside, pid)?;
        outcome?;
    }
    nothing_was_created()
}

#[test]
fn a_reserve_larger_than_the_node() -> Result<()> {
    let _node = Node::new()?;
    refused("", "", "--memory-reserve 3GiB", "leaves nothing")?;
    nothing_was_created()
}
