//! Installing what a task lacks: by itself on Debian, and elsewhere by naming it.

use std::path::{Path, PathBuf};
use std::{env, fs};

use anyhow::{Context, Result, bail};

use crate::shell::{self, Run, cargo, command, find, step};
use crate::{compile, debian};

/// It links against the LLVM of this machine, so it is built here rather than downloaded.
const LINKER: &str = "bpf-linker@^0.13";

#[derive(Clone, Copy, PartialEq)]
pub enum Need {
    Build,
    Lints,
    Guests,
    /// Beside `Guests`.
    Cluster,
    Java,
    Pip,
    Arm64,
    Packages,
}

/// Something from the distribution.
struct Package {
    debian: String,
    what: String,
}

pub fn ensure(needs: &[Need]) -> Result<()> {
    let rustc = command("rustc").arg("-vV").read()?;
    let field = |name: &str| {
        rustc
            .lines()
            .find_map(|line| line.strip_prefix(name))
            .with_context(|| format!("rustc gave no {name}"))
    };
    let (release, llvm) = (field("release: ")?, field("LLVM version: ")?);
    let llvm = llvm.split('.').next().unwrap_or(llvm);

    install_packages(&missing_packages(needs, llvm))?;
    if !compile::has_rust_src()? {
        install_rust_src(release)?;
    }
    if !compile::has_linker() {
        install_linker(llvm)?;
    }
    for (subcommand, component) in [("fmt", "rustfmt"), ("clippy", "clippy")] {
        if needs.contains(&Need::Lints) && !cargo(subcommand).arg("--version").succeeds() {
            step(&format!("Installing {component}"));
            command("rustup").args(["component", "add", component]).run()?;
        }
    }
    Ok(())
}

fn missing_packages(needs: &[Need], llvm: &str) -> Vec<Package> {
    let library = |name: &str| command("pkg-config").arg(name).succeeds();
    let (program, guests) = (|name: &str| find(name).is_some(), needs.contains(&Need::Guests));
    let (cluster, java) = (needs.contains(&Need::Cluster), needs.contains(&Need::Java));
    let (llvm_package, llvm_name) =
        (format!("llvm-{llvm}-dev"), format!("LLVM {llvm} and its development files"));
    let arm64 = needs.contains(&Need::Arm64);
    let arm64_libc = Path::new("/usr/aarch64-linux-gnu/include/stdio.h");
    let keyring = Path::new(debian::KEYRING);
    [
        (program("cc") && program("make"), "build-essential", "a C compiler and make"),
        (program("pkg-config"), "pkg-config", "pkg-config"),
        (library("libelf"), "libelf-dev", "libelf's development files"),
        (library("zlib"), "zlib1g-dev", "zlib's development files"),
        (compile::has_linker() || llvm_bin(llvm).is_some(), &llvm_package, &llvm_name),
        (!guests || program("mmdebstrap"), "mmdebstrap", "mmdebstrap, with apt and dpkg"),
        (!guests || keyring.exists(), "debian-archive-keyring", "Debian's archive keyring"),
        (!guests || program("setpriv"), "util-linux", "setpriv, from util-linux"),
        (!guests || program("mke2fs"), "e2fsprogs", "e2fsprogs"),
        (!needs.contains(&Need::Packages) || program("dpkg-deb"), "dpkg", "dpkg-deb"),
        (!needs.contains(&Need::Packages) || program("rpmbuild"), "rpm", "rpmbuild"),
        (!cluster || program("ip"), "iproute2", "iproute2"),
        (!cluster || program("openssl"), "openssl", "OpenSSL's command"),
        (!cluster || program("curl"), "curl", "curl"),
        (!java || program("jlink"), "default-jdk-headless", "a JDK, 17 or later"),
        (!needs.contains(&Need::Pip) || program("pip3"), "python3-pip", "pip"),
        (!java || program("mvn"), "maven", "Maven"),
        (!arm64 || program("aarch64-linux-gnu-gcc"), "gcc-aarch64-linux-gnu", "GCC for arm64"),
        (!arm64 || arm64_libc.exists(), "libc6-dev-arm64-cross", "the C library for arm64"),
    ]
    .into_iter()
    .filter(|(present, ..)| !present)
    .map(|(_, debian, what)| Package { debian: debian.into(), what: what.into() })
    .collect()
}

/// The directory of an `llvm-config` of this major version whose libraries are installed.
fn llvm_bin(major: &str) -> Option<PathBuf> {
    [format!("llvm-config-{major}"), "llvm-config".into()].iter().find_map(|name| {
        let answer = command(name).args(["--version", "--bindir", "--includedir"]).read().ok()?;
        let [version, bin, include] = answer.lines().collect::<Vec<_>>()[..] else { return None };
        let complete = Path::new(include).join("llvm-c/Core.h").exists();
        (version.split('.').next() == Some(major) && complete).then(|| bin.into())
    })
}

fn install_packages(missing: &[Package]) -> Result<()> {
    if missing.is_empty() {
        return Ok(());
    }
    let list: String =
        missing.iter().map(|it| format!("\n  - {} (Debian: {})", it.what, it.debian)).collect();
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    if !release.lines().any(|line| line == "ID=debian") {
        bail!("install these with your package manager, then run this again:{list}");
    }
    step(&format!("Installing with apt:{list}"));
    let apt = || {
        let mut apt = shell::as_root("env");
        apt.args(["DEBIAN_FRONTEND=noninteractive", "apt-get", "-q"]);
        apt
    };
    // One broken third-party source fails the update, and need not stop the install.
    if let Err(error) = apt().arg("update").run() {
        eprintln!("{error:#}");
    }
    let packages = missing.iter().map(|package| &package.debian);
    let installed = apt().args(["install", "-y", "--no-install-recommends"]).args(packages).run();
    installed.with_context(|| format!("install these another way, then run this again:{list}"))
}

/// From rustup or, where that cannot download, from conda-forge's copy of the same files.
fn install_rust_src(release: &str) -> Result<()> {
    step("Installing the Rust sources");
    let rustup = command("rustup").args(["component", "add", "rust-src"]).run();
    if rustup.is_ok() || find("micromamba").is_none() {
        return rustup.context("install your toolchain's rust-src component, then run this again");
    }
    let prefix = shell::target_dir().join("rust-src");
    command("micromamba")
        .args(["create", "--yes", "--no-deps", "--channel", "conda-forge", "--prefix"])
        .arg(&prefix)
        .arg(format!("rust-src={release}"))
        .run()?;
    let rustlib = compile::sysroot()?.join("lib/rustlib");
    command("cp").arg("-RL").arg(prefix.join("lib/rustlib/src")).arg(rustlib).run()?;
    Ok(fs::remove_dir_all(prefix)?)
}

fn install_linker(llvm: &str) -> Result<()> {
    step("Building bpf-linker");
    let bin = llvm_bin(llvm).with_context(|| format!("cannot find llvm-config for LLVM {llvm}"))?;
    let path = env::var_os("PATH").unwrap_or_default();
    cargo("install")
        .args([
            LINKER,
            "--locked",
            "--force",
            "--no-default-features",
            "--features",
            &format!("llvm-{llvm}"),
        ])
        // LLVM does all of its work.
        .env("CARGO_PROFILE_RELEASE_OPT_LEVEL", "0")
        .env("CARGO_PROFILE_RELEASE_DEBUG", "false")
        .env("PATH", env::join_paths([bin].into_iter().chain(env::split_paths(&path)))?)
        .run()?;
    if !compile::has_linker() {
        bail!("bpf-linker is installed but not on PATH: add cargo's `bin` directory to it");
    }
    Ok(())
}
