//! What the NodeManager says of itself and its containers.

use std::path::PathBuf;

use serde_json::Value;

use super::http::{Call, Failure, Http};
use super::replies::{Size, lacks, list, number, text};

#[derive(Clone, Debug, PartialEq)]
pub struct Info {
    /// The node's id, `HOST:PORT`, by which the ResourceManager knows it.
    pub id: String,
    pub started: u64,
    /// The node's size. It catches up with the ResourceManager's figure within a heartbeat.
    pub size: Size,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Container {
    pub id: String,
    pub user: String,
    pub is_running: bool,
    pub size: Size,
}

/// The NodeManager's settings. Any of them may be unset or hidden.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Conf {
    pub memory_mb: Option<u32>,
    pub vcores: Option<u32>,
    pub local_dirs: Vec<PathBuf>,
}

async fn get(http: &Http, path: &str) -> Result<Value, Failure> {
    http.call(&http.access.node_manager, &Call::get(path)).await
}

pub async fn info(http: &Http) -> Result<Info, Failure> {
    let info = &get(http, "/ws/v1/node/info").await?["nodeInfo"];
    let is_plain =
        |id: &String| id.chars().all(|it| it.is_ascii_alphanumeric() || ".-_:[]".contains(it));
    Ok(Info {
        // The id has no port until the NodeManager has registered.
        id: text(info, "id")
            .ok()
            .filter(|id| id.contains(':') && is_plain(id))
            .ok_or_else(|| lacks("id"))?,
        started: number(info, "nmStartupTime")?,
        size: Size::read(info, "totalPmemAllocatedContainersMB", "totalVCoresAllocatedContainers")?,
    })
}

pub async fn containers(http: &Http) -> Result<Vec<Container>, Failure> {
    let reply = get(http, "/ws/v1/node/containers").await?;
    let container = |it: &Value| {
        Ok(Container {
            id: text(it, "id")?,
            user: text(it, "user")?,
            is_running: it["state"] == "RUNNING",
            size: Size::read(it, "totalMemoryNeededMB", "totalVCoresNeeded").unwrap_or_default(),
        })
    };
    let is_live = |it: &&Value| it["state"] != "DONE";
    list(&reply["containers"]["container"]).iter().filter(is_live).map(container).collect()
}

pub async fn conf(http: &Http) -> Result<Conf, Failure> {
    let setting =
        async |key: &str| match get(http, &format!("/conf?name=yarn.nodemanager.{key}")).await {
            Ok(mut reply) => Ok(reply["property"].take()),
            Err(Failure::Denied(_)) => Ok(Value::Null),
            Err(failure) => Err(failure),
        };
    let dirs = text(&setting("local-dirs").await?, "value").unwrap_or_default();
    let dirs = dirs.split(',').map(|dir| PathBuf::from(dir.trim().trim_start_matches("file:")));
    Ok(Conf {
        // These settings are -1 if the NodeManager detects its size itself.
        memory_mb: number(&setting("resource.memory-mb").await?, "value").ok(),
        vcores: number(&setting("resource.cpu-vcores").await?, "value").ok(),
        local_dirs: dirs
            .filter(|dir| dir.is_absolute())
            .map(|dir| dir.components().collect())
            .collect(),
    })
}
