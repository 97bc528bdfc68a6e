//! Reading a container's name, image and labels from the files that its engine keeps.
//!
//! An engine writes them before it makes the container's cgroup, and they can be read while it is
//! down or hung. Its API is asked only about containers that are not in those files.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Empty};
use hyper::Request;
use hyper::header::HOST;
use hyper_util::rt::TokioIo;
use rusqlite::{Connection, OpenFlags};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::net::UnixStream;

use crate::model::config::containers::Container;

/// Names, images and label values are cut to this many characters.
const MAX_TEXT: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Engine {
    Docker,
    Podman,
}

/// One user's installation of an engine.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Store {
    pub engine: Engine,
    pub uid: u32,
}

/// Where one installation's data may be.
pub struct Places {
    pub engine: Engine,
    /// Docker's `data-root` or Podman's `graphroot`: the configured one, and then the usual ones.
    pub directories: Vec<PathBuf>,
    pub socket: PathBuf,
}

impl Places {
    /// `home` is the user's home directory, or `None` for root.
    pub fn of(Store { engine, uid }: Store, home: Option<&Path>) -> Self {
        let (etc, data, run): (PathBuf, PathBuf, PathBuf) = match home {
            Some(home) => {
                (home.join(".config"), home.join(".local/share"), format!("/run/user/{uid}").into())
            }
            None => ("/etc".into(), "/var/lib".into(), "/run".into()),
        };
        let read = |file: &str| fs::read_to_string(etc.join(file)).ok();
        let (configured, usual, socket) = match engine {
            Engine::Docker => (
                read("docker/daemon.json").and_then(|text| {
                    Some(serde_json::from_str::<Value>(&text).ok()?["data-root"].as_str()?.into())
                }),
                [data.join("docker"), "/var/snap/docker/common/var-lib-docker".into()],
                "docker.sock",
            ),
            Engine::Podman => (
                read("containers/storage.conf").and_then(|text| {
                    let table = text.parse::<toml::Table>().ok()?;
                    Some(table.get("storage")?.get("graphroot")?.as_str()?.into())
                }),
                [data.join("containers/storage"), run.join("containers/storage")],
                "podman/podman.sock",
            ),
        };
        let directories = configured.into_iter().chain(usual).collect();
        Self { engine, directories, socket: run.join(socket) }
    }

    /// Reads a container from the engine's files, keeping only the labels in `keys`.
    pub fn read(&self, id: &str, keys: &BTreeSet<String>) -> Option<Container> {
        self.directories.iter().find_map(|directory| match self.engine {
            Engine::Docker => read_docker(&directory.join("containers").join(id), keys).ok(),
            Engine::Podman => read_podman(&directory.join("db.sql"), id, keys).ok(),
        })
    }

    /// Asks the engine, through Docker's API, which Podman serves too.
    pub async fn ask(&self, id: &str, keys: &BTreeSet<String>) -> Result<Container> {
        let stream = UnixStream::connect(&self.socket).await?;
        let (mut sender, connection) =
            hyper::client::conn::http1::handshake(TokioIo::new(stream)).await?;
        tokio::spawn(connection);
        let request = Request::get(format!("/containers/{id}/json")).header(HOST, "engine");
        let reply = sender.send_request(request.body(Empty::<Bytes>::new())?).await?;
        ensure!(reply.status().is_success(), "{}", reply.status());
        let body: Value = serde_json::from_slice(&reply.collect().await?.to_bytes())?;
        from_docker(&body, &body["HostConfig"], keys)
    }
}

fn read_docker(directory: &Path, keys: &BTreeSet<String>) -> Result<Container> {
    let json =
        |file| anyhow::Ok(serde_json::from_slice::<Value>(&fs::read(directory.join(file))?)?);
    from_docker(&json("config.v2.json")?, &json("hostconfig.json")?, keys)
}

fn from_docker(container: &Value, host: &Value, keys: &BTreeSet<String>) -> Result<Container> {
    let config = &container["Config"];
    let image = text(&config["Image"]).unwrap_or_default();
    Ok(Container {
        name: text(&container["Name"]).context("it has no name")?.trim_start_matches('/').into(),
        // The legacy builder runs each step as a container, and marks it in no other way.
        is_build_step: image.starts_with("sha256:")
            && config["Healthcheck"]["Test"][0] == "NONE"
            && host["LogConfig"]["Type"] == "none"
            && ["", "no"].contains(&host["RestartPolicy"]["Name"].as_str().unwrap_or_default()),
        labels: labels(&config["Labels"], keys),
        image,
    })
}

fn read_podman(database: &Path, id: &str, keys: &BTreeSet<String>) -> Result<Container> {
    // An immutable database is read without locks, so Levee and Podman never wait for each other.
    // A read that meets a write fails, and is tried again.
    let path: String =
        form_urlencoded::byte_serialize(database.as_os_str().as_encoded_bytes()).collect();
    let uri = format!("file:{}?immutable=1", path.replace('+', "%20"));
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI;
    let query = "SELECT CAST(JSON AS TEXT) FROM ContainerConfig WHERE ID = ?";
    let row: String =
        Connection::open_with_flags(uri, flags)?.query_row(query, [id], |row| row.get(0))?;
    let config: Value = serde_json::from_str(&row)?;
    ensure!(config["id"] == id, "the row is another container's");
    Ok(Container {
        name: text(&config["name"]).context("it has no name")?,
        image: text(&config["rootfsImageName"]).unwrap_or_default(),
        labels: labels(&config["labels"], keys),
        is_build_step: false,
    })
}

fn labels(all: &Value, keys: &BTreeSet<String>) -> BTreeMap<String, String> {
    keys.iter().filter_map(|key| Some((key.clone(), text(&all[key])?))).collect()
}

fn text(value: &Value) -> Option<String> {
    Some(value.as_str()?.chars().take(MAX_TEXT).collect())
}
