//! A real cluster with one node, used as an operator would: through kubectl, Helm and a shell.

mod levee;
mod pod;

use std::io::{Read, Write};
use std::net::TcpStream;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Duration;
use std::{env, fs};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

pub use levee::{AGENT_ACCOUNT, Levee};
pub use pod::{POD_PORT, Pod, borrow_from_node, merged, offline, pod_template};

const NODE_SHELL: &str = "10.0.2.20:7001";
const EXIT: &str = "LEVEE-EXIT ";

/// Waits until `look` finds something. It looks seldom, since kubectl takes CPU from the guest.
pub fn eventually<T>(what: &str, look: impl FnMut() -> Result<Option<T>>) -> Result<T> {
    let patience = crate::patience().max(Duration::from_secs(40));
    crate::expected(what, crate::poll(what, patience, Duration::from_millis(700), look)?)
}

pub fn until(what: &str, mut holds: impl FnMut() -> Result<bool>) -> Result<()> {
    eventually(what, || Ok(holds()?.then_some(())))
}

/// Runs a program with these plain words and this input, and returns its output.
pub fn tool(program: &str, words: &str, input: &str) -> Result<String> {
    let mut command = Command::new(program);
    command.args(words.split_whitespace());
    let mut child =
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()?;
    child.stdin.take().context("no pipe")?.write_all(input.as_bytes())?;
    let done = child.wait_with_output()?;
    ensure!(
        done.status.success(),
        "`{program} {words}` failed: {}",
        String::from_utf8_lossy(&done.stderr)
    );
    Ok(String::from_utf8(done.stdout)?)
}

pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

/// The cluster, with a namespace for one scenario.
pub struct Cluster {
    pub namespace: String,
    dir: PathBuf,
    oom_kills_before: String,
    /// An overloaded containerd can leak one, which is no fault of the next scenario.
    earlier_shims: Vec<String>,
}

impl Cluster {
    pub fn new(namespace: &str) -> Result<Self> {
        let dir = env::var_os("LEVEE_CLUSTER");
        let dir =
            dir.context("this needs a throwaway cluster: use `cargo xtask test kubernetes`")?;
        let mut cluster = Self {
            namespace: namespace.into(),
            dir: dir.into(),
            oom_kills_before: String::new(),
            earlier_shims: Vec::new(),
        };
        cluster.kubectl(&format!("create namespace {namespace}"))?;
        until("the node to be ready", || {
            let is_ready = cluster
                .get("node node")
                .is_ok_and(|it| condition(&it, "Ready")["status"] == "True");
            Ok(is_ready && cluster.get("serviceaccount default").is_ok())
        })?;
        cluster.oom_kills_before = cluster.oom_kills()?;
        cluster.earlier_shims = cluster.shims()?;
        Ok(cluster)
    }

    /// The process ids of containerd's shims that have started during this scenario.
    fn shims(&self) -> Result<Vec<String>> {
        let all = self.shell("pidof containerd-shim-runc-v2 || true")?;
        Ok(all
            .split_whitespace()
            .map(String::from)
            .filter(|it| !self.earlier_shims.contains(it))
            .collect())
    }

    /// Fails unless each new shim has a child in the cgroup of a pod that exists. Counting shims
    /// would not do: containerd gives a pod a second one if the first takes 100 ms to answer.
    pub fn ensure_no_shim_outlives_its_pod(&self) -> Result<()> {
        let mut leftovers = Vec::new();
        until("every shim to belong to a pod", || {
            leftovers = self.shims_without_a_pod()?;
            Ok(leftovers.is_empty())
        })
        .with_context(|| format!("these shims are left: {leftovers:?}"))
    }

