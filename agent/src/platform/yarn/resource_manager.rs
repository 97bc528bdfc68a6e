//! The calls to whichever ResourceManager is active.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use hyper::Method;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::http::{Call, Failure, Http};
use super::ids::ContainerId;
use super::replies::{Size, list, number, text};

const API: &str = "/ws/v1/cluster";
/// When the scheduler may kill what exceeds a new size, in milliseconds: 24.8 days. "Never" would
/// leave an earlier deadline in force, and no value at all means "now".
const FARTHEST_DEADLINE: i32 = i32::MAX;
/// How often the node is read back after a resize, which takes effect a moment after it is accepted.
const LOOKS: u32 = 6;
const FIRST_LOOK: Duration = Duration::from_millis(100);

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Application {
    pub queue: String,
    pub priority: i32,
    pub master: Master,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Master {
    /// The id of the container in which the latest attempt's master runs.
    In(String),
    Unmanaged,
    /// Levee's user may not view the application.
    Hidden,
}

pub struct Node {
    pub state: String,
    pub size: Size,
    /// The node's resources other than memory and vcores, such as GPUs.
    pub other_resources: Vec<String>,
}

pub struct ResourceManager {
    pub http: Http,
    /// The index of the ResourceManager that answered last.
    active: AtomicUsize,
}

impl ResourceManager {
    pub fn new(http: Http) -> Self {
        Self { http, active: AtomicUsize::new(0) }
    }

    /// Tries each ResourceManager in turn, starting with the last to answer. Every call is safe to repeat.
    async fn call(&self, call: Call) -> Result<Value, Failure> {
        let (servers, mut failures) = (&self.http.access.resource_managers, Vec::new());
        let first = self.active.load(Relaxed);
        for index in (first..servers.len()).chain(0..first) {
            match self.http.call(&servers[index], &call).await {
                Err(Failure::Denied(why) | Failure::Other(why)) => failures.push(why),
                answer => {
                    self.active.store(index, Relaxed);
                    return answer;
                }
            }
        }
        Err(Failure::Other(failures.join("; ")))
    }

    pub async fn application(&self, id: &str) -> Result<Application, Failure> {
        let path = format!("{API}/apps/{id}?deSelects=resourceRequests");
        let app = &self.call(Call::get(path)).await?["app"];
        // The URL of the master's logs names its container, which saves a request for the attempts.
        let logs = app["amContainerLogs"].as_str().unwrap_or_default();
        let master = match logs.split('/').find_map(ContainerId::parse) {
            Some(container) => Master::In(container.text),
            None if app["unmanagedApplication"] == true => Master::Unmanaged,
            None => Master::Hidden,
        };
        Ok(Application {
            queue: text(app, "queue")?,
            priority: number(app, "priority").unwrap_or(0),
            master,
        })
    }

    pub async fn kill(&self, application: &str, why: &str) -> Result<(), Failure> {
        let body = Some(json!({"state": "KILLED", "diagnostics": why}));
        let path = format!("{API}/apps/{application}/state");
        self.call(Call { method: Method::PUT, path, body }).await.map(drop)
    }

    pub async fn node(&self, id: &str) -> Result<Node, Failure> {
        let node = &self.call(Call::get(format!("{API}/nodes/{id}"))).await?["node"];
        let total = &node["totalResource"];
        let kinds = list(&total["resourceInformations"]["resourceInformation"]).iter();
        let names = kinds
            .filter(|it| number(it, "value").is_ok_and(|value: i64| value > 0))
            .flat_map(|it| text(it, "name"));
        Ok(Node {
            state: text(node, "state")?,
            size: Size::read(total, "memory", "vCores")?,
            other_resources: names.filter(|name| name != "memory-mb" && name != "vcores").collect(),
        })
    }

    /// Reads the scheduler's minimum allocation, where `what` is `mb` or `vcores`. A node that
    /// registers with less is told to shut down.
    pub async fn minimum_allocation(&self, what: &str) -> Result<u32, Failure> {
        self.setting(&format!("yarn.scheduler.minimum-allocation-{what}")).await
    }

    /// Reads the size of the largest container that the scheduler is configured to grant.
    pub(super) async fn maximum_allocation(&self) -> Result<Size, Failure> {
        Ok(Size {
            memory_mb: self.setting("yarn.scheduler.maximum-allocation-mb").await?,
            vcores: self.setting("yarn.scheduler.maximum-allocation-vcores").await?,
        })
    }

    async fn setting(&self, name: &str) -> Result<u32, Failure> {
        number(&self.call(Call::get(format!("/conf?name={name}"))).await?["property"], "value")
    }

    /// Lists the id and the size of each node that accepts containers.
    pub(super) async fn running_nodes(&self) -> Result<Vec<(String, Size)>, Failure> {
        let reply = self.call(Call::get(format!("{API}/nodes?states=RUNNING"))).await?;
        let read = |node: &Value| {
            Ok((text(node, "id")?, Size::read(&node["totalResource"], "memory", "vCores")?))
        };
        list(&reply["nodes"]["node"]).iter().map(read).collect()
    }

    /// Resizes the node without killing any container. It succeeds once the new size has been read back.
    pub async fn resize(&self, id: &str, node: &Node, size: Size) -> Result<(), Failure> {
        // A node that is being decommissioned is kept at what it uses.
        if node.state != "RUNNING" {
            return Err(Failure::Other(format!("it is {}", node.state)));
        } else if let Some(resource) = node.other_resources.first() {
            return Err(Failure::Other(format!("a resize would take away its {resource}")));
        }
        let resource = json!({"memory": size.memory_mb, "vCores": size.vcores});
        let body = Some(json!({"resource": resource, "overCommitTimeout": FARTHEST_DEADLINE}));
        let path = format!("{API}/nodes/{id}/resource");
        self.call(Call { method: Method::POST, path, body }).await?;
        for look in 0..LOOKS {
            tokio::time::sleep(FIRST_LOOK * (1 << look)).await;
            if self.node(id).await?.size == size {
                return Ok(());
            }
        }
        Err(Failure::Other(format!("{size} was accepted, but has not taken effect")))
    }
}
