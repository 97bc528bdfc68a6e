//! Real programs as batch work, at the reserve, beside Redis.

use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::time::{Duration, Instant};

use anyhow::Result;
use levee_tests::{Load, Node, Workload, kernel, mib, run, wait_until};

use super::CHEAP;

const DIR: &str = "/scratch/programs";
const SOURCES: u64 = 4;
const NUMBERS: u64 = 300_000;

/// Each with a script, and what that must print. All are worked out here and not by a first run.
fn jobs() -> [(&'static str, String, String); 4] {
    let numbers = (1..=NUMBERS).rev().map(|number| number.to_string());
    let squares: u64 = (0..NUMBERS).map(|number| number * number).sum();
    [
        ("build", "exec runuser -u nobody -- sh -c 'make -s -j4 CC=gcc && ./program'".into(), (1..=SOURCES).sum::<u64>().to_string()),
        ("sort", format!("set -m; seq {NUMBERS} | sort -rn -S 60M | head -n 3 | paste -s -d ,"), Vec::from_iter(numbers.take(3)).join(",")),
        ("tar", "set -e; tar -c /usr/include/linux 2>/dev/null | gzip -1 > headers.tgz; tar -dzf headers.tgz -C /; echo same".into(), "same".into()),
        ("python", format!("python3 -c 'held = [[n * n] for n in range({NUMBERS})]; print(sum(it[0] for it in held))'"), squares.to_string()),
    ]
}

fn write_sources() -> Result<()> {
    fs::create_dir_all(DIR)?;
    fs::set_permissions(DIR, fs::Permissions::from_mode(0o777))?;
    let parts: Vec<_> = (1..=SOURCES).map(|number| format!("part{number}")).collect();
    for (part, number) in parts.iter().zip(1..) {
        fs::write(
            format!("{DIR}/{part}.c"),
            format!("#include <stdlib.h>\nint {part}(void) {{ return abs(-{number}); }}\n"),
        )?;
    }
    let (declared, called) = (parts.join("(void), "), parts.join("() + "));
    let main = format!(
        "#include <stdio.h>\nint {declared}(void);\nint main(void) {{ printf(\"%d\\n\", {called}()); }}\n"
    );
    fs::write(format!("{DIR}/program.c"), main)?;
    Ok(fs::write(
        format!("{DIR}/Makefile"),
        format!("program: program.o {}.o\n", parts.join(".o ")),
    )?)
}

#[test]
fn real_programs_at_the_reserve_finish_with_the_right_output_unless_evicted() -> Result<()> {
    let node = Node::new()?;
    node.at_end(&format!("busybox rm -r {DIR}"));
    write_sources()?;
    let redis = node.after(
        "redis",
        Load::exec("redis-server --logfile /dev/null --dir /tmp --enable-debug-command local"),
    )?;
    wait_until("Redis", || Ok(run("redis-cli ping").is_ok()))?;
    run("redis-cli debug populate 1000 key 100000")?;
    let client = node.after("client", Load::exec("redis-cli"))?;
    // Small jobs fill the node, so each real program meets the reserve again and again.
    let filler = |number| node.after(&format!("batch/cheap-{number}"), Load::resident(mib(10)));
    let fillers = (0..14).map(filler).collect::<Result<Vec<_>>>()?;
    let node = node.with_headroom(mib(25))?.guard(CHEAP)?;
    let agent = node.agent()?;

    let start = |(name, script, _): &(&str, String, String)| {
        node.after(
            &format!("batch/{name}"),
            Load::shell(&format!("cd {DIR}; export TMPDIR={DIR}; {script}")),
        )
    };
    let running = jobs().iter().map(start).collect::<Result<Vec<_>>>()?;

    let began = Instant::now();
    while !running.iter().all(Workload::is_dead) {
        assert_eq!(client.ask("strlen key:7")?, "100000");
        levee_tests::expect!(began.elapsed() < Duration::from_secs(300), "a job has hung");
        std::thread::sleep(Duration::from_millis(200));
    }
    let victims = agent.victims()?;
    let spared: Vec<_> =
        running.iter().zip(jobs()).filter(|(job, _)| !victims.contains(&job.name)).collect();
    for (job, (.., expected)) in &spared {
        assert_eq!(&job.receive()?, expected, "{}", job.name);
        assert!(job.exit_status()?.success() && kernel::pids(&job.name)?.is_empty());
    }
    let holds = agent.metric("levee_holds_total", &[])?;
    println!("{holds} holds, {} real programs spared, and {victims:?} evicted", spared.len());
    assert!(spared.len() >= 3 && holds >= 3.0 && fillers.iter().any(Workload::is_dead));
    assert!(redis.is_running() && node.kernel_oom_kills()? == 0);
    Ok(())
}
