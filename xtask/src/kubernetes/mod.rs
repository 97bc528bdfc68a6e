//! A real cluster: the control plane on this machine, and a guest as its one node.
//!
//! The scenarios run beside the control plane, so that kubectl and Helm are not emulated.

mod control_plane;
pub mod manifests;
mod tools;

use std::fs;
use std::path::PathBuf;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result, ensure};
use clap::Args;

use self::control_plane::ControlPlane;
use crate::build::{self, Programs};
use crate::guest::{self, Boot, Guest, Job, Qemu, System};
use crate::oci::Image;
use crate::setup::{self, Need};
use crate::shell::{Run, command, target_dir, workspace};
use crate::{bench, java, namespace, package};

pub use tools::Tools;

/// The node's kubelet, and its shell.
const PORTS: [u16; 2] = [10250, 7001];
/// The kubelet's cgroup drivers. A scenario's module may name the second.
const DRIVERS: [&str; 2] = ["systemd", "cgroupfs"];

/// What is to be done within the namespace.
#[derive(Args)]
pub struct Plan {
    #[arg(long)]
    unguarded: bool,
    image: PathBuf,
    program: PathBuf,
    /// With none, the program is a benchmark.
    scenarios: Vec<String>,
}

pub fn test(programs: &Programs, scenarios: &[String], unguarded: bool) -> Result<()> {
    enter(programs, "kubernetes", scenarios, unguarded)
}

pub fn bench() -> Result<()> {
    setup::ensure(&[Need::Build, Need::Guests])?;
    enter(&build::for_benchmarks()?, "bench-kubernetes", &[], false)
}

/// Does first whatever needs the network.
fn enter(programs: &Programs, program: &str, scenarios: &[String], unguarded: bool) -> Result<()> {
    setup::ensure(&[Need::Guests, Need::Cluster])?;
    let built = |name: &str| programs.get(name).with_context(|| format!("{name} was not built"));
    manifests::check(&Tools::find()?)?;
    let programs = ["guest-init", "load"].map(|name| Ok((name.into(), built(name)?.clone())));
    let guest =
        Guest::prepare(System::KUBERNETES)?.with(&programs.into_iter().collect::<Result<_>>()?)?;
    java::install_runtime(guest.tree())?;
    java::install_spark(guest.tree(), scenarios)?;
    drop(guest);
    let load = Image {
        name: "localhost/load:test",
        program: built("load")?,
        entrypoint: &["/usr/bin/load", "pause"],
        other_files: &[],
    };
    load.write(&home().join("load.tar"))?;

    let mut inside = namespace::enter("with-kubernetes")?;
    inside.args(unguarded.then_some("--unguarded"));
    inside.arg(package::image(built("levee")?)?).arg(built(program)?).args(scenarios);
    ensure!(inside.status()?.success(), "the run in the cluster failed");
    Ok(())
}

fn home() -> PathBuf {
    target_dir().join("kubernetes")
}

pub fn carry_out(plan: &Plan) -> Result<()> {
    let network = namespace::set_up(&PORTS)?;
    let mut guest = Guest::prepare(System::KUBERNETES)?.with(&Programs::new())?;
    guest.network = Some(network);
    if plan.scenarios.is_empty() {
        // Each pod has a shim of its own.
        guest.memory_gib = 4;
        return Cluster::start(&guest, plan, DRIVERS[0])?.command(plan).each_line(bench::relay);
    }

    let mut wrong = Vec::new();
    for driver in DRIVERS {
        let mut cluster = None;
        let driver_of = |name: &str| DRIVERS[usize::from(name.starts_with(DRIVERS[1]))];
        for name in plan.scenarios.iter().filter(|name| driver_of(name) == driver) {
            let running = match cluster.take() {
                Some(running) => running,
                None => Cluster::start(&guest, plan, driver)?,
            };
            let began = Instant::now();
            let done = running.command(plan).args(["--exact", name, "--nocapture"]).output()?;
            let output = String::from_utf8_lossy(&[done.stdout, done.stderr].concat()).into_owned();
            fs::write(Guest::log(name), &output)?;
            let verdict = if done.status.success() { "passed" } else { "failed" };
            println!("{name} ... {verdict} in {} s", began.elapsed().as_secs());
            let is_right = match plan.unguarded {
                true => !done.status.success() && guest::failed_its_own_check(&output),
                false => done.status.success(),
            };
            if !is_right {
                print!("{output}");
                wrong.push(format!("{name} {verdict}{}", guest::reason(&output)));
            }
            // A failure may leave a cluster in any state, unless it was expected.
            let has_cleaned_up = plan.unguarded && !output.contains(guest::UNCLEAN);
            cluster = (done.status.success() || has_cleaned_up).then_some(running);
        }
    }
    Guest::sum_up("kubernetes", plan.scenarios.len(), &wrong)
}

struct Cluster {
    _node: Qemu,
    plane: ControlPlane,
    tools: Tools,
}

impl Cluster {
    fn start(guest: &Guest, plan: &Plan, driver: &str) -> Result<Self> {
        let tools = Tools::find()?;
        let plane = ControlPlane::start(&tools, &home().join("cluster"), &Guest::logs())?;
        let files = [
            ("node.sh", workspace().join("tests/kubernetes/node.sh")),
            ("second-node.sh", workspace().join("tests/kubernetes/second-node.sh")),
            ("second.conf", plane.dir.join("second.conf")),
            ("kubelet", tools.0.join("kubelet")),
            ("levee.tar", plan.image.clone()),
            ("load.tar", home().join("load.tar")),
            ("node.conf", plane.dir.join("node.conf")),
            ("apiserver.crt", plane.dir.join("apiserver.crt")),
        ];
        let files = files.into_iter().map(|(name, path)| (name.into(), path)).collect();
        let node =
            guest.serve(Boot::SYSTEMD, &Job::program(&format!("node.sh {driver}")), &files)?;
        Ok(Self { _node: node, plane, tools })
    }

    fn command(&self, plan: &Plan) -> Command {
        let (mut command, dir) = (command("timeout"), &self.plane.dir);
        command
            .args(["--foreground", if plan.scenarios.is_empty() { "40m" } else { "15m" }])
            .arg(&plan.program)
            .current_dir(workspace())
            .env("PATH", &self.tools.0)
            // So that nothing of the user's own is read or written.
            .env("HOME", dir)
            .env("KUBECONFIG", dir.join("admin.conf"))
            .env("LEVEE_CLUSTER", dir)
            .env("SPARK_HOME", java::spark_home())
            .env("LEVEE_API_SERVER_PID", self.plane.api_server_pid().to_string())
            .envs(plan.unguarded.then_some(("LEVEE_UNGUARDED", "1")));
        command
    }
}
