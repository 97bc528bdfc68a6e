//! The recipes of docs/recipes.md, with their files taken from that page.

use std::fs;

use anyhow::{Context, Result};
use levee_tests::{Load, expect, levee, levee_json, mib, wait_until};
use serde_json::json;

use super::{AS_ALICE, evictions, guard, host, loading, shell, try_shell, wait_for_eviction};
use crate::systemd::property;

/// Returns the code block that begins with a comment naming this file, within one section.
fn block(section: &str, file: &str) -> Result<&'static str> {
    let page = include_str!("../../../docs/recipes.md");
    let (_, rest) = page.split_once(&format!("## {section}\n")).context("no such section")?;
    let (_, rest) = rest.split_once(&format!("# {file}\n")).context("no such block")?;
    rest.split("```").next().context("the block has no end")
}

fn script(path: &str, load: Load) -> Result<()> {
    fs::write(path, format!("#!/bin/sh\n{}\n", loading(load)?))?;
    shell(&format!("chmod 755 {path}")).map(drop)
}

#[test]
fn a_timers_backup_waits_for_room_and_its_journal_explains_an_eviction() -> Result<()> {
    let node = host()?;
    for file in ["/etc/systemd/system/backup.service", "/etc/systemd/system/backup.timer"] {
        fs::write(file, block("A nightly backup", file)?)?;
    }
    shell(
        r"mkdir -p /usr/local/bin /run/systemd/system/backup.timer.d
          printf '[Timer]\nOnActiveSec=1\nAccuracySec=1\n' > /run/systemd/system/backup.timer.d/soon.conf
          systemctl daemon-reload",
    )?;
    node.at_end("systemctl stop backup.timer backup");
    script("/usr/local/bin/backup", Load::growing())?;
    let node = guard(
        node,
        "[[host.offline]]\nchildren_of = 'offline.slice'\n[[host.offline]]\nunit = 'backup'\n[[host.offline]]\nunit = 'bakcup'",
    )?;
    let warnings = levee_json("status")?["warnings"].to_string();
    assert!(warnings.contains("unit bakcup") && !warnings.contains("unit backup"), "{warnings}");
    let service = node.after("service", Load::resident(mib(250)))?;

    shell("systemctl start backup.timer")?;

    wait_until("the backup to wait", || {
        Ok(levee("status")?.contains("Queued:  offline.slice/backup.service"))
    })?;
    service.run(Load::Free)?;
    let record = wait_for_eviction("offline.slice/backup.service")?;
    let explain = format!("levee explain {}", record["id"].as_str().context("no id")?);
    wait_until("the unit's journal to say why", || {
        let journal = shell("journalctl -u backup -o cat")?;
        Ok(journal.lines().any(|line| {
            line.starts_with("Levee ended this job")
                && line.contains("reserve")
                && line.contains(&explain)
        }))
    })?;
    wait_until("a restart to be due", || Ok(property("backup", "SubState")? == "auto-restart"))?;
    script("/usr/local/bin/backup", Load::resident(mib(50)))?;
    shell("systemctl restart backup")?;
    assert_eq!(property("backup", "Result")?, "success");
    Ok(())
}

#[test]
fn slurm_loses_a_runaway_job_and_runs_the_next() -> Result<()> {
    let node = host()?;
    fs::create_dir_all("/etc/slurm")?;
    let cluster = "ClusterName=guest\nSlurmctldHost=localhost\nSlurmUser=root\nAuthType=auth/munge\n\
                   StateSaveLocation=/var/spool/ctld\nSlurmdSpoolDir=/var/spool/slurmd\nMpiDefault=none\nMailProg=/bin/true\n\
                   SlurmdParameters=config_overrides\nSelectType=select/cons_tres\nSelectTypeParameters=CR_CPU\n\
                   NodeName=localhost NodeAddr=127.0.0.1 CPUs=2\nPartitionName=all Nodes=ALL Default=YES State=UP\n";
    fs::write(
        "/etc/slurm/slurm.conf",
        cluster.to_owned() + block("Slurm", "/etc/slurm/slurm.conf")?,
    )?;
    node.at_end("systemctl stop slurmd slurmctld-root munged");
    // Slurm's name look-ups fail on a host that has only a loopback address.
    shell(
        "busybox hostname localhost; ip addr replace 192.0.2.1/32 dev lo
         mkdir -p /etc/munge /run/munge /var/lib/munge /var/log/munge /var/spool/ctld /var/spool/slurmd
         for daemon in slurmctld slurmd slurmstepd; do ln -sf $daemon-wlm /usr/sbin/$daemon; done
         [ -e /etc/munge/munge.key ] || mungekey
         systemd-run --collect --unit munged -p Type=forking munged --force
         systemd-run --collect --unit slurmctld-root slurmctld -D
         systemctl start slurmd",
    )?;
    let node = guard(node, block("Slurm", "/etc/levee/levee.toml")?)?;
    script("/srv/runaway", Load::growing())?;
    let submit =
        |words: &str| shell(&format!("cd /home/alice; {AS_ALICE} sbatch --parsable {words}"));
    let state =
        |job: &str| shell(&format!("squeue --states=all --noheader --format=%T --jobs={job}"));
    let steady = submit("--wrap 'sleep 1d'")?;
    node.at_end(&format!("scancel {steady}"));
    wait_until("the first job to run", || Ok(state(&steady)? == "RUNNING"))?;

    let runaway = submit("/srv/runaway")?;

    wait_until("the job to fail", || Ok(state(&runaway)? == "FAILED"))?;
    expect!(node.kernel_oom_kills()? == 0, "the kernel's OOM killer ran");
    let record = wait_for_eviction("system.slice/")?;
    assert!(record["workload"].to_string().contains(&format!("/job_{runaway}/")), "{record}");
    assert!(
        shell(&format!("{AS_ALICE} levee audit --evictions"))?.contains(&format!("job_{runaway}"))
    );
    let next = submit("--wrap true")?;
    wait_until("the next job to complete", || Ok(state(&next)? == "COMPLETED"))?;
    assert_eq!((state(&steady)?.as_str(), evictions()?.len()), ("RUNNING", 1));
    Ok(())
}

