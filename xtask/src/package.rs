//! What is shipped: Debian packages, RPMs, tarballs and the container image.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result};

use crate::build::{self, Programs};
use crate::debian::Arch;
use crate::guest::{Guest, System};
use crate::oci::{self, Image};
use crate::setup::{self, Need};
use crate::shell::{Run, command, make_empty, step, target_dir, workspace};

pub const VERSION: &str = env!("CARGO_PKG_VERSION");
const CONFIGURATION: &str = "etc/levee/levee.toml";
/// Each with its place.
const FILES: [(&str, &str); 5] = [
    ("deploy/levee.toml", CONFIGURATION),
    ("deploy/levee.toml", "usr/share/levee/levee.toml"),
    ("deploy/systemd/levee.service", "usr/lib/systemd/system/levee.service"),
    ("deploy/systemd/offline.slice", "usr/lib/systemd/system/offline.slice"),
    ("LICENSE-MIT", "usr/share/doc/levee/copyright"),
];
/// With all that it links to. It keeps its layout, so that the links work.
const MANUAL: [&str; 15] = [
    "README.md",
    "LICENSE-MIT",
    "LICENSE-APACHE",
    "Dockerfile",
    "docs",
    "deploy/levee.toml",
    "deploy/levee.full.toml",
    "deploy/grafana",
    "deploy/helm",
    "deploy/kubernetes",
    "deploy/prometheus",
    "deploy/systemd",
    "deploy/yarn/prepare-nodemanager",
    "deploy/yarn/sidecar.yaml",
    "policies/presets",
];

pub fn all(architectures: &[Arch]) -> Result<()> {
    setup::ensure(&[Need::Build, Need::Packages])?;
    let programs = build::for_packages()?;
    println!("{}", image(&programs["levee"])?.display());
    for arch in architectures {
        let agent = match arch {
            _ if arch.to_string() == oci::architecture() => programs["levee"].clone(),
            Arch::Arm64 => {
                setup::ensure(&[Need::Guests])?;
                build::agent_for_arm64(Guest::prepare(System::ARM)?.tree())?
            }
            Arch::Amd64 => anyhow::bail!("the amd64 package is built on amd64: use --arch arm64"),
        };
        let tree = Tree::lay_out(&programs, &agent, *arch)?;
        let dir = target_dir();
        for file in [tree.tarball()?, tree.deb(VERSION, &dir)?, tree.rpm(VERSION, &dir)?] {
            println!("{}", file.display());
        }
    }
    Ok(())
}

/// The files of a package, as they are installed.
pub struct Tree {
    root: PathBuf,
    arch: Arch,
}

impl Tree {
    /// `programs` are this machine's, and `agent` is for `arch`.
    pub fn lay_out(programs: &Programs, agent: &Path, arch: Arch) -> Result<Self> {
        step(&format!("Packaging for {arch}"));
        let root = target_dir().join(format!("package/levee_{VERSION}_{arch}"));
        make_empty(&root)?;
        let place = |path: &str| {
            let path = root.join(path);
            path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
        };
        for (source, path) in FILES {
            command("cp").arg("-R").arg(workspace().join(source)).arg(place(path)?).run()?;
        }
        let mut copy = command("cp");
        copy.current_dir(workspace()).args(["-R", "--parents"]).args(MANUAL);
        copy.arg(root.join("usr/share/doc/levee")).run()?;
        let is_native = arch.to_string() == oci::architecture();
        let mut strip = command(if is_native { "strip" } else { "aarch64-linux-gnu-strip" });
        strip.arg(agent).arg("-o").arg(place("usr/bin/levee")?).run()?;
        Command::new(&programs["manual"]).arg(root.join("usr/share")).run()?;
        command("gzip").args(["-9", "-n", "-r"]).arg(root.join("usr/share/man")).run()?;
        command("chmod").args(["-R", "u=rwX,go=rX"]).arg(&root).run()?;
        Ok(Self { root, arch })
    }

