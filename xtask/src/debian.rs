//! Unpacking Debian packages into a directory. It needs no privileges, and runs no package's scripts.

use std::fmt::{self, Display};
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Result, ensure};

use crate::shell::{Run, command, make_empty, step, target_dir};

/// Debian 13, whose kernel is 6.12. Its C library is new enough for programs built on it or on 12.
pub const SUITE: &str = "trixie";
pub const KEYRING: &str = "/usr/share/keyrings/debian-archive-keyring.gpg";
const MIRROR: &str = "http://deb.debian.org/debian";

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Arch {
    Amd64,
    Arm64,
}

impl Display for Arch {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(if *self == Self::Amd64 { "amd64" } else { "arm64" })
    }
}

/// Makes `tree` hold these packages and what they depend on, unless it does already.
pub fn unpack(tree: &Path, (arch, packages): (Arch, &str), purpose: &str) -> Result<()> {
    ensure!(std::env::consts::ARCH == "x86_64", "guests run on x86-64 hosts only");
    let (stamp, recipe) = (tree.with_extension("stamp"), format!("{SUITE} {packages}"));
    if fs::read_to_string(&stamp).is_ok_and(|stamp| stamp == recipe) {
        return Ok(());
    }
    step(&format!("Downloading {purpose} from Debian. It is only unpacked: no script runs"));
    make_empty(tree)?;
    command("mmdebstrap")
        .args(["--variant=extract", "--mode=chrootless", &format!("--architectures={arch}")])
        .args([&format!("--include={packages}"), SUITE])
        .arg(tree)
        .run()?;
    Ok(fs::write(stamp, recipe)?)
}

/// Returns a tar file for `docker import`, of a Debian in which apt believes libelf to be installed.
pub fn base_image() -> Result<PathBuf> {
    let tree = target_dir().join("guest/base-image");
    let packages = "apt,base-files,coreutils,dash,dpkg,libelf1t64";
    unpack(&tree, (Arch::Amd64, packages), "a base image")?;
    let status =
        "Package: libelf1\nStatus: install ok installed\nVersion: 1\nArchitecture: amd64\n";
    fs::write(tree.join("var/lib/dpkg/status"), status)?;
    fs::write(tree.join("etc/apt/sources.list"), "")?;
    let file = tree.with_extension("tar");
    let mut tar = command("tar");
    tar.args([
        "--owner=0",
        "--group=0",
        "--exclude=./usr/share/locale",
        "--exclude=./etc/apt/sources.list.d/*",
        "-cf",
    ]);
    tar.arg(&file).arg("-C").arg(&tree).arg(".").run().map(|()| file)
}

/// One suite, through an apt whose sources and lists are not this machine's.
pub struct Archive {
    dir: PathBuf,
    arch: Arch,
}

impl Archive {
    pub fn open(dir: &Path, suite: &str, arch: Arch) -> Result<Self> {
        make_empty(dir)?;
        fs::create_dir_all(dir.join("lists/partial"))?;
        let source = format!("deb [signed-by={KEYRING}] {MIRROR} {suite} main\n");
        fs::write(dir.join("sources.list"), source)?;
        let archive = Self { dir: dir.into(), arch };
        archive.apt("apt-get").args(["--error-on=any", "update"]).run()?;
        Ok(archive)
    }

    /// The packages whose names begin so.
    pub fn names(&self, prefix: &str) -> Result<Vec<String>> {
        let names = self.apt("apt-cache").args(["pkgnames", prefix]).read()?;
        Ok(names.lines().map(Into::into).collect())
    }

    /// Makes `tree` hold these packages alone.
    pub fn extract(&self, packages: &[String], tree: &Path) -> Result<()> {
        make_empty(tree)?;
        self.apt("apt-get").arg("download").args(packages).run()?;
        for file in fs::read_dir(&self.dir)?.flatten().map(|entry| entry.path()) {
            if file.extension().is_some_and(|it| it == "deb") {
                command("dpkg-deb").arg("--extract").arg(&file).arg(tree).run()?;
                fs::remove_file(file)?;
            }
        }
        Ok(())
    }

    fn apt(&self, program: &str) -> Command {
        let (dir, arch) = (self.dir.display(), self.arch);
        let options = [
            format!("Dir::Etc::SourceList={dir}/sources.list"),
            format!("Dir::Etc::SourceParts={dir}/lists/partial"),
            format!("Dir::State::Lists={dir}/lists"),
            format!("Dir::Cache={dir}"),
            format!("APT::Architecture={arch}"),
            format!("APT::Architectures={arch}"),
            "Dir::State::Status=/dev/null".into(),
            "Acquire::Languages=none".into(),
            // Its own user may not be allowed into the workspace.
            "APT::Sandbox::User=root".into(),
        ];
        let mut apt = command(program);
        apt.current_dir(&self.dir).arg("-qq").args(options.map(|it| format!("--option={it}")));
        apt
    }
}
