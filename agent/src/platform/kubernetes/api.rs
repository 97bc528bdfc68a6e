//! The connection to the API server, and what the tasks that use it share.

use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result};
use kube::Client;
use tokio::sync::{Notify, watch};

use super::known::Known;
use super::objects::Node;
use crate::model::config::kubernetes::Settings;
use crate::platform::Outbox;
use crate::platform::remote::Troubles;

/// The timeout for every request except a watch.
pub const DEADLINE: Duration = Duration::from_secs(10);
/// The API server ends each watch after this many seconds, and it is then renewed.
pub const WATCH_SECONDS: u32 = 40;
/// The read timeout. It is longer than a watch, so such a silence means a dead connection. It is
/// also shorter than the five more seconds after which the client would reconnect without a word.
const SILENCE: Duration = Duration::from_secs(WATCH_SECONDS as u64 + 4);

/// Creates a client. This makes no request, so it works while the API server is down.
pub async fn client() -> Result<Client> {
    let mut config = kube::Config::infer().await.context(
        "cannot find the API server: run in a pod with a service account, or set KUBECONFIG",
    )?;
    (config.connect_timeout, config.read_timeout) = (Some(DEADLINE), Some(SILENCE));
    // The client's retry would mistake a disruption budget's refusal for rate limiting, and wait.
    config.default_retry = false;
    config.try_into().context("cannot use the API server's credentials")
}

#[derive(Debug)]
pub enum Failure {
    /// The API server's own answer.
    Status(Box<kube::core::Status>),
    Other(String),
}

impl Failure {
    pub fn code(&self) -> u16 {
        if let Self::Status(status) = self { status.code } else { 0 }
    }
}

impl std::fmt::Display for Failure {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        match self {
            Self::Status(status) => write!(f, "{}: {}", status.code, status.message),
            Self::Other(text) => f.write_str(text),
        }
    }
}

impl std::error::Error for Failure {}

pub async fn call<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, Failure> {
    match tokio::time::timeout(DEADLINE, request).await {
        Ok(Ok(reply)) => Ok(reply),
        Ok(Err(kube::Error::Api(status))) => Err(Failure::Status(status)),
        Ok(Err(error)) => Err(Failure::Other(error.to_string())),
        Err(_) => Err(Failure::Other(format!("the API server gave no answer in {DEADLINE:?}"))),
    }
}

pub fn now() -> String {
    humantime::format_rfc3339_seconds(std::time::SystemTime::now()).to_string()
}

pub struct Shared {
    pub client: Client,
    pub node_name: String,
    pub known: watch::Sender<Known>,
    /// This node's Node object, or `None` until the API server has sent it.
    pub node: watch::Sender<Option<Arc<Node>>>,
    /// The `[kubernetes]` settings, and whether the memory rule is in `enforce` mode.
    pub settings: watch::Sender<(Settings, bool)>,
    /// Notified when a pod runs that the watch should have reported.
    pub has_missed_a_pod: Notify,
    pub troubles: Troubles,
    pub outbox: Outbox,
}