    /// Of one directory, with `etc` and `usr` in it.
    pub fn tarball(&self) -> Result<PathBuf> {
        let name = format!("levee_{VERSION}_{}", self.arch);
        let file = target_dir().join(format!("{name}.tar.gz"));
        let mut tar = command("tar");
        tar.args(["--owner=0", "--group=0", "--sort=name", "-czf"]).arg(&file);
        tar.arg("-C").arg(self.root.join("..")).arg(name).run().map(|()| file)
    }

    pub fn deb(&self, version: &str, dir: &Path) -> Result<PathBuf> {
        // The package's script installs the configuration, so that dpkg never stops to ask about it.
        let root = self.root.with_added_extension("debian");
        make_empty(&root)?;
        command("cp").arg("-al").arg(self.root.join("usr")).arg(&root).run()?;
        let (control, source) = (root.join("DEBIAN"), workspace().join("deploy/debian"));
        make_empty(&control)?;
        let size = command("du").args(["-sk", "--apparent-size"]).arg(&self.root).read()?;
        let fields = fs::read_to_string(source.join("control"))?
            .replace("@VERSION@", version)
            .replace("@ARCH@", &self.arch.to_string())
            .replace("@KIB@", size.split_whitespace().next().context("du said nothing")?)
            .replace("@GLIBC@", &self.newest_glibc()?);
        fs::write(control.join("control"), fields)?;
        let scripts = ["postinst", "prerm", "postrm"].map(|name| source.join(name));
        command("install").arg("--mode=755").args(scripts).arg(&control).run()?;
        command("chmod").arg("755").arg(&root).arg(&control).run()?;
        let file = dir.join(format!("levee_{version}_{}.deb", self.arch));
        let mut build = command("dpkg-deb");
        build.args(["--root-owner-group", "-Zgzip", "--build"]).arg(&root).arg(&file);
        build.read().map(|_| file)
    }

    pub fn rpm(&self, version: &str, dir: &Path) -> Result<PathBuf> {
        let arch = if self.arch == Arch::Amd64 { "x86_64" } else { "aarch64" };
        let (name, work) =
            (format!("levee-{version}-1.{arch}.rpm"), self.root.with_added_extension("rpm"));
        let macros = [
            format!("levee_version {version}"),
            format!("levee_tree {}", self.root.display()),
            format!("_topdir {}", work.display()),
            format!("_dbpath {}", work.join("database").display()),
            format!("_rpmdir {}", dir.display()),
            format!("_rpmfilename {name}"),
        ];
        let mut build = command("rpmbuild");
        build
            .args(["-bb", "--quiet", "--target", arch])
            .args(macros.map(|it| format!("--define={it}")));
        build.arg(workspace().join("deploy/rpm/levee.spec")).read().map(|_| dir.join(name))
    }

    /// The newest version of the C library that the agent's symbols name.
    fn newest_glibc(&self) -> Result<String> {
        let symbols =
            command("readelf").arg("--version-info").arg(self.root.join("usr/bin/levee")).read()?;
        let minor = |word: &str| word.strip_prefix("GLIBC_2.")?.parse::<u32>().ok();
        let newest = symbols.split_whitespace().filter_map(minor).max();
        newest.map(|minor| format!("2.{minor}")).context("the agent names no C library")
    }
}

pub fn image(agent: &Path) -> Result<PathBuf> {
    step("Writing the image");
    let file = target_dir().join(format!("levee_{VERSION}_{}.image.tar", oci::architecture()));
    let [apache, mit] = ["LICENSE-APACHE", "LICENSE-MIT"].map(|name| workspace().join(name));
    let image = Image {
        name: &format!("localhost/levee:{VERSION}"),
        program: agent,
        entrypoint: &["/usr/bin/levee"],
        other_files: &[
            (&apache, "/usr/share/doc/levee/LICENSE-APACHE"),
            (&mit, "/usr/share/doc/levee/LICENSE-MIT"),
        ],
    };
    image.write(&file).map(|()| file)
}
