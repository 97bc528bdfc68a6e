//! Real Hadoop: ResourceManagers and HDFS on this machine, and a guest with the NodeManager.
//!
//! The scenarios run in the guest, and drive the rest through `tests/yarn/cluster`.

use std::fs::{self, File};
use std::net::TcpStream;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use clap::Args;

use crate::build::{self, Programs};
use crate::guest::{Boot, Guest, Job, System};
use crate::setup::{self, Need};
use crate::shell::{Run, command, make_empty, step, target_dir, tied, workspace};
use crate::{java, namespace};

/// Each Hadoop with the cgroups that it can use, its flavour, and the module of its scenarios.
/// The first also has every other module.
const STAGES: [(&str, Boot<'_>, &str, &str); 3] = [
    ("3.5.0", Boot::BARE, "simple", ""),
    ("3.5.0", Boot::BARE, "fair", "fair::"),
    ("3.3.6", Boot::LEGACY, "secure", "legacy::"),
];
const MASTER: &str = "192.0.2.1";
const ORDERS_PORT: u16 = 7002;
const NODE_MANAGER_PORT: u16 = 8041;
const PATIENCE: Duration = Duration::from_secs(300);

#[derive(Args)]
pub struct Plan {
    #[arg(long)]
    unguarded: bool,
    scenarios: Vec<String>,
}

fn is_in_stage(scenario: &str, module: &str) -> bool {
    STAGES
        .iter()
        .rev()
        .find(|stage| scenario.starts_with(stage.3))
        .is_some_and(|stage| stage.3 == module)
}

fn home() -> PathBuf {
    target_dir().join("yarn")
}

/// Lints and builds a Maven project into `out`.
fn maven(project: &str, out: &Path) -> Command {
    let mut maven = command("mvn");
    maven
        .args(["--batch-mode", "--quiet", "--file"])
        .arg(workspace().join(project).join("pom.xml"));
    maven.arg(format!("-Dout={}", out.display())).args(["checkstyle:check", "package"]);
    maven
}

pub fn plugin() -> Result<PathBuf> {
    setup::ensure(&[Need::Java])?;
    step("Building the NodeManager's plug-in");
    let (out, jar) = (home().join("plugin"), target_dir().join("levee-yarn.jar"));
    maven("deploy/yarn", &out).run()?;
    fs::copy(out.join("levee-yarn.jar"), &jar)?;
    Ok(jar)
}

/// Does first whatever needs the network.
pub fn test(programs: &Programs, scenarios: &[String], unguarded: bool) -> Result<()> {
    setup::ensure(&[Need::Guests, Need::Cluster, Need::Java])?;
    let plugin = plugin()?;
    let mut files = programs.clone();
    for name in ["container-executor", "java.options", "node.sh"] {
        files.insert(name.into(), workspace().join("tests/yarn").join(name));
    }
    files.insert("prepare-nodemanager".into(), workspace().join("deploy/yarn/prepare-nodemanager"));
    let guest = Guest::prepare(System::HADOOP)?.with(&files)?;
    for (version, boot, _, module) in STAGES {
        if scenarios.iter().any(|it| is_in_stage(it, module)) {
            step(&format!("Fetching Hadoop {version} from Maven Central"));
            let out = home().join(version);
            maven("tests/yarn/cluster", &out).arg(format!("-Dhadoop={version}")).run()?;
            fs::copy(&plugin, out.join("lib/levee-yarn.jar"))?;
            guest.kernel(boot)?;
        }
    }
    java::install_runtime(guest.tree())?;
    java::install_spark(guest.tree(), scenarios)?;
    drop(guest);
    let mut inside = namespace::enter("with-hadoop")?;
    inside.args(unguarded.then_some("--unguarded")).args(scenarios);
    ensure!(inside.status()?.success(), "the run with Hadoop failed");
    Ok(())
}

pub fn carry_out(Plan { unguarded, scenarios }: &Plan) -> Result<()> {
    let network = namespace::set_up(&[NODE_MANAGER_PORT])?;
    command("ip").args(["address", "add", MASTER, "dev", "lo"]).run()?;
    let mut guest = Guest::prepare(System::HADOOP)?.with(&build::Programs::new())?;
    guest.network = Some(network);
    let mut wrong = Vec::new();
    for (version, boot, flavour, module) in STAGES {
        let wanted = scenarios.iter().filter(|it| is_in_stage(it, module));
        let jobs: Vec<_> =
            wanted.map(|it| Job::scenario("yarn", it, *unguarded).slower(3)).collect();
        if jobs.is_empty() {
            continue;
        }
        let (lib, copy) = (home().join(version).join("lib"), guest.tree().join("opt/hadoop"));
        make_empty(&copy)?;
        command("cp").arg("-R").arg(&lib).arg(&copy).run()?;
        step(&format!("Starting Hadoop {version}"));
        let _daemons =
            Daemons::start(&lib, flavour, &Guest::logs().join(format!("hadoop-{flavour}.log")))?;
        wrong.extend(guest.run_all(boot, &jobs)?);
    }
    Guest::sum_up("yarn", scenarios.len(), &wrong)
}

/// They are killed when this is dropped.
struct Daemons(Child);

impl Daemons {
    fn start(lib: &Path, flavour: &str, log: &Path) -> Result<Self> {
        let dir = home().join("run");
        make_empty(&dir)?;
        let name = fs::read_to_string("/proc/sys/kernel/hostname")?;
        fs::write(dir.join("hosts"), format!("127.0.0.1 localhost {name}"))?;
        fs::write(dir.join("krb5.conf"), "[libdefaults]\ndefault_realm = LEVEE.TEST\n")?;
        let keytool = |words: &str| {
            let store = "-alias web -keystore keystore.p12 -storepass only-for-tests";
            let mut keytool = command("keytool");
            keytool.current_dir(&dir).args(words.split(' ').chain(store.split(' ')));
            keytool.succeeds()
        };
        let made = keytool(&format!(
            "-genkeypair -keyalg RSA -dname CN=master -ext san=ip:{MASTER} -startdate -1d"
        )) && keytool("-exportcert -rfc -file certificate.pem");
        ensure!(made, "keytool could not make a certificate");

        let output = File::create(log)?;
        let mut java = tied("java");
        java.current_dir(&dir).stdin(Stdio::null()).stdout(output.try_clone()?).stderr(output);
        java.args([
            "-XX:TieredStopAtLevel=1",
            "-XX:+UseSerialGC",
            "-Xmx1g",
            "--add-opens=java.base/java.lang=ALL-UNNAMED",
        ]);
        java.args([
            "-Djdk.net.hosts.file=hosts",
            "-Djava.security.krb5.conf=krb5.conf",
            "-Djava.net.preferIPv4Stack=true",
        ]);
        java.env("SPARK_HOME", crate::java::spark_home())
            .env("SUBMIT_SPARK", workspace().join("tests/spark/submit"));
        java.arg("-classpath").arg(lib.join("*")).args(["sh.levee.tests.Cluster", flavour]);
        let (mut daemons, began) = (Self(java.spawn()?), Instant::now());
        while TcpStream::connect((MASTER, ORDERS_PORT)).is_err() {
            let is_starting = daemons.0.try_wait()?.is_none() && began.elapsed() < PATIENCE;
            ensure!(is_starting, "Hadoop did not start; its log is {}", log.display());
            sleep(Duration::from_millis(200));
        }
        Ok(daemons)
    }
}

impl Drop for Daemons {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