    /// Returns the command line of each such shim, and its children's cgroups.
    fn shims_without_a_pod(&self) -> Result<Vec<String>> {
        let pods = self.list("pods --all-namespaces")?;
        let uids = Vec::from_iter(pods.iter().filter_map(|pod| pod["metadata"]["uid"].as_str()));
        let mut leftovers = Vec::new();
        for shim in self.shims()? {
            let description = self.shell(&format!(
                r"tr '\0' ' ' </proc/{shim}/cmdline
                for child in $(cat /proc/{shim}/task/*/children); do cat /proc/$child/cgroup; done; true"
            ))?;
            // The systemd driver writes a UID with underscores.
            if !uids.iter().any(|uid| description.replace('_', "-").contains(uid)) {
                leftovers.push(description);
            }
        }
        Ok(leftovers)
    }

    pub fn kubectl(&self, words: &str) -> Result<String> {
        tool("kubectl", &format!("--namespace={} {words}", self.namespace), "")
    }

    pub fn get(&self, what: &str) -> Result<Value> {
        Ok(serde_json::from_str(&self.kubectl(&format!("get --output=json {what}"))?)?)
    }

    pub fn list(&self, what: &str) -> Result<Vec<Value>> {
        Ok(items(&self.get(what)?["items"]).to_vec())
    }

    pub fn create(&self, object: &Value) -> Result<()> {
        tool("kubectl", &format!("--namespace={} create -f -", self.namespace), &object.to_string())
            .map(drop)
    }

    pub fn node(&self) -> Result<Value> {
        self.get("node node")
    }

    /// As `KEY:EFFECT`.
    pub fn taints(&self) -> Result<Vec<String>> {
        let text = |it: &Value| Some(format!("{}:{}", it["key"].as_str()?, it["effect"].as_str()?));
        Ok(items(&self.node()?["spec"]["taints"]).iter().filter_map(text).collect())
    }

    /// The Events with this reason that concern the object, in any namespace.
    pub fn events(&self, kind: &str, name: &str, reason: &str) -> Result<Vec<Value>> {
        let fields =
            format!("involvedObject.kind={kind},involvedObject.name={name},reason={reason}");
        let scope = if kind == "Node" { "--all-namespaces" } else { "" };
        self.list(&format!("events {scope} --field-selector={fields}"))
    }

    /// Runs a script as root on the node, and returns its output.
    pub fn shell(&self, script: &str) -> Result<String> {
        let mut stream = TcpStream::connect(NODE_SHELL)?;
        stream.set_read_timeout(Some(2 * crate::patience()))?;
        write!(stream, "(\n{script}\n) </dev/null 2>&1; echo \"{EXIT}$?\"; exit\n")?;
        let mut output = String::new();
        stream
            .read_to_string(&mut output)
            .with_context(|| format!("running `{script}` on the node"))?;
        let (output, code) = output.rsplit_once(EXIT).context("the node's shell ended")?;
        ensure!(code.trim() == "0", "`{script}` failed on the node: {output}");
        Ok(output.trim().into())
    }

    fn oom_kills(&self) -> Result<String> {
        self.shell("grep oom_kill /proc/vmstat")
    }

    /// Fails if the kernel or the kubelet has had to step in.
    pub fn ensure_nobody_else_acted(&self) -> Result<()> {
        crate::expect!(self.oom_kills()? == self.oom_kills_before, "the kernel's OOM killer ran");
        let met = self.events("Node", "node", "EvictionThresholdMet")?;
        crate::expect!(met.is_empty(), "the kubelet's threshold was met: {met:?}");
        Ok(())
    }

    /// Makes the API server hang, until the result is dropped.
    pub fn stop_api_server(&self) -> Result<Outage> {
        let pid = Pid::from_raw(env::var("LEVEE_API_SERVER_PID")?.parse()?);
        kill(pid, Signal::SIGSTOP)?;
        Ok(Outage(pid))
    }

    /// Each write that the agents' account has tried, from the API server's audit log.
    pub fn agents_writes(&self) -> Result<Vec<String>> {
        let log = fs::read_to_string(self.dir.join("audit.log"))?;
        let entries = log.lines().flat_map(serde_json::from_str::<Value>);
        let ours = entries.filter(|entry| entry["user"]["username"] == AGENT_ACCOUNT);
        Ok(ours
            .map(|it| {
                format!("{} {} {}", it["verb"], it["requestURI"], it["responseStatus"]["code"])
            })
            .collect())
    }

    fn clean_up(&self) -> Result<()> {
        let agent = self.shell(
            "cat /var/log/pods/kube-system_levee-*/levee/*.log | cut -d' ' -f4- | tail -n 80",
        );
        println!("The agent's log:\n{}", agent.unwrap_or_default());
        println!("{}", self.kubectl("get pods,events --output=wide")?);
        println!("{}", self.shell("grep -h '^E\\|level=error' /var/log/kubelet.log /var/log/containerd.log | tail -n 15 | cut -c-400")?);
        self.kubectl("delete deployments,daemonsets,statefulsets,jobs,pods --all --wait=false")?;
        until("the scenario's pods to go", || Ok(self.list("pods")?.is_empty()))
    }
}

impl Drop for Cluster {
    fn drop(&mut self) {
        if let Err(error) = self.clean_up() {
            // The next scenario must not run in what is left.
            eprintln!("cannot clean up: {error:#}");
            std::process::exit(1);
        }
    }
}

pub struct Outage(Pid);

impl Drop for Outage {
    fn drop(&mut self) {
        let _ = kill(self.0, Signal::SIGCONT);
    }
}

/// Null if the pod or node has no such condition.
pub fn condition<'a>(object: &'a Value, kind: &str) -> &'a Value {
    items(&object["status"]["conditions"])
        .iter()
        .find(|it| it["type"] == kind)
        .unwrap_or(&Value::Null)
}
