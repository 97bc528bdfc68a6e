//! etcd and Kubernetes' three servers, on the loopback of a network namespace of our own.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use serde_json::json;

use super::Tools;
use crate::shell::{Run, command, step};

/// QEMU leads this address to the loopback. It is also the first of the services' range, so pods
/// find the API server where they expect it, with no kube-proxy.
const GATEWAY: &str = "10.0.2.1";
const TOKENS: &str = "admin,admin,admin,system:masters\nnode,system:node:node,node,system:nodes\n\
                      second,system:node:second,second,system:nodes\n";
const DEADLINE: Duration = Duration::from_secs(120);

pub struct ControlPlane {
    pub dir: PathBuf,
    logs: PathBuf,
    /// The API server is the second.
    servers: Vec<Child>,
}

impl ControlPlane {
    pub fn start(tools: &Tools, dir: &Path, logs: &Path) -> Result<Self> {
        step("Starting etcd and the control plane");
        if dir.exists() {
            fs::remove_dir_all(dir)?;
        }
        fs::create_dir_all(dir)?;
        let mut plane = Self { dir: dir.into(), logs: logs.into(), servers: Vec::new() };
        command("openssl").args(["genrsa", "-out"]).arg(dir.join("accounts.key")).run()?;
        fs::write(dir.join("tokens.csv"), TOKENS)?;
        let writes = ["create", "update", "patch", "delete"];
        let rule =
            json!({"level": "Metadata", "verbs": writes, "userGroups": ["system:serviceaccounts"]});
        let policy = json!({
            "apiVersion": "audit.k8s.io/v1", "kind": "Policy", "omitStages": ["RequestReceived"], "rules": [rule],
        });
        fs::write(dir.join("audit-policy.json"), policy.to_string())?;
        let authority = dir.join("apiserver.crt");
        write_kubeconfig(&dir.join("admin.conf"), "127.0.0.1", &authority, "admin")?;
        for node in ["node", "second"] {
            write_kubeconfig(
                &dir.join(format!("{node}.conf")),
                GATEWAY,
                Path::new("apiserver.crt"),
                node,
            )?;
        }

        plane.spawn(tools, "etcd", "--data-dir=etcd")?;
        // With conda-forge's etcd, `WatchList` fails every watch that Spark's client opens.
        let flags = format!(
            "--etcd-servers=http://127.0.0.1:2379 --cert-dir=. --bind-address=127.0.0.1 \
             --secure-port=443 --advertise-address={GATEWAY} --endpoint-reconciler-type=none \
             --service-cluster-ip-range=10.0.2.0/28 --token-auth-file=tokens.csv \
             --authorization-mode=Node,RBAC --enable-admission-plugins=NodeRestriction \
             --allow-privileged --service-account-issuer=https://kubernetes.default.svc \
             --service-account-key-file=accounts.key --service-account-signing-key-file=accounts.key \
             --kubelet-preferred-address-types=InternalIP --feature-gates=WatchList=false \
             --audit-policy-file=audit-policy.json --audit-log-path=audit.log"
        );
        plane.spawn(tools, "kube-apiserver", &flags)?;
        let began = Instant::now();
        let ask = ["--kubeconfig=admin.conf", "get", "--raw=/readyz"];
        while !tools.command("kubectl").current_dir(dir).args(ask).succeeds() {
            ensure!(
                began.elapsed() < DEADLINE,
                "the API server did not start: see {}",
                logs.display()
            );
            sleep(Duration::from_millis(500));
        }
        let common = "--kubeconfig=admin.conf --leader-elect=false --secure-port=0";
        plane.spawn(tools, "kube-scheduler", common)?;
        // A scenario that stops the API server must not find the node given up for lost.
        let flags = format!(
            "{common} --service-account-private-key-file=accounts.key --root-ca-file=apiserver.crt \
             --node-monitor-grace-period=10m --flex-volume-plugin-dir=plugins"
        );
        plane.spawn(tools, "kube-controller-manager", &flags)?;
        Ok(plane)
    }

    pub fn api_server_pid(&self) -> u32 {
        self.servers[1].id()
    }

    fn spawn(&mut self, tools: &Tools, name: &str, flags: &str) -> Result<()> {
        let log = File::options()
            .create(true)
            .append(true)
            .open(self.logs.join(format!("{name}.log")))?;
        let mut server = tools.command(name);
        server.current_dir(&self.dir).args(flags.split_whitespace()).stdin(Stdio::null());
        self.servers.push(server.stdout(log.try_clone()?).stderr(log).spawn()?);
        Ok(())
    }
}

impl Drop for ControlPlane {
    fn drop(&mut self) {
        for server in self.servers.iter_mut().rev() {
            let _ = server.kill();
            let _ = server.wait();
        }
    }
}

fn write_kubeconfig(file: &Path, server: &str, authority: &Path, token: &str) -> Result<()> {
    let cluster =
        json!({"server": format!("https://{server}"), "certificate-authority": authority});
    let config = json!({
        "apiVersion": "v1", "kind": "Config", "current-context": "test",
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": token}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
    });
    Ok(fs::write(file, config.to_string())?)
}
