//! Debian's Docker, Podman, Slurm and Buildbot, under systemd, with the agent under its own unit.

mod builds;
mod classes;
mod engine;
mod lifecycle;
mod recipes;

use std::fs;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, ensure};
use levee_tests::{
    Load, Node, Outcome, PROGRAMS, levee, levee_json, mib, unless_unguarded, wait_for,
};
use serde_json::Value;

const CONFIGURATION: &str = "/etc/levee/levee.toml";
const ON: &str = "[containers]\nenabled = true\nbuilds = true\n";
const OFFLINE: &str = "--label levee.sh/class=offline";
const AS_ALICE: &str = "setpriv --reuid=1000 --regid=1000 --init-groups env HOME=/home/alice USER=alice \
                        XDG_RUNTIME_DIR=/run/user/1000";

/// What the packages' scripts and a real boot would have done.
const FIRST_BOOT: &str = r#"
    depmod -a; modprobe overlay; modprobe tun
    systemctl mask tmp.mount systemd-udevd.service systemd-hwdb-update.service ldconfig.service
    rm -rf /var/run; ln -s /run /var/run; mkdir -p /var/tmp /home/alice /etc/docker /etc/levee /srv/base
    chmod 1777 /tmp /var/tmp; chmod 666 /dev/net/tun; chmod u+s /usr/bin/newuidmap /usr/bin/newgidmap
    printf 'docker:x:102:\nalice:x:1000:\n' >> /etc/group
    echo 'alice:x:1000:1000::/home/alice:/bin/bash' >> /etc/passwd; chown alice /home/alice
    echo alice:100000:65536 | tee /etc/subuid > /etc/subgid
    echo '{"iptables": false, "ip6tables": false, "bridge": "none", "live-restore": true}' > /etc/docker/daemon.json
    tar -C / -chf /srv/base.tar usr/bin/busybox opt/levee/load lib64/ld-linux-x86-64.so.2 \
        lib/x86_64-linux-gnu/{libc.so.6,libresolv.so.2,libgcc_s.so.1,libm.so.6}
    tar -xzf /opt/levee/levee.tar.gz --strip-components=1 --no-overwrite-dir -C /
    cp /etc/levee/levee.toml /srv/shipped.toml
    systemctl daemon-reload; systemctl start systemd-journald
"#;

fn try_shell(script: &str) -> Result<Outcome> {
    Outcome::of(Command::new("bash").args(["-ec", script]).current_dir("/"))
}

fn shell(script: &str) -> Result<String> {
    let Outcome { success, output, errors, .. } = try_shell(script)?;
    ensure!(success, "`{script}` failed: {output}{errors}");
    Ok(output.trim().into())
}

/// Returns the guest as a host on which Levee is installed and not running.
fn host() -> Result<Node> {
    let node = Node::new()?;
    if !Path::new("/srv/shipped.toml").exists() {
        shell(FIRST_BOOT)?;
    }
    node.at_end("systemctl stop levee");
    Ok(node)
}

/// Starts the agent, with a reserve that leaves 400 MiB of headroom.
fn guard(node: Node, config: &str) -> Result<Node> {
    let node = node.with_headroom(mib(400))?;
    let config = format!("memory.reserve = '{} B'\n{config}", node.reserve);
    fs::write(CONFIGURATION, unless_unguarded(&config))?;
    shell("systemctl restart levee")?;
    Ok(node)
}

/// Returns a shell command that runs a load where `load` is installed.
fn loading(load: Load) -> Result<String> {
    Ok(format!("echo '{}' | {PROGRAMS}/load --here", serde_json::to_string(&load)?))
}

/// Waits until the status lists the workload, and returns its policy, which is null if it is online.
fn policy_of(name: &str) -> Result<Value> {
    wait_for(&format!("{name} to be listed"), || {
        let status = levee_json("status")?;
        let mut workloads = status["workloads"].as_array().into_iter().flatten();
        Ok(workloads.find(|it| it["name"] == name).map(|it| it["offline"].clone()))
    })
}

fn evictions() -> Result<Vec<Value>> {
    Ok(levee("audit --evictions --json")?
        .lines()
        .map(serde_json::from_str)
        .collect::<Result<_, _>>()?)
}

fn wait_for_eviction(start_of_name: &str) -> Result<Value> {
    let is_it = |record: &Value| {
        record["workload"].as_str().is_some_and(|it| it.starts_with(start_of_name))
    };
    wait_for(&format!("the eviction of {start_of_name}"), || {
        Ok(evictions()?.into_iter().find(is_it))
    })
}
