//! The client of the NodeManager's plug-in, whose source is in `deploy/yarn`.

use std::path::Path;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use levee_policies::units::Name;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::UnixStream;

const DEADLINE: Duration = Duration::from_secs(10);
const MAX_REPLY_BYTES: u64 = 256;

pub async fn ping(socket: &Path) -> Result<()> {
    ask(socket, "ping").await
}

/// Tells the plug-in of an eviction. On success the container ends as PREEMPTED, whoever kills its
/// processes.
pub async fn evict(socket: &Path, container: &str, reason: &str) -> Result<()> {
    ask(socket, &format!("evict {container} {}", Name::new(reason))).await
}

async fn ask(socket: &Path, request: &str) -> Result<()> {
    let exchange = async {
        let (mut stream, mut reply) = (UnixStream::connect(socket).await?, String::new());
        stream.write_all(format!("{request}\n").as_bytes()).await?;
        BufReader::new(stream.take(MAX_REPLY_BYTES)).read_line(&mut reply).await?;
        ensure!(reply.trim() == "ok", "it said {:?}", reply.trim());
        Ok(())
    };
    let outcome = tokio::time::timeout(DEADLINE, exchange).await.context("no answer").flatten();
    outcome.with_context(|| format!("the NodeManager's plug-in at {}", socket.display()))
}
