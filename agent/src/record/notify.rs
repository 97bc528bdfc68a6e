//! Sending notices of actions to the operator's command and webhook.
//!
//! Each has a thread and a bounded queue of its own, so one that hangs delays nothing else.

use std::process::Stdio;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, ensure};
use bytes::Bytes;
use http_body_util::Full;
use hyper::header::CONTENT_TYPE;
use hyper::{Request, Uri};
use levee_policies::units::Name;
use nix::sys::signal::{Signal, killpg};
use nix::unistd::{Pid, gethostname};
use serde::Serialize;
use tokio::io::AsyncWriteExt;
use tokio::process::Command;
use tokio::sync::watch;
use tokio::time::{sleep, timeout};
use tracing::warn;

use crate::model::audit::Record;
use crate::model::config::notify::Settings;
use crate::sys;
use crate::sys::https::{self, Authorities};
use crate::sys::worker::Worker;

const BACKLOG: usize = 256;
const DEADLINE: Duration = Duration::from_secs(10);
/// The pauses before the second try and each later one.
const PAUSES: [Duration; 3] =
    [Duration::from_secs(1), Duration::from_secs(4), Duration::from_secs(16)];

#[derive(Serialize)]
struct Notice<'a> {
    host: &'a str,
    #[serde(flatten)]
    record: &'a Record,
}

enum Destination {
    Command(Vec<String>),
    Webhook(Uri),
}

#[derive(Default)]
pub struct Notifier {
    command: Outlet,
    webhook: Outlet,
}

impl Notifier {
    /// Queues a notice of each record that the settings choose. It never blocks.
    pub fn send(&mut self, records: &[Record], settings: &Settings) {
        let Settings { command, webhook, actions } = settings;
        if command.is_empty() {
            self.command.failure.send_replace(None);
        }
        if webhook.is_none() {
            self.webhook.failure.send_replace(None);
        }
        let has_outlet = !command.is_empty() || webhook.is_some();
        for record in records.iter().filter(|record| has_outlet && actions.contains(&record.action))
        {
            let host = gethostname().unwrap_or_default();
            let notice = Notice { host: &host.to_string_lossy(), record };
            let Ok(json) = serde_json::to_string(&notice) else { continue };
            let line = Bytes::from(json + "\n");
            if !command.is_empty() {
                self.command.send(Destination::Command(command.clone()), line.clone());
            }
            if let Some(webhook) = webhook {
                self.webhook.send(Destination::Webhook(webhook.0.clone()), line);
            }
        }
    }

    /// The number of notices that found the queue full, or failed at every try.
    pub fn lost(&self) -> u64 {
        [&self.command, &self.webhook]
            .iter()
            .flat_map(|outlet| &outlet.worker)
            .map(Worker::lost)
            .sum()
    }

    /// A warning for each destination whose last try failed.
    pub fn warnings(&self) -> impl Iterator<Item = String> {
        [("command", &self.command), ("webhook", &self.webhook)].into_iter().filter_map(
            |(key, outlet)| {
                Some(format!("notify.{key} fails: {}", outlet.failure.borrow().as_ref()?))
            },
        )
    }

    /// Gives the queued notices this long to go out.
    pub fn finish(self, patience: Duration) {
        for worker in [self.command, self.webhook].into_iter().flat_map(|outlet| outlet.worker) {
            worker.finish(patience);
        }
    }
}

#[derive(Default)]
struct Outlet {
    /// The thread, which is started for the first notice.
    worker: Option<Worker<(Destination, Bytes)>>,
    /// Why the last try failed, if it did.
    failure: watch::Sender<Option<Name>>,
}

impl Outlet {
    fn send(&mut self, destination: Destination, notice: Bytes) {
        if self.worker.is_none() {
            let failure = self.failure.clone();
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let started = runtime.and_then(|runtime| {
                Worker::start("notify", BACKLOG, move |backlog: Receiver<_>, lost: &AtomicU64| {
                    for (destination, notice) in backlog {
                        let delivered = runtime.block_on(deliver(&destination, &notice, &failure));
                        lost.fetch_add(u64::from(!delivered), Relaxed);
                    }
                })
            });
            self.failure.send_replace(started.as_ref().err().map(|error| error.to_string().into()));
            self.worker = started.ok();
        }
        if let Some(worker) = &self.worker {
            worker.send((destination, notice));
        }
    }
}

/// Tries until the notice has been taken or the tries are used up, and returns whether it was taken.
async fn deliver(
    destination: &Destination,
    notice: &Bytes,
    failure: &watch::Sender<Option<Name>>,
) -> bool {
    for pause in [Duration::ZERO].into_iter().chain(PAUSES) {
        sleep(pause).await;
        let outcome = match destination {
            Destination::Command(words) => run(words, notice).await,
            Destination::Webhook(url) => post(url, notice).await,
        };
        let error = outcome.err().map(|error| Name::from(format!("{error:#}")));
        let had_failed = failure.send_replace(error.clone()).is_some();
        match error {
            None => return true,
            Some(error) if !had_failed => warn!("a notice was not delivered: {error}"),
            Some(_) => {}
        }
    }
    false
}

/// Runs the command with the notice on its standard input, so that no name becomes an argument.
async fn run(words: &[String], notice: &[u8]) -> Result<()> {
    let (program, arguments) = words.split_first().context("there is no program")?;
    let mut command = Command::new(program);
    // Its output could block, like the agent's own log.
    command.args(arguments).stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null());
    sys::without_oom_exemption(command.process_group(0).as_std_mut());
    let mut child = command.spawn().with_context(|| format!("cannot run {program}"))?;
    let (input, group) = (child.stdin.take(), child.id());
    let ended = timeout(DEADLINE, async {
        if let Some(mut input) = input {
            // A command need not read the notice.
            let _ = input.write_all(notice).await;
        }
        child.wait().await
    });
    let Ok(status) = ended.await else {
        // The child has not been reaped, so its id still names this group.
        let _ = group.map(|id| killpg(Pid::from_raw(id.cast_signed()), Signal::SIGKILL));
        return Err(anyhow!("{program} was killed after {DEADLINE:?}"));
    };
    let status = status?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

/// Errors name only the server, since the rest of a webhook's URL is often a secret.
async fn post(url: &Uri, notice: &Bytes) -> Result<()> {
    let server = url.authority().context("the URL names no server")?;
    let is_tls = url.scheme_str() == Some("https");
    let client = https::client(if is_tls { Authorities::System } else { Authorities::None })?;
    let request = Request::post(url).header(CONTENT_TYPE, "application/json");
    let reply = timeout(DEADLINE, client.request(request.body(Full::new(notice.clone()))?)).await;
    let reply = reply.map_err(|_| anyhow!("{server} gave no answer in {DEADLINE:?}"))?;
    let status = reply.with_context(|| server.to_string())?.status();
    ensure!(status.is_success(), "{server} answered {status}");
    Ok(())
}
