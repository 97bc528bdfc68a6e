//! The Kubernetes programs: from `PATH`, else from conda-forge, else from their makers.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use sha2::{Digest, Sha256};

use crate::shell::{Run, command, find, step, target_dir, tied};

const SERIES: &str = "1.34";
const RELEASE: &str = "https://dl.k8s.io/release/v1.34.3/bin/linux/amd64";
const ETCD: &str = "https://github.com/etcd-io/etcd/releases/download/v3.6.4";
const HELM: &str = "https://get.helm.sh/helm-v3.19.0-linux-amd64.tar.gz";
const KUBERNETES: [&str; 5] =
    ["kube-apiserver", "kube-controller-manager", "kube-scheduler", "kubelet", "kubectl"];
const OTHERS: [&str; 2] = ["etcd", "helm"];

/// A directory that has them all.
pub struct Tools(pub PathBuf);

impl Tools {
    pub fn find() -> Result<Self> {
        let home = target_dir().join("kubernetes");
        let tools = Self(home.join("bin"));
        let all = KUBERNETES.into_iter().chain(OTHERS);
        let missing: Vec<_> = all.filter(|name| !tools.0.join(name).exists()).collect();
        fs::create_dir_all(&tools.0)?;
        for name in missing {
            let program = match on_path(name) {
                Some(program) => program,
                None => from_conda_forge(&home, name).or_else(|error| {
                    eprintln!("{error:#}");
                    from_makers(&home, name).with_context(|| format!("put {name} on PATH"))
                })?,
            };
            // A link to a program that has gone may be in the way.
            let _ = fs::remove_file(tools.0.join(name));
            symlink(program, tools.0.join(name))?;
        }
        Ok(tools)
    }

    pub fn command(&self, name: &str) -> Command {
        tied(self.0.join(name))
    }
}

fn on_path(name: &str) -> Option<PathBuf> {
    let ask: &[&str] = if name == "kubectl" { &["version", "--client"] } else { &["--version"] };
    let is_right =
        || command(name).args(ask).read().is_ok_and(|it| it.contains(&format!(" v{SERIES}.")));
    find(name).filter(|_| OTHERS.contains(&name) || is_right())
}

fn from_conda_forge(home: &Path, name: &str) -> Result<PathBuf> {
    let prefix = home.join("conda");
    let program = prefix.join("bin").join(name);
    if !program.exists() {
        step("Downloading Kubernetes, etcd and Helm from conda-forge");
        command("micromamba")
            .args(["create", "--yes", "--quiet", "--channel", "conda-forge", "--prefix"])
            .arg(&prefix)
            .args(["server", "node", "client"].map(|part| format!("kubernetes-{part}={SERIES}")))
            .args(["etcd", "kubernetes-helm"])
            .run()?;
    }
    Ok(program)
}

fn from_makers(home: &Path, name: &str) -> Result<PathBuf> {
    step(&format!("Downloading {name} from its makers"));
    let (url, sums) = match name {
        "etcd" => (format!("{ETCD}/etcd-v3.6.4-linux-amd64.tar.gz"), format!("{ETCD}/SHA256SUMS")),
        "helm" => (HELM.into(), format!("{HELM}.sha256sum")),
        _ => (format!("{RELEASE}/{name}"), format!("{RELEASE}/{name}.sha256")),
    };
    let curl = |url: &str| {
        let mut curl = command("curl");
        curl.args(["--fail", "--location", "--silent", "--show-error", url]);
        curl
    };
    let (download, program) = (home.join("download"), home.join(name));
    curl(&url).arg("--output").arg(&download).run()?;
    let sum = format!("{:x}", Sha256::digest(fs::read(&download)?));
    ensure!(curl(&sums).read()?.contains(&sum), "{url} does not match its checksum");
    if OTHERS.contains(&name) {
        let member = ["--strip-components=1", "--wildcards", &format!("*/{name}")];
        command("tar").arg("-xzf").arg(&download).arg("-C").arg(home).args(member).run()?;
    } else {
        fs::rename(download, &program)?;
    }
    fs::set_permissions(&program, fs::Permissions::from_mode(0o755))?;
    Ok(program)
}
