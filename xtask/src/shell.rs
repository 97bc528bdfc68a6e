//! Running commands, and finding the workspace.

use std::ffi::OsStr;
use std::io::{BufRead, BufReader};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::{env, fs};

use anyhow::{Context, Result, ensure};

pub fn workspace() -> &'static Path {
    let xtask = Path::new(env!("CARGO_MANIFEST_DIR"));
    xtask.parent().unwrap_or(xtask)
}

pub fn target_dir() -> PathBuf {
    workspace().join(env::var_os("CARGO_TARGET_DIR").unwrap_or_else(|| "target".into()))
}

pub fn make_empty(dir: &Path) -> Result<()> {
    if dir.exists() {
        fs::remove_dir_all(dir)?;
    }
    Ok(fs::create_dir_all(dir)?)
}

pub fn step(what: &str) {
    eprintln!("==> {what}");
}

/// `PATH`, and the directories that Debian leaves off an ordinary user's.
fn search_path() -> Vec<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    env::split_paths(&path).chain(["/usr/sbin".into(), "/sbin".into()]).collect()
}

pub fn find(program: &str) -> Option<PathBuf> {
    search_path().into_iter().map(|dir| dir.join(program)).find(|path| path.is_file())
}

pub fn command(program: &str) -> Command {
    Command::new(find(program).unwrap_or_else(|| program.into()))
}

/// For a program that must not outlive this one, even if this one is killed. The kernel goes by
/// the thread that started it, so that must be the main one.
pub fn tied(program: impl AsRef<OsStr>) -> Command {
    let mut setpriv = command("setpriv");
    setpriv.args(["--pdeathsig=KILL", "--"]).arg(program);
    setpriv
}

pub fn cargo(subcommand: &str) -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(workspace()).arg(subcommand);
    // `cargo run` describes this package in the environment. Build scripts that watch those
    // variables would run again whenever cargo is next called directly.
    for (name, _) in env::vars_os() {
        let text = name.to_string_lossy();
        if text.starts_with("CARGO_PKG_") || text.starts_with("CARGO_MANIFEST_") {
            cargo.env_remove(name);
        }
    }
    cargo
}

pub fn is_root() -> bool {
    Path::new("/proc/self").metadata().is_ok_and(|me| me.uid() == 0)
}

pub fn as_root(program: impl AsRef<OsStr>) -> Command {
    if is_root() {
        return Command::new(program);
    }
    let mut sudo = Command::new("sudo");
    sudo.arg(program);
    sudo
}

pub trait Run {
    /// Runs with the terminal as output, and fails unless the command succeeds.
    fn run(&mut self) -> Result<()>;
    /// The same, returning its standard output.
    fn read(&mut self) -> Result<String>;
    /// The same, passing on each line of that as it comes.
    fn each_line(&mut self, take: impl FnMut(&str)) -> Result<()>;
    /// Runs silently.
    fn succeeds(&mut self) -> bool;
}

impl Run for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stdin(Stdio::inherit()).stderr(Stdio::inherit()).output();
        let output = output.with_context(|| format!("cannot run {:?}", self.get_program()))?;
        let words: Vec<_> = [self.get_program()].into_iter().chain(self.get_args()).collect();
        ensure!(output.status.success(), "`{}` failed", words.join(" ".as_ref()).display());
        Ok(String::from_utf8(output.stdout)?)
    }

    fn each_line(&mut self, mut take: impl FnMut(&str)) -> Result<()> {
        let mut child = self.stdout(Stdio::piped()).spawn()?;
        let output = BufReader::new(child.stdout.take().context("it has no output")?);
        output.lines().map_while(Result::ok).for_each(|line| take(&line));
        ensure!(child.wait()?.success(), "{} failed", self.get_program().display());
        Ok(())
    }

    fn succeeds(&mut self) -> bool {
        self.output().is_ok_and(|output| output.status.success())
    }
}