const BUILDBOT: &str = r"
import sys, types
from buildbot.plugins import schedulers, steps, util, worker
# Debian's Buildbot cannot store a log without this class, which its package leaves out.
sys.modules['buildbot.test.fake.reactor'] = types.SimpleNamespace(NonThreadPool=type('Unused', (), {}))
def builder(name):
    factory = util.BuildFactory()
@STEP@
    return util.BuilderConfig(name=name, workernames=['runner'], factory=factory)
BuildmasterConfig = {
    'logCompressionMethod': 'raw',
    'buildbotNetUsageData': None,
    'workers': [worker.Worker('runner', 'secret')],
    'protocols': {'pb': {'port': 'tcp:9989:interface=127.0.0.1'}},
    'builders': [builder('build')],
    'schedulers': [schedulers.Periodic(name='often', builderNames=['build'], periodicBuildTimer=10)],
}
";

#[test]
fn a_ci_runner_stays_online_while_its_runaway_step_is_evicted() -> Result<()> {
    let node = host()?;
    let step = block("A CI runner", "master.cfg")?.lines().map(|line| format!("    {line}\n"));
    fs::create_dir_all("/srv/master")?;
    fs::write("/srv/master/master.cfg", BUILDBOT.replace("@STEP@", &String::from_iter(step)))?;
    shell(
        "mkdir -p /usr/local/bin /etc/ssl/certs; cat /usr/share/ca-certificates/mozilla/ISRG* > /etc/ssl/certs/ca-certificates.crt",
    )?;
    script("/usr/local/bin/make", Load::growing())?;
    node.at_end("rm /usr/local/bin/make");
    node.at_end("systemctl stop ci-master ci-runner");
    shell(&format!(
        "buildbot create-master -q /srv/master; systemd-run --collect --unit ci-master buildbot start --nodaemon /srv/master
         {AS_ALICE} buildbot-worker create-worker -q --maxdelay 2 /home/alice/runner 127.0.0.1:9989 runner secret"
    ))?;
    wait_until("the master", || {
        Ok(try_shell("grep -q 'BuildMaster is running' /srv/master/twistd.log")?.success)
    })?;
    let node = guard(node, "")?;
    shell(
        "systemd-run --collect --unit ci-runner --uid alice buildbot-worker start --nodaemon /home/alice/runner",
    )?;
    let runner = property("ci-runner", "MainPID")?;

    wait_for_eviction("offline.slice/levee-user-1000-")?;

    fs::write("/usr/local/bin/make.new", "#!/bin/sh\ntouch /home/alice/built\n")?;
    shell("chmod 755 /usr/local/bin/make.new; mv /usr/local/bin/make.new /usr/local/bin/make")?;
    wait_until("the next build", || Ok(fs::exists("/home/alice/built")?))?;
    let logs = "python3 -c \"import sqlite3; print(sqlite3.connect('/srv/master/state.sqlite').execute('select content from logchunks').fetchall())\"";
    let says_why = || Ok(shell(logs)?.contains("Levee ended this job"));
    wait_until("the build's log to say why", says_why).with_context(|| {
        let all = format!(
            "{logs} | tail -c 3000; tail -n 20 /srv/master/twistd.log; journalctl -u levee -n 20"
        );
        shell(&all).unwrap_or_default()
    })?;
    assert_eq!((property("ci-runner", "MainPID")?, node.kernel_oom_kills()?), (runner, 0));
    assert_eq!(levee_json("status")?["warnings"], json!([]));
    Ok(())
}
