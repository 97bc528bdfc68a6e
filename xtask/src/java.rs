//! Java and Spark, for the guests that run them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::setup::{self, Need};
use crate::shell::{Run, command, make_empty, step, target_dir, workspace};

const MODULES: &str = "java.se,jdk.crypto.ec,jdk.incubator.vector,jdk.management,jdk.naming.dns,jdk.net,\
                       jdk.security.auth,jdk.unsupported";
const SPARK_VERSION: &str = "4.0.1";
/// The names of the scenarios that need Spark begin so.
pub const SPARK_SCENARIOS: &str = "spark::";

/// Puts a Java runtime at `/opt/java` in a guest's files.
pub fn install_runtime(tree: &Path) -> Result<()> {
    setup::ensure(&[Need::Java])?;
    let (java, stamp) = (tree.join("opt/java"), tree.join("opt/java.modules"));
    if !fs::read_to_string(&stamp).is_ok_and(|modules| modules == MODULES) {
        make_empty(&java).and_then(|()| Ok(fs::remove_dir(&java)?))?;
        command("jlink").args(["--add-modules", MODULES, "--output"]).arg(&java).run()?;
        Command::new(java.join("bin/java")).arg("-Xshare:dump").read()?;
        fs::write(stamp, MODULES)?;
    }
    Ok(())
}

/// The directory that has Spark's `jars`, with the test's own job among them.
pub fn spark_home() -> PathBuf {
    target_dir().join("spark")
}

/// Puts Spark at `/opt/spark` in a guest's files if any of the scenarios needs it, and else takes it away.
pub fn install_spark(tree: &Path, scenarios: &[String]) -> Result<()> {
    let (home, copy) = (spark_home(), tree.join("opt/spark"));
    make_empty(&copy)?;
    if !scenarios.iter().any(|name| name.starts_with(SPARK_SCENARIOS)) {
        return Ok(());
    }
    setup::ensure(&[Need::Java, Need::Pip])?;
    let (jars, classes) = (home.join("jars"), home.join("classes"));
    if !jars.exists() {
        step(&format!("Downloading Spark {SPARK_VERSION}, as its makers publish it on PyPI"));
        let mut download = command("pip3");
        download.args(["download", "--quiet", "--no-deps", "--dest"]).arg(&home);
        download.arg(format!("pyspark=={SPARK_VERSION}")).run()?;
        let name = format!("pyspark-{SPARK_VERSION}");
        let mut unpack = command("tar");
        unpack.current_dir(&home).args(["--strip-components=2", "-xzf", &format!("{name}.tar.gz")]);
        unpack.arg(format!("{name}/deps/jars")).run()?;
    }
    let mut compile = command("javac");
    compile.args([
        "--release",
        "17",
        "-proc:none",
        "-Xlint:all,-classfile,-path",
        "-Werror",
        "-classpath",
    ]);
    compile
        .arg(jars.join("*"))
        .arg("-d")
        .arg(&classes)
        .arg(workspace().join("tests/spark/Sum.java"))
        .run()?;
    command("jar").arg("-cf").arg(jars.join("sum.jar")).arg("-C").arg(&classes).arg(".").run()?;
    command("cp").arg("-Rl").arg(&jars).arg(&copy).run()
}
