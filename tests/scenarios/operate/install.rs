//! Each way of installing Levee, and taking it away again.

use std::fs;
use std::path::Path;

use anyhow::Result;
use levee_tests::{
    Agent, Load, Node, PROGRAMS, kernel, levee, levee_json, mib, run, unless_unguarded, wait_until,
};
use serde_json::{Value, json};

use crate::systemd::{property, start, start_and_fill, was_killed};

const CONFIGURATION: &str = "/etc/levee/levee.toml";

/// The guest's own packages are only unpacked, so dpkg knows of none.
fn dpkg(words: &str) -> Result<String> {
    run(&format!("dpkg --force-depends --force-bad-path {words}"))
}

fn status() -> Result<Value> {
    levee_json("status")
}

/// With the default reserve, and no configuration but what is installed.
fn guards_offline_slice(node: &Node) -> Result<()> {
    let off = unless_unguarded("");
    if !off.is_empty() {
        fs::write(CONFIGURATION, off)?;
        run("systemctl restart levee")?;
    }
    let service = node.after("service", Load::GrowUntilAvailable(mib(500)))?;
    start("runaway", "offline.slice", "1200m")?;
    was_killed("runaway")?;
    run("systemctl reset-failed")?;
    wait_until("the record", || {
        Ok(levee("audit --job runaway --action evict")?.contains("evicted"))
    })?;
    assert!(service.is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}

#[test]
fn the_package_installs_guards_upgrades_and_purges() -> Result<()> {
    let node = Node::new()?;
    node.at_end("systemctl stop steady");

    dpkg(&format!("--install {PROGRAMS}/levee.deb"))?;

    assert_eq!(
        [property("levee", "ActiveState")?, property("levee", "UnitFileState")?],
        ["active", "enabled"]
    );
    assert_eq!(property("offline.slice", "ActiveState")?, "active");
    // Debian's arm64 kernels list no variables among their symbols, even to root.
    let lacks_symbol = !kernel::read("/proc/kallsyms")?.contains(" vm_node_stat\n");
    let warnings: Vec<String> = serde_json::from_value(status()?["warnings"].take())?;
    assert!(
        warnings.len() == usize::from(lacks_symbol)
            && warnings.iter().all(|warning| warning.contains("CONFIG_KALLSYMS_ALL")),
        "the unit's hardening should cost nothing: {warnings:?}"
    );
    assert!(run("busybox zcat /usr/share/man/man1/levee-explain.1.gz")?.contains("state\\-dir"));
    fs::write(
        "/tmp/complete",
        "source /usr/share/bash-completion/completions/levee\nCOMP_WORDS=(levee expl) COMP_CWORD=1\n_levee levee expl levee\necho $COMPREPLY",
    )?;
    assert_eq!(run("bash /tmp/complete")?, "explain\n");
    start_and_fill("steady", "offline.slice", 20)?;
    guards_offline_slice(&node)?;
    wait_until("a recording", || Ok(levee("replay --list")?.contains("runaway")))?;

    let edited =
        kernel::read(CONFIGURATION)?.replace("#reserve = \"2 GiB\"", "reserve = \"400 MiB\"");
    fs::write(CONFIGURATION, &edited)?;
    run("systemctl reload levee")?;
    let has_our_reserve = || Ok(status()?["memory"]["pools"][0]["reserve_bytes"] == mib(400));
    wait_until("the reload", has_our_reserve)?;
    levee("taint high-disk")?;
    let (old, audit) = (status()?["pid"].clone(), levee("audit")?);

    dpkg(&format!("--install {PROGRAMS}/later.deb"))?;

    let new = status()?;
    assert!(new["pid"] != old && new["taints"][0]["taint"] == "high-disk", "{new}");
    assert!(has_our_reserve()? && levee("audit")?.starts_with(&audit));
    let idle = || kernel::read(kernel::cgroup("offline.slice/cpu.idle"));
    wait_until("idle priority", || Ok(idle()? == "1"))?;

    dpkg("--remove levee")?;

    assert!(!Path::new(&format!("/proc/{}", new["pid"])).exists());
    assert!(kernel::read(CONFIGURATION)? == edited && levee("audit")?.starts_with(&audit));
    assert_eq!(idle().unwrap_or("0".into()), "0");

    dpkg("--purge levee")?;

    let link = "/etc/systemd/system/multi-user.target.wants/levee.service";
    for path in
        ["/usr/bin/levee", "/etc/levee", "/var/lib/levee", "/run/levee", "/run/levee.lock", link]
    {
        assert!(fs::symlink_metadata(path).is_err(), "{path} is left");
    }
    assert_eq!(property("steady", "ActiveState")?, "active");
    Ok(())
}

#[test]
fn an_unattended_install_keeps_a_dry_run_and_the_commands_say_so() -> Result<()> {
    let node = Node::new()?;
    fs::create_dir_all("/etc/levee")?;
    fs::write(CONFIGURATION, "dry_run = true\n")?;
    node.at_end("dpkg --force-depends --force-bad-path --purge levee");

    // There is no terminal here, so a question would fail the install.
    for package in ["levee.deb", "later.deb"] {
        dpkg(&format!("--install {PROGRAMS}/{package}"))?;
        assert_eq!(status()?["dry_run"], true);
    }

    let doctor = levee("doctor")?;
    assert!(doctor.contains("in a dry run") && !doctor.contains("mode enforce"), "{doctor}");
    assert!(levee("check")?.contains("Memory rule: observe"));
    node.change("systemctl start sys-kernel-debug.mount", "systemctl stop sys-kernel-debug.mount")?;
    wait_until("the mount", || Ok(levee("status --all")?.contains("sys-kernel-debug.mount")))?;
    assert!(!levee("status")?.contains(".mount"));
    fs::write(CONFIGURATION, "")?;
    run("systemctl reload levee")?;
    let asks_for_restart = || Ok(levee("status")?.contains("a restart is needed for dry_run"));
    wait_until("the warning", asks_for_restart)?;
    assert!(levee("doctor")?.contains("the running agent is in a dry run"));
    assert!(levee("audit --since yesterday")?.contains("reload"));
    run("systemctl restart levee")?;
    assert!(!asks_for_restart()? && levee("doctor")?.contains("mode enforce"));
    Ok(())
}

#[test]
fn the_rpm_installs_over_a_configuration_guards_upgrades_and_is_erased() -> Result<()> {
    let node = Node::new()?;
    node.at_end("busybox rm -r /etc/levee");
    fs::create_dir_all("/etc/levee")?;
    fs::write(CONFIGURATION, "dry_run = true\n")?;
    let needs = run(&format!("rpm --query --requires --package {PROGRAMS}/levee.rpm"))?;
    assert!(needs.contains("libelf.so.1") && needs.contains("libc.so.6(GLIBC_2."), "{needs}");

    run(&format!("rpm --install --nodeps {PROGRAMS}/levee.rpm"))?;

    assert_eq!(property("levee", "UnitFileState")?, "enabled");
    assert_eq!(status()?["dry_run"], true);
    fs::write(CONFIGURATION, "")?;

    run(&format!("rpm --upgrade --nodeps {PROGRAMS}/later.rpm"))?;

    assert_eq!((&status()?["dry_run"], &status()?["warnings"]), (&json!(false), &json!([])));
    guards_offline_slice(&node)?;
    let pid = status()?["pid"].clone();

    run("rpm --erase --nodeps levee")?;

    let link = "/etc/systemd/system/multi-user.target.wants/levee.service";
    for path in ["/usr/bin/levee", link, &format!("/proc/{pid}")] {
        assert!(fs::symlink_metadata(path).is_err(), "{path} is left");
    }
    Ok(())
}

#[test]
fn the_tarball_guards_once_it_is_unpacked_and_started() -> Result<()> {
    let node = Node::new()?;
    node.change(
        &format!("tar -xzf {PROGRAMS}/levee.tar.gz --strip-components=1 --no-overwrite-dir -C /"),
        "busybox rm -r /usr/bin/levee /etc/levee /usr/lib/systemd/system/levee.service",
    )?;
    run("systemctl daemon-reload")?;
    node.change("systemctl start levee", "systemctl stop levee")?;

    guards_offline_slice(&node)
}

#[test]
fn cargo_install_from_git_gives_an_agent_that_guards() -> Result<()> {
    let node = Node::new()?;
    fs::write("/tmp/levee.toml", unless_unguarded(""))?;
    let mut command = std::process::Command::new(format!("{PROGRAMS}/installed"));
    let agent = Agent::start(command.args(["run", "--config", "/tmp/levee.toml"]))?;

    assert_eq!(agent.metric("levee_probe_up", &[])?, 6.0);
    guards_offline_slice(&node)
}
